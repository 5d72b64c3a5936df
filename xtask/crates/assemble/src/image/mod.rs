//! Builds an image: runs the steps, stacks the layers, checks the result and describes it.

mod install;
mod plan;
mod repro;
mod stack;

use std::path::Path;
use std::sync::Arc;

use dunnage_inspect::{CheckOptions, Report, Scanner, check};
use dunnage_oci::{Cache, Draft, Image, Manifest, Opened, Sink, layer, media};
use dunnage_store::{Content, Digest, FileScanner, Result, Tree, bad_input, path};
use serde::{Deserialize, Serialize};

pub use install::{Install, archive_compression, checksum_file};
pub use plan::BuildPlan;
pub use plan::{BuildRequest, GroupedInputs, expand};
pub use repro::reproduce;
pub use stack::{land, put_entries};

use crate::evidence::{self, Description, Front};
use crate::payload::Payload;
use crate::stamp;
use dunnage_recipe::pins::PinnedImage;
use dunnage_steps::BuildContext;
use dunnage_steps::files::ProjectFiles;
use dunnage_steps::step::{Reuse, Reused, Runner};
use stack::Stack;

/// An image in the store, with its evidence but no tag. Whether it gets one is for `report` to decide.
pub struct Built {
    pub opened: Opened,
    pub report: Report,
    pub reused: Vec<Reused>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Usual,
    /// Every input must be in git.
    Release,
    /// Not even Docker's cache is used.
    FromNothing,
}

/// A whole build, remembered so that one with nothing changed reads no layer index.
#[derive(Serialize, Deserialize)]
struct Finished {
    image: Digest,
    evidence: Vec<Content>,
    report: Report,
}

/// `outputs` are the files and folders that the caller will write the image to.
pub fn build(
    context: BuildContext,
    order: BuildRequest,
    mode: Mode,
    outputs: &[&Path],
) -> Result<Built> {
    order.name()?;
    order.platform()?;
    let files = ProjectFiles::new(order.project, context.store());
    let plan = BuildPlan::new(context, order, &files, |_| true)?;
    outputs
        .iter()
        .try_for_each(|output| plan.require_not_an_input(output))?;
    if mode == Mode::Release {
        stamp::require_tracked(order.project.root(), &plan.host_files())?;
    }
    let may_be_known = plan
        .payloads
        .iter()
        .flat_map(Payload::project_files)
        .all(|file| files.may_be_unchanged(file));
    let recalled = if may_be_known && context.cache_to.is_empty() {
        recall(context, key(order, &inputs(&plan, &files)?))?
    } else {
        None
    };
    let built = recalled.map_or_else(|| assemble(context, order, &plan, &files, mode), Ok);
    files.save()?;
    built
}

/// Those of the native payloads, and those of the front.
fn inputs(plan: &BuildPlan, files: &ProjectFiles) -> Result<[GroupedInputs; 2]> {
    Ok([plan.inputs(files, false)?, plan.inputs(files, true)?])
}

fn key(order: BuildRequest, inputs: &[GroupedInputs; 2]) -> Digest {
    let recipes: Vec<_> = order
        .recipe
        .payloads
        .iter()
        .map(|(_, payload)| &payload.written)
        .chain([&order.recipe.image.written])
        .collect();
    let builder = (
        env!("CARGO_PKG_VERSION"),
        Scanner::VERSION,
        dunnage_steps::step::BEHAVIOUR,
        stack::LAYER_FORMAT,
    );
    Digest::of_value(&(
        builder,
        &order.recipe.name,
        recipes,
        order.targets,
        order.version,
        inputs,
    ))
}

fn recall(context: BuildContext, key: Digest) -> Result<Option<Built>> {
    let Some(Finished {
        image,
        evidence,
        report,
    }) = context.store().recall("image", key)
    else {
        return Ok(None);
    };
    evidence.iter().try_for_each(|blob| {
        context
            .local
            .supersede(&Manifest::parse(&context.store().read_blob(*blob)?)?)
    })?;
    let reused = vec![Reused {
        what: "the whole image".into(),
        from: Reuse::LocalCache,
    }];
    Ok(Some(Built {
        opened: context.local.open(&image.into())?,
        report,
        reused,
    }))
}

fn assemble(
    context: BuildContext,
    order: BuildRequest,
    plan: &BuildPlan,
    files: &ProjectFiles,
    mode: Mode,
) -> Result<Built> {
    let (store, recipe) = (context.store(), &order.recipe.image);
    let base = plan
        .base
        .as_ref()
        .map(|base| open_base(context, order, base))
        .transpose()?;
    let mut runner = Runner::new(context, order.project, mode == Mode::FromNothing);
    runner.run_all(
        &plan
            .payloads
            .iter()
            .flat_map(Payload::steps)
            .cloned()
            .collect::<Vec<_>>(),
    )?;

    let changes = base.as_ref().map_or(Ok(Vec::new()), |base| {
        base.all_changes::<Scanner>(Cache::Use(store))
    })?;
    let mut stack = Stack {
        context,
        files,
        compression: recipe.compression,
        layer_limit: recipe.layer_limit(),
        draft: base
            .as_ref()
            .map_or(Draft::scratch(&order.platform()?), |base| {
                Draft::on_base(&base.image)
            }),
        tree: layer::flatten(&changes)?,
        changes,
        owners: Default::default(),
        built: Default::default(),
        reused: std::mem::take(&mut runner.reused),
    };
    let mut description = Description::new(order, plan);
    for payload in &plan.payloads {
        let mut gathered = payload.gather(store, &runner)?;
        description
            .part(payload.is_front)
            .packages
            .extend(gathered.packages.drain(..));
        stack.add(payload.name, gathered)?;
    }
    let Stack {
        mut draft,
        changes,
        tree,
        owners,
        built,
        reused,
        ..
    } = stack;
    recipe.config.apply_to(&mut draft);
    draft.set_label(media::ANNOTATION_VERSION, order.version);
    let image = draft.finish(store)?;

    if let Some(payload) = recipe
        .front
        .as_deref()
        .filter(|front| plan.payloads.iter().any(|payload| payload.name == *front))
    {
        let path = find_front(&image, &tree, None)
            .ok()
            .filter(|path| owners.get(path) == Some(&payload));
        let only_file = || {
            Some(
                owners
                    .iter()
                    .filter(|(_, owner)| **owner == payload)
                    .map(|(name, _)| name)
                    .collect::<Vec<_>>(),
            )
            .filter(|all| all.len() == 1)
        };
        let path = path.or_else(|| Some(only_file()?[0].clone()));
        let path = path.ok_or_else(|| {
            bad_input!("the front `{payload}` must hold the entrypoint, or just one file")
        })?;
        description.front = Some(Front {
            payload: payload.into(),
            path,
        });
    }
    description.check.built = built;
    description.check.payload = base.is_some().then(|| owners.into_keys().collect());
    let (report, (inputs, saved)) = rayon::join(
        || {
            check(
                &tree.map(|file| file.facts.clone()),
                &options_for(&image, &description.check),
            )
        },
        || rayon::join(|| inputs(plan, files), || files.save()),
    );
    let inputs = saved.and(inputs)?;
    let opened = Opened {
        image,
        source: Arc::new(context.local.clone()),
    };
    if report.passed() {
        let key = key(order, &inputs);
        [description.native.inputs, description.of_front.inputs] = inputs;
        let evidence = evidence::describe(context.local, &opened.image, &description, &changes)?;
        let needs: Vec<_> = evidence
            .iter()
            .chain([opened.image.manifest()])
            .flat_map(Manifest::with_blobs)
            .collect();
        let evidence = evidence
            .iter()
            .map(|manifest| Content::of(manifest.bytes()))
            .collect();
        store.remember(
            "image",
            key,
            &Finished {
                image: opened.image.digest(),
                evidence,
                report: report.clone(),
            },
            &needs,
        )?;
    }
    Ok(Built {
        opened,
        report,
        reused,
    })
}

/// The base, from the store. It is copied there once, so that later builds need no network.
fn open_base(context: BuildContext, order: BuildRequest, base: &PinnedImage) -> Result<Opened> {
    if context.store().recall::<()>("base", base.digest).is_none() {
        let remote = context.open_pinned(base, order.project)?;
        context.local.keep_without_layers(&remote)?;
        let blobs: Vec<_> = remote.image.manifest().blobs().collect();
        dunnage_oci::in_parallel(&blobs, |blob| {
            context.local.put_blob(*blob, &*remote.source)
        })?;
        context.store().remember(
            "base",
            base.digest,
            &(),
            &Vec::from_iter(remote.image.manifest().with_blobs()),
        )?;
    }
    context.local.open(&base.digest.into())
}

/// What was declared about an image, completed with what its config says.
pub fn options_for(image: &Image, declared: &CheckOptions) -> CheckOptions {
    CheckOptions {
        architecture: Some(image.platform().architecture.clone()),
        env: image.strings("Env"),
        entrypoint: image.program(),
        working_dir: image.run_config()["WorkingDir"]
            .as_str()
            .filter(|folder| !folder.is_empty())
            .map(str::to_owned),
        ..declared.clone()
    }
}

/// The real path of the program that is `given`, or else of the entrypoint.
pub fn find_front<F>(image: &Image, tree: &Tree<F>, given: Option<&str>) -> Result<String> {
    const DOCKER_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    let hint = "name the front with --front PATH";
    let program = given.map(str::to_owned).or_else(|| image.program());
    let program = program.ok_or_else(|| bad_input!("the image has no entrypoint").hint(hint))?;
    let env = image.strings("Env");
    let search = match &program {
        absolute if absolute.starts_with('/') => "/",
        relative if relative.contains('/') => {
            image.run_config()["WorkingDir"].as_str().unwrap_or("/")
        }
        _ => env
            .iter()
            .rev()
            .find_map(|pair| pair.strip_prefix("PATH="))
            .unwrap_or(DOCKER_PATH),
    };
    let found = search
        .split(':')
        .filter_map(|folder| tree.resolve(&path::join(folder, &program)))
        .find(|(_, entry)| entry.as_file().is_some());
    found
        .map(|(real, _)| real.to_owned())
        .ok_or_else(|| bad_input!("`{program}` is not a file in the image").hint(hint))
}

//! Builds an image: runs the steps, stacks the layers, checks the result and describes it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use dunnage_inspect::{Report, Scanner};
use dunnage_oci::layer::Compression;
use dunnage_oci::{Cache, Draft, Image, Manifest, Opened, Sink, media};
use dunnage_recipe::pins::PinnedImage;
use dunnage_steps::files::ProjectFiles;
use dunnage_steps::step::{self, Runner};
use dunnage_steps::{BuildContext, Mode, Reuse, Reused};
use dunnage_store::{Content, Digest, FileScanner, Result};
use serde::{Deserialize, Serialize};

use crate::accounts::{Accounts, GROUP, PASSWD, USERS_LAYER};
use crate::evidence::{self, Description, Front};
use crate::land::{land, land_groups};
use crate::layering;
use crate::payload::{Gathered, OutwardLink, Payload};
use crate::plan::{BuildPlan, Side};
use crate::preflight::{self, Outline};
use crate::stack::{LAYER_FORMAT, LayerWriter, Stack, Stacked};
use crate::{BuildRequest, Delivery, GroupedInputs, check_image_and_layers, front};

/// An image in the store, with its evidence. It gets a tag only if `report` passes.
pub struct Built {
    pub opened: Opened,
    pub report: Report,
    pub reused: Vec<Reused>,
}

pub fn build(
    context: BuildContext,
    request: BuildRequest,
    mode: Mode,
    delivery: &Delivery,
) -> Result<Built> {
    request.name()?;
    request.platform()?;
    let files = ProjectFiles::new(request.project, context.store());
    let plan = BuildPlan::new(context, request, &files, &[Side::Native, Side::Front], mode)?;
    plan.require_fit_for(delivery)?;

    let build = Build {
        context,
        request,
        mode,
        delivery,
        files: &files,
        has_untracked_inputs: plan.has_untracked_inputs(),
        plan,
    };
    let built = match build.recall()? {
        Some(built) => delivery
            .require_platform(built.opened.image.platform())
            .map(|()| built),
        None => build.run(),
    };
    files.save()?;
    built
}

struct Build<'a> {
    context: BuildContext<'a>,
    request: BuildRequest<'a>,
    mode: Mode,
    delivery: &'a Delivery<'a>,
    files: &'a ProjectFiles<'a>,
    plan: BuildPlan<'a>,
    has_untracked_inputs: bool,
}

/// A whole build, remembered so that one with nothing changed need not look at any layer.
#[derive(Serialize, Deserialize)]
struct Finished {
    image: Digest,
    evidence: Vec<Content>,
    report: Report,
}

#[derive(Serialize)]
struct AllInputs {
    native: GroupedInputs,
    front: GroupedInputs,
}

impl<'a> Build<'a> {
    fn inputs(&self) -> Result<AllInputs> {
        Ok(AllInputs {
            native: self.plan.inputs(self.files, Side::Native)?,
            front: self.plan.inputs(self.files, Side::Front)?,
        })
    }

    fn key(&self, inputs: &AllInputs) -> Digest {
        let recipe = self.request.recipe;
        let mut recipes = vec![&recipe.image.written];
        recipes.extend(recipe.payloads.iter().map(|(_, payload)| &payload.written));

        let builder = (
            env!("CARGO_PKG_VERSION"),
            Scanner::VERSION,
            step::BEHAVIOUR,
            LAYER_FORMAT,
        );
        let stamp = (&self.request.stamp.version, self.has_untracked_inputs);
        let targets = (self.request.targets, &recipe.arches, &recipe.platform);
        // A release may not reuse every step that a usual build does.
        let is_release = self.mode == Mode::Release;
        let signing_key = self.delivery.signing_key.map(|key| key.content);
        let must_not_ship = (signing_key, self.plan.ignored_inputs());
        Digest::of_value(&(
            builder,
            &recipe.name,
            recipes,
            targets,
            stamp,
            inputs,
            is_release,
            must_not_ship,
        ))
    }

    fn recall(&self) -> Result<Option<Built>> {
        let BuildContext { local, .. } = self.context;
        let mut project_files = self.plan.payloads.iter().flat_map(Payload::project_files);
        let may_be_known = project_files.all(|file| self.files.may_be_unchanged(file));
        // A shared cache is filled step by step and layer by layer.
        if !may_be_known || !self.context.cache_to.is_empty() {
            return Ok(None);
        }

        let key = self.key(&self.inputs()?);
        let Some(finished) = local.store().recall::<Finished>("image", key) else {
            return Ok(None);
        };
        for blob in finished.evidence {
            local.supersede(&Manifest::parse(&local.store().read_blob(blob)?)?)?;
        }
        Ok(Some(Built {
            opened: local.open(&finished.image.into())?,
            report: finished.report,
            reused: vec![Reused {
                what: "the whole image".into(),
                from: Reuse::LocalCache,
            }],
        }))
    }

    fn run(&self) -> Result<Built> {
        let recipe = &self.request.recipe.image;
        preflight::require_no_clash(&self.plan.payloads)?;
        let base = self.plan.base.as_ref();
        let base = base.map(|base| self.open_base(base)).transpose()?;
        let (mut stack, mut accounts) = self.start_stack(base.as_ref())?;
        let mut claims = Claims::default();
        if !recipe.users.is_empty() {
            let users = accounts.declare(&recipe.users, self.context.store())?;
            claims.stack_payload(&mut stack, USERS_LAYER, users, &[])?;
        }
        Outline::new(&stack.files, &self.plan.payloads).check(recipe, &accounts)?;

        let steps = self.plan.wanted_steps();
        if steps.iter().any(|step| step.holds_declared_users()) {
            claims.owners.remove(PASSWD);
            claims.owners.remove(GROUP);
        }

        let mut runner = Runner::new(self.context, self.request.project, self.mode);
        runner.run_all(&steps)?;

        let mut description = Description::new(self.request, &self.plan);
        description.note_unconfined(&self.plan, &runner.unconfined_steps());
        description.untracked_inputs = self.has_untracked_inputs;
        for (number, payload) in self.plan.payloads.iter().enumerate() {
            let mut gathered = payload.gather(
                self.context.store(),
                self.files,
                &runner,
                &mut accounts,
                self.delivery.signing_key,
            )?;
            let packages = &mut description.part_mut(payload.side).packages;
            packages.extend(gathered.packages.drain(..));
            let later = &self.plan.payloads[number + 1..];
            claims.stack_payload(&mut stack, payload.name, gathered, later)?;
        }
        recipe.config.apply_to(&mut stack.draft)?;
        let stacked = stack.finish(&self.request.stamp.version, &claims.outward_links)?;

        description.front = self.front(&stacked, &claims)?;
        description.check.built = claims.compiled;
        if base.is_some() {
            description.check.payload = Some(claims.owners.into_keys().collect());
        }

        let (report, inputs) = rayon::join(
            || {
                check_image_and_layers(
                    &stacked.image,
                    &stacked.changes,
                    &stacked.files,
                    &description.check,
                )
            },
            || {
                let (inputs, saved) = rayon::join(|| self.inputs(), || self.files.save());
                saved.and(inputs)
            },
        );
        let inputs = inputs?;
        if report.passed() {
            self.describe_and_remember(&stacked, description, inputs, &report)?;
        }

        let mut reused = runner.reused;
        reused.extend(stacked.reused);
        let opened = Opened {
            image: stacked.image,
            source: Arc::new(self.context.local.clone()),
        };
        Ok(Built {
            opened,
            report,
            reused,
        })
    }

    /// The base, from the store. It is copied there once, so that later builds need no network.
    fn open_base(&self, base: &PinnedImage) -> Result<Opened> {
        let local = self.context.local;
        if local.store().recall::<()>("base", base.digest).is_none() {
            let remote = self.context.open_pinned(base, self.request.project)?;
            self.require_usable(&remote.image)?;
            let manifest = remote.image.manifest();
            local.keep_without_layers(&remote)?;

            let blobs: Vec<_> = manifest.blobs().collect();
            dunnage_oci::in_parallel(&blobs, |blob| local.put_blob(*blob, &*remote.source))?;
            let needs: Vec<_> = manifest.with_blobs().collect();
            local.store().remember("base", base.digest, &(), &needs)?;
        }
        let opened = local.open(&base.digest.into())?;
        self.require_usable(&opened.image)?;
        Ok(opened)
    }

    /// What the manifest and the config of a `base` show, before any of its layers is fetched.
    fn require_usable(&self, base: &Image) -> Result<()> {
        let is_docker = base.manifest().media_type() == media::DOCKER_MANIFEST;
        if is_docker && self.request.recipe.image.compression == Compression::Zstd {
            return Err(Draft::zstd_on_docker());
        }
        self.delivery.require_platform(base.platform())?;
        self.request.recipe.require_planned_for(base.platform())
    }

    /// The layers of the base, with its accounts if the recipe needs them.
    fn start_stack(&self, base: Option<&Opened>) -> Result<(Stack<'a>, Accounts)> {
        let recipe = &self.request.recipe.image;
        let writer = LayerWriter {
            context: self.context,
            project_files: Some(self.files),
            compression: recipe.compression,
            size_limit: recipe.layer_limit(),
        };
        let Some(base) = base else {
            let draft = Draft::scratch(&self.request.platform()?);
            return Ok((
                Stack::new(draft, Vec::new(), writer)?,
                Accounts::only_root(),
            ));
        };

        let store = self.context.store();
        let changes = base.all_changes::<Scanner>(Cache::Use(store))?;
        let stack = Stack::new(Draft::on_base(&base.image), changes, writer)?;
        let names_an_owner = self.plan.payloads.iter().any(Payload::names_an_owner);
        let accounts = match names_an_owner || !recipe.users.is_empty() {
            true => Accounts::of_image(base, &stack.changes, &stack.files, store)?,
            false => Accounts::only_root(),
        };
        Ok((stack, accounts))
    }

    fn front(&self, stacked: &Stacked, claims: &Claims) -> Result<Option<Front>> {
        let mut payloads = self.plan.payloads.iter();
        let Some(payload) = payloads.find(|payload| payload.side == Side::Front) else {
            return Ok(None);
        };

        let own_files = claims.files_of(payload.name);
        let path = front::choose(&stacked.image, &stacked.files, payload, &own_files)?;
        Ok(Some(Front {
            payload: payload.name.into(),
            path,
        }))
    }

    fn describe_and_remember(
        &self,
        stacked: &Stacked,
        mut description: Description,
        inputs: AllInputs,
        report: &Report,
    ) -> Result<()> {
        let key = self.key(&inputs);
        description.native.inputs = inputs.native;
        description.of_front.inputs = inputs.front;
        let evidence = evidence::describe(self.context.local, stacked, &description)?;

        let manifests = evidence.iter().chain([stacked.image.manifest()]);
        let needs: Vec<_> = manifests.flat_map(Manifest::with_blobs).collect();
        let evidence = evidence.iter().map(Manifest::bytes);
        let finished = Finished {
            image: stacked.image.digest(),
            evidence: evidence.map(Content::of).collect(),
            report: report.clone(),
        };
        let store = self.context.store();
        store.remember("image", key, &finished, &needs)
    }
}

/// Which payload last put each file and link into the image.
#[derive(Default)]
struct Claims<'a> {
    owners: HashMap<String, &'a str>,
    /// The files that a step compiled.
    compiled: BTreeSet<String>,
    outward_links: Vec<OutwardLink>,
}

impl<'a> Claims<'a> {
    fn stack_payload(
        &mut self,
        stack: &mut Stack,
        payload: &'a str,
        mut gathered: Gathered,
        later: &[Payload],
    ) -> Result<()> {
        self.outward_links.append(&mut gathered.outward_links);
        gathered.add_licenses_unless_in(&stack.files);
        let groups = land_groups(&stack.files, std::mem::take(&mut gathered.groups));
        let deflated = std::mem::take(&mut gathered.deflated);
        let tree = land(&stack.files, gathered)
            .map_err(|error| error.within(format_args!("payload {payload}")))?;

        for (name, entry) in tree.iter().filter(|(_, entry)| !entry.is_folder()) {
            if let Some(other) = self.owners.insert(name.into(), payload)
                && !stack.has_identical(name, entry)?
            {
                return Err(preflight::claimed_by_both(other, payload, name));
            }
            if entry.as_file().is_some_and(|file| file.is_compiled) {
                self.compiled.insert(name.into());
            }
        }

        let later: Vec<_> = later.iter().map(Payload::may_hold_packages).collect();
        let allowance = layering::allowance(stack.changes.len(), &later);
        let parts = layering::divide(tree, &groups, |file| file.host.stat.size, allowance);
        stack.push_parts(payload, parts, &deflated)
    }

    fn files_of(&self, payload: &str) -> Vec<&str> {
        let owned = self.owners.iter().filter(|(_, owner)| **owner == payload);
        owned.map(|(name, _)| name.as_str()).collect()
    }
}

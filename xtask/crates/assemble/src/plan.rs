//! What an image is made from, worked out without building anything.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use dunnage_inspect::Target;
use dunnage_oci::Reference;
use dunnage_recipe::pins::{LOCK_FILE, LOCK_HINT, PinnedImage, Pins};
use dunnage_recipe::{ImageRecipe, digest_of};
use dunnage_steps::BuildContext;
use dunnage_steps::files::{Inputs, ProjectFiles};
use dunnage_steps::step::{Planner, Step};
use dunnage_store::{Digest, Error, Result, bad_input, disk, progress};
use serde_json::Value;

use crate::payload::{GitIgnore, Payload, Planning};
use crate::stamp::Untracked;
use crate::{BuildRequest, Delivery, KeyFile, Mode};

/// The inputs of each step and payload, and of the image itself.
pub type GroupedInputs = BTreeMap<String, Inputs>;

/// An image has two sides: the front, which a swap replaces, and all the rest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Native,
    Front,
}

pub(crate) struct BuildPlan<'a> {
    request: BuildRequest<'a>,
    pub base: Option<PinnedImage>,
    pub payloads: Vec<Payload<'a>>,
    /// Empty unless the stamp or a release depends on it.
    untracked: Untracked,
}

/// What the native side of an image would be built from today.
pub fn native_inputs(
    context: BuildContext,
    request: BuildRequest,
    mode: Mode,
) -> Result<GroupedInputs> {
    let files = ProjectFiles::new(request.project, context.store());
    let plan = BuildPlan::new(context, request, &files, &[Side::Native], mode)?;
    let inputs = plan.inputs(&files, Side::Native)?;
    files.save()?;
    Ok(inputs)
}

/// A plain `lock` would not add the pins of a platform that was never locked.
fn with_hint_to_lock(mut error: Error, request: BuildRequest) -> Error {
    let lacks_a_pin = error.hint.as_deref() == Some(LOCK_HINT);
    if lacks_a_pin
        && request.recipe.image.platform.is_none()
        && let Ok(pins) = Pins::load(request.project)
        && let Some(hint) = pins.hint_to_lock(&request.recipe.platform_or_default())
    {
        error.hint = Some(hint);
    }
    error
}

impl<'a> BuildPlan<'a> {
    /// Plans the payloads of the given `sides`.
    pub fn new(
        context: BuildContext,
        request: BuildRequest<'a>,
        files: &ProjectFiles,
        sides: &[Side],
        mode: Mode,
    ) -> Result<Self> {
        let is_release = mode == Mode::Release;
        let list_untracked = || match is_release || request.stamp.is_from_git {
            true => Untracked::in_folder(request.project.root()),
            false => Ok(Untracked::default()),
        };
        // git walks the project while the inputs are being found.
        let (plan, untracked) = thread::scope(|scope| {
            let listing = scope.spawn(list_untracked);
            let plan = Self::of_sides(context, request, files, sides);
            (plan, listing.join().expect("listing does not panic"))
        });

        let mut plan = plan.map_err(|error| with_hint_to_lock(error, request))?;
        plan.untracked = untracked?;
        if is_release {
            plan.untracked.require_none_of(plan.input_paths())?;
        }
        Ok(plan)
    }

    fn of_sides(
        context: BuildContext,
        request: BuildRequest<'a>,
        files: &ProjectFiles,
        sides: &[Side],
    ) -> Result<Self> {
        let BuildRequest {
            project,
            recipe,
            targets,
            stamp,
        } = request;
        let _spinner = progress::waiting("finding the inputs");
        let pins = Pins::load(project)?;

        // A base is a Linux file system, so the artifact for macOS has none.
        let base = match recipe.image.base()? {
            Some(base) if targets != [Target::Metal] => {
                Some(pins.image(&base, recipe.platform.as_ref())?)
            }
            _ => None,
        };

        let mut planning = Planning {
            request,
            files,
            planner: Planner::new(context, files, &pins, recipe, targets, &stamp.version)?,
            git_ignore: GitIgnore::default(),
        };
        let mut payloads = Vec::new();
        for (name, payload) in &recipe.payloads {
            let side = match recipe.is_front(name) {
                true => Side::Front,
                false => Side::Native,
            };
            if sides.contains(&side) && payload.arch.any_of(targets) {
                payloads.push(Payload::plan(name, payload, side, &mut planning)?);
            }
        }

        Ok(Self {
            request,
            base,
            payloads,
            untracked: Untracked::default(),
        })
    }

    /// Every input of a step that git ignores, and that would matter if it shipped.
    pub fn ignored_inputs(&self) -> Digest {
        let ignored = self.payloads.iter().flat_map(Payload::ignored_inputs);
        Digest::of_value(&ignored.collect::<Vec<_>>())
    }

    fn payloads_of(&self, side: Side) -> impl Iterator<Item = &Payload<'a>> {
        let payloads = self.payloads.iter();
        payloads.filter(move |payload| payload.side == side)
    }

    /// The steps whose output a payload takes.
    pub fn wanted_steps(&self) -> Vec<Arc<Step>> {
        let steps = self.payloads.iter().flat_map(Payload::steps);
        steps.cloned().collect()
    }

    /// The steps of one side, with all that they use.
    pub fn steps(&self, side: Side) -> Vec<Arc<Step>> {
        let wanted = self.payloads_of(side).flat_map(Payload::steps);
        wanted.flat_map(Step::with_used).collect()
    }

    /// Where each file and link is that the image is made from, the recipes too. A file that was
    /// reached through a link is there under both paths.
    fn input_paths(&self) -> impl Iterator<Item = PathBuf> {
        let root = self.request.project.root();
        let recipe = self.request.recipe;

        let mut paths = Vec::new();
        let payload_files = recipe.payloads.iter().map(|(_, payload)| &*payload.file);
        for file in payload_files.chain([&*recipe.image.file, LOCK_FILE]) {
            paths.push(root.join(file));
            paths.extend(root.join(file).canonicalize());
        }
        for step in self.wanted_steps().iter().flat_map(Step::with_used) {
            let taken = step.files.iter().filter(|(_, entry)| !entry.is_folder());
            paths.extend(taken.map(|(name, _)| disk::host_path(root, name)));
            paths.extend(step.files.files().map(|(_, file)| file.path.clone()));
        }

        let placed = self.payloads.iter().flat_map(Payload::placed_from_project);
        let named = placed.filter(|placed| !placed.entry.is_folder());
        let real = self.payloads.iter().flat_map(Payload::project_files);
        paths
            .into_iter()
            .chain(named.map(|placed| disk::host_path(root, &placed.from)))
            .chain(real.map(|file| file.path.clone()))
    }

    /// Whether the tree differs from its commit in a way that the stamp does not show.
    pub fn has_untracked_inputs(&self) -> bool {
        self.request.stamp.is_from_git && !self.untracked.among(self.input_paths()).is_empty()
    }

    /// Refuses a plan whose image could not be delivered so.
    pub fn require_fit_for(&self, delivery: &Delivery) -> Result<()> {
        for output in &delivery.outputs {
            self.require_not_an_input(output)?;
        }
        if let Some(key) = delivery.signing_key {
            self.require_out_of_reach(key)?;
        }
        if let (None, Some(install)) = (&self.base, delivery.install) {
            install.check_rules(&self.payloads)?;
        }
        Ok(())
    }

    /// A step could pack the key in any form, so no step may read it.
    fn require_out_of_reach(&self, key: &KeyFile) -> Result<()> {
        for item in self.payloads.iter().flat_map(Payload::placed_from_project) {
            if let Some(file) = item.entry.as_file() {
                key.require_other(&item.from[1..], file)?;
            }
        }
        for step in self.wanted_steps().iter().flat_map(Step::with_used) {
            for (name, file) in step.files.files() {
                key.require_other(&name[1..], file)
                    .map_err(|error| error.within(&step.label))?;
            }
            if step.reads_on_host(&key.path) {
                let error = bad_input!("{}: its `host_paths` hold the signing key", step.label);
                return Err(error.hint("keep the key elsewhere"));
            }
        }
        Ok(())
    }

    /// Otherwise a build would destroy its input, or take in the build before it.
    fn require_not_an_input(&self, output: &Path) -> Result<()> {
        let Ok(real) = output.canonicalize() else {
            return Ok(());
        };
        let root = self.request.project.root();
        let base = self.request.recipe.image.base()?;
        let base = base.map(|base| base.relative_to(root));
        let base_on_disk = base.as_ref().and_then(Reference::on_disk);
        if real.is_file() && base_on_disk.is_some_and(|base| disk::is_same_file(base, &real)) {
            let error = bad_input!("{} is the base, and would be replaced", output.display());
            return Err(error.hint("write to another file"));
        }

        if !self.input_paths().any(|input| input.starts_with(&real)) {
            return Ok(());
        }
        let output = output.display();
        let error = bad_input!("{output} is where the image goes, and also among its inputs");
        Err(error.hint(
            "write it outside the project, or leave it out with `exclude` or a `!` in `inputs`",
        ))
    }

    pub fn inputs(&self, files: &ProjectFiles, side: Side) -> Result<GroupedInputs> {
        let mut inputs = GroupedInputs::new();
        for step in self.steps(side) {
            inputs.insert(step.label.clone(), step.inputs.clone());
        }
        for payload in self.payloads_of(side) {
            inputs.insert(format!("payload.{}", payload.name), payload.inputs(files)?);
        }
        if side == Side::Native {
            inputs.insert("image".into(), self.image_inputs());
        }
        Ok(inputs)
    }

    /// The base, and the keys of the image's own recipe that decide what it holds.
    fn image_inputs(&self) -> Inputs {
        let image = &self.request.recipe.image;
        let written_keys = ImageRecipe::BUILD_KEYS
            .iter()
            .filter_map(|key| Some((*key, image.written.get(key)?.clone())));

        let mut inputs = Inputs::new();
        let recipe_digest = digest_of(&Value::from_iter(written_keys));
        inputs.insert(image.file.clone(), recipe_digest);
        if let Some(base) = &self.base {
            inputs.insert("(base)".into(), base.digest);
        }
        inputs
    }
}

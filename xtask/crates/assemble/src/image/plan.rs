//! What an image is made from, worked out without building anything.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dunnage_inspect::Target;
use dunnage_oci::{ImageName, Platform};
use dunnage_store::{Result, bad_input, progress};
use serde_json::Value;

use crate::payload::Payload;
use dunnage_recipe::Project;
use dunnage_recipe::pins::{LOCK_FILE, PinnedImage, Pins};
use dunnage_recipe::{ImageRecipe, Recipe, digest_of};
use dunnage_steps::BuildContext;
use dunnage_steps::files::{Inputs, ProjectFiles};
use dunnage_steps::step::{Planner, Step, VERSION_INPUT};

/// One image to build.
#[derive(Clone, Copy)]
pub struct BuildRequest<'a> {
    pub project: &'a Project,
    pub recipe: &'a Recipe,
    pub targets: &'a [Target],
    pub version: &'a str,
}

/// The inputs of each step and payload, and of the image itself.
pub type GroupedInputs = BTreeMap<String, Inputs>;

pub struct BuildPlan<'a> {
    order: BuildRequest<'a>,
    pub base: Option<PinnedImage>,
    pub payloads: Vec<Payload<'a>>,
}

/// Fills in `{version}` and `{arch}`, as a tag or a file name can hold them.
pub fn expand(text: &str, version: &str, targets: &[Target]) -> String {
    let arch = targets
        .iter()
        .map(Target::to_string)
        .collect::<Vec<_>>()
        .join("-");
    text.replace("{version}", &version.replace(['+', '/'], "_"))
        .replace("{arch}", &arch)
}

impl BuildRequest<'_> {
    /// `NAME:TAG` in the store.
    pub fn name(&self) -> Result<ImageName> {
        let tag = expand(
            self.recipe
                .image
                .tag
                .as_deref()
                .unwrap_or("{version}-{arch}"),
            self.version,
            self.targets,
        );
        let name = format!("{}:{tag}", self.recipe.image.name);
        name.parse::<ImageName>()
            .map_err(|error| error.within(&self.recipe.image.file))
    }

    pub fn platform(&self) -> Result<Platform> {
        match self.targets {
            [Target::Metal] => Ok(Platform::new("darwin", "arm64")),
            mixed if mixed.contains(&Target::Metal) => Err(bad_input!(
                "`metal` is for macOS, so it cannot share an image"
            )
            .hint("build it by itself")),
            _ => self
                .recipe
                .image
                .platform
                .as_deref()
                .unwrap_or("linux/amd64")
                .parse(),
        }
    }
}

impl<'a> BuildPlan<'a> {
    /// Plans the payloads that `wanted` accepts.
    pub fn new(
        context: BuildContext,
        order: BuildRequest<'a>,
        files: &ProjectFiles,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Self> {
        let BuildRequest {
            project,
            recipe,
            targets,
            version,
        } = order;
        let _spinner = progress::waiting("finding the inputs");
        let pins = Pins::load(project)?;
        let base = recipe
            .image
            .base()?
            .filter(|_| targets != [Target::Metal])
            .map(|base| pins.image(&base))
            .transpose()?;
        let mut planner = Planner::new(context, files, &pins, recipe, targets, version)?;
        let mut payloads = Vec::new();
        for named in recipe
            .payloads
            .iter()
            .filter(|(name, payload)| wanted(name) && payload.arch.any_of(targets))
        {
            payloads.push(Payload::plan(
                named,
                recipe.is_front(&named.0),
                targets,
                files,
                &mut planner,
            )?);
        }
        let plan = Self {
            order,
            base,
            payloads,
        };
        match plan.steps(false).iter().find(|step| step.inputs.contains_key(VERSION_INPUT)) {
            Some(step) => Err(bad_input!("{} uses {{version}}, but is not only the front's", step.label).hint(
                "a native payload that holds the stamp could never be swapped onto; name its payload as `front`",
            )),
            None => Ok(plan),
        }
    }

    /// The steps of the front, or of the other payloads, with all that they use.
    pub fn steps(&self, of_front: bool) -> Vec<Arc<Step>> {
        let payloads = self
            .payloads
            .iter()
            .filter(|payload| payload.is_front == of_front);
        payloads
            .flat_map(Payload::steps)
            .flat_map(Step::with_used)
            .collect()
    }

    /// The files of the project that steps and payloads take.
    fn taken_files(&self) -> impl Iterator<Item = PathBuf> {
        let steps = [self.steps(false), self.steps(true)].concat();
        let of_steps: Vec<_> = steps
            .iter()
            .flat_map(|step| step.files.files())
            .map(|(_, file)| file.path.clone())
            .collect();
        of_steps.into_iter().chain(
            self.payloads
                .iter()
                .flat_map(Payload::project_files)
                .map(|file| file.path.clone()),
        )
    }

    /// Otherwise every build would take in the one before it.
    pub fn require_not_an_input(&self, output: &Path) -> Result<()> {
        let Ok(real) = output.canonicalize() else {
            return Ok(());
        };
        if self.taken_files().any(|file| file.starts_with(&real)) {
            return Err(bad_input!(
                "{} is where the image goes, and also among its inputs",
                output.display()
            )
            .hint(
                "write it outside the project, or leave it out with `exclude` or a `!` in `inputs`",
            ));
        }
        Ok(())
    }

    /// The real path of every file of the project that the image is made from.
    pub fn host_files(&self) -> HashSet<PathBuf> {
        let BuildRequest {
            project, recipe, ..
        } = self.order;
        let recipes = recipe
            .payloads
            .iter()
            .map(|(_, payload)| &*payload.file)
            .chain([&*recipe.image.file, LOCK_FILE]);
        self.taken_files()
            .chain(recipes.map(|file| project.root().join(file)))
            .filter_map(|file| file.canonicalize().ok())
            .collect()
    }

    pub fn inputs(&self, files: &ProjectFiles, of_front: bool) -> Result<GroupedInputs> {
        let mut inputs: GroupedInputs = self
            .steps(of_front)
            .iter()
            .map(|step| (step.label.clone(), step.inputs.clone()))
            .collect();
        for payload in self
            .payloads
            .iter()
            .filter(|payload| payload.is_front == of_front)
        {
            inputs.insert(format!("payload.{}", payload.name), payload.inputs(files)?);
        }
        if !of_front {
            let image = &self.order.recipe.image;
            let written = ImageRecipe::BUILD_KEYS
                .iter()
                .filter_map(|key| Some((*key, image.written.get(key)?.clone())));
            let base = self.base.iter().map(|base| ("(base)".into(), base.digest));
            inputs.insert(
                "image".into(),
                base.chain([(image.file.clone(), digest_of(&Value::from_iter(written)))])
                    .collect(),
            );
        }
        Ok(inputs)
    }
}

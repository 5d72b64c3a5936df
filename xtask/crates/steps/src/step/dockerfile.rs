//! `[dockerfile.NAME]`. It calls the `docker` command, which knows the user's contexts, builders
//! and credentials.
//!
//! The engine confines the build: it sees no file of the host but its context, which holds only the
//! step's inputs. It does have the network.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, slice};

use dunnage_inspect::Arch;
use dunnage_oci::{Platform, Reference};
use dunnage_recipe::DockerfileTable;
use dunnage_recipe::pins::PinnedImage;
use dunnage_store::{Context, Result, bad_input, disk, path};

use super::plan::{Derived, Planner};
use super::work_folder::{SOURCE_DATE_EPOCH, epoch};
use super::{Action, Mode, WorkFolder, targets};
use crate::{Package, process};

struct DockerBuild {
    file: String,
    table: DockerfileTable,
    /// By the build argument that names each.
    images: Vec<(String, PinnedImage)>,
    arches: Vec<Arch>,
    /// `None` for linux/amd64 and for macOS, where the engine builds for its own.
    platform: Option<Platform>,
}

pub(super) fn derive(
    planner: &Planner,
    table: &DockerfileTable,
    arches: &[Arch],
) -> Result<Derived> {
    let file = table.file.clone().unwrap_or("Dockerfile".into());
    let files = planner.files.select_all(slice::from_ref(&file))?;
    let of_image = planner.recipe.platform.as_ref();
    let of_image = of_image.filter(|platform| platform.os == "linux");
    let mut images = Vec::new();
    for (argument, image) in &table.images {
        let pinned = planner.pins.image(&image.parse()?, of_image)?;
        images.push((argument.clone(), pinned));
    }
    let platform = of_image.filter(|platform| **platform != Platform::usual());

    let build = DockerBuild {
        file,
        table: table.clone(),
        images: images.clone(),
        arches: arches.into(),
        platform: platform.cloned(),
    };
    let mut derived = Derived::new(files, build).with_setting("targets", targets::list(arches));
    if let Some(platform) = platform {
        derived = derived.with_setting("platform", platform.to_string());
    }
    for (argument, image) in images {
        derived = derived.with_setting(&format!("image {argument}"), image.digest.hex());
    }
    Ok(derived)
}

impl Action for DockerBuild {
    fn run(&self, work: &WorkFolder) -> Result<Vec<Package>> {
        work.note_network();
        let image = self.build(work)?;
        let mut create = docker(&["create"]);
        create.args(self.platform_flag());
        let container = process::output(create.args([&image, "never-started"]))?;
        let taken = self.take_from(work, &container);
        process::output(&mut docker(&["rm", "--volumes", &container]))?;
        process::output(&mut docker(&["rmi", "--no-prune", &image]))?;
        taken?;
        Ok(Vec::new())
    }

    fn may_pass_on(&self) -> bool {
        true
    }

    fn runs_in_sandbox(&self) -> bool {
        false
    }
}

impl DockerBuild {
    fn platform_flag(&self) -> Option<String> {
        Some(format!("--platform={}", self.platform.as_ref()?))
    }

    /// Builds the stage, and returns a name for its image. The ID that some versions of buildx report
    /// is one that the containerd store cannot find.
    fn build(&self, work: &WorkFolder) -> Result<String> {
        let context = move_into_new_context(work)?;
        let dockerfile = disk::host_path(&context, &self.file);
        let name = format!(
            "dunnage-step:{}-{}",
            work.step.key().short(),
            std::process::id()
        );

        let mut build = docker(&["build", "--force-rm"]);
        build.arg("--file").arg(&dockerfile);
        build.arg(format!("--tag={name}"));
        build.args(self.platform_flag());
        if let Some(stage) = &self.table.stage {
            build.arg(format!("--target={stage}"));
        }
        for (name, value) in self.build_arguments(work)? {
            build.arg(format!("--build-arg={name}={value}"));
        }
        // A remote builder keeps its result unless told otherwise.
        if env::var_os("BUILDX_BUILDER").is_some() {
            build.arg("--load");
        }
        self.choose_caches(work, &dockerfile, &mut build)?;
        work.run_on_host(build.arg(context))?;

        Ok(name)
    }

    /// A cache mount outlives a build, and a tool that goes by times would take what is in it for
    /// up to date. So each set of inputs gets mounts of its own, unless the recipe says `cache`.
    fn choose_caches(
        &self,
        work: &WorkFolder,
        dockerfile: &Path,
        build: &mut Command,
    ) -> Result<()> {
        let shares_mounts = self.table.cache && work.mode == Mode::Usual;
        let text = fs::read(dockerfile).or_bad_input(&self.file)?;
        if shares_mounts {
            work.note_warm_cache();
        } else if String::from_utf8_lossy(&text).contains("type=cache") {
            let namespace = work.step.key().short();
            build.arg(format!("--build-arg=BUILDKIT_CACHE_MOUNT_NS={namespace}"));
        }

        // The engine's layers may have been made from shared mounts.
        let distrusts_layers = self.table.cache && work.mode == Mode::Release;
        if distrusts_layers || work.mode == Mode::FromNothing {
            build.arg("--no-cache");
        }
        Ok(())
    }

    fn build_arguments(&self, work: &WorkFolder) -> Result<Vec<(String, String)>> {
        let mut arguments = Vec::new();
        for (name, value) in targets::variables(&self.arches) {
            arguments.push((name.to_owned(), value));
        }
        arguments.push(("SOURCE_DATE_EPOCH".into(), SOURCE_DATE_EPOCH.to_string()));
        arguments.extend(work.step.env.clone());
        for (argument, image) in &self.images {
            arguments.push((argument.clone(), name_for_docker(work, image)?));
        }
        Ok(arguments)
    }

    fn take_from(&self, work: &WorkFolder, container: &str) -> Result<()> {
        let out = work.path("out");
        for name in &self.table.take {
            let name = path::normalize(name)?;
            disk::make_folder(&disk::host_path(&out, path::parent(&name)))?;

            let inside = if name == "/" { "/." } else { &name };
            let mut copy = docker(&["cp", "--follow-link", &format!("{container}:{inside}")]);
            work.run_on_host(copy.arg(disk::host_path(&out, &name)))?;
        }
        Ok(())
    }
}

/// BuildKit keeps its copy of a context under the folder's name, and fetches again only the files
/// whose size or time differs. Every input has the same time, so no name may be used twice.
fn move_into_new_context(work: &WorkFolder) -> Result<PathBuf> {
    if !work.step.uses.is_empty() {
        fs::rename(work.path("deps"), work.input(".deps")).or_failed(".deps")?;
        work.empty("deps")?;
        // The move gave the context's own folder the clock's time.
        work.date_inputs(epoch())?;
    }
    let context = tempfile::Builder::new()
        .prefix("context-")
        .rand_bytes(16)
        .tempdir_in(work.path("tmp"))
        .or_failed("the build context")?
        .keep();
    fs::rename(work.path("src"), &context).or_failed(context.display())?;
    Ok(context)
}

fn name_for_docker(work: &WorkFolder, image: &PinnedImage) -> Result<String> {
    match image.exact_reference(work.project) {
        Reference::Registry(name) => Ok(name.to_string()),
        Reference::Daemon(name) => {
            // The engine is asked by name, so the name must still mean the pinned image.
            work.context.open_pinned(image, work.project)?;
            Ok(name.to_string())
        }
        other => Err(bad_input!("Docker cannot build on {other}")),
    }
}

fn docker(arguments: &[&str]) -> Command {
    let mut docker = Command::new("docker");
    docker.args(arguments);
    docker
}

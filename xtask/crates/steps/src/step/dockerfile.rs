//! `[dockerfile.NAME]`. It calls the `docker` command, which knows the user's contexts, builders
//! and credentials.
//!
//! The engine confines the build: it sees no file of the host but its context, which holds only the
//! step's inputs. It does have the network.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, slice};

use dunnage_inspect::Arch;
use dunnage_oci::{Platform, Reference};
use dunnage_recipe::DockerfileTable;
use dunnage_recipe::pins::PinnedImage;
use dunnage_store::{Context, Result, bad_input, disk, path};

use super::builder::Stage;
use super::plan::{Derived, Planner};
use super::work_folder::{SOURCE_DATE_EPOCH, epoch};
use super::{Action, Mode, WorkFolder, targets};
use crate::{Package, process};

/// An engine adds these to a container, or empties them. Each comes before the folder that holds it,
/// and a folder is removed only if it is empty.
const ENGINES_FILES: [&str; 12] = [
    "/.dockerenv",
    "/dev/console",
    "/dev/pts",
    "/dev/shm",
    "/dev",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/mtab",
    "/etc/resolv.conf",
    "/etc",
    "/proc",
    "/sys",
];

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
        let stage = self.stage(work)?;
        let paths = self.table.take.iter().map(|name| path::normalize(name));
        let paths: Vec<_> = paths.collect::<Result<_>>()?;
        match work.builder {
            Some(builder) => stage.take_on(builder, work, &paths)?,
            None => take_on_engine(&stage, work, &paths)?,
        }
        remove_engines_files(work, &paths)?;
        Ok(Vec::new())
    }

    /// No builder can see an image in this machine's engine.
    fn runs_on_builder(&self) -> bool {
        let mut references = self.images.iter().map(|(_, image)| &image.reference);
        !references.any(|reference| matches!(reference, Reference::Daemon(_)))
    }

    fn may_pass_on(&self) -> bool {
        true
    }

    fn runs_in_sandbox(&self) -> bool {
        false
    }
}

impl DockerBuild {
    fn stage(&self, work: &WorkFolder) -> Result<Stage> {
        let context = move_into_new_context(work)?;
        let mut stage = Stage {
            file: disk::host_path(&context, &self.file),
            context,
            name: self.table.stage.clone(),
            platform: self.platform.as_ref().map(Platform::to_string),
            arguments: self.build_arguments(work)?.into_iter().collect(),
            no_cache: false,
        };
        self.choose_caches(work, &mut stage)?;
        Ok(stage)
    }

    /// A cache mount outlives a build, and a tool that goes by times would take what is in it for
    /// up to date. So each set of inputs gets mounts of its own, unless the recipe says `cache`.
    fn choose_caches(&self, work: &WorkFolder, stage: &mut Stage) -> Result<()> {
        let shares_mounts = self.table.cache && work.mode == Mode::Usual;
        let text = fs::read(&stage.file).or_bad_input(&self.file)?;
        if shares_mounts {
            work.note_warm_cache();
        } else if String::from_utf8_lossy(&text).contains("type=cache") {
            let namespace = work.step.key().short();
            stage
                .arguments
                .insert("BUILDKIT_CACHE_MOUNT_NS".into(), namespace);
        }

        // The engine's layers may have been made from shared mounts.
        let distrusts_layers = self.table.cache && work.mode == Mode::Release;
        stage.no_cache = distrusts_layers || work.mode == Mode::FromNothing;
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
}

/// Builds the stage on this machine's engine, and puts its `paths` into the output.
fn take_on_engine(stage: &Stage, work: &WorkFolder, paths: &[String]) -> Result<()> {
    // The ID that some versions of buildx report is one that the containerd store cannot find.
    let key = work.step.key().short();
    let image = format!("dunnage-step:{key}-{}", std::process::id());
    let platform = stage.platform.as_ref().map(|it| format!("--platform={it}"));

    let mut build = docker(&["build", "--force-rm", "--tag", &image]);
    build.arg("--file").arg(&stage.file).args(&platform);
    if let Some(name) = &stage.name {
        build.arg(format!("--target={name}"));
    }
    for (name, value) in &stage.arguments {
        build.arg(format!("--build-arg={name}={value}"));
    }
    if stage.no_cache {
        build.arg("--no-cache");
    }
    // A remote builder keeps its result unless told otherwise.
    if env::var_os("BUILDX_BUILDER").is_some() {
        build.arg("--load");
    }
    work.run_on_host(build.arg(&stage.context))?;

    let mut create = docker(&["create"]);
    let container = process::output(create.args(platform).args([&image, "never-started"]))?;
    let taken = copy_out(work, &container, paths);
    process::output(&mut docker(&["rm", "--volumes", &container]))?;
    process::output(&mut docker(&["rmi", "--no-prune", &image]))?;
    taken
}

fn copy_out(work: &WorkFolder, container: &str, paths: &[String]) -> Result<()> {
    let out = work.path("out");
    for name in paths {
        disk::make_folder(&disk::host_path(&out, path::parent(name)))?;

        let inside = if name == "/" { "/." } else { name };
        let mut copy = docker(&["cp", "--follow-link", &format!("{container}:{inside}")]);
        work.run_on_host(copy.arg(disk::host_path(&out, name)))?;
    }
    Ok(())
}

/// Removes what an engine puts in every container, so that it does not matter where a stage was built.
fn remove_engines_files(work: &WorkFolder, taken: &[String]) -> Result<()> {
    let out = work.path("out");
    let may_hold_them = |name: &str| ENGINES_FILES.contains(&name);
    let found = disk::walk(&out, &may_hold_them)?;
    for name in ENGINES_FILES {
        let came_along = path::ancestors(name)
            .chain(["/"])
            .any(|it| taken.contains(&it.into()));
        let Some(entry) = found.get(name).filter(|_| came_along) else {
            continue;
        };
        let at = disk::host_path(&out, name);
        if !entry.is_folder() {
            fs::remove_file(&at).or_failed(name)?;
        } else if work.is_empty(&format!("out{name}"))? {
            fs::remove_dir(&at).or_failed(name)?;
        }
    }
    Ok(())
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

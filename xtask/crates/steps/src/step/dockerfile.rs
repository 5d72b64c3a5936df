//! `[dockerfile.NAME]`. It calls the `docker` command, which knows the user's contexts, builders and credentials.

use std::fs;
use std::process::Command;

use dunnage_inspect::Target;
use dunnage_oci::Reference;
use dunnage_store::{Context, Result, bad_input, disk, path};

use super::plan::{Derived, Planner};
use super::{Action, WorkFolder, command};
use crate::Package;
use crate::process;
use dunnage_recipe::Dockerfile;
use dunnage_recipe::pins::PinnedImage;

struct Stage {
    file: String,
    table: Dockerfile,
    images: Vec<(String, PinnedImage)>,
    targets: Vec<Target>,
}

pub(super) fn derive(planner: &Planner, table: &Dockerfile, targets: &[Target]) -> Result<Derived> {
    if table.take.is_empty() {
        return Err(bad_input!(
            "`take` must name the paths to take out of the stage"
        ));
    }
    let file = table.file.clone().unwrap_or("Dockerfile".into());
    let files = planner.files.select_all(std::slice::from_ref(&file))?;
    let pinned = table
        .images
        .iter()
        .map(|(argument, image)| Ok((argument.clone(), planner.pins.image(&image.parse()?)?)));
    let images = pinned.collect::<Result<Vec<_>>>()?;
    let stage = Stage {
        file,
        table: table.clone(),
        images: images.clone(),
        targets: targets.into(),
    };
    let derived = Derived::new(files, stage).with("targets", command::arch_list(targets));
    Ok(images.iter().fold(derived, |derived, (argument, image)| {
        derived.with(&format!("image {argument}"), image.digest.hex())
    }))
}

impl Action for Stage {
    fn run(&self, work_folder: &WorkFolder) -> Result<Vec<Package>> {
        let mut arguments: Vec<_> = command::target_variables(&self.targets)
            .map(|(key, value)| (key.to_owned(), value))
            .into();
        arguments.push((
            "SOURCE_DATE_EPOCH".into(),
            super::work_folder::SOURCE_DATE_EPOCH.to_string(),
        ));
        arguments.extend(work_folder.step.env.clone());
        for (argument, image) in &self.images {
            let name = match image.exact_reference(work_folder.project) {
                Reference::Registry(name) => name,
                Reference::Daemon(name) => work_folder
                    .context
                    .open_pinned(image, work_folder.project)
                    .map(|_| name)?,
                other => {
                    return Err(bad_input!("Docker cannot build on {other}")
                        .hint("use docker:// or docker-daemon:"));
                }
            };
            arguments.push((argument.clone(), name.to_string()));
        }
        if !work_folder.step.uses.is_empty() {
            fs::rename(work_folder.path("deps"), work_folder.source(".deps")).or_failed(".deps")?;
        }
        let id_file = work_folder.path("tmp/image-id");
        let mut build = Command::new("docker");
        build
            .arg("build")
            .arg("--file")
            .arg(work_folder.source(&self.file))
            .arg("--iidfile")
            .arg(&id_file);
        build.args(
            self.table
                .stage
                .iter()
                .map(|stage| format!("--target={stage}")),
        );
        build.args(
            arguments
                .iter()
                .map(|(key, value)| format!("--build-arg={key}={value}")),
        );
        // A remote builder keeps its result unless told otherwise.
        build
            .args(std::env::var_os("BUILDX_BUILDER").map(|_| "--load"))
            .args(work_folder.from_nothing.then_some("--no-cache"));
        work_folder.on_host(build.arg("--force-rm").arg(work_folder.source("/")))?;

        let image = fs::read_to_string(&id_file).or_failed("the stage's image ID")?;
        let container = process::output(Command::new("docker").args([
            "create",
            image.trim(),
            "never-started",
        ]))?;
        let taken = self.table.take.iter().try_for_each(|name| {
            let name = path::normalize(name)?;
            let to = disk::host_path(&work_folder.path("out"), &name);
            disk::make_folder(&disk::host_path(
                &work_folder.path("out"),
                path::parent(&name),
            ))?;
            let from = if name == "/" {
                format!("{container}:/.")
            } else {
                format!("{container}:{name}")
            };
            work_folder.on_host(
                Command::new("docker")
                    .args(["cp", "--follow-link", &from])
                    .arg(to),
            )
        });
        process::output(Command::new("docker").args(["rm", "--volumes", &container]))?;
        taken.map(|()| Vec::new())
    }
}

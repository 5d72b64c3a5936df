//! Reads Cargo's messages for what it built, and from what.

use std::path::Path;

use cargo_metadata::{Artifact, BuildScript, Message, Metadata};
use dunnage_store::{Context, Result, bad_input, disk, path};

use super::inputs::is_litter;
use super::mentions::WATCH;
use super::{CargoBuild, TARGET_DIR};
use crate::Package;
use crate::files::Patterns;
use crate::step::WorkFolder;

impl CargoBuild {
    /// Delivers what the package built, and returns the crates that were compiled for the target.
    pub(super) fn collect_artifacts(
        &self,
        work: &WorkFolder,
        metadata: &Metadata,
        messages: &[u8],
    ) -> Result<Vec<Package>> {
        // Build scripts and macros are compiled for the host, into another folder.
        let for_target = work.path(TARGET_DIR).join(self.triple);
        let mut packages = Vec::new();
        for message in Message::parse_stream(messages) {
            match message.or_failed("cargo's messages")? {
                Message::BuildScriptExecuted(script) => {
                    let package = &metadata[&script.package_id];
                    require_watched_inputs(work, package, &script, &self.excluded)?;
                }
                Message::CompilerArtifact(artifact) => {
                    let package = &metadata[&artifact.package_id];
                    if package.name == self.package && package.source.is_none() {
                        deliver(work, &artifact)?;
                    }
                    if artifact
                        .filenames
                        .iter()
                        .any(|file| file.starts_with(&for_target))
                    {
                        work.keep_licenses(&package.name, folder_of(package))?;
                        packages.push(describe(package));
                    }
                }
                _ => {}
            }
        }
        packages.sort();
        packages.dedup();
        Ok(packages)
    }
}

/// Puts a program or a C library into the output.
fn deliver(work: &WorkFolder, artifact: &Artifact) -> Result<()> {
    let libraries = artifact.filenames.iter().filter(|file| {
        artifact.target.is_cdylib() && matches!(file.extension(), Some("so" | "dylib"))
    });
    for file in artifact.executable.iter().chain(libraries) {
        work.deliver(file.as_std_path(), file.file_name().unwrap_or_default())?;
    }
    Ok(())
}

fn describe(package: &cargo_metadata::Package) -> Package {
    let name = package.name.as_str();
    let version = package.version.to_string();
    Package {
        license: package.license.clone(),
        ..Package::new(name, &version, format!("pkg:cargo/{name}@{version}"))
    }
}

fn folder_of(package: &cargo_metadata::Package) -> &Path {
    let manifest = package.manifest_path.as_std_path();
    manifest.parent().unwrap_or(manifest)
}

/// A build script may take a missing folder for an empty one, and succeed. So what it says that it
/// reads must be an input.
fn require_watched_inputs(
    work: &WorkFolder,
    package: &cargo_metadata::Package,
    script: &BuildScript,
    excluded: &Patterns,
) -> Result<()> {
    let printed = disk::read_if_present(script.out_dir.with_file_name("output").as_std_path())?;
    for line in String::from_utf8_lossy(&printed.unwrap_or_default()).lines() {
        if let Some((_, watched)) = line.split_once(WATCH)
            && let Some(missing) = left_out(work, folder_of(package), watched, excluded)
        {
            let error = bad_input!(
                "the build script of {} reads `{}`, which is not an input",
                package.name,
                &missing[1..]
            );
            return Err(error.hint("add it to `inputs`"));
        }
    }
    Ok(())
}

/// Something that the project has at or under `watched`, and that the copy of `package` lacks.
fn left_out(
    work: &WorkFolder,
    package: &Path,
    watched: &str,
    excluded: &Patterns,
) -> Option<String> {
    let name_of = |copy: &Path| {
        let relative = copy.strip_prefix(work.path("src")).ok()?;
        path::normalize(relative.to_str()?).ok()
    };
    let name = name_of(&package.join(watched))?;
    let original = disk::host_path(work.project.root(), &name);
    if name.contains("/.git") || !original.exists() {
        return None;
    }
    if !work.input(&name).exists() {
        return Some(name);
    }

    // To watch the whole package is a way to ask for a run every time.
    let holds_package = name_of(package).is_some_and(|own| path::strip(&own, &name).is_some());
    if holds_package || !original.is_dir() {
        return None;
    }
    let counts = |inner: &str| {
        let name = path::join(&name, inner);
        !name.contains("/.git") && !is_litter(&name) && !excluded.matches(&name)
    };
    let found = disk::walk(&original, &counts).ok()?;
    let mut names = found.files().map(|(inner, _)| path::join(&name, inner));
    names.find(|name| !work.input(name).exists())
}

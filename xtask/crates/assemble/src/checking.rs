//! Asks `dunnage_inspect` about an image, with what its config says.

use dunnage_inspect::{
    CheckOptions, Host, HostVerdict, LayerFault, Report, check, check_host, find_program,
};
use dunnage_oci::{Image, layer};
use dunnage_store::Tree;

use crate::{FileSystem, LayerChanges};

/// Checks an image as a container would start it.
pub fn check_image(image: &Image, files: &FileSystem, declared: &CheckOptions) -> Report {
    check(
        &files.map(|file| file.facts.clone()),
        &as_started(image, declared),
    )
}

/// Whether an image will run on `host`, in a container that adds `env` to its environment.
pub fn check_image_on_host(
    image: &Image,
    files: &FileSystem,
    declared: &CheckOptions,
    host: &Host,
    env: &[String],
) -> HostVerdict {
    let mut options = as_started(image, declared);
    options.env.extend_from_slice(env);
    check_host(&files.map(|file| file.facts.clone()), &options, host)
}

/// `declared`, with what the image's config says of how it is started.
pub fn as_started(image: &Image, declared: &CheckOptions) -> CheckOptions {
    CheckOptions {
        architecture: Some(image.platform().architecture.clone()),
        os: Some(image.platform().os.clone()),
        variant: image.platform().variant.clone(),
        user: setting(image, "User").map(str::to_owned),
        env: image.strings("Env"),
        entrypoint: image.program(),
        working_dir: setting(image, "WorkingDir").map(str::to_owned),
        ..declared.clone()
    }
}

/// [`check_image`], and whether an engine will take the layers that `files` come from.
pub fn check_image_and_layers(
    image: &Image,
    layers: &[LayerChanges],
    files: &FileSystem,
    declared: &CheckOptions,
) -> Report {
    let (report, refusals) = rayon::join(
        || check_image(image, files, declared),
        || layer::refusals(image, layers),
    );
    let faults = refusals.into_iter().map(|refusal| LayerFault {
        path: refusal.path,
        message: refusal.message,
        stops_every_engine: refusal.by_every_engine,
    });
    report.with_layers(faults.collect())
}

/// `options`, with the libraries, search folders and acceptances of `more` added. Its targets are
/// left alone.
pub fn with_declared(options: &CheckOptions, more: &CheckOptions) -> CheckOptions {
    fn union<T: Clone + PartialEq>(old: &[T], new: &[T]) -> Vec<T> {
        let added = new.iter().filter(|item| !old.contains(item));
        old.iter().chain(added).cloned().collect()
    }

    CheckOptions {
        dlopen: union(&options.dlopen, &more.dlopen),
        library_path: union(&options.library_path, &more.library_path),
        host_libraries: union(&options.host_libraries, &more.host_libraries),
        accept: union(&options.accept, &more.accept),
        ..options.clone()
    }
}

/// The real path of a program, as a container of the image would find it.
pub(crate) fn program_of<'a, F>(
    image: &Image,
    files: &'a Tree<F>,
    program: &str,
) -> Option<&'a str> {
    find_program(
        files,
        program,
        &image.strings("Env"),
        setting(image, "WorkingDir"),
    )
}

/// A string of the run configuration. An empty one counts as none.
pub(crate) fn setting<'a>(image: &'a Image, key: &str) -> Option<&'a str> {
    let value = image.run_config()[key].as_str();
    value.filter(|value| !value.is_empty())
}

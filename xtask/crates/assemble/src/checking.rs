//! Asks `dunnage_inspect` about an image, with what its config says.

use dunnage_inspect::{CheckOptions, Report, check, find_program};
use dunnage_oci::Image;
use dunnage_store::{Result, Tree, bad_input};

use crate::FileSystem;

/// Checks an image as a container would start it.
pub fn check_image(image: &Image, files: &FileSystem, declared: &CheckOptions) -> Report {
    let options = CheckOptions {
        architecture: Some(image.platform().architecture.clone()),
        env: image.strings("Env"),
        entrypoint: image.program(),
        working_dir: working_dir(image).map(str::to_owned),
        ..declared.clone()
    };
    check(&files.map(|file| file.facts.clone()), &options)
}

/// `options`, with the libraries and search folders of `more` added. Its targets are left alone.
pub fn with_declared(options: &CheckOptions, more: &CheckOptions) -> CheckOptions {
    fn union<T: Clone + PartialEq>(old: &[T], new: &[T]) -> Vec<T> {
        let added = new.iter().filter(|item| !old.contains(item));
        old.iter().chain(added).cloned().collect()
    }

    CheckOptions {
        dlopen: union(&options.dlopen, &more.dlopen),
        library_path: union(&options.library_path, &more.library_path),
        host_libraries: union(&options.host_libraries, &more.host_libraries),
        ..options.clone()
    }
}

/// The real path of the program that is `given`, or else of the entrypoint.
pub fn find_front<F>(image: &Image, files: &Tree<F>, given: Option<&str>) -> Result<String> {
    const HINT: &str = "name the front with --front PATH";

    let Some(program) = given.map(str::to_owned).or_else(|| image.program()) else {
        return Err(bad_input!("the image has no entrypoint").hint(HINT));
    };
    match find_program(files, &program, &image.strings("Env"), working_dir(image)) {
        Some(path) => Ok(path.into()),
        None => Err(bad_input!("`{program}` is not a file in the image").hint(HINT)),
    }
}

fn working_dir(image: &Image) -> Option<&str> {
    let folder = image.run_config()["WorkingDir"].as_str();
    folder.filter(|folder| !folder.is_empty())
}

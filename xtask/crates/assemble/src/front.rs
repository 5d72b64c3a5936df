//! The front is what a swap replaces: one program, or a folder that holds an application.

use dunnage_oci::Image;
use dunnage_store::{Entry, Error, Result, Tree, bad_input, path};

use crate::FileSystem;
use crate::checking::program_of;
use crate::payload::Payload;

const EXECUTABLE: u32 = 0o111;

/// The real path of the program or folder that is `given`, or else of the entrypoint.
pub fn find_front<F>(image: &Image, files: &Tree<F>, given: Option<&str>) -> Result<String> {
    const HINT: &str = "name the front with --front PATH";

    let absolute = given.filter(|given| given.starts_with('/'));
    if let Some((folder, entry)) = absolute.and_then(|given| files.resolve(given))
        && entry.is_folder()
        && folder != "/"
    {
        return Ok(folder.into());
    }

    let Some(program) = given.map(str::to_owned).or_else(|| image.program()) else {
        return Err(bad_input!("the image has no entrypoint").hint(HINT));
    };
    match program_of(image, files, &program) {
        Some(path) => Ok(path.into()),
        None => Err(bad_input!("`{program}` is not a file in the image").hint(HINT)),
    }
}

/// The front of a new image. `own` are the files and links that the front's payload put into it.
pub(crate) fn choose(
    image: &Image,
    files: &FileSystem,
    payload: &Payload,
    own: &[&str],
) -> Result<String> {
    let entrypoint = find_front(image, files, None).ok();
    let program = match (&entrypoint, own) {
        (Some(entrypoint), _) if own.contains(&entrypoint.as_str()) => Some(entrypoint.as_str()),
        (_, [only]) => Some(*only),
        _ => None,
    };

    // A script is seldom the whole of an application.
    let stands_alone = |program: &&str| {
        let entry = files.get(program).filter(|it| it.mode & EXECUTABLE != 0);
        let is_script = entry
            .and_then(Entry::as_file)
            .map(|it| it.facts.is_script());
        is_script == Some(false) || is_script == Some(true) && own.len() == 1
    };
    let front = program
        .filter(stands_alone)
        .or_else(|| own_folder(files, payload, own))
        .or(program);
    front
        .map(Into::into)
        .ok_or_else(|| is_unclear(payload.name))
}

/// The folder that holds all of the payload, and nothing else.
fn own_folder<'a>(files: &'a FileSystem, payload: &Payload, own: &[&str]) -> Option<&'a str> {
    let (folder, entry) = files.resolve(common_destination(payload)?)?;
    let inside = files.inside(folder).filter(|(_, it)| !it.is_folder());
    let all_inside = own.iter().all(|name| path::strip(name, folder).is_some());
    (entry.is_folder() && all_inside && inside.count() == own.len()).then_some(folder)
}

/// The deepest path, other than the root, that every rule's `to` is at or under.
pub(crate) fn common_destination<'a>(payload: &'a Payload) -> Option<&'a str> {
    let mut common = payload.rules.first()?.to.as_str();
    for rule in &payload.rules {
        while path::strip(&rule.to, common).is_none() {
            common = path::parent(common);
        }
    }
    Some(common).filter(|common| *common != "/")
}

pub(crate) fn is_unclear(payload: &str) -> Error {
    bad_input!("the front `{payload}` must hold the entrypoint, or just one file")
        .hint("or put all of it into a folder that holds nothing else, such as /app")
}

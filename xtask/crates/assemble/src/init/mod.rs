//! First recipes for a project, from what is in it.

mod program;

use std::collections::BTreeSet;

use dunnage_oci::{Cache, Opened, Reference};
use dunnage_store::{Result, Store, bad_input, disk, path};

use crate::find_front;
use dunnage_recipe::Project;
use dunnage_steps::process;
use program::Program;

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

/// Writes recipes and pins for the Cargo or Go program in `project`, on `base` if one is given, and
/// returns the names of the files.
pub fn init(
    project: &Project,
    base: Option<&Reference>,
    context: dunnage_steps::BuildContext,
) -> Result<Vec<String>> {
    let open = |base: &Reference| context.fetcher.open(&base.relative_to(project.root()));
    let opened = base.map(open).transpose()?;
    let mut written = write_recipes(project, base.zip(opened.as_ref()), context.store())?;
    dunnage_steps::lock(project, context, false)?;
    written.push(dunnage_recipe::pins::LOCK_FILE.into());
    Ok(written)
}

fn write_recipes(
    project: &Project,
    base: Option<(&Reference, &Opened)>,
    store: &Store,
) -> Result<Vec<String>> {
    let program = Program::find(project)?;
    program.iter().for_each(|program| {
        dunnage_store::progress::note(format!("found the program {}", program.name))
    });
    let folder = project
        .root()
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    let name = simple_name(program.as_ref().map_or(&folder, |program| &program.name));
    let mut files = Vec::new();
    let mut image = format!("name = {}\n", quoted(&name));
    match (&program, base) {
        (None, None) => {
            return Err(bad_input!(
                "{} has no Cargo.toml and no go.mod",
                project.root().display()
            )
            .hint(
                "run this in a Cargo or Go project, or start from an image with `dunnage init REF`",
            ));
        }
        (Some(program), None) => {
            let to = format!("/usr/bin/{}", program.name);
            image += &format!(
                "payloads = [\"glibc\"]\nfront = {}\ninstall_root = \"/usr\"\n\n[config]\nentrypoint = [{}]\n",
                quoted(&name),
                quoted(&to)
            );
            files.push((
                "payloads/glibc.toml".into(),
                include_str!("glibc.toml").into(),
            ));
            files.push((format!("payloads/{name}.toml"), program.payload(&name, &to)));
        }
        (program, Some((reference, opened))) => {
            image += &format!("base = {}\n", quoted(&reference.to_string()));
            if let Some(program) = program {
                let to = find_front(
                    &opened.image,
                    &opened.tree::<dunnage_inspect::Scanner>(Cache::Use(store))?,
                    None,
                )?;
                image += &format!("front = {}\n", quoted(&name));
                files.push((format!("payloads/{name}.toml"), program.payload(&name, &to)));
            }
            let native: Vec<_> = native_paths(project)
                .iter()
                .map(|name| quoted(name))
                .collect();
            image += "\n# What the image's native payload is built from, for `gate --commit`. This is a guess: complete it.\n";
            image += &format!("[adopt]\nnative = [{}]\n", native.join(", "));
        }
    }
    files.push((format!("images/{name}.toml"), image));
    if let Some((taken, _)) = files
        .iter()
        .find(|(file, _): &&(String, String)| project.root().join(file).exists())
    {
        return Err(bad_input!("{taken} exists already, so nothing was written")
            .hint("move it away to start again"));
    }
    files
        .iter()
        .try_for_each(|(file, text)| disk::replace(&project.root().join(file), text.as_bytes()))?;
    Ok(files.into_iter().map(|(file, _)| file).collect())
}

/// A name that serves for an image, a file and a step.
fn simple_name(name: &str) -> String {
    let lower = name.to_lowercase();
    let words: Vec<_> = lower
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect();
    if words.is_empty() || words == ["glibc"] {
        "app".into()
    } else {
        words.join("-")
    }
}

/// The top-level files and folders in git that hold native sources or their build.
fn native_paths(project: &Project) -> BTreeSet<String> {
    let tracked =
        process::output(process::git(project.root()).args(["ls-files", "-z"])).unwrap_or_default();
    let endings = [
        ".c",
        ".cc",
        ".cpp",
        ".cu",
        ".h",
        ".hip",
        ".metal",
        ".patch",
        ".cmake",
        "CMakeLists.txt",
        "CMakePresets.json",
        "Dockerfile",
    ];
    let native = tracked
        .split('\0')
        .filter(|file| endings.iter().any(|ending| file.ends_with(ending)));
    native
        .filter_map(|file| Some(path::names(file).next()?.to_owned()))
        .collect()
}

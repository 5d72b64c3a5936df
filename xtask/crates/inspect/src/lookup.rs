//! Finds files and programs in a tree as a process in its container would.

use dunnage_store::{Entry, Tree, path};

/// What Docker sets where an image does not.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const ANY_EXECUTE_BIT: u32 = 0o111;

/// The real path of the file that a container runtime starts when it is asked for `program`.
///
/// A name with a slash is a path, which starts at `working_dir` if it is relative. Any other name
/// is looked for in the `PATH` of `env`, a list of `KEY=value`, and the first executable file wins.
/// If no file of that name is executable, the first is returned, so that the caller can say what is
/// wrong with it.
pub fn find_program<'a, F>(
    tree: &'a Tree<F>,
    program: &str,
    env: &[String],
    working_dir: Option<&str>,
) -> Option<&'a str> {
    let open = |path: &str| {
        let (real_path, _) = open_file(tree, &absolute(path, working_dir.unwrap_or("/")))?;
        Some(real_path)
    };
    if program.contains('/') {
        return open(program);
    }

    let files: Vec<&str> = program_folders(env)
        .filter_map(|folder| open(&path::join(folder, program)))
        .collect();
    let executable = files.iter().find(|file| is_executable(tree, file));
    executable.or(files.first()).copied()
}

/// The folders of `PATH`.
pub(crate) fn program_folders(env: &[String]) -> impl Iterator<Item = &str> {
    variable(env, "PATH").unwrap_or(DEFAULT_PATH).split(':')
}

/// The value of a variable in a `KEY=value` list. The last setting wins.
pub fn variable<'a>(env: &'a [String], name: &str) -> Option<&'a str> {
    env.iter()
        .rev()
        .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

/// A relative path starts at `folder`.
pub(crate) fn absolute(path: &str, folder: &str) -> String {
    if path.starts_with('/') {
        path.into()
    } else {
        path::join(folder, path)
    }
}

/// A file's name up to the first dot: `libz` for `/lib/libz.so.1`.
pub(crate) fn stem(path: &str) -> &str {
    let name = path::file_name(path);
    name.split_once('.').map_or(name, |(stem, _)| stem)
}

/// Every path inside the folder that `folder` leads to, at any depth.
pub(crate) fn paths_inside<'a, F>(
    tree: &'a Tree<F>,
    folder: &str,
) -> impl Iterator<Item = &'a str> + use<'a, F> {
    tree.resolve(folder)
        .into_iter()
        .flat_map(|(real_folder, _)| tree.inside(real_folder))
        .map(|(path, _)| path)
}

/// The regular file that `open(2)` would find at an absolute path, with its real path.
pub(crate) fn open_file<'a, F>(tree: &'a Tree<F>, path: &str) -> Option<(&'a str, &'a F)> {
    let (real, entry) = tree.resolve(path)?;

    // The kernel does not step back out of a folder that is not there.
    for (step_back, _) in path.match_indices("/../") {
        let folder = tree.locate(&path[..step_back])?;
        if folder != "/" && !tree.get(&folder).is_some_and(Entry::is_folder) {
            return None;
        }
    }
    Some((real, entry.as_file()?))
}

pub(crate) fn is_executable<F>(tree: &Tree<F>, real_path: &str) -> bool {
    tree.get(real_path)
        .is_some_and(|entry| entry.mode & ANY_EXECUTE_BIT != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree() -> Tree<()> {
        let mut tree = Tree::new();
        tree.insert("/usr/bin/app".into(), Entry::file((), true));
        tree.insert("/opt/app".into(), Entry::file((), false));
        tree.insert("/srv/app".into(), Entry::folder());
        tree.insert("/bin".into(), Entry::link("usr/bin"));
        tree
    }

    #[test]
    fn a_bare_name_is_the_first_executable_file_on_the_path() {
        let tree = tree();
        let find = |path: &str| {
            let env = ["PATH=/usr/bin".into(), format!("PATH={path}")];
            find_program(&tree, "app", &env, None)
        };
        assert_eq!(find("/srv:/opt:/bin"), Some("/usr/bin/app"));
        assert_eq!(find("/srv:/opt"), Some("/opt/app"));
        assert_eq!(find("/srv"), None);
        assert_eq!(find_program(&tree, "app", &[], None), Some("/usr/bin/app"));
    }

    #[test]
    fn a_name_with_a_slash_starts_at_the_working_folder() {
        let tree = tree();
        let find = |program| find_program(&tree, program, &[], Some("/opt"));
        assert_eq!(find("./app"), Some("/opt/app"));
        assert_eq!(find("../bin/app"), Some("/usr/bin/app"));
        assert_eq!(find("/bin/app"), Some("/usr/bin/app"));
        assert_eq!(find("absent/../app"), None);
    }
}

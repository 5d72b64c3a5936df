//! Guesses the native files of another builder's image.
//!
//! A file that is wrongly called native makes `swap` refuse and name it, while one that is wrongly
//! left out ships untested. So every file is native unless it is known not to be.

use std::collections::BTreeSet;
use std::fs;

use dunnage_recipe::{Project, pins};
use dunnage_steps::files::Patterns;
use dunnage_steps::process;
use dunnage_store::{Result, disk, path};

use super::dockerfile::{self, Copied, Front};
use super::program::Program;
use super::quoted;

const DOCUMENT_ENDINGS: [&str; 3] = [".md", ".mdx", ".rst"];
const DOCUMENT_FOLDERS: [&str; 2] = ["/doc", "/docs"];
const OWN_FILES: [&str; 4] = [
    "images/*.toml",
    "payloads/*.toml",
    pins::LOCK_FILE,
    "matrix.toml",
];
/// A folder with such a file in it is never left out whole.
const NATIVE_ENDINGS: &str =
    ".c .cc .cpp .cxx .cu .cuh .h .hpp .hip .metal .patch .cmake CMakeLists.txt";

/// The files in git, by their paths in the project.
struct Tracked(Vec<String>);

/// The `[adopt]` table of an image's recipe.
pub(super) fn adopt_table(
    project: &Project,
    program: Option<&Program>,
    entrypoint: Option<&str>,
) -> Result<String> {
    let tracked = Tracked::list(project);
    let of_front = program.map(|it| tracked.of_front(it)).unwrap_or_default();
    let documents = tracked.documents();
    let own = OWN_FILES.map(String::from);

    let all_left_out = of_front.iter().chain(&documents).chain(&own);
    let left_out = Patterns::new(all_left_out.map(String::as_str))?;
    let front = program.map(|program| Front {
        tool: program.tool.name(),
        names: entrypoint.into_iter().chain([&*program.name]).collect(),
    });
    let mut forced = BTreeSet::new();
    for copied in tracked.copied_by_native_stages(project, front.as_ref()) {
        forced.extend(tracked.to_force(&copied, &left_out));
    }

    let mut table = String::from(
        "# What the image's native payload is built from. `swap` refuses a change to any of it.\n\
         [adopt]\n\
         native = [\n",
    );
    table += &group("Every file, and any new one, except:", "", &["**".into()]);
    table += &group("the front's,", "!", &of_front);
    table += &group("documentation,", "!", &documents);
    table += &group("and dunnage's own.", "!", &own);
    let comment = "A native stage of a Dockerfile copies these, so no exception applies to them.";
    table += &group(comment, "+", &Vec::from_iter(forced));
    Ok(table + "]\n")
}

/// Lines of the list, under a comment.
fn group(comment: &str, sign: &str, patterns: &[String]) -> String {
    if patterns.is_empty() {
        return String::new();
    }
    let mut lines = format!("    # {comment}\n");
    for pattern in patterns {
        let signed = format!("{sign}{}", pattern.trim_start_matches('/'));
        lines += &format!("    {},\n", quoted(&signed));
    }
    lines
}

impl Tracked {
    /// Outside git there are none.
    fn list(project: &Project) -> Self {
        let mut git = process::git(project.root());
        let listed = process::output(git.args(["ls-files", "-z"])).unwrap_or_default();
        let names = listed.split_terminator('\0');
        Self(names.map(|name| path::join("/", name)).collect())
    }

    fn inside(&self, folder: &str) -> impl Iterator<Item = &String> {
        let files = self.0.iter();
        files.filter(move |file| path::strip(file, folder).is_some())
    }

    fn has_native_source_in(&self, folder: &str) -> bool {
        let is_native = |file: &String| NATIVE_ENDINGS.split(' ').any(|it| file.ends_with(it));
        self.inside(folder).any(is_native)
    }

    fn of_front(&self, program: &Program) -> Vec<String> {
        let mut patterns = program.sources.clone();
        for embedded in &program.embedded {
            // A whole folder could gain a native file. And beside native sources, their build may
            // read the file too.
            let names_one_kind = ending(&embedded.pattern).is_some_and(|it| !it.contains('*'));
            let pattern = path::join(&embedded.folder, &embedded.pattern);
            let is_known = names_one_kind && !self.has_native_source_in(&embedded.folder);
            if is_known && !patterns.contains(&pattern) {
                patterns.push(pattern);
            }
        }
        patterns
    }

    fn documents(&self) -> Vec<String> {
        let mut patterns = Vec::from(DOCUMENT_ENDINGS.map(|ending| format!("**/*{ending}")));
        for folder in DOCUMENT_FOLDERS {
            if self.inside(folder).next().is_some() && !self.has_native_source_in(folder) {
                patterns.push(folder.into());
            }
        }
        patterns
    }

    /// The build context is not known, so each path is given from the project's root and from the
    /// Dockerfile's folder.
    fn copied_by_native_stages(&self, project: &Project, front: Option<&Front>) -> Vec<Copied> {
        let mut all = Vec::new();
        for file in self.0.iter().filter(|it| dockerfile::is_dockerfile(it)) {
            let Ok(text) = fs::read_to_string(disk::host_path(project.root(), file)) else {
                continue;
            };
            for copied in dockerfile::copied_by_native_stages(&text, front) {
                // `COPY . .` names nothing.
                if matches!(copied.source.as_str(), "" | "*") {
                    continue;
                }
                for context in ["/", path::parent(file)] {
                    let source = path::join(context, &copied.source);
                    all.push(Copied { source, ..copied });
                }
            }
        }
        all
    }

    /// The patterns that keep what a native stage copies in the list.
    fn to_force(&self, copied: &Copied, left_out: &Patterns) -> BTreeSet<String> {
        let mut forced = BTreeSet::new();
        // A source that is no pattern, or lies outside the project, names none of its files.
        let Ok(source) = Patterns::new([copied.source.as_str()]) else {
            return forced;
        };

        for file in self.0.iter().filter(|file| source.matches(file)) {
            let is_named = !source.matches(path::parent(file));
            if is_named || left_out.matches(&copied.source) {
                forced.insert(copied.source.clone());
                continue;
            }

            // In a folder that is copied, documents are still documents, and the front's sources
            // mean nothing to a stage without their compiler.
            let kind = ending(file).unwrap_or_default();
            let is_unread = DOCUMENT_ENDINGS.contains(&kind)
                || (matches!(kind, ".go" | ".rs") && !copied.has_front_tool);
            if left_out.matches(file) && !is_unread {
                forced.insert(match kind {
                    "" => file.clone(),
                    _ => format!("{}/**/*{kind}", copied.source),
                });
            }
        }
        forced
    }
}

/// From the last dot of its name.
fn ending(file: &str) -> Option<&str> {
    let name = path::file_name(file);
    name.rfind('.').map(|dot| &name[dot..])
}

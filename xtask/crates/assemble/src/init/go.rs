//! Finds the program of a Go module. It reads the sources as text, since no Go is pinned yet.

use std::fs;

use dunnage_recipe::Project;
use dunnage_store::{Context, Result, bad_input, disk, path};

use super::program::{Embedded, Program, Tool};
use super::setting;

const SOURCES: [&str; 6] = [
    "**/*.go",
    "go.mod",
    "go.sum",
    "go.work",
    "go.work.sum",
    "**/testdata",
];

struct Module {
    /// As in `example.com/team/tool/v2`.
    path: String,
    files: Vec<SourceFile>,
}

struct SourceFile {
    folder: String,
    text: String,
}

pub(super) fn program(project: &Project, entrypoint: Option<&str>) -> Result<Program> {
    let module = Module::read(project)?;
    let folder = module.main_folder(entrypoint)?;

    let mut settings = setting("package", format!(".{folder}").trim_end_matches('/'));
    if let Some(variable) = module.version_variable(folder) {
        settings += &setting("ldflags", &format!("-X {variable}={{version}}"));
    }
    if module.files.iter().any(|it| it.has_line("import \"C\"")) {
        settings += "cgo = true\n";
    }
    Ok(Program {
        name: module.program_name(folder).into(),
        tool: Tool::Go,
        settings,
        sources: SOURCES.map(String::from).into(),
        embedded: module.files.iter().flat_map(SourceFile::embedded).collect(),
    })
}

impl Module {
    fn read(project: &Project) -> Result<Self> {
        let manifest = fs::read_to_string(project.root().join("go.mod")).or_bad_input("go.mod")?;
        let directive = manifest
            .lines()
            .find_map(|it| it.trim().strip_prefix("module"));
        let Some(module_path) = directive.and_then(|rest| rest.split_whitespace().next()) else {
            return Err(bad_input!("go.mod names no module"));
        };

        let mut files = Vec::new();
        for (name, file) in disk::walk(project.root(), &is_seen_by_go)?.files() {
            if !name.ends_with(".go") || name.ends_with("_test.go") {
                continue;
            }
            let bytes = fs::read(&file.path).or_bad_input(name)?;
            let text = String::from_utf8_lossy(&bytes).into_owned();
            if !text.contains("//go:build ignore") {
                let folder = path::parent(name).to_owned();
                files.push(SourceFile { folder, text });
            }
        }
        Ok(Self {
            path: module_path.trim_matches('"').into(),
            files,
        })
    }

    /// The last part of its path, less a major version like `v2`.
    fn name(&self) -> &str {
        let is_version = |part: &str| {
            let number = part.strip_prefix('v');
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        };
        let mut parts = self.path.rsplit('/');
        parts.find(|part| !is_version(part)).unwrap_or(&self.path)
    }

    /// What `go build` calls the program in `folder`.
    fn program_name<'a>(&'a self, folder: &'a str) -> &'a str {
        match folder {
            "/" => self.name(),
            _ => path::file_name(folder),
        }
    }

    /// Of the program with the entrypoint's name, or else the module's, or else the topmost.
    fn main_folder(&self, entrypoint: Option<&str>) -> Result<&str> {
        let mains = self.files.iter().filter(|it| it.has_line("func main()"));
        let best = mains.map(|it| it.folder.as_str()).min_by_key(|folder| {
            let name = self.program_name(folder);
            let depth = path::names(folder).count();
            (Some(name) != entrypoint, name != self.name(), depth)
        });
        best.ok_or_else(|| bad_input!("the module has no `func main`"))
    }

    /// The two usual places: `version` in the program, and `Version` in a package `version`.
    fn version_variable(&self, main_folder: &str) -> Option<String> {
        let declares = |folder: &str, variable: &str| {
            let alone = format!("var {variable}");
            let in_a_group = format!("\t{variable} ");
            let mut files = self.files.iter().filter(|it| it.folder == folder);
            files.any(|it| it.has_line(&alone) || it.has_line(&in_a_group))
        };
        if declares(main_folder, "version") {
            return Some("main.version".into());
        }
        let mut usual = ["/version", "/internal/version", "/pkg/version"].into_iter();
        let package = usual.find(|folder| declares(folder, "Version"))?;
        Some(format!("{}{package}.Version", self.path))
    }
}

impl SourceFile {
    fn has_line(&self, start: &str) -> bool {
        self.text.lines().any(|line| line.starts_with(start))
    }

    fn embedded(&self) -> impl Iterator<Item = Embedded> {
        let lines = self.text.lines();
        let directives = lines.filter_map(|line| line.trim().strip_prefix("//go:embed "));
        let patterns = directives.flat_map(str::split_whitespace);
        patterns.map(|pattern| Embedded {
            folder: self.folder.clone(),
            pattern: pattern.trim_start_matches("all:").into(),
        })
    }
}

fn is_seen_by_go(name: &str) -> bool {
    let name = path::file_name(name);
    !name.starts_with(['.', '_']) && !["vendor", "testdata"].contains(&name)
}

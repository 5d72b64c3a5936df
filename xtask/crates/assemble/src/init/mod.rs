//! First recipes for a project, from what is in it.

mod cargo;
mod dockerfile;
mod go;
mod native;
mod program;
mod python;

use dunnage_inspect::Scanner;
use dunnage_oci::{Cache, Reference};
use dunnage_recipe::{Project, pins};
use dunnage_steps::BuildContext;
use dunnage_store::{Result, bad_input, disk, path, progress};

use crate::find_front;
use program::Program;

/// What `init` did.
pub struct Started {
    pub written: Vec<String>,
    /// The image's recipe, which is among them.
    pub image_file: String,
    /// Whether the recipes build a front.
    pub has_front: bool,
}

/// The recipes, before they are written.
struct Draft {
    name: String,
    /// The image's recipe, after its name.
    image: String,
    /// The name and the text of each payload's recipe.
    payloads: Vec<(String, String)>,
}

/// Writes recipes and pins for the Cargo, Go or Python program in `project`, on `base` if one is
/// given.
pub fn init(project: &Project, base: Option<&Reference>, context: BuildContext) -> Result<Started> {
    let draft = match base {
        Some(base) => Draft::on_base(project, base, context)?,
        None => Draft::on_glibc(project)?,
    };
    let mut started = draft.write(project)?;

    dunnage_steps::lock(project, context, &[], false)?;
    started.written.push(pins::LOCK_FILE.into());
    Ok(started)
}

impl Draft {
    fn on_glibc(project: &Project) -> Result<Self> {
        let Some(program) = find_program(project, None)? else {
            if project.root().join("pyproject.toml").exists() {
                return python::draft(project);
            }
            let root = project.root().display();
            let error = bad_input!("{root} has no Cargo.toml and no go.mod or pyproject.toml");
            return Err(error.hint(
                "run this in a Cargo, Go or Python project, \
                 or start from an image with `dunnage init REF`",
            ));
        };
        let name = simple_name(&program.name);
        let entrypoint = format!("/usr/bin/{}", program.name);

        let mut image = String::from("payloads = [\"glibc\"]\n");
        image += &setting("front", &name);
        image += &setting("install_root", "/usr");
        image += "# A native install runs on the host's glibc.\ninstall_omits = [\"/lib64\"]\n";
        image += &format!("\n[config]\nentrypoint = [{}]\n", quoted(&entrypoint));
        let payloads = vec![
            ("glibc".into(), include_str!("glibc.toml").into()),
            (name.clone(), program.payload(&name, &entrypoint)),
        ];
        Ok(Self {
            name,
            image,
            payloads,
        })
    }

    fn on_base(project: &Project, base: &Reference, context: BuildContext) -> Result<Self> {
        let opened = context
            .fetcher
            .open(&base.relative_to(project.root()), None)?;
        let entrypoint = opened.image.program();
        let entrypoint = entrypoint.as_deref().map(path::file_name);
        let program = find_program(project, entrypoint)?;

        let folder = project.root().file_name().unwrap_or_default();
        let name = match (&program, entrypoint) {
            (Some(program), _) => simple_name(&program.name),
            (None, Some(entrypoint)) => simple_name(entrypoint),
            (None, None) => simple_name(&folder.to_string_lossy()),
        };

        let mut image = setting("base", &base.to_string());
        let mut payloads = Vec::new();
        if let Some(program) = &program {
            let files = opened.tree::<Scanner>(Cache::Use(context.store()))?;
            let front = find_front(&opened.image, &files, None)?;
            image += &setting("front", &name);
            payloads.push((name.clone(), program.payload(&name, &front)));
        }
        image += "\n";
        image += &native::adopt_table(project, program.as_ref(), entrypoint)?;
        Ok(Self {
            name,
            image,
            payloads,
        })
    }

    fn write(self, project: &Project) -> Result<Started> {
        let has_front = !self.payloads.is_empty();
        let image_file = format!("images/{}.toml", self.name);
        let mut files = Vec::new();
        for (name, text) in self.payloads {
            files.push((format!("payloads/{name}.toml"), text));
        }
        files.push((
            image_file.clone(),
            setting("name", &self.name) + &self.image,
        ));

        for (file, _) in &files {
            if project.root().join(file).symlink_metadata().is_ok() {
                let error = bad_input!("{file} exists already, so nothing was written");
                return Err(error.hint("move it away to start again"));
            }
        }
        let mut written = Vec::new();
        for (file, text) in files {
            disk::replace(&project.root().join(&file), text.as_bytes())?;
            written.push(file);
        }
        Ok(Started {
            written,
            image_file,
            has_front,
        })
    }
}

/// Among several programs, the one with the name of the `entrypoint` is taken.
fn find_program(project: &Project, entrypoint: Option<&str>) -> Result<Option<Program>> {
    let program = if project.root().join("Cargo.toml").exists() {
        cargo::program(project, entrypoint)?
    } else if project.root().join("go.mod").exists() {
        go::program(project, entrypoint)?
    } else {
        return Ok(None);
    };
    progress::note(format!("found the program {}", program.name));
    Ok(Some(program))
}

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

/// A line of TOML.
fn setting(key: &str, value: &str) -> String {
    format!("{key} = {}\n", quoted(value))
}

/// A name that serves for an image, a file and a step, and is not the base payload's.
fn simple_name(name: &str) -> String {
    let lower = name.to_lowercase();
    let words = lower.split(|c: char| !c.is_ascii_alphanumeric());
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    if words.is_empty() || words == ["glibc"] {
        return "app".into();
    }
    words.join("-")
}

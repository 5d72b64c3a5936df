//! A stage of the user's own Dockerfile, built on a builder that sends back only some of its paths.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs::File;
use std::path::{Path, PathBuf};

use dunnage_store::{Context, Result, disk};
use serde_json::json;

use super::{Builder, PLATFORM};
use crate::extract;
use crate::step::WorkFolder;

const DEFINITION: &str = "bake.json";
const RESULT: &str = "taken.tar";

/// What `docker build` is told.
pub(in crate::step) struct Stage {
    /// A folder directly in the step's `tmp`.
    pub context: PathBuf,
    /// The Dockerfile, inside the context.
    pub file: PathBuf,
    pub name: Option<String>,
    pub platform: Option<String>,
    pub arguments: BTreeMap<String, String>,
    pub no_cache: bool,
}

impl Stage {
    /// Builds it, and puts its absolute `paths` into the step's output.
    pub fn take_on(&self, builder: &Builder, work: &WorkFolder, paths: &[String]) -> Result<()> {
        let scratch = work.path("tmp");
        disk::make_folder(&scratch.join("empty"))?;
        disk::replace(&scratch.join(DEFINITION), self.definition(paths).as_bytes())?;

        let mut bake = builder.buildx("bake");
        bake.current_dir(&scratch)
            .args(["--progress=plain", "--file", DEFINITION, "take"]);
        if let Err(error) = work.run_on_host(&bake) {
            builder.require_alive(&error, &scratch.join("empty"))?;
            return Err(error);
        }
        let result = File::open(scratch.join(RESULT)).or_failed("the builder's result")?;
        extract::archive(result, &work.path("out"), &|_| true)
    }

    /// Bake can give the result of one Dockerfile to another, so the user's needs no edit.
    fn definition(&self, paths: &[String]) -> String {
        let mut dockerfile = String::from("FROM scratch\n");
        let mut taken = BTreeMap::new();
        for (number, path) in paths.iter().enumerate() {
            // As arguments, the paths need no quoting.
            let _ = writeln!(dockerfile, "ARG FROM_{number} TO_{number}");
            let _ = writeln!(dockerfile, "COPY --from=stage $FROM_{number} $TO_{number}");
            taken.insert(format!("FROM_{number}"), without_wildcards(path));
            taken.insert(format!("TO_{number}"), path.clone());
        }

        // Bake asks for leave to use any path outside its working directory.
        let context = Path::new(self.context.file_name().unwrap_or_default());
        let file = self.file.strip_prefix(&self.context).unwrap_or(&self.file);
        let platforms = [self.platform.as_deref().unwrap_or(PLATFORM)];
        let stage = json!({
            "context": context.to_string_lossy(),
            "dockerfile": file.to_string_lossy(),
            "target": self.name.as_deref().unwrap_or_default(),
            "platforms": platforms,
            "args": self.arguments,
            "no-cache": self.no_cache,
            "output": ["type=cacheonly"],
        });
        let take = json!({
            "context": "empty",
            "dockerfile-inline": dockerfile,
            "contexts": {"stage": "target:stage"},
            "platforms": platforms,
            "args": taken,
            "output": [format!("type=tar,dest={RESULT}")],
        });

        // To bake, every string is a template.
        let definition = json!({"target": {"stage": stage, "take": take}}).to_string();
        definition.replace("${", "$${").replace("%{", "%%{")
    }
}

/// A pattern of `COPY` that matches `path` alone.
fn without_wildcards(path: &str) -> String {
    let pattern = path.replace('[', "[[]");
    pattern.replace('*', "[*]").replace('?', "[?]")
}

//! How to tell that a container of the image works. The builder knows no API: these say what to ask.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

/// The HTTP service that the image runs.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// The port inside the container.
    pub port: u16,
    /// Variables that every deployment must have. `deploy` sets them, and shows where the live container differs.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Must pass at `gate` and after `deploy`.
    #[serde(default)]
    pub probes: Vec<Probe>,
    /// Passes when the service has no work, for `deploy --wait-idle`.
    pub idle: Option<Probe>,
}

/// A request that must be answered with a 2xx status, and what the answer must hold.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Probe {
    pub path: String,
    /// JSON to POST. Without it the request is a GET.
    pub body: Option<String>,
    /// A JSON pointer, such as `/models`, to the part of the answer that is compared. The default is all of it.
    pub field: Option<String>,
    /// May hold `{version}`, the image's stamp.
    pub equals: Option<String>,
    /// May hold `{version}`.
    pub contains: Option<String>,
    /// The length of a list.
    pub count: Option<usize>,
    /// After `deploy`, the list is as long as it was before.
    #[serde(default)]
    pub same_count: bool,
}

/// What `gate` tries besides the service's probes.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Smoke {
    /// Where `gate --model PATH` is mounted, read-only.
    pub model: Option<String>,
    /// Asked only when a model is given.
    pub prompts: Vec<Probe>,
    /// Each runs in a container of its own, by name.
    pub commands: BTreeMap<String, SmokeCommand>,
}

/// Passes with status 0. Status 77 means that it could not be run here, for want of a device.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SmokeCommand {
    /// The program and its arguments.
    #[serde(deserialize_with = "program_and_arguments")]
    pub run: Vec<String>,
    /// Text that it must print. May hold `{version}`.
    pub contains: Option<String>,
    /// The line that it prints for each GPU that it has tested, with `{arch}` for the GPU. Without
    /// it, the command counts for no GPU.
    #[serde(default, deserialize_with = "line_with_arch")]
    pub gpu_line: Option<String>,
}

/// With no program, Docker would start the image's own, whose success says nothing.
fn program_and_arguments<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let words = Vec::<String>::deserialize(from)?;
    let is_blank = |word: &String| word.trim().is_empty();
    let is_empty_script =
        matches!(&words[..], [_, option, script] if option == "-c" && is_blank(script));
    if words.first().is_none_or(is_blank) || is_empty_script {
        return Err(D::Error::custom("a blank command is no test"));
    }
    Ok(words)
}

fn line_with_arch<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let line = String::deserialize(from)?;
    if !line.contains("{arch}") {
        return Err(D::Error::custom(
            "`gpu_line` must hold {arch}, or it would count for every GPU",
        ));
    }
    Ok(Some(line))
}

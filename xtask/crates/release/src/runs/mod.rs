//! Test runs that were made by other means: preflight runs in JSON, and JUnit reports.

mod junit;
mod rules;
mod run;
mod time;
mod versions;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use dunnage_inspect::Target;
use dunnage_store::text::BYTE_ORDER_MARK;
use dunnage_store::{Context, Error, Result, bad_input};
use serde::Deserialize;
use serde::de::IgnoredAny;

pub(crate) use rules::Column;
pub use rules::Rules;
pub(crate) use run::CheckId;
pub use run::{Format, Grade, Run};
pub use time::Time;
pub(crate) use versions::{WantedVersions, names_version};

use crate::gate::{Gate, GateFile};

/// A gate record lists every file of its image.
const MAX_FILE: u64 = 512 << 20;

/// `--run [TARGET=]FILE`
#[derive(Clone, Debug)]
pub struct RunFile {
    /// The target that the user says it ran on.
    pub target: Option<Target>,
    pub path: PathBuf,
}

impl FromStr for RunFile {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split_once('=') {
            Some((target, path)) if !Path::new(text).exists() => Self {
                target: Some(target.parse()?),
                path: path.into(),
            },
            _ => Self {
                target: None,
                path: text.into(),
            },
        })
    }
}

/// What a file of results holds.
pub(crate) enum Recorded {
    Run(Run),
    Gate(Box<GateFile>),
}

/// Enough of a JSON file to tell what it is.
#[derive(Deserialize)]
#[serde(expecting = "a run or a gate record")]
struct Outline {
    #[serde(rename = "predicateType")]
    predicate_type: Option<String>,
    meta: Option<IgnoredAny>,
    results: Option<IgnoredAny>,
}

impl Recorded {
    pub fn read(file: &Path) -> Result<Self> {
        let bytes = read_limited(file, MAX_FILE)?;
        let bytes = bytes
            .strip_prefix(BYTE_ORDER_MARK.as_bytes())
            .unwrap_or(&bytes);
        let recorded = match bytes.trim_ascii_start().first() {
            Some(b'<') => junit::parse(bytes).map(Self::Run),
            _ => Self::from_json(bytes),
        };
        recorded.map_err(|error| error.within(file.display()))
    }

    fn from_json(bytes: &[u8]) -> Result<Self> {
        const NEITHER: &str = "not a run or a gate record";

        let json = str::from_utf8(bytes).map_err(|_| bad_input!("it is not UTF-8 text"))?;
        let outline: Outline = serde_json::from_str(json).or_bad_input(NEITHER)?;
        match outline.predicate_type.as_deref() {
            Some(Gate::PREDICATE) => {
                let gate = serde_json::from_str(json).or_bad_input("not a gate record")?;
                Ok(Self::Gate(gate))
            }
            Some(other) => Err(bad_input!(
                "a statement of type `{other}` is no gate record"
            )),
            None if outline.meta.is_none() && outline.results.is_none() => Err(bad_input!(
                "{NEITHER}: it has no `meta`, `results` or `predicateType`"
            )),
            None => serde_json::from_str(json)
                .or_bad_input("not a run")
                .map(Self::Run),
        }
    }
}

impl Run {
    pub fn read(file: &Path) -> Result<Self> {
        match Recorded::read(file)? {
            Recorded::Run(run) => Ok(run),
            Recorded::Gate(_) => Err(bad_input!("{} is a gate record, not a run", file.display())),
        }
    }
}

fn read_limited(file: &Path, limit: u64) -> Result<Vec<u8>> {
    let name = file.display();
    let mut bytes = Vec::new();
    let opened = File::open(file).or_bad_input(&name)?;
    opened
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .or_bad_input(&name)?;
    if bytes.len() as u64 > limit {
        return Err(bad_input!(
            "{name} is over the limit of {} MiB",
            limit >> 20
        ));
    }
    Ok(bytes)
}

/// A text file of up to `limit` bytes.
pub(crate) fn read_text(file: &Path, limit: u64) -> Result<String> {
    String::from_utf8(read_limited(file, limit)?)
        .map_err(|_| bad_input!("{} is not UTF-8 text", file.display()))
}

//! The release matrix: what recorded runs and gates say of each surface. What was not measured is never green.

mod block;
mod markdown;
mod records;
mod row;
mod rules;
mod run;
mod table;
mod time;
mod versions;

pub use block::{Block, Freshness};
pub use records::{GateSummary, Records};
pub use row::{Cell, Row};
pub use rules::Rules;
pub use run::Run;
pub use table::Matrix;
pub use time::Time;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use dunnage_store::{Context, Result, bad_input};

/// A text file of up to `limit` bytes.
fn read_text(file: &Path, limit: u64) -> Result<String> {
    let opened = File::open(file).or_bad_input(file.display())?;
    let mut bytes = Vec::new();
    opened
        .take(limit + 1)
        .read_to_end(&mut bytes)
        .or_bad_input(file.display())?;
    if bytes.len() as u64 > limit {
        return Err(bad_input!(
            "{} is over the limit of {} MiB",
            file.display(),
            limit >> 20
        ));
    }
    String::from_utf8(bytes).map_err(|_| bad_input!("{} is not UTF-8 text", file.display()))
}

fn without_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

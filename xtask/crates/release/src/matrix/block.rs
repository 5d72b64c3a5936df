//! The part of a Markdown file that holds the matrix.

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use dunnage_store::text::without_byte_order_mark;
use dunnage_store::{Context, Result, bad_input, disk};
use serde::Serialize;

use super::Matrix;
use crate::runs::read_text;

const BEGIN: &str = "<!-- matrix:begin -->";
const END: &str = "<!-- matrix:end -->";
const MAX_FILE: u64 = 64 << 20;

pub struct Block {
    file: PathBuf,
    text: String,
    inside: Range<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Freshness {
    Current,
    Stale,
    Updated,
}

impl Block {
    pub fn find(file: &Path) -> Result<Self> {
        let text = read_text(file, MAX_FILE)?;
        let [(BEGIN, begin), (END, end)] = markers(&text)[..] else {
            let file = file.display();
            let error = bad_input!("{file} does not have exactly one block for the matrix");
            return Err(error.hint(format!(
                "give it a line `{BEGIN}`, and after that a line `{END}`"
            )));
        };
        Ok(Self {
            // The file that a link leads to is rewritten, and the link stays.
            file: file.canonicalize().or_bad_input(file.display())?,
            text,
            inside: begin..end,
        })
    }

    pub fn check(&self, matrix: &Matrix) -> Freshness {
        let written = self.text[self.inside.clone()].trim();
        match written.lines().eq(matrix.to_string().lines()) {
            true => Freshness::Current,
            false => Freshness::Stale,
        }
    }

    /// Leaves every byte outside the block as it is.
    pub fn update(mut self, matrix: &Matrix) -> Result<Freshness> {
        if self.check(matrix) == Freshness::Current {
            return Ok(Freshness::Current);
        }
        let mut block = format!("\n{matrix}\n");
        if self.text[..self.inside.start].ends_with("\r\n") {
            block = block.replace('\n', "\r\n");
        }
        self.text.replace_range(self.inside, &block);

        let name = self.file.display();
        let permissions = self.file.metadata().or_failed(&name)?.permissions();
        disk::replace_with(&self.file, |new| {
            new.write_all(self.text.as_bytes()).or_failed(&name)?;
            new.set_permissions(permissions).or_failed(&name)
        })?;
        Ok(Freshness::Updated)
    }
}

/// Each marker that is not in a code block, with the offset at which the matrix would touch it.
fn markers(text: &str) -> Vec<(&'static str, usize)> {
    let mut markers = Vec::new();
    let mut offset = 0;
    let mut is_in_code = false;
    for line in text.split_inclusive('\n') {
        match without_byte_order_mark(line).trim() {
            fence if fence.starts_with("```") || fence.starts_with("~~~") => {
                is_in_code = !is_in_code;
            }
            BEGIN if !is_in_code => markers.push((BEGIN, offset + line.len())),
            END if !is_in_code => markers.push((END, offset)),
            _ => {}
        }
        offset += line.len();
    }
    markers
}

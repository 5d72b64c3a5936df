//! The part of a Markdown file that holds the matrix.

use std::ops::Range;
use std::path::{Path, PathBuf};

use dunnage_store::{Context, Result, bad_input, disk};
use serde::Serialize;

use super::{Matrix, read_text, without_bom};

const BEGIN: &str = "<!-- matrix:begin -->";
const END: &str = "<!-- matrix:end -->";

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
        let text = read_text(file, 64 << 20)?;
        let (mut markers, mut start, mut is_code) = (Vec::new(), 0, false);
        for line in text.split_inclusive('\n') {
            match without_bom(line).trim() {
                fence if fence.starts_with("```") || fence.starts_with("~~~") => is_code = !is_code,
                BEGIN if !is_code => markers.push((BEGIN, start + line.len())),
                END if !is_code => markers.push((END, start)),
                _ => {}
            }
            start += line.len();
        }
        let [(BEGIN, begin), (END, end)] = markers[..] else {
            let error = bad_input!(
                "{} does not have exactly one block for the matrix",
                file.display()
            );
            return Err(error.hint(format!(
                "give it a line `{BEGIN}`, and after that a line `{END}`"
            )));
        };
        // Through a link, the file that is meant is rewritten, and the link stays.
        Ok(Self {
            file: file.canonicalize().or_bad_input(file.display())?,
            text,
            inside: begin..end,
        })
    }

    pub fn check(&self, matrix: &Matrix) -> Freshness {
        let is_same = self.text[self.inside.clone()]
            .trim()
            .lines()
            .eq(matrix.to_string().lines());
        if is_same {
            Freshness::Current
        } else {
            Freshness::Stale
        }
    }

    /// Leaves every byte outside the block as it is.
    pub fn update(mut self, matrix: &Matrix) -> Result<Freshness> {
        if self.check(matrix) == Freshness::Current {
            return Ok(Freshness::Current);
        }
        let line_end = if self.text[..self.inside.start].ends_with("\r\n") {
            "\r\n"
        } else {
            "\n"
        };
        self.text.replace_range(
            self.inside,
            &format!("\n{matrix}\n").replace('\n', line_end),
        );
        let permissions = self
            .file
            .metadata()
            .or_failed(self.file.display())?
            .permissions();
        disk::replace_with(&self.file, |new| {
            let written = std::io::Write::write_all(new, self.text.as_bytes());
            written
                .and_then(|()| new.set_permissions(permissions))
                .or_failed(self.file.display())
        })?;
        Ok(Freshness::Updated)
    }
}

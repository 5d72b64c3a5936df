//! The `image:` of one service in a Compose file. Every other byte of the file stays as it is.

use std::ops::Range;
use std::path::{Path, PathBuf};

use dunnage_store::disk::Output;
use dunnage_store::{Context, Result, bad_input};
use saphyr_parser::{Event, Parser, ScalarStyle, Span};

const MAX_FILE: u64 = 16 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

pub(super) struct ImageSetting {
    pub file: PathBuf,
    text: String,
    value: Range<usize>,
}

impl ImageSetting {
    /// The setting that counts, which is that of the last of `files` to have one.
    pub fn find(files: &[PathBuf], service: &str) -> Result<Self> {
        for file in files.iter().rev() {
            if let Some(found) = Self::in_file(file, service)? {
                return Ok(found);
            }
        }
        let error = bad_input!("the Compose service `{service}` has no `image:` of its own");
        Err(error.hint("write one directly under the service, and run `docker compose up -d`"))
    }

    pub fn in_file(file: &Path, service: &str) -> Result<Option<Self>> {
        let name = file.display();
        if file.metadata().or_bad_input(&name)?.len() > MAX_FILE {
            return Err(bad_input!("{name} is over the limit of {MAX_FILE} bytes"));
        }
        let text = std::fs::read_to_string(file).or_bad_input(&name)?;
        let value = locate(&text, &["services", service, "image"]).or_bad_input(&name)?;
        Ok(value.map(|value| Self {
            file: file.into(),
            text,
            value,
        }))
    }

    /// The value as it is written, with any quotes or variables.
    pub fn written(&self) -> &str {
        &self.text[self.value.clone()]
    }

    pub fn replace(mut self, written: &str) -> Result<()> {
        self.text.replace_range(self.value, written);
        Output::at(&self.file)?.write(self.text.as_bytes())
    }
}

/// One mapping or sequence that the parser is inside of.
enum Open {
    Sequence,
    /// With the key whose value comes next, if the last thing read was a key.
    Mapping(Option<String>),
}

/// The bytes of the scalar or alias that lies under the given keys.
fn locate(text: &str, keys: &[&str]) -> Result<Option<Range<usize>>, saphyr_parser::ScanError> {
    let yaml = text.trim_start_matches(BYTE_ORDER_MARK);
    let mut open = Vec::new();
    for parsed in Parser::new_from_str(yaml) {
        let (event, span) = parsed?;
        let scalar = match &event {
            Event::MappingStart(..) => {
                open.push(Open::Mapping(None));
                continue;
            }
            Event::SequenceStart(..) => {
                open.push(Open::Sequence);
                continue;
            }
            Event::MappingEnd | Event::SequenceEnd => {
                open.pop();
                String::new()
            }
            // A block scalar ends with its line break, so it cannot be replaced in place.
            Event::Scalar(_, ScalarStyle::Literal | ScalarStyle::Folded, ..) => String::new(),
            Event::Scalar(..) | Event::Alias(_) if is_at(&open, keys) => {
                let skipped = text.len() - yaml.len();
                let bytes = bytes_of(yaml, span);
                return Ok(Some(bytes.start + skipped..bytes.end + skipped));
            }
            Event::Scalar(value, ..) => value.to_string(),
            Event::Alias(_) => String::new(),
            _ => continue,
        };

        // Keys and values take turns.
        if let Some(Open::Mapping(key)) = open.last_mut() {
            *key = key.is_none().then_some(scalar);
        }
    }
    Ok(None)
}

fn is_at(open: &[Open], keys: &[&str]) -> bool {
    let is_under =
        |(open, key): (&Open, &&str)| matches!(open, Open::Mapping(Some(it)) if it == key);
    open.len() == keys.len() && open.iter().zip(keys).all(is_under)
}

/// The parser counts lines from 1, and characters within them from 0.
fn bytes_of(yaml: &str, span: Span) -> Range<usize> {
    let offset = |line: usize, column: usize| {
        let mut lines = yaml.split_inclusive('\n');
        let before: usize = lines.by_ref().take(line - 1).map(str::len).sum();
        let within = lines.next().unwrap_or_default().chars().take(column);
        before + within.map(char::len_utf8).sum::<usize>()
    };
    let start = offset(span.start.line(), span.start.col());
    let end = offset(span.end.line(), span.end.col());

    // The span of a quoted scalar runs on over any blanks and comment after it.
    let value = &yaml[start..end];
    let quote = value
        .chars()
        .next()
        .filter(|first| ['"', '\''].contains(first));
    match quote.and_then(|quote| value[1..].find(quote)) {
        Some(inside) => start..start + inside + 2,
        None => start..end,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image_of(text: &str) -> Option<&str> {
        let found = locate(text, &["services", "llm", "image"]).unwrap();
        found.map(|range| &text[range])
    }

    #[test]
    fn the_image_is_found_however_the_file_is_written() {
        let before =
            "# café ☕\nx-image: &shared base:1\nservices:\n  db: {image: db, llm: {image: no}}\n";
        for (service, value) in [
            ("  llm:\n    image: a:1\n", "a:1"),
            ("  llm:\n    image: a:1   # why\n    user: image\n", "a:1"),
            ("  'llm':\n    \"image\": \"a:1\"  # é\n", "\"a:1\""),
            (
                "  llm: {ports: [image, {image: no}], é: é, image: 'a:1' , user: x}",
                "'a:1'",
            ),
            (
                "  llm:\n    command: |\n      image: no\n    image: ${IMAGE:-a:1}",
                "${IMAGE:-a:1}",
            ),
            (
                "  llm:\n    labels:\n      image: no\n    image:\n      *shared\n",
                "*shared",
            ),
        ] {
            let clean = format!("{before}{service}");
            let from_windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
            assert_eq!(image_of(&clean), Some(value), "{clean}");
            assert_eq!(image_of(&from_windows), Some(value), "{clean}");
        }
        for service in [
            "  llm:\n    build: .\n",
            "  llm:\n    image: >\n      a:1\n",
            "",
        ] {
            assert_eq!(image_of(&format!("{before}{service}")), None, "{service}");
        }
    }
}

//! The `Field: value` paragraphs of indexes, control files and dpkg's status.

use dunnage_store::{Result, bad_input};

#[derive(Clone, Debug, Default)]
pub struct Paragraph(Vec<(String, String)>);

impl Paragraph {
    /// A value that goes on over several lines keeps its line breaks and indents.
    pub fn parse(text: &str) -> Result<Self> {
        let mut fields: Vec<(String, String)> = Vec::new();
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            if line.starts_with([' ', '\t'])
                && let Some((_, value)) = fields.last_mut()
            {
                value.extend(["\n", line]);
            } else if let Some((name, value)) = line.split_once(':') {
                fields.push((name.into(), value.trim().into()));
            } else {
                return Err(bad_input!("`{line}` is not a field"));
            }
        }
        Ok(Self(fields))
    }

    pub fn parse_all(text: &str) -> Result<Vec<Self>> {
        let paragraphs = text.split("\n\n").filter(|it| !it.trim().is_empty());
        paragraphs.map(Self::parse).collect()
    }

    /// Empty if the field is absent.
    pub fn get(&self, name: &str) -> &str {
        let found = self.0.iter().find(|it| it.0.eq_ignore_ascii_case(name));
        found.map_or("", |(_, value)| value)
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.0.retain(|it| !it.0.eq_ignore_ascii_case(name));
        self.0.push((name.into(), value.into()));
    }

    /// With `Package` first, where simple scanners look for it, and a blank line after.
    pub fn text(&self) -> String {
        let mut fields: Vec<_> = self.0.iter().collect();
        fields.sort_by_key(|(name, _)| (name != "Package", name != "Status"));

        let mut text = String::new();
        for (name, value) in fields {
            let gap = if value.starts_with('\n') { "" } else { " " };
            text.extend([name, ":", gap, value, "\n"]);
        }
        text + "\n"
    }
}

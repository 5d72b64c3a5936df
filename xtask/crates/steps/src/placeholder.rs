//! The path that a package was built for, which installing it replaces with the real prefix.

use std::io::{self, Read, Write};

use dunnage_store::{bad_input, disk};
use memchr::{memchr, memmem};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Placeholder {
    pub path: String,
    /// It stands in C strings, and nothing after such a string may move.
    pub is_binary: bool,
}

impl Placeholder {
    /// Copies a file, with `prefix` wherever it has the placeholder.
    pub fn fill(&self, prefix: &str, mut from: impl Read, to: impl Write) -> io::Result<()> {
        let length = self.path.len();
        if length == 0 {
            return Err(bad_input!("its prefix placeholder is empty").into());
        }
        if self.is_binary && prefix.len() > length {
            let error = bad_input!("it has room for a prefix of {length} bytes, not for {prefix}");
            return Err(error
                .hint("install it in a folder with a shorter path")
                .into());
        }

        let finder = memmem::Finder::new(&self.path);
        let mut output = Padded { to, owed: 0 };
        let mut pending = Vec::new();
        loop {
            let mut piece = from.by_ref().take(disk::BUFFER as u64);
            let is_at_end = piece.read_to_end(&mut pending)? == 0;
            // A placeholder that begins after this may end in the next piece.
            let settled = match is_at_end {
                true => pending.len(),
                false => pending.len().saturating_sub(length),
            };

            let mut done = 0;
            for start in finder.find_iter(&pending).take_while(|at| *at < settled) {
                output.copy(&pending[done..start])?;
                done = start + length;
                let would_double_slash = prefix == "/" && pending.get(done) == Some(&b'/');
                let prefix = if would_double_slash { "" } else { prefix };
                output.copy(prefix.as_bytes())?;
                if self.is_binary {
                    output.owed += length - prefix.len();
                }
            }

            let end = settled.max(done);
            output.copy(&pending[done..end])?;
            pending.drain(..end);
            if is_at_end {
                return output.pad();
            }
        }
    }
}

/// Makes up for the bytes that a C string has lost with NULs at its end.
struct Padded<W> {
    to: W,
    owed: usize,
}

impl<W: Write> Padded<W> {
    fn copy(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        if let Some(end) = memchr(0, bytes) {
            self.to.write_all(&bytes[..end])?;
            self.pad()?;
            bytes = &bytes[end..];
        }
        self.to.write_all(bytes)
    }

    fn pad(&mut self) -> io::Result<()> {
        self.to.write_all(&vec![0; std::mem::take(&mut self.owed)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(text: &str, prefix: &str, is_binary: bool) -> io::Result<String> {
        let path = "/building".into();
        let mut bytes = Vec::new();
        Placeholder { path, is_binary }.fill(prefix, text.as_bytes(), &mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn a_c_string_keeps_its_length_wherever_the_pieces_are_cut() {
        for before in disk::BUFFER - 30..disk::BUFFER + 2 {
            let start = "x".repeat(before);
            let text = format!("{start}/building/a:/building/b\0next");
            let found = filled(&text, "/usr/x1", true).unwrap();
            assert_eq!(&found[before..], "/usr/x1/a:/usr/x1/b\0\0\0\0\0next");
        }
    }

    #[test]
    fn the_root_is_one_slash() {
        let found = filled("/building/bin /building", "/", false);
        assert_eq!(found.unwrap(), "/bin /");
    }

    #[test]
    fn only_text_takes_a_longer_prefix() {
        let prefix = "/a/longer/path";
        assert_eq!(filled("/building", prefix, false).unwrap(), prefix);
        let error = filled("/building\0", prefix, true).unwrap_err();
        assert!(error.to_string().contains("room for a prefix of 9 bytes"));
    }
}

//! Paths inside a [`Tree`](crate::Tree): absolute, with no `.`, `..`, doubled or trailing slash.

use crate::{Result, bad_input};

/// Linux's `PATH_MAX`.
const MAX_LENGTH: usize = 4096;
/// Linux gives up on a path after following this many links.
pub(crate) const MAX_LINKS: usize = 40;

/// The one spelling of a path: `a/`, `./a` and `a/.` are all `/a`. One that climbs out of the root
/// is an error.
pub fn normalize(path: &str) -> Result<String> {
    if path.len() > MAX_LENGTH {
        return Err(bad_input!(
            "a path of {} bytes is over the limit of {MAX_LENGTH}",
            path.len()
        ));
    }

    let mut clean = String::with_capacity(path.len() + 1);
    for name in names(path) {
        if name == ".." {
            let Some(last_slash) = clean.rfind('/') else {
                return Err(bad_input!("the path `{path}` climbs out of the root"));
            };
            clean.truncate(last_slash);
        } else {
            clean.extend(["/", name]);
        }
    }
    Ok(if clean.is_empty() { "/".into() } else { clean })
}

/// The components of a path, less the empty ones and `.`.
pub fn names(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.split('/').filter(|name| !matches!(*name, "" | "."))
}

/// The folder that holds `path`. The root holds itself.
pub fn parent(path: &str) -> &str {
    match path.rfind('/') {
        Some(0) | None => "/",
        Some(slash) => &path[..slash],
    }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The folders above `path`, nearest first, without the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(parent(path)), |folder| Some(parent(folder)))
        .take_while(|folder| *folder != "/")
}

/// `below` inside `folder`, whether or not it begins with a slash.
pub fn join(folder: &str, below: &str) -> String {
    match below.trim_start_matches('/') {
        "" => folder.into(),
        below => [folder.trim_end_matches('/'), "/", below].concat(),
    }
}

/// What is left of `path` inside `folder`: empty for the folder itself, otherwise beginning with a
/// slash.
pub fn strip<'a>(path: &'a str, folder: &str) -> Option<&'a str> {
    path.strip_prefix(folder.trim_end_matches('/'))
        .filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// `a/b.py` for the bytecode `a/__pycache__/b.cpython-312.opt-1.pyc`, or Python 2's `a/b.pyc`.
pub fn python_source_of(bytecode: &str) -> Option<String> {
    let stem = bytecode.strip_suffix(".pyc")?;
    let Some((folder, name)) = stem.rsplit_once("/__pycache__/") else {
        return Some(format!("{stem}.py"));
    };
    let name = name.split(".opt-").next()?;
    let (module, _interpreter) = name.rsplit_once('.')?;
    Some(format!("{folder}/{module}.py"))
}

/// A file name as text. A byte that is not UTF-8 is written as a NUL and two hexadecimal digits.
/// No real name holds a NUL, so different names always stay different.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            text.push_str(&format!("\0{byte:02x}"));
        }
    }
    text
}

/// The inverse of [`from_bytes`].
pub fn to_bytes(name: &str) -> Vec<u8> {
    let mut pieces = name.split('\0');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for (digits, text) in pieces.filter_map(|piece| piece.split_at_checked(2)) {
        if let Ok(escaped) = u8::from_str_radix(digits, 16) {
            bytes.push(escaped);
        }
        bytes.extend(text.bytes());
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_one_path() {
        for spelling in ["a/", "./a", "a/.", "/a", "//a", "b/../a"] {
            assert_eq!(normalize(spelling).unwrap(), "/a");
        }
        assert_eq!(normalize("./").unwrap(), "/");
    }

    #[test]
    fn climbing_out_is_refused() {
        for path in ["..", "a/../../b", "/../etc"] {
            assert!(normalize(path).unwrap_err().message.contains("climbs out"));
        }
    }

    #[test]
    fn a_sibling_with_a_longer_name_is_not_inside() {
        assert_eq!(strip("/usr/lib64", "/usr/lib"), None);
        assert_eq!(strip("/usr/lib/a", "/usr/lib"), Some("/a"));
        assert_eq!(strip("/usr", "/"), Some("/usr"));
    }

    #[test]
    fn names_that_are_not_text_stay_apart() {
        assert_ne!(from_bytes(b"caf\xe9"), from_bytes(b"caf\xe8"));
        assert_eq!(to_bytes(&from_bytes(b"\xffcaf\xe9s")), b"\xffcaf\xe9s");
    }
}

//! The one comparison of two trees.

use std::fmt;

use crate::{Content, Entry, Kind, Tree};

/// How two trees differ at one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    Added,
    Removed,
    Content,
    LinkTarget,
    /// Also another device number.
    Type,
    Mode,
    Owner,
    ExtendedAttributes,
}

impl fmt::Display for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Added => "added",
            Self::Removed => "removed",
            Self::Content => "content differs",
            Self::LinkTarget => "link target differs",
            Self::Type => "type differs",
            Self::Mode => "mode differs",
            Self::Owner => "owner differs",
            Self::ExtendedAttributes => "extended attributes differ",
        })
    }
}

impl<F> Tree<F> {
    /// Each path at which `new` differs from this tree, in order, with the first [`Difference`]
    /// that applies to it. Files are compared by what `content` says of them.
    pub fn differences<'a>(
        &'a self,
        new: &'a Self,
        content: fn(&F) -> Content,
    ) -> impl Iterator<Item = (&'a str, Difference)> {
        self.beside(new).filter_map(move |(path, sides)| {
            let difference = match sides {
                [Some(old), Some(new)] => entry_difference(old, new, content)?,
                [Some(_), None] => Difference::Removed,
                [None, _] => Difference::Added,
            };
            Some((path, difference))
        })
    }
}

fn entry_difference<F>(
    old: &Entry<F>,
    new: &Entry<F>,
    content: fn(&F) -> Content,
) -> Option<Difference> {
    // Every field is named, so that a new one cannot be left out of the comparison.
    let Entry {
        kind,
        mode,
        owner,
        xattrs,
    } = old;

    if let Some(difference) = kind_difference(kind, &new.kind, content) {
        Some(difference)
    } else if *mode != new.mode {
        Some(Difference::Mode)
    } else if *owner != new.owner {
        Some(Difference::Owner)
    } else if *xattrs != new.xattrs {
        Some(Difference::ExtendedAttributes)
    } else {
        None
    }
}

fn kind_difference<F>(
    old: &Kind<F>,
    new: &Kind<F>,
    content: fn(&F) -> Content,
) -> Option<Difference> {
    match (old, new) {
        (Kind::File(old), Kind::File(new)) if content(old) == content(new) => None,
        (Kind::File(_), Kind::File(_)) => Some(Difference::Content),
        (Kind::Link(old), Kind::Link(new)) if old == new => None,
        (Kind::Link(_), Kind::Link(_)) => Some(Difference::LinkTarget),
        (Kind::Folder, Kind::Folder) => None,
        (Kind::Special(old), Kind::Special(new)) if old == new => None,
        _ => Some(Difference::Type),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(text: &str) -> Entry {
        Entry::file(Content::of(text.as_bytes()), false)
    }

    fn changed(change: impl FnOnce(&mut Entry)) -> Entry {
        let mut entry = file("old");
        change(&mut entry);
        entry
    }

    fn device(numbers: &str) -> Entry {
        Entry::new(Kind::Special(format!("char {numbers}")), 0o644)
    }

    #[test]
    fn each_path_that_differs_is_named_with_how() {
        let capability = [("security.capability".into(), "01".into())].into();
        let mut old = Tree::new();
        let mut new = Tree::new();
        for (path, before, after) in [
            ("/content", file("old"), file("new")),
            ("/device", device("1:3"), device("1:5")),
            ("/link", Entry::link("a"), Entry::link("b")),
            ("/mode", file("old"), changed(|it| it.mode = 0o4755)),
            ("/owner", file("old"), changed(|it| it.owner = (0, 1))),
            ("/same/device", device("1:3"), device("1:3")),
            ("/same/file", file("old"), file("old")),
            ("/same/link", Entry::link("a"), Entry::link("a")),
            ("/type", file("old"), Entry::folder()),
            ("/xattr", file("old"), changed(|it| it.xattrs = capability)),
        ] {
            old.insert(path.into(), before);
            new.insert(path.into(), after);
        }
        old.insert("/gone".into(), file("old"));
        new.insert("/new".into(), file("new"));

        let lines: Vec<_> = old
            .differences(&new, |content| *content)
            .map(|(path, how)| format!("{path}: {how}"))
            .collect();
        assert_eq!(
            lines,
            [
                "/content: content differs",
                "/device: type differs",
                "/gone: removed",
                "/link: link target differs",
                "/mode: mode differs",
                "/new: added",
                "/owner: owner differs",
                "/type: type differs",
                "/xattr: extended attributes differ",
            ]
        );
    }
}

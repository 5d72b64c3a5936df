//! How two entries at one path differ.

use std::collections::BTreeSet;

use dunnage_store::{Entry, Kind, Scanned};

use super::report::{Change, Changed, GpuChange, Names};
use crate::Facts;

type Scan = Entry<Scanned<Facts>>;

pub(super) fn compare(path: &str, old: &Scan, new: &Scan) -> Option<Changed> {
    let same_kind = match (&old.kind, &new.kind) {
        (Kind::File(old), Kind::File(new)) => old.content == new.content,
        (old, new) => old == new,
    };
    // Linux ignores the mode of a link, so tools write what they like.
    let same_mode = old.mode == new.mode || matches!(old.kind, Kind::Link(_));
    if same_kind && same_mode && old.owner == new.owner && old.xattrs == new.xattrs {
        return None;
    }
    let aspects = super::changes([old, new].map(|entry| aspects(entry).into_iter().collect()));
    let mut changed = Changed {
        path: path.into(),
        aspects,
        ..Changed::default()
    };
    if let (Some(old), Some(new), false) = (old.as_file(), new.as_file(), same_kind) {
        let (old, new) = (&old.facts, &new.facts);
        changed.needed =
            Names::between([old, new].map(|facts| facts.needed().iter().cloned().collect()));
        changed.exports = Names::between([old, new].map(exports));
        changed.gpu_code = gpu_change(old, new);
    }
    Some(changed)
}

/// Everything about an entry that fits in a few words.
fn aspects(entry: &Scan) -> Vec<(String, String)> {
    let mut aspects = vec![("owner", format!("{}:{}", entry.owner.0, entry.owner.1))];
    if !matches!(entry.kind, Kind::Link(_)) {
        aspects.push(("mode", format!("{:04o}", entry.mode)));
    }
    match &entry.kind {
        Kind::Folder => aspects.push(("type", "folder".into())),
        Kind::Special(what) => aspects.push(("type", what.clone())),
        Kind::Link(target) => {
            aspects.extend([("type", "link".into()), ("link target", target.clone())])
        }
        Kind::File(Scanned { content, facts }) => {
            aspects.extend([
                ("type", "file".into()),
                ("content", content.digest.to_string()),
                ("size", content.size.to_string()),
            ]);
            let elf = facts.elf();
            let objects = facts
                .gpu_objects()
                .into_keys()
                .collect::<Vec<_>>()
                .join(", ");
            let optional = [
                ("SONAME", facts.soname().map(String::from)),
                ("machine", elf.map(|elf| elf.machine.clone())),
                ("interpreter", elf.and_then(|elf| elf.interpreter.clone())),
                ("RPATH", elf.and_then(|elf| elf.rpath.clone())),
                ("RUNPATH", elf.and_then(|elf| elf.runpath.clone())),
                (
                    "glibc floor",
                    elf.and_then(|elf| Some(elf.glibc_floor()?.to_string())),
                ),
                (
                    "macOS floor",
                    facts
                        .macho()
                        .and_then(|macho| Some(macho.minimum_os?.to_string())),
                ),
                (
                    "GPU architectures",
                    Some(objects).filter(|objects| !objects.is_empty()),
                ),
            ];
            aspects.extend(
                optional
                    .into_iter()
                    .filter_map(|(name, value)| Some((name, value?))),
            );
        }
    }
    let attributes = entry.xattrs.iter().map(|(name, value)| {
        (
            if name == "security.capability" {
                "capabilities".into()
            } else {
                format!("attribute {name}")
            },
            value.clone(),
        )
    });
    aspects
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .chain(attributes)
        .collect()
}

fn exports(facts: &Facts) -> BTreeSet<String> {
    facts
        .elf()
        .into_iter()
        .flat_map(|elf| elf.exports.iter())
        .map(|symbol| symbol.to_string())
        .collect()
}

fn gpu_change(old: &Facts, new: &Facts) -> Option<GpuChange> {
    // A file that is all GPU code has no host code to blame.
    old.elf().and(new.elf())?;
    Some(match (old.gpu(), new.gpu()) {
        (None, None) => return None,
        (Some(old), Some(new)) if old.checksum.is_none() || new.checksum.is_none() => {
            GpuChange::NotCompared
        }
        (Some(old), Some(new)) if old == new => GpuChange::Identical,
        _ => GpuChange::Differs,
    })
}

impl Change {
    /// A digest is shortened, as people compare only its start.
    pub(super) fn line(&self) -> String {
        let [old, new] = [&self.old, &self.new].map(|value| match value.as_deref() {
            None => "(none)",
            Some(digest) if digest.starts_with("sha256:") => digest.get(..19).unwrap_or(digest),
            Some(value) => value,
        });
        format!("{}: {old} → {new}", self.name)
    }
}

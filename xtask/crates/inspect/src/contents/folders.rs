//! Sums up many files in a few folders, each as deep as it can be while it still matters.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use dunnage_store::path;

use super::Tally;

/// A folder is listed if it has one part in this many of all the bytes.
const SMALLEST_SHARE: u64 = 20;

/// Each file counts under the nearest listed folder above it. A file that is alone stands for
/// itself. The largest comes first.
pub(super) fn by_folder<'a>(files: impl Iterator<Item = (&'a str, u64)>) -> Vec<(&'a str, Tally)> {
    let mut pending = Pending(BTreeMap::new());
    let mut total = 0;
    for (file, size) in files {
        pending.add(path::parent(file), file, Tally::one(size));
        total += size;
    }

    // A folder sorts after the one that holds it, so the last has nothing pending inside it.
    let mut listed = Vec::new();
    while let Some((folder, (name, tally))) = pending.0.pop_last() {
        if tally.bytes * SMALLEST_SHARE >= total || path::parent(folder) == "/" {
            listed.push((name, tally));
        } else {
            pending.add(path::parent(folder), name, tally);
        }
    }
    listed.sort_by_key(|(name, tally)| (Reverse(tally.bytes), *name));
    listed
}

/// For each folder, what is in it and not yet listed, under the longest path that all of it shares.
struct Pending<'a>(BTreeMap<&'a str, (&'a str, Tally)>);

impl<'a> Pending<'a> {
    fn add(&mut self, folder: &'a str, name: &'a str, tally: Tally) {
        let merge = |(shared, sum): &mut (&'a str, Tally)| {
            *shared = folder;
            *sum += tally;
        };
        self.0
            .entry(folder)
            .and_modify(merge)
            .or_insert((name, tally));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_folders_stand_out_and_small_ones_are_summed() {
        let files = [
            ("/usr/lib/app/cuda/a", 600),
            ("/usr/lib/app/cuda/b", 200),
            ("/usr/lib/app/x/a", 30),
            ("/usr/lib/app/y/b", 30),
            ("/usr/bin/app", 138),
            ("/etc/one/file", 1),
            ("/top", 1),
        ];
        let listed = by_folder(files.into_iter());
        let listed: Vec<_> = listed.iter().map(|(name, it)| (*name, it.bytes)).collect();
        let expected = [
            ("/usr/lib/app/cuda", 800),
            ("/usr/bin/app", 138),
            ("/usr/lib/app", 60),
            ("/etc/one/file", 1),
            ("/top", 1),
        ];
        assert_eq!(listed, expected);
    }
}

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use dunnage_oci::place::LayoutSink;
use dunnage_store::disk;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tar::EntryType::{Directory, Link, Regular, Symlink};

use super::*;

/// A number that picks the type, a path, and a number that picks the mode and the data or target.
type Drawn = (u8, String, usize);

/// Paths are made of few names, so that entries collide.
fn layer_stacks() -> impl Strategy<Value = Vec<Vec<Drawn>>> {
    let entry = (0..10_u8, "[abc](/[abc]){0,2}", 0..4_usize);
    let layer = prop::collection::vec(entry, 1..7);
    prop::collection::vec(layer, 1..4)
}

/// The file that every hard link names. It sorts before all else.
const LINKED: &str = "0";

/// A name, with its type, mode, and data or link target.
fn entry_from((kind, name, choice): &Drawn) -> (String, (EntryType, u32, &'static str)) {
    let data = ["w", "x", "y", "z"][*choice];
    let target = ["a", "/b", "../c", "c/a"][*choice];
    let mode_bits = *choice as u32;
    let whiteout = match name.rsplit_once('/') {
        Some((folder, file)) => format!("{folder}/.wh.{file}"),
        None => format!(".wh.{name}"),
    };
    match kind {
        0..=2 => (name.clone(), (Regular, 0o640 + mode_bits, data)),
        3 | 4 => (name.clone(), (Directory, 0o750 + mode_bits, "")),
        5 => (name.clone(), (Symlink, 0o777, target)),
        6 => (name.clone(), (Link, 0, LINKED)),
        7 | 8 => (whiteout, (Regular, 0, "")),
        _ => (format!("{name}/.wh..wh..opq"), (Regular, 0, "")),
    }
}

/// Entries are sorted, parents first, as every builder writes them.
fn tar_from(layer: &[Drawn]) -> Vec<u8> {
    let mut entries = BTreeMap::new();
    for (name, (kind, mode, text)) in layer.iter().map(entry_from) {
        for (slash, _) in name.match_indices('/') {
            entries.insert(name[..slash].to_owned(), (Directory, 0o755, ""));
        }
        if kind != Directory {
            let inside = format!("{name}/");
            entries.retain(|other, _| !other.starts_with(&inside));
        }
        entries.insert(name, (kind, mode, text));
    }
    entries.insert(LINKED.into(), (Regular, 0o600, "linked"));

    let entries: Vec<_> = entries
        .iter()
        .map(|(name, &(kind, mode, text))| (kind, name.as_str(), mode, text))
        .collect();
    tar_of(&entries)
}

/// What is in `folder`, as if root had unpacked it.
fn owned_by_root(folder: &Path) -> Tree {
    let files = disk::walk(folder, &|_| true).unwrap();
    let mut tree = Tree::new();
    for (name, mut entry) in files.par_try_map(|_, file| file.hash()).unwrap() {
        entry.owner = (0, 0);
        tree.insert(name, entry);
    }
    tree
}

#[test]
fn generated_stacks_flatten_as_umoci_unpacks_them() {
    if !dunnage_testkit::have("umoci") {
        return;
    }
    let config = Config {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&layer_stacks(), |stack| {
        let bench = Bench::new();
        let opened = bench.image(stack.iter().map(|layer| bench.gzipped(&tar_from(layer))));
        let layout = LayoutSink::create(&bench.path("layout")).unwrap();
        opened.copy_to(&layout, Some("t")).unwrap();

        let mut umoci = Command::new("umoci");
        umoci
            .args(["raw", "unpack", "--rootless", "--image", "layout:t", "root"])
            .current_dir(bench.folder.path());
        let output = umoci.output().unwrap();
        prop_assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        prop_assert_eq!(
            contents(&opened).unwrap(),
            owned_by_root(&bench.path("root"))
        );
        Ok(())
    });
    outcome.unwrap();
}

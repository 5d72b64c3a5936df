use std::process::Command;

use dunnage_oci::place::LayoutSink;
use dunnage_store::disk;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tar::EntryType::{Directory, Link, Regular, Symlink};

use super::*;

/// Few names, so that entries collide: a kind, a path of one to three names, and a choice of data or target.
fn layer_stacks() -> impl Strategy<Value = Vec<Vec<(u8, String, usize)>>> {
    let entry = (0..10_u8, "[abc](/[abc]){0,2}", 0..4_usize);
    prop::collection::vec(prop::collection::vec(entry, 1..7), 1..4)
}

/// Entries are sorted, parents first, as every builder writes them.
fn tar_from(layer: &[(u8, String, usize)]) -> Vec<u8> {
    let mut entries = std::collections::BTreeMap::new();
    for (kind, name, choice) in layer {
        let (folder, file) = name
            .rsplit_once('/')
            .map_or(("", &**name), |(folder, file)| (folder, file));
        let (name, entry) = match kind {
            0..=2 => (
                name.clone(),
                (
                    Regular,
                    0o640 + *choice as u32,
                    ["w", "x", "y", "z"][*choice],
                ),
            ),
            3 | 4 => (name.clone(), (Directory, 0o750 + *choice as u32, "")),
            5 => (
                name.clone(),
                (Symlink, 0o777, ["a", "/b", "../c", "c/a"][*choice]),
            ),
            6 => (name.clone(), (Link, 0, "0")),
            7 | 8 => (
                format!("{folder}/.wh.{file}")
                    .trim_start_matches('/')
                    .into(),
                (Regular, 0, ""),
            ),
            _ => (format!("{name}/.wh..wh..opq"), (Regular, 0, "")),
        };
        for (at, _) in name.match_indices('/') {
            entries.insert(name[..at].to_owned(), (Directory, 0o755, ""));
        }
        entries.retain(|other: &String, _| {
            entry.0 == Directory || !other.starts_with(&format!("{name}/"))
        });
        entries.insert(name, entry);
    }
    entries.insert("0".into(), (Regular, 0o600, "linked"));
    tar_of(
        &entries
            .iter()
            .map(|(name, (kind, mode, text))| (*kind, &**name, *mode, *text))
            .collect::<Vec<_>>(),
    )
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
        opened
            .copy_to(
                &LayoutSink::create(&bench.folder.path().join("layout")).unwrap(),
                Some("t"),
            )
            .unwrap();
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
        let unpacked = disk::walk(&bench.folder.path().join("root"), &|_| true).unwrap();
        let unpacked = unpacked
            .par_try_map(|_, file| file.hash())
            .unwrap()
            .into_iter();
        let as_root = unpacked.map(|(name, entry)| {
            (
                name,
                dunnage_store::Entry {
                    owner: (0, 0),
                    ..entry
                },
            )
        });
        prop_assert_eq!(contents(&opened).unwrap(), as_root.collect::<Tree>());
        Ok(())
    });
    outcome.unwrap();
}

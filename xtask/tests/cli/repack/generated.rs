//! Generated stacks of layers, whose entries replace, hide and link to each other.

use std::collections::BTreeMap;

use dunnage_testkit::have;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tar::EntryType::{self, Directory, Fifo, Link, Regular, Symlink};

use super::BALLAST;
use crate::support::Project;

/// A number that picks the type, a path, and a number that picks all else.
type Drawn = (u8, String, usize);

/// Every layer has the first, and only the lowest the second. Both sort before all else.
const LINKED: [&str; 2] = ["0", "1"];

fn tar_from(layer: &[Drawn], is_lowest: bool) -> Vec<u8> {
    let mut entries: BTreeMap<String, (EntryType, usize)> = BTreeMap::new();
    for (kind, name, choice) in layer {
        let (name, kind) = match kind {
            0..=2 => (name.clone(), Regular),
            3 | 4 => (name.clone(), Directory),
            5 => (name.clone(), Symlink),
            6 | 7 => (name.clone(), Link),
            8 => (name.clone(), Fifo),
            9 | 10 => (
                format!("{}.wh.{}", &name[..name.len() - 1], &name[name.len() - 1..]),
                Regular,
            ),
            _ => (format!("{name}/.wh..wh..opq"), Regular),
        };
        for (slash, _) in name.match_indices('/') {
            entries.insert(name[..slash].into(), (Directory, *choice));
        }
        if kind != Directory {
            entries.retain(|other, _| !other.starts_with(&format!("{name}/")));
        }
        entries.insert(name, (kind, *choice));
    }
    for name in &LINKED[..if is_lowest { 2 } else { 1 }] {
        entries.insert((*name).into(), (Regular, 0));
    }

    let mut tar = tar::Builder::new(Vec::new());
    for (name, (kind, choice)) in entries {
        // A hard link's header repeats its file's.
        let variant = if kind == Link { 0 } else { choice };
        let has_data = kind == Regular && !name.contains(".wh.");
        let data = if has_data {
            ["w", "x", "yy", ""][choice]
        } else {
            ""
        };
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode([0o755, 0o750, 0o1777, 0o2700][variant]);
        header.set_uid(variant as u64);
        header.set_gid(3_000_000 * variant as u64);
        header.set_mtime(1_000_000 + variant as u64);
        header.set_size(data.len() as u64);
        match kind {
            Link => header.set_link_name(LINKED[choice % 2]).unwrap(),
            Symlink => header
                .set_link_name(["a", "/b", "../c", "c/a"][choice])
                .unwrap(),
            _ => {}
        }
        tar.append_data(&mut header, name, data.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

#[test]
fn generated_stacks_repack_to_what_umoci_unpacks_from_the_original() {
    if !have("umoci") {
        return;
    }
    // Paths are made of few names, so that entries collide.
    let entry = (0..12_u8, "[abc](/[abc]){0,2}", 0..4_usize);
    let stacks = prop::collection::vec(prop::collection::vec(entry, 1..9), 2..5);
    let config = Config {
        cases: 24,
        max_shrink_iters: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };

    let cases = (stacks, 0..3_usize, prop::bool::weighted(0.3));
    let outcome = TestRunner::new(config).run(&cases, |(stack, kept, is_divided)| {
        let project = Project::new();
        let mut layers = Vec::new();
        for (number, layer) in stack.iter().enumerate() {
            layers.push(format!("{number}.tar"));
            project.write(&layers[number], tar_from(layer, number == 0));
        }
        if is_divided {
            project.sh(&format!("to=large/opt; {BALLAST}"));
            layers.push("large".into());
        }
        let base = layers[..kept].join(" ");
        project.with_functions(&format!("pack it {}; pack base {base}", layers.join(" ")));

        let repacked = project.repack("it", "--keep-base oci:../in:base");
        prop_assert!(!is_divided || super::layers_of(&repacked).len() > kept + 4);
        project.assert_unpacks_alike("it");
        Ok(())
    });
    outcome.unwrap();
}

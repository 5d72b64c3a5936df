//! What engines refuse in a layer, and which image of an index is taken.

use std::process::Command;

use dunnage_oci::{Cache, Index, Platform, layer};
use serde_json::json;
use tar::EntryType::{Directory, Link, Regular, Symlink};

use super::*;

/// Each refusal as a sentence up to the layer's name, and whether every engine refuses.
fn refusals(tars: &[Vec<u8>]) -> Vec<(String, bool)> {
    let bench = Bench::new();
    let opened = bench.image(tars.iter().map(|tar| bench.gzipped(tar)));
    let changes = opened.all_changes::<()>(Cache::Distrust).unwrap();
    let mut found = Vec::new();
    for refusal in layer::refusals(&opened.image, &changes) {
        let what = refusal.message.split(" in layer").next().unwrap();
        found.push((format!("{} {what}", refusal.path), refusal.by_every_engine));
    }
    found
}

#[test]
fn what_only_some_engines_refuse_is_told_from_what_all_do() {
    let lower = tar_of(&[(Regular, "low", 0o644, "")]);
    let sound = tar_of(&[
        (Regular, ".wh.a", 0o644, ""),
        (Directory, "a/", 0o755, ""),
        (Regular, "a/.wh..wh..opq", 0o644, ""),
        (Regular, "low", 0o644, ""),
        (Link, "a/b", 0o644, "low"),
    ]);
    assert_eq!(refusals(&[lower.clone(), sound]), []);

    let faulty = tar_of(&[
        (Directory, "a/", 0o755, ""),
        (Directory, "./a", 0o755, ""),
        (Link, "b", 0o644, "low"),
        (Regular, "c", 0o644, ""),
        (Regular, "c/d", 0o644, ""),
        (Symlink, "e", 0o777, ""),
    ]);
    assert_eq!(
        refusals(&[lower, faulty]),
        [
            ("/a is listed twice".into(), false),
            ("/b is a hard link to a file that is not".into(), false),
            ("/c/d lies inside a file".into(), false),
            ("/e is a link with an empty or overlong target".into(), true),
        ]
    );
}

#[test]
fn a_name_is_too_long_where_the_real_tar_cannot_make_it() {
    for length in [255, 256] {
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        header.set_mode(0o644);
        let mut tar = tar::Builder::new(Vec::new());
        tar.append_data(&mut header, "n".repeat(length), std::io::empty())
            .unwrap();
        let tar = tar.into_inner().unwrap();

        let bench = Bench::new();
        std::fs::write(bench.path("layer.tar"), &tar).unwrap();
        let mut unpack = Command::new("tar");
        unpack
            .args(["-xf", "layer.tar", "--no-same-owner"])
            .current_dir(bench.path(""));
        let unpacks = unpack.output().unwrap().status.success();
        assert_eq!(refusals(&[tar]).is_empty(), unpacks, "{length}");
    }
}

#[test]
fn the_nearest_variant_is_taken_in_whatever_order_they_are_listed() {
    for (offered, wanted, taken) in [
        ("amd64 amd64/v2 amd64/v3", "amd64/v2", Some("amd64/v2")),
        ("amd64 amd64/v2 amd64/v4", "amd64/v3", Some("amd64/v2")),
        ("amd64 amd64/v3", "amd64/v2", Some("amd64")),
        ("amd64 amd64/v3", "amd64", Some("amd64")),
        ("amd64/v2 amd64/v3", "amd64", Some("amd64/v2")),
        ("amd64/v3 arm64", "amd64/v2", None),
        ("amd64 arm64/v8", "arm64", Some("arm64/v8")),
        ("arm/v6 arm/v7", "arm", Some("arm/v7")),
    ] {
        let platform = |name: &str| format!("linux/{name}").parse::<Platform>().unwrap();
        let mut entries = Vec::new();
        for name in offered.split(' ') {
            let mut entry = Descriptor::new(
                media::OCI_MANIFEST,
                dunnage_store::Content::of(name.as_bytes()),
            );
            entry.other.insert("platform".into(), json!(platform(name)));
            entries.push(entry);
        }
        for _ in 0..entries.len() {
            entries.rotate_left(1);
            let index = Index::new(entries.clone());
            let chosen = index.select(Some(&platform(wanted))).ok();
            assert_eq!(
                chosen.and_then(Descriptor::platform),
                taken.map(platform),
                "{offered}"
            );
        }
    }
}

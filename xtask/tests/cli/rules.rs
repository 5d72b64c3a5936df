//! Rules of the repository, as tests.

use std::collections::BTreeSet;

use cargo_metadata::DependencyKind;

use crate::support::{Project, repository};

#[test]
fn the_crates_depend_on_each_other_as_the_architecture_page_says() {
    let metadata = cargo_metadata::MetadataCommand::new()
        .current_dir(repository())
        .no_deps()
        .exec()
        .unwrap();
    let dependencies_of = |name: &str| {
        let full_name = format!("dunnage-{name}");
        let package = metadata.packages.iter().find(|it| it.name == full_name);
        let ours: BTreeSet<_> = package
            .unwrap()
            .dependencies
            .iter()
            .filter(|dependency| dependency.kind == DependencyKind::Normal)
            .filter_map(|dependency| dependency.name.strip_prefix("dunnage-"))
            .collect();
        Vec::from_iter(ours).join(" ")
    };

    for (name, wanted) in [
        ("store", ""),
        ("oci", "store"),
        ("inspect", "store"),
        ("remote", "oci store"),
        ("recipe", "inspect oci store"),
        ("steps", "inspect oci recipe store"),
        ("assemble", "inspect oci recipe steps store"),
        ("release", "assemble inspect oci recipe remote steps store"),
        ("deploy", "assemble inspect oci recipe release remote store"),
    ] {
        assert_eq!(dependencies_of(name), wanted, "{name}");
    }
}

#[test]
fn the_builder_does_not_know_what_it_builds() {
    // mlx5 is the driver of InfiniBand cards, and no relation of MLX.
    let search = format!(
        "cd '{}/xtask'; grep -rliE 'llama|endpoint_exclusive|mlx([^5]|$)' src crates/*/src",
        repository().display()
    );
    let found = Project::new().try_sh(&search);
    assert_eq!(found.stdout, "");
    assert_eq!(found.status, 1, "{}", found.stderr);
}

#[test]
fn the_published_schemas_are_current() {
    let root = repository().display();
    Project::new().sh(&format!(
        "for kind in image payload; do
            dunnage schema $kind | diff - '{root}'/docs/schema/$kind.json
        done"
    ));
}

#[test]
fn the_pins_are_current() {
    let project = Project::new();
    let root = repository().display();
    for folder in [
        ".",
        "examples/cmake-cuda",
        "examples/python-service",
        "xtask/dev/ci/micromamba",
    ] {
        project.sh(&format!(
            "rm -rf ./*
            for part in images payloads checksums; do
                cp -r '{root}/{folder}'/$part .
            done
            dunnage lock
            diff -r checksums '{root}/{folder}/checksums'"
        ));
    }
}

#[test]
fn init_writes_the_glibc_payload_that_this_repository_uses() {
    let read = |name| std::fs::read_to_string(repository().join(name)).unwrap();
    assert_eq!(
        read("payloads/glibc.toml"),
        read("xtask/crates/assemble/src/init/glibc.toml")
    );
}

#[test]
fn the_completions_are_valid_bash_and_know_the_options() {
    Project::new().sh("dunnage completions bash > completions
        bash -n completions
        grep -q -e --cache-from completions");
}

/// The first release wrote this store, with its gate and proof.
#[test]
fn what_the_first_release_stored_still_opens() {
    let project = Project::demo();
    project.sh(&format!(
        "mkdir ../cache; tar -C ../cache -xzf '{}/xtask/tests/cli/store-v1.tgz'",
        repository().display()
    ));
    project
        .try_sh("dunnage verify example/demo:2-cpu")
        .expect(0, &["the proof holds"]);
    project.sh("printf three >> server
        VERSION=3 dunnage swap example/demo:2-cpu
        dunnage cache trim --max-gb 0
        dunnage verify example/demo:1-cpu");
}

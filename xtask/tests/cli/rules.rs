//! Rules of the repository, as tests.

use std::collections::BTreeSet;

use crate::support::{Project, repository};

#[test]
fn the_crates_depend_on_each_other_as_the_architecture_page_says() {
    let metadata = cargo_metadata::MetadataCommand::new()
        .current_dir(repository())
        .no_deps()
        .exec()
        .unwrap();
    let arrows = |name: &str| -> BTreeSet<String> {
        let package = metadata
            .packages
            .iter()
            .find(|package| package.name == format!("dunnage-{name}"))
            .unwrap();
        let normal = package
            .dependencies
            .iter()
            .filter(|dependency| dependency.kind == cargo_metadata::DependencyKind::Normal);
        normal
            .filter_map(|dependency| Some(dependency.name.strip_prefix("dunnage-")?.to_owned()))
            .collect()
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
        ("deploy", "assemble oci recipe release remote store"),
    ] {
        assert_eq!(Vec::from_iter(arrows(name)).join(" "), wanted, "{name}");
    }
}

#[test]
fn the_builder_does_not_know_what_it_builds() {
    let search = format!(
        "cd '{}/xtask'; grep -rliE 'llama|endpoint_exclusive|mlx' src crates/*/src",
        repository().display()
    );
    let found = Project::new().try_sh(&search);
    assert_eq!((found.status, &*found.stdout), (1, ""));
}

#[test]
fn the_published_schemas_and_the_pins_are_current() {
    let project = Project::new();
    let root = repository().display();
    project.sh(&format!(
        "for kind in image payload; do dunnage schema $kind | diff - '{root}'/docs/schema/$kind.json; done"
    ));
    for folder in [".", "examples/cmake-cuda", "xtask/dev/ci/micromamba"] {
        project.sh(&format!("rm -rf ./*; for part in images payloads checksums; do cp -r '{root}/{folder}'/$part .; done; dunnage lock; diff -r checksums '{root}/{folder}/checksums'"));
    }
    project.sh(&format!(
        "cmp '{root}/payloads/glibc.toml' '{root}/xtask/crates/assemble/src/init/glibc.toml'"
    ));
    project.sh("dunnage completions bash > completions; bash -n completions; grep -q -e --cache-from completions");
}

/// Promise of compatibility: this layout was written by the first release, with its gate, proof and store.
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
    project.sh("printf three >> server; VERSION=3 dunnage swap example/demo:2-cpu; dunnage cache trim --max-gb 0; dunnage verify example/demo:1-cpu");
}

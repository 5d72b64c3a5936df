//! What `diff` sees, and what it must not.

use std::collections::BTreeMap;

use dunnage_inspect::{Diff, Facts, Side, diff};
use dunnage_store::{Entry, Scanned, Tree};
use serde_json::{Value, json};

use crate::formats::fatbins;
use crate::support::*;

type Files = Tree<Scanned<Facts>>;

fn between(old: &Files, new: &Files, paths: &[&str]) -> Diff {
    let pins = &BTreeMap::new();
    let [old, new] = [old, new].map(|tree| Side {
        tree,
        config: &Value::Null,
        pins,
    });
    diff(old, new, &strings::<Vec<_>>(paths))
}

#[test]
fn the_same_files_give_the_line_for_a_release_record() {
    let root = Root::empty();
    root.write("/rocblas/library/TensileLibrary_lazy_gfx1151.dat", "index");
    root.write("/rocblas/library/Kernels_gfx1151.co", "code");
    let same = between(&root.scanned(), &root.scanned(), &[]);
    assert!(same.is_same());
    assert_eq!(
        same.to_text(),
        "4 = 4 entries, no SONAME or symlink change, 2/2 gfx1151 kernels\n"
    );
}

#[test]
fn every_aspect_of_an_entry_is_a_difference() {
    let root = Root::empty();
    root.write("/file", "one");
    root.link("/link", "file");
    let old = root.scanned();
    let file = old.get("/file").unwrap();
    root.write("/file", "two");
    let capability = [("security.capability".into(), "01".into())].into();
    for (path, entry, line) in [
        (
            "/file",
            Entry {
                mode: 0o4755,
                ..file.clone()
            },
            "mode: 0755 → 4755",
        ),
        (
            "/file",
            Entry {
                owner: (77, 78),
                ..file.clone()
            },
            " → 77:78",
        ),
        (
            "/file",
            Entry {
                xattrs: capability,
                ..file.clone()
            },
            "capabilities: (none) → 01",
        ),
        (
            "/file",
            root.scanned().get("/file").unwrap().clone(),
            "content: sha256:7692c3ad3540 → sha256:3fc4ccfe7458",
        ),
        ("/file", Entry::folder(), "type: file → folder"),
        ("/link", Entry::link("other"), "link target: file → other"),
        ("/new", Entry::folder(), "Added\n  /new"),
    ] {
        let mut new = old.clone();
        new.insert(path.into(), entry);
        let found = between(&old, &new, &[]);
        assert!(
            !found.is_same() && found.to_text().contains(line),
            "{line} is not in {}",
            found.to_text()
        );
    }
}

#[test]
fn a_library_shows_what_changed_for_those_who_load_it() {
    let root = Root::empty();
    let build = |glibc: &str, soname: &str, source: &str| {
        root.library(
            "/sdk/libc.so.6",
            "void c() {}",
            &[
                "-nostdlib",
                &root.versions(&format!("GLIBC_{glibc} {{ c; }};")),
            ],
        );
        root.library(
            "/lib/libk.so",
            source,
            &[
                "-nostdlib",
                "/sdk/libc.so.6",
                &format!("-Wl,-soname,{soname}"),
            ],
        );
        root.scanned()
    };
    let old = build("2.27", "libk.so.1", "void c(); void gone() { c(); }");
    let found = between(
        &old,
        &build("2.38", "libk.so.2", "void c(); void fresh() { c(); }"),
        &["/lib/"],
    );
    assert_eq!(
        found.summary(),
        "2 = 2 entries (1 changed), 1 SONAME change, 0 symlink changes, glibc floor 2.27 → 2.38"
    );
    let exports = &found.changed[0].exports;
    assert_eq!(
        (&exports.removed, &exports.added),
        (&strings(&["gone"]), &strings(&["fresh"]))
    );
}

#[test]
fn gpu_code_is_compared_apart_from_host_code() {
    let root = Root::empty();
    let build = |section: &[u8], host_code: &str| {
        root.library_with_section("/gpu/libk.so", ".nv_fatbin", section, host_code);
        root.scanned()
    };
    let mut section = fatbins(&["sm_75 sm_90"]);
    let old = build(&section, "");
    let moved = build(&section, "const char padding[9000] = {1}; void f() {}");
    assert!(
        between(&old, &moved, &[])
            .to_text()
            .contains("GPU code identical: only host code moved")
    );
    *section.last_mut().unwrap() ^= 1;
    assert!(
        between(&old, &build(&section, ""), &[])
            .to_text()
            .contains("GPU code differs")
    );
    let dropped = between(&old, &build(&fatbins(&["sm_90"]), ""), &[]);
    assert!(dropped.to_text().contains("/gpu on sm_75: native → none"));
}

#[test]
fn a_path_narrows_it_through_links() {
    let root = Root::empty();
    root.write("/usr/lib/payload/file", "same");
    root.write("/usr/lib/payload2", "old");
    root.link("/lib", "usr/lib");
    let old = root.scanned();
    root.write("/usr/lib/payload2", "new");
    assert_eq!(
        between(&old, &root.scanned(), &["/lib/payload"]).to_text(),
        "2 = 2 entries, no SONAME or symlink change\n"
    );
    assert!(!between(&old, &root.scanned(), &["lib/payload2"]).is_same());
}

#[test]
fn the_run_configuration_counts_but_labels_pins_and_spelling_do_not() {
    let (tree, old_pins, new_pins) = (
        &Tree::new(),
        &BTreeMap::new(),
        &[("engine".into(), "v2".into())].into(),
    );
    let old = json!({"Env": ["A=1", "B=2"], "Cmd": null, "User": "", "Labels": {"version": "1"}, "Volumes": {}});
    let to = |config: Value| {
        diff(
            Side {
                tree,
                config: &old,
                pins: old_pins,
            },
            Side {
                tree,
                config: &config,
                pins: new_pins,
            },
            &[],
        )
    };
    let same = to(
        json!({"Env": ["B=2", "A=1"], "Labels": {"version": "2"}, "WorkingDir": "/", "Tty": false}),
    );
    assert!(same.is_same() && same.to_text().contains("engine: (none) → v2"));
    let changed = to(
        json!({"Env": ["A=1", "B=3"], "ExposedPorts": {"80/tcp": {}}, "Healthcheck": {"Retries": 3}}),
    );
    let names: Vec<_> = changed.config.iter().map(|change| &change.name).collect();
    assert_eq!(
        names,
        ["Env B", "ExposedPorts 80/tcp", "Healthcheck Retries"]
    );
    assert!(!changed.is_same());
}

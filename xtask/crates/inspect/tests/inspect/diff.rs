//! What `diff` sees, and what it must not.

use std::collections::BTreeMap;

use dunnage_inspect::{Diff, Facts, Side, diff};
use dunnage_store::{Entry, Scanned, Tree};
use serde_json::{Value, json};

use crate::formats::fatbins;
use crate::support::*;

type Files = Tree<Scanned<Facts>>;

fn between(old: &Files, new: &Files, paths: &[&str]) -> Diff {
    let no_pins = BTreeMap::new();
    let side = |tree| Side {
        tree,
        config: &Value::Null,
        pins: &no_pins,
    };
    diff(side(old), side(new), &strings::<Vec<_>>(paths))
}

#[track_caller]
fn assert_shows(diff: &Diff, words: &str) {
    let text = diff.to_text();
    assert!(text.contains(words), "{words} is not in {text}");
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

    let mut setuid = file.clone();
    setuid.mode = 0o4755;
    let mut owned = file.clone();
    owned.owner = (77, 78);
    let mut capable = file.clone();
    capable.xattrs = [("security.capability".into(), "01".into())].into();
    root.write("/file", "two");
    let rewritten = root.scanned().get("/file").unwrap().clone();
    let digests = "content: sha256:7692c3ad3540 → sha256:3fc4ccfe7458";

    for (path, entry, line) in [
        ("/file", setuid, "mode: 0755 → 4755"),
        ("/file", owned, " → 77:78"),
        ("/file", capable, "capabilities: (none) → 01"),
        ("/file", rewritten, digests),
        ("/file", Entry::folder(), "type: file → folder"),
        ("/link", Entry::link("other"), "link target: file → other"),
        ("/new", Entry::folder(), "Added\n  /new"),
    ] {
        let mut new = old.clone();
        new.insert(path.into(), entry);
        let found = between(&old, &new, &[]);
        assert!(!found.is_same(), "{line}");
        assert_shows(&found, line);
    }
}

#[test]
fn the_mode_of_a_link_is_no_difference_and_hides_none() {
    let with_link = |mode, owner| {
        let link = Entry {
            mode,
            owner,
            ..Entry::link("file")
        };
        Files::from_iter([("/link".into(), link)])
    };
    let old = with_link(0o777, (0, 0));
    assert!(between(&old, &with_link(0o755, (0, 0)), &[]).is_same());

    let owned = between(&old, &with_link(0o755, (1, 1)), &[]);
    assert_shows(&owned, "owner: 0:0 → 1:1");
}

#[test]
fn a_library_shows_what_changed_for_those_who_load_it() {
    let root = Root::empty();
    let build = |glibc: &str, soname: &str, source: &str| {
        let libc = "/sdk/libc.so.6";
        let versions = root.version_script(&format!("GLIBC_{glibc} {{ c; }};"));
        root.library(libc, "void c() {}", &["-nostdlib", &versions]);
        let soname_flag = format!("-Wl,-soname,{soname}");
        root.library("/lib/libk.so", source, &["-nostdlib", libc, &soname_flag]);
        root.scanned()
    };
    let old = build("2.27", "libk.so.1", "void c(); void gone() { c(); }");
    let new = build("2.38", "libk.so.2", "void c(); void fresh() { c(); }");

    let found = between(&old, &new, &["/lib/"]);
    assert_eq!(
        found.summary(),
        "2 = 2 entries (1 changed), 1 SONAME change, 0 symlink changes, glibc floor 2.27 → 2.38"
    );
    let exports = &found.changed[0].exports;
    assert_eq!(exports.removed, ["gone"]);
    assert_eq!(exports.added, ["fresh"]);
}

#[test]
fn gpu_code_is_compared_apart_from_host_code() {
    let root = Root::empty();
    let build = |section: &[u8], host_code: &str| {
        root.library_with_section_and_code("/gpu/libk.so", ".nv_fatbin", section, host_code, &[]);
        root.scanned()
    };
    let mut section = fatbins(&["sm_75 sm_90"]);
    let old = build(&section, "");
    let since_old = |new: Files| between(&old, &new, &[]);

    let moved = since_old(build(&section, "const char pad[9000] = {1}; void f() {}"));
    assert_shows(&moved, "GPU code identical: only host code moved");

    *section.last_mut().unwrap() ^= 1;
    let one_bit_flipped = since_old(build(&section, ""));
    assert_shows(&one_bit_flipped, "GPU code differs");

    let target_dropped = since_old(build(&fatbins(&["sm_90"]), ""));
    assert_shows(&target_dropped, "/gpu on sm_75: native → none");
}

#[test]
fn a_path_narrows_it_through_links() {
    let root = Root::empty();
    root.write("/usr/lib/payload/file", "same");
    root.write("/usr/lib/payload2", "old");
    root.link("/lib", "usr/lib");
    let old = root.scanned();
    root.write("/usr/lib/payload2", "new");
    let new = root.scanned();

    assert_eq!(
        between(&old, &new, &["/lib/payload"]).to_text(),
        "2 = 2 entries, no SONAME or symlink change\n"
    );
    assert!(!between(&old, &new, &["lib/payload2"]).is_same());
}

#[test]
fn the_run_configuration_counts_but_labels_pins_and_spelling_do_not() {
    let old = Side {
        tree: &Tree::new(),
        config: &json!({
            "Env": ["A=1", "B=2"],
            "Cmd": null,
            "User": "",
            "Labels": {"version": "1"},
            "Volumes": {},
        }),
        pins: &BTreeMap::new(),
    };
    let new_pins = BTreeMap::from([("engine".into(), "v2".into())]);
    let since_old = |config: Value| {
        let new = Side {
            config: &config,
            pins: &new_pins,
            ..old
        };
        diff(old, new, &[])
    };

    let same = since_old(json!({
        "Env": ["B=2", "A=1"],
        "Labels": {"version": "2"},
        "WorkingDir": "/",
        "Tty": false,
    }));
    assert!(same.is_same());
    assert_shows(&same, "engine: (none) → v2");

    let changed = since_old(json!({
        "Env": ["A=1", "B=3"],
        "ExposedPorts": {"80/tcp": {}},
        "Healthcheck": {"Retries": 3},
    }));
    assert!(!changed.is_same());
    let names: Vec<_> = changed.config.iter().map(|change| &change.name).collect();
    assert_eq!(
        names,
        ["Env B", "ExposedPorts 80/tcp", "Healthcheck Retries"]
    );
}

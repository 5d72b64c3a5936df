//! Which package owns a path.

use std::collections::BTreeSet;
use std::process::Command;

use dunnage_inspect::{Facts, Packages, is_package_database};
use dunnage_store::{Entry, Tree};

use crate::support::{can_run, run, stream};

const SITE: &str = "/venv/lib/python3.12/site-packages";

/// A file whose text begins with `-> ` is a link.
pub fn tree_of(files: &[(&str, &str)]) -> Tree<Facts> {
    let mut tree = Tree::new();
    for (path, text) in files {
        let path = path.replace("SITE", SITE);
        let entry = match text.strip_prefix("-> ") {
            Some(target) => Entry::link(target),
            None => Entry::file(stream(&path, text.as_bytes(), 7), false),
        };
        tree.insert(path, entry);
    }
    tree
}

/// Each file is given as its path, its text, and the owners that it must turn out to have.
#[track_caller]
fn assert_owners(files: &[(&str, &str, &str)]) {
    let texts: Vec<_> = files.iter().map(|(path, text, _)| (*path, *text)).collect();
    let tree = tree_of(&texts);
    let packages = Packages::of(&tree, |facts| facts);
    for (path, _, expected) in files {
        let owners = packages.owners(&path.replace("SITE", SITE));
        let owners: Vec<_> = owners
            .map(|it| format!("{} {} {}", it.kind, it.name, it.version))
            .collect();
        assert_eq!(owners.join(" + "), *expected, "{path}");
    }
}

#[test]
fn dpkg_owns_through_a_merged_usr_and_diversions() {
    let status = "Package: dash\nStatus: install ok installed\nVersion: 1\n\
        Description: a shell\n Version: 9\n\n\
        Package: libc6\nArchitecture: amd64\nStatus: install ok installed\nVersion: 2\n\n\
        Package: gone\nStatus: deinstall ok config-files\nVersion: 3\n";
    let dash = "/.\n/bin\n/bin/dash\n/bin/sh\n/absent\n";
    assert_owners(&[
        ("/var/lib/dpkg/status", status, ""),
        (
            "/var/lib/dpkg/diversions",
            "/bin/sh\n/bin/sh.old\ndash\n",
            "",
        ),
        ("/var/lib/dpkg/info/dash.list", dash, "deb dash 1"),
        ("/var/lib/dpkg/info/dash.postinst", "", "deb dash 1"),
        (
            "/var/lib/dpkg/info/libc6:amd64.list",
            "/bin/sh",
            "deb libc6 2",
        ),
        ("/var/lib/dpkg/info/gone.list", "/etc/gone", ""),
        ("/etc/gone", "", ""),
        ("/bin", "-> usr/bin", ""),
        ("/usr/bin/dash", "", "deb dash 1"),
        ("/usr/bin/sh", "-> dash", "deb dash 1"),
        ("/usr/bin/sh.old", "", "deb libc6 2"),
    ]);
}

#[test]
fn distroless_and_apk_databases_are_read() {
    let sums = "d41d8cd9  usr/share/zone info\n";
    let apk = "P:musl\nV:1.2-r0\nF:lib\nR:ld.so\nZ:Q1\nF:etc\nR:a\n\nP:base\nV:3\nF:etc\nR:b\n";
    let tzdata = "deb tzdata 2025";
    assert_owners(&[
        (
            "/var/lib/dpkg/status.d/tz",
            "Package: tzdata\nVersion: 2025",
            tzdata,
        ),
        ("/var/lib/dpkg/status.d/tz.md5sums", sums, tzdata),
        ("/usr/share/zone info", "", tzdata),
        ("/lib/apk/db/installed", apk, ""),
        ("/lib/ld.so", "", "apk musl 1.2-r0"),
        ("/etc/a", "", "apk musl 1.2-r0"),
        ("/etc/b", "", "apk base 3"),
    ]);
}

#[test]
fn a_wheel_owns_its_record_its_scripts_and_its_bytecode() {
    let record = "ns/__init__.py,sha256=x,0\r\n\"ns/a,\"\"b\"\".py\",,\r\n../../../bin/tool,,\r\n\
        ns/v-1.dist-info/RECORD,,\r\nns/v.py,,\r\n";
    let ours = "python my-tool 1.0+cu130";
    let both = "python my-tool 1.0+cu130 + python other 2";
    assert_owners(&[
        ("SITE/My_Tool-1.0+cu130.dist-info/RECORD", record, ours),
        ("SITE/My_Tool-1.0+cu130.dist-info/INSTALLER", "uv", ours),
        (
            "SITE/other-2.dist-info/RECORD",
            "ns/__init__.py,,",
            "python other 2",
        ),
        ("SITE/ns/__init__.py", "", both),
        ("SITE/ns/__pycache__/__init__.cpython-312.pyc", "", both),
        ("SITE/ns/a,\"b\".py", "", ours),
        ("SITE/ns/v-1.dist-info/RECORD", "v.py,,", ours),
        ("SITE/ns/v.py", "", ours),
        ("SITE/ns/__pycache__/v.cpython-312.opt-1.pyc", "", ours),
        ("SITE/ns/__pycache__/removed.cpython-312.pyc", "", ""),
        ("/venv/bin/tool", "", ours),
        (
            "/root/.cache/uv/archive-v0/x/other-2.dist-info/RECORD",
            "",
            "",
        ),
    ]);
}

#[test]
fn an_egg_owns_its_listed_files_or_else_its_modules() {
    assert_owners(&[
        (
            "SITE/a-1-py3.12.egg-info/installed-files.txt",
            "../ns/a.py",
            "python a 1",
        ),
        (
            "SITE/a-1-py3.12.egg-info/top_level.txt",
            "ns\nfree",
            "python a 1",
        ),
        (
            "SITE/Zope.b-2.egg-info/top_level.txt",
            "ns\n\nsingle\n",
            "python zope-b 2",
        ),
        ("SITE/ns/a.py", "", "python a 1"),
        ("SITE/ns/b.py", "", "python zope-b 2"),
        ("SITE/single.py", "", "python zope-b 2"),
        ("SITE/free.py", "", ""),
    ]);
}

#[test]
fn conda_owns_its_python_packages_until_pip_replaces_them() {
    let record = |name: &str| {
        let site = "lib/python3.12/site-packages";
        let files = [
            format!("{site}/{name}-1.dist-info/RECORD"),
            format!("{site}/{name}.py"),
        ];
        serde_json::json!({"name": name, "version": "1", "build": "h0", "files": files}).to_string()
    };
    assert_owners(&[
        ("/venv/conda-meta/a-1-h0.json", &record("a"), "conda a 1-h0"),
        ("/venv/conda-meta/b-1-h0.json", &record("b"), "conda b 1-h0"),
        ("/venv/conda-meta/damaged.json", "{", ""),
        ("/venv/pkgs/c/site-packages/c-1.dist-info/RECORD", "", ""),
        (
            "/srv/pkgs/site-packages/d-1.dist-info/RECORD",
            "",
            "python d 1",
        ),
        ("SITE/a-1.dist-info/RECORD", "a.py,,", "conda a 1-h0"),
        ("SITE/a.py", "", "conda a 1-h0"),
        ("SITE/b-2.dist-info/RECORD", "b.py,,", "python b 2"),
        ("SITE/b.py", "", "python b 2"),
    ]);
}

#[test]
fn the_packages_of_this_machine_are_those_that_dpkg_lists() {
    if !can_run(&["dpkg-query", "--version"]) {
        return;
    }
    let status = "/var/lib/dpkg/status";
    assert!(is_package_database(status));
    let tree = tree_of(&[(status, &std::fs::read_to_string(status).unwrap())]);
    let packages = Packages::of(&tree, |facts| facts);
    let ours = packages.all().iter();
    let ours: BTreeSet<_> = ours
        .map(|it| format!("{} {}", it.name, it.version))
        .collect();

    let format = "${db:Status-Status} ${Package} ${Version}\n";
    let listed = run(Command::new("dpkg-query").args(["--show", "--showformat", format]));
    let installed = listed
        .lines()
        .filter_map(|it| it.strip_prefix("installed "));
    assert_eq!(ours, installed.map(str::to_owned).collect());
}

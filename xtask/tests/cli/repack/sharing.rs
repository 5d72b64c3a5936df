//! Two releases, each repacked by itself, share the layers of what did not change.

use dunnage_testkit::{have, smallest_program};
use serde_json::Value;

use super::{BALLAST, layers_of};
use crate::support::Project;

/// Repacks both tags with nothing remembered, and returns the files in the second's new layers.
fn new_files(project: &Project, old: &str, new: &str) -> String {
    let old = project.repack(old, "");
    project.sh("rm -r $DUNNAGE_CACHE");
    let new = project.repack(new, "");

    let is_new = |layer: &&Value| !layers_of(&old).contains(layer);
    let mut files = Vec::new();
    for layer in layers_of(&new).iter().filter(is_new) {
        let blob = layer["blob"]["digest"].as_str().unwrap().replace(':', "/");
        let listed = project.sh(&format!("tar -tzf ../out/blobs/{blob}"));
        files.extend(
            listed
                .lines()
                .filter(|it| !it.ends_with('/'))
                .map(str::to_owned),
        );
    }
    files.sort();
    files.join(" ")
}

#[test]
fn a_changed_front_over_one_payload_costs_only_the_front() {
    if !have("umoci") {
        return;
    }
    let project = Project::new();
    project.sh(&format!(
        "to=root/usr/lib/gpu; {BALLAST}; mkdir root/usr/bin; echo > root/usr/bin/other"
    ));
    for version in ["1", "2"] {
        project.write_program(
            "root/usr/bin/server",
            [&smallest_program(), version.as_bytes()].concat(),
        );
        project.with_functions(&format!(
            "find root -exec touch -d 202{version}-01-01 {{}} +
            pack {version} root
            umoci config --image ../in:{version} --config.entrypoint server --config.env PATH=/usr/bin"
        ));
    }
    assert_eq!(new_files(&project, "1", "2"), "usr/bin/server");

    // It is on top, so Docker's classic store pulls no more.
    let [one, two] = ["1", "2"].map(|tag| project.repack(tag, ""));
    let below = |image| layers_of(image).split_last().unwrap().1;
    assert_eq!(below(&one), below(&two));
}

#[test]
fn an_application_is_apart_from_the_modules_in_its_folder() {
    if !have("umoci") {
        return;
    }
    let project = Project::new();
    let app = "root/usr/src/app";
    project.sh(&format!(
        "for module in a @scope/b; do
            mkdir -p {app}/node_modules/$module; cd {app}/node_modules/$module
            truncate -s 6000000 1.js 2.js 3.js; cd -
        done"
    ));
    for (tag, file) in [
        ("1", "server.js"),
        ("2", "server.js"),
        ("3", "node_modules/a/1.js"),
    ] {
        project.with_functions(&format!(
            "echo {tag} >> {app}/{file}; pack {tag} root
            umoci config --image ../in:{tag} --config.workingdir /usr/src/app"
        ));
    }
    assert_eq!(new_files(&project, "1", "2"), "usr/src/app/server.js");
    assert!(!new_files(&project, "2", "3").contains("@scope"));
}

#[test]
fn bytecode_stays_valid_or_stale_as_it_was_and_its_package_is_shared_all_the_same() {
    if !have("umoci") || !have("python3") {
        return;
    }
    let project = Project::new();
    let site = "root/site-packages";
    project.sh(&format!("to={site}/large; {BALLAST}"));
    project.write(&format!("{site}/large/__init__.py"), "");
    project.write(&format!("{site}/hashed.py"), "");
    project.write(&format!("{site}/large/later.py"), "");
    let record =
        ["a", "b", "c", "d", "__init__.py", "later.py"].map(|it| format!("large/{it},,\n"));
    project.write(&format!("{site}/large-1.dist-info/RECORD"), record.concat());
    project.write(
        &format!("{site}/large-1.dist-info/METADATA"),
        "Name: large\nVersion: 1\n",
    );
    for year in ["2021", "2022"] {
        project.with_functions(&format!(
            "cd {site}
            echo 'print(\"old\")' > edited.py; touch -d @0 edited.py
            touch -d '{year}-01-01 00:00:00.7' large/* hashed.py
            env -u SOURCE_DATE_EPOCH python3 -m compileall -fq large edited.py
            [ {year} = 2022 ] || rm large/__pycache__/later*
            python3 -m compileall -fq --invalidation-mode checked-hash hashed.py
            echo 'print(\"new\")' > edited.py; touch -d 2020-01-01 edited.py
            cd ../..
            pack {year} root"
        ));
    }

    let changed = new_files(&project, "2021", "2022");
    let is_python = |name: &str| name.ends_with(".py") || name.ends_with(".pyc");
    assert!(changed.split(' ').all(is_python), "{changed}");
    assert!(
        changed.contains("__init__.py") && !changed.contains("hashed"),
        "{changed}"
    );

    project.assert_unpacks_alike("2022");
    let ran = project
        .try_sh("cd ../after/site-packages; python3 -Bvc 'import large, hashed, edited'")
        .expect(0, &[]);
    assert_eq!(ran.stdout, "new\n");
    let is_compiled = |line: &&str| line.starts_with("# code object") && line.contains("after");
    let compiled: Vec<_> = ran
        .stderr
        .lines()
        .filter(is_compiled)
        .filter(|it| it.ends_with(".py"))
        .collect();
    assert!(
        matches!(compiled[..], [only] if only.ends_with("edited.py")),
        "{compiled:?}"
    );
}

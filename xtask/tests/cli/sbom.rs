//! The SBOM, as SPDX's validator and the scanners read it.

use dunnage_testkit::have;
use serde_json::Value;

use crate::support::Project;

const BUILD_SBOM: &str = "VERSION=1 dunnage image --arch cpu --to oci:../layout:image
    cp $(grep -l spdxVersion ../layout/blobs/sha256/*) sbom.json";

/// A licence as a recipe gives it, and the expression that the SBOM may declare for it.
const LICENSES: &[(&str, Option<&str>)] = &[
    ("Zlib", Some("Zlib")),
    ("MIT/Apache-2.0", Some("MIT OR Apache-2.0")),
    ("GPL-2.0", Some("GPL-2.0")),
    (
        "GPL-3.0-only WITH GCC-exception-3.1",
        Some("GPL-3.0-only WITH GCC-exception-3.1"),
    ),
    ("BSD", None),
    ("MIT AND (Zlib", None),
    ("MPL-1.1+", None),
    ("LicenseRef-NVIDIA-End-User-License-Agreement", None),
];

/// Builds an image with a package `pN` for each licence, and leaves its SBOM in `sbom.json`.
fn project_with_sbom() -> Project {
    let project = Project::demo();
    for (number, (license, _)) in LICENSES.iter().enumerate() {
        let package = format!(
            "[source.p{number}]\npath = 'vendor/libs'\nlicense = '{license}'\n\
             [[files]]\nstep = 'p{number}'\nto = '/p{number}'\n"
        );
        project.append("payloads/libs.toml", &package);
    }
    project.sh(BUILD_SBOM);
    project
}

#[test]
fn only_names_from_the_spdx_list_are_declared_and_the_validator_agrees() {
    let project = project_with_sbom();
    let sbom: Value = serde_json::from_str(&project.read("sbom.json")).unwrap();
    let packages = sbom["packages"].as_array().unwrap();
    for (number, (given, declared)) in LICENSES.iter().enumerate() {
        let name = format!("p{number}");
        let package = packages.iter().find(|it| it["name"] == *name).unwrap();
        assert_eq!(package["licenseDeclared"].as_str(), *declared);
        if declared.is_none() {
            assert_eq!(package["licenseComments"], *given);
        }
    }

    if have("pyspdxtools") {
        project.sh("pyspdxtools --infile sbom.json");
        project.replace("sbom.json", "\"Zlib\"", "\"Zlob\"");
        let spoilt = project.try_sh("pyspdxtools --infile sbom.json");
        spoilt.expect(1, &["Zlob"]);
    }
}

/// Gives grype a database with one invented advisory, for every Go before version 99. Importing a
/// database makes the tables that it lacks.
const INVENT_ADVISORY: &str = r#"
sql() { python3 -c 'import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.stdin.read())' $1; }
sql vulnerability.db <<'END'
create table db_metadata (build_timestamp datetime, model integer, revision integer, addition integer);
insert into db_metadata values ('2026-01-01 00:00:00+00:00', 6, 1, 0);
END
grype db import vulnerability.db
cp grype/6/vulnerability.db .
sql vulnerability.db <<'END'
insert into providers (id) values ('github');
insert into packages (id, ecosystem, name) values (1, 'go-module', 'stdlib');
insert into blobs values (1, '{"id": "TEST-1"}');
insert into blobs values (2, '{"ranges": [{"version": {"type": "go", "constraint": "<99"}}]}');
insert into vulnerability_handles (id, name, status, provider_id, blob_id)
    values (1, 'TEST-1', 'active', 'github', 1);
insert into affected_package_handles (vulnerability_id, package_id, blob_id) values (1, 1, 2);
END
grype db import vulnerability.db
"#;

const GRYPE_OFFLINE: &str = "export GRYPE_DB_CACHE_DIR=$PWD/grype GRYPE_DB_AUTO_UPDATE=false \
    GRYPE_DB_VALIDATE_AGE=false GRYPE_CHECK_FOR_APP_UPDATE=false";

#[test]
fn grype_matches_an_advisory_to_a_package_of_a_valid_sbom() {
    if !(have("grype") && have("pyspdxtools")) {
        return;
    }
    let project = Project::with_toolchains();
    project.write("go.mod", "module example.com/hello\n\ngo 1.22\n");
    project.write("main.go", "package main\n\nfunc main() {}\n");
    project.sh(&format!("dunnage init; {BUILD_SBOM}"));
    project.sh("pyspdxtools --infile sbom.json");

    project.sh(&format!("{GRYPE_OFFLINE}\n{INVENT_ADVISORY}"));
    let report = project.sh(&format!("{GRYPE_OFFLINE}; grype sbom:sbom.json -o json"));
    let report: Value = serde_json::from_str(&report).unwrap();
    let found = &report["matches"][0];
    assert_eq!(
        found["vulnerability"]["id"], "TEST-1",
        "{}",
        report["matches"]
    );
    assert_eq!(found["artifact"]["name"], "stdlib");
}

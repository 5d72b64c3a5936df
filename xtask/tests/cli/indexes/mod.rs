//! An index of several platforms, through every verb that takes one. No toolchain is needed.

mod building;
mod copying;
mod docker;
mod verdicts;

use dunnage_store::Digest;
use dunnage_testkit::{smallest_arm64_program, smallest_program};
use serde_json::{Value, json};

use crate::support::Project;

const BOTH: &str = "--platform linux/amd64,linux/arm64";
const ARM: &str = "--platform linux/arm64";
const NAME: &str = "example/demo:1-cpu";

/// The demo, with a front for each platform.
pub fn demo() -> Project {
    let project = Project::new();
    write_demo(&project);
    project
}

pub fn write_demo(project: &Project) {
    project.write_demo();
    let rule = |platform: &str, from: &str| {
        format!("[[files]]\nplatforms = ['{platform}']\nfrom = '{from}'\nto = '/usr/bin/server'\n")
    };
    let rules = rule("linux/amd64", "server") + &rule("linux/arm64", "server-arm64");
    project.write("payloads/server.toml", rules);
    write_fronts(project, "one");
}

fn write_fronts(project: &Project, edition: &str) {
    let programs = [
        ("server", smallest_program()),
        ("server-arm64", smallest_arm64_program()),
    ];
    for (name, program) in programs {
        project.write_program(name, [&program, edition.as_bytes()].concat());
    }
}

/// Builds version 1 into the store and `oci:../out:t`.
fn build(project: &Project) -> Value {
    project.json(&format!(
        "VERSION=1 dunnage image --arch cpu {BOTH} --to oci:../out:t"
    ))
}

fn digest_at(document: &Value, pointer: &str) -> String {
    let found = document.pointer(pointer).and_then(Value::as_str);
    found.expect(pointer).into()
}

fn blob_path(digest: &str) -> String {
    format!("../out/blobs/{}", digest.replace(':', "/"))
}

fn read_blob(project: &Project, digest: &str) -> Value {
    serde_json::from_str(&project.read(&blob_path(digest))).unwrap()
}

/// Writes a document into `oci:../out`, and returns a descriptor of it.
fn write_blob(project: &Project, document: &Value) -> Value {
    let bytes = document.to_string();
    let digest = Digest::of(&bytes).to_string();
    project.write(&blob_path(&digest), &bytes);
    json!({"mediaType": document["mediaType"], "digest": digest, "size": bytes.len()})
}

/// Writes an index with these entries beside the built one, and returns its reference.
fn other_index(project: &Project, entries: Value) -> String {
    let written = write_blob(project, &index_of(entries));
    format!("oci:../out:{}", digest_at(&written, "/digest"))
}

fn index_of(entries: Value) -> Value {
    let media_type = "application/vnd.oci.image.index.v1+json";
    json!({"schemaVersion": 2, "mediaType": media_type, "manifests": entries})
}

/// The entries of the built index: amd64, then arm64.
fn entries(project: &Project, built: &Value) -> [Value; 2] {
    let index = read_blob(project, &digest_at(built, "/digest"));
    serde_json::from_value(index["manifests"].clone()).unwrap()
}

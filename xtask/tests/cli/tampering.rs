//! Every kind of single change to a swapped image, its gate or its proof, each of which `verify` must catch.
//!
//! The changes are made as a careful forger would: all digests that lead to the changed part are made to fit again.

use std::fs;
use std::path::PathBuf;

use dunnage_store::Digest;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::support::Project;
use crate::swapping::{GATED, gated_demo};

struct Layout(PathBuf);

impl Layout {
    fn blob(&self, digest: &Value) -> PathBuf {
        self.0
            .join("blobs/sha256")
            .join(&digest.as_str().unwrap()[7..])
    }

    fn read(&self, descriptor: &Value) -> Value {
        serde_json::from_slice(&fs::read(self.blob(&descriptor["digest"])).unwrap()).unwrap()
    }

    fn index(&self) -> Value {
        serde_json::from_slice(&fs::read(self.0.join("index.json")).unwrap()).unwrap()
    }

    fn listed(&self, artifact_type: Value) -> Value {
        self.index()["manifests"]
            .as_array()
            .unwrap()
            .iter()
            .find(|entry| entry["artifactType"] == artifact_type)
            .unwrap()
            .clone()
    }

    fn put(&self, bytes: &[u8]) -> Value {
        let descriptor = json!({"digest": Digest::of(bytes), "size": bytes.len()});
        fs::write(self.blob(&descriptor["digest"]), bytes).unwrap();
        descriptor
    }

    /// Puts `new` in place of a document, and then mends every document that names it, and so on up to the index.
    fn forge(&self, old: &Value, new: &Value) {
        let mut pending = vec![(old["digest"].clone(), new.clone())];
        while let Some((old, new)) = pending.pop() {
            let new = self.put(new.to_string().as_bytes());
            fs::remove_file(self.blob(&old)).unwrap();
            pending
                .iter_mut()
                .for_each(|(_, document)| _ = repoint(document, &old, &new));
            for file in fs::read_dir(self.0.join("blobs/sha256"))
                .unwrap()
                .map(|file| file.unwrap().path())
            {
                let digest = json!(format!("sha256:{}", file.file_name().unwrap().display()));
                let Ok(mut document) = serde_json::from_slice::<Value>(&fs::read(&file).unwrap())
                else {
                    continue;
                };
                if !pending.iter().any(|(queued, _)| *queued == digest)
                    && repoint(&mut document, &old, &new)
                {
                    pending.push((digest, document));
                }
            }
            let mut index = self.index();
            repoint(&mut index, &old, &new);
            fs::write(self.0.join("index.json"), index.to_string()).unwrap();
        }
    }
}

fn repoint(document: &mut Value, old: &Value, new: &Value) -> bool {
    let before = document.clone();
    match document {
        Value::Object(fields) => {
            if fields.get("digest") == Some(old) && fields.contains_key("size") {
                fields["size"] = new["size"].clone();
            }
            fields
                .values_mut()
                .for_each(|field| _ = repoint(field, old, new));
        }
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| _ = repoint(item, old, new)),
        Value::String(text) => {
            *text = text.replace(
                &old.as_str().unwrap()[7..],
                &new["digest"].as_str().unwrap()[7..],
            )
        }
        _ => {}
    }
    *document != before
}

fn leaves(value: &Value, at: String) -> Vec<String> {
    match value {
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(key, field)| leaves(field, format!("{at}/{key}")))
            .collect(),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .flat_map(|(key, item)| leaves(item, format!("{at}/{key}")))
            .collect(),
        _ => vec![at],
    }
}

/// Changes one leaf under `within`, keeping its type and, for a digest, its form.
fn alter(document: &mut Value, within: &str, choice: usize) {
    let leaves = leaves(document.pointer(within).unwrap(), within.into());
    let at = leaves[choice % leaves.len()].clone();
    let leaf = document.pointer_mut(&at).unwrap();
    *leaf = match &*leaf {
        Value::Number(number) => json!(number.as_u64().unwrap() + 1),
        Value::String(text) => json!(format!(
            "{}{}",
            &text[..text.len() - 1],
            if text.ends_with('0') { 1 } else { 0 }
        )),
        other => panic!("{at} is {other}"),
    };
}

const KINDS: usize = 20;

/// Makes a change of one kind, and says what `verify` must name.
fn tamper(layout: &Layout, kind: usize, choice: usize) -> String {
    let (image, proof) = (
        layout.read(&layout.listed(Value::Null)),
        layout.read(&layout.listed(json!("application/vnd.dunnage.proof.v1+json"))),
    );
    let mut config = layout.read(&image["config"]);
    let enclosed = proof["layers"].as_array().unwrap().iter().filter(|blob| {
        blob["mediaType"]
            .as_str()
            .unwrap()
            .contains("enclosed-manifest")
    });
    let gate = enclosed
        .map(|blob| layout.read(blob))
        .find(|manifest| manifest["subject"].is_object())
        .unwrap();
    let edit = |descriptor: &Value, change: &dyn Fn(&mut Value)| {
        let mut document = layout.read(descriptor);
        change(&mut document);
        layout.forge(descriptor, &document);
    };
    let file = ["usr/lib/demo/a.dat", "usr/lib/demo/more/b.dat"][choice % 2];
    let content = &file[file.len() - 5..][..1];
    let (name, kind_of_entry, mode, owner, text) = match kind {
        0 => (file, tar::EntryType::Regular, 0o644, 0, "other"),
        1 => (
            file,
            tar::EntryType::Regular,
            0o644 ^ (1 << (choice % 12)),
            0,
            content,
        ),
        2 => (
            file,
            tar::EntryType::Regular,
            0o644,
            1 + choice as u64 % 1000,
            content,
        ),
        3 => (file, tar::EntryType::Symlink, 0o777, 0, "/etc"),
        4 => (
            "usr/lib/demo/link",
            tar::EntryType::Symlink,
            0o777,
            0,
            "more/b.dat",
        ),
        5 => ("usr/lib/demo/.wh.link", tar::EntryType::Regular, 0, 0, ""),
        6 => ("etc/ld.so.preload", tar::EntryType::Regular, 0o644, 0, ""),
        7 => ("usr/lib/demo/more", tar::EntryType::Directory, 0o777, 0, ""),
        8 => (
            "usr/bin/server",
            tar::EntryType::Regular,
            0o755,
            0,
            "a third front",
        ),
        9 => (file, tar::EntryType::Regular, 0o644, 0, content),
        10 => {
            let (key, value) = [
                ("Env", json!(["LD_PRELOAD=x"])),
                ("User", json!("1")),
                ("Cmd", json!(["x"])),
                ("Volumes", json!({"/usr/lib": {}})),
            ][choice % 4]
                .clone();
            edit(&image["config"], &|config| {
                config["config"][key] = value.clone()
            });
            return key.into();
        }
        11 => {
            edit(&image["config"], &|config| {
                config["config"]["Labels"]["more"] = json!("x")
            });
            return "label more".into();
        }
        12 => {
            edit(&image["config"], &|config| {
                config["architecture"] = json!("arm64")
            });
            return "architecture".into();
        }
        13..=17 => {
            let (statement, within) = match kind {
                13 => (&proof, "/predicate/comparison"),
                14 => (
                    &proof,
                    ["/subject", "/predicate/gate", "/predicateType"][choice % 3],
                ),
                15 => (&gate, "/predicate/files"),
                _ => (
                    &gate,
                    ["/subject", "/predicate/front", "/predicate/index/blob"][choice % 3],
                ),
            };
            edit(&statement["layers"][0], &|statement| match kind {
                17 => statement["predicate"]["checks"]["exec"] = json!("failed"),
                _ => alter(statement, within, choice / 3),
            });
            return "error: ".into();
        }
        _ => {
            let blobs: Vec<_> = [&image, &proof]
                .iter()
                .flat_map(|manifest| {
                    manifest["layers"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .chain([&manifest["config"]])
                })
                .collect();
            let file = layout.blob(&blobs[choice % blobs.len()]["digest"]);
            let mut bytes = fs::read(&file).unwrap();
            let at = choice / 64 % bytes.len();
            if kind == 18 {
                bytes[at] ^= 1
            } else {
                bytes.truncate(at)
            }
            fs::write(file, bytes).unwrap();
            return "sha256:".into();
        }
    };
    let mut tar = tar::Builder::new(Vec::new());
    if kind == 9 {
        tar.append_pax_extensions([("SCHILY.xattr.security.capability", &b"x"[..])])
            .unwrap();
    }
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind_of_entry);
    header.set_mode(mode);
    header.set_uid(owner);
    header.set_size(if kind_of_entry.is_file() {
        text.len() as u64
    } else {
        0
    });
    if kind_of_entry.is_symlink() {
        tar.append_link(&mut header, name, text)
    } else {
        tar.append_data(&mut header, name, text.as_bytes())
    }
    .unwrap();
    let mut layer = layout.put(&tar.into_inner().unwrap());
    layer["mediaType"] = json!("application/vnd.oci.image.layer.v1.tar");
    config["rootfs"]["diff_ids"]
        .as_array_mut()
        .unwrap()
        .push(layer["digest"].clone());
    edit(&layout.listed(Value::Null), &|manifest| {
        manifest["layers"]
            .as_array_mut()
            .unwrap()
            .push(layer.clone())
    });
    layout.forge(&image["config"], &config);
    if kind == 8 {
        "not what the two images show".into()
    } else {
        format!("/{}", name.replace(".wh.", ""))
    }
}

fn copy_of_swap(project: &Project) -> Layout {
    project.sh("rm -rf ../forged; cp -r ../swapped ../forged");
    Layout(project.outside("forged"))
}

#[test]
fn verify_catches_every_kind_of_single_change() {
    let project = gated_demo();
    project.sh(&format!(
        "VERSION=2 dunnage swap {GATED} --to oci:../swapped:2; dunnage check oci:../swapped:2"
    ));

    // The forger is sound: a change that a swap may make passes, so the failures below are not of its making.
    let layout = copy_of_swap(&project);
    let config = layout.read(&layout.listed(Value::Null))["config"].clone();
    let mut harmless = layout.read(&config);
    harmless["comment"] = json!("nothing that runs");
    layout.forge(&config, &harmless);
    project
        .try_sh("dunnage verify oci:../forged:2")
        .expect(0, &["the proof holds"]);

    for kind in 0..KINDS {
        let config = Config {
            cases: 10,
            rng_seed: RngSeed::Fixed(kind as u64),
            failure_persistence: None,
            max_shrink_iters: 0,
            ..Config::default()
        };
        let outcome = TestRunner::new(config).run(&any::<u32>(), |choice| {
            let named = tamper(&copy_of_swap(&project), kind, choice as usize);
            let ran = project.try_sh("dunnage verify oci:../forged:2");
            prop_assert!(
                ran.status == 1 && ran.stderr.contains(&named),
                "kind {kind}, {named}: {}{}",
                ran.stdout,
                ran.stderr
            );
            Ok(())
        });
        outcome.unwrap();
    }
}

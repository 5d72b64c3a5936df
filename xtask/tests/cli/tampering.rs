//! Every kind of single change to a swapped image, its gate or its proof. `verify` must catch each.
//!
//! The changes are made as a careful forger would make them: all digests that lead to the changed
//! part are made to fit again.

use std::fs;
use std::path::PathBuf;

use dunnage_store::Digest;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};
use tar::EntryType;

use crate::support::Project;
use crate::swapping::{GATED, gated_demo};

struct Layout(PathBuf);

impl Layout {
    fn blob(&self, digest: &Value) -> PathBuf {
        self.0.join("blobs/sha256").join(hex(digest))
    }

    fn read(&self, descriptor: &Value) -> Value {
        serde_json::from_slice(&fs::read(self.blob(&descriptor["digest"])).unwrap()).unwrap()
    }

    fn index(&self) -> Value {
        serde_json::from_slice(&fs::read(self.0.join("index.json")).unwrap()).unwrap()
    }

    /// The descriptor in the index that has this type. That of the image has none.
    fn listed(&self, artifact_type: Value) -> Value {
        let index = self.index();
        let mut entries = index["manifests"].as_array().unwrap().iter();
        let entry = entries.find(|entry| entry["artifactType"] == artifact_type);
        entry.unwrap().clone()
    }

    fn image(&self) -> Value {
        self.read(&self.listed(Value::Null))
    }

    fn proof(&self) -> Value {
        self.read(&self.listed(json!("application/vnd.dunnage.proof.v1+json")))
    }

    /// The manifest of the gate, which the proof encloses.
    fn gate(&self) -> Value {
        let proof = self.proof();
        let is_manifest = |blob: &&Value| {
            let media_type = blob["mediaType"].as_str().unwrap();
            media_type.contains("enclosed-manifest")
        };
        let blobs = proof["layers"].as_array().unwrap();
        blobs
            .iter()
            .filter(is_manifest)
            .map(|blob| self.read(blob))
            .find(|manifest| manifest["subject"].is_object())
            .unwrap()
    }

    /// Every blob that is JSON, with its digest.
    fn documents(&self) -> Vec<(Value, Value)> {
        let mut documents = Vec::new();
        for entry in fs::read_dir(self.0.join("blobs/sha256")).unwrap() {
            let entry = entry.unwrap();
            if let Ok(document) = serde_json::from_slice(&fs::read(entry.path()).unwrap()) {
                let digest = format!("sha256:{}", entry.file_name().display());
                documents.push((json!(digest), document));
            }
        }
        documents
    }

    fn put(&self, bytes: &[u8]) -> Value {
        let descriptor = json!({"digest": Digest::of(bytes), "size": bytes.len()});
        fs::write(self.blob(&descriptor["digest"]), bytes).unwrap();
        descriptor
    }

    /// Changes a document, then mends every document that names it, and so on up to the index.
    fn forge(&self, descriptor: &Value, change: impl FnOnce(&mut Value)) {
        let mut changed = self.read(descriptor);
        change(&mut changed);

        let mut pending = vec![(descriptor["digest"].clone(), changed)];
        while let Some((old, changed)) = pending.pop() {
            let new = self.put(changed.to_string().as_bytes());
            fs::remove_file(self.blob(&old)).unwrap();

            for (_, document) in &mut pending {
                repoint(document, &old, &new);
            }
            for (digest, mut document) in self.documents() {
                let is_pending = pending.iter().any(|(queued, _)| *queued == digest);
                if !is_pending && repoint(&mut document, &old, &new) {
                    pending.push((digest, document));
                }
            }

            let mut index = self.index();
            repoint(&mut index, &old, &new);
            fs::write(self.0.join("index.json"), index.to_string()).unwrap();
        }
    }

    fn forge_config(&self, change: impl FnOnce(&mut Value)) {
        self.forge(&self.image()["config"], change);
    }

    /// Puts a layer of one entry on top of the image. Returns the path that it changes.
    fn add_layer(&self, entry: Entry) -> String {
        let mut layer = self.put(&entry.to_tar());
        layer["mediaType"] = json!("application/vnd.oci.image.layer.v1.tar");
        let diff_id = layer["digest"].clone();

        self.forge(&self.listed(Value::Null), |manifest| {
            manifest["layers"].as_array_mut().unwrap().push(layer);
        });
        self.forge_config(|config| {
            let diff_ids = config["rootfs"]["diff_ids"].as_array_mut().unwrap();
            diff_ids.push(diff_id);
        });
        format!("/{}", entry.path.replace(".wh.", ""))
    }

    /// Damages a blob of the image or of the proof at one place, and mends nothing.
    fn damage_blob(&self, choice: usize, damage: impl FnOnce(&mut Vec<u8>, usize)) {
        let mut blobs = Vec::new();
        for manifest in [self.image(), self.proof()] {
            blobs.extend(manifest["layers"].as_array().unwrap().clone());
            blobs.push(manifest["config"].clone());
        }

        let file = self.blob(&pick(&blobs, choice)["digest"]);
        let mut bytes = fs::read(&file).unwrap();
        let offset = choice / 64 % bytes.len();
        damage(&mut bytes, offset);
        fs::write(file, bytes).unwrap();
    }
}

fn hex(digest: &Value) -> &str {
    digest.as_str().unwrap().strip_prefix("sha256:").unwrap()
}

fn pick<T: Clone>(options: &[T], choice: usize) -> T {
    options[choice % options.len()].clone()
}

/// Makes a document name the descriptor `new` in place of the digest `old`. Returns whether that
/// changed it.
fn repoint(document: &mut Value, old: &Value, new: &Value) -> bool {
    let before = document.clone();
    match document {
        Value::Object(fields) => {
            if fields.get("digest") == Some(old) && fields.contains_key("size") {
                fields["size"] = new["size"].clone();
            }
            for field in fields.values_mut() {
                repoint(field, old, new);
            }
        }
        Value::Array(items) => {
            for item in items {
                repoint(item, old, new);
            }
        }
        Value::String(text) => *text = text.replace(hex(old), hex(&new["digest"])),
        _ => {}
    }
    *document != before
}

/// The JSON pointers of all that is neither an object nor an array.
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
    let at = pick(&leaves, choice);
    match document.pointer_mut(&at).unwrap() {
        Value::Number(number) => *number = (number.as_u64().unwrap() + 1).into(),
        Value::String(text) => {
            let last = text.pop().unwrap();
            text.push(if last == '0' { '1' } else { '0' });
        }
        other => panic!("{at} is {other}"),
    }
}

/// The one entry of a forged layer.
#[derive(Clone, Copy)]
struct Entry {
    path: &'static str,
    kind: EntryType,
    mode: u32,
    owner: u64,
    /// The content of a file, or the target of a link.
    text: &'static str,
    has_capability: bool,
}

impl Entry {
    fn file(path: &'static str, text: &'static str) -> Self {
        Self {
            path,
            kind: EntryType::Regular,
            mode: 0o644,
            owner: 0,
            text,
            has_capability: false,
        }
    }

    fn link(path: &'static str, target: &'static str) -> Self {
        Self {
            kind: EntryType::Symlink,
            mode: 0o777,
            ..Self::file(path, target)
        }
    }

    fn open_folder(path: &'static str) -> Self {
        Self {
            kind: EntryType::Directory,
            mode: 0o777,
            ..Self::file(path, "")
        }
    }

    fn with_mode(self, mode: u32) -> Self {
        Self { mode, ..self }
    }

    fn to_tar(self) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        if self.has_capability {
            let capability = ("SCHILY.xattr.security.capability", &b"x"[..]);
            tar.append_pax_extensions([capability]).unwrap();
        }

        let mut header = tar::Header::new_gnu();
        header.set_entry_type(self.kind);
        header.set_mode(self.mode);
        header.set_uid(self.owner);
        if self.kind.is_symlink() {
            header.set_size(0);
            tar.append_link(&mut header, self.path, self.text).unwrap();
        } else {
            header.set_size(self.text.len() as u64);
            tar.append_data(&mut header, self.path, self.text.as_bytes())
                .unwrap();
        }
        tar.into_inner().unwrap()
    }
}

#[derive(Clone, Copy, Debug)]
enum Change {
    FileContent,
    FileMode,
    FileOwner,
    FileToLink,
    LinkTarget,
    Whiteout,
    NewFile,
    FolderMode,
    Front,
    FileCapability,
    RunConfig,
    Label,
    Architecture,
    ProofComparison,
    ProofIdentity,
    GateFiles,
    GateIdentity,
    GateResult,
    FlippedBit,
    TruncatedBlob,
}

impl Change {
    const ALL: [Self; 20] = [
        Self::FileContent,
        Self::FileMode,
        Self::FileOwner,
        Self::FileToLink,
        Self::LinkTarget,
        Self::Whiteout,
        Self::NewFile,
        Self::FolderMode,
        Self::Front,
        Self::FileCapability,
        Self::RunConfig,
        Self::Label,
        Self::Architecture,
        Self::ProofComparison,
        Self::ProofIdentity,
        Self::GateFiles,
        Self::GateIdentity,
        Self::GateResult,
        Self::FlippedBit,
        Self::TruncatedBlob,
    ];
}

/// Makes a change, whose details `choice` decides. Returns what `verify` must then say.
fn tamper(layout: &Layout, change: Change, choice: usize) -> String {
    const ANY_ERROR: &str = "error: ";
    const ANY_DIGEST: &str = "sha256:";

    let payload_files = [
        Entry::file("usr/lib/demo/a.dat", "a"),
        Entry::file("usr/lib/demo/more/b.dat", "b"),
    ];
    let file = pick(&payload_files, choice);
    let alter_statement = |manifest: Value, parts: &[&str]| {
        layout.forge(&manifest["layers"][0], |statement| {
            alter(statement, pick(parts, choice), choice / 3);
        });
        ANY_ERROR.to_owned()
    };

    match change {
        Change::FileContent => layout.add_layer(Entry::file(file.path, "other")),
        Change::FileMode => {
            let bit = 1 << (choice % 12);
            layout.add_layer(file.with_mode(file.mode ^ bit))
        }
        Change::FileOwner => {
            let owner = 1 + choice as u64 % 1000;
            layout.add_layer(Entry { owner, ..file })
        }
        Change::FileToLink => layout.add_layer(Entry::link(file.path, "/etc")),
        Change::LinkTarget => layout.add_layer(Entry::link("usr/lib/demo/link", "more/b.dat")),
        Change::Whiteout => layout.add_layer(Entry::file("usr/lib/demo/.wh.link", "").with_mode(0)),
        Change::NewFile => layout.add_layer(Entry::file("etc/ld.so.preload", "")),
        Change::FolderMode => layout.add_layer(Entry::open_folder("usr/lib/demo/more")),
        Change::Front => {
            layout.add_layer(Entry::file("usr/bin/server", "a third front").with_mode(0o755));
            "not what the two images show".into()
        }
        Change::FileCapability => layout.add_layer(Entry {
            has_capability: true,
            ..file
        }),
        Change::RunConfig => {
            let settings = [
                ("Env", json!(["LD_PRELOAD=x"])),
                ("User", json!("1")),
                ("Cmd", json!(["x"])),
                ("Volumes", json!({"/usr/lib": {}})),
            ];
            let (key, value) = pick(&settings, choice);
            layout.forge_config(|config| config["config"][key] = value);
            key.into()
        }
        Change::Label => {
            layout.forge_config(|config| config["config"]["Labels"]["more"] = json!("x"));
            "label more".into()
        }
        Change::Architecture => {
            layout.forge_config(|config| config["architecture"] = json!("arm64"));
            "architecture".into()
        }
        Change::ProofComparison => alter_statement(layout.proof(), &["/predicate/comparison"]),
        Change::ProofIdentity => {
            let parts = ["/subject", "/predicate/gate", "/predicateType"];
            alter_statement(layout.proof(), &parts)
        }
        Change::GateFiles => alter_statement(layout.gate(), &["/predicate/files"]),
        Change::GateIdentity => {
            let parts = ["/subject", "/predicate/front", "/predicate/index/blob"];
            alter_statement(layout.gate(), &parts)
        }
        Change::GateResult => {
            layout.forge(&layout.gate()["layers"][0], |statement| {
                statement["predicate"]["checks"]["exec"] = json!("failed");
            });
            ANY_ERROR.into()
        }
        Change::FlippedBit => {
            layout.damage_blob(choice, |bytes, offset| bytes[offset] ^= 1);
            ANY_DIGEST.into()
        }
        Change::TruncatedBlob => {
            layout.damage_blob(choice, Vec::truncate);
            ANY_DIGEST.into()
        }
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
        "VERSION=2 dunnage swap {GATED} --to oci:../swapped:2
        dunnage check oci:../swapped:2"
    ));

    // A change that a swap may make passes, so the failures below are not the forger's mistakes.
    copy_of_swap(&project).forge_config(|config| config["comment"] = json!("nothing that runs"));
    project
        .try_sh("dunnage verify oci:../forged:2")
        .expect(0, &["the proof holds"]);

    for change in Change::ALL {
        let config = Config {
            cases: 10,
            rng_seed: RngSeed::Fixed(change as u64),
            failure_persistence: None,
            max_shrink_iters: 0,
            ..Config::default()
        };
        let outcome = TestRunner::new(config).run(&any::<u32>(), |choice| {
            let named = tamper(&copy_of_swap(&project), change, choice as usize);
            let ran = project.try_sh("dunnage verify oci:../forged:2");
            prop_assert!(
                ran.status == 1 && ran.stderr.contains(&named),
                "{change:?}, {named}: {}{}",
                ran.stdout,
                ran.stderr
            );
            Ok(())
        });
        outcome.unwrap();
    }
}

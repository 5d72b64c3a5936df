//! Signatures, against cosign and openssl.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use dunnage_oci::Manifest;
use dunnage_release::signing::{BUNDLE, SigningKey, VerifyingKey, sign, verify};
use dunnage_remote::registry::Registries;
use dunnage_testkit::images::{Workbench, assert_says};
use dunnage_testkit::registry::{Cosign, PASSWORD, Registry};
use dunnage_testkit::{have, run};
use serde_json::Value;

trait Signing {
    fn openssl(&self, arguments: &str, file: &str) -> PathBuf;
    fn key(&self, file: &str) -> SigningKey;
    fn attach_bundle(&self, subject: &Manifest, bundle: &[u8]);
}

impl Signing for Workbench {
    fn openssl(&self, arguments: &str, file: &str) -> PathBuf {
        run(Command::new("openssl")
            .args(arguments.split(' '))
            .args(["-out", file])
            .current_dir(&self.folder));
        self.folder.path().join(file)
    }

    fn key(&self, file: &str) -> SigningKey {
        let generate = "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256";
        SigningKey::load(&self.openssl(generate, file)).unwrap()
    }

    fn attach_bundle(&self, subject: &Manifest, bundle: &[u8]) {
        self.evidence(subject, BUNDLE, bundle);
    }
}

#[test]
fn cosign_and_dunnage_verify_each_other_s_signatures() {
    let (Some(cosign), Some(registry)) = (Cosign::new(), Registry::distribution()) else {
        return;
    };
    let bench = Workbench::new();
    let app = format!("{}/app", registry.host).parse().unwrap();
    let repository = Registries::new(Vec::new()).repository(&app).unwrap();
    let ours = bench.image(&[1]);
    let theirs = bench.image(&[2]);
    ours.copy_to(&*repository, Some("ours")).unwrap();
    theirs.copy_to(&*repository, Some("theirs")).unwrap();
    let name = |digest| format!("{}/app@{digest}", registry.host);
    let public = VerifyingKey::load(&cosign.public_key()).unwrap();
    let key = SigningKey::load_with_password(&cosign.private_key(), PASSWORD.as_bytes()).unwrap();
    assert_eq!(key.verifying_key(), public);
    assert_says(
        SigningKey::load_with_password(&cosign.private_key(), b""),
        &["Input", "wrong password", "COSIGN_PASSWORD"],
    );

    let attach = |key: &SigningKey, subject: &Manifest| {
        let signature = sign(bench.local.store(), key, subject).unwrap();
        bench.attach(&signature.manifest, &*repository).unwrap();
    };
    attach(&bench.key("stranger"), ours.image.manifest());
    cosign.verify(&name(ours.image.digest())).unwrap_err();
    attach(&key, ours.image.manifest());
    let verified = cosign.verify(&name(ours.image.digest())).unwrap();
    assert!(verified.contains(&ours.image.digest().to_string()));

    let note = bench.note(ours.image.manifest(), "tested");
    bench.attach(&note, &*repository).unwrap();
    attach(&key, &note);
    cosign.verify(&name(note.digest())).unwrap();

    assert_says(
        verify(&*repository, theirs.image.digest(), &public),
        &["Refused", "is not signed;"],
    );
    cosign.sign(&name(theirs.image.digest()));
    verify(&*repository, theirs.image.digest(), &public).unwrap();
}

#[test]
fn a_signature_holds_for_one_key_and_one_digest_and_is_not_hidden_by_bad_ones() {
    if !have("openssl") {
        return;
    }
    let bench = Workbench::new();
    let key = bench.key("key");
    let stranger = bench.key("stranger");
    let signed = bench.image(&[1]).image;
    let other = bench.image(&[2]).image;
    let check = |digest, key: &SigningKey| verify(&bench.local, digest, &key.verifying_key());
    let bundle = sign(bench.local.store(), &key, signed.manifest()).unwrap();
    let bundle = bench
        .local
        .store()
        .read_blob(bundle.manifest.layers[0].content())
        .unwrap();
    bench.attach_bundle(signed.manifest(), b"not a bundle");
    assert_says(check(signed.digest(), &key), &["Refused", "is not signed;"]);
    bench.attach_bundle(signed.manifest(), &bundle);
    check(signed.digest(), &key).unwrap();
    assert_says(
        check(signed.digest(), &stranger),
        &["Refused", "not signed by this key"],
    );

    bench.attach_bundle(other.manifest(), &bundle);
    let mut edited: Value = serde_json::from_slice(&bundle).unwrap();
    let payload = &mut edited["dsseEnvelope"]["payload"];
    let statement =
        String::from_utf8(BASE64_STANDARD.decode(payload.as_str().unwrap()).unwrap()).unwrap();
    *payload = BASE64_STANDARD
        .encode(statement.replace(&signed.digest().hex(), &other.digest().hex()))
        .into();
    bench.attach_bundle(other.manifest(), edited.to_string().as_bytes());
    assert_says(
        check(other.digest(), &key),
        &["Refused", "it has 2 other or invalid"],
    );
}

#[test]
fn key_files_load_as_people_save_them_or_say_why_not() {
    if !have("openssl") {
        return;
    }
    let bench = Workbench::new();
    let expected = bench.key("key").verifying_key();
    let private = bench.folder.path().join("key");
    let public = bench.openssl("pkey -in key -pubout", "key.pub");
    let pem = fs::read_to_string(&private).unwrap();
    fs::write(&private, format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
    assert_eq!(VerifyingKey::load(&private).unwrap(), expected);
    assert_eq!(VerifyingKey::load(&public).unwrap(), expected);

    assert_says(
        SigningKey::load(&public),
        &["Input", "key.pub: this is a public key"],
    );
    assert_says(
        SigningKey::load(&bench.openssl("genpkey -algorithm ed25519", "other")),
        &["P-256"],
    );
    assert_says(
        VerifyingKey::load(&bench.openssl("pkey -in other -pubout", "other.pub")),
        &["P-256"],
    );
    assert_says(
        SigningKey::load(&bench.folder.path().join("absent")),
        &["Input", "absent"],
    );
    assert!(!assert_says(SigningKey::load(pem.as_ref()), &["name of its file"]).contains("BEGIN"));
    fs::write(&private, &pem[..100]).unwrap();
    assert_says(SigningKey::load(&private), &["not a key in PEM form"]);
}

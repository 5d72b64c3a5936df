//! Signatures as cosign 3 makes them with a key: a Sigstore bundle, attached as a referrer, that
//! holds a DSSE envelope around an in-toto statement. No transparency log is asked or told.

mod encrypted;
mod keys;

use base64::prelude::{BASE64_STANDARD, Engine};
use dunnage_oci::{Descriptor, Evidence, Source, Statement, canonical_json, media};
use dunnage_store::{Digest, Fault, Result, Store, refused};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

pub use keys::{SigningKey, VerifyingKey};

/// The artifact type of a signature, and the media type of its blob.
pub const BUNDLE: &str = media::SIGNATURE;
/// The predicate that says "signed" and no more. A bundle with another is an attestation, which may
/// say anything.
const SIGNED: &str = "https://sigstore.dev/cosign/sign/v1";
const MAX_BUNDLE: u64 = 1 << 20;

/// Signs a manifest or an index, and stores the blobs of the signature. Each call makes another, since ECDSA is
/// randomised.
pub fn sign(store: &Store, key: &SigningKey, subject: impl Into<Descriptor>) -> Result<Evidence> {
    let subject = subject.into();
    let statement = canonical_json(&Statement::new(subject.digest, SIGNED, json!({})));
    let signature = key.sign(&signed_bytes(&statement))?;
    let bundle = json!({
        "mediaType": BUNDLE,
        "verificationMaterial": {"publicKey": {"hint": key.verifying_key().hint()}},
        "dsseEnvelope": {
            "payloadType": media::IN_TOTO,
            "payload": BASE64_STANDARD.encode(statement),
            "signatures": [{"sig": BASE64_STANDARD.encode(signature)}],
        },
    });
    let blob = Descriptor::new(BUNDLE, store.put(&canonical_json(&bundle))?);
    let annotations = [
        ("dev.sigstore.bundle.content", "dsse-envelope"),
        ("dev.sigstore.bundle.predicateType", SIGNED),
    ];
    let annotations = annotations.map(|(key, value)| (key.into(), value.into()));
    Evidence::new(store, subject, BUNDLE, &[blob], &annotations.into())
}

/// Passes if any signature attached to `subject` is by `key` and about `subject`.
pub fn verify(source: &dyn Source, subject: Digest, key: &VerifyingKey) -> Result<()> {
    let mut others = 0;
    let mut unreachable = None;

    // Anyone who can push can attach, so a bad bundle must not hide a good one.
    for evidence in Evidence::find(source, subject, BUNDLE)? {
        let blob = match evidence.manifest.layers.first() {
            Some(blob) if blob.size <= MAX_BUNDLE => blob.content(),
            _ => continue,
        };
        let bundle = source.read(blob, MAX_BUNDLE);
        match bundle.map(|bundle| Envelope::of_a_signature(&bundle)) {
            Ok(Some(envelope)) if envelope.is_by(key) && envelope.statement.is_about(subject) => {
                return Ok(());
            }
            Ok(None) => {}
            Err(error) if error.fault == Fault::Environment => unreachable = Some(error),
            Ok(Some(_)) | Err(_) => others += 1,
        }
    }

    // The bundle that could not be fetched may be the right one.
    if let Some(error) = unreachable {
        return Err(error);
    }
    if others == 0 {
        let error = refused!("{subject} is not signed");
        return Err(error.hint("sign it with --key, or with `cosign sign --key`"));
    }
    Err(refused!(
        "{subject} is not signed by this key: it has {others} other or invalid signature(s)"
    ))
}

struct Envelope {
    payload: Vec<u8>,
    statement: Statement<Option<IgnoredAny>>,
    signatures: Vec<Vec<u8>>,
}

impl Envelope {
    /// `None` if the bundle is malformed, or is an attestation.
    fn of_a_signature(bundle: &[u8]) -> Option<Self> {
        let bundle: Value = serde_json::from_slice(bundle).ok()?;
        let envelope = &bundle["dsseEnvelope"];
        if envelope["payloadType"] != media::IN_TOTO {
            return None;
        }

        let payload = from_base64(&envelope["payload"])?;
        let statement: Statement<_> = serde_json::from_slice(&payload).ok()?;
        if statement.predicate_type != SIGNED {
            return None;
        }

        let entries = envelope["signatures"].as_array()?.iter();
        let signatures = entries.filter_map(|entry| from_base64(&entry["sig"]));
        Some(Self {
            payload,
            statement,
            signatures: signatures.collect(),
        })
    }

    fn is_by(&self, key: &VerifyingKey) -> bool {
        let message = signed_bytes(&self.payload);
        self.signatures
            .iter()
            .any(|signature| key.verifies(&message, signature))
    }
}

/// DSSE's pre-authentication encoding.
fn signed_bytes(payload: &[u8]) -> Vec<u8> {
    let kind = media::IN_TOTO;
    let header = format!("DSSEv1 {} {kind} {} ", kind.len(), payload.len());
    [header.as_bytes(), payload].concat()
}

fn from_base64(text: &Value) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text.as_str()?).ok()
}

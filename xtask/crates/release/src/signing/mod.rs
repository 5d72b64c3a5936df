//! Signatures as cosign 3 makes them with a key: a Sigstore bundle, attached as a referrer, that holds a DSSE envelope
//! around an in-toto statement. No transparency log is asked or told.

mod encrypted;
mod keys;

use base64::prelude::{BASE64_STANDARD, Engine};
use dunnage_oci::{Descriptor, Evidence, Manifest, Source, Statement, canonical_json, media};
use dunnage_store::{Digest, Fault, Result, Store, refused};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

pub use keys::{SigningKey, VerifyingKey};

/// The artifact type of a signature, and the media type of its blob.
pub const BUNDLE: &str = media::SIGNATURE;
/// The predicate that says "signed" and no more. A bundle with another is an attestation, which may say anything.
const SIGNED: &str = "https://sigstore.dev/cosign/sign/v1";
const MAX_BUNDLE: u64 = 1 << 20;

/// Signs a manifest, and stores the blobs of the signature. Each call makes another, since ECDSA is randomised.
pub fn sign(store: &Store, key: &SigningKey, subject: &Manifest) -> Result<Evidence> {
    let statement = canonical_json(&Statement::new(subject.digest(), SIGNED, json!({})));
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
    Evidence::new(
        store,
        subject,
        BUNDLE,
        &[blob],
        &annotations
            .map(|(key, value)| (key.into(), value.into()))
            .into(),
    )
}

/// Passes if any signature attached to `subject` is by `key` and about `subject`.
pub fn verify(source: &dyn Source, subject: Digest, key: &VerifyingKey) -> Result<()> {
    let (mut others, mut unreachable) = (0, None);
    for evidence in Evidence::find(source, subject, BUNDLE)? {
        // Anyone who can push can attach, so a bad bundle must not hide a good one.
        let Some(blob) = evidence
            .manifest
            .layers
            .first()
            .filter(|blob| blob.size <= MAX_BUNDLE)
        else {
            continue;
        };
        match source
            .read(blob.content(), MAX_BUNDLE)
            .map(|bundle| Envelope::of_a_signature(&bundle))
        {
            Ok(Some(envelope)) if envelope.is_by(key) && envelope.statement.is_about(subject) => {
                return Ok(());
            }
            Ok(None) => {}
            Err(error) if error.fault == Fault::Environment => unreachable = Some(error),
            _ => others += 1,
        }
    }
    Err(match (unreachable, others) {
        (Some(error), _) => error,
        (None, 0) => refused!("{subject} is not signed")
            .hint("sign it with --key, or with `cosign sign --key`"),
        (None, _) => refused!(
            "{subject} is not signed by this key: it has {others} other or invalid signature(s)"
        ),
    })
}

struct Envelope {
    payload: Vec<u8>,
    statement: Statement<Option<IgnoredAny>>,
    signatures: Vec<Vec<u8>>,
}

impl Envelope {
    fn of_a_signature(bundle: &[u8]) -> Option<Self> {
        let bundle: Value = serde_json::from_slice(bundle).ok()?;
        let envelope = bundle
            .get("dsseEnvelope")
            .filter(|envelope| envelope["payloadType"] == media::IN_TOTO)?;
        let decode = |text: &Value| BASE64_STANDARD.decode(text.as_str()?).ok();
        let payload = decode(&envelope["payload"])?;
        let statement: Statement<_> = serde_json::from_slice(&payload).ok()?;
        let signatures = envelope["signatures"]
            .as_array()?
            .iter()
            .filter_map(|entry| decode(&entry["sig"]))
            .collect();
        (statement.predicate_type == SIGNED).then_some(Self {
            payload,
            statement,
            signatures,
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
    [
        format!(
            "DSSEv1 {} {} {} ",
            media::IN_TOTO.len(),
            media::IN_TOTO,
            payload.len()
        )
        .as_bytes(),
        payload,
    ]
    .concat()
}

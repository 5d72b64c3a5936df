//! ECDSA P-256 keys, which is what `cosign generate-key-pair` makes, from PEM files.

use std::io::Read;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use dunnage_store::{Context, Error, Result, bad_input, failed};
use ring::rand::SystemRandom;
use ring::signature::{
    ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair,
    UnparsedPublicKey,
};

use super::encrypted;

/// The DER that comes before the point in every P-256 SubjectPublicKeyInfo (RFC 5480).
const P256_PUBLIC_KEY: &[u8] = b"\x30\x59\x30\x13\x06\x07\x2a\x86\x48\xce\x3d\x02\x01\
    \x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07\x03\x42\x00";
const MAX_KEY_FILE: u64 = 64 << 10;

pub struct SigningKey(EcdsaKeyPair);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VerifyingKey {
    point: Vec<u8>,
}

impl SigningKey {
    /// Reads a key of cosign's, whose password is in `COSIGN_PASSWORD`, or one in unencrypted
    /// PKCS#8.
    pub fn load(file: &Path) -> Result<Self> {
        Self::load_with_password(file, &password())
    }

    pub fn load_with_password(file: &Path, password: &[u8]) -> Result<Self> {
        with_pem(file, |label, der| Self::decode(label, der, password))
    }

    fn decode(label: &str, der: Vec<u8>, password: &[u8]) -> Result<Self> {
        let pkcs8 = match label {
            "ENCRYPTED SIGSTORE PRIVATE KEY" | "ENCRYPTED COSIGN PRIVATE KEY" => {
                encrypted::decrypt(&der, password)?
            }
            "PRIVATE KEY" => der,
            "PUBLIC KEY" => {
                return Err(bad_input!(
                    "this is a public key, and signing needs the private one"
                ));
            }
            _ => {
                return Err(unsupported()
                    .hint("`openssl pkey -in FILE` writes a key as unencrypted PKCS#8"));
            }
        };
        let pair = EcdsaKeyPair::from_pkcs8(
            &ECDSA_P256_SHA256_ASN1_SIGNING,
            &pkcs8,
            &SystemRandom::new(),
        );
        pair.map(Self).map_err(|_| unsupported())
    }

    pub fn verifying_key(&self) -> VerifyingKey {
        VerifyingKey {
            point: self.0.public_key().as_ref().into(),
        }
    }

    pub(super) fn sign(&self, message: &[u8]) -> Result<Vec<u8>> {
        match self.0.sign(&SystemRandom::new(), message) {
            Ok(signature) => Ok(signature.as_ref().into()),
            Err(_) => Err(failed!("the system gave no random numbers to sign with")),
        }
    }
}

impl VerifyingKey {
    /// Reads a public key, or the public half of whatever [`SigningKey::load`] reads.
    pub fn load(file: &Path) -> Result<Self> {
        let (public, _) = Self::load_with_private(file)?;
        Ok(public)
    }

    /// Also gives the private key, if that is what the file holds.
    pub fn load_with_private(file: &Path) -> Result<(Self, Option<SigningKey>)> {
        with_pem(file, |label, der| {
            if label == "PUBLIC KEY" {
                let point = der
                    .strip_prefix(P256_PUBLIC_KEY)
                    .ok_or_else(unsupported)?
                    .into();
                return Ok((Self { point }, None));
            }
            let private = SigningKey::decode(label, der, &password())?;
            Ok((private.verifying_key(), Some(private)))
        })
    }

    /// How a bundle names its key.
    pub(super) fn hint(&self) -> String {
        let der = [P256_PUBLIC_KEY, &self.point].concat();
        BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, &der))
    }

    pub(super) fn verifies(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, &self.point)
            .verify(message, signature)
            .is_ok()
    }
}

fn password() -> Vec<u8> {
    std::env::var_os("COSIGN_PASSWORD")
        .unwrap_or_default()
        .into_encoded_bytes()
}

fn unsupported() -> Error {
    bad_input!("not an ECDSA P-256 key in cosign's form or PKCS#8")
        .hint("`cosign generate-key-pair` makes one")
}

/// A file or, as in cosign, `env://VARIABLE`, which keeps a pipeline's key off the disk.
fn read(file: &Path) -> Result<Vec<u8>> {
    let name = file.to_string_lossy();
    if name.contains("-----BEGIN") {
        return Err(
            bad_input!("a key was given where the name of its file belongs")
                .hint("write env://VARIABLE"),
        );
    }
    if let Some(variable) = name.strip_prefix("env://") {
        return match std::env::var_os(variable) {
            Some(key) if !key.is_empty() => Ok(key.into_encoded_bytes()),
            _ => Err(bad_input!("the variable {variable} holds no key")),
        };
    }

    let mut bytes = Vec::new();
    std::fs::File::open(file)
        .and_then(|opened| opened.take(MAX_KEY_FILE).read_to_end(&mut bytes))
        .or_bad_input(name)?;
    Ok(bytes)
}

/// Decodes the first block of a PEM file.
fn with_pem<T>(file: &Path, decode: impl FnOnce(&str, Vec<u8>) -> Result<T>) -> Result<T> {
    let bytes = read(file)?;
    let decoded = match first_pem_block(&String::from_utf8_lossy(&bytes)) {
        Some((label, der)) => decode(label, der),
        None => Err(bad_input!("not a key in PEM form")),
    };
    decoded.map_err(|error| error.within(file.display()))
}

/// Its label and its bytes.
fn first_pem_block(text: &str) -> Option<(&str, Vec<u8>)> {
    let (_, block) = text.split_once("-----BEGIN ")?;
    let (label, rest) = block.split_once("-----")?;
    let (lines, _) = rest.split_once("-----END ")?;
    let encoded: String = lines.split_whitespace().collect();
    Some((label, BASE64_STANDARD.decode(encoded).ok()?))
}

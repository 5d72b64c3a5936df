//! cosign's private key files: PKCS#8 in a NaCl secretbox, under a key that scrypt derives from the password.

use base64::prelude::{BASE64_STANDARD, Engine};
use dunnage_store::{Result, bad_input};
use poly1305::Poly1305;
use poly1305::universal_hash::KeyInit;
use salsa20::XSalsa20;
use salsa20::cipher::{KeyIvInit, StreamCipher};
use serde_json::Value;

/// scrypt's work is N × r × p. This is four times the most that cosign asks for, and needs 512 MiB at worst.
const MAX_WORK: u64 = 1 << 22;

struct Sealed {
    parameters: scrypt::Params,
    salt: Vec<u8>,
    nonce: [u8; 24],
    tag: [u8; 16],
    ciphertext: Vec<u8>,
}

impl Sealed {
    fn parse(json: &[u8]) -> Option<Self> {
        let file: Value = serde_json::from_slice(json).ok()?;
        let bytes = |value: &Value| BASE64_STANDARD.decode(value.as_str()?).ok();
        let number = |name: &str| u32::try_from(file["kdf"]["params"][name].as_u64()?).ok();
        let (n, r, p) = (number("N")?, number("r")?, number("p")?);
        let work = (u64::from(n) * u64::from(r)).saturating_mul(p.into());
        let is_known =
            file["kdf"]["name"] == "scrypt" && file["cipher"]["name"] == "nacl/secretbox";
        if !is_known || !n.is_power_of_two() || work > MAX_WORK {
            return None;
        }
        let sealed = bytes(&file["ciphertext"])?;
        let (tag, ciphertext) = sealed.split_first_chunk()?;
        Some(Self {
            parameters: scrypt::Params::new(n.ilog2() as u8, r, p).ok()?,
            salt: bytes(&file["kdf"]["salt"])?,
            nonce: bytes(&file["cipher"]["nonce"])?.try_into().ok()?,
            tag: *tag,
            ciphertext: ciphertext.into(),
        })
    }
}

pub(super) fn decrypt(json: &[u8], password: &[u8]) -> Result<Vec<u8>> {
    let mut sealed = Sealed::parse(json)
        .ok_or_else(|| bad_input!("the key is damaged, or encrypted in an unknown way"))?;
    let mut key = [0; 32];
    scrypt::scrypt(password, &sealed.salt, &sealed.parameters, &mut key)
        .expect("32 bytes is a valid length");
    // The stream's first 32 bytes key the authenticator, and the rest encrypts.
    let (mut stream, mut one_time_key) =
        (XSalsa20::new(&key.into(), &sealed.nonce.into()), [0; 32]);
    stream.apply_keystream(&mut one_time_key);
    if Poly1305::new(&one_time_key.into()).compute_unpadded(&sealed.ciphertext) != sealed.tag {
        return Err(bad_input!("wrong password").hint("put the key's password in COSIGN_PASSWORD"));
    }
    stream.apply_keystream(&mut sealed.ciphertext);
    Ok(sealed.ciphertext)
}

//! cosign's private key files: PKCS#8 in a NaCl secretbox, under a key that scrypt derives from the
//! password.

use crypto_secretbox::XSalsa20Poly1305;
use crypto_secretbox::aead::{Aead, KeyInit};
use dunnage_store::{Result, bad_input};
use serde_json::Value;

use super::from_base64;

/// scrypt's work is N × r × p. This is four times the most that cosign asks for, and needs 512 MiB
/// at worst.
const MAX_WORK: u64 = 1 << 22;

struct Sealed {
    parameters: scrypt::Params,
    salt: Vec<u8>,
    nonce: [u8; 24],
    ciphertext: Vec<u8>,
}

impl Sealed {
    fn parse(json: &[u8]) -> Option<Self> {
        let file: Value = serde_json::from_slice(json).ok()?;
        if file["kdf"]["name"] != "scrypt" || file["cipher"]["name"] != "nacl/secretbox" {
            return None;
        }
        let ciphertext = from_base64(&file["ciphertext"])?;
        if ciphertext.len() < XSalsa20Poly1305::TAG_SIZE {
            return None;
        }
        Some(Self {
            parameters: scrypt_parameters(&file["kdf"]["params"])?,
            salt: from_base64(&file["kdf"]["salt"])?,
            nonce: from_base64(&file["cipher"]["nonce"])?.try_into().ok()?,
            ciphertext,
        })
    }
}

fn scrypt_parameters(stated: &Value) -> Option<scrypt::Params> {
    let number = |name: &str| u32::try_from(stated[name].as_u64()?).ok();
    let n = number("N")?;
    let r = number("r")?;
    let p = number("p")?;

    let work = (u64::from(n) * u64::from(r)).saturating_mul(p.into());
    if !n.is_power_of_two() || work > MAX_WORK {
        return None;
    }
    scrypt::Params::new(n.ilog2() as u8, r, p).ok()
}

pub(super) fn decrypt(json: &[u8], password: &[u8]) -> Result<Vec<u8>> {
    let sealed = Sealed::parse(json)
        .ok_or_else(|| bad_input!("the key is damaged, or encrypted in an unknown way"))?;

    let mut key = [0; 32];
    scrypt::scrypt(password, &sealed.salt, &sealed.parameters, &mut key)
        .expect("32 bytes is a valid length");
    XSalsa20Poly1305::new(&key.into())
        .decrypt(&sealed.nonce.into(), sealed.ciphertext.as_slice())
        .map_err(|_| bad_input!("wrong password").hint("put the key's password in COSIGN_PASSWORD"))
}

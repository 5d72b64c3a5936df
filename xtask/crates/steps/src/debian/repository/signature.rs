//! Checks a clear-signed file with the host's `gpgv`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use dunnage_store::{Context, Result, Store, bad_input, disk, refused};

use super::super::configure::armored_blocks;

const HOST_KEYRINGS: [&str; 2] = [
    "/usr/share/keyrings/debian-archive-keyring.gpg",
    "/usr/share/keyrings/ubuntu-archive-keyring.gpg",
];
const SIGNED_MESSAGE: &[u8] = b"-----BEGIN PGP SIGNED MESSAGE-----";

/// The text that a key of the keyring has signed. Whatever lies around it is left out.
pub fn verified_text(signed: &[u8], keyring: Option<PathBuf>, store: &Store) -> Result<String> {
    if !signed.starts_with(SIGNED_MESSAGE) {
        return Err(refused!("it is not signed"));
    }
    let scratch = store.scratch()?;
    let folder = scratch.path();
    disk::replace(&folder.join("keys.gpg"), &read_keys(keyring)?)?;
    disk::replace(&folder.join("signed"), signed)?;

    let output = Command::new("gpgv")
        .current_dir(folder)
        .args(["--homedir", ".", "--keyring", "./keys.gpg"])
        .args(["--weak-digest", "SHA1", "--status-fd", "1"])
        .args(["--output", "text", "signed"])
        .output()
        .or_failed("cannot run gpgv")
        .map_err(|error| error.hint("install it: `lock` checks Debian's signatures with it"))?;

    // gpgv fails if any signer is unknown, but Debian signs with new keys beside the old ones.
    let status = String::from_utf8_lossy(&output.stdout);
    let count = |keyword| {
        let keywords = status.lines().filter_map(|line| line.split(' ').nth(1));
        keywords.filter(|it| *it == keyword).count()
    };
    let is_one_sound_message = count("PLAINTEXT") == 1 && count("ERROR") == 0;
    if count("BADSIG") > 0 {
        return Err(refused!("its signature does not match its text"));
    }
    if count("GOODSIG") == 0 || !is_one_sound_message {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let error = refused!(
            "no valid key of the keyring signed it:\n{}",
            complaint.trim()
        );
        return Err(error.hint("name the repository's keys with `keyring`"));
    }
    fs::read_to_string(folder.join("text")).or_bad_input("the signed text")
}

/// In the binary form, which is the only one that gpgv reads.
fn read_keys(keyring: Option<PathBuf>) -> Result<Vec<u8>> {
    let mut files = Vec::from_iter(keyring);
    if files.is_empty() {
        files.extend(HOST_KEYRINGS.map(PathBuf::from));
        files.retain(|file| file.exists());
    }
    if files.is_empty() {
        let error = bad_input!("this host has no keyring of Debian or Ubuntu");
        return Err(error.hint("name a file of keys with `keyring`"));
    }

    let mut keys = Vec::new();
    for file in files {
        let bytes = fs::read(&file).or_bad_input(file.display())?;
        match str::from_utf8(&bytes) {
            Ok(text) => keys.extend(armored_blocks(text).concat()),
            Err(_) => keys.extend(bytes),
        }
    }
    Ok(keys)
}

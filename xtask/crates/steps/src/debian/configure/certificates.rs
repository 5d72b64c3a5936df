//! What `update-ca-certificates` makes: the bundle, and the links by which OpenSSL finds each root.

use std::collections::{HashMap, HashSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use dunnage_store::{Entry, Result, Tree, path};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::super::root::Root;

const SHIPPED: &str = "/usr/share/ca-certificates";
const LOCAL: &str = "/usr/local/share/ca-certificates";
const SETTINGS: &str = "/etc/ca-certificates.conf";
const TRUSTED: &str = "/etc/ssl/certs";

// DER's tags.
const UTF8_STRING: u8 = 0x0c;
const PRINTABLE_STRING: u8 = 0x13;
const T61_STRING: u8 = 0x14;
const IA5_STRING: u8 = 0x16;
const VISIBLE_STRING: u8 = 0x1a;
const UNIVERSAL_STRING: u8 = 0x1c;
const BMP_STRING: u8 = 0x1e;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const VERSION: u8 = 0xa0;
/// In the first byte of a length, it says that the rest of that byte counts the bytes to come.
const LONG_FORM: u8 = 0x80;

pub fn write(root: &mut Root) -> Result<()> {
    let mut bundle = String::new();
    let mut seen = HashSet::new();
    let mut uses_of_hash: HashMap<u32, usize> = HashMap::new();
    for file in choose(root)? {
        let text = root.read(&file)?;
        bundle.extend([text.trim_end_matches('\n'), "\n"]);

        let stem = path::file_name(&file).trim_end_matches(".crt");
        let name = stem.replace([' ', ','], "_").replace(['(', ')'], "=") + ".pem";
        root.put(&format!("{TRUSTED}/{name}"), Entry::link(&file))?;

        // `openssl rehash` passes over a file of several certificates, and a second copy of one.
        if let [certificate] = &armored_blocks(&text)[..]
            && let Some(hash) = subject_hash(certificate)
            && seen.insert(certificate.clone())
        {
            let uses = uses_of_hash.entry(hash).or_default();
            root.put(&format!("{TRUSTED}/{hash:08x}.{uses}"), Entry::link(name))?;
            *uses += 1;
        }
    }
    root.write(&format!("{TRUSTED}/ca-certificates.crt"), bundle)
}

/// The files to trust: the package's own, less those that the base turned off, and the base's local
/// ones. The choice is written to the settings.
fn choose(root: &mut Root) -> Result<Vec<String>> {
    let certificates_in = |tree: &Tree, folder: &str| -> Vec<String> {
        let names = tree.inside(folder).map(|(name, _)| name.to_owned());
        names.filter(|name| name.ends_with(".crt")).collect()
    };
    let old_settings = root.read(SETTINGS)?;
    let old_lines: HashSet<&str> = old_settings.lines().collect();
    let shipped = certificates_in(&root.added, SHIPPED);

    let mut settings = String::new();
    let mut chosen = Vec::new();
    for file in certificates_in(&root.all, SHIPPED) {
        let name = &file[SHIPPED.len() + 1..];
        let is_dropped = name.starts_with("mozilla/") && !shipped.contains(&file);
        let is_on = match shipped.contains(&file) {
            true => !old_lines.contains(&*format!("!{name}")),
            false => old_lines.contains(name) && !is_dropped,
        };
        settings.extend([if is_on { "" } else { "!" }, name, "\n"]);
        if is_on {
            chosen.push(file);
        } else if is_dropped {
            // An upgrade cannot remove the base's file, and the base's links still lead to it.
            root.write(&file, "")?;
        }
    }
    root.write(SETTINGS, settings)?;
    chosen.extend(certificates_in(&root.all, LOCAL));
    Ok(chosen)
}

/// The bytes of each block in PEM or in OpenPGP's armour.
pub fn armored_blocks(text: &str) -> Vec<Vec<u8>> {
    let mut blocks = Vec::new();
    for block in text.split("-----BEGIN ").skip(1) {
        let lines = block.lines().skip(1).map(str::trim);
        let body = lines.take_while(|line| !line.starts_with("-----"));
        let is_header_or_checksum =
            |line: &&str| line.contains(':') || (line.starts_with('=') && line.len() > 2);
        let encoded: String = body.filter(|line| !is_header_or_checksum(line)).collect();
        blocks.extend(BASE64_STANDARD.decode(encoded));
    }
    blocks
}

/// OpenSSL's hash of a certificate's subject: a SHA-1 of its parts, each in a canonical form.
fn subject_hash(certificate: &[u8]) -> Option<u32> {
    let (_, whole) = *items(certificate)?.first()?;
    let (_, signed) = *items(whole)?.first()?;
    let mut fields = items(signed)?;
    fields.retain(|(tag, _)| *tag != VERSION);
    let [_serial, _algorithm, _issuer, _validity, (_, subject), ..] = fields[..] else {
        return None;
    };

    let mut canonical = Vec::new();
    for (_, part) in items(subject)? {
        let mut attributes = Vec::new();
        for (_, attribute) in items(part)? {
            let [(kind_tag, kind), (tag, value)] = items(attribute)?[..] else {
                return None;
            };
            let pair = [encode(kind_tag, kind), canonical_value(tag, value)];
            attributes.push(encode(SEQUENCE, &pair.concat()));
        }
        attributes.sort();
        canonical.extend(encode(SET, &attributes.concat()));
    }
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, &canonical);
    Some(u32::from_le_bytes(*hash.as_ref().first_chunk()?))
}

/// Text becomes UTF-8 in lower case, with single spaces.
fn canonical_value(tag: u8, value: &[u8]) -> Vec<u8> {
    let of_width = |width: usize| {
        let codes = value.chunks(width).map(big_endian);
        String::from_iter(codes.filter_map(char::from_u32))
    };
    let text = match tag {
        UTF8_STRING => String::from_utf8_lossy(value).into(),
        PRINTABLE_STRING | T61_STRING | IA5_STRING | VISIBLE_STRING => of_width(1),
        BMP_STRING => of_width(2),
        UNIVERSAL_STRING => of_width(4),
        _ => return encode(tag, value),
    };
    let text = Vec::from_iter(text.split_ascii_whitespace()).join(" ");
    encode(UTF8_STRING, text.to_ascii_lowercase().as_bytes())
}

fn big_endian(bytes: &[u8]) -> u32 {
    let append = |number: u32, byte: &u8| number << 8 | u32::from(*byte);
    bytes.iter().fold(0, append)
}

/// The tag and the content of each DER item in a row.
fn items(mut bytes: &[u8]) -> Option<Vec<(u8, &[u8])>> {
    let mut items = Vec::new();
    while let [tag, first, rest @ ..] = bytes {
        let mut length = u32::from(*first);
        let mut rest = rest;
        if first & LONG_FORM != 0 {
            length = big_endian(rest.split_off(..usize::from(first & !LONG_FORM))?);
        }
        items.push((*tag, rest.split_off(..length as usize)?));
        bytes = rest;
    }
    Some(items)
}

fn encode(tag: u8, content: &[u8]) -> Vec<u8> {
    let mut encoded = vec![tag];
    let length = content.len();
    if length < usize::from(LONG_FORM) {
        encoded.push(length as u8);
    } else {
        let bytes = &length.to_be_bytes()[length.leading_zeros() as usize / 8..];
        encoded.push(LONG_FORM | bytes.len() as u8);
        encoded.extend(bytes);
    }
    encoded.extend(content);
    encoded
}

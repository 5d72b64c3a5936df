//! `/var/lib/dpkg`, so that dpkg, apt and scanners know what is installed.

use std::collections::BTreeMap;

use dunnage_store::{Entry, Result, Store, path};
use md5::{Digest, Md5};

use super::archive::Deb;
use super::control::Paragraph;
use super::relation::Relations;
use super::root::Root;

const STATUS: &str = "/var/lib/dpkg/status";
const STATUS_FOLDER: &str = "/var/lib/dpkg/status.d";
const INFO: &str = "/var/lib/dpkg/info";

/// What is installed for `architecture`. A distroless image has a file for each package instead of
/// the one status.
pub fn installed(root: &Root, architecture: &str) -> Result<Vec<Relations>> {
    let mut paragraphs = read_status(root)?;
    paragraphs.retain(|it| it.get("Status").ends_with(" installed"));
    for name in root.children(STATUS_FOLDER) {
        if !name.ends_with(".md5sums") {
            let text = root.read(&path::join(STATUS_FOLDER, &name))?;
            paragraphs.extend(Paragraph::parse_all(&text).map_err(|error| error.within(name))?);
        }
    }
    paragraphs.retain(|it| [architecture, "all"].contains(&it.get("Architecture")));
    paragraphs.iter().map(Relations::of).collect()
}

fn read_status(root: &Root) -> Result<Vec<Paragraph>> {
    Paragraph::parse_all(&root.read(STATUS)?)
        .map_err(|error| error.within("the base's dpkg status"))
}

/// The package's control files and the list of its paths, where dpkg keeps them.
pub fn files_about(deb: &Deb, store: &Store) -> Result<Vec<(String, Entry)>> {
    let mut stem = format!("{INFO}/{}", deb.name());
    if deb.control.get("Multi-Arch") == "same" {
        stem += &format!(":{}", deb.control.get("Architecture"));
    }

    let mut list = Vec::new();
    for (name, _) in &deb.entries {
        let name = if name == "/" { "/." } else { name };
        list.extend_from_slice(&path::to_bytes(name));
        list.push(b'\n');
    }
    let mut files = deb.control_files.clone();
    files.insert("list".into(), Entry::file(store.put(&list)?, false));
    let place = |(kind, entry)| (format!("{stem}.{kind}"), entry);
    Ok(files.into_iter().map(place).collect())
}

/// Adds the packages to those of the base.
pub fn write_status(root: &mut Root, debs: &[Deb], store: &Store) -> Result<()> {
    let mut paragraphs = read_status(root)?;
    for deb in debs {
        let mut paragraph = deb.control.clone();
        paragraph.set("Status", "install ok installed");
        let conffiles = conffiles_field(deb, store)?;
        if !conffiles.is_empty() {
            paragraph.set("Conffiles", &conffiles);
        }
        paragraphs.retain(|old| !is_same_package(old, &paragraph));
        paragraphs.push(paragraph);

        // Scanners would go on finding the version that was upgraded.
        let old_record = path::join(STATUS_FOLDER, deb.name());
        if root.has(&old_record) {
            root.write(&old_record, "")?;
        }
    }
    paragraphs.sort_by(|a, b| a.get("Package").cmp(b.get("Package")));

    let status: String = paragraphs.iter().map(Paragraph::text).collect();
    root.write(STATUS, status)?;
    root.write(&format!("{INFO}/format"), "1\n")?;
    root.put("/var/lib/dpkg/updates", Entry::folder())
}

/// A library may be there once for each architecture.
fn is_same_package(old: &Paragraph, new: &Paragraph) -> bool {
    let agree_on = |field| old.get(field) == new.get(field);
    agree_on("Package") && (agree_on("Architecture") || old.get("Multi-Arch") != "same")
}

/// dpkg tells by these sums whether a file of settings has been edited.
fn conffiles_field(deb: &Deb, store: &Store) -> Result<String> {
    let files = deb.entries.iter();
    let files = files.filter_map(|(name, entry)| Some((name.as_str(), entry.as_file()?)));
    let files: BTreeMap<_, _> = files.collect();

    let mut field = String::new();
    for name in deb.control_text("conffiles", store)?.lines() {
        if let Some(content) = files.get(name) {
            let sum = Md5::digest(store.read_blob(**content)?);
            field += &format!("\n {name} {}", hex::encode(&sum[..]));
        }
    }
    Ok(field)
}

//! What `ldconfig` makes: `/etc/ld.so.cache`, and each library's link by its SONAME.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashSet};

use dunnage_store::{Entry, Kind, Result, path};
use globset::Glob;

use super::super::root::Root;
use super::super::version::take_run;

const CACHE: &str = "/etc/ld.so.cache";
const SETTINGS: &str = "/etc/ld.so.conf";
/// What that file holds. It comes with `libc-bin`, which few packages depend on.
const DEFAULT_SETTINGS: &str = "include /etc/ld.so.conf.d/*.conf";
const MAX_INCLUDE_DEPTH: usize = 8;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;
const LITTLE_ENDIAN: u8 = 2;

struct Library {
    name: String,
    path: String,
    /// Tells the loader which kind of program it is for.
    flags: u32,
}

pub fn write(root: &mut Root, architecture: &str) -> Result<()> {
    let mut libraries = Vec::new();
    for folder in searched_folders(root, architecture)? {
        libraries.extend(libraries_in(root, &folder)?);
    }
    if libraries.is_empty() {
        return Ok(());
    }
    // The loader bisects the table, and takes the first of several with one name.
    libraries.sort_by(|a, b| compare_names(&b.name, &a.name).then(b.flags.cmp(&a.flags)));
    root.write(CACHE, encode(&libraries))
}

/// Each real folder once, under the first name that it is given.
fn searched_folders(root: &Root, architecture: &str) -> Result<Vec<String>> {
    let settings = match root.has(SETTINGS) {
        true => root.read(SETTINGS)?,
        false => DEFAULT_SETTINGS.into(),
    };
    let mut folders = folders_named_in(&settings, root, 0)?;
    let triplet = match architecture {
        "arm64" => "aarch64-linux-gnu",
        _ => "x86_64-linux-gnu",
    };
    folders.extend([format!("/lib/{triplet}"), format!("/usr/lib/{triplet}")]);
    folders.extend(["/lib".into(), "/usr/lib".into()]);

    let mut seen = HashSet::new();
    folders.retain(|folder| seen.insert(root.all.locate(folder)));
    Ok(folders)
}

fn folders_named_in(settings: &str, root: &Root, depth: usize) -> Result<Vec<String>> {
    let mut folders = Vec::new();
    for line in settings.lines() {
        let line = line.split('#').next().unwrap_or_default().trim();
        if line.starts_with('/') {
            folders.push(line.trim_end_matches('/').into());
        }
        let patterns = line
            .strip_prefix("include ")
            .filter(|_| depth < MAX_INCLUDE_DEPTH);
        for pattern in patterns.unwrap_or_default().split_whitespace() {
            for file in files_matching(pattern, root) {
                folders.extend(folders_named_in(&root.read(&file)?, root, depth + 1)?);
            }
        }
    }
    Ok(folders)
}

fn files_matching(pattern: &str, root: &Root) -> Vec<String> {
    let pattern = match pattern.starts_with('/') {
        true => pattern.to_owned(),
        false => path::join("/etc", pattern),
    };
    let Ok(glob) = Glob::new(path::file_name(&pattern)) else {
        return Vec::new();
    };
    let matcher = glob.compile_matcher();
    let folder = path::parent(&pattern);
    let names = root.children(folder).into_iter();
    let names = names.filter(|name| matcher.is_match(name));
    names.map(|name| path::join(folder, &name)).collect()
}

fn libraries_in(root: &mut Root, folder: &str) -> Result<Vec<Library>> {
    // For each name, the newest file that has it, and its flags.
    let mut newest: BTreeMap<String, (String, u32)> = BTreeMap::new();
    for file in root.children(folder) {
        let is_named_as_library = file.starts_with("lib") || file.starts_with("ld-");
        if !is_named_as_library || !file.contains(".so") {
            continue;
        }
        let at = path::join(folder, &file);
        let facts = root.facts(&at)?;
        let Some(flags) = facts.elf_machine().and_then(flags_for) else {
            continue;
        };

        let soname = facts.soname().unwrap_or(&file);
        let entry = root.all.get(&root.place_of(&at)?);
        let is_link = entry.is_some_and(|it| matches!(it.kind, Kind::Link(_)));
        let is_for_linker = is_link && file.ends_with(".so") && soname.starts_with(&file);
        let name = if is_for_linker { &file } else { soname };
        let is_newest = |(other, _): &(String, u32)| compare_names(&file, other).is_gt();
        if !name.contains('/') && newest.get(name).is_none_or(is_newest) {
            newest.insert(name.into(), (file.clone(), flags));
        }
    }

    let mut libraries = Vec::new();
    for (name, (file, flags)) in newest {
        let path = path::join(folder, &name);
        root.put_unless_there(&path, Entry::link(file))?;
        libraries.push(Library { name, path, flags });
    }
    Ok(libraries)
}

fn flags_for(machine: &str) -> Option<u32> {
    match machine {
        "386" => Some(0x0003),
        "amd64" => Some(0x0303),
        "arm64" => Some(0x0a03),
        _ => None,
    }
}

/// glibc's order: runs of digits go by their value, and come after any other character.
fn compare_names(a: &str, b: &str) -> Ordering {
    let key = |mut name: &str| {
        let mut key: Vec<(bool, u64)> = Vec::new();
        while !name.is_empty() {
            key.extend(
                take_run(&mut name, false)
                    .bytes()
                    .map(|it| (false, it.into())),
            );
            key.extend(take_run(&mut name, true).parse().map(|it| (true, it)));
        }
        key
    };
    key(a).cmp(&key(b))
}

fn encode(libraries: &[Library]) -> Vec<u8> {
    let strings_start = HEADER_SIZE + ENTRY_SIZE * libraries.len();
    let mut entries = Vec::new();
    let mut strings = Vec::new();
    for (number, library) in libraries.iter().enumerate() {
        entries.extend(library.flags.to_le_bytes());
        for text in [&library.name, &library.path] {
            entries.extend(((strings_start + strings.len()) as u32).to_le_bytes());
            strings.extend_from_slice(&path::to_bytes(text));
            strings.push(0);
        }
        // It needs no version of Linux, and no feature of the processor.
        entries.resize(ENTRY_SIZE * (number + 1), 0);
    }

    let mut cache = MAGIC.to_vec();
    cache.extend((libraries.len() as u32).to_le_bytes());
    cache.extend((strings.len() as u32).to_le_bytes());
    cache.push(LITTLE_ENDIAN);
    cache.resize(HEADER_SIZE, 0);
    [cache, entries, strings].concat()
}

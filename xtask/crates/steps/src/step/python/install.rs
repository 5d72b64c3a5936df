//! Puts the files of one wheel in their places in an environment.

use std::io::{BufRead, BufReader, Read};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use dunnage_store::{Content, Context, Entry, Hashing, Result, Store, Tree, bad_input, path};

use super::normalize_name;
use super::wheel::Unpacked;
use crate::Package;

/// Of a file in `.dist-info`, only this much is read. The fields come before the description.
const MAX_METADATA_SIZE: u64 = 1 << 20;
/// A longer `License` field is the licence's text, and not its name.
const MAX_LICENSE_LENGTH: usize = 80;
const PLACEHOLDER: &[u8] = b"#!python";

/// Where things are in the image.
pub(super) struct Layout {
    pub prefix: String,
    pub interpreter: String,
    /// Such as `python3.12`.
    pub python_name: String,
}

impl Layout {
    pub fn site_packages(&self) -> String {
        format!("{}/lib/{}/site-packages", self.prefix, self.python_name)
    }

    pub fn script(&self, name: &str) -> String {
        format!("{}/bin/{name}", self.prefix)
    }
}

/// One package, by the paths in the image.
pub(super) struct Installed {
    /// With no `paths` yet.
    pub package: Package,
    pub files: Tree,
    /// By the path of the source.
    pub bytecode: Vec<(String, Content)>,
}

struct Installer<'a> {
    store: &'a Store,
    layout: &'a Layout,
    wheel: &'a Unpacked,
    /// Such as `/numpy-2.2.6`, to which `.dist-info` and `.data` are added.
    stem: String,
    files: Tree,
}

pub(super) fn install(store: &Store, layout: &Layout, wheel: &Unpacked) -> Result<Installed> {
    let mut installer = Installer {
        store,
        layout,
        wheel,
        stem: stem_of(wheel)?,
        files: Tree::new(),
    };
    installer.require_known_format()?;
    let package = installer.package()?;

    installer.place_files()?;
    installer.add_entry_points()?;
    installer.add_metadata("INSTALLER", "dunnage")?;
    installer.add_metadata("REQUESTED", "")?;
    installer.add_metadata("RECORD", &installer.record())?;
    Ok(Installed {
        package,
        files: installer.files,
        bytecode: Vec::new(),
    })
}

fn stem_of(wheel: &Unpacked) -> Result<String> {
    let on_top = wheel
        .files
        .iter()
        .filter(|(name, _)| path::parent(name) == "/");
    let stems = on_top.filter_map(|(name, _)| name.strip_suffix(".dist-info"));
    match stems.collect::<Vec<_>>()[..] {
        [stem] => Ok(stem.into()),
        ref stems => Err(bad_input!("it has {} .dist-info folders", stems.len())),
    }
}

impl Installer<'_> {
    /// A file of the wheel's `.dist-info`, or nothing if it is absent.
    fn metadata(&self, name: &str) -> Result<String> {
        let entry = self
            .wheel
            .files
            .get(&format!("{}.dist-info/{name}", self.stem));
        let mut bytes = Vec::new();
        if let Some(content) = entry.and_then(Entry::as_file) {
            let mut start = self
                .store
                .open_blob(content.digest)?
                .take(MAX_METADATA_SIZE);
            start.read_to_end(&mut bytes).or_failed(name)?;
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn require_known_format(&self) -> Result<()> {
        match field(&self.metadata("WHEEL")?, "Wheel-Version") {
            Some(version) if version.split('.').next() == Some("1") => Ok(()),
            Some(version) => Err(bad_input!("its Wheel-Version is {version}, not 1")),
            None => Err(bad_input!("it has no WHEEL file with a Wheel-Version")),
        }
    }

    fn package(&self) -> Result<Package> {
        let name = &self.wheel.name.package;
        let metadata = self.metadata("METADATA")?;
        if field(&metadata, "Name").map(normalize_name).as_ref() != Some(name) {
            return Err(bad_input!("its METADATA is not that of {name}"));
        }

        let version = field(&metadata, "Version").unwrap_or(&self.wheel.name.version);
        let escaped = version.replace('+', "%2B").replace('!', "%21");
        let is_name = |it: &&str| (1..=MAX_LICENSE_LENGTH).contains(&it.len());
        let license = field(&metadata, "License-Expression");
        let license = license.or(field(&metadata, "License").filter(is_name));
        Ok(Package {
            license: license.map(str::to_owned),
            sha256: Some(self.wheel.sha256),
            deflated: self.wheel.deflated.clone(),
            ..Package::new(name, version, format!("pkg:pypi/{name}@{escaped}"))
        })
    }

    fn place_files(&mut self) -> Result<()> {
        let layout = self.layout;
        let site_packages = layout.site_packages();
        let data = format!("{}.data", self.stem);
        for (name, entry) in self.wheel.files.iter() {
            let Some(&content) = entry.as_file() else {
                continue;
            };
            let Some(in_data) = path::strip(name, &data) else {
                self.add(path::join(&site_packages, name), entry.clone())?;
                continue;
            };

            let in_data = in_data.trim_start_matches('/');
            let (scheme, rest) = in_data.split_once('/').unwrap_or_default();
            let folder = match scheme {
                "purelib" | "platlib" => site_packages.clone(),
                "data" => layout.prefix.clone(),
                "headers" => format!(
                    "{}/include/site/{}/{}",
                    layout.prefix, layout.python_name, self.wheel.name.package
                ),
                "scripts" => {
                    let script = self.with_interpreter(content)?;
                    self.add(layout.script(rest), Entry::file(script, true))?;
                    continue;
                }
                _ => return Err(bad_input!("`{}` is in no known part of .data", &name[1..])),
            };
            self.add(path::join(&folder, rest), entry.clone())?;
        }
        Ok(())
    }

    /// A later file replaces an earlier one, as an entry point does a script of its name.
    fn add(&mut self, place: String, entry: Entry) -> Result<()> {
        if super::environment::is_blocked(&self.files, &place) {
            return Err(bad_input!("it has both a file and a folder at {place}"));
        }
        self.files.insert(place, entry);
        Ok(())
    }

    /// A script whose `#!python` or `#!pythonw` is replaced by the environment's own.
    fn with_interpreter(&self, script: Content) -> Result<Content> {
        let blob = Hashing::new(self.store.open_blob(script.digest)?);
        let mut reader = BufReader::new(blob);
        let start = reader.fill_buf().or_failed(script.digest)?;
        let Some(after) = start.strip_prefix(PLACEHOLDER) else {
            return Ok(script);
        };
        let rest_of_word = after.iter().take_while(|it| !it.is_ascii_whitespace());
        let mut replaced = PLACEHOLDER.len() + rest_of_word.count();
        // The kernel would take a carriage return for a part of the name.
        if start[replaced..].starts_with(b"\r\n") {
            replaced += 1;
        }
        reader.consume(replaced);

        let shebang = format!("#!{}", self.layout.script("python"));
        let rewritten = shebang.as_bytes().chain(&mut reader);
        let rewritten = self.store.put_stream(rewritten, None)?;
        if reader.get_ref().content() != script {
            return Err(self.store.evict_damaged(script.digest));
        }
        Ok(rewritten)
    }

    fn add_entry_points(&mut self) -> Result<()> {
        let mut is_in_scripts = false;
        for line in self.metadata("entry_points.txt")?.lines().map(str::trim) {
            if line.starts_with('[') {
                is_in_scripts = ["[console_scripts]", "[gui_scripts]"].contains(&line);
            } else if is_in_scripts && !line.is_empty() && !line.starts_with(['#', ';']) {
                let Some((name, launcher)) = self.launcher(line) else {
                    return Err(bad_input!("cannot read the entry point `{line}`"));
                };
                let script = self.store.put(launcher.as_bytes())?;
                self.add(self.layout.script(name), Entry::file(script, true))?;
            }
        }
        Ok(())
    }

    /// The name and the text of the script for `NAME = MODULE:FUNCTION [EXTRAS]`.
    fn launcher<'a>(&self, line: &'a str) -> Option<(&'a str, String)> {
        let (name, target) = line.split_once('=')?;
        let name = name.trim();
        let (module, function) = target.split('[').next()?.split_once(':')?;
        let module = module.trim();
        let function = function.trim();

        let is_dotted_name = |text: &str| {
            let is_allowed = |c: char| c.is_alphanumeric() || "._-".contains(c);
            !text.is_empty() && text.chars().all(is_allowed)
        };
        let is_file_name = !["", ".", ".."].contains(&name) && !name.contains(['/', '\0']);
        if !is_file_name || !is_dotted_name(module) || !is_dotted_name(function) {
            return None;
        }

        let python = self.layout.script("python");
        let imported = function.split('.').next()?;
        let text = format!(
            "#!{python}\nimport sys\nfrom {module} import {imported}\n\
             if __name__ == \"__main__\":\n    sys.exit({function}())\n"
        );
        Some((name, text))
    }

    fn metadata_place(&self, name: &str) -> String {
        let site_packages = self.layout.site_packages();
        format!("{site_packages}{}.dist-info/{name}", self.stem)
    }

    fn add_metadata(&mut self, name: &str, text: &str) -> Result<()> {
        let content = self.store.put(text.as_bytes())?;
        self.add(self.metadata_place(name), Entry::file(content, false))
    }

    /// The list by which tools uninstall and verify a package.
    fn record(&self) -> String {
        let site_packages = self.layout.site_packages();
        let name_of = |place: &str| {
            let name = match path::strip(place, &site_packages) {
                Some(inside) => inside[1..].to_owned(),
                None => format!("../../..{}", &place[self.layout.prefix.len()..]),
            };
            match name.contains([',', '"']) {
                true => format!("\"{}\"", name.replace('"', "\"\"")),
                false => name,
            }
        };

        let itself = self.metadata_place("RECORD");
        let mut lines = vec![format!("{},,\n", name_of(&itself))];
        for (place, content) in self.files.files().filter(|(place, _)| *place != itself) {
            let hash = BASE64_URL_SAFE_NO_PAD.encode(content.digest.as_bytes());
            lines.push(format!(
                "{},sha256={hash},{}\n",
                name_of(place),
                content.size
            ));
        }
        lines.sort();
        lines.concat()
    }
}

/// The first line of a field, in a file that is laid out as an e-mail is.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let head = text.lines().take_while(|line| !line.is_empty());
    let mut fields = head.filter_map(|line| line.split_once(':'));
    let (_, value) = fields.find(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(value.trim())
}

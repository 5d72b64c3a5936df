//! Installs conda packages in a folder, all but for their placeholders, which it lists.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use dunnage_recipe::pins::Pin;
use dunnage_store::{Context, FixedFolder, Kind, Result, bad_input, disk, path};
use rattler_conda_types::package::{FileMode, PackageFile, PathsJson};
use serde_json::Value;

use crate::{BuildContext, Package, Placeholder, conda_package};

/// The placeholder in the scripts that are made here.
const SCRIPT_PREFIX: &str = "/dunnage-prefix-placeholder";

pub(crate) struct Installer<'a> {
    context: BuildContext<'a>,
    /// Its real path.
    folder: PathBuf,
    /// Where the Python among the packages looks for modules.
    site_packages: Option<String>,
}

impl<'a> Installer<'a> {
    /// `pins` are all the packages that `folder` will hold.
    pub fn new(context: BuildContext<'a>, folder: &Path, pins: &[Pin]) -> Result<Self> {
        let python = pins.iter().find(|pin| pin.name == "python");
        Ok(Self {
            context,
            folder: folder.canonicalize().or_failed(folder.display())?,
            site_packages: python.map(site_packages_of),
        })
    }

    /// Adds a package. Its metadata stays in `info` until the next one is added.
    pub fn install(&self, pin: &Pin) -> Result<Package> {
        conda_package::unpack(pin, self.context, &self.folder)?;
        self.arrange(pin).map_err(|error| error.within(&pin.file))
    }

    /// Adds a package whose files are shared with other folders, and so are never written to.
    pub fn link(&self, pin: &Pin) -> Result<Package> {
        let unpacked = conda_package::unpacked(pin, self.context)?;
        disk::remove_folder(&self.folder.join("info"))?;
        let linked = self.link_files(&unpacked).and_then(|()| self.arrange(pin));
        linked.map_err(|error| error.within(&pin.file))
    }

    fn link_files(&self, package: &FixedFolder) -> Result<()> {
        for (name, entry) in package.tree.iter() {
            let from = disk::host_path(&package.path, name);
            let to = self.make_way_to(name)?;
            if entry.is_folder() {
                disk::make_folder(&to)?;
                continue;
            }
            // Of two packages with one path, the later wins.
            let _ = fs::remove_file(&to);
            let made = match entry.kind {
                Kind::Link(_) => fs::read_link(from).and_then(|target| symlink(target, &to)),
                _ => disk::link_or_copy(&from, &to),
            };
            made.or_failed(to.display())?;
        }
        Ok(())
    }

    fn arrange(&self, pin: &Pin) -> Result<Package> {
        let index = self.metadata("index.json")?;
        let mut package = Package {
            license: index["license"].as_str().map(str::to_owned),
            ..conda_package::package(pin)
        };
        let is_noarch_python = index["noarch"] == "python";
        let site_packages = self.site_packages.as_deref().filter(|_| is_noarch_python);

        let listed = PathsJson::from_package_directory(&self.folder);
        for file in listed.or_bad_input("info/paths.json")?.paths {
            let mut name = path::normalize(&file.relative_path.to_string_lossy())?;
            if let Some(site_packages) = site_packages {
                name = self.move_into_place(name, site_packages)?;
            }
            if let Some(found) = file.prefix_placeholder {
                let placeholder = Placeholder {
                    path: found.placeholder,
                    is_binary: found.file_mode == FileMode::Binary,
                };
                self.note_placeholder(&mut package, &name, placeholder);
            }
            package.paths.push(name);
        }

        if site_packages.is_some() {
            disk::remove_folder(&self.folder.join("site-packages"))?;
            disk::remove_folder(&self.folder.join("python-scripts"))?;
            self.add_entry_points(&mut package)?;
        }
        Ok(package)
    }

    /// A file in `info`, or null if the package has none of that name.
    fn metadata(&self, name: &str) -> Result<Value> {
        match disk::read_if_present(&self.folder.join("info").join(name))? {
            Some(bytes) => serde_json::from_slice(&bytes).or_bad_input(name),
            None => Ok(Value::Null),
        }
    }

    fn note_placeholder(&self, package: &mut Package, name: &str, placeholder: Placeholder) {
        // NVIDIA's licence forbids any change to its libraries.
        let is_library = placeholder.is_binary || name.contains(".so") || name.ends_with(".a");
        if is_library && package.is_from_nvidia() {
            return;
        }
        if let Some(real) = self.regular_file(name) {
            package.placeholders.insert(real, placeholder);
        }
    }

    /// The real name of `name`, if it is a file in the folder. A link is none: a package may list
    /// one with the placeholder of what it leads to.
    fn regular_file(&self, name: &str) -> Option<String> {
        let at = disk::host_path(&self.folder, name);
        if !at.symlink_metadata().ok()?.is_file() {
            return None;
        }
        let real = at.canonicalize().ok()?;
        let inner = real.strip_prefix(&self.folder).ok()?;
        Some(format!("/{}", inner.to_str()?))
    }

    /// Moves a file of a `noarch: python` package to where Python looks, and returns its new name.
    fn move_into_place(&self, name: String, site_packages: &str) -> Result<String> {
        let moved = if let Some(module) = path::strip(&name, "/site-packages") {
            path::join(site_packages, module)
        } else if let Some(script) = path::strip(&name, "/python-scripts") {
            path::join("/bin", script)
        } else {
            return Ok(name);
        };

        let from = self.make_way_to(&name)?;
        let to = self.make_way_to(&moved)?;
        if disk::entry(&from)?.is_folder() {
            disk::make_folder(&to)?;
        } else {
            fs::rename(from, to).or_bad_input(&name)?;
        }
        Ok(moved)
    }

    /// Makes the folders above `name`, and returns where it lies.
    fn make_way_to(&self, name: &str) -> Result<PathBuf> {
        let parent = disk::host_path(&self.folder, path::parent(name));
        let nearest = parent.ancestors().find_map(|it| it.canonicalize().ok());
        if !nearest.is_some_and(|real| real.starts_with(&self.folder)) {
            return Err(bad_input!("a link leads `{name}` out of the prefix"));
        }
        disk::make_folder(&parent)?;
        Ok(disk::host_path(&self.folder, name))
    }

    fn add_entry_points(&self, package: &mut Package) -> Result<()> {
        let link = self.metadata("link.json")?;
        let Some(entry_points) = link["noarch"]["entry_points"].as_array() else {
            return Ok(());
        };
        for written in entry_points {
            let Some((command, script)) = written.as_str().and_then(script_for) else {
                return Err(bad_input!(
                    "the entry point {written} is not COMMAND = MODULE:FUNCTION"
                ));
            };
            let name = path::join("/bin", command);
            let at = self.make_way_to(&name)?;
            replace_file(&at, 0o755, |file| file.write_all(script.as_bytes()))?;

            let placeholder = Placeholder {
                path: SCRIPT_PREFIX.into(),
                is_binary: false,
            };
            package.placeholders.insert(name.clone(), placeholder);
            package.paths.push(name);
        }
        Ok(())
    }

    /// Makes the package's bytecode valid in an image. Python takes it only if it holds the time of
    /// its source, and there every time is 0.
    pub fn date_bytecode(&self, package: &Package) -> Result<()> {
        const FLAGS: std::ops::Range<usize> = 4..8;
        const SOURCE_TIME: std::ops::Range<usize> = 8..12;

        for name in &package.paths {
            let Some(source) = path::python_source_of(name) else {
                continue;
            };
            // Such a source will change, so its bytecode must stay stale.
            if package.placeholders.contains_key(&source) || self.regular_file(name).is_none() {
                continue;
            }
            rewrite(&disk::host_path(&self.folder, name), |mut old, new| {
                let mut header = Vec::new();
                let mut start = Read::by_ref(&mut old).take(SOURCE_TIME.end as u64);
                start.read_to_end(&mut header)?;
                let goes_by_time = header.len() == SOURCE_TIME.end && header[FLAGS] == [0; 4];
                if goes_by_time {
                    header[SOURCE_TIME].fill(0);
                }
                io::copy(&mut header.as_slice().chain(old), new).map(drop)
            })?;
        }
        Ok(())
    }
}

/// Fills in the placeholders of text files, for a toolchain that will run in `prefix`. Its programs
/// need no such edit, as they find their files by `$ORIGIN`.
pub(crate) fn fill_text(placeholders: &BTreeMap<String, Placeholder>, prefix: &Path) -> Result<()> {
    for (name, placeholder) in placeholders.iter().filter(|(_, it)| !it.is_binary) {
        rewrite(&disk::host_path(prefix, name), |old, new| {
            placeholder.fill(&prefix.to_string_lossy(), old, new)
        })?;
    }
    Ok(())
}

/// Replaces a file with what `edit` makes of it. A hard link to it keeps the old bytes.
fn rewrite(at: &Path, edit: impl FnOnce(File, &mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mode = disk::entry(at)?.mode;
    let old = File::open(at).or_failed(at.display())?;
    replace_file(at, mode, |new| edit(old, new))
}

/// A link at `at` is replaced, and not followed.
fn replace_file(
    at: &Path,
    mode: u32,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let _ = fs::remove_file(at);
    let file = File::create_new(at).or_failed(at.display())?;
    let mut buffered = BufWriter::new(&file);
    write(&mut buffered).or_failed(at.display())?;
    buffered.flush().or_failed(at.display())?;
    file.set_permissions(Permissions::from_mode(mode))
        .or_failed(at.display())
}

fn site_packages_of(python: &Pin) -> String {
    let version: Vec<_> = python.version.split('.').take(2).collect();
    let is_free_threaded = python.build.contains("_cp3") && python.build.ends_with('t');
    let suffix = if is_free_threaded { "t" } else { "" };
    format!("/lib/python{}{suffix}/site-packages", version.join("."))
}

/// The name and the text of the script for `COMMAND = MODULE:FUNCTION [EXTRAS]`.
fn script_for(entry_point: &str) -> Option<(&str, String)> {
    let (command, target) = entry_point.split_once('=')?;
    let (module, function) = target.split('[').next()?.split_once(':')?;
    let command = command.trim();
    let module = module.trim();
    let function = function.trim();

    let is_identifier =
        |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || c == '_');
    let is_file_name = !command.contains('/') && !matches!(command, "" | "." | "..");
    let mut words = module.split('.').chain(function.split('.'));
    if !is_file_name || !words.all(is_identifier) {
        return None;
    }

    let imported = function.split('.').next()?;
    let script = format!(
        "#!{SCRIPT_PREFIX}/bin/python\n\
         import sys\n\
         from {module} import {imported}\n\
         if __name__ == \"__main__\":\n    sys.exit({function}())\n"
    );
    Some((command, script))
}

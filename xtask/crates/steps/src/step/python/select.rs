//! Decides which wheels to install.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use dunnage_recipe::urls;
use dunnage_store::{Context, Digest, Result, bad_input, disk, path, text};
use percent_encoding::percent_decode_str;

use super::markers::{Environment, satisfies};
use super::pylock::{LockedFile, LockedPackage, Pylock};
use super::tags::{Tags, WheelName};
use super::wheel::{Origin, Wheel};
use super::{Install, LockFormat, normalize_name, requirements, uv};
use crate::step::WorkFolder;

pub(super) const NO_WHEEL_HINT: &str = "for a package with no wheel, build one in a step and name \
    that step in `uses`, or lock a version that has one, or leave the package out with `omit`";

struct Selector<'a> {
    install: &'a Install,
    work: &'a WorkFolder<'a>,
    tags: Tags,
    /// Those of a requirements file, by package. What its index says is not trusted.
    required_hashes: Option<BTreeMap<String, Vec<Digest>>>,
}

pub(super) fn wheels<'a>(install: &'a Install, work: &'a WorkFolder<'a>) -> Result<Vec<Wheel>> {
    let mut selector = Selector {
        install,
        work,
        tags: Tags::of(&install.platform),
        required_hashes: None,
    };
    let built = selector.built_wheels()?;
    let wheels = selector.with_locked_wheels(built);
    wheels.map_err(|error| error.within(&install.lock[1..]))
}

impl Selector<'_> {
    /// The best wheel of each package among the outputs of the used steps.
    fn built_wheels(&self) -> Result<BTreeMap<String, Wheel>> {
        let outputs = disk::walk(&self.work.path("deps"), &|_| true)?;
        let mut by_package: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (name, file) in outputs.files().filter(|(name, _)| name.ends_with(".whl")) {
            let name = WheelName::parse(path::file_name(name))?;
            let of_package = by_package.entry(name.package.clone()).or_default();
            of_package.push((name, file.path.clone()));
        }

        let mut wheels = BTreeMap::new();
        for (package, candidates) in by_package {
            let first = candidates[0].0.file.clone();
            let Some((name, file)) = self.tags.best(candidates) else {
                return Err(bad_input!(
                    "a step built {first}, which is not for {}",
                    self.tags
                ));
            };
            let wheel = Wheel {
                name,
                origin: Origin::File(file),
                size: None,
                accepted: Vec::new(),
            };
            wheels.insert(package, wheel);
        }
        Ok(wheels)
    }

    fn with_locked_wheels(&mut self, mut wheels: BTreeMap<String, Wheel>) -> Result<Vec<Wheel>> {
        let omitted: BTreeSet<_> = normalized(&self.install.table.omit).collect();
        let lock = self.read_lock(|name| omitted.contains(name) || wheels.contains_key(name))?;
        let environment = self.environment(&lock)?;

        let mut seen = BTreeSet::new();
        let mut lacking = Vec::new();
        for package in &lock.packages {
            let name = normalize_name(&package.name);
            let applies = package.marker.as_ref().map(|it| environment.holds(it));
            if omitted.contains(&name) || applies.transpose()? == Some(false) {
                continue;
            }
            if !seen.insert(name.clone()) {
                return Err(bad_input!("it has {name} twice for this platform"));
            }
            self.require_python(&name, package.requires_python.as_deref())?;

            if let Some(built) = wheels.get(&name) {
                require_locked_version(&built.name, package)?;
            } else if let Some(wheel) = self.best_wheel(&name, package)? {
                wheels.insert(name, wheel);
            } else {
                lacking.push(name);
            }
        }
        if !lacking.is_empty() {
            let lacking = lacking.join(", ");
            let error = bad_input!("it has no wheel of {lacking} for {}", self.tags);
            return Err(error.hint(NO_WHEEL_HINT));
        }
        Ok(wheels.into_values().collect())
    }

    fn read_lock(&mut self, is_left_out: impl Fn(&str) -> bool) -> Result<Pylock> {
        let lock = &self.install.lock;
        let read = || {
            let bytes = fs::read(self.work.input(lock)).or_bad_input("cannot read it")?;
            Result::Ok(text::decode(&bytes).into_owned())
        };
        let pylock = match LockFormat::of(lock) {
            LockFormat::Pylock => read()?,
            LockFormat::Uv => uv::export(self.install, self.work)?,
            LockFormat::Requirements => {
                let requirements = requirements::read(&read()?, is_left_out)?;
                self.required_hashes = Some(requirements.hashes);
                uv::look_up(self.install, self.work, &requirements.text)?
            }
        };
        Pylock::parse(&pylock)
    }

    /// What markers are held against. It fails if the lock was not made for it.
    fn environment(&self, lock: &Pylock) -> Result<Environment<'_>> {
        let table = &self.install.table;
        // For the other formats, uv has chosen already.
        if LockFormat::of(&self.install.lock) == LockFormat::Pylock {
            require_among("extra", &table.extras, &lock.extras)?;
            let groups = [&lock.dependency_groups[..], &lock.default_groups].concat();
            require_among("group", &table.groups, &groups)?;
        }
        self.require_python("it", lock.requires_python.as_deref())?;

        let groups = normalized(&table.groups).chain(normalized(&lock.default_groups));
        let environment = Environment {
            platform: &self.install.platform,
            extras: normalized(&table.extras).collect(),
            groups: groups.collect(),
        };
        let Some(supported) = &lock.environments else {
            return Ok(environment);
        };
        for marker in supported {
            if environment.holds(marker)? {
                return Ok(environment);
            }
        }
        let error = bad_input!("none of its `environments` is {}", self.tags);
        Err(error.hint("lock again for that platform"))
    }

    fn require_python(&self, subject: &str, wanted: Option<&str>) -> Result<()> {
        let python = &self.install.platform.python;
        if let Some(wanted) = wanted
            && !satisfies(python, wanted)?
        {
            let error = bad_input!("{subject} requires Python {wanted}, and {python} is pinned");
            return Err(error.hint("change `python`, and run `dunnage lock`"));
        }
        Ok(())
    }

    fn best_wheel(&self, name: &str, package: &LockedPackage) -> Result<Option<Wheel>> {
        let required = self.required_hashes.as_ref();
        let required = required.map(|hashes| hashes.get(name).cloned().unwrap_or_default());

        let mut candidates = Vec::new();
        let mut has_other_hash = false;
        for file in package.wheels.iter().chain(&package.archive) {
            let file_name = file_name_of(file);
            if !file_name.ends_with(".whl") {
                continue;
            }
            let listed = file.hashes.get("sha256");
            let listed = listed.map(|hex| Digest::from_hex(hex)).transpose()?;
            let accepted = match (listed, &required) {
                (Some(listed), Some(required)) if !required.contains(&listed) => {
                    has_other_hash = true;
                    continue;
                }
                (Some(listed), _) => vec![listed],
                (None, required) => required.clone().unwrap_or_default(),
            };
            candidates.push((WheelName::parse(&file_name)?, (file, accepted)));
        }

        let Some((wheel_name, (file, accepted))) = self.tags.best(candidates) else {
            if has_other_hash {
                let error = bad_input!("no wheel of {name} for {} has a listed hash", self.tags);
                return Err(error.hint("find out why, then write the file's hashes again"));
            }
            return Ok(None);
        };
        if wheel_name.package != name {
            return Err(bad_input!("{} is no wheel of {name}", wheel_name.file));
        }
        let origin = self.origin_of(file)?;
        if accepted.is_empty() && matches!(origin, Origin::Url(_)) {
            let error = bad_input!("it has no sha256 for {}", wheel_name.file);
            return Err(error.hint("depend on that wheel by its URL, or use an index with hashes"));
        }
        Ok(Some(Wheel {
            name: wheel_name,
            origin,
            size: file.size,
            accepted,
        }))
    }

    fn origin_of(&self, file: &LockedFile) -> Result<Origin> {
        let url = file.url.as_deref().unwrap_or_default();
        let at: PathBuf = match (&file.path, url.strip_prefix("file://")) {
            (Some(relative), _) => {
                let folder = path::parent(&self.install.lock);
                disk::host_path(self.work.project.root(), folder).join(relative)
            }
            (None, Some(absolute)) => decoded(absolute).into(),
            (None, None) => return Ok(Origin::Url(url.into())),
        };

        if let Ok(name) = self.work.project.name_of(&at)
            && self.work.input(&name).is_file()
        {
            return Ok(Origin::File(self.work.input(&name)));
        }
        let real = at.canonicalize().or_bad_input(at.display())?;
        if !self.work.step.reads_on_host(&real) {
            let error = bad_input!("{} is not an input", at.display());
            return Err(error.hint("name its folder in `inputs`, or in `host_paths`"));
        }
        Ok(Origin::File(real))
    }
}

fn require_locked_version(built: &WheelName, package: &LockedPackage) -> Result<()> {
    // A build may add a local part, as in 2.8.0+cu130.
    let public = |version: &str| version.split('+').next().map(str::to_owned);
    match &package.version {
        Some(locked) if public(locked) != public(&built.version) => {
            let error = bad_input!("it has version {locked}, but a step built {}", built.file);
            Err(error.hint("build that version, or name the package in `omit` to use this one"))
        }
        _ => Ok(()),
    }
}

fn require_among(what: &str, wanted: &[String], known: &[String]) -> Result<()> {
    let known: BTreeSet<_> = normalized(known).collect();
    match normalized(wanted).find(|name| !known.contains(name)) {
        Some(unknown) => Err(bad_input!("it has no {what} `{unknown}`")),
        None => Ok(()),
    }
}

fn normalized(names: &[String]) -> impl Iterator<Item = String> {
    names.iter().map(|name| normalize_name(name))
}

fn file_name_of(file: &LockedFile) -> String {
    let url = file.url.as_deref().map(|url| decoded(&urls::public(url)));
    let place = file.name.clone().or(file.path.clone()).or(url);
    path::file_name(&place.unwrap_or_default()).into()
}

fn decoded(url: &str) -> String {
    percent_decode_str(url).decode_utf8_lossy().into_owned()
}

//! Pins the packages of each `[debian.NAME]`.

use std::collections::BTreeMap;

use dunnage_oci::Platform;
use dunnage_recipe::pins::{LOCK_FILE, LOCK_HINT, PinnedImage, Pins, key_for};
use dunnage_recipe::{DebianTable, PinnedDebs, Project, Recipe, Table};
use dunnage_store::{Digest, Result, bad_input};

use super::relation::{Clause, parse_clause};
use super::repository::{Candidate, Repository};
use super::resolve::Problem;
use super::root::Root;
use super::{database, version};
use crate::BuildContext;

/// They hold `/etc/os-release`, the standard folders and the standard users.
const IN_EVERY_SYSTEM: [&str; 2] = ["base-files", "base-passwd"];

/// What a step asks for in one image. Another image may give the same step another base.
pub(crate) struct Request<'a> {
    /// `IMAGE/STEP`, its name in the lock file.
    key: String,
    table: &'a DebianTable,
    platform: Platform,
    pub base: Option<PinnedImage>,
}

/// `pins` has the bases already.
pub(crate) fn pin_all(
    project: &Project,
    recipes: &[Recipe],
    context: BuildContext,
    old: &Pins,
    pins: &mut Pins,
) -> Result<()> {
    for recipe in recipes {
        for step in recipe.steps()?.values() {
            let Table::Debian(table) = step.table else {
                continue;
            };
            let request = Request::new(recipe, step.name, table, pins)?;
            let pinned = match request.pinned_in(old) {
                Ok(pinned) => pinned.clone(),
                Err(_) => request
                    .resolve(project, context, old.debian.get(&request.key))
                    .map_err(|error| error.within(step.heading()))?,
            };
            pins.debian.insert(request.key, pinned);
        }
    }
    Ok(())
}

impl<'a> Request<'a> {
    pub fn new(
        recipe: &'a Recipe,
        step: &str,
        table: &'a DebianTable,
        pins: &Pins,
    ) -> Result<Self> {
        let pin = |base| pins.image(&base, recipe.platform.as_ref());
        let platform = recipe.platform_or_default().without_variant();
        Ok(Self {
            key: key_for(&format!("{}/{step}", recipe.name), &platform),
            table,
            platform,
            base: recipe.image.base()?.map(pin).transpose()?,
        })
    }

    /// The mirror is left out: any mirror may serve the same pins.
    fn digest(&self) -> Digest {
        let table = self.table;
        let repositories = table.all_repositories();
        let suites = Vec::from_iter(repositories.iter().map(|it| (&it.suite, &it.components)));
        let wanted = (&table.packages, &table.without, table.essential);
        let base = self.base.as_ref().map(|base| base.digest);
        Digest::of_value(&(suites, wanted, &self.platform, base))
    }

    pub fn pinned_in<'p>(&self, pins: &'p Pins) -> Result<&'p PinnedDebs> {
        let pinned = pins.debian.get(&self.key);
        pinned
            .filter(|it| it.request == self.digest())
            .ok_or_else(|| {
                bad_input!("these packages, for this base, are not pinned in {LOCK_FILE}")
                    .hint(LOCK_HINT)
            })
    }

    fn resolve(
        &self,
        project: &Project,
        context: BuildContext,
        old: Option<&PinnedDebs>,
    ) -> Result<PinnedDebs> {
        let root = Root::on(self.base.as_ref(), context, project)?;
        let architecture = match root.base_platform() {
            Some(platform) => debian_architecture(&platform)?,
            None => debian_architecture(&self.platform)?,
        };
        let installed = database::installed(&root, architecture)?;

        let mut available = Vec::new();
        for (number, recipe) in self.table.all_repositories().iter().enumerate() {
            let repository = Repository::open(context, project, recipe)?;
            if !self.table.snapshot {
                repository.require_current()?;
            }
            available.extend(repository.candidates(architecture, number)?);
        }
        sort_best_first(&mut available, old);

        let problem = Problem {
            wanted: &self.wanted(&available)?,
            available: &available,
            installed: &installed,
            without: &self.table.without,
        };
        let mut packages = BTreeMap::new();
        for candidate in problem.solve()? {
            // An index may lack a package's SHA-256.
            candidate.pin.content()?;
            packages.insert(candidate.relations.name.clone(), candidate.pin.clone());
        }
        Ok(PinnedDebs {
            request: self.digest(),
            architecture: architecture.into(),
            packages,
        })
    }

    fn wanted(&self, available: &[Candidate]) -> Result<Vec<Clause>> {
        let mut wanted = Vec::from_iter(&self.table.packages);
        for candidate in available {
            let name = &candidate.relations.name;
            let is_foundation = self.base.is_none() && IN_EVERY_SYSTEM.contains(&name.as_str());
            if is_foundation || (self.table.essential && candidate.is_essential) {
                wanted.push(name);
            }
        }
        wanted.into_iter().map(|it| parse_clause(it)).collect()
    }
}

/// What is pinned already comes first, and backports last. Otherwise packages go by priority and
/// name, each newest first.
fn sort_best_first(available: &mut [Candidate], old: Option<&PinnedDebs>) {
    // The versions of one package may differ in priority, and must still go by age.
    let mut priorities = BTreeMap::new();
    for candidate in available.iter_mut() {
        let first = priorities.entry(candidate.relations.name.clone());
        candidate.priority = *first.or_insert(candidate.priority);
    }
    let rank = |candidate: &Candidate| {
        let pinned = old.and_then(|old| old.packages.get(&candidate.relations.name));
        let is_new = pinned.is_none_or(|pinned| pinned.sha256 != candidate.pin.sha256);
        (is_new, candidate.is_on_request, candidate.priority)
    };
    available.sort_by(|a, b| {
        let by_name = a.relations.name.cmp(&b.relations.name);
        let newest_first = || version::compare(&b.pin.version, &a.pin.version);
        rank(a).cmp(&rank(b)).then(by_name).then_with(newest_first)
    });
}

fn debian_architecture(platform: &Platform) -> Result<&'static str> {
    match (&*platform.os, &*platform.architecture) {
        ("linux", "amd64") => Ok("amd64"),
        ("linux", "arm64") => Ok("arm64"),
        _ => Err(bad_input!(
            "Debian packages are installed for linux/amd64 and linux/arm64, not {platform}"
        )),
    }
}

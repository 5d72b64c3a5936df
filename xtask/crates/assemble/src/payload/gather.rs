//! Makes a payload's tree, once its steps have run.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use dunnage_inspect::scan_file;
use dunnage_recipe::Owner;
use dunnage_steps::Package;
use dunnage_steps::files::ProjectFiles;
use dunnage_steps::step::{Output, Runner, Step};
use dunnage_store::disk::HostFile;
use dunnage_store::{Content, Entry, Error, Result, Store, Tree, bad_input, path};

use super::carried::{self, IgnoredInputs};
use super::secrets::{self, KeyFile};
use super::{FromProject, Origin, OutwardLink, Payload, Placed, Rule};
use super::{grouping, ignored, links, place, prefix};
use crate::accounts::Accounts;
use crate::layering::{Group, Groups};
use crate::plan::Side;
use crate::stack::DeflatedByPackage;

const LICENSES: &str = "/usr/share/licenses";

/// A file on its way into a layer.
#[derive(Clone)]
pub struct PayloadFile {
    pub host: HostFile,
    /// Known for a blob of the store. For a file of the project, [`ProjectFiles`] may know.
    pub stored: Option<Content>,
    /// A step compiled it.
    pub is_compiled: bool,
    pub taken: Taken,
}

/// How a file came into a payload, which decides whether it may be a private key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taken {
    /// The user named this very file.
    Outright,
    /// It is a file of the project that lay in a folder or matched a pattern.
    WithItsFolder,
    /// A step made or fetched it.
    FromElsewhere,
}

/// Two rules may put the same file in the same place, however each of them came by it.
impl PartialEq for PayloadFile {
    fn eq(&self, other: &Self) -> bool {
        self.host == other.host
    }
}

impl PayloadFile {
    pub fn of_host(host: HostFile) -> Self {
        Self {
            host,
            stored: None,
            is_compiled: false,
            taken: Taken::Outright,
        }
    }

    pub fn of_blob(content: Content, store: &Store) -> Result<Self> {
        Ok(Self {
            host: store.blob_file(content)?,
            stored: Some(content),
            is_compiled: false,
            taken: Taken::FromElsewhere,
        })
    }

    /// Reads it, and fails if it is a blob of the store that was damaged.
    pub fn hash(&self, store: &Store) -> Result<Content> {
        let found = self.host.hash()?;
        match self.stored {
            Some(expected) if expected != found => Err(store.evict_damaged(expected.digest)),
            _ => Ok(found),
        }
    }
}

#[derive(Default)]
pub struct Gathered {
    pub tree: Tree<PayloadFile>,
    /// The folders whose mode the recipe gives. All others keep the mode that they have below.
    pub folders_with_modes: BTreeSet<String>,
    /// Likewise for the owner.
    pub folders_with_owners: BTreeSet<String>,
    pub packages: Vec<Package>,
    pub outward_links: Vec<OutwardLink>,
    pub(crate) groups: Groups,
    pub(crate) deflated: DeflatedByPackage,
    licenses: Tree<PayloadFile>,
}

/// One payload while its rules are being applied.
struct Gathering<'a> {
    payload: &'a Payload<'a>,
    store: &'a Store,
    files: &'a ProjectFiles<'a>,
    gathered: Gathered,
    /// Names can be looked up only at the end, since the payload may bring its own `/etc/passwd`.
    owned: Vec<(&'a Rule<'a>, &'a Owner, Vec<String>)>,
}

impl Payload<'_> {
    /// `accounts` are those of the layers below, and afterwards those of this one too.
    pub fn gather(
        &self,
        store: &Store,
        files: &ProjectFiles,
        runner: &Runner,
        accounts: &mut Accounts,
        signing_key: Option<&KeyFile>,
    ) -> Result<Gathered> {
        let mut gathering = Gathering {
            payload: self,
            store,
            files,
            gathered: Gathered::default(),
            owned: Vec::new(),
        };
        for rule in &self.rules {
            let added = match &rule.origin {
                Origin::Recipe => gathering.add_from_recipe(rule),
                Origin::Project(taken) => gathering.add_from_project(rule, taken),
                Origin::Step(step, ignored) => {
                    gathering.add_from_step(rule, step, ignored, runner.output(step))
                }
            };
            added.map_err(|error| error.within(&rule.heading))?;
        }

        let mut gathered = gathering.gathered;
        if let Some(key) = signing_key {
            for (name, file) in gathered.tree.files() {
                key.require_other(name, &file.host)?;
            }
        }
        accounts.take_from(&gathered.tree)?;
        for (rule, owner, names) in gathering.owned {
            let ids = accounts.ids_of(owner);
            gathered.set_owner(names, ids.map_err(|error| error.within(&rule.heading))?);
        }
        Ok(gathered)
    }
}

impl<'a> Gathering<'a> {
    fn add_from_recipe(&mut self, rule: &'a Rule) -> Result<()> {
        let Rule { files, to, .. } = rule;
        self.note_owner::<()>(rule, &[], true);
        if let Some(target) = &files.link {
            return self.gathered.add(to, Entry::link(target));
        }

        self.gathered.add(to, Entry::folder())?;
        if let Some(mode) = files.mode {
            let folder = Entry {
                mode,
                ..Entry::folder()
            };
            self.gathered.tree.insert(to.clone(), folder);
            self.gathered.folders_with_modes.insert(to.clone());
        }
        if files.owner.is_some() {
            self.gathered.folders_with_owners.insert(to.clone());
        }
        Ok(())
    }

    fn add_from_project(&mut self, rule: &'a Rule, from: &FromProject) -> Result<()> {
        let taken = match from.is_outright {
            true => Taken::Outright,
            false => Taken::WithItsFolder,
        };
        for item in &from.placed {
            let entry = item.entry.map(|file| PayloadFile {
                taken,
                ..PayloadFile::of_host(file.clone())
            });
            self.gathered.add(&item.to, entry)?;
        }
        let links = from.outward_links.iter().cloned();
        self.gathered.outward_links.extend(links);
        self.note_owner(rule, &from.placed, !from.is_outright);
        grouping::set_apart(&mut self.gathered.groups, rule, &from.placed)
    }

    fn add_from_step(
        &mut self,
        rule: &'a Rule,
        step: &Arc<Step>,
        ignored: &IgnoredInputs,
        output: &Output,
    ) -> Result<()> {
        let store = self.store;
        let selector = place::selector_in_output(rule.files)?;
        let scan = |name: &str, content: &Content| scan_file(name, &store.blob_file(*content)?);
        let mut placed = place::place(rule.files, &selector, &output.tree, scan)?;
        placed.retain(|item| !secrets::is_in_git(&item.from));

        let real = output.tree.locate(&selector.fixed).unwrap_or_default();
        let names_a_file = output.tree.get(&real).is_some_and(|it| !it.is_folder());
        if !names_a_file {
            let is_ignored = |item: &Placed<Content>| {
                item.entry.as_file().is_some_and(|it| ignored.contains(it))
            };
            ignored::settle(rule.files, &mut placed, is_ignored)?;
            let links = links::leaving_folder(&placed, &output.tree, &real);
            self.gathered.outward_links.extend(links);
            if let Some(prefix) = prefix::given_by(&selector, &rule.to) {
                prefix::fill_placeholders(&mut placed, &output.packages, prefix, store)?;
            }
        }
        self.payload.prune(rule.files, &mut placed, |it| it.size);

        let of_project = carried::input_contents(step, self.files)?;
        // What a step merely passes on from a vendor was not compiled for these targets.
        let of_vendors: HashSet<_> = output.passed_on.iter().collect();
        let to_payload_file = |content: &Content| {
            let mut file = PayloadFile::of_blob(*content, store)?;
            file.is_compiled = step.compiles() && !of_vendors.contains(content);
            if names_a_file {
                file.taken = Taken::Outright;
            } else if of_project.contains(content) {
                file.taken = Taken::WithItsFolder;
            }
            Result::Ok(file)
        };
        for item in &placed {
            let entry = item.entry.try_map(to_payload_file)?;
            self.gathered.add(&item.to, entry)?;
        }
        self.note_owner(rule, &placed, !names_a_file);

        let groups = &mut self.gathered.groups;
        grouping::set_apart(groups, rule, &placed)?;
        // A swap replaces one layer.
        let follows_packages = self.payload.side == Side::Native
            && grouping::follows_packages(rule, names_a_file, &output.packages);
        if follows_packages {
            grouping::by_package(groups, &placed, &output.packages);
        }
        self.add_packages(output, &placed, follows_packages)
    }

    /// Adds the packages that have a part in what is `placed`, with their licences.
    fn add_packages(
        &mut self,
        output: &Output,
        placed: &[Placed<Content>],
        follows_packages: bool,
    ) -> Result<()> {
        let taken: HashSet<&str> = placed.iter().map(|item| item.from.as_str()).collect();
        for package in &output.packages {
            let is_in_every_file = package.paths.is_empty();
            if !is_in_every_file && !package.paths.iter().any(|name| taken.contains(&**name)) {
                continue;
            }
            self.gathered.packages.push(package.without_files());
            if follows_packages {
                let deflated = self.gathered.deflated.entry(package.name.clone());
                deflated.or_default().extend(&package.deflated);
            }

            // A swap may change one file only, so licences would stop a front from gaining a
            // dependency.
            if self.payload.side == Side::Front {
                continue;
            }
            for (name, entry) in output.licenses.inside(&format!("/{}", package.name)) {
                let entry = entry.try_map(|content| PayloadFile::of_blob(*content, self.store))?;
                let name = path::join(LICENSES, name);
                if follows_packages && !entry.is_folder() {
                    let groups = self.gathered.groups.entry(name.clone());
                    groups.or_insert_with(|| vec![Group::of(package)]);
                }
                self.gathered.licenses.insert(name, entry);
            }
        }
        Ok(())
    }

    /// The owner gets what is `placed`, and perhaps `to` itself.
    fn note_owner<F>(&mut self, rule: &'a Rule, placed: &[Placed<F>], owns_to: bool) {
        let Some(owner) = &rule.files.owner else {
            return;
        };
        let mut names: Vec<_> = placed.iter().map(|item| item.to.clone()).collect();
        if owns_to {
            names.push(rule.to.clone());
        }
        self.owned.push((rule, owner, names));
    }
}

impl Gathered {
    /// Two payloads may draw on one package, and then the lower one holds its licence.
    pub fn add_licenses_unless_in<F>(&mut self, below: &Tree<F>) {
        for (name, entry) in std::mem::take(&mut self.licenses) {
            let is_there = below.resolve(&name).is_some() || self.tree.get(&name).is_some();
            if entry.as_file().is_some() && !is_there {
                self.tree.insert(name, entry);
            }
        }
    }

    fn set_owner(&mut self, names: Vec<String>, owner: (u64, u64)) {
        for name in names {
            if let Some(entry) = self.tree.get(&name).cloned() {
                self.tree.insert(name, Entry { owner, ..entry });
            }
        }
    }

    fn add(&mut self, to: &str, entry: Entry<PayloadFile>) -> Result<()> {
        if to == "/" {
            return Err(bad_input!("`to` must name something inside the image"));
        }
        let nearest = path::ancestors(to).find_map(|above| Some((above, self.tree.get(above)?)));
        if let Some((above, found)) = nearest
            && !found.is_folder()
        {
            return Err(inside_a_file(to, above));
        }

        if let Some(earlier) = self.tree.get(to) {
            let are_folders = earlier.is_folder() && entry.is_folder();
            if !are_folders && *earlier != entry {
                return Err(claimed_twice(to));
            }
            let is_named_now = entry.as_file().map(|it| it.taken) == Some(Taken::Outright);
            if !is_named_now {
                return Ok(());
            }
        }
        self.tree.insert(to.into(), entry);
        Ok(())
    }
}

pub fn claimed_twice(name: &str) -> Error {
    bad_input!("two rules claim {name}").hint("leave it out of one with `exclude`")
}

pub fn inside_a_file(name: &str, file: &str) -> Error {
    bad_input!("{name} is inside {file}, which another rule makes a file or a link")
}

//! A payload: the rules of its recipe that apply to some targets, and the tree that they make.

mod place;

use std::collections::BTreeSet;
use std::sync::Arc;

use dunnage_inspect::{Target, scan_file};
use dunnage_store::disk::HostFile;
use dunnage_store::{Content, Entry, Result, Store, Tree, bad_input, path, progress, text};
use serde_json::Value;

use crate::plan::Side;
use dunnage_recipe::{Files, Parsed, PayloadRecipe, digest_of};
use dunnage_steps::Package;
use dunnage_steps::files::{Inputs, ProjectFiles, Selector, inputs_of};
use dunnage_steps::step::{Planner, Runner, Step};
use place::{Placed, place};

const LICENSES: &str = "/usr/share/licenses";

pub struct Payload<'a> {
    pub name: &'a str,
    pub side: Side,
    recipe: &'a Parsed<PayloadRecipe>,
    targets: &'a [Target],
    picks: Vec<Pick<'a>>,
}

struct Pick<'a> {
    rule: &'a Files,
    written: &'a Value,
    from: Origin,
}

enum Origin {
    /// A link or an empty folder.
    Recipe,
    Project(Vec<Placed<HostFile>>),
    Step(Arc<Step>),
}

/// A file on its way into a layer.
#[derive(Clone, PartialEq)]
pub struct PayloadFile {
    pub host: HostFile,
    /// Known for a blob of the store. For a file of the project, [`ProjectFiles`] may know.
    pub stored: Option<Content>,
    /// A step compiled it.
    pub is_compiled: bool,
}

impl PayloadFile {
    pub fn of_host(host: HostFile) -> Self {
        Self {
            host,
            stored: None,
            is_compiled: false,
        }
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
    pub packages: Vec<Package>,
    pub licenses: Tree<PayloadFile>,
}

impl<'a> Payload<'a> {
    pub fn plan(
        name: &'a str,
        recipe: &'a Parsed<PayloadRecipe>,
        side: Side,
        targets: &'a [Target],
        files: &ProjectFiles,
        planner: &mut Planner,
    ) -> Result<Self> {
        let mut payload = Self {
            name,
            side,
            recipe,
            targets,
            picks: Vec::new(),
        };
        for (number, rule) in recipe
            .files
            .iter()
            .enumerate()
            .filter(|(_, rule)| rule.arch.any_of(targets))
        {
            let from = match (&rule.step, &rule.from, &rule.link) {
                _ if rule
                    .mode
                    .is_some_and(|mode| mode > 0o7777 || mode & 0o400 == 0) =>
                {
                    Err(bad_input!("`mode` is octal, as in 0o755"))
                }
                (_, _, Some(target)) if target.is_empty() => Err(bad_input!("`link` is empty")),
                (None, None, _) => Ok(Origin::Recipe),
                (_, _, Some(_)) => Err(bad_input!("`link` goes with neither `from` nor `step`")),
                (None, Some(from), None) => payload
                    .place_from_project(rule, from, files)
                    .map(Origin::Project),
                (Some(step), _, None) => match planner.step(step)? {
                    Some(step) => Ok(Origin::Step(step)),
                    None => continue,
                },
            };
            let from = from.map_err(|error| error.within(payload.heading(rule)))?;
            payload.picks.push(Pick {
                rule,
                written: &recipe.written["files"][number],
                from,
            });
        }
        Ok(payload)
    }

    fn heading(&self, rule: &Files) -> String {
        format!("{} [[files]] to {}", self.recipe.file, rule.to)
    }

    fn place_from_project(
        &self,
        rule: &Files,
        from: &str,
        files: &ProjectFiles,
    ) -> Result<Vec<Placed<HostFile>>> {
        let selector = files.selector(from)?;
        let around = Selector {
            fixed: path::parent(&selector.fixed).into(),
            pattern: None,
        };
        let tree = files.select(if rule.closure { &around } else { &selector }, &|_| true)?;
        if tree.is_empty() {
            return Err(bad_input!("`{from}` matches nothing in the project"));
        }
        let (placed, pruned) = place(rule, &selector, &tree, self.targets, scan_file)?;
        self.note_pruned(pruned.iter().map(|file| file.stat.size));
        Ok(placed)
    }

    fn note_pruned(&self, sizes: impl ExactSizeIterator<Item = u64>) {
        if sizes.len() > 0 {
            let (count, bytes) = (sizes.len(), text::bytes(sizes.sum()));
            progress::note(format!(
                "{}: left out {count} files for other GPUs, which saves {bytes}",
                self.name
            ));
        }
    }

    /// The steps whose output it takes.
    pub fn steps(&self) -> impl Iterator<Item = &Arc<Step>> {
        self.picks.iter().filter_map(|pick| {
            if let Origin::Step(step) = &pick.from {
                Some(step)
            } else {
                None
            }
        })
    }

    pub fn placed_from_project(&self) -> impl Iterator<Item = &Placed<HostFile>> {
        self.picks.iter().flat_map(|pick| {
            if let Origin::Project(placed) = &pick.from {
                &placed[..]
            } else {
                &[]
            }
        })
    }

    pub fn project_files(&self) -> impl Iterator<Item = &HostFile> {
        self.placed_from_project()
            .filter_map(|item| item.entry.as_file())
    }

    /// What it is made from, apart from its steps' own inputs.
    pub fn inputs(&self, files: &ProjectFiles) -> Result<Inputs> {
        let rules = Value::from_iter(self.picks.iter().map(|pick| pick.written.clone()));
        let taken = self
            .placed_from_project()
            .map(|item| (item.from.clone(), item.entry.clone()))
            .collect();
        let mut inputs: Inputs = inputs_of(&files.contents(&taken)?).collect();
        inputs.insert(format!("{} [[files]]", self.recipe.file), digest_of(&rules));
        Ok(inputs)
    }

    pub fn gather(&self, store: &Store, runner: &Runner) -> Result<Gathered> {
        let mut gathered = Gathered::default();
        for Pick { rule, from, .. } in &self.picks {
            let added = match from {
                Origin::Recipe => gathered.add_from_recipe(rule),
                Origin::Project(placed) => placed.iter().try_for_each(|item| {
                    gathered.add(
                        &item.to,
                        item.entry.map(|file| PayloadFile::of_host(file.clone())),
                    )
                }),
                Origin::Step(step) => self.add_from_step(&mut gathered, rule, step, store, runner),
            };
            added.map_err(|error| error.within(self.heading(rule)))?;
        }
        Ok(gathered)
    }

    fn add_from_step(
        &self,
        gathered: &mut Gathered,
        rule: &Files,
        step: &Step,
        store: &Store,
        runner: &Runner,
    ) -> Result<()> {
        let (output, selector) = (
            runner.output(step),
            Selector::parse(rule.from.as_deref().unwrap_or("/"))?,
        );
        let scan = |name: &str, content: &Content| scan_file(name, &store.blob_file(*content)?);
        let (placed, pruned) = place(rule, &selector, &output.tree, self.targets, scan)?;
        self.note_pruned(pruned.iter().map(|content| content.size));
        let stored = |entry: &Entry, built: bool| {
            entry.try_map(|content| {
                store.blob_file(*content).map(|file| PayloadFile {
                    host: file,
                    stored: Some(*content),
                    is_compiled: built,
                })
            })
        };
        // What a step merely passes on from a vendor was not compiled for these targets.
        let vendors: BTreeSet<_> = output.passed_on.iter().collect();
        for item in &placed {
            let built = step.compiles()
                && item
                    .entry
                    .as_file()
                    .is_some_and(|content| !vendors.contains(content));
            gathered.add(&item.to, stored(&item.entry, built)?)?;
        }
        let taken: BTreeSet<&str> = placed.iter().map(|item| item.from.as_str()).collect();
        let contributes = |package: &&Package| {
            package.paths.is_empty() || package.paths.iter().any(|name| taken.contains(&**name))
        };
        for package in output.packages.iter().filter(contributes) {
            gathered.packages.push(Package {
                paths: Vec::new(),
                ..package.clone()
            });
            // A swap may change one file only, so a front's licences would stop it from gaining a dependency.
            for (name, entry) in output
                .licenses
                .inside(&format!("/{}", package.name))
                .filter(|_| self.side != Side::Front)
            {
                gathered
                    .licenses
                    .insert(path::join(LICENSES, name), stored(entry, false)?);
            }
        }
        Ok(())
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

    fn add_from_recipe(&mut self, rule: &Files) -> Result<()> {
        let to = path::normalize(&rule.to)?;
        match (&rule.link, rule.mode) {
            (Some(target), _) => self.add(&to, Entry::link(target)),
            (None, None) => self.add(&to, Entry::folder()),
            (None, Some(mode)) => {
                self.add(&to, Entry::folder())?;
                self.tree.insert(
                    to.clone(),
                    Entry {
                        mode,
                        ..Entry::folder()
                    },
                );
                self.folders_with_modes.insert(to);
                Ok(())
            }
        }
    }

    fn add(&mut self, to: &str, entry: Entry<PayloadFile>) -> Result<()> {
        let blocked =
            path::ancestors(to).find_map(|above| Some((above, self.tree.get(above)?.is_folder())));
        match (self.tree.get(to), blocked) {
            _ if to == "/" => Err(bad_input!("`to` must name something inside the image")),
            (_, Some((file, false))) => Err(bad_input!(
                "{to} is inside {file}, which another rule makes a file or a link"
            )),
            (Some(earlier), _) if *earlier == entry || earlier.is_folder() && entry.is_folder() => {
                Ok(())
            }
            (Some(_), _) => {
                Err(bad_input!("two rules claim {to}").hint("leave it out of one with `exclude`"))
            }
            (None, _) => {
                self.tree.insert(to.into(), entry);
                Ok(())
            }
        }
    }
}

//! Writes the lock file.

mod solver;

use std::collections::BTreeSet;
use std::slice;

use dunnage_oci::Reference;
use dunnage_recipe::pins::{Checksum, FORMAT, LOCK_FILE, PackageSet, PinnedPackage, Pins};
use dunnage_recipe::{Project, SourceTable, Table, urls};
use dunnage_store::{Context, Digest, Result, bad_input, disk, path};

use crate::{BuildContext, debian, step};

/// Packages by file name, in the order in which the lock file lists them.
type PinnedPackages = Vec<(String, PinnedPackage)>;

/// All that a project's recipes fetch.
#[derive(Default)]
struct Needs {
    /// Each with the heading of its step.
    archives: Vec<(String, SourceTable)>,
    images: Vec<Reference>,
    sets: BTreeSet<PackageSet>,
}

/// Pins what the project's recipes need and drops what they do not. A pin that is there stays,
/// unless `update`.
pub fn lock(project: &Project, context: BuildContext, update: bool) -> Result<Pins> {
    let old = if update {
        Pins::default()
    } else {
        Pins::load(project)?
    };
    let needs = Needs::of(project)?;
    let mut pins = Pins {
        format: FORMAT,
        ..Pins::default()
    };

    // The built-in sets need no network, so a wrong name among them is found first.
    let (built_in, solved): (Vec<_>, Vec<_>) = needs
        .sets
        .iter()
        .partition(|set| matches!(set, PackageSet::BuiltIn(_)));
    pin_sets(&built_in, &old, &mut pins, context)?;
    for (heading, table) in &needs.archives {
        let Some(url) = &table.url else { continue };
        let checksum = pin_archive(url, table.sha256.as_deref(), &old, context)
            .map_err(|error| error.within(heading))?;
        pins.archives.insert(urls::lock_key(url), checksum);
    }
    for reference in &needs.images {
        let digest = match old.image(reference) {
            Ok(pinned) => pinned.digest,
            Err(_) => {
                let reference = reference.relative_to(project.root());
                context.fetcher.open(&reference)?.image.digest()
            }
        };
        pins.images.insert(reference.to_string(), digest);
    }
    pin_sets(&solved, &old, &mut pins, context)?;
    debian::pin_all(project, context, &old, &mut pins)?;

    let text = toml::to_string_pretty(&pins).or_failed(LOCK_FILE)?;
    let text = format!("# Written by `dunnage lock`.\n{text}");
    disk::Output::at(&project.root().join(LOCK_FILE))?.write(text.as_bytes())?;
    Ok(pins)
}

impl Needs {
    fn of(project: &Project) -> Result<Self> {
        let mut needs = Self::default();
        for name in project.recipe_names() {
            let recipe = project.recipe(Some(&name))?;
            if let Some(base) = recipe.image.base()? {
                needs.images.push(base);
            }
            for step in recipe.steps()?.values() {
                needs.sets.extend(step::sets_for_any_target(step));
                match step.table {
                    Table::Dockerfile(table) => {
                        for image in table.images.values() {
                            needs.images.push(image.parse()?);
                        }
                    }
                    Table::Source(table) => needs.archives.push((step.heading(), table.clone())),
                    _ => {}
                }
            }
        }
        Ok(needs)
    }
}

fn pin_archive(
    url: &str,
    declared: Option<&str>,
    old: &Pins,
    context: BuildContext,
) -> Result<Checksum> {
    let content = match old.archive(url, declared) {
        Ok(content) => content,
        Err(_) => {
            let label = urls::public(url);
            let bytes = context
                .fetcher
                .download(url, None, path::file_name(&label))?;
            context.store().put_stream(bytes, None)?
        }
    };
    let found = content.digest;
    if let Some(declared) = declared.map(Digest::from_hex).transpose()?
        && declared != found
    {
        let error =
            bad_input!("digest mismatch: the recipe says {declared}, and the download is {found}");
        return Err(error.hint("find out why before you change the recipe"));
    }
    Ok(Checksum {
        size: content.size,
        sha256: found.hex(),
    })
}

fn pin_sets(
    sets: &[&PackageSet],
    old: &Pins,
    pins: &mut Pins,
    context: BuildContext,
) -> Result<()> {
    for set in sets {
        let packages = pin_set(set, old, context)?;
        let files = packages.iter().map(|(file, _)| file.clone()).collect();
        pins.sets.insert(set.key(), files);
        pins.packages.extend(packages);
    }
    Ok(())
}

fn pin_set(set: &PackageSet, old: &Pins, context: BuildContext) -> Result<PinnedPackages> {
    let built_in = Pins::built_in();
    for known in [old, &built_in] {
        if known.packages_for(slice::from_ref(set)).is_ok() {
            let files = known.sets[&set.key()].iter();
            let packages = files.map(|file| (file.clone(), known.packages[file].clone()));
            return Ok(packages.collect());
        }
    }
    match set {
        PackageSet::Solved {
            specs,
            dependencies,
        } => solver::solve(specs, *dependencies, context),
        PackageSet::BuiltIn(name) => {
            let sets: Vec<_> = built_in.sets.into_keys().collect();
            let error = bad_input!("there is no built-in set `{name}`");
            Err(error.hint(format!("there are {}", sets.join(", "))))
        }
    }
}

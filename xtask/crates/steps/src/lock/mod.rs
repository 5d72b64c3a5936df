//! Writes the lock file.

mod images;
mod solver;
mod tags;

use std::collections::BTreeSet;
use std::slice;

use dunnage_oci::{Platform, Reference};
use dunnage_recipe::pins::{Checksum, FORMAT, LOCK_FILE, PackageSet, PinnedPackage, Pins};
use dunnage_recipe::{Processor, Project, Recipe, SourceTable, Table, urls};
use dunnage_store::{Context, Digest, Result, bad_input, disk, path, progress};

use crate::{BuildContext, debian, step};

/// Packages by file name, in the order in which the lock file lists them.
type PinnedPackages = Vec<(String, PinnedPackage)>;

/// All that a project's recipes fetch.
#[derive(Default)]
struct Needs {
    /// Each with the heading of its step.
    sources: Vec<(String, SourceTable)>,
    images: Vec<(Reference, Option<Platform>)>,
    sets: BTreeSet<PackageSet>,
}

/// Pins what the project's recipes need and drops what they do not. A pin that is there stays,
/// unless `update`. With no `platforms`, those of the last time are pinned again.
pub fn lock(
    project: &Project,
    context: BuildContext,
    platforms: &[Platform],
    update: bool,
) -> Result<Pins> {
    let old = if update {
        Pins::default()
    } else {
        Pins::load(project)?
    };
    // `update` also replaces a file that cannot be read.
    let last = Pins::load(project).unwrap_or_default();
    let platforms = platforms_to_lock(&last, platforms)?;
    let recipes = recipes_for(project, &platforms)?;
    let needs = Needs::of(&recipes)?;
    let mut pins = Pins {
        format: FORMAT,
        platforms: platforms.iter().map(Platform::to_string).collect(),
        ..Pins::default()
    };

    // The built-in sets need no network, so a wrong name among them is found first.
    let (built_in, solved): (Vec<_>, Vec<_>) = needs
        .sets
        .iter()
        .partition(|set| set.key().starts_with('@'));
    pin_sets(&built_in, &old, &mut pins, context)?;
    for (heading, table) in &needs.sources {
        tags::pin(project, table, &old, &mut pins).map_err(|error| error.within(heading))?;
        let Some(url) = &table.url else { continue };
        // Every platform's recipe names it, and it is fetched once.
        if pins.archive(url, table.sha256.as_deref()).is_ok() {
            continue;
        }
        let checksum = pin_archive(url, table.sha256.as_deref(), &old, context)
            .map_err(|error| error.within(heading))?;
        pins.archives.insert(urls::lock_key(url), checksum);
    }
    images::pin_all(project, context, &needs.images, &old, &mut pins)?;
    pin_sets(&solved, &old, &mut pins, context)?;
    debian::pin_all(project, &recipes, context, &old, &mut pins)?;

    let text = toml::to_string_pretty(&pins).or_failed(LOCK_FILE)?;
    let text = format!("# Written by `dunnage lock`.\n{text}");
    disk::Output::at(&project.root().join(LOCK_FILE))?.write(text.as_bytes())?;
    note_dropped_platforms(&last, &pins)?;
    Ok(pins)
}

fn note_dropped_platforms(last: &Pins, now: &Pins) -> Result<()> {
    let was_locked = last.format == FORMAT;
    let mut dropped = last.platforms_or_usual()?;
    let kept = now.platforms_or_usual()?;
    dropped.retain(|platform| !kept.iter().any(|it| it.serves(platform)));
    if let (true, Some(default)) = (was_locked, now.default_platform()?) {
        for platform in dropped {
            progress::note(format!(
                "warning: {platform} is no longer locked, and a plain build is for {default}; \
                 to keep both, name both"
            ));
        }
    }
    Ok(())
}

fn platforms_to_lock(last: &Pins, wanted: &[Platform]) -> Result<Vec<Platform>> {
    if wanted.is_empty() {
        return last.platforms();
    }
    let mut seen = BTreeSet::new();
    for platform in wanted {
        if platform.os != "linux" {
            let error = bad_input!("{platform} needs no lock of its own");
            return Err(error.hint("what `--arch metal` needs is always pinned"));
        }
        if !seen.insert(platform.without_variant()) {
            let processor = platform.without_variant();
            return Err(bad_input!("only one variant of {processor} can be locked"));
        }
    }
    Ok(wanted.into())
}

/// Each recipe, once for each platform that it can be built for.
fn recipes_for(project: &Project, platforms: &[Platform]) -> Result<Vec<Recipe>> {
    let mut recipes = Vec::new();
    for name in project.recipe_names() {
        let recipe = project.recipe(Some(&name))?;
        if platforms.is_empty() || recipe.platform.is_some() {
            recipes.push(recipe.for_platform(None));
            continue;
        }
        for platform in platforms {
            recipes.push(project.recipe(Some(&name))?.for_platform(Some(platform)));
        }
    }
    Ok(recipes)
}

impl Needs {
    fn of(recipes: &[Recipe]) -> Result<Self> {
        let mut needs = Self::default();
        for recipe in recipes {
            if let Some(base) = recipe.image.base()? {
                needs.images.push((base, recipe.platform.clone()));
            }
            for step in recipe.steps()?.values() {
                let sets = step::sets_for_any_target(step, recipe.processor());
                needs.sets.extend(sets);
                match step.table {
                    Table::Dockerfile(table) => {
                        for image in table.images.values() {
                            needs.images.push((image.parse()?, recipe.platform.clone()));
                        }
                    }
                    Table::Source(table) => needs.sources.push((step.heading(), table.clone())),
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
            let files = known.members_of(set)?.iter();
            let packages = files.map(|file| (file.clone(), known.packages[file].clone()));
            return Ok(packages.collect());
        }
    }
    pin_unknown_set(set, Processor::Amd64, context)
}

fn pin_unknown_set(
    set: &PackageSet,
    processor: Processor,
    context: BuildContext,
) -> Result<PinnedPackages> {
    let built_in = Pins::built_in().sets;
    match set {
        PackageSet::ForArm64(set) => pin_unknown_set(set, Processor::Arm64, context),
        PackageSet::Solved {
            specs,
            dependencies,
        } => solver::solve(specs, *dependencies, processor, context),
        PackageSet::BuiltIn(name) if built_in.contains_key(name) => {
            let error = bad_input!("the built-in set `{name}` has no packages for linux/arm64");
            Err(error.hint(r#"in the payload that takes it, set platforms = ["linux/amd64"]"#))
        }
        PackageSet::BuiltIn(name) => {
            let names = built_in.into_keys().filter(|key| !key.contains(' '));
            let error = bad_input!("there is no built-in set `{name}`");
            Err(error.hint(format!("there are {}", Vec::from_iter(names).join(", "))))
        }
    }
}

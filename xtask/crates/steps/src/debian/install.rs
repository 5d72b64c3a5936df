//! Installs pinned packages.

use std::collections::{BTreeMap, HashMap};

use dunnage_recipe::pins::{LOCK_FILE, PinnedImage};
use dunnage_recipe::{DebianRepository, PinnedDeb, PinnedDebs, Project, User};
use dunnage_store::{Entry, Result, Store, Tree, bad_input, path};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use rayon::prelude::*;

use super::archive::Deb;
use super::diversion::Diversion;
use super::relation::{Relations, clauses_of};
use super::repository::mirror;
use super::root::{Root, os_release_field};
use super::{configure, database};
use crate::{BuildContext, Package};

/// In the address of a package. Mirrors on S3 would read a `+` as a space.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'+').add(b'%').add(b' ').add(b'#').add(b'?');

pub(crate) struct Installation {
    pub repositories: Vec<DebianRepository>,
    pub base: Option<PinnedImage>,
    pub pinned: PinnedDebs,
    /// The image's `[users]`, since the step's `/etc/passwd` replaces the one that holds them.
    pub users: BTreeMap<String, User>,
}

/// The package that each file and link came from, by its real path.
type Owners<'a> = HashMap<String, &'a Deb>;

impl Installation {
    pub fn install(
        &self,
        context: BuildContext,
        project: &Project,
    ) -> Result<(Tree, Vec<Package>)> {
        let store = context.store();
        self.fetch(context)?;
        let pins = Vec::from_iter(&self.pinned.packages);
        let read = |(name, pin): &(&String, &PinnedDeb)| {
            read_pinned(name, pin, store).map_err(|error| error.within(path::file_name(&pin.file)))
        };
        let debs: Vec<Deb> = pins.par_iter().map(read).collect::<Result<_>>()?;

        let mut root = Root::on(self.base.as_ref(), context, project)?;
        self.merge_usr(&mut root)?;
        if self.pinned.packages.contains_key("base-files") {
            link_run_folders(&mut root)?;
        }
        let mut owners = Owners::new();
        for deb in &debs {
            unpack(deb, &mut root, &mut owners, store).map_err(|error| error.within(deb.name()))?;
        }
        configure::all(&mut root, &debs, self, store)?;
        database::write_status(&mut root, &debs, store)?;

        let mut paths: HashMap<&str, Vec<String>> = HashMap::new();
        for (place, deb) in owners {
            paths.entry(deb.name()).or_default().push(place);
        }
        let os_release = root.read("/etc/os-release")?;
        let mut packages = Vec::new();
        for (deb, (name, pin)) in debs.iter().zip(pins) {
            let mut paths = paths.remove(name.as_str()).unwrap_or_default();
            paths.sort();
            packages.push(Package {
                sha256: Some(pin.content()?.digest),
                paths,
                ..Package::new(name, &pin.version, purl(deb, &os_release))
            });
        }
        Ok((root.added, packages))
    }

    /// With every package in the store, no mirror is looked for.
    fn fetch(&self, context: BuildContext) -> Result<()> {
        let mut mirrors: HashMap<usize, String> = HashMap::new();
        let mut downloads = Vec::new();
        for pin in self.pinned.packages.values() {
            let content = pin.content()?;
            let repository = self.repositories.get(pin.repository);
            let repository = repository
                .ok_or_else(|| bad_input!("{LOCK_FILE} gives {} no repository", pin.file))?;
            let mirror = mirrors.entry(pin.repository).or_default();
            if mirror.is_empty() && !context.store().has(content) {
                *mirror = mirror::of(repository)?;
            }
            let file = utf8_percent_encode(&pin.file, ESCAPED);
            downloads.push((
                format!("{mirror}/{file}"),
                path::file_name(&pin.file),
                content,
            ));
        }
        dunnage_oci::in_parallel(&downloads, |(url, name, content)| {
            let fetched = context.fetch(url, *content, name);
            fetched.map_err(|error| {
                error.hint(format!(
                    "nothing was kept; a mirror drops a package once it is superseded, so run \
                     `dunnage lock --update`, or name a snapshot as the `mirror`; {}",
                    mirror::OF_HOST_HINT
                ))
            })
        })
    }

    /// Makes `/bin` and its kin links into `/usr`. A base keeps the layout that it has.
    fn merge_usr(&self, root: &mut Root) -> Result<()> {
        let mut names = vec!["bin", "lib", "sbin"];
        if self.pinned.architecture == "amd64" {
            names.push("lib64");
        }
        for name in names {
            if root.all.get(&format!("/{name}")).is_none() {
                root.put(&format!("/usr/{name}"), Entry::folder())?;
                root.put(&format!("/{name}"), Entry::link(format!("usr/{name}")))?;
            }
        }
        Ok(())
    }
}

fn read_pinned(name: &str, pin: &PinnedDeb, store: &Store) -> Result<Deb> {
    let deb = Deb::read(pin.content()?, store)?;
    let found = Relations::of(&deb.control)?;
    if found.name != name || found.version != pin.version {
        return Err(bad_input!("it holds `{found}`, not {name} {}", pin.version));
    }
    Ok(deb)
}

fn unpack<'a>(deb: &'a Deb, root: &mut Root, owners: &mut Owners<'a>, store: &Store) -> Result<()> {
    let conffiles = deb.control_text("conffiles", store)?;
    let bookkeeping = database::files_about(deb, store)?;
    let diverted = Diversion::recorded_against(deb, root)?;
    for (name, entry) in deb.entries.iter().chain(&bookkeeping) {
        let mut place = root.place_of(name)?;
        if let Some(instead) = diverted.get(&place) {
            place.clone_from(instead);
        }
        let there = root.all.get(&place).filter(|it| !it.is_folder());
        if there.is_some() && !entry.is_folder() {
            // An upgrade keeps the base's settings.
            if !owners.contains_key(&place) && conffiles.lines().any(|it| it == name) {
                continue;
            }
            match settle_clash(deb, entry, place, root, owners, store)? {
                Some(settled) => place = settled,
                None => continue,
            }
        }

        root.put(&place, entry.clone())?;
        if !entry.is_folder() && root.all.get(&place) == Some(entry) {
            owners.insert(place, deb);
        }
    }
    Ok(())
}

/// Says where an `entry` of `deb` goes when its `place` is taken. `None` is nowhere.
fn settle_clash(
    deb: &Deb,
    entry: &Entry,
    place: String,
    root: &mut Root,
    owners: &mut Owners,
    store: &Store,
) -> Result<Option<String>> {
    if let Some(diversion) = Diversion::by(deb, &place, root, store)? {
        if diversion.record(root)?
            && let Some(moved) = root.all.get(&place).cloned()
        {
            root.put_copy(&diversion.to, moved)?;
            if let Some(owner) = owners.remove(&place) {
                owners.insert(diversion.to, owner);
            }
        }
        return Ok(Some(place));
    }

    let Some(other) = owners.get(&place) else {
        // It is the base's.
        return Ok(Some(place));
    };
    if let Some(diversion) = Diversion::by(other, &place, root, store)? {
        diversion.record(root)?;
        return Ok(Some(diversion.to));
    }
    if root.all.get(&place) == Some(entry) || replaces(other, deb)? {
        return Ok(None);
    }
    if replaces(deb, other)? {
        return Ok(Some(place));
    }
    let error = bad_input!("{place} is in {} too, and differs", other.name());
    Err(error.hint("leave one of them out of `packages`, or name it in `without`"))
}

/// `base-files` ships these as folders, and its script then makes links of them.
fn link_run_folders(root: &mut Root) -> Result<()> {
    let for_everyone = Entry {
        mode: 0o1777,
        ..Entry::folder()
    };
    root.put_unless_there("/run/lock", for_everyone)?;
    root.put_unless_there("/var/run", Entry::link("/run"))?;
    root.put_unless_there("/var/lock", Entry::link("/run/lock"))
}

fn replaces(deb: &Deb, other: &Deb) -> Result<bool> {
    let other = Relations::of(&other.control)?;
    let replaced = clauses_of(&deb.control, &["Replaces"])?.concat();
    Ok(replaced.iter().any(|it| other.meets(it)))
}

/// Scanners look up advisories by `distro`, and by the source package in `upstream`.
fn purl(deb: &Deb, os_release: &str) -> String {
    let encode = |text: &str| text.replace('+', "%2B");
    let vendor = os_release_field(os_release, "ID").unwrap_or("debian");
    let mut purl = format!(
        "pkg:deb/{vendor}/{}@{}?arch={}",
        encode(deb.name()),
        encode(deb.control.get("Version")),
        deb.control.get("Architecture")
    );
    if let Some(release) = os_release_field(os_release, "VERSION_ID") {
        purl += &format!("&distro={vendor}-{release}");
    }
    let source = deb.control.get("Source");
    if !source.is_empty() {
        let upstream = encode(source).replace(" (", "%40").replace(')', "");
        purl += &format!("&upstream={upstream}");
    }
    purl
}

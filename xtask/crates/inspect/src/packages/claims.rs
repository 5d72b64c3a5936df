//! Which paths each package says that it installed. They need not exist.

use std::collections::{HashMap, HashSet};

use dunnage_store::{Tree, path};

use super::database::{Database, Listing};
use super::{Package, PackageKind};
use crate::facts::Format;
use crate::{Facts, lookup};

pub(super) struct Claim {
    pub package: Package,
    /// The database file that it was read from.
    pub source: String,
    pub paths: Vec<String>,
    /// Its paths are a guess, which yields to any list.
    pub is_guess: bool,
}

/// The package databases of a tree.
pub(super) struct Databases<'a, F> {
    tree: &'a Tree<F>,
    listings: HashMap<&'a str, &'a [Listing]>,
}

impl<'a, F> Databases<'a, F> {
    pub fn of(tree: &'a Tree<F>, facts: impl Fn(&'a F) -> &'a Facts) -> Self {
        let mut listings = HashMap::new();
        for (file, known) in tree.files() {
            if let Some(Format::Packages(found)) = facts(known).format() {
                listings.insert(file, found.as_slice());
            }
        }
        Self { tree, listings }
    }

    pub fn claims(&self) -> Vec<Claim> {
        let mut claims = Vec::new();
        for (&file, &listings) in &self.listings {
            match Database::at(file) {
                Some(Database::DpkgStatus) => claims.extend(self.dpkg(file, listings)),
                Some(Database::Apk) => claims.extend(listings.iter().map(|it| apk(file, it))),
                Some(Database::Conda) => claims.extend(listings.iter().map(|it| conda(file, it))),
                Some(database) => claims.extend(self.python(file, database)),
                None => {}
            }
        }
        claims
    }

    fn lines(&self, file: &str) -> impl Iterator<Item = &'a str> + use<'a, F> {
        let listings = self.listings.get(file).copied().unwrap_or_default();
        listings.iter().flat_map(|listing| listing.files.lines())
    }

    fn dpkg(&self, status: &str, listings: &[Listing]) -> Vec<Claim> {
        let (root, _) = status.rsplit_once("/var/lib/dpkg/").unwrap_or_default();
        let folder = format!("{root}/var/lib/dpkg");
        // Three lines each: the path, where it was moved to, and the package that keeps the path.
        let diversions: Vec<_> = self.lines(&format!("{folder}/diversions")).collect();
        let diversions = diversions.chunks_exact(3).map(|it| (it[0], (it[1], it[2])));
        let diversions: HashMap<_, _> = diversions.collect();

        let mut claims = Vec::new();
        let mut seen = HashSet::new();
        for listing in listings {
            let Listing { name, .. } = listing;
            if !seen.insert((name, &listing.architecture)) {
                continue;
            }
            // Its control files, such as `info/NAME.list`, are as much a part of it as any other.
            let mut paths = self.with_extensions(&format!("{folder}/info/{name}"));
            let with_architecture = format!("{folder}/info/{name}:{}", listing.architecture);
            paths.extend(self.with_extensions(&with_architecture));
            if path::parent(status) != folder {
                paths.extend([status.into(), format!("{status}.md5sums")]);
            }

            let lists = paths.iter().filter(|file| *file != status);
            let listed: Vec<_> = lists.flat_map(|list| self.lines(list)).collect();
            for file in listed {
                let installed_as = match diversions.get(file) {
                    Some((moved_to, keeper)) if keeper != name => moved_to,
                    _ => file,
                };
                paths.push(path::join(root, installed_as));
            }
            claims.push(claim(PackageKind::Deb, root, listing, status, paths));
        }
        claims
    }

    /// The paths that are `stem` and one extension. `python3.11.list` is not among `python3`'s.
    fn with_extensions(&self, stem: &str) -> Vec<String> {
        const CONTROL_FILES: [&str; 12] = [
            "conffiles",
            "config",
            "list",
            "md5sums",
            "postinst",
            "postrm",
            "preinst",
            "prerm",
            "shlibs",
            "symbols",
            "templates",
            "triggers",
        ];
        let all = CONTROL_FILES.iter().map(|kind| format!("{stem}.{kind}"));
        all.filter(|file| self.tree.get(file).is_some()).collect()
    }

    fn python(&self, file: &str, database: Database) -> Option<Claim> {
        let metadata = path::parent(file);
        let site = path::parent(metadata);
        if is_in_download_cache(self.tree, site) {
            return None;
        }

        let mut paths: Vec<String> = match database {
            Database::WheelRecord => {
                let files = self.lines(file);
                files.map(|it| lookup::absolute(it, site)).collect()
            }
            Database::EggFiles => {
                let files = self.lines(file);
                files.map(|it| lookup::absolute(it, metadata)).collect()
            }
            Database::EggModules if self.tree.get(&egg_files(metadata)).is_none() => {
                let is_module = |name: &&str| !name.is_empty() && !name.contains('/');
                let modules: HashSet<_> = self.lines(file).filter(is_module).collect();
                modules
                    .iter()
                    .flat_map(|it| self.module(site, it))
                    .collect()
            }
            _ => return None,
        };
        paths.extend(self.inside(metadata));

        // `NAME-VERSION.dist-info` or `NAME-VERSION-py3.11.egg-info`. With no version it is a
        // source folder's, or Debian's.
        let (stem, _) = path::file_name(metadata).rsplit_once('.')?;
        let (name, version) = split_name_and_version(stem)?;
        Some(Claim {
            package: Package {
                kind: PackageKind::Python,
                name: name.to_lowercase().replace(['_', '.'], "-"),
                version: version.into(),
                location: site.into(),
            },
            source: file.into(),
            paths,
            is_guess: database == Database::EggModules,
        })
    }

    fn module(&self, site: &str, name: &str) -> Vec<String> {
        let folder = path::join(site, name);
        let mut paths = self.inside(&folder);
        paths.push(format!("{folder}.py"));
        paths
    }

    fn inside(&self, folder: &str) -> Vec<String> {
        let entries = self.tree.inside(folder);
        entries.map(|(file, _)| file.into()).collect()
    }
}

fn egg_files(metadata: &str) -> String {
    path::join(metadata, "installed-files.txt")
}

/// Old installers left dashes in the name, so the version is the first part that begins with a
/// digit.
fn split_name_and_version(stem: &str) -> Option<(&str, &str)> {
    let begins_version = |dash: &usize| stem[dash + 1..].starts_with(|c: char| c.is_ascii_digit());
    let mut dashes = stem.match_indices('-').map(|(dash, _)| dash);
    let dash = dashes.find(begins_version)?;
    let version = stem[dash + 1..].split('-').next()?;
    Some((&stem[..dash], version))
}

/// uv and conda keep unpacked packages, which are not installed there.
fn is_in_download_cache<F>(tree: &Tree<F>, site: &str) -> bool {
    let is_uv_archive = path::file_name(path::parent(site)).starts_with("archive-v");
    is_uv_archive || path::ancestors(site).any(|above| is_conda_cache(tree, above))
}

pub(crate) fn is_conda_cache<F>(tree: &Tree<F>, folder: &str) -> bool {
    folder.strip_suffix("/pkgs").is_some_and(|prefix| {
        prefix.ends_with("/.conda") || tree.get(&format!("{prefix}/conda-meta")).is_some()
    })
}

fn apk(database: &str, listing: &Listing) -> Claim {
    let root = database.trim_end_matches("/lib/apk/db/installed");
    let root = root.strip_suffix("/usr").unwrap_or(root);
    let files = listing.files.lines();
    let paths = files.map(|file| path::join(root, file)).collect();
    claim(PackageKind::Apk, root, listing, database, paths)
}

fn conda(record: &str, listing: &Listing) -> Claim {
    let prefix = path::parent(path::parent(record));
    let files = listing.files.lines();
    let mut paths: Vec<_> = files.map(|file| path::join(prefix, file)).collect();
    paths.push(record.into());
    claim(PackageKind::Conda, prefix, listing, record, paths)
}

fn claim(
    kind: PackageKind,
    root: &str,
    listing: &Listing,
    source: &str,
    paths: Vec<String>,
) -> Claim {
    Claim {
        package: Package {
            kind,
            name: listing.name.clone(),
            version: listing.version.clone(),
            location: if root.is_empty() { "/" } else { root }.into(),
        },
        source: source.into(),
        paths,
        is_guess: false,
    }
}

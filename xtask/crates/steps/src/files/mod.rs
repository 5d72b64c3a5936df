//! The project's files: choosing them by pattern, and naming them as inputs.

mod hashes;
mod links;
mod patterns;

use std::collections::BTreeMap;

use dunnage_recipe::Project;
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{
    Content, Context, Digest, Entry, Kind, Result, Store, Tree, bad_input, path, progress,
};

use hashes::KnownHashes;
pub(crate) use hashes::was_settled;
pub(crate) use links::AbsoluteLinks;
pub use patterns::{Patterns, Selector};

/// What a step or a payload is made from, by name. A file is named by its path in the project.
pub type Inputs = BTreeMap<String, Digest>;

/// Each file, link and empty folder of `tree` as an input. That of a plain file is its sha256.
pub fn inputs_of(tree: &Tree) -> impl Iterator<Item = (String, Digest)> {
    tree.iter().filter_map(|(name, entry)| {
        let is_executable = entry.mode & 0o100 != 0;
        let digest = match &entry.kind {
            Kind::File(file) if is_executable => Digest::of(format!("executable {}", file.digest)),
            Kind::File(file) => file.digest,
            Kind::Link(target) => Digest::of(format!("link {target}")),
            Kind::Folder if tree.inside(name).next().is_none() => Digest::of("empty folder"),
            Kind::Folder | Kind::Special(_) => return None,
        };
        Some((name[1..].to_owned(), digest))
    })
}

/// The names whose digests differ, or that only one side has.
pub fn changed_inputs<'a>(old: &'a Inputs, new: &'a Inputs) -> impl Iterator<Item = &'a str> {
    let changed_or_removed = old.keys().filter(|name| new.get(*name) != old.get(*name));
    let added = new.keys().filter(|name| !old.contains_key(*name));
    changed_or_removed.chain(added).map(String::as_str)
}

/// Adds the entries of `more` to `tree`.
pub(crate) fn merge<F>(tree: &mut Tree<F>, more: Tree<F>) {
    for (name, entry) in more {
        tree.insert(name, entry);
    }
}

pub struct ProjectFiles<'a> {
    pub project: &'a Project,
    store: &'a Store,
    hashes: KnownHashes<'a>,
}

impl<'a> ProjectFiles<'a> {
    pub fn new(project: &'a Project, store: &'a Store) -> Self {
        Self {
            project,
            store,
            hashes: KnownHashes::load(project, store),
        }
    }

    /// A path that exists is no pattern, whatever brackets its name holds.
    pub fn selector(&self, text: &str) -> Result<Selector> {
        let name = path::normalize(text)?;
        if disk::host_path(self.project.root(), &name).exists() {
            return Ok(Selector::exactly(name));
        }
        Selector::parse(text)
    }

    /// What lies at or under `selector`, by its path in the project. A link that the selector names
    /// is followed.
    pub fn select(
        &self,
        selector: &Selector,
        wanted: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Tree<HostFile>> {
        let fixed = &selector.fixed;
        let at = disk::host_path(self.project.root(), fixed);
        if !at.exists() {
            let error = bad_input!("there is no `{}` in the project", &fixed[1..]);
            return Err(error.hint("correct the path, or add the file"));
        }
        if !at.is_dir() {
            let real = at.canonicalize().or_bad_input(at.display())?;
            let mut tree = Tree::new();
            tree.insert(fixed.clone(), disk::entry(&real)?.normalized());
            return Ok(tree);
        }

        // Neither git's own files nor the store can be inputs: they change with every build.
        let store = self.store.root().parent().unwrap_or(self.store.root());
        let store = self.project.name_of(store).ok();
        let enters = |inner: &str| {
            let name = path::join(fixed, inner);
            path::file_name(inner) != ".git" && Some(&name) != store.as_ref() && wanted(&name)
        };

        let mut entries = Vec::new();
        if selector.pattern.is_none() && fixed != "/" {
            entries.push((fixed.clone(), Entry::folder()));
        }
        for (inner, entry) in disk::walk(&at, &enters)? {
            if selector
                .pattern
                .as_ref()
                .is_none_or(|pattern| pattern.matches(&inner))
            {
                entries.push((path::join(fixed, &inner), entry.normalized()));
            }
        }
        Ok(Tree::from_iter(entries).with_folders())
    }

    /// Everything that a list of inputs names. An item that begins with `!` excludes, and one that
    /// names nothing is an error.
    pub fn select_all(&self, items: &[String]) -> Result<Tree<HostFile>> {
        let excluded = Patterns::excluded_by(items)?;
        let mut tree = Tree::new();
        for item in items.iter().filter(|item| !item.starts_with('!')) {
            let found = self.select(&self.selector(item)?, &|name| !excluded.matches(name))?;
            if found.is_empty() {
                return Err(bad_input!("`{item}` matches nothing in the project"));
            }
            merge(&mut tree, found);
        }
        Ok(tree)
    }

    /// Whether hashing the file may show that nothing changed. One that is new or has another size
    /// is sure to be read into a layer, and is better hashed on the way.
    pub fn may_be_unchanged(&self, file: &HostFile) -> bool {
        let last_seen = self.hashes.last_seen(file);
        last_seen.is_some_and(|(stat, _)| stat.size == file.stat.size)
    }

    pub fn content(&self, file: &HostFile) -> Result<Content> {
        if let Some((stat, digest)) = self.hashes.last_seen(file)
            && stat == file.stat
        {
            return Ok(Content {
                size: stat.size,
                digest,
            });
        }
        let content = file.hash()?;
        self.learn(file, content);
        Ok(content)
    }

    pub fn contents(&self, tree: &Tree<HostFile>) -> Result<Tree> {
        let _spinner = progress::waiting("hashing the project's files");
        tree.par_try_map(|_, file| self.content(file))
    }

    /// Takes note of a file that the caller has hashed.
    pub fn learn(&self, file: &HostFile, content: Content) {
        self.hashes.learn(file, content.digest);
    }

    /// Keeps the hashes for the next run.
    pub fn save(&self) -> Result<()> {
        self.hashes.save()
    }
}

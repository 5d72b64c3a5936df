//! The project's files: choosing them by pattern, and knowing their content without reading them every time.

use std::collections::{BTreeMap, HashMap};
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use dunnage_store::disk::{self, HostFile, Stat};
use dunnage_store::{Content, Context, Digest, Entry, Kind, Result, Store, Tree, bad_input, path};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use dunnage_recipe::Project;

/// What a step or a payload is made from, by name. A file is named by its path in the project.
pub type Inputs = BTreeMap<String, Digest>;

/// Each file and link of `tree` as an input. That of a plain file is its sha256.
pub fn inputs_of(tree: &Tree) -> impl Iterator<Item = (String, Digest)> {
    tree.iter().filter_map(|(name, entry)| {
        let digest = match &entry.kind {
            Kind::File(content) if entry.mode & 0o100 == 0 => content.digest,
            Kind::File(content) => Digest::of(format!("executable {}", content.digest)),
            Kind::Link(target) => Digest::of(format!("link {target}")),
            Kind::Folder if tree.inside(name).next().is_none() => Digest::of("empty folder"),
            Kind::Folder | Kind::Special(_) => return None,
        };
        Some((name[1..].to_owned(), digest))
    })
}

/// The names whose digests differ, or that only one side has.
pub fn changed_inputs<'a>(old: &'a Inputs, new: &'a Inputs) -> impl Iterator<Item = &'a str> {
    let added = new.keys().filter(|name| !old.contains_key(*name));
    old.iter()
        .filter(|(name, digest)| new.get(*name) != Some(digest))
        .map(|(name, _)| name)
        .chain(added)
        .map(String::as_str)
}

/// Patterns for paths below some folder. A path matches if it or a folder above it does.
pub struct Patterns(GlobSet);

impl Patterns {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            let glob = GlobBuilder::new(&path::normalize(pattern)?)
                .literal_separator(true)
                .build();
            set.add(glob.or_bad_input("bad pattern")?);
        }
        Ok(Self(set.build().or_bad_input("bad pattern")?))
    }

    pub fn matches(&self, name: &str) -> bool {
        !self.0.is_empty()
            && path::ancestors(name)
                .chain([name])
                .any(|name| self.0.is_match(name))
    }
}

/// A path, cut before its first name that holds a wildcard.
pub struct Selector {
    pub fixed: String,
    pub pattern: Option<Patterns>,
}

impl Selector {
    pub fn parse(text: &str) -> Result<Self> {
        let whole = path::normalize(text)?;
        let Some(wildcard) = whole.find(['*', '?', '[', '{']) else {
            return Ok(Self {
                fixed: whole,
                pattern: None,
            });
        };
        let fixed = path::parent(&whole[..wildcard]).to_owned();
        let rest = path::strip(&whole, &fixed).unwrap_or(&whole);
        Ok(Self {
            pattern: Some(Patterns::new([rest])?),
            fixed,
        })
    }
}

pub struct ProjectFiles<'a> {
    pub project: &'a Project,
    store: &'a Store,
    started: SystemTime,
    /// What each file held when it last had that `Stat`.
    known: RwLock<HashMap<String, (Stat, Digest)>>,
    has_learnt: AtomicBool,
}

impl<'a> ProjectFiles<'a> {
    pub fn new(project: &'a Project, store: &'a Store) -> Self {
        let known = store
            .recall("stat", Self::memo_key(project))
            .unwrap_or_default();
        Self {
            project,
            store,
            started: SystemTime::now(),
            known: RwLock::new(known),
            has_learnt: false.into(),
        }
    }

    fn memo_key(project: &Project) -> Digest {
        Digest::of(project.root().as_os_str().as_encoded_bytes())
    }

    /// A path that exists is no pattern, whatever brackets its name holds.
    pub fn selector(&self, text: &str) -> Result<Selector> {
        match path::normalize(text)? {
            fixed if disk::host_path(self.project.root(), &fixed).exists() => Ok(Selector {
                fixed,
                pattern: None,
            }),
            _ => Selector::parse(text),
        }
    }

    /// What lies at or under `selector`, by its path in the project. A link that the selector names is followed.
    pub fn select(
        &self,
        selector: &Selector,
        wanted: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Tree<HostFile>> {
        let fixed = &selector.fixed;
        let at = disk::host_path(self.project.root(), fixed);
        if !at.exists() {
            return Err(bad_input!("there is no `{}` in the project", &fixed[1..])
                .hint("correct the path, or add the file"));
        }
        if !at.is_dir() {
            let real = at.canonicalize().or_bad_input(at.display())?;
            return Ok(
                Tree::from_iter([(fixed.clone(), disk::entry(&real)?.normalized())]).with_folders(),
            );
        }
        // Neither git's own files nor the cache can be inputs: they change with every build.
        let cache = self
            .project
            .name_of(self.store.root().parent().unwrap_or(self.store.root()))
            .ok();
        let enters = |inner: &str| {
            let name = path::join(fixed, inner);
            path::file_name(inner) != ".git" && Some(&name) != cache.as_ref() && wanted(&name)
        };
        let found = disk::walk(&at, &enters)?.into_iter();
        let matching = found.filter(|(inner, _)| {
            selector
                .pattern
                .as_ref()
                .is_none_or(|pattern| pattern.matches(inner))
        });
        let itself =
            (selector.pattern.is_none() && fixed != "/").then(|| (fixed.clone(), Entry::folder()));
        let entries =
            matching.map(|(inner, entry)| (path::join(fixed, &inner), entry.normalized()));
        Ok(itself
            .into_iter()
            .chain(entries)
            .collect::<Tree<_>>()
            .with_folders())
    }

    /// Everything that a list of inputs names. An item that begins with `!` excludes, and one that names nothing is an error.
    pub fn select_all(&self, items: &[String]) -> Result<Tree<HostFile>> {
        let excluded = Patterns::new(items.iter().filter_map(|item| item.strip_prefix('!')))?;
        let mut tree = Tree::new();
        for item in items.iter().filter(|item| !item.starts_with('!')) {
            let found = self.select(&self.selector(item)?, &|name| !excluded.matches(name))?;
            if found.is_empty() {
                return Err(bad_input!("`{item}` matches nothing in the project"));
            }
            found
                .into_iter()
                .for_each(|(name, entry)| tree.insert(name, entry));
        }
        Ok(tree)
    }

    fn last_seen(&self, file: &HostFile) -> Option<(Stat, Digest)> {
        self.known
            .read()
            .expect("not poisoned")
            .get(&*file.path.to_string_lossy())
            .copied()
    }

    /// Whether hashing the file may show that nothing changed. One that is new or has another size is sure to be read
    /// into a layer, and is better hashed on the way.
    pub fn may_be_unchanged(&self, file: &HostFile) -> bool {
        self.last_seen(file)
            .is_some_and(|(stat, _)| stat.size == file.stat.size)
    }

    pub fn content(&self, file: &HostFile) -> Result<Content> {
        if let Some((stat, digest)) = self.last_seen(file).filter(|(stat, _)| *stat == file.stat) {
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
        let _spinner = dunnage_store::progress::waiting("hashing the project's files");
        tree.par_try_map(|_, file| self.content(file))
    }

    pub fn learn(&self, file: &HostFile, content: Content) {
        let mut known = self.known.write().expect("not poisoned");
        known.insert(
            file.path.to_string_lossy().into_owned(),
            (file.stat, content.digest),
        );
        self.has_learnt.store(true, Ordering::Relaxed);
    }

    /// Keeps what was learnt for the next run, apart from files so fresh that a second write could have the same time.
    pub fn save(&self) -> Result<()> {
        let known = self.known.read().expect("not poisoned");
        let is_settled = |stat: &Stat| {
            let is_coarse = stat.changed % 1_000_000_000 == 0;
            let tick = if is_coarse {
                Duration::from_secs(2)
            } else {
                Duration::from_millis(20)
            };
            SystemTime::UNIX_EPOCH + Duration::from_nanos(stat.changed.max(0) as u64) + tick
                < self.started
        };
        if !self.has_learnt.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        let settled: HashMap<_, _> = known
            .iter()
            .filter(|(_, (stat, _))| is_settled(stat))
            .collect();
        self.store
            .remember("stat", Self::memo_key(self.project), &settled, &[])
    }
}

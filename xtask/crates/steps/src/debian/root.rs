//! The file system that packages are installed into: the base's, and what is added to it.

use std::fs::File;

use dunnage_inspect::{Facts, Scanner, scan_file};
use dunnage_oci::layer::{self, Changes};
use dunnage_oci::{Cache, Opened, Platform};
use dunnage_recipe::Project;
use dunnage_recipe::pins::PinnedImage;
use dunnage_store::{
    Content, Context, Entry, Kind, Result, Scanned, Store, Tree, bad_input, disk, path,
};

use crate::BuildContext;

/// How the paths begin that are read from a base. They are all taken in one pass over its layers.
const READ_FROM_BASE: [&str; 11] = [
    "/etc/ca-certificates.conf",
    "/etc/group",
    "/etc/gshadow",
    "/etc/ld.so.conf",
    "/etc/passwd",
    "/etc/shadow",
    "/usr/lib/os-release",
    "/usr/local/share/ca-certificates/",
    "/var/lib/dpkg/alternatives/",
    "/var/lib/dpkg/diversions",
    "/var/lib/dpkg/status",
];

pub struct Root<'a> {
    store: &'a Store,
    base: Option<Base>,
    /// What a container would see.
    pub all: Tree,
    /// The step's output.
    pub added: Tree,
}

struct Base {
    opened: Opened,
    layers: Vec<Changes<Facts>>,
    files: Tree<Scanned<Facts>>,
}

impl<'a> Root<'a> {
    pub fn on(
        base: Option<&PinnedImage>,
        context: BuildContext<'a>,
        project: &Project,
    ) -> Result<Self> {
        let store = context.store();
        let mut root = Self {
            store,
            base: None,
            all: Tree::new(),
            added: Tree::new(),
        };
        let Some(base) = base else {
            return Ok(root);
        };

        // A build copies its base to the store before any step runs.
        let opened = match store.recall::<()>("base", base.digest) {
            Some(()) => context.local.open(&base.digest.into())?,
            None => context.open_pinned(base, project)?,
        };
        let layers = opened.all_changes::<Scanner>(Cache::Use(store))?;
        let files = layer::flatten(&layers)?;
        root.all = files.map(|file| file.content);
        root.base = Some(Base {
            opened,
            layers,
            files,
        });

        let is_read = |name: &str| READ_FROM_BASE.iter().any(|start| name.starts_with(start));
        let read = root.all.files().filter(|(name, _)| is_read(name));
        root.take_from_base(read.map(|(_, content)| *content))?;
        Ok(root)
    }

    /// Copies files of the base into the store, unless they are there.
    fn take_from_base(&self, contents: impl IntoIterator<Item = Content>) -> Result<()> {
        let mut wanted = Tree::new();
        for content in contents.into_iter().filter(|it| !self.store.has(*it)) {
            wanted.insert(
                format!("/{}", content.digest.hex()),
                Entry::file(content, false),
            );
        }
        let Some(base) = self.base.as_ref().filter(|_| !wanted.is_empty()) else {
            return Ok(());
        };

        let scratch = self.store.scratch()?;
        layer::unpack(&base.opened, &base.layers, &wanted, scratch.path())?;
        for (name, content) in wanted.files() {
            let file = File::open(disk::host_path(scratch.path(), name)).or_failed(name)?;
            self.store.put_stream(file, Some(*content))?;
        }
        Ok(())
    }

    pub fn base_platform(&self) -> Option<Platform> {
        Some(self.base.as_ref()?.opened.image.platform().clone())
    }

    pub fn has(&self, name: &str) -> bool {
        self.all.resolve(name).is_some()
    }

    /// The text of the file that `name` leads to. Empty if there is none.
    pub fn read(&self, name: &str) -> Result<String> {
        let Some(content) = self.all.resolve(name).and_then(|(_, it)| it.as_file()) else {
            return Ok(String::new());
        };
        self.take_from_base([*content])?;
        Ok(String::from_utf8_lossy(&self.store.read_blob(*content)?).into())
    }

    /// What is known of the file that `name` leads to.
    pub fn facts(&self, name: &str) -> Result<Facts> {
        let Some((real, entry)) = self.all.resolve(name) else {
            return Ok(Facts::default());
        };
        let in_base = self.base.as_ref().and_then(|base| base.files.get(real));
        match (entry.as_file(), in_base.and_then(Entry::as_file)) {
            (Some(content), Some(known)) if known.content == *content => Ok(known.facts.clone()),
            (Some(content), _) => scan_file(real, &self.store.blob_file(*content)?),
            (None, _) => Ok(Facts::default()),
        }
    }

    /// The names directly inside the folder that `folder` leads to, in order.
    pub fn children(&self, folder: &str) -> Vec<String> {
        let Some((real, _)) = self.all.resolve(folder) else {
            return Vec::new();
        };
        let inside = self.all.inside(real).map(|(name, _)| name);
        let children = inside.filter(|name| path::parent(name) == real);
        children.map(|name| path::file_name(name).into()).collect()
    }

    /// The real path of `name` itself, even if it is a link.
    pub fn place_of(&self, name: &str) -> Result<String> {
        let name = path::normalize(name)?;
        let folder = self.all.locate(path::parent(&name));
        let folder = folder.ok_or_else(|| bad_input!("{name} lies in a loop of links"))?;
        let place = path::join(&folder, path::file_name(&name));

        let is_no_folder = |above: &&str| self.all.get(above).is_some_and(|it| !it.is_folder());
        if let Some(file) = path::ancestors(&place).find(is_no_folder) {
            return Err(bad_input!("{name} would lie inside the file {file}"));
        }
        Ok(place)
    }

    /// Sets an entry. As with dpkg, a folder that is there stays, and so does a link to one.
    pub fn put(&mut self, name: &str, entry: Entry) -> Result<()> {
        let mut place = self.place_of(name)?;
        if entry.is_folder() {
            place = self.all.locate(&place).unwrap_or(place);
        }
        let is_over_folder = place == "/" || self.all.get(&place).is_some_and(Entry::is_folder);
        if is_over_folder {
            return match entry.kind {
                Kind::File(_) => Err(bad_input!("{name} is both a file and a folder")),
                _ => Ok(()),
            };
        }
        if entry.is_folder() && self.all.get(&place).is_some() {
            return Err(bad_input!("{name} is both a file and a folder"));
        }
        self.all.insert(place.clone(), entry.clone());
        self.added.insert(place, entry);
        Ok(())
    }

    /// [`Root::put`] for an entry whose file may so far be in the base alone.
    pub fn put_copy(&mut self, name: &str, entry: Entry) -> Result<()> {
        self.take_from_base(entry.as_file().copied())?;
        self.put(name, entry)
    }

    pub fn put_unless_there(&mut self, name: &str, entry: Entry) -> Result<()> {
        if self.all.get(&self.place_of(name)?).is_some() {
            return Ok(());
        }
        self.put(name, entry)
    }

    /// A file that is there keeps its mode and owner, and is not added if it stays the same.
    pub fn write(&mut self, name: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        let mut entry = Entry::file(self.store.put(bytes.as_ref())?, false);
        if let Some(old) = self.all.get(&self.place_of(name)?)
            && old.as_file().is_some()
        {
            if old.kind == entry.kind {
                return Ok(());
            }
            entry.mode = old.mode;
            entry.owner = old.owner;
        }
        self.put(name, entry)
    }
}

pub fn os_release_field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once('='));
    let (_, value) = fields.find(|(key, _)| *key == name)?;
    Some(value.trim_matches(['"', '\'']))
}

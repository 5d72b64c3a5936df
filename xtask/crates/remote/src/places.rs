//! Opens and writes any [`Reference`].

use std::sync::{Arc, OnceLock, Weak};

use dunnage_oci::place::{
    Archive, Layout, LayoutSink, Local, archive_output, save_archive, save_index_archive,
};
use dunnage_oci::{
    ImageName, Index, Manifest, Named, Opened, OpenedIndex, Platform, Reference, Sink, Source,
};
use dunnage_store::{Context, Digest, Error, Result, Store, bad_input, failed, progress};

use crate::docker::{Daemon, Engine};
use crate::registry::Registries;

pub struct Places {
    local: Local,
    registries: Registries,
    platform: Option<Platform>,
    engine: OnceLock<Result<Arc<Engine>>>,
}

fn no_image(folder: &Reference) -> Error {
    bad_input!("a plain folder is no image").hint(format!("for an OCI layout, write oci:{folder}"))
}

/// A destination that is named by a digest takes nothing else.
fn require_digest(to: &Reference, digest: Digest) -> Result<()> {
    match to.name().and_then(|name| name.digest()) {
        Some(named) if named != digest => Err(bad_input!("{to}: the image is {digest}")),
        _ => Ok(()),
    }
}

/// In an archive, a label with a colon is a whole name.
fn require_archive_name(label: Option<&str>) -> Result<()> {
    match label.filter(|label| label.contains(':')) {
        Some(name) => name.parse::<ImageName>().map(drop),
        None => Ok(()),
    }
}

impl Places {
    /// `platform` chooses among the images of an index.
    pub fn new(store: Store, registries: Registries, platform: Option<Platform>) -> Arc<Self> {
        Arc::new_cyclic(|places: &Weak<Self>| {
            let places = places.clone();
            let open_origin = move |origin: &Reference| {
                places
                    .upgrade()
                    .ok_or_else(|| failed!("shutting down"))?
                    .source(origin)
            };
            Self {
                local: Local::new(store, Arc::new(open_origin)),
                registries,
                platform,
                engine: OnceLock::new(),
            }
        })
    }

    pub fn local(&self) -> &Local {
        &self.local
    }

    pub fn engine(&self) -> Result<&Arc<Engine>> {
        self.engine
            .get_or_init(|| Engine::connect().map(Arc::new))
            .as_ref()
            .map_err(Clone::clone)
    }

    /// The engine, if something has needed it and it answered.
    pub fn engine_in_use(&self) -> Option<&Arc<Engine>> {
        self.engine.get()?.as_ref().ok()
    }

    fn daemon(&self, name: &ImageName, platform: Option<&Platform>) -> Result<Daemon> {
        Daemon::new(
            self.engine()?.clone(),
            self.local.clone(),
            &name.to_string(),
            platform,
        )
    }

    fn layout(&self, reference: &Reference) -> Result<Layout> {
        match reference {
            Reference::OciArchive(file, _) | Reference::DockerArchive(file, _) => {
                let origin = Reference::OciArchive(
                    std::path::absolute(file).or_bad_input(file.display())?,
                    None,
                );
                Layout::in_archive(Archive::at(file, self.local.store())?, origin)
            }
            Reference::Layout(folder, _) => Layout::in_folder(folder),
            _ => Err(no_image(reference)),
        }
    }

    /// The place that a reference names, whatever tag it has.
    pub fn source(&self, reference: &Reference) -> Result<Arc<dyn Source>> {
        Ok(match reference {
            Reference::Local(_) => Arc::new(self.local.clone()),
            Reference::Registry(name) => self.registries.repository(name)?,
            Reference::Daemon(name) => Arc::new(self.daemon(name, self.platform.as_ref())?),
            on_disk => Arc::new(self.layout(on_disk)?),
        })
    }

    /// One image. If it is one of several and `--platform` did not choose it, a note says so.
    pub fn open(&self, reference: &Reference) -> Result<Opened> {
        let (opened, index) = self.open_with_index(reference, self.platform.as_ref())?;
        let offered = index.map(|index| index.platforms()).unwrap_or_default();
        if self.platform.is_none() && offered.len() > 1 {
            let taken = opened.image.platform();
            let offered = Vec::from_iter(offered.iter().map(Platform::to_string)).join(", ");
            progress::note(format!(
                "note: of {reference}, this is the image for {taken} alone; \
                 --platform chooses among {offered}"
            ));
        }
        Ok(opened)
    }

    /// [`Places::open`], with another choice among the images of an index.
    pub fn open_for(&self, reference: &Reference, platform: Option<&Platform>) -> Result<Opened> {
        let (opened, _) = self.open_with_index(reference, platform)?;
        Ok(opened)
    }

    /// [`Places::open_for`], and the index that the image was taken from, if there is one. Its other
    /// images are not fetched.
    pub fn open_with_index(
        &self,
        reference: &Reference,
        platform: Option<&Platform>,
    ) -> Result<(Opened, Option<Index>)> {
        let open = || match reference {
            Reference::Daemon(name) => Ok((self.daemon(name, platform)?.open()?, None)),
            _ => {
                let (source, document) = self.document(reference)?;
                let index = Index::parse(&document).ok();
                Ok((Opened::new(source, document, platform)?, index))
            }
        };
        open().map_err(|error: Error| error.within(reference))
    }

    /// The image that `--platform` chooses or, without that, all that the reference names.
    pub fn open_chosen_or_all(&self, reference: &Reference) -> Result<Named> {
        match self.platform {
            Some(_) => self.open(reference).map(Named::Image),
            None => self.open_all(reference),
        }
    }

    /// All that the reference names. Docker, and what it saved, may hold only part of an index, and
    /// then stand for one image.
    pub fn open_all(&self, reference: &Reference) -> Result<Named> {
        if let Reference::Daemon(_) = reference {
            return self.open(reference).map(Named::Image);
        }
        let document = self.document(reference);
        let named = document.and_then(|(source, document)| Named::new(source, document));
        match (named.map_err(|error| error.within(reference))?, reference) {
            (Named::Index(index), Reference::DockerArchive(..)) if !index.is_whole() => {
                self.open(reference).map(Named::Image)
            }
            (named, _) => Ok(named),
        }
    }

    /// The manifest or the index that a reference names, and its place.
    fn document(&self, reference: &Reference) -> Result<(Arc<dyn Source>, Vec<u8>)> {
        Ok(match reference {
            Reference::Local(name) => (Arc::new(self.local.clone()), self.local.document(name)?),
            Reference::Registry(name) => {
                let repository = self.registries.repository(name)?;
                let document = match name.digest() {
                    Some(digest) => repository.manifest(digest)?,
                    None => repository.tagged(name.tag_or_default())?,
                };
                (
                    repository,
                    document.ok_or_else(|| bad_input!("the registry has no such tag or digest"))?,
                )
            }
            Reference::Layout(_, tag)
            | Reference::OciArchive(_, tag)
            | Reference::DockerArchive(_, tag) => {
                let layout = self.layout(reference)?;
                let document = layout.select(tag.as_deref())?;
                (Arc::new(layout), document)
            }
            Reference::Daemon(_) | Reference::Folder(_) => return Err(no_image(reference)),
        })
    }

    /// A registry's repository or a layout, to be written a blob at a time.
    pub fn sink(&self, reference: &Reference) -> Result<Arc<dyn Sink + Send>> {
        Ok(match reference {
            Reference::Registry(name) => self.registries.repository(name)?,
            Reference::Layout(folder, _) => {
                Arc::new(LayoutSink::create(folder)?.taking_spares_from(self.local.store()))
            }
            Reference::Local(_) => Arc::new(self.local.clone()),
            other => {
                return Err(bad_input!(
                    "{other} is neither a registry nor an OCI layout"
                ));
            }
        })
    }

    /// Refuses a destination that is sure to fail. It changes nothing, and asks no registry.
    pub fn check_destination(&self, to: &Reference) -> Result<()> {
        let checked = match to {
            Reference::Local(_) => Ok(()),
            Reference::Registry(_) => self.sink(to).map(drop),
            Reference::Daemon(_) => self.engine().map(drop),
            Reference::Layout(folder, _) => LayoutSink::check(folder),
            Reference::OciArchive(file, name) | Reference::DockerArchive(file, name) => {
                require_archive_name(name.as_deref())?;
                archive_output(file).and_then(|output| output.require_writable())
            }
            Reference::Folder(_) => Err(no_image(to)),
        };
        checked.map_err(|error| error.within(to))
    }

    /// Copies an image with the evidence that is beside it.
    pub fn send(&self, opened: &Opened, to: &Reference) -> Result<()> {
        require_digest(to, opened.image.digest())?;
        self.write(opened, to).map_err(|error| error.within(to))
    }

    /// Copies an index with all that it lists. Docker is given the image for its own platform.
    pub fn send_index(&self, index: &OpenedIndex, to: &Reference) -> Result<()> {
        require_digest(to, index.digest())?;
        self.write_index(index, to)
            .map_err(|error| error.within(to))
    }

    fn write_index(&self, index: &OpenedIndex, to: &Reference) -> Result<()> {
        match to {
            Reference::Local(name) => index.copy_to(&self.local, Some(&name.tagged()?)),
            Reference::Registry(name) => index.copy_to(&*self.sink(to)?, name.tag()),
            Reference::Layout(_, tag) => index.copy_to(&*self.sink(to)?, tag.as_deref()),
            Reference::Daemon(_) => self.write(self.image_for_engine(index)?, to),
            Reference::OciArchive(file, name) | Reference::DockerArchive(file, name) => {
                require_archive_name(name.as_deref())?;
                save_index_archive(index, name.as_deref(), file)
            }
            Reference::Folder(_) => Err(no_image(to)),
        }
    }

    /// The image of an index that Docker would pull. It says which, if there was a choice.
    pub fn image_for_engine<'a>(&self, index: &'a OpenedIndex) -> Result<&'a Opened> {
        if let [only] = &index.images[..] {
            return Ok(only);
        }
        let platform = self.engine()?.platform()?;
        let chosen = index.image_for(Some(&platform))?;
        progress::note(format!("note: Docker gets the image for {platform} alone"));
        Ok(chosen)
    }

    fn write(&self, opened: &Opened, to: &Reference) -> Result<()> {
        match to {
            Reference::Local(name) => opened.copy_to(&self.local, Some(&name.tagged()?)),
            Reference::Registry(name) => opened.copy_to(&*self.sink(to)?, name.tag()),
            Reference::Layout(_, tag) => opened.copy_to(&*self.sink(to)?, tag.as_deref()),
            Reference::Daemon(name) => self.load(opened, Some(name)).map(drop),
            Reference::OciArchive(file, name) | Reference::DockerArchive(file, name) => {
                require_archive_name(name.as_deref())?;
                save_archive(opened, name.as_deref(), file)
            }
            Reference::Folder(_) => Err(no_image(to)),
        }
    }

    /// Has an image in Docker, and returns its ID there.
    pub fn load(&self, opened: &Opened, name: Option<&ImageName>) -> Result<String> {
        let id = self.engine()?.load(opened, name, self.local.store())?;
        Daemon::remember(&self.local, &id, opened).map(|()| id)
    }

    /// Whether opening the image with this ID would be quick, since it was loaded or read before.
    pub fn known_in_docker(&self, id: &str) -> Result<bool> {
        Ok(Daemon::manifest_of(&self.local, id)?.is_some())
    }

    /// Puts evidence that is in the store beside the image at `reference`. Docker and archives cannot take any, and
    /// rely on the store's.
    pub fn attach(&self, evidence: &Manifest, reference: &Reference) -> Result<()> {
        if !matches!(reference, Reference::Registry(_) | Reference::Layout(..)) {
            return Ok(());
        }
        let sink = self.sink(reference)?;
        evidence
            .blobs()
            .try_for_each(|blob| sink.put_blob(blob, &self.local))?;
        sink.put_manifest(evidence, None)
    }
}

//! Opens and writes any [`Reference`].

use std::sync::{Arc, OnceLock, Weak};

use dunnage_oci::place::{Archive, Layout, LayoutSink, Local, archive_output, save_archive};
use dunnage_oci::{ImageName, Manifest, Opened, Platform, Reference, Sink, Source};
use dunnage_store::{Context, Error, Result, Store, bad_input, failed};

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

    fn daemon(&self, name: &ImageName) -> Result<Daemon> {
        Daemon::new(
            self.engine()?.clone(),
            self.local.clone(),
            &name.to_string(),
            self.platform.as_ref(),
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
            Reference::Daemon(name) => Arc::new(self.daemon(name)?),
            on_disk => Arc::new(self.layout(on_disk)?),
        })
    }

    pub fn open(&self, reference: &Reference) -> Result<Opened> {
        self.open_for(reference, self.platform.as_ref())
    }

    /// [`Places::open`], with another choice among the images of an index.
    pub fn open_for(&self, reference: &Reference, platform: Option<&Platform>) -> Result<Opened> {
        self.open_unnamed(reference, platform)
            .map_err(|error| error.within(reference))
    }

    fn open_unnamed(&self, reference: &Reference, platform: Option<&Platform>) -> Result<Opened> {
        let (source, document): (Arc<dyn Source>, _) = match reference {
            Reference::Local(name) => return self.local.open(name),
            Reference::Daemon(name) => return self.daemon(name)?.open(),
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
            Reference::Folder(_) => return Err(no_image(reference)),
        };
        Opened::new(source, document, platform)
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
                if let Some(name) = name.as_deref().filter(|name| name.contains(':')) {
                    name.parse::<ImageName>()?;
                }
                archive_output(file).and_then(|output| output.require_writable())
            }
            Reference::Folder(_) => Err(no_image(to)),
        };
        checked.map_err(|error| error.within(to))
    }

    /// Copies an image with the evidence that is beside it.
    pub fn send(&self, opened: &Opened, to: &Reference) -> Result<()> {
        let digest = opened.image.digest();
        let named_digest = to.name().and_then(|name| name.digest());
        if named_digest.is_some_and(|named| named != digest) {
            return Err(bad_input!("{to}: the image is {digest}"));
        }
        self.write(opened, to).map_err(|error| error.within(to))
    }

    fn write(&self, opened: &Opened, to: &Reference) -> Result<()> {
        match to {
            Reference::Local(name) => opened.copy_to(&self.local, Some(&name.tagged()?)),
            Reference::Registry(name) => opened.copy_to(&*self.sink(to)?, name.tag()),
            Reference::Layout(_, tag) => opened.copy_to(&*self.sink(to)?, tag.as_deref()),
            Reference::Daemon(name) => self.load(opened, Some(name)).map(drop),
            Reference::OciArchive(file, name) | Reference::DockerArchive(file, name) => {
                name.as_deref()
                    .filter(|name| name.contains(':'))
                    .map(str::parse::<ImageName>)
                    .transpose()?;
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

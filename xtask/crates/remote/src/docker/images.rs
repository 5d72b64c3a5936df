//! Streams images into and out of Docker.

use std::fs::File;
use std::io::{self, Write};

use bollard::models::ImageInspect;
use bollard::query_parameters as query;
use bytes::Bytes;
use dunnage_oci::place::{Loading, note_moved_tag, write_archive};
use dunnage_oci::{Image, ImageName, Opened, layer, media};
use dunnage_store::{Result, Store, bad_input, failed, progress};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::{Engine, remote_host};

struct ToEngine(mpsc::Sender<io::Result<Bytes>>);

impl Write for ToEngine {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map(|()| bytes.len())
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Engine {
    pub fn image(&self, name: &str) -> Result<Option<ImageInspect>> {
        self.find(
            "inspect an image",
            self.docker
                .inspect_image(name, None::<query::InspectImageOptions>),
        )
    }

    /// The ID under which Docker has an image: the classic store uses the config's digest, containerd's the manifest's.
    fn id_of(&self, image: &Image) -> Result<Option<String>> {
        for digest in [image.manifest().config.digest, image.digest()] {
            if let Some(found) = self.image(&digest.to_string())? {
                return Ok(found.id);
            }
        }
        Ok(None)
    }

    /// Has the image in Docker, under `name` if one is given, and returns its ID.
    pub fn load(&self, opened: &Opened, name: Option<&ImageName>, store: &Store) -> Result<String> {
        let id = match self.id_of(&opened.image)? {
            Some(id) => id,
            None => {
                let plan = self.plan_load(&opened.image, store)?;
                self.require_loadable(&opened.image, &plan)?;
                self.send(opened, &plan)?;
                self.id_of(&opened.image)?
                    .ok_or_else(|| failed!("Docker accepted the image, but does not have it"))?
            }
        };
        if let Some(name) = name {
            let old = self
                .image(&name.tagged()?)?
                .and_then(|old| old.id?.parse().ok());

            let options = query::TagImageOptions {
                repo: name.repository().map(str::to_owned),
                tag: Some(name.tag_or_default().into()),
            };
            self.wait("tag the image", self.docker.tag_image(&id, Some(options)))?;
            note_moved_tag(&format!("{name} in Docker"), old, id.parse()?);
        }
        Ok(id)
    }

    fn require_loadable(&self, image: &Image, plan: &[Loading]) -> Result<()> {
        if image.platform().os != "linux" {
            return Err(bad_input!("Docker cannot run a {} image", image.platform())
                .hint("`dunnage payload` exports it for a native install"));
        }
        if image
            .layers()
            .iter()
            .zip(plan)
            .any(|(layer, how)| layer.blob.media_type == media::OCI_ZSTD && *how == Loading::AsItIs)
        {
            let version = self.wait("say its version", self.docker.version())?;
            let (api, version) = (
                self.docker.client_version(),
                version.version.unwrap_or_default(),
            );
            if (api.major_version, api.minor_version) < (1, 42)
                && !version.starts_with(|major| ('3'..='9').contains(&major))
            {
                return Err(
                    failed!("zstd layers need Docker 23, and this is Docker {version}")
                        .hint("set compression = \"gzip\""),
                );
            }
        }
        Ok(())
    }

    fn plan_load(&self, image: &Image, store: &Store) -> Result<Vec<Loading>> {
        let Some(present) = self.layers_present(image)? else {
            return Ok(vec![Loading::AsItIs; image.layers().len()]);
        };
        let is_near = remote_host().is_none();
        let how = |(position, layer)| match layer::tar_size(store, layer) {
            _ if position < present => Loading::LeftOut,
            Some(size) if is_near => Loading::Expanded(size),
            _ => Loading::AsItIs,
        };
        Ok(image.layers().iter().enumerate().map(how).collect())
    }

    /// How many of the lowest layers the classic store has, which it will not open. `None` is containerd's store, which
    /// wants every blob as the manifest names it.
    fn layers_present(&self, image: &Image) -> Result<Option<usize>> {
        let count = async {
            let (info, listed) = futures_util::future::try_join(
                self.docker.info(),
                self.docker.list_images(None::<query::ListImagesOptions>),
            )
            .await?;
            if info
                .driver_status
                .iter()
                .flatten()
                .flatten()
                .any(|word| word.contains("containerd.snapshotter"))
            {
                return Ok(None);
            }
            let wanted: Vec<_> = image
                .layers()
                .iter()
                .map(|layer| layer.diff_id.0.to_string())
                .collect();
            let inspected = stream::iter(&listed).map(|other| {
                self.docker
                    .inspect_image(&other.id, None::<query::InspectImageOptions>)
            });
            // An image that was removed meanwhile shares nothing.
            let shared = inspected.buffer_unordered(8).map(|other| {
                let layers = other
                    .ok()
                    .and_then(|other| other.root_fs?.layers)
                    .unwrap_or_default();
                layers
                    .iter()
                    .zip(&wanted)
                    .take_while(|(has, wanted)| has == wanted)
                    .count()
            });
            Ok(Some(
                shared.fold(0, async |most, shared| most.max(shared)).await,
            ))
        };
        self.wait("list its images", count)
    }

    fn send(&self, opened: &Opened, plan: &[Loading]) -> Result<()> {
        let (sender, mut receiver) = mpsc::channel(8);
        std::thread::scope(|scope| {
            let writer = scope.spawn(move || {
                let written = write_archive(opened, None, Some(plan), ToEngine(sender.clone()));
                // Breaks the request, so that Docker does not take half an archive for a whole one.
                let _ = written
                    .as_ref()
                    .map_err(|error| sender.blocking_send(Err(error.clone().into())));
                written.or_else(|error| {
                    if sender.is_closed() && error.message.contains("broken pipe") {
                        Ok(())
                    } else {
                        Err(error)
                    }
                })
            });
            let _spinner = progress::waiting("loading into Docker");
            let archive = stream::poll_fn(move |context| receiver.poll_recv(context));
            let replies = self.docker.import_image_stream(
                query::ImportImageOptions {
                    quiet: true,
                    ..Default::default()
                },
                archive,
                None,
            );
            let loaded = self.wait("load the image", replies.try_for_each(async |_| Ok(())));
            // The request's body is dropped by the event loop, which must turn until the writer has noticed.
            while !writer.is_finished() {
                self.runtime.block_on(async {
                    tokio::time::sleep(std::time::Duration::from_millis(1)).await
                });
            }
            writer.join().expect("writing does not panic").and(loaded)
        })
    }

    pub(super) fn save(&self, id: &str, mut to: &File) -> Result<()> {
        let _spinner = progress::waiting("reading from Docker");
        let pieces = self
            .docker
            .export_image(id, None::<query::ExportImageOptions>);
        self.wait(
            "save the image",
            pieces
                .try_for_each(|piece| std::future::ready(to.write_all(&piece).map_err(Into::into))),
        )
    }
}

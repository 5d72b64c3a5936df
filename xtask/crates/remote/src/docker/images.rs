//! Streams images into and out of Docker.

use std::fs::File;
use std::io::{self, Write};
use std::time::Duration;

use bollard::models::{ImageInspect, SystemInfo};
use bollard::query_parameters as query;
use bytes::Bytes;
use dunnage_oci::place::{Loading, note_moved_tag, write_archive};
use dunnage_oci::{Image, ImageName, Opened, layer, media};
use dunnage_store::{Result, Store, bad_input, failed, progress};
use futures_util::{StreamExt, TryStreamExt, future, stream};
use tokio::sync::mpsc;

use super::Engine;

/// The API of Docker 23, the first that reads zstd layers.
const API_WITH_ZSTD: (usize, usize) = (1, 42);
const PARALLEL_INSPECTIONS: usize = 8;
const PIECES_IN_FLIGHT: usize = 8;

impl Engine {
    pub fn image(&self, name: &str) -> Result<Option<ImageInspect>> {
        let call = self
            .docker
            .inspect_image(name, None::<query::InspectImageOptions>);
        self.find("inspect an image", call)
    }

    /// The classic store knows an image by its config's digest, and containerd's by its manifest's.
    fn id_of(&self, image: &Image) -> Result<Option<String>> {
        for digest in [image.manifest().config.digest, image.digest()] {
            if let Some(found) = self.image(&digest.to_string())? {
                return Ok(found.id);
            }
        }
        Ok(None)
    }

    /// Loads the image unless Docker has it, tags it as `name` if one is given, and returns its ID.
    pub fn load(&self, opened: &Opened, name: Option<&ImageName>, store: &Store) -> Result<String> {
        let id = match self.id_of(&opened.image)? {
            Some(id) => id,
            None => {
                self.send_what_is_missing(opened, store)?;
                self.id_of(&opened.image)?
                    .ok_or_else(|| failed!("Docker accepted the image, but does not have it"))?
            }
        };
        if let Some(name) = name {
            self.tag(&id, name)?;
        }
        Ok(id)
    }

    pub fn tag(&self, id: &str, name: &ImageName) -> Result<()> {
        let old = self.image(&name.tagged()?)?;
        let old_id = old.and_then(|old| old.id?.parse().ok());

        let options = query::TagImageOptions {
            repo: name.repository().map(str::to_owned),
            tag: Some(name.tag_or_default().into()),
        };
        self.wait("tag the image", self.docker.tag_image(id, Some(options)))?;
        note_moved_tag(&format!("{name} in Docker"), old_id, id.parse()?);
        Ok(())
    }

    /// Another client may remove a layer that was left out, before Docker has read the archive.
    /// Then the image is sent again, with that layer.
    fn send_what_is_missing(&self, opened: &Opened, store: &Store) -> Result<()> {
        let mut loading = self.how_to_load(&opened.image, store)?;
        loop {
            self.require_loadable(&opened.image, &loading)?;
            let Err(error) = self.send(opened, &loading) else {
                return Ok(());
            };
            match self.how_to_load(&opened.image, store) {
                Ok(now) if count_left_out(&now) < count_left_out(&loading) => loading = now,
                _ => return Err(error),
            }
        }
    }

    fn require_loadable(&self, image: &Image, loading: &[Loading]) -> Result<()> {
        if image.platform().os != "linux" {
            return Err(bad_input!("Docker cannot run a {} image", image.platform())
                .hint("`dunnage payload` exports it for a native install"));
        }
        for (layer, how) in image.layers().iter().zip(loading) {
            if layer.blob.media_type == media::OCI_ZSTD && *how == Loading::AsItIs {
                return self.require_zstd();
            }
        }
        Ok(())
    }

    fn require_zstd(&self) -> Result<()> {
        let api = self.docker.client_version();
        // Podman reads zstd under an older API.
        if (api.major_version, api.minor_version) >= API_WITH_ZSTD || self.is_podman()? {
            return Ok(());
        }
        let version = self.release()?;
        let error = failed!("zstd layers need Docker 23, and this is Docker {version}");
        Err(error.hint("set compression = \"gzip\""))
    }

    fn how_to_load(&self, image: &Image, store: &Store) -> Result<Vec<Loading>> {
        let info = self.wait("describe itself", self.docker.info())?;
        // These want every blob, as the manifest names it.
        if uses_containerd_store(&info) || self.is_podman()? {
            return Ok(vec![Loading::AsItIs; image.layers().len()]);
        }

        // The classic store does not open the layers that it has. It alone is asked for its images,
        // since containerd's fails to list them while another client removes one.
        let list = self.docker.list_images(None::<query::ListImagesOptions>);
        let listed = self.wait("list its images", list)?;
        let ids = listed.iter().map(|other| other.id.as_str());
        let present = self.runtime.block_on(self.most_layers_shared(image, ids));
        let is_local = self.remote_host().is_none();
        let how = |(position, layer)| match layer::tar_size(store, layer) {
            _ if position < present => Loading::LeftOut,
            Some(size) if is_local => Loading::Expanded(size),
            _ => Loading::AsItIs,
        };
        Ok(image.layers().iter().enumerate().map(how).collect())
    }

    /// The most layers, counted from the bottom, that `image` shares with one of the images `ids`.
    async fn most_layers_shared(&self, image: &Image, ids: impl Iterator<Item = &str>) -> usize {
        let wanted: Vec<_> = image
            .layers()
            .iter()
            .map(|layer| layer.diff_id.0.to_string())
            .collect();
        let inspect = |id| {
            self.docker
                .inspect_image(id, None::<query::InspectImageOptions>)
        };
        let mut others = stream::iter(ids)
            .map(inspect)
            .buffer_unordered(PARALLEL_INSPECTIONS);

        let mut most = 0;
        while let Some(other) = others.next().await {
            // An image that was removed meanwhile shares nothing.
            let layers = other.ok().and_then(|other| other.root_fs?.layers);
            let pairs = layers.iter().flatten().zip(&wanted);
            most = most.max(pairs.take_while(|(has, wanted)| has == wanted).count());
        }
        most
    }

    fn send(&self, opened: &Opened, loading: &[Loading]) -> Result<()> {
        let (sender, mut receiver) = mpsc::channel(PIECES_IN_FLIGHT);
        std::thread::scope(|scope| {
            let writer = scope.spawn(move || write_to_engine(opened, loading, sender));

            let _spinner = progress::waiting("loading into Docker");
            let archive = stream::poll_fn(move |context| receiver.poll_recv(context));
            let options = query::ImportImageOptions {
                quiet: true,
                ..Default::default()
            };
            let replies = self.docker.import_image_stream(options, archive, None);
            let loaded = self.wait("load the image", replies.try_for_each(async |_| Ok(())));

            // The event loop drops the request's body, so it must turn until the writer notices.
            self.runtime.block_on(async {
                while !writer.is_finished() {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            });
            writer.join().expect("writing does not panic")?;
            loaded
        })
    }

    pub(super) fn save(&self, id: &str, mut to: &File) -> Result<()> {
        let _spinner = progress::waiting("reading from Docker");
        let pieces = self
            .docker
            .export_image(id, None::<query::ExportImageOptions>);
        let write = |piece: Bytes| future::ready(to.write_all(&piece).map_err(Into::into));
        self.wait("save the image", pieces.try_for_each(write))
    }
}

fn count_left_out(loading: &[Loading]) -> usize {
    let is_left_out = |how: &&Loading| **how == Loading::LeftOut;
    loading.iter().filter(is_left_out).count()
}

fn uses_containerd_store(info: &SystemInfo) -> bool {
    let mut words = info.driver_status.iter().flatten().flatten();
    words.any(|word| word.contains("containerd.snapshotter"))
}

type Sender = mpsc::Sender<io::Result<Bytes>>;

/// The body of a request to load an image.
struct ToEngine {
    sender: Sender,
    engine_hung_up: bool,
}

impl Write for ToEngine {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = Bytes::copy_from_slice(bytes);
        if self.sender.blocking_send(Ok(piece)).is_err() {
            self.engine_hung_up = true;
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Fails only if the image cannot be read. If the engine stops listening, its answer says why.
fn write_to_engine(opened: &Opened, loading: &[Loading], sender: Sender) -> Result<()> {
    let mut body = ToEngine {
        sender,
        engine_hung_up: false,
    };
    match write_archive(opened, None, Some(loading), &mut body) {
        Err(error) if !body.engine_hung_up => {
            // Breaks the request, so that Docker does not take half an archive for a whole one.
            let _ = body.sender.blocking_send(Err(error.clone().into()));
            Err(error)
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use dunnage_testkit::images::Workbench;

    use super::*;

    #[test]
    fn an_unreadable_image_is_the_writer_s_error_and_a_hang_up_is_not() {
        let bench = Workbench::new();
        let mut opened = bench.image(&[1]);
        let (sender, receiver) = mpsc::channel(1);
        drop(receiver);
        write_to_engine(&opened, &[], sender).unwrap();

        let empty = Workbench::new();
        opened.source = std::sync::Arc::new(empty.local.clone());
        let (sender, mut receiver) = mpsc::channel(1000);
        write_to_engine(&opened, &[], sender).unwrap_err();
        let last = std::iter::from_fn(|| receiver.blocking_recv()).last();
        assert!(last.unwrap().is_err(), "the request is broken");
    }
}

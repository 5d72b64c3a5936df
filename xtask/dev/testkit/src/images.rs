//! Small images and evidence in a temporary store.

use std::io::Write;
use std::sync::Arc;

use dunnage_oci::place::Local;
use dunnage_oci::{
    Descriptor, Draft, Evidence, Layer, Manifest, Opened, Platform, Sink, Source, media,
};
use dunnage_store::{Content, DiffId, Digest, Result, Store, failed};

pub const NOTE: &str = "application/vnd.example.note";

/// A store to make images in.
pub struct Workbench {
    pub folder: tempfile::TempDir,
    pub local: Local,
}

impl Workbench {
    #[expect(clippy::new_without_default, reason = "it makes a folder")]
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("store")).unwrap();
        Self {
            local: Local::new(store, Arc::new(|_| Err(failed!("no origin")))),
            folder,
        }
    }

    pub fn blob(&self, bytes: &[u8]) -> Content {
        self.local.store().put(bytes).unwrap()
    }

    /// An image with a layer for each size, which holds one file of that many bytes.
    pub fn image(&self, sizes: &[usize]) -> Opened {
        let mut draft = Draft::scratch(&Platform::host());
        for &size in sizes {
            draft.push_layer(self.layer(size), "test").unwrap();
        }
        Opened {
            image: draft.finish(self.local.store()).unwrap(),
            source: Arc::new(self.local.clone()),
        }
    }

    fn layer(&self, size: usize) -> Layer {
        let mut header = tar::Header::new_ustar();
        header.set_size(size as u64);
        header.set_mode(0o644);
        let mut tar = tar::Builder::new(Vec::new());
        tar.append_data(&mut header, format!("file-{size}"), &noise(size)[..])
            .unwrap();
        let tar = tar.into_inner().unwrap();

        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
        gzip.write_all(&tar).unwrap();
        Layer {
            blob: Descriptor::new(media::OCI_GZIP, self.blob(&gzip.finish().unwrap())),
            diff_id: DiffId(Digest::of(tar)),
        }
    }

    /// Evidence that is attached in the store.
    pub fn note(&self, subject: &Manifest, text: &str) -> Manifest {
        self.evidence(subject, NOTE, text.as_bytes())
    }

    /// [`Workbench::note`] of any artifact type.
    pub fn evidence(&self, subject: &Manifest, artifact_type: &str, body: &[u8]) -> Manifest {
        let blobs = [Descriptor::new(artifact_type, self.blob(body))];
        let store = self.local.store();
        let evidence =
            Evidence::new(store, subject, artifact_type, &blobs, &Default::default()).unwrap();
        self.local.put_manifest(&evidence.manifest, None).unwrap();
        evidence.manifest
    }

    pub fn attach(&self, manifest: &Manifest, to: &dyn Sink) -> Result<()> {
        for blob in manifest.blobs() {
            to.put_blob(blob, &self.local)?;
        }
        to.put_manifest(manifest, None)
    }
}

/// Bytes in which any shift or swap shows.
pub fn noise(size: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size + 4099);
    let block: Vec<u8> = (0..4091_usize).map(|at| (at * at / 7) as u8).collect();
    while bytes.len() < size {
        bytes.extend_from_slice(&(size + bytes.len()).to_le_bytes());
        bytes.extend_from_slice(&block);
    }
    bytes.truncate(size);
    bytes
}

/// Requires an error whose fault, message and hint hold all of `words`, and returns that text.
#[track_caller]
pub fn assert_says<T>(result: Result<T>, words: &[&str]) -> String {
    let error = result.err().expect("this should have failed");
    let said = format!(
        "{:?}: {error}; hint: {}",
        error.fault,
        error.hint.as_deref().unwrap_or("none")
    );
    assert!(words.iter().all(|word| said.contains(word)), "{said}");
    said
}

/// What a note says.
pub fn text_of(note: &Evidence, source: &dyn Source) -> String {
    let bytes = source.read(note.manifest.layers[0].content(), u64::MAX);
    String::from_utf8(bytes.unwrap()).unwrap()
}

//! Small images and evidence in a temporary store.

use std::sync::Arc;

use dunnage_oci::place::Local;
use dunnage_oci::{Descriptor, Draft, Evidence, Layer, Manifest, Opened, Platform, Sink, media};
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
            let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
            header.set_size(size as u64);
            header.set_mode(0o644);
            tar.append_data(&mut header, format!("file-{size}"), &noise(size)[..])
                .unwrap();
            let tar = tar.into_inner().unwrap();
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
            std::io::Write::write_all(&mut gzip, &tar).unwrap();
            let blob = Descriptor::new(media::OCI_GZIP, self.blob(&gzip.finish().unwrap()));
            draft
                .push_layer(
                    Layer {
                        blob,
                        diff_id: DiffId(Digest::of(tar)),
                    },
                    "test",
                )
                .unwrap();
        }
        Opened {
            image: draft.finish(self.local.store()).unwrap(),
            source: Arc::new(self.local.clone()),
        }
    }

    /// Evidence that is attached in the store.
    pub fn note(&self, subject: &Manifest, text: &str) -> Manifest {
        let blob = Descriptor::new(NOTE, self.blob(text.as_bytes()));
        let evidence = Evidence::new(
            self.local.store(),
            subject,
            NOTE,
            &[blob],
            &Default::default(),
        )
        .unwrap();
        self.local.put_manifest(&evidence.manifest, None).unwrap();
        evidence.manifest
    }

    pub fn attach(&self, manifest: &Manifest, to: &dyn Sink) -> Result<()> {
        manifest
            .blobs()
            .try_for_each(|blob| to.put_blob(blob, &self.local))?;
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

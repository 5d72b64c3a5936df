//! Downloads, the registry client and signatures: against real peers, and against servers that misbehave by script.

mod authentication;
mod downloads;
mod model;
mod peers;
mod pulling;
mod pushing;
mod referrers;
mod server;
mod signatures;

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use dunnage_oci::place::Local;
use dunnage_oci::{
    BlobReader, Descriptor, Draft, Evidence, Layer, Manifest, Opened, Platform, Sink, media,
};
use dunnage_ship::http::Patience;
use dunnage_ship::registry::{Registries, Repository, Settings};
use dunnage_store::{Content, Context, DiffId, Digest, Result, Store, failed};

const QUICK: Patience = Patience {
    silence: Duration::from_secs(20),
    pause: Duration::from_millis(1),
};
/// For servers that go quiet.
const IMPATIENT: Patience = Patience {
    silence: Duration::from_millis(700),
    ..QUICK
};
const NOTE: &str = "application/vnd.example.note";
const MIB: usize = 1 << 20;

/// A store to make images in.
struct Bench {
    folder: tempfile::TempDir,
    local: Local,
}

impl Bench {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&folder.path().join("store")).unwrap();
        Self {
            local: Local::new(store, Arc::new(|_| Err(failed!("no origin")))),
            folder,
        }
    }

    fn blob(&self, bytes: &[u8]) -> Content {
        self.local.store().put(bytes).unwrap()
    }

    /// An image with a layer for each size, which holds one file of that many bytes.
    fn image(&self, sizes: &[usize]) -> Opened {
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
    fn note(&self, subject: &Manifest, text: &str) -> Manifest {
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

    fn attach(&self, manifest: &Manifest, to: &Repository) -> Result<()> {
        manifest
            .blobs()
            .try_for_each(|blob| to.put_blob(blob, &self.local))?;
        to.put_manifest(manifest, None)
    }
}

/// Bytes in which any shift or swap shows.
fn noise(size: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size + 4099);
    let block: Vec<u8> = (0..4091_usize).map(|at| (at * at / 7) as u8).collect();
    while bytes.len() < size {
        bytes.extend_from_slice(&(size + bytes.len()).to_le_bytes());
        bytes.extend_from_slice(&block);
    }
    bytes.truncate(size);
    bytes
}

fn settings() -> Settings {
    Settings {
        patience: QUICK,
        ..Settings::default()
    }
}

/// A repository as a new process would see it.
fn repository(host: &str, name: &str) -> Arc<Repository> {
    repository_with(settings(), host, name)
}

fn repository_with(settings: Settings, host: &str, name: &str) -> Arc<Repository> {
    Registries::with(settings)
        .repository(&format!("{host}/{name}"))
        .unwrap()
}

fn read_all(reader: Result<BlobReader>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader?.read_to_end(&mut bytes).or_failed("reading")?;
    Ok(bytes)
}

#[track_caller]
fn assert_says<T>(result: Result<T>, words: &[&str]) -> String {
    let error = result.err().expect("this should have failed");
    let said = format!(
        "{:?}: {error}; hint: {}",
        error.fault,
        error.hint.as_deref().unwrap_or("none")
    );
    assert!(words.iter().all(|word| said.contains(word)), "{said}");
    said
}

//! Downloads and the registry client: against real peers, and against servers that misbehave by
//! script.

mod authentication;
mod downloads;
mod fallback;
mod model;
mod peers;
mod pulling;
mod pushing;
mod referrers;
mod server;

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use dunnage_oci::{BlobReader, Opened, Source};
use dunnage_remote::http::Patience;
use dunnage_remote::registry::{Registries, Repository, Settings};
use dunnage_store::{Context, Result};
use dunnage_testkit::images::{NOTE, Workbench, assert_says, noise};

const QUICK: Patience = Patience {
    silence: Duration::from_secs(20),
    pause: Duration::from_millis(1),
};
/// For servers that go quiet.
const IMPATIENT: Patience = Patience {
    silence: Duration::from_millis(700),
    ..QUICK
};

const MIB: usize = 1 << 20;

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
        .repository(&format!("{host}/{name}").parse().unwrap())
        .unwrap()
}

fn push_v1(image: &Opened, host: &str, name: &str) -> Result<()> {
    image.copy_to(&*repository(host, name), Some("v1"))
}

fn open_v1(repository: Arc<Repository>) -> Opened {
    let manifest = repository.tagged("v1").unwrap().unwrap();
    Opened::new(repository, manifest, None).unwrap()
}

/// A repository that waits for a silent server as little as [`IMPATIENT`] does.
fn impatient_repository(host: &str) -> Arc<Repository> {
    let settings = Settings {
        patience: IMPATIENT,
        ..settings()
    };
    repository_with(settings, host, "app")
}

fn read_all(reader: Result<BlobReader>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader?.read_to_end(&mut bytes).or_failed("reading")?;
    Ok(bytes)
}

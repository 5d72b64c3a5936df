//! A client of the OCI distribution API.

mod challenge;
mod credentials;
mod fallback;
mod host;
mod name;
mod pages;
mod referrers;
mod repository;
mod session;
mod token;
mod upload;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dunnage_store::Result;

use crate::http::Patience;
use host::Host;
use name::Name;
pub use repository::Repository;

/// Everything that the client takes from outside.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Each `HOST[:PORT]` that is spoken to without TLS. Loopback needs no entry.
    pub plain_http_hosts: Vec<String>,
    /// Files in the form of Docker's `config.json`. The first that knows a registry is used.
    pub credential_files: Vec<PathBuf>,
    /// Folders in the form of `/etc/docker/certs.d`.
    pub certificate_folders: Vec<PathBuf>,
    pub patience: Patience,
}

impl Settings {
    /// The places where Docker and Podman keep credentials and certificates.
    pub fn from_environment(plain_http_hosts: Vec<String>) -> Self {
        let at_home = |path| Some(path_in("HOME")?.join(path));
        let docker = path_in("DOCKER_CONFIG").or_else(|| at_home(".docker"));
        let config = path_in("XDG_CONFIG_HOME").or_else(|| at_home(".config"));

        let credential_files = [
            path_in("REGISTRY_AUTH_FILE"),
            docker.map(|folder| folder.join("config.json")),
            path_in("XDG_RUNTIME_DIR").map(|folder| folder.join("containers/auth.json")),
            config
                .as_ref()
                .map(|folder| folder.join("containers/auth.json")),
        ];
        let certificate_folders = [
            Some("/etc/docker/certs.d".into()),
            Some("/etc/containers/certs.d".into()),
            config.map(|folder| folder.join("containers/certs.d")),
        ];
        Self {
            plain_http_hosts,
            credential_files: credential_files.into_iter().flatten().collect(),
            certificate_folders: certificate_folders.into_iter().flatten().collect(),
            patience: Patience::default(),
        }
    }
}

fn path_in(variable: &str) -> Option<PathBuf> {
    let value = std::env::var_os(variable)?;
    (!value.is_empty()).then(|| value.into())
}

/// Hands out repositories, which share connections and tokens. Nothing is read or sent until one is
/// used.
pub struct Registries {
    settings: Arc<Settings>,
    hosts: Mutex<HashMap<String, Arc<Host>>>,
    repositories: Mutex<HashMap<Name, Arc<Repository>>>,
}

impl Registries {
    pub fn new(plain_http_hosts: Vec<String>) -> Self {
        Self::with(Settings::from_environment(plain_http_hosts))
    }

    pub fn with(settings: Settings) -> Self {
        Self {
            settings: Arc::new(settings),
            hosts: Mutex::default(),
            repositories: Mutex::default(),
        }
    }

    /// The repository of `[HOST/]NAME[:TAG][@DIGEST]`.
    pub fn repository(&self, name: &dunnage_oci::ImageName) -> Result<Arc<Repository>> {
        let name = Name::of(name)?;
        let new_host = || Arc::new(Host::new(name.host.clone(), self.settings.clone()));
        let host = lock(&self.hosts)
            .entry(name.host.clone())
            .or_insert_with(new_host)
            .clone();
        let new_repository = || Arc::new(Repository::new(host, name.clone()));
        Ok(lock(&self.repositories)
            .entry(name.clone())
            .or_insert_with(new_repository)
            .clone())
    }
}

/// Every lock here guards a cache, which a panic cannot leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! The Docker engine, through bollard. Callers never see a future.

mod container;
mod images;
mod service;
mod source;
mod trial;

use std::sync::OnceLock;
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error as DockerError;
use bollard::models::SystemVersion;
use dunnage_oci::Platform;
use dunnage_store::{Context, Result, failed};

pub use container::Container;
pub use service::{Answer, defer_interrupts};
pub(crate) use source::Daemon;
pub use trial::{Setting, Trial};

/// Loading or saving an image of many gigabytes is one request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2 * 3600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

const DEFAULT_ADDRESS: &str = "unix:///var/run/docker.sock";
const PODMAN: &str = "Podman Engine";

/// bollard quotes an address that it cannot use, with any login in it.
fn without_login(error: DockerError) -> DockerError {
    match error {
        DockerError::UnsupportedURISchemeError { uri } => {
            let url = reqwest::Url::parse(&uri);
            let uri = url.map_or("DOCKER_HOST".into(), |url| crate::http::shown(&url));
            DockerError::UnsupportedURISchemeError { uri }
        }
        other => other,
    }
}

pub struct Engine {
    runtime: tokio::runtime::Runtime,
    pub docker: Docker,
    /// As in `DOCKER_HOST`.
    address: String,
    version: OnceLock<Result<SystemVersion>>,
}

impl Engine {
    /// The engine of `DOCKER_HOST` or of the current context.
    pub fn connect() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .or_failed("cannot start")?;
        let address =
            bollard::context::resolve_host(DEFAULT_ADDRESS).or_failed("cannot find Docker")?;
        let connected = runtime.block_on(async {
            let docker = Docker::connect_with_host(&address)?;
            docker
                .with_timeout(CONNECT_TIMEOUT)
                .negotiate_version()
                .await
        });
        let docker = connected
            .map_err(without_login)
            .or_failed("cannot reach Docker")
            .map_err(|error| error.hint("start the engine, or set DOCKER_HOST"))?;
        Ok(Self {
            runtime,
            docker: docker.with_timeout(REQUEST_TIMEOUT),
            address,
            version: OnceLock::new(),
        })
    }

    /// The machine of an engine that is reached over TCP.
    pub fn remote_host(&self) -> Option<String> {
        let url = reqwest::Url::parse(&self.address).ok()?;
        url.host_str().map(str::to_owned)
    }

    /// The value of `DOCKER_HOST` by which another program reaches this engine.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn version(&self) -> Result<&SystemVersion> {
        let ask = || self.wait("say its version", self.docker.version());
        self.version.get_or_init(ask).as_ref().map_err(Clone::clone)
    }

    /// What its containers run on without an emulator.
    pub fn platform(&self) -> Result<Platform> {
        let version = self.version()?;
        let named = version.os.as_deref().zip(version.arch.as_deref());
        Ok(named.map_or_else(Platform::host, |(os, arch)| Platform::new(os, arch)))
    }

    /// Such as `28.5.2`.
    pub fn release(&self) -> Result<&str> {
        Ok(self.version()?.version.as_deref().unwrap_or_default())
    }

    /// Podman answers Docker's API, with some differences.
    pub fn is_podman(&self) -> Result<bool> {
        let mut components = self.version()?.components.iter().flatten();
        Ok(components.any(|component| component.name == PODMAN))
    }

    /// Blocks on a call. `what` completes "Docker cannot".
    pub fn wait<T>(
        &self,
        what: &str,
        call: impl Future<Output = Result<T, DockerError>>,
    ) -> Result<T> {
        self.runtime
            .block_on(call)
            .or_failed(format_args!("Docker cannot {what}"))
    }

    /// [`Engine::wait`] for something that may not exist.
    pub fn find<T>(
        &self,
        what: &str,
        call: impl Future<Output = Result<T, DockerError>>,
    ) -> Result<Option<T>> {
        self.wait(what, async {
            match call.await {
                Err(DockerError::DockerResponseServerError {
                    status_code: 404, ..
                }) => Ok(None),
                other => other.map(Some),
            }
        })
    }

    /// Tells this engine from any other.
    pub fn id(&self) -> Result<String> {
        let info = self.wait("describe itself", self.docker.info())?;
        if self.is_podman()? {
            // It makes up another ID each time that it is asked.
            let host = info.name.unwrap_or_default();
            let storage = info.docker_root_dir.unwrap_or_default();
            return Ok(format!("podman {host}:{storage}"));
        }
        info.id.ok_or_else(|| failed!("Docker has no ID"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_cannot_be_used_is_shown_without_its_login() {
        let uri = "ssh://ann:hunter2@example.com/?key=hunter2".into();
        let said = without_login(DockerError::UnsupportedURISchemeError { uri }).to_string();
        assert!(said.ends_with("ssh://example.com/"), "{said}");
    }
}

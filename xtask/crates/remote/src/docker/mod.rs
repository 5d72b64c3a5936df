//! The Docker engine, through bollard. Callers never see a future.

mod container;
mod images;
mod source;

use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error as DockerError;
use dunnage_store::{Context, Result, failed};

pub use container::defer_interrupts;
pub use container::{Answer, Container, Setting, Trial};
pub(crate) use source::Daemon;

/// Loading or saving an image of many gigabytes is one request.
const PATIENCE: Duration = Duration::from_secs(2 * 3600);

/// The machine of an engine that is reached over TCP.
fn remote_host() -> Option<String> {
    Some(
        reqwest::Url::parse(&std::env::var("DOCKER_HOST").ok()?)
            .ok()?
            .host_str()?
            .to_owned(),
    )
}

pub struct Engine {
    runtime: tokio::runtime::Runtime,
    pub docker: Docker,
}

impl Engine {
    /// The engine of `DOCKER_HOST` or of the current context.
    pub fn connect() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .or_failed("cannot start")?;
        let connected = runtime.block_on(async {
            Docker::connect_with_defaults()?
                .with_timeout(Duration::from_secs(20))
                .negotiate_version()
                .await
        });
        let docker = connected
            .or_failed("cannot reach Docker")
            .map_err(|error| error.hint("start the engine, or set DOCKER_HOST"))?;
        Ok(Self {
            runtime,
            docker: docker.with_timeout(PATIENCE),
        })
    }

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
        self.wait("describe itself", self.docker.info())?
            .id
            .ok_or_else(|| failed!("Docker has no ID"))
    }
}

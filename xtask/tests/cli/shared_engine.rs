//! The Docker engine that the tests share, and a relay that stands between it and dunnage.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::Command;
use std::thread;

use crate::support::{Project, unique};

/// Whether a test that needs a Docker engine can go on.
pub fn have_docker() -> bool {
    let version = Command::new("docker").arg("version").output();
    let answers = version.is_ok_and(|output| output.status.success());
    dunnage_testkit::require("a Docker engine", answers)
}

/// One test's turn to load and remove images. Tests take turns because their images share layers,
/// and containerd's store can fail to start an image while another with those layers is removed.
///
/// When dropped, it removes the containers, networks and images whose names begin with its own.
pub struct Turn {
    pub name: String,
    _lock: File,
}

impl Turn {
    /// Waits until no other test has a turn.
    pub fn take() -> Self {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("engine.lock");
        let lock = File::create(path).unwrap();
        lock.lock().unwrap();
        Self {
            name: format!("dunnage-test-{}", unique()),
            _lock: lock,
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let name = &self.name;
        Project::new().try_sh(&format!(
            "docker ps -aq --filter name={name} | xargs -r docker rm -fv
            docker network ls -q --filter name={name} | xargs -r docker network rm
            docker images --format '{{{{.Repository}}}}:{{{{.Tag}}}}' '{name}*' |
                xargs -r docker rmi"
        ));
    }
}

/// Starts a [`relay`] on a socket beside `project`, and returns its address for `DOCKER_HOST`.
pub fn watch_changes(project: &Project, on_change: impl Fn() + Clone + Send + 'static) -> String {
    let socket = project.outside("relay.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            relay(client.try_clone().unwrap(), client, on_change.clone());
        }
    });
    format!("unix://{}", socket.display())
}

/// Passes one connection on to the engine. It calls `on_change` after the first piece of each
/// request that changes something, and holds back the rest until that returns.
pub fn relay(
    mut requests: impl Read + Send + 'static,
    mut replies: impl Write + Send + 'static,
    on_change: impl Fn() + Send + 'static,
) {
    let address = std::env::var("DOCKER_HOST").unwrap_or("unix:///var/run/docker.sock".into());
    let mut to_engine = UnixStream::connect(address.trim_start_matches("unix://")).unwrap();
    let mut from_engine = to_engine.try_clone().unwrap();
    thread::spawn(move || std::io::copy(&mut from_engine, &mut replies));
    thread::spawn(move || {
        let mut buffer = [0; 65536];
        while let Ok(count @ 1..) = requests.read(&mut buffer) {
            let _ = to_engine.write_all(&buffer[..count]);
            if buffer.starts_with(b"POST /") || buffer.starts_with(b"DELETE /") {
                on_change();
            }
        }
    });
}

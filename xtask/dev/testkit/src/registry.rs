//! Real registries on loopback, and the tools that tests use beside them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

pub use crate::cosign::Cosign;
pub use crate::relay::{CountingProxy, Traffic};
use crate::{have, run};

pub const USER: &str = "tester";
pub const PASSWORD: &str = "correct horse";
const PASSWORD_AS_BCRYPT: &str = "$2b$04$abcdefghijklmnopqrstuujydOTSfIH/d5oUHpsygqV5X9xJLQc6e";

const START_LIMIT: Duration = Duration::from_secs(60);

/// A registry on a free port, stopped when dropped. Each constructor gives `None` if its program is
/// missing.
pub struct Registry {
    /// `127.0.0.1:PORT`
    pub host: String,
    process: Child,
    folder: TempDir,
}

impl Registry {
    /// `crane registry serve`, which keeps blobs in memory and shares them between repositories.
    pub fn crane() -> Option<Self> {
        have("crane").then(|| {
            let mut command = Command::new("crane");
            Self::start(
                command.args(["registry", "serve", "--address", "127.0.0.1:0"]),
                temporary(),
                "serving on port ",
            )
        })
    }

    /// Distribution, the reference registry. It checks manifests, mounts blobs, and has no
    /// referrers API.
    pub fn distribution() -> Option<Self> {
        have("docker-registry").then(|| Self::distribution_with(temporary(), ""))
    }

    /// Distribution behind TLS, under [`Registry::authority`], for [`USER`] with [`PASSWORD`]
    /// alone.
    pub fn secured() -> Option<Self> {
        if !have("docker-registry") || !have("openssl") {
            return None;
        }
        let folder = temporary();
        make_certificate(folder.path(), "ca", "");
        make_certificate(
            folder.path(),
            "server",
            "-CA ca.crt -CAkey ca.key \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        );
        let users = format!("{USER}:{PASSWORD_AS_BCRYPT}\n");
        fs::write(folder.path().join("users"), users).unwrap();

        let more = "  tls: {certificate: server.crt, key: server.key}\n\
                    auth: {htpasswd: {realm: test, path: users}}\n";
        Some(Self::distribution_with(folder, more))
    }

    fn distribution_with(folder: TempDir, more: &str) -> Self {
        let storage = format!(
            "storage: {{filesystem: {{rootdirectory: {:?}}}}}",
            folder.path().join("data")
        );
        let config = format!("version: 0.1\n{storage}\nhttp:\n  addr: 127.0.0.1:0\n{more}");
        fs::write(folder.path().join("config.yml"), config).unwrap();
        let mut command = Command::new("docker-registry");
        Self::start(
            command.args(["serve", "config.yml"]),
            folder,
            "listening on 127.0.0.1:",
        )
    }

    /// Waits until the program logs its port, after the words `before_port`.
    fn start(command: &mut Command, folder: TempDir, before_port: &str) -> Self {
        let log = folder.path().join("log");
        let process = command
            .current_dir(&folder)
            .stdout(Stdio::null())
            .stderr(File::create(&log).unwrap())
            .spawn();
        let mut registry = Self {
            host: String::new(),
            process: process.unwrap(),
            folder,
        };
        let started = Instant::now();
        loop {
            let said = fs::read_to_string(&log).unwrap();
            let port = said
                .split_once(before_port)
                .and_then(|(_, rest)| rest.split_once(|c: char| !c.is_ascii_digit()));
            if let Some((port, _)) = port {
                registry.host = format!("127.0.0.1:{port}");
                return registry;
            }
            let is_running = registry.process.try_wait().unwrap().is_none();
            assert!(
                is_running && started.elapsed() < START_LIMIT,
                "{command:?} did not start:\n{said}"
            );
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Makes a [`Registry::distribution`] lose the blob with these hexadecimal digits.
    pub fn lose(&self, hex: &str) {
        let blob = format!("data/docker/registry/v2/blobs/sha256/{}/{hex}", &hex[..2]);
        fs::remove_dir_all(self.folder.path().join(blob)).unwrap();
    }

    /// The certificate to trust, for a [`Registry::secured`].
    pub fn authority(&self) -> PathBuf {
        self.folder.path().join("ca.crt")
    }

    /// Writes `config.json` into a folder, as `docker login` would.
    pub fn log_in(&self, folder: &Path, password: &str) -> PathBuf {
        let login = format!(r#"{{"username": "{USER}", "password": "{password}"}}"#);
        let config = format!(r#"{{"auths": {{"{}": {login}}}}}"#, self.host);
        let file = folder.join("config.json");
        fs::create_dir_all(folder).unwrap();
        fs::write(&file, config).unwrap();
        file
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn temporary() -> TempDir {
    tempfile::tempdir().unwrap()
}

/// Writes `NAME.key` and `NAME.crt`.
fn make_certificate(folder: &Path, name: &str, more: &str) {
    let arguments = format!(
        "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
         -subj /CN={name} -keyout {name}.key -out {name}.crt {more}"
    );
    run(Command::new("openssl")
        .args(arguments.split_whitespace())
        .current_dir(folder));
}

//! Real registries on loopback, a relay that counts bytes, and cosign kept away from every public service.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::{have, run};

pub const USER: &str = "tester";
pub const PASSWORD: &str = "correct horse";
const PASSWORD_AS_BCRYPT: &str = "$2b$04$abcdefghijklmnopqrstuujydOTSfIH/d5oUHpsygqV5X9xJLQc6e";

/// A registry on a free port, stopped when dropped. Each constructor gives `None` if its program is missing.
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

    /// Distribution, the reference registry. It checks manifests, mounts blobs, and has no referrers API.
    pub fn distribution() -> Option<Self> {
        have("docker-registry").then(|| Self::distribution_with(temporary(), ""))
    }

    /// Distribution behind TLS, under [`Registry::authority`], for [`USER`] with [`PASSWORD`] alone.
    pub fn secured() -> Option<Self> {
        (have("docker-registry") && have("openssl")).then(|| {
            let folder = temporary();
            let certify = |name: &str, more: &str| {
                let new = "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
                let arguments = format!("{new} -subj /CN={name} -keyout {name}.key -out {name}.crt {more}");
                run(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&folder));
            };
            certify("ca", "");
            certify(
                "server",
                "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
            );
            fs::write(folder.path().join("users"), format!("{USER}:{PASSWORD_AS_BCRYPT}\n")).unwrap();
            let more =
                "  tls: {certificate: server.crt, key: server.key}\nauth: {htpasswd: {realm: test, path: users}}\n";
            Self::distribution_with(folder, more)
        })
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
                is_running && started.elapsed() < Duration::from_secs(60),
                "{command:?} did not start:\n{said}"
            );
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// The certificate to trust, for a [`Registry::secured`].
    pub fn authority(&self) -> PathBuf {
        self.folder.path().join("ca.crt")
    }

    /// Writes `config.json` into a folder, as `docker login` would.
    pub fn log_in(&self, folder: &Path, password: &str) -> PathBuf {
        let (host, file) = (&self.host, folder.join("config.json"));
        fs::create_dir_all(folder).unwrap();
        fs::write(
            &file,
            format!(
                r#"{{"auths": {{"{host}": {{"username": "{USER}", "password": "{password}"}}}}}}"#
            ),
        )
        .unwrap();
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

/// A TCP relay to a server. Use its `host` in place of the server's.
pub struct CountingProxy {
    pub host: String,
    meter: Arc<Mutex<Meter>>,
}

/// Bytes to and from the server, headers included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub up: u64,
    pub down: u64,
}

#[derive(Default)]
struct Meter {
    traffic: Traffic,
    cut_at: Option<u64>,
}

impl CountingProxy {
    pub fn to(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            host: listener.local_addr().unwrap().to_string(),
            meter: Arc::default(),
        };
        let (server, meter) = (server.to_owned(), proxy.meter.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&server) else {
                    continue;
                };
                relay(
                    client.try_clone().unwrap(),
                    server.try_clone().unwrap(),
                    meter.clone(),
                    |traffic| &mut traffic.up,
                );
                relay(server, client, meter.clone(), |traffic| &mut traffic.down);
            }
        });
        proxy
    }

    /// What has passed since the last call.
    pub fn take(&self) -> Traffic {
        std::mem::take(&mut self.meter.lock().unwrap().traffic)
    }

    /// Breaks the connection that takes the count, in either direction, past `bytes`.
    pub fn cut_once_after(&self, bytes: u64) {
        self.meter.lock().unwrap().cut_at = Some(bytes);
    }
}

fn relay(
    mut from: TcpStream,
    mut to: TcpStream,
    meter: Arc<Mutex<Meter>>,
    direction: fn(&mut Traffic) -> &mut u64,
) {
    let is_cut = move |length: usize| {
        let Meter { traffic, cut_at } = &mut *meter.lock().unwrap();
        *direction(traffic) += length as u64;
        cut_at.take_if(|limit| direction(traffic) > limit).is_some()
    };
    thread::spawn(move || {
        let (mut buffer, _) = (vec![0; 1 << 16], to.set_nodelay(true));
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            if is_cut(length) || to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = (to.shutdown(Shutdown::Both), from.shutdown(Shutdown::Both));
    });
}

/// cosign with a key pair of its own making. Its proxy is a socket that never answers, and fails the test if it is used.
pub struct Cosign {
    home: TempDir,
    proxy: TcpListener,
}

impl Cosign {
    pub fn new() -> Option<Self> {
        have("cosign").then(|| {
            let cosign = Self {
                home: temporary(),
                proxy: TcpListener::bind("127.0.0.1:0").unwrap(),
            };
            cosign.proxy.set_nonblocking(true).unwrap();
            cosign.run(&["generate-key-pair"]).unwrap();
            cosign
        })
    }

    /// Encrypted with [`PASSWORD`].
    pub fn private_key(&self) -> PathBuf {
        self.home.path().join("cosign.key")
    }

    pub fn public_key(&self) -> PathBuf {
        self.home.path().join("cosign.pub")
    }

    pub fn sign(&self, image: &str) {
        self.run(&[
            "sign",
            "--key",
            "cosign.key",
            "--use-signing-config=false",
            "--tlog-upload=false",
            image,
        ])
        .unwrap();
    }

    /// What it printed, or its complaint.
    pub fn verify(&self, image: &str) -> Result<String, String> {
        self.run(&[
            "verify",
            "--key",
            "cosign.pub",
            "--insecure-ignore-tlog",
            image,
        ])
    }

    fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let proxy = format!("http://{}", self.proxy.local_addr().unwrap());
        let mut command = Command::new("cosign");
        command
            .args(arguments)
            .current_dir(&self.home)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command
            .env("HOME", self.home.path())
            .env("COSIGN_PASSWORD", PASSWORD);
        let output = command
            .env("HTTPS_PROXY", &proxy)
            .env("HTTP_PROXY", &proxy)
            .output()
            .unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert!(
            self.proxy.accept().is_err(),
            "cosign {arguments:?} tried to leave this machine:\n{stderr}"
        );
        if output.status.success() {
            Ok(stdout)
        } else {
            Err(stderr)
        }
    }
}

//! cosign, kept away from every public service.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::have;
use crate::registry::PASSWORD;

/// cosign with a key pair of its own making. Its proxy is a socket that never answers, and fails
/// the test if it is used.
pub struct Cosign {
    home: TempDir,
    proxy: TcpListener,
}

impl Cosign {
    pub fn new() -> Option<Self> {
        have("cosign").then(|| {
            let cosign = Self {
                home: tempfile::tempdir().unwrap(),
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
        let output = Command::new("cosign")
            .args(arguments)
            .current_dir(&self.home)
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.home.path())
            .env("COSIGN_PASSWORD", PASSWORD)
            .env("HTTPS_PROXY", &proxy)
            .env("HTTP_PROXY", &proxy)
            .output()
            .unwrap();

        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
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

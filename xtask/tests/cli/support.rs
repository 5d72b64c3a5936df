//! A project in a temporary folder, and the real binary run in it.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use dunnage_testkit::smallest_program;
use serde_json::Value;

/// GPU code that compiles for every target.
pub const EMPTY_KERNEL: &str = "extern \"C\" __attribute__((global)) void nothing() {}\n";

/// The recipe of an image that has the payload `app` and nothing else.
pub const APP_IMAGE: &str = "name = 'app'\npayloads = ['app']\n";

pub struct Project {
    folder: tempfile::TempDir,
    pub cache: PathBuf,
}

pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            status: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Asserts the exit status, and that the output holds each of `words`.
    #[track_caller]
    pub fn expect(self, status: i32, words: &[&str]) -> Self {
        let all = format!("{}{}", self.stdout, self.stderr);
        assert_eq!(self.status, status, "{all}");
        for word in words {
            assert!(all.contains(word), "no `{word}` in:\n{all}");
        }
        self
    }
}

/// The root of this repository.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Different on every call, for what must not be found in a cache or in Docker.
pub fn unique() -> String {
    format!("{:x}", SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos())
}

impl Project {
    /// An empty project with an empty cache.
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("project")).unwrap();
        Self {
            cache: folder.path().join("cache"),
            folder,
        }
    }

    /// An empty project that shares its cache with other tests, so each toolchain is fetched once.
    pub fn with_toolchains() -> Self {
        Self {
            cache: Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"),
            ..Self::new()
        }
    }

    /// `example/demo`: some data, and a front that tests edit by appending. It needs no toolchain.
    pub fn demo() -> Self {
        let project = Self::new();
        project.write_demo();
        project
    }

    pub fn write_demo(&self) {
        let image = r#"name = "example/demo"
payloads = ["libs"]
front = "server"

[config]
entrypoint = ["/usr/bin/server"]
"#;
        self.write("images/demo.toml", image);
        self.write(
            "payloads/libs.toml",
            "[[files]]\nfrom = \"vendor/libs\"\nto = \"/usr/lib/demo\"\n",
        );
        self.write(
            "payloads/server.toml",
            "[[files]]\nfrom = \"server\"\nto = \"/usr/bin/\"\n",
        );
        self.write("vendor/libs/a.dat", "a");
        self.write("vendor/libs/more/b.dat", "b");
        std::os::unix::fs::symlink("a.dat", self.path("vendor/libs/link")).unwrap();
        self.write_program("server", [&smallest_program()[..], b"one"].concat());
    }

    pub fn root(&self) -> PathBuf {
        self.folder.path().join("project")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// A path that is removed with the project, but is not in it.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn write_program(&self, name: &str, contents: impl AsRef<[u8]>) {
        self.write(name, contents);
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn append(&self, name: &str, text: &str) {
        self.write(name, self.read(name) + text);
    }

    #[track_caller]
    pub fn replace(&self, name: &str, old: &str, new: &str) {
        assert!(self.read(name).contains(old), "no `{old}` in {name}");
        self.write(name, self.read(name).replace(old, new));
    }

    /// Inverts one byte and keeps the modification time, as a failing disk would. Writing a fixed
    /// value would change nothing in one file of 256.
    pub fn damage(&self, name: impl AsRef<Path>, offset: usize) {
        let path = self.root().join(name);
        let before = fs::metadata(&path).unwrap();
        let byte = fs::read(&path).unwrap()[offset];

        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        let file = fs::File::options().write(true).open(&path).unwrap();
        file.write_all_at(&[!byte], offset as u64).unwrap();
        file.set_modified(before.modified().unwrap()).unwrap();
        file.set_permissions(before.permissions()).unwrap();
    }

    /// Damages each blob of a layout that is not JSON.
    pub fn damage_layers(&self, layout: &str) {
        for blob in fs::read_dir(self.path(layout).join("blobs/sha256")).unwrap() {
            let path = blob.unwrap().path();
            if !fs::read(&path).unwrap().starts_with(b"{") {
                self.damage(path, 20);
            }
        }
    }

    /// A shell in the project, in which `dunnage` is the binary under test.
    pub fn shell(&self, script: &str) -> Command {
        let binary = Path::new(env!("CARGO_BIN_EXE_dunnage"));
        let mut folders = vec![binary.parent().unwrap().to_owned()];
        folders.extend(std::env::split_paths(&std::env::var_os("PATH").unwrap()));
        let path = std::env::join_paths(folders).unwrap();

        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(self.root())
            .env("PATH", path)
            .env("DUNNAGE_CACHE", &self.cache)
            .env_remove("VERSION");
        for role in ["AUTHOR", "COMMITTER"] {
            shell
                .env(format!("GIT_{role}_NAME"), "test")
                .env(format!("GIT_{role}_EMAIL"), "test@example.com");
        }
        shell
    }

    pub fn try_sh(&self, script: &str) -> Ran {
        Ran::of(&mut self.shell(script))
    }

    /// Runs a script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).expect(0, &[]).stdout.trim_end().into()
    }

    /// Runs a command that must succeed, with `--json`.
    #[track_caller]
    pub fn json(&self, command: &str) -> Value {
        self.sh_json(&format!("{command} --json"))
    }

    /// Runs a script that must succeed and print JSON.
    #[track_caller]
    pub fn sh_json(&self, script: &str) -> Value {
        serde_json::from_str(&self.sh(script)).unwrap()
    }

    /// The digest of the image that a command makes.
    #[track_caller]
    pub fn digest(&self, command: &str) -> String {
        self.json(command)["digest"].as_str().unwrap().into()
    }
}

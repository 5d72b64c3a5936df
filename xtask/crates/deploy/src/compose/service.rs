//! A Compose service, as the labels of its container describe it, and the Compose program.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, Seek};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use dunnage_store::{Context, Result, bad_input, failed};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::switch::Slot;

/// Keys of a service, and what Docker calls them.
const SHARED_NAMESPACES: [(&str, &str); 3] = [
    ("network_mode", "NetworkMode"),
    ("ipc", "IpcMode"),
    ("pid", "PidMode"),
];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ComposeService {
    pub(super) name: String,
    project: String,
    folder: PathBuf,
    pub(super) files: Vec<PathBuf>,
    env_files: Vec<PathBuf>,
    /// Versions 1 and 2 hash a service differently, so each must be driven by its own program.
    is_version_1: bool,
}

fn label<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    container["Config"]["Labels"][format!("com.docker.compose.{name}")].as_str()
}

impl ComposeService {
    /// `container` is what `docker inspect` prints. `None` if Compose does not manage it.
    pub fn of(container: &Value) -> Option<Self> {
        // Any container of an image that Compose built has the service's label, but not the hash.
        label(container, "config-hash")?;
        let text = |name| label(container, name).unwrap_or_default();
        let folder = PathBuf::from(text("project.working_dir"));
        let paths = |name| {
            let listed = text(name).split(',').filter(|path| !path.is_empty());
            listed.map(|path| folder.join(path)).collect()
        };
        Some(Self {
            name: label(container, "service")?.into(),
            project: text("project").into(),
            files: paths("project.config_files"),
            env_files: paths("project.environment_file"),
            is_version_1: text("version").starts_with("1."),
            folder,
        })
    }

    pub(super) fn require_files_here(&self) -> Result<()> {
        if !self.files.is_empty() && self.files.iter().all(|file| file.is_file()) {
            return Ok(());
        }
        let error = bad_input!(
            "Compose manages this container as the service `{}`, and its files are not in `{}`",
            self.name,
            self.folder.display()
        );
        Err(error.hint("run this on the machine that has them"))
    }

    /// The hash of each service's settings.
    pub(super) fn hashes(&self, slot: &Slot) -> Result<BTreeMap<String, String>> {
        let mut printed = self.run(slot, &["config", "--hash", "*"])?;
        if self.is_version_1 {
            // It lists a service that is in a profile only when that is named.
            printed += &self.run(slot, &["config", "--hash", &self.name])?;
        }
        Ok(parse_hashes(&printed))
    }

    /// Whether the files still give the settings that Compose made the container from. It labels a
    /// container with their hash.
    pub(super) fn still_describes(&self, slot: &Slot, container: &Value) -> Result<bool> {
        let labelled = label(container, "config-hash");
        let matches = |hashes: BTreeMap<String, String>| {
            hashes.get(&self.name).map(String::as_str) == labelled
        };
        if matches(self.hashes(slot)?) {
            return Ok(true);
        }
        if self.is_version_1 {
            return Ok(false);
        }

        // `up` hashes the settings after it has read `env_file` and looked up the containers whose
        // namespaces are shared. `config --hash` may do neither, so it is given them done.
        let printed = self.run(slot, &["config", "--format", "json"])?;
        let mut resolved: Value = serde_json::from_str(&printed).or_failed("Compose's settings")?;
        for (key, in_docker) in SHARED_NAMESPACES {
            if let Some(mode) = resolved["services"][&self.name].get_mut(key)
                && mode
                    .as_str()
                    .is_some_and(|mode| mode.starts_with("service:"))
            {
                *mode = container["HostConfig"][in_docker].clone();
            }
        }

        // The folder is private, since the settings may hold secrets.
        let folder = slot.store().scratch()?;
        let file = folder.path().join("compose.json");
        fs::set_permissions(&folder, Permissions::from_mode(0o700)).or_failed(file.display())?;
        fs::write(&file, resolved.to_string()).or_failed(file.display())?;
        let from_resolved = Self {
            files: vec![file],
            ..self.clone()
        };
        Ok(matches(from_resolved.hashes(slot)?))
    }

    pub(super) fn container_ids(&self, slot: &Slot) -> Result<Vec<String>> {
        let printed = self.run(slot, &["ps", "--all", "--quiet", &self.name])?;
        Ok(printed.lines().map(Into::into).collect())
    }

    /// Makes the service's container what the files say, and leaves all other services alone.
    pub(super) fn up(&self, slot: &Slot, start: bool) -> Result<()> {
        let how = if start { "--detach" } else { "--no-start" };
        self.run(slot, &["up", how, "--no-deps", "--no-build", &self.name])?;
        Ok(())
    }

    fn program(&self) -> Command {
        let mut plugin = Command::new("docker");
        plugin.arg("compose");
        let has_plugin = || {
            let asked = Command::new("docker").args(["compose", "version"]).output();
            asked.is_ok_and(|output| output.status.success())
        };
        if !self.is_version_1 && has_plugin() {
            plugin
        } else {
            Command::new("docker-compose")
        }
    }

    fn run(&self, slot: &Slot, arguments: &[&str]) -> Result<String> {
        let mut compose = self.program();
        compose.arg("--project-name").arg(&self.project);
        compose.arg("--project-directory").arg(&self.folder);
        for file in &self.files {
            compose.arg("--file").arg(file);
        }
        for file in &self.env_files {
            compose.arg("--env-file").arg(file);
        }

        if !self.is_version_1 {
            compose.args(["--profile", "*"]);
        }
        compose.args(arguments).current_dir(&self.folder);
        compose.env("DOCKER_HOST", slot.engine().address());
        compose.env_remove("DOCKER_CONTEXT");

        // Cut short, Compose leaves two half-made containers. So Ctrl-C does not reach it, and it
        // shares the slot's lock, which makes the next deployment wait for it if this one is killed.
        compose.process_group(0);
        compose.stdin(Stdio::from(slot.share_lock()?));
        let mut log = slot.store().anonymous_file()?;
        compose.stderr(log.try_clone().or_failed("cannot run Compose")?);

        let output = compose.output().or_failed("cannot run Compose")?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        log.rewind().or_failed("Compose's output")?;
        let complaint = io::read_to_string(log).unwrap_or_default();
        Err(failed!(
            "Compose failed at `{}`: {}",
            arguments[0],
            complaint.trim()
        ))
    }
}

fn parse_hashes(printed: &str) -> BTreeMap<String, String> {
    let pairs = printed.lines().filter_map(|line| line.split_once(' '));
    pairs
        .map(|(service, hash)| (service.into(), hash.trim().into()))
        .collect()
}

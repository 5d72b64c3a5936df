//! `images/NAME.toml`

use std::collections::BTreeMap;
use std::str::FromStr;

use dunnage_oci::layer::Compression;
use dunnage_oci::{Draft, Reference};
use dunnage_store::{Error, Result, bad_input, path};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{AcceptRule, Healthcheck, Service, Smoke, User};

/// GHCR takes layers of up to 10 GB.
const DEFAULT_LAYER_LIMIT: u64 = 9_500_000_000;

/// An image: a base, payloads in layer order, and how it is run.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ImageRecipe {
    /// The repository, such as `example/demo`.
    pub name: String,
    /// May hold `{version}` and `{arch}`. The default is `{version}-{arch}`.
    pub tag: Option<String>,
    /// Chosen when a command names no recipe and there are several.
    #[serde(default)]
    pub default: bool,
    /// `scratch`, or a reference whose digest `lock` pins.
    pub base: Option<String>,
    /// The one platform that it can be built for. Without this, `--platform` chooses.
    pub platform: Option<String>,
    /// Files in `payloads/`, slowest-changing first.
    #[serde(default)]
    pub payloads: Vec<String>,
    /// The payload that `swap` replaces. It is the last layer, and must hold the entrypoint.
    pub front: Option<String>,
    /// `gzip`, or `zstd`, which is faster but needs Docker 23.
    #[serde(default)]
    #[schemars(with = "Option<String>", extend("enum" = ["gzip", "zstd"]))]
    pub compression: Compression,
    /// A payload of more bytes than this is split between files. The default is 9,500,000,000.
    pub layer_limit: Option<u64>,
    /// The folder that a native install holds, such as `/usr`. The default is `/`.
    pub install_root: Option<String>,
    /// What a native install may do without: paths in the image, `owners` and `attributes`.
    #[serde(default)]
    pub install_omits: Vec<String>,
    /// Users to add to `/etc/passwd`, by name.
    #[serde(default)]
    pub users: BTreeMap<String, User>,
    #[serde(default)]
    pub config: RunConfig,
    pub service: Option<Service>,
    #[serde(default)]
    pub smoke: Smoke,
    pub adopt: Option<Adopt>,
    /// Findings of `check` that fail nothing, each with a reason.
    #[serde(default)]
    pub accept: Vec<AcceptRule>,
}

/// What a container starts with. What is left out comes from the base.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RunConfig {
    /// Also clears the base's `cmd`, as in a Dockerfile.
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// Such as `"8080"` or `"53/udp"`.
    pub ports: Vec<String>,
    pub volumes: Vec<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub stop_signal: Option<String>,
    pub healthcheck: Option<Healthcheck>,
}

/// Something that a native install may do without.
#[derive(Debug, PartialEq, Eq)]
pub enum Omission {
    /// With all that is inside it.
    Path(String),
    Owners,
    /// Extended attributes, such as capabilities.
    Attributes,
}

impl FromStr for Omission {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "owners" => Ok(Self::Owners),
            "attributes" => Ok(Self::Attributes),
            _ if text.starts_with('/') => path::normalize(text).map(Self::Path),
            _ => Err(bad_input!(
                "`{text}` is not \"owners\", \"attributes\" or a path that begins with /"
            )),
        }
    }
}

/// For gating an image that another tool built.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Adopt {
    /// Patterns for the files in git that its native payload is built from.
    /// One that begins with `!` excludes, and
    /// one that begins with `+` counts whatever is excluded.
    pub native: Vec<String>,
}

impl ImageRecipe {
    /// The keys that decide what the image holds, apart from its payloads' own recipes.
    pub const BUILD_KEYS: [&str; 8] = [
        "base",
        "platform",
        "payloads",
        "front",
        "compression",
        "layer_limit",
        "config",
        "users",
    ];

    /// Refuses what is wrong whatever the payloads hold. `file` begins each message.
    pub(crate) fn validate(&self, file: &str) -> Result<()> {
        let at = |key: &str, error: Error| error.within(format_args!("{file} {key}"));
        self.config.validate().map_err(|it| at("[config]", it))?;
        for (name, user) in &self.users {
            user.validate(name).map_err(|it| at("[users]", it))?;
        }
        if let Some(root) = &self.install_root {
            path::normalize(root).map_err(|it| at("`install_root`", it))?;
        }
        for omission in &self.install_omits {
            Omission::from_str(omission).map_err(|it| at("`install_omits`", it))?;
        }
        if self.layer_limit == Some(0) {
            return Err(bad_input!("{file}: `layer_limit` is 0"));
        }
        Ok(())
    }

    pub fn base(&self) -> Result<Option<Reference>> {
        match self.base.as_deref() {
            None | Some("scratch") => Ok(None),
            Some(base) => base.parse().map(Some),
        }
    }

    pub fn layer_limit(&self) -> u64 {
        self.layer_limit.unwrap_or(DEFAULT_LAYER_LIMIT)
    }

    /// The front comes last, whether or not `payloads` lists it too.
    pub(crate) fn payloads_in_layer_order(&self) -> impl Iterator<Item = &String> {
        let is_native = |payload: &&String| Some(*payload) != self.front.as_ref();
        self.payloads.iter().filter(is_native).chain(&self.front)
    }
}

impl RunConfig {
    /// Refuses what Docker would only refuse when a container starts, or would take literally.
    fn validate(&self) -> Result<()> {
        self.healthcheck_config()?;
        for port in &self.ports {
            if !is_port(port) {
                return Err(bad_input!(
                    "`{port}` is not a port such as \"8080\" or \"53/udp\""
                ));
            }
        }
        for folder in self.volumes.iter().chain(&self.workdir) {
            if !folder.starts_with('/') {
                return Err(bad_input!("`{folder}` must begin with /"));
            }
        }
        for name in self.env.keys() {
            if name.is_empty() || name.contains('=') {
                return Err(bad_input!("`{name}` cannot be the name of a variable"));
            }
        }
        for (key, value) in self.env.iter().chain(&self.labels) {
            if value.contains("{version}") {
                return Err(bad_input!(
                    "`{key}` cannot hold {{version}}: a swap changes only the stamp's own label"
                ));
            }
        }
        Ok(())
    }

    /// `null` if there is none.
    fn healthcheck_config(&self) -> Result<Value> {
        let Some(check) = &self.healthcheck else {
            return Ok(Value::Null);
        };
        check.to_config().map_err(|it| it.within("healthcheck"))
    }

    pub fn apply_to(&self, draft: &mut Draft) -> Result<()> {
        for (key, value) in &self.labels {
            draft.set_label(key, value);
        }
        let config = draft
            .run_config()
            .as_object_mut()
            .expect("a draft's run configuration is an object");

        if self.entrypoint.is_some() {
            config.remove("Cmd");
        }
        let replacements = [
            ("Entrypoint", json!(self.entrypoint)),
            ("Cmd", json!(self.cmd)),
            ("User", json!(self.user)),
            ("WorkingDir", json!(self.workdir)),
            ("StopSignal", json!(self.stop_signal)),
            ("Healthcheck", self.healthcheck_config()?),
        ];
        for (key, value) in replacements {
            if !value.is_null() {
                config.insert(key.into(), value);
            }
        }

        if !self.env.is_empty() {
            let env = self.env_over(config.get("Env"));
            config.insert("Env".into(), env.into());
        }
        for port in &self.ports {
            let (number, protocol) = split_port(port);
            add_to_set(config, "ExposedPorts", &format!("{number}/{protocol}"));
        }
        for volume in &self.volumes {
            add_to_set(config, "Volumes", volume);
        }
        Ok(())
    }

    /// The base's variables that the recipe does not set, followed by the recipe's.
    fn env_over(&self, inherited: Option<&Value>) -> Vec<Value> {
        let is_replaced = |pair: &str| {
            let name = pair.split_once('=').map_or(pair, |(name, _)| name);
            self.env.contains_key(name)
        };
        let inherited = inherited.and_then(Value::as_array);
        let mut env = inherited.cloned().unwrap_or_default();
        env.retain(|pair| !pair.as_str().is_some_and(is_replaced));
        for (name, value) in &self.env {
            env.push(format!("{name}={value}").into());
        }
        env
    }
}

/// The number and the protocol.
fn split_port(port: &str) -> (&str, &str) {
    port.split_once('/').unwrap_or((port, "tcp"))
}

fn is_port(port: &str) -> bool {
    let (number, protocol) = split_port(port);
    number.parse::<u16>().is_ok() && ["tcp", "udp", "sctp"].contains(&protocol)
}

/// An image's config writes a set as an object whose values are empty.
fn add_to_set(config: &mut Map<String, Value>, set: &str, member: &str) {
    let members = config.entry(set).or_insert(Value::Null);
    if !members.is_object() {
        *members = json!({});
    }
    members[member] = json!({});
}

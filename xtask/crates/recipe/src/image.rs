//! `images/NAME.toml`

use std::collections::BTreeMap;

use dunnage_oci::layer::Compression;
use dunnage_oci::{Draft, Reference};
use dunnage_store::{Result, bad_input};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{Service, Smoke};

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
    /// For an image with no base. The default is `linux/amd64`.
    pub platform: Option<String>,
    /// Files in `payloads/`, slowest-changing first.
    #[serde(default)]
    pub payloads: Vec<String>,
    /// The payload that `swap` replaces. It is always the last layer, and must hold the entrypoint.
    pub front: Option<String>,
    /// `gzip`, or `zstd`, which is faster but needs Docker 23.
    #[serde(default)]
    #[schemars(with = "Option<String>", extend("enum" = ["gzip", "zstd"]))]
    pub compression: Compression,
    /// A payload of more bytes than this is split between files. The default is 9,500,000,000.
    pub layer_limit: Option<u64>,
    /// The folder that a native install holds, such as `/usr`. The default is `/`.
    pub install_root: Option<String>,
    #[serde(default)]
    pub config: RunConfig,
    pub service: Option<Service>,
    #[serde(default)]
    pub smoke: Smoke,
    pub adopt: Option<Adopt>,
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
}

/// For gating an image that another tool built.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Adopt {
    /// Patterns for the files in git that its native payload is built from. One that begins with `!` excludes.
    pub native: Vec<String>,
}

impl ImageRecipe {
    /// The keys that decide what the image holds, apart from its payloads' own recipes.
    pub const BUILD_KEYS: [&str; 7] = [
        "base",
        "platform",
        "payloads",
        "front",
        "compression",
        "layer_limit",
        "config",
    ];

    pub fn base(&self) -> Result<Option<Reference>> {
        self.base
            .as_deref()
            .filter(|base| *base != "scratch")
            .map(str::parse)
            .transpose()
    }

    /// GHCR takes layers of up to 10 GB.
    pub fn layer_limit(&self) -> u64 {
        self.layer_limit.unwrap_or(9_500_000_000)
    }
}

impl RunConfig {
    /// Refuses what Docker would only refuse when a container starts, or would take literally.
    pub(super) fn validate(&self) -> Result<()> {
        let is_port = |port: &&String| {
            let (number, protocol) = port.split_once('/').unwrap_or((port, "tcp"));
            number.parse::<u16>().is_ok() && ["tcp", "udp", "sctp"].contains(&protocol)
        };
        if let Some(port) = self.ports.iter().find(|port| !is_port(port)) {
            return Err(bad_input!(
                "`{port}` is not a port such as \"8080\" or \"53/udp\""
            ));
        }
        if let Some(folder) = self
            .volumes
            .iter()
            .chain(&self.workdir)
            .find(|folder| !folder.starts_with('/'))
        {
            return Err(bad_input!("`{folder}` must begin with /"));
        }
        if let Some(name) = self
            .env
            .keys()
            .find(|name| name.is_empty() || name.contains('='))
        {
            return Err(bad_input!("`{name}` cannot be the name of a variable"));
        }
        match self
            .env
            .iter()
            .chain(&self.labels)
            .find(|(_, value)| value.contains("{version}"))
        {
            Some((key, _)) => Err(bad_input!(
                "`{key}` cannot hold {{version}}: a swap changes only the stamp's own label"
            )),
            None => Ok(()),
        }
    }

    pub fn apply_to(&self, draft: &mut Draft) {
        self.labels
            .iter()
            .for_each(|(key, value)| draft.set_label(key, value));
        let config = draft
            .run_config()
            .as_object_mut()
            .expect("a draft's run configuration is an object");
        if self.entrypoint.is_some() {
            config.remove("Cmd");
        }
        let lists = [("Entrypoint", &self.entrypoint), ("Cmd", &self.cmd)]
            .map(|(key, list)| (key, json!(list)));
        let texts = [
            ("User", &self.user),
            ("WorkingDir", &self.workdir),
            ("StopSignal", &self.stop_signal),
        ];
        let given = lists
            .into_iter()
            .chain(texts.map(|(key, text)| (key, json!(text))))
            .filter(|(_, value)| !value.is_null());
        config.extend(given.map(|(key, value)| (key.into(), value)));

        if !self.env.is_empty() {
            let inherited = config
                .get("Env")
                .and_then(|env| env.as_array())
                .into_iter()
                .flatten();
            let name = |pair: &str| pair.split('=').next().unwrap_or_default().to_owned();
            let kept = inherited.filter(|pair| {
                !pair
                    .as_str()
                    .is_some_and(|pair| self.env.contains_key(&name(pair)))
            });
            let env = kept
                .cloned()
                .chain(
                    self.env
                        .iter()
                        .map(|(key, value)| json!(format!("{key}={value}"))),
                )
                .collect();
            config.insert("Env".into(), env);
        }
        let with_protocol = |port: &String| {
            if port.contains('/') {
                port.clone()
            } else {
                format!("{port}/tcp")
            }
        };
        let ports = self
            .ports
            .iter()
            .map(|port| ("ExposedPorts", with_protocol(port)));
        for (set, member) in ports.chain(
            self.volumes
                .iter()
                .map(|volume| ("Volumes", volume.clone())),
        ) {
            let members = config.entry(set).or_insert(json!({}));
            *members = json!(members.as_object().cloned().unwrap_or_default());
            members[member] = json!({});
        }
    }
}

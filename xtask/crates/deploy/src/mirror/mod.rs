//! The settings of a live container, less what it only inherited from its image.

mod environment;
mod gpus;
pub(crate) mod podman;
mod summary;

use std::collections::BTreeMap;
use std::fmt;

use dunnage_store::{Result, bad_input, refused};
use serde::Serialize;
use serde_json::{Value, json};

use environment::Environment;
pub use environment::{Drift, Settings};

use summary::summary;

/// Settings that a container takes whole from its image, unless it is given its own.
const INHERITED_WHOLE: [&str; 8] = [
    "Cmd",
    "Entrypoint",
    "WorkingDir",
    "User",
    "StopSignal",
    "Healthcheck",
    "Shell",
    "OnBuild",
];
/// Settings in which a container's own entries are merged with its image's.
const INHERITED_BY_ENTRY: [&str; 3] = ["Labels", "Volumes", "ExposedPorts"];
/// What a network was asked for, besides aliases and a MAC address.
const ASKED_OF_A_NETWORK: [&str; 5] = [
    "IPAMConfig",
    "Links",
    "DriverOpts",
    "GwPriority",
    "NetworkID",
];
/// Older engines derive a MAC address that starts so from the IP address.
const DERIVED_MAC_PREFIX: &str = "02:42:";

/// A new container, and an account of it that holds no secret.
#[derive(Serialize)]
pub struct Mirror {
    #[serde(skip)]
    pub(crate) body: Value,
    /// Docker attaches only one network at creation.
    #[serde(skip)]
    pub(crate) more_networks: Vec<(String, Value)>,
    #[serde(skip)]
    pub(crate) changed_variables: Vec<String>,
    /// What is carried over, by kind.
    pub mirrored: BTreeMap<&'static str, Vec<String>>,
    pub drift: Vec<Drift>,
}

pub(crate) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        for (kind, items) in &self.mirrored {
            lines.push(format!("keeps {kind}: {}", items.join(", ")));
        }
        for drift in &self.drift {
            let live = drift.live.as_deref().unwrap_or("(unset)");
            let new = drift.new.as_deref().unwrap_or("(unset)");
            lines.push(format!(
                "drift {}: {live} -> {new} ({})",
                drift.variable, drift.why
            ));
        }
        f.write_str(&lines.join("\n"))
    }
}

impl Mirror {
    /// `live` is what `docker inspect` says of the container. `inherited` is the run configuration of its
    /// image, and `next` that of the new one.
    pub(crate) fn new(
        live: &Value,
        inherited: &Value,
        next: &Value,
        settings: &Settings,
    ) -> Result<Self> {
        refuse_what_cannot_be_replaced(live)?;

        let mut body = own_config(live, inherited);
        let environment = Environment::new(&body["Env"], &inherited["Env"], &next["Env"], settings);
        gpus::require_selectors(live, &environment.vanishing)?;
        body["Env"] = environment.list.into();
        body["HostConfig"] = live["HostConfig"].clone();
        keep_ports(&mut body, live);
        keep_anonymous_volumes(&mut body["HostConfig"], live);
        let more_networks = keep_networks(&mut body, live);

        Ok(Self {
            mirrored: summary(&body["HostConfig"], live),
            body,
            more_networks,
            changed_variables: environment.changed,
            drift: environment.drift,
        })
    }

    /// For a container that Compose makes, which gets only the variables that its files set.
    pub(crate) fn require_no_new_variable(&self) -> Result<()> {
        if self.changed_variables.is_empty() {
            return Ok(());
        }
        let names = self.changed_variables.join(", ");
        let error = refused!("the Compose service does not have the wanted value of {names}");
        Err(error.hint(
            "set that under `environment:` and run `docker compose up -d`, then deploy again",
        ))
    }
}

fn short_id(live: &Value) -> &str {
    text(&live["Id"]).get(..12).unwrap_or_default()
}

/// The container's `Config`, less what its image or Docker filled in.
fn own_config(live: &Value, inherited: &Value) -> Value {
    let mut config = live["Config"].clone();
    let has_own_entrypoint = config["Entrypoint"] != inherited["Entrypoint"];

    for key in INHERITED_WHOLE {
        // Docker does not hand an image's command to another entrypoint.
        let is_own_command = key == "Cmd" && has_own_entrypoint;
        if config[key] == inherited[key] && !is_own_command {
            config[key] = Value::Null;
        }
    }
    // This is how Docker is told to use no entrypoint at all.
    if has_own_entrypoint && items(&config["Entrypoint"]).next().is_none() {
        config["Entrypoint"] = json!([""]);
    }

    for key in INHERITED_BY_ENTRY {
        if let Some(entries) = config[key].as_object_mut() {
            entries.retain(|name, value| inherited[key].get(name) != Some(value));
        }
    }

    let mode = text(&live["HostConfig"]["NetworkMode"]);
    let shares_a_network_stack = mode == "host" || mode.starts_with("container:");
    if config["Hostname"] == short_id(live) || shares_a_network_stack {
        config["Hostname"] = Value::Null;
    }
    config
}

fn refuse_what_cannot_be_replaced(live: &Value) -> Result<()> {
    let label = |name: &str| live["Config"]["Labels"][format!("com.docker.{name}")].as_str();
    if live["Config"]["Labels"]["io.podman.compose.config-hash"].is_string() {
        let error =
            bad_input!("podman-compose manages this container, and would put the old image back");
        return Err(error.hint("change `image:` in its file, and run `podman-compose up -d`"));
    }
    if let Some(service) = label("swarm.service.name") {
        return Err(bad_input!("Swarm manages this container")
            .hint(format!("use `docker service update --image … {service}`")));
    }
    if live["HostConfig"]["AutoRemove"] == true {
        return Err(bad_input!(
            "it was started with --rm, so stopping it would delete it and its anonymous volumes"
        )
        .hint("start it without --rm"));
    }
    Ok(())
}

/// A port that Docker chose stays the one that clients know.
fn keep_ports(body: &mut Value, live: &Value) {
    let lets_docker_choose = |binding: &Value| {
        let host_port = text(&binding["HostPort"]);
        let is_range = host_port.contains('-');
        host_port.is_empty() || host_port == "0" || is_range
    };
    for (port, actual) in fields(&live["NetworkSettings"]["Ports"]) {
        let asked = &live["HostConfig"]["PortBindings"][port];
        let is_published = items(actual).next().is_some();
        let docker_chose = items(asked).next().is_none() || items(asked).any(lets_docker_choose);
        if is_published && docker_chose {
            body["HostConfig"]["PortBindings"][port] = actual.clone();
        }
    }

    let bindings = body["HostConfig"]["PortBindings"].clone();
    for (port, _) in fields(&bindings) {
        body["ExposedPorts"][port] = json!({});
    }
}

/// Mounts each volume by its name, since Docker would otherwise make a new, empty one.
fn keep_anonymous_volumes(host: &mut Value, live: &Value) {
    for volume in items(&live["Mounts"]).filter(|mount| mount["Type"] == "volume") {
        let name = text(&volume["Name"]);
        let at = text(&volume["Destination"]);
        let is_here = |target: &str| target.trim_end_matches('/') == at.trim_end_matches('/');

        let mut mounts = host["Mounts"].as_array_mut().into_iter().flatten();
        if let Some(mount) = mounts.find(|mount| is_here(text(&mount["Target"]))) {
            mount["Source"] = name.into();
            continue;
        }

        // A bind is `SOURCE:TARGET[:OPTIONS]`.
        let is_bound_here = |bind: &Value| text(bind).split(':').nth(1).is_some_and(is_here);
        if !items(&host["Binds"]).any(is_bound_here) {
            let access = if volume["RW"] == false { "ro" } else { "rw" };
            let bind = json!(format!("{name}:{at}:{access}"));
            host["Binds"] = items(&host["Binds"]).cloned().chain([bind]).collect();
        }
    }
}

/// Puts the container's main network into `body`, and returns the others.
fn keep_networks(body: &mut Value, live: &Value) -> Vec<(String, Value)> {
    let mut networks: Vec<_> = fields(&live["NetworkSettings"]["Networks"])
        .map(|(name, endpoint)| (name.clone(), asked_of(endpoint, short_id(live))))
        .collect();

    let mode = text(&live["HostConfig"]["NetworkMode"]);
    let is_main = |(name, endpoint): &(String, Value)| {
        name == mode || endpoint["NetworkID"] == mode || (name == "bridge" && mode == "default")
    };
    let mut endpoints = json!({});
    if let Some(main) = networks.iter().position(is_main) {
        let (name, endpoint) = networks.remove(main);
        endpoints[name] = endpoint;
    }
    body["NetworkingConfig"] = json!({"EndpointsConfig": endpoints});
    networks
}

/// What was asked of a network, and not what the network then handed out.
fn asked_of(endpoint: &Value, short_id: &str) -> Value {
    let aliases: Vec<_> = items(&endpoint["Aliases"])
        .filter(|alias| *alias != short_id)
        .collect();
    let mac_address = endpoint["MacAddress"]
        .as_str()
        .filter(|address| !address.is_empty() && !address.starts_with(DERIVED_MAC_PREFIX));

    let mut asked = json!({"Aliases": aliases, "MacAddress": mac_address});
    for key in ASKED_OF_A_NETWORK {
        asked[key] = endpoint[key].clone();
    }
    asked
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No engine in CI has a GPU to hand out, so these settings are followed from the description
    /// alone.
    #[test]
    fn gpu_requests_and_devices_reach_docker_unchanged() {
        let host = json!({
            "DeviceRequests": [{
                "Driver": "nvidia", "Count": 0, "DeviceIDs": ["GPU-1"], "Capabilities": [["gpu"]],
            }],
            "Devices": [{
                "PathOnHost": "/dev/kfd", "PathInContainer": "/dev/kfd", "CgroupPermissions": "rwm",
            }],
            "Runtime": "nvidia",
        });
        let plan = Mirror::new(
            &json!({"Config": {}, "HostConfig": host}),
            &json!({}),
            &json!({}),
            &Settings::default(),
        )
        .unwrap();
        let body: bollard::models::ContainerCreateBody = serde_json::from_value(plan.body).unwrap();
        assert_eq!(json!(body)["HostConfig"], host);
    }

    #[test]
    fn a_wrong_setting_is_shown_and_corrected_and_secrets_are_not_shown() {
        let variables = ["PATH=/old", "SLOTS=1", "API_KEY=7", "DB=postgres://u:p@h"];
        let live = json!({"Config": {"Env": variables}, "HostConfig": {}});
        let settings = Settings {
            declared: [("SLOTS".into(), "4".into())].into(),
            ..Settings::default()
        };
        let plan = Mirror::new(
            &live,
            &json!({"Env": ["PATH=/old"]}),
            &json!({"Env": ["PATH=/new"]}),
            &settings,
        )
        .unwrap();
        assert_eq!(
            plan.body["Env"],
            json!(["API_KEY=7", "DB=postgres://u:p@h", "SLOTS=4"])
        );
        let seen: Vec<_> = plan
            .drift
            .iter()
            .map(|drift| {
                (
                    &*drift.variable,
                    drift.live.as_deref().unwrap(),
                    drift.new.as_deref().unwrap(),
                )
            })
            .collect();
        assert_eq!(
            seen,
            [
                ("API_KEY", "(hidden)", "(hidden)"),
                ("DB", "(hidden)", "(hidden)"),
                ("SLOTS", "1", "4")
            ]
        );
    }
}

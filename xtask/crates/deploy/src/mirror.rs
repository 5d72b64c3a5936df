//! The settings of a live container, less what it only inherited from its image.

use std::collections::BTreeMap;

use dunnage_store::{Result, bad_input};
use serde::Serialize;
use serde_json::{Value, json};

/// What a deployment changes on top of the mirror.
#[derive(Default)]
pub struct Settings {
    /// From the recipe.
    pub declared: BTreeMap<String, String>,
    /// From the command line, which wins. `None` removes a variable.
    pub given: BTreeMap<String, Option<String>>,
}

/// A new container, and an account of it that holds no secret.
#[derive(Serialize)]
pub struct Plan {
    #[serde(skip)]
    pub(crate) body: Value,
    /// Docker attaches only one network at creation.
    #[serde(skip)]
    pub(crate) more_networks: Vec<(String, Value)>,
    #[serde(skip)]
    pub(crate) changes_a_variable: bool,
    /// What is carried over, by kind.
    pub mirrored: BTreeMap<&'static str, Vec<String>>,
    pub drift: Vec<Drift>,
}

/// A variable that changes, or that the recipe does not account for.
#[derive(Debug, PartialEq, Serialize)]
pub struct Drift {
    pub variable: String,
    pub live: Option<String>,
    pub new: Option<String>,
    pub why: &'static str,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn variables(list: &Value) -> BTreeMap<String, String> {
    items(list)
        .filter_map(|pair| text(pair).split_once('='))
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

/// Any value may be a secret, so only switches, small numbers and what the recipe itself says are shown.
fn shown(variable: &str, value: &str, settings: &Settings) -> String {
    let sounds_secret = [
        "KEY",
        "TOKEN",
        "SECRET",
        "PASS",
        "AUTH",
        "CREDENTIAL",
        "PIN",
    ]
    .iter()
    .any(|word| variable.to_uppercase().contains(word));
    let is_plain = ["true", "false", "on", "off", ""].contains(&value)
        || value.len() <= 6 && value.parse::<f64>().is_ok();
    let is_declared = settings
        .declared
        .get(variable)
        .is_some_and(|declared| declared == value || value.len() <= 8);
    if !sounds_secret && (is_plain || is_declared) {
        value.into()
    } else {
        "(hidden)".into()
    }
}

impl Plan {
    /// `live` is what `docker inspect` says of the container, and `inherited` is its image's run configuration.
    pub(crate) fn new(live: &Value, inherited: &Value, settings: &Settings) -> Result<Self> {
        refuse_what_cannot_be_replaced(live)?;
        let (mut body, short_id) = (
            live["Config"].clone(),
            text(&live["Id"]).get(..12).unwrap_or_default(),
        );
        let mode = text(&live["HostConfig"]["NetworkMode"]);
        // A command belongs to its entrypoint: under the container's own entrypoint it is the container's own too.
        let own_entrypoint = body["Entrypoint"] != inherited["Entrypoint"];
        for key in [
            "Cmd",
            "Entrypoint",
            "WorkingDir",
            "User",
            "StopSignal",
            "Healthcheck",
            "Shell",
            "OnBuild",
        ] {
            if body[key] == inherited[key] && !(key == "Cmd" && own_entrypoint) {
                body[key] = Value::Null;
            }
        }
        if own_entrypoint && items(&body["Entrypoint"]).next().is_none() {
            body["Entrypoint"] = json!([""]);
        }
        for key in ["Labels", "Volumes", "ExposedPorts"] {
            body[key]
                .as_object_mut()
                .into_iter()
                .for_each(|own| own.retain(|name, value| inherited[key].get(name) != Some(value)));
        }
        if body["Hostname"] == short_id || mode == "host" || mode.starts_with("container:") {
            body["Hostname"] = Value::Null;
        }
        let wanted = settings
            .declared
            .iter()
            .map(|(key, value)| (key, Some(value)))
            .chain(
                settings
                    .given
                    .iter()
                    .map(|(key, value)| (key, value.as_ref())),
            );
        let had = variables(&body["Env"]);
        let changes_a_variable = BTreeMap::from_iter(wanted)
            .iter()
            .any(|(key, value)| had.get(*key) != *value);
        let drift = set_environment(&mut body, inherited, settings);
        body["HostConfig"] = live["HostConfig"].clone();
        keep_ports(&mut body, live);
        keep_anonymous_volumes(&mut body["HostConfig"], live);

        let mut networks = endpoints(live, short_id);
        let first = networks.iter().position(|(name, endpoint)| {
            name == mode || endpoint["NetworkID"] == mode || (name == "bridge" && mode == "default")
        });
        body["NetworkingConfig"] = json!({"EndpointsConfig": BTreeMap::from_iter(first.map(|first| networks.remove(first)))});
        Ok(Self {
            mirrored: account(&body["HostConfig"], live),
            body,
            more_networks: networks,
            changes_a_variable,
            drift,
        })
    }
}

fn refuse_what_cannot_be_replaced(live: &Value) -> Result<()> {
    let label = |name: &str| live["Config"]["Labels"][format!("com.docker.{name}")].as_str();
    // An image that Compose built hands the service's label down to any container.
    if let Some(service) = label("compose.config-hash").and(label("compose.service")) {
        let file = label("compose.project.config_files").unwrap_or("its Compose file");
        return Err(bad_input!("Compose manages this container, and would put the old image back").hint(format!(
            "change `image:` of the service `{service}` in {file}, then run `docker compose up -d {service}`"
        )));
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

fn set_environment(body: &mut Value, inherited: &Value, settings: &Settings) -> Vec<Drift> {
    let (live, inherited) = (variables(&body["Env"]), variables(&inherited["Env"]));
    let mut own: BTreeMap<_, _> = live
        .iter()
        .filter(|(key, value)| inherited.get(*key) != Some(value))
        .map(|(key, value)| (key, (Some(value), "not in the recipe")))
        .collect();
    own.extend(
        settings
            .declared
            .iter()
            .map(|(key, value)| (key, (Some(value), "the recipe's"))),
    );
    own.extend(
        settings
            .given
            .iter()
            .map(|(key, value)| (key, (value.as_ref(), "given"))),
    );
    // A name with no `=` is how Docker is told to leave out a variable that the image sets.
    let left_out = items(&body["Env"])
        .map(text)
        .filter(|name| !name.contains('=') && !own.keys().any(|key| key == name))
        .map(str::to_owned);
    let pairs = own
        .iter()
        .map(|(key, (value, _))| value.map_or(key.to_string(), |value| format!("{key}={value}")));
    body["Env"] = Value::from_iter(pairs.chain(left_out).collect::<Vec<_>>());
    let drifting = own.into_iter().filter(|(key, (value, _))| {
        live.get(*key) != *value || !settings.declared.contains_key(*key)
    });
    let describe = |(key, (new, why)): (&String, (Option<&String>, _))| {
        let show = |value: &String| shown(key, value, settings);
        Drift {
            variable: key.clone(),
            live: live.get(key).map(show),
            new: new.map(show),
            why,
        }
    };
    drifting.map(describe).collect()
}

/// A port that Docker chose stays the one that clients know.
fn keep_ports(body: &mut Value, live: &Value) {
    for (port, actual) in live["NetworkSettings"]["Ports"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, actual)| items(actual).next().is_some())
    {
        let asked = &live["HostConfig"]["PortBindings"][port];
        if items(asked).next().is_none()
            || items(asked).any(|binding| {
                ["", "0"].contains(&text(&binding["HostPort"]))
                    || text(&binding["HostPort"]).contains('-')
            })
        {
            body["HostConfig"]["PortBindings"][port] = actual.clone();
        }
    }
    for port in body["HostConfig"]["PortBindings"]
        .clone()
        .as_object()
        .into_iter()
        .flat_map(|bound| bound.keys())
    {
        body["ExposedPorts"][port] = json!({});
    }
}

fn keep_anonymous_volumes(host: &mut Value, live: &Value) {
    for volume in items(&live["Mounts"]).filter(|mount| mount["Type"] == "volume") {
        let (name, at) = (text(&volume["Name"]), text(&volume["Destination"]));
        let is_here = |target: &str| target.trim_end_matches('/') == at.trim_end_matches('/');
        if let Some(mount) = host["Mounts"]
            .as_array_mut()
            .into_iter()
            .flatten()
            .find(|mount| is_here(text(&mount["Target"])))
        {
            mount["Source"] = name.into();
        } else if !items(&host["Binds"])
            .any(|bind| text(bind).split(':').nth(1).is_some_and(is_here))
        {
            let bind = json!(format!(
                "{name}:{at}:{}",
                if volume["RW"] == false { "ro" } else { "rw" }
            ));
            host["Binds"] = items(&host["Binds"]).cloned().chain([bind]).collect();
        }
    }
}

/// What was asked of each network, and not what the network then handed out.
fn endpoints(live: &Value, short_id: &str) -> Vec<(String, Value)> {
    let asked = |(name, endpoint): (&String, &Value)| {
        let aliases: Vec<_> = items(&endpoint["Aliases"])
            .filter(|alias| *alias != short_id)
            .collect();
        // Docker used to derive addresses that begin so from the IP address.
        let address = Some(text(&endpoint["MacAddress"]))
            .filter(|address| !address.is_empty() && !address.starts_with("02:42:"));
        let mut asked = json!({"Aliases": aliases, "MacAddress": address});
        [
            "IPAMConfig",
            "Links",
            "DriverOpts",
            "GwPriority",
            "NetworkID",
        ]
        .iter()
        .for_each(|key| asked[key] = endpoint[key].clone());
        (name.clone(), asked)
    };
    live["NetworkSettings"]["Networks"]
        .as_object()
        .into_iter()
        .flatten()
        .map(asked)
        .collect()
}

fn account(host: &Value, live: &Value) -> BTreeMap<&'static str, Vec<String>> {
    let each =
        |list: &Value, line: &dyn Fn(&Value) -> String| items(list).map(line).collect::<Vec<_>>();
    let keys = |object: &Value| {
        object
            .as_object()
            .into_iter()
            .flat_map(|object| object.keys().cloned())
            .collect::<Vec<_>>()
    };
    let port = |port: &String| {
        each(&host["PortBindings"][port], &|to| {
            format!(
                "{}:{} -> {port}",
                text(&to["HostIp"]),
                text(&to["HostPort"])
            )
        })
    };
    let limits = ["Memory", "NanoCpus", "CpusetCpus", "PidsLimit", "ShmSize"]
        .into_iter()
        .filter(|key| ![Value::Null, 0.into(), "".into()].contains(&host[key]));
    let all = [
        (
            "ports",
            keys(&host["PortBindings"]).iter().flat_map(port).collect(),
        ),
        (
            "mounts",
            each(&live["Mounts"], &|mount| {
                format!(
                    "{} -> {}",
                    mount["Name"].as_str().unwrap_or(text(&mount["Source"])),
                    text(&mount["Destination"])
                )
            }),
        ),
        (
            "devices",
            each(&host["Devices"], &|device| {
                text(&device["PathOnHost"]).into()
            }),
        ),
        (
            "GPU requests",
            each(&host["DeviceRequests"], &Value::to_string),
        ),
        (
            "groups",
            each(&host["GroupAdd"], &|group| text(group).into()),
        ),
        ("networks", keys(&live["NetworkSettings"]["Networks"])),
        (
            "limits",
            limits.map(|key| format!("{key} {}", host[key])).collect(),
        ),
        (
            "restart",
            Vec::from_iter(
                host["RestartPolicy"]["Name"]
                    .as_str()
                    .filter(|name| !name.is_empty())
                    .map(str::to_owned),
            ),
        ),
    ];
    all.into_iter()
        .filter(|(_, lines)| !lines.is_empty())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No engine in CI has a GPU to hand out, so these settings are followed from the description alone.
    #[test]
    fn gpu_requests_and_devices_reach_docker_unchanged() {
        let host = json!({
            "DeviceRequests": [{"Driver": "nvidia", "Count": 0, "DeviceIDs": ["GPU-1"], "Capabilities": [["gpu"]]}],
            "Devices": [{"PathOnHost": "/dev/kfd", "PathInContainer": "/dev/kfd", "CgroupPermissions": "rwm"}],
            "Runtime": "nvidia",
        });
        let plan = Plan::new(
            &json!({"Config": {}, "HostConfig": host}),
            &json!({}),
            &Settings::default(),
        )
        .unwrap();
        let body: bollard::models::ContainerCreateBody = serde_json::from_value(plan.body).unwrap();
        assert_eq!(json!(body)["HostConfig"], host);
    }

    #[test]
    fn a_wrong_setting_is_shown_and_corrected_and_secrets_are_not_shown() {
        let live = json!({"Config": {"Env": ["PATH=/old", "SLOTS=1", "API_KEY=7", "DB=postgres://u:p@h"]}, "HostConfig": {}});
        let settings = Settings {
            declared: [("SLOTS".into(), "4".into())].into(),
            ..Settings::default()
        };
        let plan = Plan::new(&live, &json!({"Env": ["PATH=/old"]}), &settings).unwrap();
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

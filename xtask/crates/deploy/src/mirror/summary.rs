//! What is carried over to the new container, as lines for the user.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{fields, items, text};

const LIMITS: [&str; 5] = ["Memory", "NanoCpus", "CpusetCpus", "PidsLimit", "ShmSize"];

/// `host` is the new container's `HostConfig`.
pub(super) fn summary(host: &Value, live: &Value) -> BTreeMap<&'static str, Vec<String>> {
    let mut lines: BTreeMap<_, Vec<String>> = BTreeMap::new();
    let mut add = |kind, line| lines.entry(kind).or_default().push(line);

    for (port, bindings) in fields(&host["PortBindings"]) {
        for binding in items(bindings) {
            let ip = text(&binding["HostIp"]);
            let host_port = text(&binding["HostPort"]);
            add("ports", format!("{ip}:{host_port} -> {port}"));
        }
    }
    for mount in items(&live["Mounts"]) {
        let source = mount["Name"].as_str().unwrap_or(text(&mount["Source"]));
        let target = text(&mount["Destination"]);
        add("mounts", format!("{source} -> {target}"));
    }
    for device in items(&host["Devices"]) {
        add("devices", text(&device["PathOnHost"]).into());
    }
    for request in items(&host["DeviceRequests"]) {
        add("GPU requests", request.to_string());
    }
    for group in items(&host["GroupAdd"]) {
        add("groups", text(group).into());
    }
    for (network, _) in fields(&live["NetworkSettings"]["Networks"]) {
        add("networks", network.clone());
    }
    for limit in LIMITS {
        let value = &host[limit];
        let is_unset = value.is_null() || value == 0 || value == "";
        if !is_unset {
            add("limits", format!("{limit} {value}"));
        }
    }
    let restart = text(&host["RestartPolicy"]["Name"]);
    if !restart.is_empty() {
        add("restart", restart.into());
    }
    lines
}

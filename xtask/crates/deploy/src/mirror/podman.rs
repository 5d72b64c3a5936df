//! Where Podman describes a container otherwise than Docker does.

use dunnage_store::{Result, bad_input};
use serde_json::Value;

use super::{items, text};

/// Podman lists the variables that it fills in among the container's own.
const FILLED_IN: [&str; 5] = [
    "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "TERM=xterm",
    "container=podman",
    "HOME=",
    "HOME=/root",
];

/// The description without the variables that Podman filled in. `inherited` is the run
/// configuration of the container's image.
pub(crate) fn with_own_variables(live: &Value, inherited: &Value) -> Value {
    let mut described = live.clone();
    let hostname = format!("HOSTNAME={}", text(&live["Config"]["Hostname"]));
    let is_filled_in = |pair: &Value| {
        let is_default = FILLED_IN.contains(&text(pair)) || *pair == hostname;
        is_default && !items(&inherited["Env"]).any(|of_image| of_image == pair)
    };
    if let Some(variables) = described["Config"]["Env"].as_array_mut() {
        variables.retain(|pair| !is_filled_in(pair));
    }

    described
}

/// The description that Docker would give of the container.
pub(crate) fn as_docker_describes(live: &Value, inherited: &Value) -> Result<Value> {
    refuse_nvidia_devices(live)?;
    let mut described = with_own_variables(live, inherited);

    // Podman leaves out a device's permissions, and then refuses a device that has none.
    let devices = described["HostConfig"]["Devices"].as_array_mut();
    for device in devices.into_iter().flatten() {
        if text(&device["CgroupPermissions"]).is_empty() {
            device["CgroupPermissions"] = "rwm".into();
        }
    }
    Ok(described)
}

/// Podman lists the device files that a CDI device brought, and not the request. A mirror would get
/// the files without the driver's libraries.
fn refuse_nvidia_devices(live: &Value) -> Result<()> {
    let mut devices = items(&live["HostConfig"]["Devices"]);
    if devices.any(|device| text(&device["PathOnHost"]).starts_with("/dev/nvidia")) {
        let error = bad_input!("Podman does not say how it was given its NVIDIA GPUs");
        return Err(error.hint("run it under Compose, or make the new container by hand"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nvidia_devices_are_not_mirrored_without_their_driver() {
        let live = json!({"HostConfig": {"Devices": [{"PathOnHost": "/dev/nvidia0"}]}});
        let error = as_docker_describes(&live, &Value::Null).unwrap_err();
        assert!(error.message.contains("NVIDIA"));
    }
}

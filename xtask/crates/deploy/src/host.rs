//! Refuses a host that the image will not run on, before anything is stopped.

use dunnage_assemble::check_image_on_host;
use dunnage_inspect::{Gpu, Host, Target, variable};
use dunnage_oci::Platform;
use dunnage_release::verbs::verify::Admitted;
use dunnage_store::{Result, progress, refused};
use serde_json::Value;

use crate::mirror::{items, text};

/// The variables by which a container changes what it asks of its host.
const VENDORS_PREFIXES: [&str; 2] = ["NVIDIA_", "HSA_"];

/// Each of these can hide some of the GPUs that a container was given.
const SELECTORS: [&str; 3] = [
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
];

/// How many of one vendor's GPUs a container gets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Share {
    None,
    Some,
    All,
}

pub(crate) fn platform_of(host: &Host) -> Result<Option<Platform>> {
    host.platform.as_deref().map(str::parse).transpose()
}

/// `env` is added to the image's.
pub(crate) fn require_suitable(image: &Admitted, host: &Host, env: &[String]) -> Result<()> {
    let declared = &image.gated.gate.options;
    let verdict = check_image_on_host(&image.opened.image, &image.files, declared, host, env);
    let account = verdict.to_text("this host");
    if !verdict.suits() {
        let hint = "if the service sees another machine, or only some GPUs, give that profile \
                    with --host FILE";
        return Err(refused!("{}", account.trim_end()).hint(hint));
    }
    for finding in &verdict.findings {
        progress::note(format!("warning: {finding}"));
    }
    Ok(())
}

/// The variables in the request for a container that bear on its host.
pub(crate) fn vendors_variables(container: &Value) -> Vec<String> {
    let variables = items(&container["Env"]).map(text);
    let is_vendors = |pair: &&str| VENDORS_PREFIXES.iter().any(|it| pair.starts_with(it));
    variables.filter(is_vendors).map(Into::into).collect()
}

/// `host`, with only the GPUs that the container gets. `inherited` is its image's environment.
pub(crate) fn as_seen_by(container: &Value, inherited: &[String], mut host: Host) -> Host {
    let mut env = inherited.to_vec();
    env.extend(items(&container["Env"]).map(|pair| text(pair).to_owned()));

    let settings = &container["HostConfig"];
    let mut nvidia = nvidia_share(settings, &env);
    let mut amd = amd_share(settings);
    if SELECTORS.iter().any(|name| variable(&env, name).is_some()) {
        nvidia = nvidia.min(Share::Some);
        amd = amd.min(Share::Some);
    }
    if nvidia == Share::None {
        host.nvidia_driver = None;
    }
    let Some(gpus) = host.gpus.take() else {
        if nvidia.max(amd) != Share::None {
            progress::note("note: the host's GPUs are unknown, so give --host FILE to check them");
        }
        return host;
    };

    if gpus.is_empty() {
        host.gpus = Some(gpus);
        return host;
    }

    let (of_nvidia, of_amd): (Vec<Gpu>, Vec<Gpu>) = gpus
        .into_iter()
        .partition(|gpu| matches!(gpu.arch, Target::Sm(_)));
    let mut seen = Vec::new();
    for (share, gpus) in [(nvidia, of_nvidia), (amd, of_amd)] {
        let are_alike = gpus.windows(2).all(|pair| pair[0].arch == pair[1].arch);
        match share {
            Share::None => {}
            Share::Some if !are_alike => progress::note(
                "note: it uses only some of the host's GPUs, so give --host FILE to check them",
            ),
            _ => seen.extend(gpus),
        }
    }
    // With none in sight it may still get one in a way that is not known here.
    host.gpus = Some(seen).filter(|seen| !seen.is_empty());
    host
}

fn nvidia_share(settings: &Value, env: &[String]) -> Share {
    let mut share = share_of_requests(settings, |request| !is_for_amd(request));
    if settings["Runtime"] == "nvidia" {
        share = share.max(match variable(env, "NVIDIA_VISIBLE_DEVICES") {
            None | Some("" | "none" | "void") => Share::None,
            Some("all") => Share::All,
            Some(_) => Share::Some,
        });
    }
    if devices(settings).any(|path| path.starts_with("/dev/nvidia")) {
        share = share.max(Share::Some);
    }
    share
}

fn amd_share(settings: &Value) -> Share {
    let has = |device: &str| devices(settings).any(|path| path.trim_end_matches('/') == device);
    let by_devices = if settings["Privileged"] == true || has("/dev/kfd") && has("/dev/dri") {
        Share::All
    } else if has("/dev/kfd") {
        Share::Some
    } else {
        Share::None
    };
    by_devices.max(share_of_requests(settings, is_for_amd))
}

fn devices(settings: &Value) -> impl Iterator<Item = &str> {
    items(&settings["Devices"]).map(|device| text(&device["PathOnHost"]))
}

fn is_for_amd(request: &Value) -> bool {
    let mut names = items(&request["DeviceIDs"]).map(text);
    request["Driver"] == "amd" || names.any(|name| name.starts_with("amd.com/"))
}

/// By `--gpus`, or by a CDI name such as `nvidia.com/gpu=all`.
fn share_of_requests(settings: &Value, is_of_vendor: impl Fn(&Value) -> bool) -> Share {
    let share = |request: &Value| {
        let mut names = items(&request["DeviceIDs"]).map(text);
        if request["Count"] == -1 || names.any(|name| name.ends_with("all")) {
            Share::All
        } else {
            Share::Some
        }
    };
    let requests = items(&settings["DeviceRequests"]).filter(|it| is_of_vendor(it));
    requests.map(share).max().unwrap_or(Share::None)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_container_is_checked_against_the_gpus_that_it_gets() {
        let gpus = r#"{"gpus": [{"arch": "sm_120"}, {"arch": "sm_75"}, {"arch": "gfx1151"}]}"#;
        let device = |path: &str| json!({"PathOnHost": path});
        let request = |request: Value| json!({"DeviceRequests": [request]});
        let by_runtime = json!({"Runtime": "nvidia"});
        for (settings, variable, seen) in [
            (json!({}), "", ""),
            (request(json!({"Count": -1})), "", "sm_75, sm_120"),
            (request(json!({"Count": -1})), "CUDA_VISIBLE_DEVICES=0", ""),
            (request(json!({"DeviceIDs": ["1"]})), "", ""),
            (
                request(json!({"DeviceIDs": ["nvidia.com/gpu=all"]})),
                "",
                "sm_75, sm_120",
            ),
            (
                request(json!({"DeviceIDs": ["amd.com/gpu=0"]})),
                "",
                "gfx1151",
            ),
            (by_runtime.clone(), "", ""),
            (by_runtime, "NVIDIA_VISIBLE_DEVICES=all", "sm_75, sm_120"),
            (
                json!({"Devices": [device("/dev/kfd"), device("/dev/dri")]}),
                "",
                "gfx1151",
            ),
        ] {
            let container = json!({"HostConfig": settings});
            let host = as_seen_by(&container, &[variable.into()], Host::parse(gpus).unwrap());
            assert_eq!(host.to_string(), seen, "{container} {variable}");
        }

        let with_none = Host::parse(r#"{"gpus": []}"#).unwrap();
        assert_eq!(as_seen_by(&json!({}), &[], with_none).to_string(), "no GPU");
    }
}

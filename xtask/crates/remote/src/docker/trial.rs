//! Containers that are run for a test.

use std::path::Path;
use std::time::{Duration, Instant};

use dunnage_store::{Result, progress, refused};
use serde_json::{Value, json};

use super::{Container, Engine};

const AMD_DEVICES: [&str; 2] = ["/dev/kfd", "/dev/dri"];
/// As the `Count` of a device request.
const ALL_GPUS: i64 = -1;
const ALL_NVIDIA_GPUS_BY_CDI: &str = "nvidia.com/gpu=all";
const POLL: Duration = Duration::from_millis(50);
const MAX_LOG_LINES: usize = 10_000;

/// A container that is started for a test, and removed when this is dropped.
pub struct Trial<'a>(pub Container<'a>);

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        let _ = self.0.remove(true);
    }
}

/// What a [`Trial`] is given.
#[derive(Default)]
pub struct Setting<'a> {
    /// Replaces the image's entrypoint and command.
    pub command: Option<&'a [String]>,
    /// Published on loopback.
    pub port: Option<u16>,
    /// A path of the host, and where it is mounted read-only.
    pub mount: Option<(&'a Path, &'a str)>,
    pub env: Vec<String>,
    pub nvidia: bool,
    pub amd: bool,
}

impl Setting<'_> {
    fn body_without_gpus(&self, image: &str) -> Value {
        let mut body = json!({"Image": image, "Entrypoint": self.command, "Env": self.env});
        if let Some(port) = self.port {
            let port = format!("{port}/tcp");
            body["ExposedPorts"][&port] = json!({});
            body["HostConfig"]["PortBindings"][&port] = json!([{"HostIp": "127.0.0.1"}]);
        }
        if let Some((source, target)) = self.mount {
            body["HostConfig"]["Mounts"] = json!([
                {"Type": "bind", "Source": source, "Target": target, "ReadOnly": true}
            ]);
        }
        body
    }

    fn body(&self, image: &str, is_podman: bool) -> Value {
        let mut body = self.body_without_gpus(image);
        if self.amd {
            let devices = AMD_DEVICES.map(|path| {
                json!({"PathOnHost": path, "PathInContainer": path, "CgroupPermissions": "rwm"})
            });
            body["HostConfig"]["Devices"] = json!(devices);
        }
        if self.nvidia {
            // Podman passes over any request that is not for a CDI device, and says nothing.
            let request = match is_podman {
                true => json!({"Driver": "cdi", "DeviceIDs": [ALL_NVIDIA_GPUS_BY_CDI]}),
                false => json!({"Count": ALL_GPUS, "Capabilities": [["gpu"]]}),
            };
            body["HostConfig"]["DeviceRequests"] = json!([request]);
        }
        body
    }
}

impl Engine {
    /// Starts the image `id`, with the GPUs that are asked for if the engine has any.
    pub fn try_out(&self, id: &str, setting: &Setting) -> Result<Trial<'_>> {
        start_with_gpus_if_any(id, setting, self.is_podman()?, |body| {
            let trial = Trial(self.create(None, body)?);
            trial.0.start()?;
            Ok(trial)
        })
    }
}

/// An engine's description does not tell whether it has a GPU: NVIDIA's hook needs no runtime, and
/// AMD's devices are plain files. Nor has a missing GPU a status code of its own. So the GPU is to
/// blame exactly if the same container starts without it.
fn start_with_gpus_if_any<T>(
    id: &str,
    setting: &Setting,
    is_podman: bool,
    mut start: impl FnMut(Value) -> Result<T>,
) -> Result<T> {
    let wants_gpus = setting.nvidia || setting.amd;
    match start(setting.body(id, is_podman)) {
        Err(error) if wants_gpus => {
            let started = start(setting.body_without_gpus(id))?;
            progress::note(format!(
                "note: Docker has no GPU to give, so this runs without one ({error})"
            ));
            Ok(started)
        }
        started => started,
    }
}

impl Trial<'_> {
    /// Whether the kernel refused its program, as it does one for another processor.
    pub fn could_not_be_executed(&self) -> bool {
        let output = self.0.logs(2).to_lowercase();
        output.lines().count() == 1 && output.contains("exec format error")
    }

    /// Its exit status and all that it printed.
    pub fn finish(&self, limit: Duration) -> Result<(i64, String)> {
        let started = Instant::now();
        loop {
            let state = &self.0.describe()?["State"];
            if state["Running"] != true {
                let status = state["ExitCode"].as_i64().unwrap_or(-1);
                return Ok((status, self.0.logs(MAX_LOG_LINES)));
            }
            if started.elapsed() > limit {
                return Err(refused!("it did not finish within {} s", limit.as_secs()));
            }
            std::thread::sleep(POLL);
        }
    }
}

#[cfg(test)]
mod tests {
    use dunnage_store::failed;

    use super::*;

    fn has_gpus(body: &Value) -> bool {
        let host = &body["HostConfig"];
        host["Devices"].is_array() || host["DeviceRequests"].is_array()
    }

    #[test]
    fn gpus_are_left_out_only_if_that_makes_the_container_start() {
        for nvidia in [true, false] {
            let setting = Setting {
                nvidia,
                amd: !nvidia,
                ..Setting::default()
            };
            assert!(has_gpus(
                &start_with_gpus_if_any("id", &setting, false, Ok).unwrap()
            ));

            let without_gpu = |body| {
                if has_gpus(&body) {
                    Err(failed!("in any words"))
                } else {
                    Ok(())
                }
            };
            start_with_gpus_if_any("id", &setting, false, without_gpu).unwrap();

            let broken = |body| Err::<(), _>(failed!("GPUs: {}", has_gpus(&body)));
            let error = start_with_gpus_if_any("id", &setting, false, broken).unwrap_err();
            assert_eq!(error.message, "GPUs: false");
        }
    }

    #[test]
    fn a_container_that_wants_no_gpu_is_tried_once() {
        let mut tries = 0;
        let broken = |_| {
            tries += 1;
            Err::<(), _>(failed!("no space left on device"))
        };
        start_with_gpus_if_any("id", &Setting::default(), false, broken).unwrap_err();
        assert_eq!(tries, 1);
    }
}

//! Containers: asking one over HTTP, and running one for a test.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bollard::models::{ContainerCreateBody, ContainerInspectResponse};
use bollard::query_parameters as query;
use dunnage_store::{Context, Result, failed, refused};
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use super::{Engine, remote_host};

const MAX_ANSWER: u64 = 16 << 20;

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on, Ctrl-C or a lost terminal only fails the wait for a container, so that a switch can be undone.
pub fn defer_interrupts() -> Result<()> {
    use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
    let register = |signal| signal_hook::flag::register(signal, INTERRUPTED.clone()).map(drop);
    [SIGHUP, SIGINT, SIGTERM]
        .into_iter()
        .try_for_each(register)
        .or_failed("cannot handle signals")
}

#[derive(Clone)]
pub struct Container<'a> {
    pub engine: &'a Engine,
    pub id: String,
}

pub struct Answer {
    pub status: u16,
    pub body: String,
}

impl Engine {
    /// The container with exactly this name. Docker itself would also take it for the start of an ID.
    pub fn container(&self, name: &str) -> Result<Option<Container<'_>>> {
        let found = self.find(
            "inspect a container",
            self.docker.inspect_container(name, None),
        )?;
        let found = found.filter(|found| {
            found.name.as_deref().and_then(|own| own.strip_prefix('/')) == Some(name)
        });
        Ok(found
            .and_then(|found| found.id)
            .map(|id| Container { engine: self, id }))
    }

    pub fn create(&self, name: Option<&str>, body: Value) -> Result<Container<'_>> {
        let body: ContainerCreateBody =
            serde_json::from_value(body).or_failed("a container's settings")?;
        let options = query::CreateContainerOptions {
            name: name.map(str::to_owned),
            ..Default::default()
        };
        Ok(Container {
            engine: self,
            id: self
                .wait(
                    "create a container",
                    self.docker.create_container(Some(options), body),
                )?
                .id,
        })
    }
}

impl Container<'_> {
    pub fn inspect(&self) -> Result<Option<ContainerInspectResponse>> {
        self.engine.find(
            "inspect a container",
            self.engine.docker.inspect_container(&self.id, None),
        )
    }

    /// What `docker inspect` prints.
    pub fn describe(&self) -> Result<Value> {
        Ok(json!(self.inspect()?.ok_or_else(|| failed!(
            "the container {} is gone",
            &self.id[..12]
        ))?))
    }

    pub fn start(&self) -> Result<()> {
        self.engine
            .wait(
                "start the container",
                self.engine.docker.start_container(&self.id, None),
            )
            .map(drop)
    }

    pub fn stop(&self) -> Result<()> {
        self.engine
            .find(
                "stop the container",
                self.engine.docker.stop_container(&self.id, None),
            )
            .map(drop)
    }

    /// Removes it, running or not. Its anonymous volumes go too only if `with_volumes`.
    pub fn remove(&self, with_volumes: bool) -> Result<()> {
        let options = query::RemoveContainerOptions {
            force: true,
            v: with_volumes,
            ..Default::default()
        };
        self.engine
            .find(
                "remove a container",
                self.engine.docker.remove_container(&self.id, Some(options)),
            )
            .map(drop)
    }

    fn logs(&self, last_lines: &str) -> String {
        let options = query::LogsOptions {
            stdout: true,
            stderr: true,
            tail: last_lines.into(),
            ..Default::default()
        };
        let lines = self
            .engine
            .docker
            .logs(&self.id, Some(options))
            .map_ok(|line| line.to_string());
        // Some log drivers cannot be read back.
        self.engine
            .wait("show logs", lines.try_collect())
            .unwrap_or_default()
    }

    /// Fails, with the end of its output, unless it has been running since it was started.
    pub fn require_running(&self) -> Result<()> {
        let state = &self.describe()?["State"];
        if state["Running"] == true
            && state["Restarting"] != true
            && state["Health"]["Status"] != "unhealthy"
        {
            return Ok(());
        }
        let what = if state["Running"] == true {
            "is unhealthy".into()
        } else {
            format!("exited with status {}", state["ExitCode"])
        };
        Err(refused!(
            "the container {what}{}",
            self.logs("15")
                .lines()
                .map(|line| format!("\n  | {line}"))
                .collect::<String>()
        ))
    }

    /// Where `port` of this very container is reached, so that no other server can answer in its place.
    pub fn address(&self, port: u16) -> Result<String> {
        let described = self.describe()?;
        let remote = remote_host();
        let engine_host = remote.as_deref().unwrap_or("127.0.0.1");
        let (settings, published) = (
            &described["NetworkSettings"],
            &described["NetworkSettings"]["Ports"][format!("{port}/tcp")][0],
        );
        let mut own = settings["Networks"]
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(_, network)| network["IPAddress"].as_str());
        match (published["HostIp"].as_str(), published["HostPort"].as_str()) {
            (None | Some("" | "0.0.0.0" | "::"), Some(port)) => Ok(format!("{engine_host}:{port}")),
            (Some("127.0.0.1" | "::1"), _)
                if !["127.0.0.1", "localhost", "[::1]"].contains(&engine_host) =>
            {
                Err(
                    failed!("the port {port} is published on the loopback of {engine_host}")
                        .hint("run this there"),
                )
            }
            (Some(ip), Some(port)) => Ok(if ip.contains(':') {
                format!("[{ip}]:{port}")
            } else {
                format!("{ip}:{port}")
            }),
            _ if described["HostConfig"]["NetworkMode"] == "host" => {
                Ok(format!("{engine_host}:{port}"))
            }
            _ => own
                .find(|ip| !ip.is_empty())
                .map(|ip| format!("{ip}:{port}"))
                .ok_or_else(|| failed!("the container's port {port} cannot be reached")),
        }
    }

    /// One request to the container's `port`. An error is a failure to get any answer.
    pub fn ask(
        &self,
        port: u16,
        path: &str,
        body: Option<&str>,
        limit: Duration,
    ) -> Result<Answer> {
        let url = format!(
            "http://{}/{}",
            self.address(port)?,
            path.trim_start_matches('/')
        );
        let client = crate::http::client_builder().no_proxy().tls_certs_only([]);
        let exchange = async {
            let client = client.timeout(limit).build()?;
            let request = body.map_or(client.get(&url), |body| {
                client
                    .post(&url)
                    .header("content-type", "application/json")
                    .body(body.to_owned())
            });
            let (mut response, mut bytes) = (request.send().await?, Vec::new());
            while let Some(piece) = response
                .chunk()
                .await?
                .filter(|_| (bytes.len() as u64) < MAX_ANSWER)
            {
                bytes.extend(piece);
            }
            reqwest::Result::Ok(Answer {
                status: response.status().as_u16(),
                body: String::from_utf8_lossy(&bytes).into_owned(),
            })
        };
        self.engine.runtime.block_on(exchange).or_failed(path)
    }

    /// Polls until `is_ready`, and fails if the container stops first or `limit` passes.
    pub fn await_ready(&self, limit: Duration, mut is_ready: impl FnMut() -> bool) -> Result<()> {
        let started = Instant::now();
        while !is_ready() {
            self.require_running()?;
            if INTERRUPTED.load(Ordering::Relaxed) {
                return Err(failed!("interrupted"));
            }
            if started.elapsed() > limit {
                return Err(refused!(
                    "the container did not answer within {} s",
                    limit.as_secs()
                ));
            }
            std::thread::sleep(
                (started.elapsed() / 20)
                    .clamp(Duration::from_millis(5), Duration::from_millis(250)),
            );
        }
        Ok(())
    }
}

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

impl Engine {
    /// Starts the image `id`, with the GPUs that are asked for if the engine has any.
    pub fn try_out(&self, id: &str, setting: &Setting) -> Result<Trial<'_>> {
        let start = |with_gpus: bool| {
            let ports: HashMap<_, _> = setting
                .port
                .iter()
                .map(|port| (format!("{port}/tcp"), json!([{"HostIp": "127.0.0.1"}])))
                .collect();
            let mounts = setting
                .mount
                .iter()
                .map(|(from, to)| json!({"Type": "bind", "Source": from, "Target": to, "ReadOnly": true}));
            let devices = ["/dev/kfd", "/dev/dri"]
                .map(|path| json!({"PathOnHost": path, "PathInContainer": path, "CgroupPermissions": "rwm"}));
            let host = json!({
                "PortBindings": ports,
                "Mounts": Value::from_iter(mounts),
                "Devices": (with_gpus && setting.amd).then_some(devices),
                "DeviceRequests": (with_gpus && setting.nvidia).then(|| json!([{"Count": -1, "Capabilities": [["gpu"]]}])),
            });
            let exposed: HashMap<_, _> = ports.keys().map(|port| (port, json!({}))).collect();
            let body = json!({"Image": id, "Entrypoint": setting.command, "Env": setting.env, "ExposedPorts": exposed, "HostConfig": host});
            let trial = Trial(self.create(None, body)?);
            trial.0.start().map(|()| trial)
        };
        match start(true) {
            Err(error) if (setting.nvidia || setting.amd) && error.message.contains("device") => {
                dunnage_store::progress::note(
                    "note: Docker has no GPU to give, so this runs without one",
                );
                start(false)
            }
            started => started,
        }
    }
}

impl Trial<'_> {
    /// Its exit status and all that it printed.
    pub fn finish(&self, limit: Duration) -> Result<(i64, String)> {
        let (started, container) = (Instant::now(), &self.0);
        loop {
            match &container.describe()?["State"] {
                state if state["Running"] != true => {
                    return Ok((
                        state["ExitCode"].as_i64().unwrap_or(-1),
                        container.logs("10000"),
                    ));
                }
                _ if started.elapsed() > limit => {
                    return Err(refused!("it did not finish within {} s", limit.as_secs()));
                }
                _ => std::thread::sleep(Duration::from_millis(50)),
            }
        }
    }
}

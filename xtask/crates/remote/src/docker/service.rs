//! The server in a container: where it listens, asking it over HTTP, and waiting for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use dunnage_store::{Context, Result, failed, refused};
use reqwest::header::CONTENT_TYPE;
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::Container;
use crate::http;

const MAX_ANSWER: usize = 16 << 20;
const SHORTEST_POLL: Duration = Duration::from_millis(5);
const LONGEST_POLL: Duration = Duration::from_millis(250);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// From now on, Ctrl-C or a lost terminal only fails the wait for a container, so that a switch can
/// be undone.
pub fn defer_interrupts() -> Result<()> {
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, INTERRUPTED.clone())
            .or_failed("cannot handle signals")?;
    }
    Ok(())
}

pub struct Answer {
    pub status: u16,
    pub body: String,
}

impl Container<'_> {
    /// Where `port` of this very container is reached, so that no other server answers for it.
    pub fn address(&self, port: u16) -> Result<String> {
        let engine_host = self.engine.remote_host();
        let engine_host = engine_host.unwrap_or_else(|| "127.0.0.1".into());
        address_in(&self.describe()?, port, &engine_host)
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
        let answer = self.engine.runtime.block_on(exchange(&url, body, limit));
        let without_query = path.split_once('?').map_or(path, |(path, _)| path);
        answer
            .map_err(reqwest::Error::without_url)
            .or_failed(without_query)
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
                let seconds = limit.as_secs();
                return Err(refused!("the container did not answer within {seconds} s"));
            }
            // Polling adds at most a twentieth to the time without service.
            let pause = started.elapsed() / 20;
            std::thread::sleep(pause.clamp(SHORTEST_POLL, LONGEST_POLL));
        }
        Ok(())
    }
}

/// `described` is what `docker inspect` prints.
fn address_in(described: &Value, port: u16, engine_host: &str) -> Result<String> {
    let settings = &described["NetworkSettings"];
    let engine_is_here = ["127.0.0.1", "localhost", "[::1]"].contains(&engine_host);
    let published = &settings["Ports"][format!("{port}/tcp")][0];
    if let Some(host_port) = published["HostPort"].as_str() {
        return match published["HostIp"].as_str().unwrap_or_default() {
            "" | "0.0.0.0" | "::" => Ok(format!("{engine_host}:{host_port}")),
            "127.0.0.1" | "::1" if !engine_is_here => {
                let error =
                    failed!("the port {port} is published on the loopback of {engine_host}");
                Err(error.hint("run this there"))
            }
            ipv6 if ipv6.contains(':') => Ok(format!("[{ipv6}]:{host_port}")),
            ipv4 => Ok(format!("{ipv4}:{host_port}")),
        };
    }

    if described["HostConfig"]["NetworkMode"] == "host" {
        return Ok(format!("{engine_host}:{port}"));
    }
    // A container's own address means something only on the engine's machine.
    if !engine_is_here {
        let error = failed!("the port {port} is not published on {engine_host}");
        return Err(error.hint("publish it, or run this there"));
    }
    for (_, network) in settings["Networks"].as_object().into_iter().flatten() {
        if let Some(ip) = network["IPAddress"].as_str()
            && !ip.is_empty()
        {
            return Ok(format!("{ip}:{port}"));
        }
    }
    Err(failed!("the container's port {port} cannot be reached"))
}

/// A GET, or a POST of JSON.
async fn exchange(url: &str, body: Option<&str>, limit: Duration) -> reqwest::Result<Answer> {
    let client = http::client_builder()
        .no_proxy()
        .tls_certs_only([])
        .timeout(limit)
        .build()?;
    let request = match body {
        None => client.get(url),
        Some(json) => client
            .post(url)
            .header(CONTENT_TYPE, "application/json")
            .body(json.to_owned()),
    };

    let mut response = request.send().await?;
    let mut bytes = Vec::new();
    while bytes.len() < MAX_ANSWER
        && let Some(piece) = response.chunk().await?
    {
        bytes.extend(piece);
    }
    Ok(Answer {
        status: response.status().as_u16(),
        body: String::from_utf8_lossy(&bytes).into_owned(),
    })
}

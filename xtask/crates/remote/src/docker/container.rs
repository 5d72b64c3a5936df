//! Making, inspecting, starting and removing containers.

use bollard::models::{ContainerCreateBody, ContainerInspectResponse};
use bollard::query_parameters as query;
use dunnage_store::{Context, Result, failed, refused};
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use super::Engine;

/// How much of a container's output is shown when it fails.
const LAST_LINES: usize = 15;

#[derive(Clone)]
pub struct Container<'a> {
    pub engine: &'a Engine,
    pub id: String,
}

impl Engine {
    /// The container with exactly this name. Docker would also take it for the start of an ID.
    pub fn container(&self, name: &str) -> Result<Option<Container<'_>>> {
        let call = self.docker.inspect_container(name, None);
        let Some(found) = self.find("inspect a container", call)? else {
            return Ok(None);
        };
        if found.name != Some(format!("/{name}")) {
            return Ok(None);
        }
        Ok(found.id.map(|id| Container { engine: self, id }))
    }

    pub fn create(&self, name: Option<&str>, body: Value) -> Result<Container<'_>> {
        let body: ContainerCreateBody =
            serde_json::from_value(body).or_failed("a container's settings")?;
        let options = query::CreateContainerOptions {
            name: name.map(str::to_owned),
            ..Default::default()
        };
        let call = self.docker.create_container(Some(options), body);
        let id = self.wait("create a container", call)?.id;
        Ok(Container { engine: self, id })
    }
}

impl Container<'_> {
    pub fn inspect(&self) -> Result<Option<ContainerInspectResponse>> {
        let call = self.engine.docker.inspect_container(&self.id, None);
        self.engine.find("inspect a container", call)
    }

    /// What `docker inspect` prints.
    pub fn describe(&self) -> Result<Value> {
        match self.inspect()? {
            Some(described) => Ok(json!(described)),
            None => Err(failed!("the container {:.12} is gone", self.id)),
        }
    }

    pub fn start(&self) -> Result<()> {
        let call = self.engine.docker.start_container(&self.id, None);
        self.engine.wait("start the container", call)?;
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        let call = self.engine.docker.stop_container(&self.id, None);
        self.engine.find("stop the container", call)?;
        Ok(())
    }

    /// Removes it, running or not. Its anonymous volumes go too only if `with_volumes`.
    pub fn remove(&self, with_volumes: bool) -> Result<()> {
        let options = query::RemoveContainerOptions {
            force: true,
            v: with_volumes,
            ..Default::default()
        };
        let call = self.engine.docker.remove_container(&self.id, Some(options));
        self.engine.find("remove a container", call)?;
        Ok(())
    }

    pub(super) fn logs(&self, last_lines: usize) -> String {
        let options = query::LogsOptions {
            stdout: true,
            stderr: true,
            tail: last_lines.to_string(),
            ..Default::default()
        };
        let lines = self.engine.docker.logs(&self.id, Some(options));
        let text = lines.map_ok(|line| line.to_string()).try_collect();
        // Some log drivers cannot be read back.
        self.engine.wait("show logs", text).unwrap_or_default()
    }

    /// Fails, with the end of its output, unless it has been running since it was started.
    pub fn require_running(&self) -> Result<()> {
        let state = &self.describe()?["State"];
        let mut problem = if state["Running"] != true {
            format!("exited with status {}", state["ExitCode"])
        } else if state["Restarting"] == true || state["Health"]["Status"] == "unhealthy" {
            "is unhealthy".into()
        } else {
            return Ok(());
        };

        for line in self.logs(LAST_LINES).lines() {
            problem += &format!("\n  | {line}");
        }
        Err(refused!("the container {problem}"))
    }
}

//! Puts a recipe's probes to a container.

use std::time::Duration;

use dunnage_recipe::{Probe, Service};
use dunnage_remote::docker::Container;
use dunnage_store::{Result, refused};
use serde_json::Value;

/// Long enough to load a model from a slow disk.
const ANSWER_LIMIT: Duration = Duration::from_secs(600);
/// How a server says that it is still loading.
const SERVICE_UNAVAILABLE: u16 = 503;

#[derive(Clone, Copy)]
pub struct Prober<'a> {
    pub service: &'a Service,
    /// The version that the container must report.
    pub version: &'a str,
}

/// The start of a text that may be long.
pub(crate) fn excerpt(text: &str) -> String {
    text.trim().chars().take(300).collect()
}

impl Prober<'_> {
    /// Returns as soon as the service answers at all.
    pub fn await_answer(&self, container: &Container, limit: Duration) -> Result<()> {
        let port = self.service.port;
        if let Err(unreachable) = container.address(port) {
            // A container that has stopped has no address, and its output says why.
            container.require_running()?;
            return Err(unreachable);
        }

        let first_get = self.service.probes.iter().find(|it| it.body.is_none());
        let path = first_get.map_or("/", |probe| &probe.path);
        container.await_ready(limit, || {
            let answer = container.ask(port, path, None, Duration::from_secs(2));
            answer.is_ok_and(|answer| answer.status != SERVICE_UNAVAILABLE)
        })
    }

    pub fn put_all(&self, container: &Container, probes: &[Probe]) -> Result<()> {
        for probe in probes {
            self.put(container, probe, None)?;
        }
        Ok(())
    }

    /// `earlier_count` is the length that the probe's list must still have.
    pub fn put(
        &self,
        container: &Container,
        probe: &Probe,
        earlier_count: Option<usize>,
    ) -> Result<()> {
        let path = &probe.path;
        let found = self.answer(container, probe, ANSWER_LIMIT)?;
        let text = match &found {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let stamped = |wanted: &String| wanted.replace("{version}", self.version);

        if let Some(wanted) = probe.equals.as_ref().map(stamped)
            && text != wanted
        {
            return Err(refused!("{path} gave `{}`, not `{wanted}`", excerpt(&text)));
        }
        if let Some(wanted) = probe.contains.as_ref().map(stamped)
            && !text.contains(&wanted)
        {
            let text = excerpt(&text);
            return Err(refused!("{path} gave `{text}`, which lacks `{wanted}`"));
        }
        for wanted in probe.count.into_iter().chain(earlier_count) {
            let count = length_of(probe, &found)?;
            if count != wanted {
                return Err(refused!("{path} lists {count}, not {wanted}"));
            }
        }
        Ok(())
    }

    /// The length of the list that a probe finds.
    pub fn count(&self, container: &Container, probe: &Probe, limit: Duration) -> Result<usize> {
        length_of(probe, &self.answer(container, probe, limit)?)
    }

    /// The part of the answer that the probe compares.
    fn answer(&self, container: &Container, probe: &Probe, limit: Duration) -> Result<Value> {
        let path = &probe.path;
        let answer = container
            .ask(self.service.port, path, probe.body.as_deref(), limit)
            .map_err(|error| refused!("{error}"))?;
        let shown = excerpt(&answer.body);
        if !(200..300).contains(&answer.status) {
            return Err(refused!("{path} answered {}: {shown}", answer.status));
        }

        let whole = serde_json::from_str(&answer.body).unwrap_or(Value::from(answer.body.trim()));
        let field = probe.field.as_deref().unwrap_or_default();
        match whole.pointer(field) {
            Some(part) => Ok(part.clone()),
            None => Err(refused!("{path} has no {field} in its answer: {shown}")),
        }
    }
}

fn length_of(probe: &Probe, found: &Value) -> Result<usize> {
    match found {
        Value::Array(items) => Ok(items.len()),
        // Go writes an empty list as null.
        Value::Null => Ok(0),
        other => {
            let shown = excerpt(&other.to_string());
            Err(refused!("{} gave no list to count: {shown}", probe.path))
        }
    }
}

//! `[config.healthcheck]`

use dunnage_store::{Result, bad_input};
use jiff::SignedDuration;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

/// Docker refuses a shorter one.
const SHORTEST_DURATION: SignedDuration = SignedDuration::from_millis(1);

/// How the engine asks a container whether it is well. It replaces the base's.
/// A duration is written as `"30s"`, `"1m30s"` or `"500ms"`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Healthcheck {
    /// `["CMD", PROGRAM, …]`, `["CMD-SHELL", SCRIPT]` or `["NONE"]`. A string is a script.
    test: Test,
    /// The time between checks.
    interval: Option<String>,
    /// A check that takes longer has failed.
    timeout: Option<String>,
    /// Failures do not count for this long after the start.
    start_period: Option<String>,
    /// The time between checks in that period.
    start_interval: Option<String>,
    /// How many failures in a row make the container unhealthy.
    retries: Option<u32>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a list such as [\"CMD\", \"/usr/bin/check\"]")]
#[schemars(rename = "HealthTest")]
enum Test {
    Words(Vec<String>),
    Script(String),
}

impl Healthcheck {
    fn words(&self) -> Vec<&str> {
        match &self.test {
            Test::Words(words) => words.iter().map(String::as_str).collect(),
            Test::Script(script) => vec!["CMD-SHELL", script],
        }
    }

    /// The program that the engine starts.
    pub fn program(&self) -> Option<&str> {
        match self.words()[..] {
            ["CMD", program, ..] => Some(program),
            ["CMD-SHELL", _] => Some("/bin/sh"),
            _ => None,
        }
    }

    /// As an image's config has it.
    pub(crate) fn to_config(&self) -> Result<Value> {
        let words = self.words();
        let is_test = match words[..] {
            ["CMD", command, ..] | ["CMD-SHELL", command] => !command.trim().is_empty(),
            _ => words == ["NONE"],
        };
        if !is_test {
            return Err(bad_input!(
                "`test` is [\"CMD\", PROGRAM, …], [\"CMD-SHELL\", SCRIPT] or [\"NONE\"]"
            ));
        }

        let mut config = json!({"Test": words});
        let durations = [
            ("Interval", &self.interval),
            ("Timeout", &self.timeout),
            ("StartPeriod", &self.start_period),
            ("StartInterval", &self.start_interval),
        ];
        for (key, duration) in durations {
            if let Some(duration) = duration {
                config[key] = nanoseconds(duration)?.into();
            }
        }
        if let Some(retries) = self.retries {
            config["Retries"] = retries.into();
        }
        Ok(config)
    }
}

/// Zero stands for the engine's default.
fn nanoseconds(text: &str) -> Result<i64> {
    let duration = text.trim().parse::<SignedDuration>().ok();
    let duration = duration.filter(|it| it.is_zero() || *it >= SHORTEST_DURATION);
    let nanoseconds = duration.and_then(|it| it.as_nanos().try_into().ok());
    nanoseconds.ok_or_else(|| {
        bad_input!("`{text}` is not a duration of 1ms or more, such as \"30s\" or \"1m30s\"")
    })
}

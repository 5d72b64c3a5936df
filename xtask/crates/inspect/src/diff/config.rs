//! The run configuration as a flat list of settings, the same whichever tool wrote it.

use std::collections::BTreeMap;

use serde_json::Value;

/// Labels, and what Docker's first builder left of the container that it built in.
const NOT_SETTINGS: [&str; 5] = ["Labels", "Image", "Hostname", "Domainname", "ArgsEscaped"];

pub(super) fn settings(config: &Value) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    for (key, value) in config
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, _)| !NOT_SETTINGS.contains(&key.as_str()))
    {
        match (key.as_str(), value) {
            ("Env", Value::Array(pairs)) => {
                settings.extend(pairs.iter().filter_map(Value::as_str).map(|pair| {
                    let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
                    (format!("Env {name}"), value.to_owned())
                }))
            }
            // Some tools write out the defaults, and others leave them out.
            (_, Value::Null | Value::Bool(false)) => {}
            (_, Value::Array(items)) if items.is_empty() => {}
            (_, Value::String(text)) if text.is_empty() || (key == "WorkingDir" && text == "/") => {
            }
            (_, Value::String(text)) => _ = settings.insert(key.clone(), text.clone()),
            (_, Value::Object(fields)) => settings.extend(fields.iter().map(|(name, value)| {
                let is_member_of_set = value.as_object().is_some_and(|fields| fields.is_empty());
                (
                    format!("{key} {name}"),
                    if is_member_of_set {
                        "declared".into()
                    } else {
                        value.to_string()
                    },
                )
            })),
            _ => _ = settings.insert(key.clone(), value.to_string()),
        }
    }
    settings
}

//! The run configuration as a flat list of settings, the same whichever tool wrote it.

use std::collections::BTreeMap;

use serde_json::Value;

/// Labels, and what Docker's first builder left of the container that it built in.
const NOT_SETTINGS: [&str; 5] = ["Labels", "Image", "Hostname", "Domainname", "ArgsEscaped"];

pub(crate) fn settings(config: &Value) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    let Some(config) = config.as_object() else {
        return settings;
    };

    for (key, value) in config {
        if NOT_SETTINGS.contains(&key.as_str()) || is_default(key, value) {
            continue;
        }
        match value {
            Value::Array(pairs) if key == "Env" => {
                for pair in pairs.iter().filter_map(Value::as_str) {
                    let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
                    settings.insert(format!("Env {name}"), value.to_owned());
                }
            }
            Value::Object(fields) => {
                for (name, value) in fields {
                    settings.insert(format!("{key} {name}"), field_text(value));
                }
            }
            Value::String(text) => {
                settings.insert(key.clone(), text.clone());
            }
            _ => {
                settings.insert(key.clone(), value.to_string());
            }
        }
    }
    settings
}

/// Some tools write out the defaults, and others leave them out.
fn is_default(key: &str, value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::String(text) => text.is_empty() || (key == "WorkingDir" && text == "/"),
        _ => false,
    }
}

/// Go writes a set, such as `ExposedPorts`, as an object whose values are all `{}`.
fn field_text(value: &Value) -> String {
    match value {
        Value::Object(fields) if fields.is_empty() => "declared".into(),
        _ => value.to_string(),
    }
}

//! The variables of the new container, and how they differ from the live one's.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use super::{items, text};

const SECRET_WORDS: [&str; 7] = [
    "KEY",
    "TOKEN",
    "SECRET",
    "PASS",
    "AUTH",
    "CREDENTIAL",
    "PIN",
];
const LONGEST_SHOWN_NUMBER: usize = 6;
/// For a variable that the recipe declares with another value.
const LONGEST_SHOWN_SETTING: usize = 8;

/// What a deployment changes on top of the mirror.
#[derive(Default)]
pub struct Settings {
    /// From the recipe.
    pub declared: BTreeMap<String, String>,
    /// From the command line, which wins. `None` removes a variable.
    pub given: BTreeMap<String, Option<String>>,
}

/// A variable that changes, or that the recipe does not account for.
#[derive(Debug, PartialEq, Serialize)]
pub struct Drift {
    pub variable: String,
    pub live: Option<String>,
    pub new: Option<String>,
    pub why: &'static str,
}

pub(super) struct Environment {
    /// The new container's `Env`.
    pub list: Vec<String>,
    pub drift: Vec<Drift>,
    /// The variables to which the recipe or the user gives another value.
    pub changed: Vec<String>,
    /// Those that only the old image set.
    pub vanishing: Vec<String>,
}

impl Environment {
    /// The lists are the `Env` of the live container, of its image and of the new image.
    pub fn new(
        live_list: &Value,
        inherited_list: &Value,
        next_list: &Value,
        settings: &Settings,
    ) -> Self {
        let live = variables(live_list);
        let inherited = variables(inherited_list);

        // Each variable that the container sets itself, with its new value and the reason for it.
        let mut own = BTreeMap::new();
        for (&name, &value) in &live {
            if inherited.get(name) != Some(&value) {
                own.insert(name, (Some(value), "not in the recipe"));
            }
        }
        for (name, value) in &settings.declared {
            own.insert(name.as_str(), (Some(value.as_str()), "the recipe's"));
        }
        for (name, value) in &settings.given {
            own.insert(name.as_str(), (value.as_deref(), "given"));
        }

        let mut list = Vec::new();
        let mut drift = Vec::new();
        let mut changed = Vec::new();
        for (&name, &(new, why)) in &own {
            list.push(match new {
                Some(value) => format!("{name}={value}"),
                // A name with no `=` tells Docker to leave out a variable that the image sets.
                None => name.into(),
            });

            let old = live.get(name).copied();
            if old != new {
                changed.push(name.into());
            }
            if old != new || !settings.declared.contains_key(name) {
                let show = |value| shown(name, value, settings);
                drift.push(Drift {
                    variable: name.into(),
                    live: old.map(show),
                    new: new.map(show),
                    why,
                });
            }
        }

        for entry in items(live_list).map(text) {
            let is_left_out = !entry.contains('=');
            if is_left_out && !own.contains_key(entry) {
                list.push(entry.into());
            }
        }
        let next = variables(next_list);
        let mut vanishing = Vec::new();
        for (&name, &value) in &live {
            if !own.contains_key(name) && !next.contains_key(name) {
                vanishing.push(name.into());
                drift.push(Drift {
                    variable: name.into(),
                    live: Some(shown(name, value, settings)),
                    new: None,
                    why: "only the old image set it",
                });
            }
        }

        Self {
            list,
            drift,
            changed,
            vanishing,
        }
    }
}

fn variables(list: &Value) -> BTreeMap<&str, &str> {
    items(list)
        .filter_map(|pair| text(pair).split_once('='))
        .collect()
}

/// Any value may be a secret, so only switches, small numbers and the recipe's settings are shown.
fn shown(variable: &str, value: &str, settings: &Settings) -> String {
    let upper_case = variable.to_uppercase();
    let sounds_secret = SECRET_WORDS.iter().any(|word| upper_case.contains(word));
    let is_switch = ["true", "false", "on", "off", ""].contains(&value);
    let is_small_number = value.len() <= LONGEST_SHOWN_NUMBER && value.parse::<f64>().is_ok();
    let is_setting = settings
        .declared
        .get(variable)
        .is_some_and(|declared| declared == value || value.len() <= LONGEST_SHOWN_SETTING);

    if !sounds_secret && (is_switch || is_small_number || is_setting) {
        value.into()
    } else {
        "(hidden)".into()
    }
}

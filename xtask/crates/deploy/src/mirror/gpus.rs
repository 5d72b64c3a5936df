//! A new container that has lost its GPU still answers, on the CPU. So each way to lose it is refused.

use dunnage_store::{Result, refused};
use serde_json::Value;

use super::{Mirror, items};

/// A vendor's container runtime hands out the GPUs that one of these names, and otherwise none.
const SELECTORS: [&str; 2] = ["NVIDIA_VISIBLE_DEVICES", "AMD_VISIBLE_DEVICES"];

/// Refuses to drop a variable by which the live container may have got its GPUs.
pub(super) fn require_selectors(live: &Value, vanishing: &[String]) -> Result<()> {
    let asks_by_request = items(&live["HostConfig"]["DeviceRequests"])
        .next()
        .is_some();
    let selector = vanishing
        .iter()
        .find(|name| SELECTORS.contains(&name.as_str()));
    match selector {
        Some(name) if !asks_by_request => {
            let error = refused!("it may get its GPUs by {name}, which only its old image sets");
            Err(error.hint(format!(
                "keep them with --env {name}=all, or say --unset {name}"
            )))
        }
        _ => Ok(()),
    }
}

impl Mirror {
    /// Refuses a container in which the engine has left out a request for GPUs.
    pub(crate) fn require_same_gpus(&self, created: &Value) -> Result<()> {
        let count = |container: &Value| items(&container["HostConfig"]["DeviceRequests"]).count();
        if count(created) < count(&self.body) {
            return Err(refused!(
                "the engine did not take the container's request for GPUs"
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Settings;

    #[test]
    fn a_gpu_that_came_by_an_inherited_variable_is_not_dropped() {
        let old = json!({"Env": ["NVIDIA_VISIBLE_DEVICES=all"]});
        let mirror = |host: Value, next: &Value, given: Option<Option<&str>>| {
            let given = given.map(|value| (SELECTORS[0].to_owned(), value.map(Into::into)));
            let settings = Settings {
                given: given.into_iter().collect(),
                ..Settings::default()
            };
            Mirror::new(
                &json!({"Config": old, "HostConfig": host}),
                &old,
                next,
                &settings,
            )
        };
        let by_runtime = || json!({"Runtime": "nvidia"});
        let bare = json!({});

        let error = mirror(by_runtime(), &bare, None).err().unwrap();
        assert!(error.message.contains("NVIDIA_VISIBLE_DEVICES"));
        assert!(mirror(by_runtime(), &old, None).is_ok());
        assert!(mirror(by_runtime(), &bare, Some(None)).is_ok());
        let kept = mirror(by_runtime(), &bare, Some(Some("all"))).unwrap();
        assert_eq!(kept.body["Env"], old["Env"]);

        let by_request = mirror(json!({"DeviceRequests": [{"Count": -1}]}), &bare, None).unwrap();
        assert_eq!(by_request.drift[0].why, "only the old image set it");
        assert!(
            by_request
                .require_same_gpus(&json!({"HostConfig": {}}))
                .is_err()
        );
    }
}

use dunnage_deploy::{ContainerRollback, NativeInstall, RolledBack};
use dunnage_store::Result;
use serde_json::json;

use super::deploy::Place;
use crate::context::Context;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: Place,
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let output = match &self.place.dir {
            Some(folder) => {
                let install = NativeInstall::new(folder, self.place.restart.as_deref())?;
                install.roll_back()?.map(|current| {
                    let text = format!("current is {}", current.display());
                    Output::new(text, json!({"current": current}))
                })
            }
            None => self.in_container(context)?,
        };

        Ok(output.unwrap_or_else(|| {
            let text = "settled a switch that was cut short; run this again to go back from there";
            Output::new(text, json!({"recovered": true}))
        }))
    }

    fn in_container(&self, context: &Context) -> Result<Option<Output>> {
        let container = self.place.container();
        let project = context.project_if_any()?;
        let rollback = ContainerRollback {
            container,
            project: project.as_ref().filter(|_| !self.place.no_recipe),
            start_limit: self.place.start_limit(),
        };
        let Some(rolled_back) = rollback.run(context.machine()?)? else {
            return Ok(None);
        };

        let RolledBack {
            image,
            version,
            downtime,
            was_probed,
        } = rolled_back;
        let seconds = downtime.as_secs_f64();
        let probes = match was_probed {
            true => "probes passed",
            false => "probes: not run",
        };
        let lines = vec![
            format!("{container} runs {version} again; {probes}"),
            format!("{seconds:.2} s without service"),
        ];
        let json = json!({"image": image, "version": version, "seconds_without_service": seconds});
        Ok(Some(Output::lines(lines, json)))
    }
}

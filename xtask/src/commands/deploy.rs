use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use dunnage_deploy::{ContainerDeployment, Deployed, NativeChange, NativeInstall};
use dunnage_inspect::Host;
use dunnage_oci::Reference;
use dunnage_release::{Keys, Trust, host};
use dunnage_store::{Result, bad_input};
use serde_json::{Value, json};

use crate::context::Context;
use crate::options::hinted;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// A gated image, or a swap of one
    #[arg(value_name = "REF", value_parser = hinted::<Reference>)]
    image: Reference,
    #[command(flatten)]
    place: Place,
    /// Set a variable in the new container
    #[arg(long, value_name = "KEY=VALUE", conflicts_with = "dir")]
    env: Vec<String>,
    /// Drop a variable that the live container has
    #[arg(long, value_name = "KEY", conflicts_with = "dir")]
    unset: Vec<String>,
    /// Wait up to this long for the recipe's idle probe to pass
    #[arg(long, value_name = "SECONDS", conflicts_with = "dir")]
    wait_idle: Option<u64>,
    /// Check the image against this profile, and not the one that is measured
    #[arg(long, value_name = "FILE")]
    host: Option<PathBuf>,
    /// Print the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// For --dir: the folder of the image to install [default: the recipe's install_root]
    #[arg(long, value_name = "PATH", requires = "dir")]
    root: Option<String>,
    /// For --dir: do without this path of the image, or without `owners` or `attributes`
    #[arg(long, value_name = "WHAT", requires = "dir")]
    omit: Vec<String>,
    /// Require that this key signed the image, and its gate and proof
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

/// What `deploy` and `rollback` have in common.
#[derive(clap::Args)]
pub struct Place {
    /// The container to replace
    #[arg(
        long,
        value_name = "NAME",
        required_unless_present = "dir",
        conflicts_with = "dir"
    )]
    container: Option<String>,
    /// How long a container may take to answer
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    start_limit: u64,
    /// Go on without the recipe's settings and probes
    #[arg(long, conflicts_with = "dir")]
    pub no_recipe: bool,
    /// A native install, whose `current` link names the release in service
    #[arg(long, value_name = "DIR")]
    pub dir: Option<PathBuf>,
    /// For --dir: a shell command that restarts the service, and fails if it is not well
    #[arg(long, value_name = "CMD", requires = "dir")]
    pub restart: Option<String>,
}

impl Place {
    pub fn container(&self) -> &str {
        self.container.as_deref().unwrap_or_default()
    }

    pub fn start_limit(&self) -> Duration {
        Duration::from_secs(self.start_limit)
    }
}

impl Args {
    pub fn run(&self, context: &Context) -> Result<Output> {
        let keys = Keys::public_or_private(self.key.as_deref())?;
        match &self.place.dir {
            Some(folder) => self.in_folder(context, &keys.trust, folder),
            None => self.in_container(context, &keys.trust),
        }
    }

    fn in_folder(&self, context: &Context, trust: &Trust, folder: &Path) -> Result<Output> {
        let mut install = NativeInstall::new(folder, self.place.restart.as_deref())?;
        install.host = self.host()?;
        let root = self.root.as_deref();
        let deployed = install.deploy(
            context.machine()?,
            &self.image,
            trust,
            root,
            &self.omit,
            self.dry_run,
        )?;

        Ok(match &deployed.change {
            NativeChange::WouldUnpack { release, files } => {
                let text = format!(
                    "would unpack {files} files as versions/{release}, and make that current"
                );
                output(&deployed, vec![text], json!({"release": release}))
            }
            NativeChange::Installed(current) => {
                let text = format!("current is {}", current.display());
                output(&deployed, vec![text], json!({"current": current}))
            }
        })
    }

    fn in_container(&self, context: &Context, trust: &Trust) -> Result<Output> {
        let container = self.place.container();
        let project = context.project_if_any()?;
        let deployment = ContainerDeployment {
            container,
            image: &self.image,
            trust,
            project: project.as_ref(),
            no_recipe: self.place.no_recipe,
            variables: self.variables()?,
            host: self.host()?,
            start_limit: self.place.start_limit(),
            idle_limit: self.wait_idle.map(Duration::from_secs),
            dry_run: self.dry_run,
        };
        let deployed = deployment.run(context.machine()?)?;

        let Deployed {
            digest,
            version,
            change,
            ..
        } = &deployed;
        let mut json = json!({"plan": change.mirror});
        if self.dry_run {
            let heading = format!("would replace {container} with {digest}");
            return Ok(output(
                &deployed,
                vec![heading, change.mirror.to_string()],
                json,
            ));
        }

        let seconds = change.downtime.unwrap_or_default().as_secs_f64();
        json["seconds_without_service"] = seconds.into();
        let probes = match change.probes {
            Some(count) => format!("{count} probes passed"),
            None => "probes: not run".into(),
        };
        let lines = match change.downtime {
            None => vec![format!("{container} already runs {version} ({digest})")],
            Some(_) => vec![
                format!("{container} runs {version} ({digest}); {probes}"),
                format!("{seconds:.2} s without service"),
                match &change.previous_name {
                    Some(name) => format!("the old container is kept as {name}"),
                    None => "its Compose file now names the new image".into(),
                },
            ],
        };
        Ok(output(&deployed, lines, json))
    }

    fn host(&self) -> Result<Option<Host>> {
        self.host.as_deref().map(host::read).transpose()
    }

    fn variables(&self) -> Result<BTreeMap<String, Option<String>>> {
        let mut variables = BTreeMap::new();
        for pair in &self.env {
            let Some((key, value)) = pair.split_once('=') else {
                return Err(bad_input!("--env takes KEY=VALUE"));
            };
            variables.insert(key.into(), Some(value.into()));
        }
        variables.extend(self.unset.iter().map(|key| (key.clone(), None)));
        Ok(variables)
    }
}

/// What the gate tested comes before what was done.
fn output<Change>(deployed: &Deployed<Change>, lines: Vec<String>, mut json: Value) -> Output {
    json["digest"] = json!(deployed.digest);
    json["version"] = json!(deployed.version);
    json["tested"] = json!(deployed.tested);
    Output::lines([deployed.tested.lines(), lines].concat(), json)
}

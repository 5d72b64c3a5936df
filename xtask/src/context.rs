//! What every verb starts from. The environment is read here, and not deep in a library.

use std::path::PathBuf;
use std::sync::OnceLock;

use dunnage_assemble::stamp::Stamp;
use dunnage_oci::Platform;
use dunnage_recipe::Project;
use dunnage_release::Machine;
use dunnage_remote::registry::Registries;
use dunnage_store::{Result, Store, bad_input};

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every verb")]
pub struct Global {
    /// The project [default: the nearest folder with images/]
    #[arg(short = 'C', global = true, value_name = "DIR")]
    project: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long, global = true)]
    pub json: bool,
    /// The platforms to build, lock or gate, or the one image of an index to take
    #[arg(long, global = true, value_name = "OS/ARCH[,…]", value_delimiter = ',')]
    platform: Vec<Platform>,
    /// A registry to reach without TLS. One on loopback need not be named
    #[arg(long, global = true, value_name = "HOST[:PORT]")]
    plain_http: Vec<String>,
}

pub struct Context {
    global: Global,
    machine: OnceLock<Result<Machine>>,
}

impl Context {
    pub fn new(global: Global) -> Self {
        Self {
            global,
            machine: OnceLock::new(),
        }
    }

    /// What `--platform` names, in the order of an index.
    pub fn platforms(&self) -> Vec<Platform> {
        let mut platforms = self.global.platform.clone();
        platforms.sort();
        platforms.dedup();
        platforms
    }

    /// For a verb that takes one platform, or none.
    pub fn machine(&self) -> Result<&Machine> {
        if self.platforms().len() > 1 {
            let error = bad_input!("this verb takes one --platform");
            return Err(error.hint("only `image`, `lock` and `gate` take several"));
        }
        self.machine_for_several_platforms()
    }

    /// Opens the store when it is first needed.
    pub fn machine_for_several_platforms(&self) -> Result<&Machine> {
        let machine = self.machine.get_or_init(|| {
            let store = Store::open(&store_folder()?)?;
            let registries = Registries::new(self.global.plain_http.clone());
            let only_platform = <[_; 1]>::try_from(self.platforms()).map(|[only]| only);
            let mut machine = Machine::new(store, registries, only_platform.ok());
            machine.conda_mirror = variable("CONDA_CHANNEL_ALIAS");
            Ok(machine)
        });
        machine.as_ref().map_err(Clone::clone)
    }

    /// The folder that `-C` names, or the working directory.
    pub fn folder(&self) -> Result<Project> {
        Project::at(self.global.project.as_deref().unwrap_or(".".as_ref()))
    }

    pub fn project_if_any(&self) -> Result<Option<Project>> {
        let folder = self.folder()?;
        match self.global.project {
            Some(_) => Ok(Some(folder)),
            None => Ok(Project::around(folder.root())),
        }
    }

    pub fn project(&self) -> Result<Project> {
        self.project_if_any()?.ok_or_else(|| {
            bad_input!("no folder from here up has images/*.toml")
                .hint("name one with -C DIR, or start one with `dunnage init`")
        })
    }

    pub fn project_or_folder(&self) -> Result<Project> {
        self.project_if_any()?.map_or_else(|| self.folder(), Ok)
    }

    pub fn stamp(&self) -> Result<Stamp> {
        let given = variable("VERSION");
        Stamp::new(self.project_or_folder()?.root(), given.as_deref())
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn store_folder() -> Result<PathBuf> {
    if let Some(folder) = variable("DUNNAGE_CACHE") {
        return Ok(folder.into());
    }
    let caches = match (variable("XDG_CACHE_HOME"), std::env::home_dir()) {
        (Some(caches), _) => caches.into(),
        (None, Some(home)) => home.join(".cache"),
        (None, None) => return Err(bad_input!("there is no home folder").hint("set DUNNAGE_CACHE")),
    };
    Ok(caches.join("dunnage"))
}

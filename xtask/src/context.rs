//! What every verb starts from. The environment is read here, and not deep in a library.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use dunnage_assemble::stamp;
use dunnage_inspect::Target;
use dunnage_oci::{BlobReader, Opened, Platform, Reference};
use dunnage_recipe::Project;
use dunnage_remote::registry::Registries;
use dunnage_remote::{Places, http};
use dunnage_steps::BuildContext;
use dunnage_steps::Fetcher;
use dunnage_store::{Content, Result, Store, bad_input};

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every verb")]
pub struct Global {
    /// The project [default: the nearest folder with images/]
    #[arg(short = 'C', global = true, value_name = "DIR")]
    project: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long, global = true)]
    pub json: bool,
    /// Which image of a multi-platform index to take
    #[arg(long, global = true, value_name = "OS/ARCH")]
    platform: Option<Platform>,
    /// A registry to reach without TLS; loopback needs no such leave
    #[arg(long, global = true, value_name = "HOST[:PORT]")]
    plain_http: Vec<String>,
}

/// `--arch`: a list with commas.
#[derive(Clone, Default)]
pub struct Targets(pub Vec<Target>);

impl std::str::FromStr for Targets {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        Target::parse_list(list).map(Self).map_err(with_hint)
    }
}

fn with_hint(error: dunnage_store::Error) -> String {
    dunnage_store::text::printable_lines(&error.hint.iter().fold(error.message, |message, hint| {
        format!("{message}\nhint: {hint}")
    }))
}

/// Parses a reference for clap, which would drop the hint.
pub fn reference(text: &str) -> Result<Reference, String> {
    text.parse().map_err(with_hint)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub struct Context {
    global: Global,
    conda_mirror: Option<String>,
    places: OnceLock<Result<Arc<Places>>>,
}

impl Context {
    pub fn new(global: Global) -> Self {
        Self {
            global,
            conda_mirror: variable("CONDA_CHANNEL_ALIAS"),
            places: OnceLock::new(),
        }
    }

    pub fn places(&self) -> Result<&Places> {
        let open = || {
            let caches = variable("XDG_CACHE_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(std::env::home_dir()?.join(".cache")));
            let folder = variable("DUNNAGE_CACHE")
                .map(PathBuf::from)
                .or(caches.map(|caches| caches.join("dunnage")));
            let store =
                Store::open(&folder.ok_or_else(|| {
                    bad_input!("there is no home folder").hint("set DUNNAGE_CACHE")
                })?)?;
            Ok(Places::new(
                store,
                Registries::new(self.global.plain_http.clone()),
                self.global.platform.clone(),
            ))
        };
        self.places
            .get_or_init(open)
            .as_deref()
            .map_err(Clone::clone)
    }

    pub fn platform(&self) -> Option<&Platform> {
        self.global.platform.as_ref()
    }

    pub fn store(&self) -> Result<&Store> {
        Ok(self.places()?.local().store())
    }

    pub fn site(&self) -> Result<BuildContext<'_>> {
        Ok(BuildContext {
            local: self.places()?.local(),
            fetcher: self,
            conda_mirror: self.conda_mirror.as_deref(),
            cache_from: &[],
            cache_to: &[],
        })
    }

    /// The folder that `-C` names, or the working directory.
    pub fn folder(&self) -> Result<Project> {
        Project::at(self.global.project.as_deref().unwrap_or(".".as_ref()))
    }

    pub fn project_if_any(&self) -> Result<Option<Project>> {
        let folder = self.folder()?;
        Ok(if self.global.project.is_some() {
            Some(folder)
        } else {
            Project::around(folder.root())
        })
    }

    pub fn project(&self) -> Result<Project> {
        let hint = "name one with -C DIR, or start one with `dunnage init`";
        self.project_if_any()?
            .ok_or_else(|| bad_input!("no folder from here up has images/*.toml").hint(hint))
    }

    /// The version stamp.
    pub fn version(&self) -> Result<String> {
        stamp::version(
            self.project_if_any()?.unwrap_or(self.folder()?).root(),
            variable("VERSION").as_deref(),
        )
    }
}

impl Fetcher for Context {
    fn download(&self, url: &str, expected: Option<Content>, label: &str) -> Result<BlobReader> {
        http::download(url, expected, label)
    }

    fn open(&self, reference: &Reference) -> Result<Opened> {
        self.places()?.open(reference)
    }
}

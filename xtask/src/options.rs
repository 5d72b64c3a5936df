//! The options that several verbs share.

use std::str::FromStr;

use dunnage_inspect::{Arch, CheckOptions, Target};
use dunnage_oci::Reference;
use dunnage_recipe::read_acceptances;
use dunnage_release::verbs::SharedCaches;
use dunnage_store::{Error, text};

/// Parses a value for clap, which would otherwise drop the hint.
pub fn hinted<T: FromStr<Err = Error>>(value: &str) -> Result<T, String> {
    value.parse().map_err(|error: Error| {
        let hint = error.hint.map(|hint| format!("\nhint: {hint}"));
        text::printable_lines(&(error.message + &hint.unwrap_or_default()))
    })
}

/// `--arch`: a list with commas.
#[derive(Clone, Default)]
pub struct Targets {
    pub targets: Vec<Target>,
    /// As they were spelt, such as `sm_90a` for `sm_90`.
    pub arches: Vec<Arch>,
}

impl FromStr for Targets {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self, Error> {
        let arches = Arch::parse_list(list)?;
        Ok(Self {
            targets: Arch::targets(&arches),
            arches,
        })
    }
}

/// What the files of an image cannot say, on top of what its provenance does.
#[derive(clap::Args)]
pub struct Declared {
    /// Fail unless it holds GPU code for each of these
    #[arg(long, value_name = "A[,A…]", value_parser = hinted::<Targets>)]
    arch: Option<Targets>,
    /// A folder that a launcher puts in LD_LIBRARY_PATH
    #[arg(long, value_name = "DIR")]
    library_path: Vec<String>,
    /// A library that the host supplies, besides NVIDIA's driver
    #[arg(long, value_name = "SONAME")]
    host_library: Vec<String>,
    /// A TOML file whose `[[accept]]` tables name findings that fail nothing
    #[arg(long, value_name = "FILE")]
    accept: Vec<String>,
}

impl Declared {
    pub fn options(&self) -> Result<CheckOptions, Error> {
        let targets = self.arch.clone().unwrap_or_default().targets;
        let mut accept = Vec::new();
        for file in &self.accept {
            accept.extend(read_acceptances(file, &targets)?);
        }
        Ok(CheckOptions {
            targets,
            library_path: self.library_path.clone(),
            host_libraries: self.host_library.clone(),
            accept,
            ..CheckOptions::default()
        })
    }
}

#[derive(clap::Args)]
pub struct Destinations {
    /// Also write the image there. May hold {name}, {tag}, {version} and {arch}; with no tag it
    /// takes the image's
    #[arg(long, value_name = "REF")]
    pub to: Vec<String>,
}

#[derive(clap::Args)]
pub struct Caches {
    /// Take step results and layers from this repository or OCI layout, if it has them
    #[arg(long, value_name = "REF", value_parser = hinted::<Reference>)]
    cache_from: Vec<Reference>,
    /// Keep step results and layers in this repository or OCI layout
    #[arg(long, value_name = "REF", value_parser = hinted::<Reference>)]
    cache_to: Vec<Reference>,
}

impl Caches {
    pub fn shared(&self) -> SharedCaches<'_> {
        SharedCaches {
            from: &self.cache_from,
            to: &self.cache_to,
        }
    }
}

//! The tables that describe steps, such as `[cargo.NAME]`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Arches, Parsed, PayloadRecipe};

/// The keys of every kind of step but `conda` and `source`.
#[derive(Clone, Copy)]
pub struct SharedKeys<'a> {
    pub arch: &'a Arches,
    pub inputs: &'a [String],
    pub uses: &'a [String],
    pub toolchain: &'a [String],
    pub host_tools: &'a [String],
    pub host_paths: &'a [String],
    pub env: &'a BTreeMap<String, String>,
}

/// serde cannot both flatten a struct and report an unknown key, so the shared keys are spliced in.
macro_rules! table_with_shared_keys {
    ($(#[$about:meta])* $name:ident { $($fields:tt)* }) => {
        $(#[$about])*
        #[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, default)]
        pub struct $name {
            $($fields)*
            pub arch: Arches,
            /// Files, folders or patterns of the project that it may read.
            /// One that begins with `!` excludes.
            pub inputs: Vec<String>,
            /// Steps whose output it finds in `$DEPS/NAME`.
            pub uses: Vec<String>,
            /// More packages for its toolchain: from conda-forge, such as `cmake=4.*`,
            /// or built-in sets, such as `@nvcc`.
            pub toolchain: Vec<String>,
            /// Programs of the host that it may run, besides the POSIX utilities.
            /// They are not pinned.
            pub host_tools: Vec<String>,
            /// Folders or files of the host that it may read, such as `/opt/sdk` or `~/sdk`.
            /// Their content is an input.
            pub host_paths: Vec<String>,
            /// Values may hold `{deps}`, `{toolchain}` and, in the front only, `{version}`.
            pub env: BTreeMap<String, String>,
        }

        impl $name {
            fn shared(&self) -> SharedKeys<'_> {
                let Self { arch, inputs, uses, toolchain, host_tools, host_paths, env, .. } = self;
                SharedKeys { arch, inputs, uses, toolchain, host_tools, host_paths, env }
            }
        }
    };
}

table_with_shared_keys! {
    /// Builds a Rust package. Its programs and C libraries are the output.
    CargoTable {
        /// The default is `Cargo.toml`.
        pub manifest: Option<String>,
        /// Needed where the manifest is a workspace of several.
        pub package: Option<String>,
        pub features: Vec<String>,
        pub no_default_features: bool,
        /// For `metal`: a folder of the project with `.tbd` stubs, laid out as Apple's SDK.
        pub apple_sdk: Option<String>,
    }
}

table_with_shared_keys! {
    /// Builds a Go program. The output is one file, named as the step is.
    GoTable {
        /// The folder that holds `go.mod`. The default is the project.
        pub module: Option<String>,
        /// The default is `.`.
        pub package: Option<String>,
        /// In the front, it may hold `{version}`.
        pub ldflags: String,
        pub tags: Vec<String>,
        pub cgo: bool,
    }
}

table_with_shared_keys! {
    /// Compiles one source for every GPU,
    /// to `cuda/NAME.fatbin`, `rocm/NAME-gfxNNNN.hsaco` or `metal/NAME.metal`.
    KernelsTable {
        /// Everything in its folder but Markdown is an input.
        pub source: String,
        /// More arguments for clang.
        pub flags: Vec<String>,
    }
}

table_with_shared_keys! {
    /// Runs a script among its inputs. What it writes to `$OUT` is the output.
    CommandTable {
        /// Run by `sh -eu`.
        pub run: String,
        /// Keeps `$CACHE` and `$CCACHE_DIR` from run to run. `--release` starts them empty.
        pub cache: bool,
    }
}

table_with_shared_keys! {
    /// Builds a stage of a Dockerfile with the `docker` command, and takes files out of it.
    /// `env` gives build arguments.
    DockerfileTable {
        /// The default is `Dockerfile`. The build context is the step's inputs.
        pub file: Option<String>,
        pub stage: Option<String>,
        /// Build arguments that name images, such as `BASE = "docker://…"`. `lock` pins them.
        pub images: BTreeMap<String, String>,
        /// Absolute paths in the stage. They keep those paths in the output.
        pub take: Vec<String>,
        /// Keeps BuildKit's cache mounts when an input changes. `--release` starts them empty.
        pub cache: bool,
    }
}

table_with_shared_keys! {
    /// Installs the wheels of a lock into a virtual environment. The output holds it at `prefix`.
    /// A wheel in the output of a step that it `uses` replaces the lock's package of that name.
    PythonTable {
        /// `uv.lock`, `pylock.toml` or a requirements file with hashes.
        pub lock: String,
        /// The version of CPython, such as `3.12`.
        pub python: String,
        /// The path of that Python in the image. The default is `/opt/python/bin/pythonX.Y`.
        pub interpreter: Option<String>,
        /// The environment's folder in the image. The default is `/opt/venv`.
        pub prefix: Option<String>,
        /// The image's glibc, which decides the manylinux wheels that fit. The default is `2.34`.
        pub glibc: Option<String>,
        pub extras: Vec<String>,
        /// Dependency groups. None is installed unless it is named, not even `dev`.
        pub groups: Vec<String>,
        /// The member of a uv workspace whose dependencies are installed. The default is the root.
        pub package: Option<String>,
        /// Packages of the lock that are left out. Their dependencies are not.
        pub omit: Vec<String>,
        /// Where two packages hold different files at one path, the first of these wins.
        pub prefer: Vec<String>,
    }
}

/// Installs conda-forge packages. Their prefix is the `to` of the rule that takes them.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CondaTable {
    /// Such as `libcublas=13.0.*`.
    pub packages: Vec<String>,
    /// Also takes the packages that they depend on.
    #[serde(default)]
    pub dependencies: bool,
}

/// Takes a file, or takes an archive, a git commit or a folder and patches it.
/// Give one of `url`, `git` and `path`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct SourceTable {
    /// A tar (plain, gzip, zstd, xz or bzip2), zip, wheel or deb. `lock` pins it.
    pub url: Option<String>,
    /// Takes what is at `url` as one file of this name, and does not unpack it.
    pub file: Option<String>,
    /// What `lock` must find at `url`.
    pub sha256: Option<String>,
    /// A repository, with its submodules.
    pub git: Option<String>,
    /// The full hash, for `git`.
    pub commit: Option<String>,
    /// In place of `commit`: a tag or a branch, whose commit `lock` pins.
    pub tag: Option<String>,
    /// In place of `commit`: a file of the project that holds a tag or a full hash.
    pub tag_file: Option<String>,
    /// A folder or an archive in the project.
    pub path: Option<String>,
    /// The folder inside it that becomes the root.
    pub subfolder: Option<String>,
    /// Files or patterns of the project, applied in order with `-p1`.
    pub patches: Vec<String>,
    /// An SPDX expression, for the SBOM.
    pub license: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Table<'a> {
    Cargo(&'a CargoTable),
    Go(&'a GoTable),
    Kernels(&'a KernelsTable),
    Command(&'a CommandTable),
    Dockerfile(&'a DockerfileTable),
    Debian(&'a crate::DebianTable),
    Python(&'a PythonTable),
    Conda(&'a CondaTable),
    Source(&'a SourceTable),
}

/// One step of any kind, and where it was written.
#[derive(Clone, Copy)]
pub struct StepRecipe<'a> {
    pub file: &'a str,
    pub kind: &'static str,
    pub name: &'a str,
    pub table: Table<'a>,
    pub written: &'a serde_json::Value,
    /// The targets of the payload that it is written in, which tell `lock` what it can need.
    pub payload_arch: &'a Arches,
}

impl<'a> StepRecipe<'a> {
    pub(crate) fn all_in(payload: &'a Parsed<PayloadRecipe>) -> Vec<Self> {
        [
            Self::of_kind(payload, "cargo", &payload.cargo, Table::Cargo),
            Self::of_kind(payload, "go", &payload.go, Table::Go),
            Self::of_kind(payload, "kernels", &payload.kernels, Table::Kernels),
            Self::of_kind(payload, "command", &payload.command, Table::Command),
            Self::of_kind(
                payload,
                "dockerfile",
                &payload.dockerfile,
                Table::Dockerfile,
            ),
            Self::of_kind(payload, "debian", &payload.debian, Table::Debian),
            Self::of_kind(payload, "python", &payload.python, Table::Python),
            Self::of_kind(payload, "conda", &payload.conda, Table::Conda),
            Self::of_kind(payload, "source", &payload.source, Table::Source),
        ]
        .concat()
    }

    fn of_kind<T>(
        payload: &'a Parsed<PayloadRecipe>,
        kind: &'static str,
        tables: &'a BTreeMap<String, T>,
        wrap: fn(&'a T) -> Table<'a>,
    ) -> Vec<Self> {
        let step = |(name, table): (&'a String, _)| Self {
            file: &payload.file,
            kind,
            name,
            table: wrap(table),
            written: &payload.written[kind][name],
            payload_arch: &payload.arch,
        };
        tables.iter().map(step).collect()
    }

    pub fn shared(&self) -> Option<SharedKeys<'a>> {
        match self.table {
            Table::Cargo(table) => Some(table.shared()),
            Table::Go(table) => Some(table.shared()),
            Table::Python(table) => Some(table.shared()),
            Table::Kernels(table) => Some(table.shared()),
            Table::Command(table) => Some(table.shared()),
            Table::Dockerfile(table) => Some(table.shared()),
            Table::Debian(_) | Table::Conda(_) | Table::Source(_) => None,
        }
    }

    /// The names of the steps that it uses.
    pub fn uses(&self) -> &'a [String] {
        self.shared().map_or(&[], |shared| shared.uses)
    }

    /// Whether the image's version goes into it.
    pub fn holds_stamp(&self) -> bool {
        let is_stamped = |key: &str| self.written[key].to_string().contains("{version}");
        is_stamped("env") || is_stamped("ldflags")
    }

    /// The file and the table. Messages begin with it, and it names the table as an input.
    pub fn heading(&self) -> String {
        format!("{} [{}.{}]", self.file, self.kind, self.name)
    }
}

//! What is worth knowing about one file.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use dunnage_store::Digest;
use serde::{Deserialize, Serialize};

use crate::gpu::GpuCode;
use crate::packages::Listing;
use crate::symbols::Symbols;

/// What a scan learnt of a file. For most files that is nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Facts(Option<Arc<Format>>);

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Format {
    Elf(Box<Elf>),
    MachO(MachO),
    /// A file that is nothing but GPU code.
    Kernels(GpuCode),
    /// A compiled Metal library, and the macOS that it needs. One for another system has none.
    Metallib(Option<Version>),
    /// What Linux reads of a `#!` line: a program, and perhaps one argument.
    Script(String),
    /// What Git leaves in place of a large file that it has not fetched.
    LfsPointer,
    /// The lines of `/etc/passwd` or `/etc/group`.
    Accounts(Vec<Account>),
    /// The names and paths in an `ld.so.cache`.
    LoaderCache(Vec<(String, String)>),
    /// The text of an `ld-musl-*.path`, an `ld.so.conf` or an `ld.so.preload`.
    #[serde(alias = "musl-path")]
    LoaderSettings(String),
    /// What a package manager has recorded.
    Packages(Vec<Listing>),
    Unreadable(Trouble),
}

/// A user or a group.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Account {
    pub name: String,
    pub id: u64,
    /// The number of a user's group, or the names of a group's members.
    pub group_or_members: String,
}

/// Why an ELF file that can be read is refused all the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Flaw {
    /// The OS ABI in its header is neither System V nor GNU.
    OtherSystem,
    /// A version or the padding in its header is not as glibc expects.
    OddHeader,
    NoDynamicSection,
    /// It has no segment to load, or their headers are of the wrong size.
    BadSegments,
    /// A segment's offset and address differ within a page.
    Misaligned,
}

/// What the strings of ROCr, which is ROCm's lowest library, say of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rocr {
    /// ROCr's own, such as `1.18.0`. Older builds do not say.
    pub version: Option<String>,
    /// It asks the kernel how large a queue's save area is, as it has since ROCm 7.2.
    pub reads_cwsr_size: bool,
    /// Nothing else tells a corrected copy from its original.
    pub digest: Digest,
}

/// Why a format that was recognised could not be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Trouble {
    /// The file is at fault.
    Damaged(String),
    /// The file may be sound, but is of an unknown version or past a limit.
    Unsupported(String),
}

/// A program or shared library for Linux.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Elf {
    /// As OCI names it. It stands for machine, class and byte order together.
    pub machine: String,
    pub size: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub is_program: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub interpreter: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub soname: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub needed: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub rpath: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub runpath: Option<String>,
    /// Linked with `-z nodefaultlib`, so its needs are not looked for in the default folders.
    #[serde(skip_serializing_if = "is_default")]
    pub shuns_default_folders: bool,
    /// The symbol versions that it defines, oldest first.
    #[serde(skip_serializing_if = "is_default")]
    pub versions: Vec<String>,
    /// The symbol versions that it requires of each library.
    #[serde(skip_serializing_if = "is_default")]
    pub required_versions: BTreeMap<String, Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub exports: Symbols,
    /// Without the weak ones, which may stay undefined.
    #[serde(skip_serializing_if = "is_default")]
    pub imports: Symbols,
    /// If it is glibc's loader, the folders that are compiled into it.
    #[serde(skip_serializing_if = "is_default")]
    pub default_folders: Vec<String>,
    /// If it is the loader of glibc 2.33 or later, that release. Earlier ones do not say.
    #[serde(skip_serializing_if = "is_default")]
    pub glibc_release: Option<Version>,
    #[serde(skip_serializing_if = "is_default")]
    pub flaw: Option<Flaw>,
    #[serde(skip_serializing_if = "is_default")]
    pub needs_executable_stack: bool,
    /// Linked with `-z nodlopen`.
    #[serde(skip_serializing_if = "is_default")]
    pub forbids_dlopen: bool,
    /// The size of its thread-local data, if it uses the initial-exec model.
    #[serde(skip_serializing_if = "is_default")]
    pub static_tls: u64,
    /// It uses another file's thread-local data, which may be all that it uses that model for.
    #[serde(skip_serializing_if = "is_default")]
    pub imports_tls: bool,
    /// The x86-64 level that it is marked as needing, from 2 to 4.
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_level: Option<u8>,
    /// The largest page that it is aligned for, if hosts with its processor may have larger ones.
    #[serde(skip_serializing_if = "is_default")]
    pub largest_page: Option<u64>,
    /// The oldest Linux that it is marked as running on.
    #[serde(skip_serializing_if = "is_default")]
    pub kernel: Option<Version>,
    #[serde(skip_serializing_if = "is_default")]
    pub rocr: Option<Rocr>,
    #[serde(skip_serializing_if = "is_default")]
    pub gpu: Option<GpuCode>,
}

/// A program or library for macOS. For a universal file, every field but `machines` describes the
/// arm64 part, if there is one.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MachO {
    pub machines: Vec<String>,
    pub is_program: bool,
    pub install_name: Option<String>,
    /// Without the weak ones, which may be absent.
    pub needed: Vec<String>,
    pub rpaths: Vec<String>,
    pub minimum_os: Option<Version>,
    pub is_signed: bool,
}

/// Major and minor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Version(pub u32, pub u32);

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Facts {
    pub(crate) fn new(format: Result<Option<Format>, Trouble>) -> Self {
        let format = format.unwrap_or_else(|trouble| Some(Format::Unreadable(trouble)));
        Self(format.map(Arc::new))
    }

    /// The name by which others link to a library: its SONAME, or on macOS its install name.
    pub fn soname(&self) -> Option<&str> {
        match self.format()? {
            Format::Elf(elf) => elf.soname.as_deref(),
            Format::MachO(macho) => macho.install_name.as_deref(),
            _ => None,
        }
    }

    /// The processor that an ELF file is for, as OCI names it.
    pub fn elf_machine(&self) -> Option<&str> {
        Some(&self.elf()?.machine)
    }

    /// How many code objects it holds for each architecture, such as `sm_90a`, `compute_80` (PTX)
    /// or `gfx1151`.
    pub fn gpu_objects(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::new();
        let Some(gpu) = self.gpu() else {
            return counts;
        };
        for (codes, fatbins) in gpu.fatbins.iter().chain(&gpu.elsewhere) {
            for code in codes {
                *counts.entry(code.name()).or_default() += u64::from(*fatbins);
            }
        }
        counts
    }

    pub fn is_script(&self) -> bool {
        matches!(self.format(), Some(Format::Script(_)))
    }

    pub(crate) fn format(&self) -> Option<&Format> {
        self.0.as_deref()
    }

    pub(crate) fn elf(&self) -> Option<&Elf> {
        match self.format()? {
            Format::Elf(elf) => Some(elf),
            _ => None,
        }
    }

    pub(crate) fn macho(&self) -> Option<&MachO> {
        match self.format()? {
            Format::MachO(macho) => Some(macho),
            _ => None,
        }
    }

    pub(crate) fn gpu(&self) -> Option<&GpuCode> {
        match self.format()? {
            Format::Elf(elf) => elf.gpu.as_ref(),
            Format::Kernels(code) => Some(code),
            _ => None,
        }
    }

    pub(crate) fn needed(&self) -> &[String] {
        match self.format() {
            Some(Format::Elf(elf)) => &elf.needed,
            Some(Format::MachO(macho)) => &macho.needed,
            _ => &[],
        }
    }
}

impl Elf {
    /// The oldest glibc that has every symbol version it requires. glibc's own files have no floor.
    pub fn glibc_floor(&self) -> Option<Version> {
        let required = self.required_versions.values().flatten();
        let mut mentioned = self.versions.iter().chain(required.clone());
        let is_part_of_glibc = mentioned.any(|name| name == "GLIBC_PRIVATE");
        if is_part_of_glibc {
            return None;
        }
        required.filter_map(|name| Version::of_glibc(name)).max()
    }

    /// Whether it is glibc's loader.
    pub fn is_glibc_loader(&self) -> bool {
        !self.default_folders.is_empty()
    }
}

impl MachO {
    pub fn runs_on(&self, machine: &str) -> bool {
        self.machines.iter().any(|it| it == machine)
    }
}

impl Version {
    /// The release of glibc that brought a symbol version, such as `GLIBC_2.34`.
    fn of_glibc(symbol_version: &str) -> Option<Self> {
        let release = symbol_version.strip_prefix("GLIBC_")?;
        if release == "ABI_DT_RELR" {
            return Some(Self(2, 36));
        }
        Self::parse(release)
    }

    /// From text such as `12.4` or `12.4.1`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split('.');
        let major = numbers.next()?.parse().ok()?;
        let minor = numbers.next()?.parse().ok()?;
        Some(Self(major, minor))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl Flaw {
    /// For the names of findings.
    pub fn kind(self) -> &'static str {
        match self {
            Self::OtherSystem => "other-system",
            Self::OddHeader => "odd-header",
            Self::NoDynamicSection => "no-dynamic-section",
            Self::BadSegments => "bad-segments",
            Self::Misaligned => "misaligned",
        }
    }

    /// Whether Linux and musl refuse the file too. Only glibc looks closely at a header.
    pub fn stops_any_loader(self) -> bool {
        matches!(self, Self::BadSegments | Self::Misaligned)
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OtherSystem => "is for another operating system",
            Self::OddHeader => "has an ELF header that glibc refuses",
            Self::NoDynamicSection => "has no dynamic section",
            Self::BadSegments => "has no segments that can be loaded",
            Self::Misaligned => "has a segment whose offset and address differ within a page",
        })
    }
}

impl Trouble {
    pub fn damaged(why: impl Into<String>) -> Self {
        Self::Damaged(why.into())
    }

    /// The file is shorter than its own header says.
    pub fn cut_short(size: u64) -> Self {
        Self::damaged(format!("it is cut short at {size} bytes"))
    }

    pub fn unsupported(why: impl Into<String>) -> Self {
        Self::Unsupported(why.into())
    }
}

impl fmt::Display for Trouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Damaged(why) => write!(f, "is damaged: {why}"),
            Self::Unsupported(why) => write!(f, "could not be read: {why}"),
        }
    }
}

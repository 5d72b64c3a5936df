//! What an image asks of a Linux host: its driver, processor, page size and kernel.

use std::collections::BTreeMap;

use dunnage_store::path;
use serde::{Deserialize, Serialize};

use super::{Checker, Floor, host};
use crate::facts::{Rocr, Version, is_default};
use crate::gpu::cuda;
use crate::host::{known, requirement};
use crate::loader::{self, Binary};
use crate::{Coverage, Target};

const REQUIREMENT: &str = "NVIDIA_REQUIRE_CUDA";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Floors {
    #[serde(skip_serializing_if = "is_default")]
    pub machine: MachineFloors,
    /// The highest for each folder and cause.
    #[serde(skip_serializing_if = "is_default")]
    pub cuda: Vec<CudaFloor>,
    #[serde(skip_serializing_if = "is_default")]
    pub driver_copies: Vec<DriverCopy>,
    /// Only in an image that serves gfx1151, where the kernel must suit them.
    #[serde(skip_serializing_if = "is_default")]
    pub rocm: Vec<RocmRuntime>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct MachineFloors {
    /// Such as `x86-64-v3`.
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_level: Option<Floor>,
    /// In bytes. Unlike the others, it is the most that a host may have.
    #[serde(skip_serializing_if = "is_default")]
    pub largest_page: Option<Floor>,
    #[serde(skip_serializing_if = "is_default")]
    pub kernel: Option<Floor>,
}

/// The oldest release of CUDA that the host's driver must know.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaFloor {
    /// Major and minor.
    pub cuda: (u32, u32),
    /// The branch of the driver that came with it, such as 580, if that is known.
    pub driver: Option<u32>,
    pub cause: CudaCause,
    /// A file, or the name of the variable.
    pub set_by: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CudaCause {
    Runtime,
    Cubins,
    /// It counts only on a GPU for which some fatbin has no cubin.
    Ptx,
    Environment,
}

/// A library of NVIDIA's driver that the image has, and that the loader would take.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriverCopy {
    pub path: String,
    /// From its name, such as `575.57.08`.
    pub version: Option<String>,
}

/// A copy of ROCr, which is the part of ROCm that talks to the kernel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RocmRuntime {
    pub path: String,
    /// ROCr's own version: 1.14 is that of ROCm 6.3, and 1.18 that of ROCm 7.2.
    pub rocr_version: Option<String>,
    pub save_area: SaveArea,
}

/// The room that a ROCr gives a queue of gfx1151 for its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SaveArea {
    Smaller,
    Larger,
    AsTheKernelSays,
}

pub(super) fn state(checker: &mut Checker) {
    let mut folders = checker.report.gpu.values();
    let serves_gfx1151 = folders.any(|it| it.get(&known::GFX1151) > Some(&Coverage::None));
    checker.report.floors = Floors {
        machine: MachineFloors::of(checker, &used_binaries(checker)),
        cuda: cuda_floors(checker, &native_binaries(checker)),
        rocm: match serves_gfx1151 {
            true => RocmRuntime::all(checker),
            false => Vec::new(),
        },
        driver_copies: std::mem::take(&mut checker.report.floors.driver_copies),
    };
}

fn native_binaries<'a>(checker: &Checker<'a>) -> Vec<Binary<'a>> {
    let binaries = checker.system.binaries();
    binaries
        .filter(|it| it.elf.machine == checker.machine)
        .collect()
}

/// Every file of the payload, and what those load.
pub(super) fn used_binaries<'a>(checker: &Checker<'a>) -> Vec<Binary<'a>> {
    let mut binaries = native_binaries(checker);
    binaries.retain(|Binary { path, .. }| {
        let is_ours = checker.is_payload(path) || checker.loaded_by_payload.contains(path);
        // A copy for later processors is passed over on earlier ones.
        checker.loaded_at_start.contains(path) || (is_ours && loader::level_of_copy(path).is_none())
    });
    binaries
}

impl MachineFloors {
    pub(super) fn of(checker: &Checker, binaries: &[Binary]) -> Self {
        let mut levels = Vec::new();
        let mut pages = Vec::new();
        let mut kernels = Vec::new();
        for &Binary { path, elf } in binaries {
            if let Some(level) = elf.cpu_level.max(loader::level_of_copy(path)) {
                levels.push((path, level));
            }
            if let Some(size) = elf.largest_page {
                pages.push((size, path));
            }
            if let Some(version) = elf.kernel {
                kernels.push((path, version));
            }
        }
        if let Some(level) = level_of_platform(checker) {
            levels.push(("the image's platform", level));
        }

        Self {
            cpu_level: Floor::highest(levels).map(|floor| Floor {
                version: format!("x86-64-v{}", floor.version),
                ..floor
            }),
            largest_page: pages.into_iter().min().map(|(size, path)| Floor {
                version: size.to_string(),
                set_by: path.into(),
            }),
            kernel: Floor::highest(kernels),
        }
    }
}

/// 3 for `linux/amd64/v3`.
fn level_of_platform(checker: &Checker) -> Option<u8> {
    let variant = checker.system.options.variant.as_ref()?;
    let level = variant.strip_prefix('v')?.parse().ok()?;
    (checker.machine == "amd64" && level > 1).then_some(level)
}

fn cuda_floors(checker: &Checker, binaries: &[Binary]) -> Vec<CudaFloor> {
    let options = checker.system.options;
    let mut needs = Vec::new();
    for Binary { path, elf } in binaries {
        let runtime = elf.soname.as_deref().and_then(cuda::needed_by_runtime);
        needs.push((*path, CudaCause::Runtime, runtime));
    }

    let mut targets = options.targets.clone();
    targets.retain(|target| Target::is_nvidia(*target));
    for (path, facts) in checker.system.tree.files() {
        if let Some(code) = facts.gpu()
            && !checker.unloadable.contains_key(path)
        {
            needs.push((
                path,
                CudaCause::Cubins,
                code.cuda_needed(Coverage::Native, &targets),
            ));
            needs.push((
                path,
                CudaCause::Ptx,
                code.cuda_needed(Coverage::JitOnly, &targets),
            ));
        }
    }
    let required = options
        .variable(REQUIREMENT)
        .and_then(requirement::lowest_cuda);
    needs.push((REQUIREMENT, CudaCause::Environment, required));

    let mut highest: BTreeMap<_, CudaFloor> = BTreeMap::new();
    for (set_by, cause, version) in needs {
        let Some(version @ Version(major, minor)) = version else {
            continue;
        };
        let key = (path::parent(set_by), cause);
        if highest
            .get(&key)
            .is_none_or(|known| known.cuda < (major, minor))
        {
            let floor = CudaFloor {
                cuda: (major, minor),
                driver: cuda::driver_for(version),
                cause,
                set_by: set_by.into(),
            };
            highest.insert(key, floor);
        }
    }
    highest.into_values().collect()
}

impl RocmRuntime {
    pub(super) fn all(checker: &Checker) -> Vec<Self> {
        checker.system.binaries().filter_map(Self::of).collect()
    }

    fn of(Binary { path, elf }: Binary) -> Option<Self> {
        let rest = path::file_name(path).strip_prefix("libhsa-runtime64")?;
        let in_name = rest.split_once(".so.").map(|(_, version)| version);
        let in_name = in_name.filter(|it| it.contains('.')).map(String::from);
        let rocr = elf.rocr.as_ref();
        let rocr_version = rocr.and_then(|it| it.version.clone()).or(in_name);

        let version = rocr_version.as_deref().and_then(Version::parse);
        let is_corrected = |it: &Rocr| known::CORRECTED_ROCRS.contains(&&*it.digest.to_string());
        let save_area =
            if version >= Some(known::FIXED_ROCR) || rocr.is_some_and(|it| it.reads_cwsr_size) {
                SaveArea::AsTheKernelSays
            } else if rocr.is_some_and(is_corrected) {
                SaveArea::Larger
            } else {
                SaveArea::Smaller
            };
        Some(Self {
            path: path.into(),
            rocr_version,
            save_area,
        })
    }
}

impl Floors {
    /// For the list "Runs on".
    pub(super) fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(Floor { version, set_by }) = &self.machine.kernel {
            lines.push(format!("Linux {version} or later, for {set_by}"));
        }
        if let Some(Floor { version, set_by }) = &self.machine.cpu_level {
            lines.push(format!(
                "a processor of level {version} or later, for {set_by}"
            ));
        }
        if let Some(Floor { version, set_by }) = &self.machine.largest_page {
            lines.push(format!("pages of at most {version} bytes, for {set_by}"));
        }
        lines.extend(self.cuda_lines());
        lines.extend(host::kernel_line(&self.rocm));
        lines
    }

    /// One line for each release. PTX and the variable have lines of their own, as the one holds
    /// only for some GPUs and the other may admit too much.
    fn cuda_lines(&self) -> Vec<String> {
        let mut first_of_kind = BTreeMap::new();
        for floor in &self.cuda {
            let kind = floor.cause.max(CudaCause::Cubins);
            first_of_kind.entry((floor.cuda, kind)).or_insert(floor);
        }
        first_of_kind.into_values().map(CudaFloor::line).collect()
    }
}

impl CudaFloor {
    fn line(&self) -> String {
        let (major, minor) = self.cuda;
        let driver = cuda::name_of_driver_for(Version(major, minor));
        let set_by = &self.set_by;
        match self.cause {
            CudaCause::Runtime | CudaCause::Environment => {
                format!("{driver} or later, for {set_by}")
            }
            CudaCause::Cubins => format!("{driver} or later, for the cubins in {set_by}"),
            CudaCause::Ptx => format!("{driver} or later, on a GPU that needs the PTX in {set_by}"),
        }
    }
}

//! Which release of CUDA a driver must know to take some code, and which driver that is.

use std::cmp::Ordering;

use super::{Code, Coverage, Encoding, GpuCode};
use crate::facts::Version;
use crate::host::known;
use crate::{Release, Target};

/// A version of NVIDIA's driver.
pub(crate) struct Driver {
    pub release: Release,
}

impl Driver {
    /// How the newest CUDA that it knows compares with `cuda`. `None` if both are too new to tell.
    pub fn compare_cuda(&self, cuda: Version) -> Option<Ordering> {
        let branch = self.release.numbers().first().copied().unwrap_or_default();
        let [.., (newest_cuda, newest_branch)] = known::DRIVERS;
        if branch > newest_branch && cuda > newest_cuda {
            return None;
        }
        let own = known::DRIVERS.iter().rfind(|(_, first)| *first <= branch);
        Some(own.map_or(Ordering::Less, |(own, _)| own.cmp(&cuda)))
    }

    pub fn is_too_old_for(&self, cuda: Version) -> bool {
        self.compare_cuda(cuda) == Some(Ordering::Less)
    }
}

/// `None` for a release that is not in the table.
pub(crate) fn driver_for(cuda: Version) -> Option<u32> {
    let (_, branch) = known::DRIVERS.iter().find(|(it, _)| *it == cuda)?;
    Some(*branch)
}

/// Such as `NVIDIA driver 580 (CUDA 13.0)`.
pub(crate) fn name_of_driver_for(cuda: Version) -> String {
    match driver_for(cuda) {
        Some(branch) => format!("NVIDIA driver {branch} (CUDA {cuda})"),
        None => format!("an NVIDIA driver of CUDA {cuda}"),
    }
}

/// `None` for the SONAME of anything but CUDA's runtime.
pub(crate) fn needed_by_runtime(soname: &str) -> Option<Version> {
    let (name, version) = soname.split_once(".so.")?;
    // A wheel may add a hash to the name.
    if name != "libcudart" && !name.starts_with("libcudart-") {
        return None;
    }
    let major = version.split('.').next()?.parse().ok()?;
    if major < known::FIRST_MINOR_COMPATIBLE {
        Version::parse(version)
    } else {
        Some(Version(major, 0))
    }
}

impl GpuCode {
    /// The release that its cubins or its PTX need: what `targets` would run, or with no targets
    /// all of it. `wanted` is [`Coverage::Native`] for cubins and [`Coverage::JitOnly`] for PTX.
    pub fn cuda_needed(&self, wanted: Coverage, targets: &[Target]) -> Option<Version> {
        let mut needed = None;
        for codes in self.lists() {
            let mut used: Vec<&Code> = targets.iter().filter_map(|it| chosen(codes, *it)).collect();
            if targets.is_empty() {
                used.extend(codes);
            }
            for code in used {
                if code.is_ptx() == (wanted == Coverage::JitOnly)
                    && let Some(encoding) = self.encodings.get(code)
                {
                    needed = needed.max(self.needed_by_code(code, *encoding));
                }
            }
        }
        needed
    }

    fn needed_by_code(&self, code: &Code, encoding: Encoding) -> Option<Version> {
        let by_format = if code.is_ptx() || is_before_blackwell(code) {
            release_of_format(code, encoding)
        } else {
            self.major_release()
        };
        let by_compression = encoding.is_zstd.then_some(known::ZSTD_FATBINS);
        by_format.max(by_compression)
    }

    /// A cubin for Blackwell does not show which major release made it. The code beside it may.
    fn major_release(&self) -> Option<Version> {
        let others = self.encodings.iter();
        let releases = others.filter_map(|(code, encoding)| release_of_format(code, *encoding));
        releases.max().map(|Version(major, _)| Version(major, 0))
    }
}

/// What the driver takes from a fatbin: a cubin before PTX, and the newest that runs.
fn chosen(codes: &[Code], target: Target) -> Option<&Code> {
    let runs = |code: &&Code| code.coverage(target) > Some(Coverage::None);
    codes
        .iter()
        .filter(runs)
        .max_by_key(|code| (code.coverage(target), code.targets()))
}

fn is_before_blackwell(code: &Code) -> bool {
    code.targets().iter().all(|it| *it < known::BLACKWELL)
}

fn release_of_format(code: &Code, encoding: Encoding) -> Option<Version> {
    if code.is_ptx() {
        return known::release_of_ptx(encoding.version);
    }
    let is_telling = encoding.version >= known::NEW_CUBIN && is_before_blackwell(code);
    is_telling.then_some(known::NEW_CUBIN_EVERYWHERE)
}

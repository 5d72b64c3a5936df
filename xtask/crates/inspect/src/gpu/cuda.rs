//! Which release of CUDA a driver must know to take some code, and which driver that is.

use super::{Code, Coverage, Encoding, GpuCode};
use crate::Target;
use crate::facts::Version;

/// The branch of the Linux driver that came with each release, from the CUDA release notes.
const DRIVERS: [(Version, u32); 24] = [
    (Version(10, 0), 410),
    (Version(10, 1), 418),
    (Version(10, 2), 440),
    (Version(11, 0), 450),
    (Version(11, 1), 455),
    (Version(11, 2), 460),
    (Version(11, 3), 465),
    (Version(11, 4), 470),
    (Version(11, 5), 495),
    (Version(11, 6), 510),
    (Version(11, 7), 515),
    (Version(11, 8), 520),
    (Version(12, 0), 525),
    (Version(12, 1), 530),
    (Version(12, 2), 535),
    (Version(12, 3), 545),
    (Version(12, 4), 550),
    (Version(12, 5), 555),
    (Version(12, 6), 560),
    (Version(12, 7), 565),
    (Version(12, 8), 570),
    (Version(12, 9), 575),
    (Version(13, 0), 580),
    (Version(13, 1), 590),
];

/// CUDA 13 writes every cubin in this version. CUDA 12 does so only from [`BLACKWELL`] on.
const NEW_CUBIN: Version = Version(1, 8);
const BLACKWELL: Target = Target::Sm(100);

/// `None` for a release that is not in the table.
pub(crate) fn driver_for(cuda: Version) -> Option<u32> {
    let (_, branch) = DRIVERS.iter().find(|(release, _)| *release == cuda)?;
    Some(*branch)
}

/// A runtime works with any driver of its own major release or a later one.
pub(crate) fn needed_by_runtime(soname: &str) -> Option<Version> {
    let (name, version) = soname.split_once(".so.")?;
    // A wheel may add a hash to the name.
    if name != "libcudart" && !name.starts_with("libcudart-") {
        return None;
    }
    Version::parse(version).filter(|it| it.0 < 11).or_else(|| {
        let major = version.split('.').next()?.parse().ok()?;
        Some(Version(major, 0))
    })
}

/// The lowest release that `NVIDIA_REQUIRE_CUDA` admits by `cuda>=`. Its words are alternatives.
pub(crate) fn needed_by_requirement(requirement: &str) -> Option<Version> {
    let terms = requirement.split([' ', ',']);
    terms
        .filter_map(|term| Version::parse(term.strip_prefix("cuda>=")?))
        .min()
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
                    needed = needed.max(needed_by_code(code, *encoding));
                }
            }
        }
        needed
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

fn needed_by_code(code: &Code, encoding: Encoding) -> Option<Version> {
    if code.is_ptx() {
        return release_of_ptx(encoding.version);
    }
    let is_before_blackwell = code.targets().iter().all(|target| *target < BLACKWELL);
    (encoding.version >= NEW_CUBIN && is_before_blackwell).then_some(Version(13, 0))
}

/// The release that brought a version of PTX, from the history in NVIDIA's guide to PTX.
fn release_of_ptx(Version(major, minor): Version) -> Option<Version> {
    match (major, minor) {
        (6, 3..) => Some(Version(10, minor - 3)),
        // CUDA 12.6 brought none.
        (8, 6..) => Some(Version(12, minor.saturating_add(1))),
        (7.., _) => Some(Version(major.saturating_add(4), minor)),
        _ => None,
    }
}

//! What vendors and kernels demand of each other. Every such fact is here, with its source.

use std::ops::Range;

use crate::Target;
use crate::facts::Version;

// NVIDIA

/// The branch of the Linux driver that came with each release of CUDA.
/// Source: CUDA's release notes, "CUDA Toolkit and Corresponding Driver Versions". 12.7 had a
/// driver and no toolkit.
pub const DRIVERS: [(Version, u32); 26] = [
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
    (Version(13, 2), 595),
    (Version(13, 3), 610),
];

/// From this major release on, a runtime works with any driver of its own major release.
/// Source: NVIDIA's "CUDA Compatibility", on minor version compatibility.
pub const FIRST_MINOR_COMPATIBLE: u32 = 11;

/// CUDA 13 writes every cubin in this version. CUDA 12 does so only from [`BLACKWELL`] on.
/// Source: the output of nvcc 12 and 13.
pub const NEW_CUBIN: Version = Version(1, 8);
pub const NEW_CUBIN_EVERYWHERE: Version = Version(13, 0);
pub const BLACKWELL: Target = Target::Sm(100);

/// The first release whose driver reads a fatbin that is compressed with zstd.
/// Source: nvcc's manual, on `--compress-mode`.
pub const ZSTD_FATBINS: Version = Version(12, 4);

/// The release that brought a version of PTX.
/// Source: the release history in NVIDIA's "Parallel Thread Execution ISA".
pub fn release_of_ptx(Version(major, minor): Version) -> Option<Version> {
    match (major, minor) {
        (6, 3..) => Some(Version(10, minor - 3)),
        // CUDA 12.6 brought none.
        (8, 6..) => Some(Version(12, minor.saturating_add(1))),
        (7.., _) => Some(Version(major.saturating_add(4), minor)),
        _ => None,
    }
}

/// The brands of GPU on which a newer driver from `cuda-compat` can stand in for the host's.
/// Source: the `NVIDIA_REQUIRE_CUDA` of NVIDIA's own CUDA images.
pub const FORWARD_COMPATIBLE_BRANDS: [&str; 11] = [
    "tesla",
    "nvidia",
    "grid",
    "quadro",
    "quadrortx",
    "nvidiartx",
    "vapps",
    "vpc",
    "vcs",
    "vws",
    "cloudgaming",
];

// AMD

/// ROCr and Linux both used to give a queue of this GPU too small a save area, and it crashed.
/// Source: ROCm/TheRock#2991.
pub const GFX1151: Target = Target::Gfx(0x1151);

/// The ROCr of ROCm 7.2, the first with the larger area. It asks the kernel for the size.
/// Source: ROCr's `libhsakmt`, which reads `cwsr_size`.
pub const FIXED_ROCR: Version = Version(1, 18);

/// The SHA-256 of each ROCr that always takes the larger area.
/// Source: `runtime/rocr/correct.sh`, which makes it from the pinned ROCr.
pub const CORRECTED_ROCRS: [&str; 1] =
    ["sha256:6aa52cb4e81c8f3dd2c2fa380b61870b7f7367361b1ff57439a47452cb23fa07"];

/// The kernels that refuse the smaller area. They are also the ones that publish `cwsr_size`.
/// Source: `kfd_queue.c`, commit b42f3bf9536c and its back-ports to the stable branches.
pub const KERNELS_WITH_LARGER_AREA: [Range<&[u32]>; 2] =
    [&[6, 12, 64]..&[6, 13], &[6, 18, 4]..&[u32::MAX]];

/// The kernels that refuse the larger area. All that are in neither list take both.
/// Source: the history of the size check in `kfd_queue.c`.
pub const KERNELS_WITH_ONLY_SMALLER_AREA: [Range<&[u32]>; 2] =
    [&[6, 12]..&[6, 12, 59], &[6, 13]..&[6, 17, 9]];

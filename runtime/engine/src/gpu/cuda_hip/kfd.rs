//! What AMD's kernel driver, KFD, demands of a queue on gfx1151.
//!
//! ROCr gives each queue an area in which the GPU saves its registers. The ROCr that is shipped
//! makes that area too small for gfx1151, so a corrected copy is shipped as well. Newer kernels
//! accept only the larger area, and older ones only the smaller. A kernel's version does not say
//! which kind it is, since distributions back-port the change.

use std::fs;

/// One folder for each processor and each GPU.
const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
/// As `gfx_target_version` writes it.
const GFX1151: u64 = 110_501;
/// The bytes of vector registers in a compute unit of gfx1151. The smaller area has less than this
/// for a unit's whole state.
const REGISTER_BYTES_PER_UNIT: u64 = 0x60000;

/// Whether the kernel demands the larger save area for any GPU.
pub(super) fn demands_larger_save_area() -> bool {
    let Ok(nodes) = fs::read_dir(NODES) else {
        return false;
    };
    for node in nodes.flatten() {
        // A container may not read the node of a GPU that it was not given.
        let Ok(properties) = fs::read_to_string(node.path().join("properties")) else {
            continue;
        };
        if property(&properties, "gfx_target_version") == Some(GFX1151)
            && let Some(bytes) = save_area_per_unit(&properties)
            && bytes >= REGISTER_BYTES_PER_UNIT
        {
            return true;
        }
    }
    false
}

/// `None` on kernels that do not publish the size. It was published when it was raised.
fn save_area_per_unit(properties: &str) -> Option<u64> {
    let bytes = property(properties, "cwsr_size")?;
    let simds = property(properties, "simd_count")?;
    let simds_per_unit = property(properties, "simd_per_cu")?;

    let units = simds.checked_div(simds_per_unit)?;
    bytes.checked_div(units)
}

/// Each line is a name, a space and a number.
fn property(properties: &str, wanted: &str) -> Option<u64> {
    let mut pairs = properties.lines().filter_map(|line| line.split_once(' '));
    let (_, value) = pairs.find(|(name, _)| *name == wanted)?;
    value.parse().ok()
}

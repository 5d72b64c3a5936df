//! The targets, in the forms that builds want.

use dunnage_inspect::Target;

/// Such as `sm_90,gfx1151`.
pub(super) fn list(targets: &[Target]) -> String {
    let names: Vec<_> = targets.iter().map(Target::to_string).collect();
    names.join(",")
}

pub(super) fn variables(targets: &[Target]) -> [(&'static str, String); 4] {
    let mut cuda = Vec::new();
    let mut amd = Vec::new();
    for target in targets {
        let name = target.to_string();
        if let Some(number) = name.strip_prefix("sm_") {
            cuda.push(format!("{number}-real"));
        } else if matches!(target, Target::Gfx(_)) {
            amd.push(name);
        }
    }
    [
        ("DUNNAGE_ARCH", list(targets)),
        ("CUDAARCHS", cuda.join(";")),
        ("AMDGPU_TARGETS", amd.join(";")),
        ("GPU_TARGETS", amd.join(";")),
    ]
}

//! Whether the image's ROCr and the host's kernel agree on gfx1151's save area.

use std::ops::Range;

use dunnage_store::path;

use crate::Host;
use crate::check::{Checker, Finding, HOST, RocmRuntime, SaveArea, UNNAMED};
use crate::host::known::{self, GFX1151};

/// What a kernel takes.
#[derive(Clone, Copy, PartialEq)]
enum Takes {
    OnlyLarger,
    OnlySmaller,
    Both,
}

pub(super) fn check(checker: &mut Checker, host: &Host) {
    let runtimes = RocmRuntime::all(checker);
    let Some(takes) = takes(host).filter(|_| !runtimes.is_empty()) else {
        return;
    };
    let (suitable, unsuitable): (Vec<_>, Vec<_>) =
        runtimes.iter().partition(|it| takes.accepts(it.save_area));

    for runtime in unsuitable {
        // Two in one folder are there for a program to choose from.
        let folder = path::parent(&runtime.path);
        if suitable.iter().any(|it| path::parent(&it.path) == folder) {
            continue;
        }
        let (size, hint) = match takes {
            Takes::OnlyLarger => ("small", "take ROCr from ROCm 7.2 or later"),
            _ => ("large", "move the host to Linux 6.18.4 or later"),
        };
        let message = format!("gives gfx1151 a save area that is too {size} for the host's kernel");
        let finding = Finding::failure(HOST, UNNAMED, &runtime.path, message).hint(hint);
        checker.add(finding.fails_if(suitable.is_empty()));
    }

    if takes != Takes::OnlyLarger && !suitable.is_empty() {
        let message = "can crash on gfx1151, as the host's kernel lacks the fix of Linux 6.18.4";
        checker.add(Finding::warning(HOST, UNNAMED, "", message));
    }
}

/// `None` for a host with no gfx1151, or whose kernel is not known.
fn takes(host: &Host) -> Option<Takes> {
    let gpu = host.all_gpus().find(|gpu| gpu.arch == GFX1151)?;
    // Distributions back-port the fix, so this says more than a version does.
    if gpu.cwsr_size.is_some() {
        return Some(Takes::OnlyLarger);
    }
    let kernel = host.kernel.as_ref()?.numbers();
    let is_in = |ranges: &[Range<&[u32]>]| ranges.iter().any(|it| it.contains(&kernel));
    Some(if is_in(&known::KERNELS_WITH_LARGER_AREA) {
        Takes::OnlyLarger
    } else if is_in(&known::KERNELS_WITH_ONLY_SMALLER_AREA) {
        Takes::OnlySmaller
    } else {
        Takes::Both
    })
}

impl Takes {
    fn accepts(self, area: SaveArea) -> bool {
        !matches!(
            (self, area),
            (Self::OnlyLarger, SaveArea::Smaller) | (Self::OnlySmaller, SaveArea::Larger)
        )
    }
}

/// For the list "Runs on".
pub(in crate::check) fn kernel_line(runtimes: &[RocmRuntime]) -> Option<String> {
    let path = &runtimes.first()?.path;
    Some(
        if runtimes.iter().all(|it| it.save_area == SaveArea::Smaller) {
            format!("with gfx1151, only Linux before 6.18.4, where it can crash, for {path}")
        } else {
            "with gfx1151, Linux 6.18.4 or later, as it can crash on earlier kernels".into()
        },
    )
}

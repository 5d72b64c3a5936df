//! Which folder will serve each target.

use std::collections::BTreeSet;

use super::{Checker, Finding, GPU, Normal, Severity, UNNAMED};
use crate::document::some_of;
use crate::gpu::{Folder, Folders, Unit};
use crate::{Coverage, Facts, Target};

pub(super) fn check(checker: &mut Checker, folders: &Folders) {
    let options = checker.system.options;
    let mut asked: BTreeSet<_> = options.targets.iter().copied().collect();
    asked.remove(&Target::Cpu);

    if asked.is_empty() {
        let compiled = folders.targets();
        checker.report.gpu = folders.table(&compiled);
        for target in compiled {
            let findings = judge(checker, folders, target);
            note_if_it_runs(checker, target, &findings);
        }
        return;
    }

    checker.report.gpu = folders.table(&asked);
    checker.ran.insert(GPU);
    for target in asked {
        let findings = judge(checker, folders, target);
        note_if_it_runs(checker, target, &findings);
        for (finding, _) in findings {
            checker.add(finding);
        }

        let serving = folders.iter().filter(|folder| folder.serves(target));
        let paths = serving.map(|folder| folder.path.into()).collect();
        checker.report.served_by.insert(target, paths);
    }
}

/// The findings for one target, each with the coverage that it is about.
type Shortfalls = Vec<(Finding, Option<Coverage>)>;

fn judge(checker: &Checker, folders: &Folders, target: Target) -> Shortfalls {
    let serving: Vec<Folder> = folders.iter().filter(|it| it.serves(target)).collect();

    let mut findings = Vec::new();
    let mut may_be_in_archive = false;
    for folder in folders.iter() {
        for unit in folder.units {
            if let Some(finding) = undecided(unit, target) {
                may_be_in_archive = true;
                findings.push((finding, None));
            } else if let Some(finding) = shortfall(checker, unit, folder, &serving, target) {
                findings.push((finding, unit.coverage(target)));
            }
        }
    }
    if serving.is_empty() && !may_be_in_archive {
        findings.push((unserved(checker, folders, target), None));
    }
    findings
}

fn note_if_it_runs(checker: &mut Checker, target: Target, findings: &Shortfalls) {
    let mut worst = Coverage::Native;
    for (finding, coverage) in findings {
        if finding.normal.is_some() || !checker.concerns_payload(finding) {
            continue;
        }
        if finding.severity != Severity::Warning {
            return;
        }
        // A file that may be done without has no code for it, and the others have.
        worst = worst.min(coverage.unwrap_or(Coverage::None).max(Coverage::Partial));
    }

    let mut rows = checker.report.gpu.values();
    if rows.any(|row| row.get(&target).is_some_and(|it| *it != Coverage::None)) {
        checker.report.runs_on.insert(target, worst);
    }
}

/// The finding for a unit whose code for `target` may be in an archive that is not read.
fn undecided(unit: &Unit, target: Target) -> Option<Finding> {
    let archive = unit.opaque_kpack()?;
    if !target.is_amd() || unit.coverage(target).is_some() {
        return None;
    }
    let message =
        format!("keeps its code in {archive}, whose name does not say whether {target} is there");
    Some(Finding::not_checked(GPU, "gpu-archive", unit.path, message).about(target))
}

/// The finding for a unit of `folder` that serves `target` less than natively, if that matters.
fn shortfall(
    checker: &Checker,
    unit: &Unit,
    folder: Folder,
    serving: &[Folder],
    target: Target,
) -> Option<Finding> {
    let is_built = checker.system.options.built.contains(unit.path);
    let is_normal = unit.has_usual_gap(target);
    let fails = match unit.coverage(target)? {
        Coverage::Native if is_normal => false,
        Coverage::Native => return None,
        // Metal shaders are commonly shipped as source.
        Coverage::JitOnly if target == Target::Metal => return None,
        Coverage::JitOnly => false,
        // A vendor's library may pick its kernels by device. A plain build needs every one.
        Coverage::Partial => is_built,
        Coverage::None if serving.iter().any(|it| it.stands_in_for(folder, unit)) => return None,
        // Whether it should have loaded is for the check of libraries to say.
        Coverage::None if unit.loads_on_no_host() => serving.is_empty(),
        Coverage::None => is_built || serving.is_empty() || !unit.is_optional(),
    };

    let finding = Finding::failure(
        GPU,
        kind_of_shortfall(unit, target),
        unit.path,
        unit.shortfall(target),
    )
    .about(target)
    .fails_if(fails)
    .normal_if(is_normal, Normal::VendorsGap);
    match unit.fatbins_without(target) {
        Some(count) if !is_normal => Some(finding.about(count)),
        _ => Some(finding),
    }
}

fn kind_of_shortfall(unit: &Unit, target: Target) -> &'static str {
    match unit.coverage(target) {
        _ if unit.loads_on_no_host() => "gpu-unloadable",
        _ if unit.unloadable.is_some() => UNNAMED,
        Some(Coverage::JitOnly) => "gpu-jit",
        Some(Coverage::Partial | Coverage::Native) => "gpu-gap",
        Some(Coverage::None) | None => "gpu-none",
    }
}

/// The finding for a target that no folder serves.
fn unserved(checker: &Checker, folders: &Folders, target: Target) -> Finding {
    let system = checker.system;
    // Someone else's program may carry its shaders inside it, where they are not seen.
    if target == Target::Metal
        && system.options.built.is_empty()
        && let Some((path, _)) = system.tree.files().find(|(_, facts)| links_metal(facts))
    {
        let message = "uses Metal, but its shaders are in no .metallib or .metal file";
        return Finding::not_checked(GPU, "gpu-unseen", path, message).about(target);
    }

    let message = format!("has no folder that serves {target}");
    let finding = Finding::failure(GPU, "gpu-unserved", "", message).about(target);
    // A unit for the same vendor has a finding of its own, which says more than a hint could.
    if folders.units().any(|unit| unit.coverage(target).is_some()) {
        return finding;
    }
    let mut others = folders.targets();
    others.retain(|other| !other.same_vendor(target));
    if others.is_empty() {
        finding.hint("no GPU code was found in it at all")
    } else {
        finding.hint(format!("its GPU code is for {}", some_of(others)))
    }
}

fn links_metal(facts: &Facts) -> bool {
    let needed = facts.needed();
    needed.iter().any(|name| name.contains("/Metal.framework/"))
}

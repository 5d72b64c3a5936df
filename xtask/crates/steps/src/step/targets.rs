//! The targets, in the forms that builds want, and which steps want them.

use std::fs;

use dunnage_inspect::Arch;
use dunnage_recipe::StepRecipe;
use dunnage_store::disk::HostFile;
use dunnage_store::{Context, Digest, Result, Store, Tree};
use memchr::memmem;

use super::{Step, ends_with_any};

/// The input that holds the [`list`].
pub(super) const INPUT: &str = "(targets)";

pub(super) const VARIABLES: [&str; 4] =
    ["DUNNAGE_ARCH", "CUDAARCHS", "AMDGPU_TARGETS", "GPU_TARGETS"];

/// How the names of CUDA's and ROCm's packages begin.
const GPU_PACKAGES: [&str; 5] = ["cuda", "nvcc", "hip", "roc", "libcu"];
const GPU_WORDS: [&str; 5] = ["amdgpu", "cuda", "hipcc", "nvcc", "rocm"];
/// These are not CUDA's.
const LOOKALIKES: [&str; 2] = ["libcurl", "libcups"];

/// In these a bare name is a variable of CMake's own, and one of the environment is `ENV{NAME}`.
const CMAKE_FILES: [&str; 3] = ["/CMakeLists.txt", ".cmake", "Presets.json"];
/// No script is larger.
const LARGEST_SEARCHED: u64 = 4 << 20;
const MENTIONS_MEMO: &str = "names-targets";

/// Such as `sm_90,gfx1151`.
pub(super) fn list(arches: &[Arch]) -> String {
    let names: Vec<_> = arches.iter().map(Arch::to_string).collect();
    names.join(",")
}

pub(super) fn variables(arches: &[Arch]) -> impl Iterator<Item = (&'static str, String)> {
    let mut cuda = Vec::new();
    let mut amd = Vec::new();
    for arch in arches {
        if let Some(number) = arch.nvidia_number() {
            let kind = if arch.is_ptx { "virtual" } else { "real" };
            cuda.push(format!("{number}-{kind}"));
        } else if arch.target.is_amd() {
            amd.push(arch.to_string());
        }
    }
    let values = [list(arches), cuda.join(";"), amd.join(";"), amd.join(";")];
    VARIABLES.into_iter().zip(values)
}

/// Whether a command shows any sign that it builds for GPUs. One that shows none is not told the
/// targets, so they cannot change what it makes.
pub(super) fn matter_to(step: &Step, recipe: &StepRecipe, store: &Store) -> Result<bool> {
    let has_arch = recipe.shared().is_some_and(|it| !it.arch.is_for_all());
    let uses_host = !step.host_paths.is_empty() || step.host_tools.iter().any(|it| is_for_gpus(it));
    let table = recipe.written.to_string();
    let speaks_of_gpus = GPU_WORDS.iter().any(|it| table.to_lowercase().contains(it));
    if has_arch || uses_host || speaks_of_gpus || names_any(table.as_bytes(), "") {
        return Ok(true);
    }

    let used: Vec<_> = step.uses.iter().flat_map(Step::with_used).collect();
    for step in used.iter().map(|it| &**it).chain([step]) {
        let mut packages = step.toolchain.iter().chain(step.action.packages());
        if packages.any(|pin| is_for_gpus(&pin.name)) || files_name_any(step, store)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_for_gpus(name: &str) -> bool {
    GPU_PACKAGES.iter().any(|start| name.starts_with(start)) && !LOOKALIKES.contains(&name)
}

/// The answer is remembered, so a warm build reads no file.
fn files_name_any(step: &Step, store: &Store) -> Result<bool> {
    let key = Digest::of_value(&step.contents);
    if let Some(answer) = store.recall(MENTIONS_MEMO, key) {
        return Ok(answer);
    }
    let answer = search(&step.files)?;
    store.remember(MENTIONS_MEMO, key, &answer, &[])?;
    Ok(answer)
}

fn search(files: &Tree<HostFile>) -> Result<bool> {
    for (name, file) in files.files() {
        if name.ends_with(".md") || file.stat.size > LARGEST_SEARCHED {
            continue;
        }
        let text = fs::read(&file.path).or_failed(file.path.display())?;
        let is_named = if ends_with_any(name, &CMAKE_FILES) {
            names_any(&text, "ENV{") || names_any(&text, "env{")
        } else {
            names_any(&text, "")
        };
        if is_named {
            return Ok(true);
        }
    }
    Ok(false)
}

fn names_any(text: &[u8], after: &str) -> bool {
    let is_there = |name| memmem::find(text, format!("{after}{name}").as_bytes()).is_some();
    VARIABLES.into_iter().any(is_there)
}

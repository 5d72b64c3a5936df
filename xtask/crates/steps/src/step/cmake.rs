//! A wrapper for CMake in `command` steps. It serves `FetchContent` from the step's sources, keeps a
//! preset from replacing the targets, and installs alike on every host.

use std::collections::BTreeSet;

use dunnage_store::{Result, disk};

use super::{WorkFolder, wrappers};

/// CMake reads `CUDAARCHS` only where nothing else names the GPUs. A `-D` overrules a preset, and a
/// later `-D` of the script's own overrules this one.
const SCRIPT: &str = r#"has_preset=
for argument; do
    case $argument in
        --build|--install|--workflow|--find-package|--help*|--version|-E|-P*) exec "$cmake" "$@" ;;
        --preset|--preset=*) has_preset=yes ;;
    esac
done
if [ -n "$has_preset" ]; then
    set -- ${CUDAARCHS:+"-DCMAKE_CUDA_ARCHITECTURES=$CUDAARCHS"} \
        ${GPU_TARGETS:+"-DCMAKE_HIP_ARCHITECTURES=$GPU_TARGETS" "-DGPU_TARGETS=$GPU_TARGETS"} \
        ${AMDGPU_TARGETS:+"-DAMDGPU_TARGETS=$AMDGPU_TARGETS"} "$@"
fi
exec "$cmake" -C "$WORK/bin/settings.cmake" "$@""#;

/// CMake chooses these by whether `/etc/debian_version` exists, which a sandbox cannot hide.
const SAME_ON_EVERY_HOST: &str = r#"set(CMAKE_INSTALL_SO_NO_EXE 1 CACHE INTERNAL "")
set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "")
"#;

/// A property serves every language. CMake 4.4 has no variable that launches a link of CUDA or HIP.
const LAUNCH_LINKS: &str = r#"if(NOT "$ENV{COMPILER_LAUNCHER}" STREQUAL "")
  set_property(GLOBAL PROPERTY RULE_LAUNCH_LINK "\"$ENV{COMPILER_LAUNCHER}\"")
endif()
"#;
const READ_LAUNCH_LINKS: &str = r#"set(CMAKE_PROJECT_INCLUDE_BEFORE "$ENV{WORK}/bin/links.cmake" CACHE FILEPATH "")
"#;

pub(super) fn write_wrapper(work: &WorkFolder) -> Result<()> {
    let cmake = if work.toolchain.join("bin/cmake").exists() {
        "$TOOLCHAIN/bin/cmake"
    } else if work.path("host/cmake").exists() {
        "$WORK/host/cmake"
    } else {
        return Ok(());
    };

    disk::replace(&work.path("bin/links.cmake"), LAUNCH_LINKS.as_bytes())?;
    let mut settings = [SAME_ON_EVERY_HOST, READ_LAUNCH_LINKS].concat();
    for used in &work.step.uses {
        if used.action.is_source_tree() {
            settings.extend(source_settings(&used.name));
        }
    }
    disk::replace(&work.path("bin/settings.cmake"), settings.as_bytes())?;
    let script = format!("cmake=\"{cmake}\"\n{SCRIPT}");
    wrappers::write_script(&work.path("bin/cmake"), &script)
}

/// Projects declare a name such as `a-b` in either spelling.
fn source_settings(name: &str) -> impl Iterator<Item = String> {
    let upper = name.to_uppercase();
    let spellings = BTreeSet::from([upper.replace('-', "_"), upper]);
    spellings.into_iter().map(move |spelling| {
        format!("set(FETCHCONTENT_SOURCE_DIR_{spelling} \"$ENV{{DEPS}}/{name}\" CACHE PATH \"\")\n")
    })
}

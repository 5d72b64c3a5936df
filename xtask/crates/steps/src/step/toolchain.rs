//! A step's `PATH`: pinned packages, wrappers that aim them at the pinned sysroot, and a few utilities of the host.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use dunnage_store::{Context, Digest, Result, disk, failed};

use crate::BuildContext;
use dunnage_recipe::pins::Pin;

/// What scripts take for granted. None of them is a compiler, so none shapes a binary.
const UTILITIES: &str = "[ awk basename bash cat chmod cmp comm cp cut date dd diff dirname echo egrep env expr false fgrep \
    find grep gzip head id install ln ls mkdir mktemp mv od printf pwd readlink realpath rm rmdir sed seq sh sha256sum \
    sleep sort stat tail tar tee test touch tr true uname uniq wc xargs";

const TRIPLE: &str = "x86_64-conda-linux-gnu";

/// Unpacks the packages unless they already are, untouched, and returns the prefix.
pub(super) fn prefix(context: BuildContext, pins: &[Pin]) -> Result<PathBuf> {
    if !pins.is_empty() && !cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        return Err(failed!("the pinned toolchains run on x86-64 Linux only")
            .hint("build in Dockerfiles/builder"));
    }
    let digests: Vec<_> = pins.iter().map(|pin| pin.content.digest).collect();
    context.store().with_work_folder(
        &format!("toolchain-{}", Digest::of_value(&digests).short()),
        |prefix, intact| {
            if !intact {
                crate::conda_package::install_all(pins, context, prefix)?;
                // nvcc looks for its own compiler beside its headers, and the package that links it there brings gcc.
                let nvvm = prefix.join("targets/x86_64-linux/nvvm");
                if prefix.join("nvvm").exists() && !nvvm.exists() {
                    symlink("../../nvvm", &nvvm).or_failed(nvvm.display())?;
                }
            }
            Ok(prefix.into())
        },
    )
}

/// Fills `bin` with links to the host's utilities, and to the `extra` programs that the recipe names.
pub(super) fn link_host_tools(bin: &Path, extra: &[String]) -> Result<()> {
    disk::make_folder(bin)?;
    let find = |name: &str, path: &std::ffi::OsStr| {
        std::env::split_paths(path)
            .map(|folder| folder.join(name))
            .find(|at| at.is_file())
    };
    let mut tools: Vec<_> = UTILITIES
        .split_whitespace()
        .filter_map(|name| find(name, "/usr/bin:/bin".as_ref()))
        .collect();
    for name in extra {
        let found = find(name, &std::env::var_os("PATH").unwrap_or_default());
        tools.push(found.ok_or_else(|| {
            failed!("the host has no `{name}`").hint("install it, or pin it in `toolchain`")
        })?);
    }
    let links = tools
        .iter()
        .filter_map(|tool| Some((tool, bin.join(tool.file_name()?))));
    links
        .filter(|(_, link)| !link.exists())
        .try_for_each(|(tool, link)| symlink(tool, &link).or_failed(link.display()))
}

/// Writes `cc` and its kin into `bin`. They read `$TOOLCHAIN` and `$WORK`, so no path is ever spliced into a script.
pub(super) fn write_wrappers(bin: &Path, prefix: &Path) -> Result<()> {
    disk::make_folder(bin)?;
    let clang = fs::read_dir(prefix.join("bin"))
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|file| file.file_name().into_string().ok());
    let clang = clang
        .filter(|name| {
            name.strip_prefix("clang-")
                .is_some_and(|version| version.parse::<u32>().is_ok())
        })
        .max();
    let mut wrappers = Vec::new();
    if let Some(clang) = clang {
        let bare = format!(
            r#"exec "$TOOLCHAIN/bin/{clang}" --no-default-config -ffile-prefix-map="$WORK"= -ffile-prefix-map="$TOOLCHAIN"=/toolchain"#
        );
        // A sysroot of glibc 2.28 sets the floor, and unlike conda's gcc this embeds no RPATH.
        let hosted = format!(
            r#"{bare} --start-no-unused-arguments --target={TRIPLE} --sysroot="$TOOLCHAIN/{TRIPLE}/sysroot" \
  --gcc-toolchain="$TOOLCHAIN" -fuse-ld=lld -L"$TOOLCHAIN/lib" --end-no-unused-arguments"#
        );
        wrappers.push(("clang", format!(r#"{bare} "$@""#)));
        wrappers.push(("cc", format!(r#"{hosted} "$@""#)));
        wrappers.push(("c++", format!(r#"{hosted} --driver-mode=g++ "$@""#)));
    }
    for tool in [
        "ar", "nm", "objcopy", "objdump", "ranlib", "readelf", "strip",
    ] {
        if prefix.join(format!("bin/{TRIPLE}-{tool}")).exists() {
            // Without `-D` an archive holds its members' times and owners.
            let flag = if ["ar", "objcopy", "ranlib", "strip"].contains(&tool) {
                "-D"
            } else {
                ""
            };
            wrappers.push((
                tool,
                format!(r#"exec "$TOOLCHAIN/bin/{TRIPLE}-{tool}" {flag} "$@""#),
            ));
        }
    }
    if prefix.join("bin/rustc").exists() {
        wrappers.push(("rustc", RUSTC.into()));
    }
    if prefix.join("nvvm").exists() {
        wrappers.push(("nvcc", NVCC.into()));
    }
    wrappers.iter().try_for_each(|(name, script)| {
        let file = bin.join(name);
        fs::write(&file, format!("#!/bin/sh\n{script}\n"))
            .and_then(|()| fs::set_permissions(&file, fs::Permissions::from_mode(0o755)))
            .or_failed(file.display())
    })
}

/// A wrapper reaches build scripts and macros too, which RUSTFLAGS does not.
///
/// Cargo hashes the absolute path of a crate outside the workspace into its symbols and its `OUT_DIR`, and into those of
/// all that depend on it. A `cargo` step sets `CARGO_STEP`; within its one build, a crate's folder is name enough.
const RUSTC: &str = r#"if [ -n "$CARGO_STEP" ]; then
    for argument; do
        shift
        case $argument in metadata=*) argument="metadata=$CARGO_STEP${CARGO_MANIFEST_DIR#"$WORK"}" ;; esac
        set -- "$@" "$argument"
    done
fi
exec "$TOOLCHAIN/bin/rustc" "$@" --remap-path-prefix="$WORK"=/ --remap-path-prefix="$TOOLCHAIN"=/toolchain \
    ${OUT_DIR:+"--remap-path-prefix=$OUT_DIR=/generated/$CARGO_PKG_NAME"}"#;

/// nvcc hashes the source's absolute path into the names of static symbols, unless it is given another to hash.
const NVCC: &str = r#"name=
for argument; do case $argument in *.cu) name=$(realpath -m -- "$argument") ;; esac; done
[ -z "$name" ] || set -- -Xcicc "--orig_src_path_name,${name#"$WORK"}" "$@"
NVCC_CCBIN="$WORK/bin/c++" exec "$TOOLCHAIN/bin/nvcc" -allow-unsupported-compiler "$@""#;

//! Scripts that aim a toolchain's compilers at its sysroot, and keep paths out of what they make.
//! They read `$TOOLCHAIN` and `$WORK`, so no path is ever spliced into a script.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use dunnage_recipe::Processor;
use dunnage_store::{Context, Result};

/// Goes before clang: see [`super::launcher`]. Only a `command` step sets the variable.
const THROUGH_LAUNCHER: &str = r#"${COMPILER_LAUNCHER:+"$COMPILER_LAUNCHER"}"#;
/// Goes before nvcc, once it has the options of [`NVCC`].
const THROUGH_CACHE: &str = r#"${COMPILER_CACHE:+"$COMPILER_CACHE"}"#;

/// Each with its flags. Without `-D` an archive holds its members' times and owners.
const BINUTILS: [(&str, &str); 7] = [
    ("ar", "-D"),
    ("nm", ""),
    ("objcopy", "-D"),
    ("objdump", ""),
    ("ranlib", "-D"),
    ("readelf", ""),
    ("strip", "-D"),
];

/// Writes a wrapper into `bin` for each compiler that the toolchain in `prefix` has. `cc`, `c++` and
/// the binutils are for `processor`.
pub(super) fn write(bin: &Path, prefix: &Path, processor: Processor) -> Result<()> {
    let mut wrappers = Vec::new();
    if let Some(clang) = versioned_clang(prefix) {
        wrappers.extend(clang_wrappers(&clang, processor));
    }
    for (tool, flags) in BINUTILS {
        let program = format!("bin/{}-{tool}", triple(processor));
        if prefix.join(&program).exists() {
            wrappers.push((tool, format!(r#"exec "$TOOLCHAIN/{program}" {flags} "$@""#)));
        }
    }
    if prefix.join("bin/rustc").exists() {
        wrappers.push(("rustc", RUSTC.into()));
    }
    if prefix.join("nvvm").exists() {
        wrappers.push(("nvcc", nvcc_wrapper()));
    }

    for (name, script) in wrappers {
        write_script(&bin.join(name), &script)?;
    }
    Ok(())
}

pub(super) fn write_script(file: &Path, script: &str) -> Result<()> {
    fs::write(file, format!("#!/bin/sh\n{script}\n")).or_failed(file.display())?;
    fs::set_permissions(file, Permissions::from_mode(0o755)).or_failed(file.display())
}

/// Such as `clang-21`.
fn versioned_clang(prefix: &Path) -> Option<String> {
    let is_clang = |name: &String| {
        let version = name.strip_prefix("clang-");
        version.is_some_and(|version| version.parse::<u32>().is_ok())
    };
    let programs = fs::read_dir(prefix.join("bin")).ok()?.flatten();
    let names = programs.filter_map(|program| program.file_name().into_string().ok());
    names.filter(is_clang).max()
}

fn triple(processor: Processor) -> String {
    format!("{}-conda-linux-gnu", processor.machine())
}

fn clang_wrappers(clang: &str, processor: Processor) -> [(&'static str, String); 5] {
    let bare = [
        &format!("exec {THROUGH_LAUNCHER}"),
        &format!(r#""$TOOLCHAIN/bin/{clang}" --no-default-config"#),
        r#"-ffile-prefix-map="$WORK"= -ffile-prefix-map="$TOOLCHAIN"=/toolchain"#,
    ]
    .join(" ");
    let for_image = hosted(&bare, processor);
    let for_build = hosted(&bare, Processor::Amd64);
    [
        ("clang", format!(r#"{bare} "$@""#)),
        ("cc", format!(r#"{for_image} "$@""#)),
        ("c++", format!(r#"{for_image} --driver-mode=g++ "$@""#)),
        ("build-cc", format!(r#"{for_build} "$@""#)),
        (
            "build-c++",
            format!(r#"{for_build} --driver-mode=g++ "$@""#),
        ),
    ]
}

/// What this links runs on glibc 2.28 or later. Unlike conda's gcc, it embeds no RPATH.
fn hosted(bare: &str, processor: Processor) -> String {
    let triple = triple(processor);
    let libraries = match processor {
        Processor::Amd64 => r#"-L"$TOOLCHAIN/lib""#.into(),
        // `$TOOLCHAIN/lib` is for x86-64. GCC's folder is named, since Cargo gives another target.
        Processor::Arm64 => format!("--gcc-triple={triple}"),
    };
    [
        bare,
        "--start-no-unused-arguments",
        &format!(r#"--target={triple} --sysroot="$TOOLCHAIN/{triple}/sysroot""#),
        r#"--gcc-toolchain="$TOOLCHAIN" -fuse-ld=lld"#,
        &libraries,
        "--end-no-unused-arguments",
    ]
    .join(" ")
}

/// Remaps paths. Unlike `RUSTFLAGS`, a wrapper also reaches build scripts and macros.
///
/// Cargo hashes the absolute path of a crate outside the workspace into that crate's symbols and
/// `OUT_DIR`, and into those of all that depend on it. In a `cargo` step, which sets `CARGO_STEP`,
/// the wrapper replaces that hash with the crate's folder.
///
/// Cargo's library path for a build script leads to a copy of LLVM that cannot find the toolchain's
/// zlib. So the toolchain's libraries go first, as they do under rustup.
const RUSTC: &str = r#"export LD_LIBRARY_PATH="$TOOLCHAIN/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
if [ -n "$CARGO_STEP" ]; then
    for argument; do
        shift
        case $argument in metadata=*) argument="metadata=$CARGO_STEP${CARGO_MANIFEST_DIR#"$WORK"}" ;; esac
        set -- "$@" "$argument"
    done
fi
exec "$TOOLCHAIN/bin/rustc" "$@" --remap-path-prefix="$WORK"=/ --remap-path-prefix="$TOOLCHAIN"=/toolchain \
    ${OUT_DIR:+"--remap-path-prefix=$OUT_DIR=/generated/$CARGO_PKG_NAME"}"#;

fn nvcc_wrapper() -> String {
    format!(
        r#"nvcc=$TOOLCHAIN/bin/nvcc
{NVCC}
NVCC_CCBIN="$WORK/bin/c++" exec {THROUGH_CACHE} "$nvcc" -allow-unsupported-compiler "$@""#
    )
}

/// Runs the nvcc that its first argument names, whose host compiler may have no wrapper either. nvcc
/// passes these options through a shell, so they have quotes of their own.
pub(super) fn nvcc_launcher() -> String {
    format!(
        r#"nvcc=$1; shift
{NVCC}
exec {THROUGH_CACHE} "$nvcc" -Xcompiler "\"-ffile-prefix-map=$WORK=\"" \
    -Xcompiler "\"-ffile-prefix-map=$TOOLCHAIN=/toolchain\"" "$@""#
    )
}

/// Keeps out of an object three things that nvcc would put in:
///
/// - a hash of the source's absolute path, in the names of static symbols. Two of its tools are
///   given that path;
/// - its process's number in those names, if the source defines no plain function, as a file of
///   template instances does. An nvcc that takes no seed cannot be kept from this;
/// - that number again, in the name of its temporary file.
///
/// nvcc splits what it passes on at commas and spaces, so the names that it gets have none.
const NVCC: &str = r#"name= object= previous= beside_object= takes_seed= may_move=yes
if grep -qF frandom-seed "$nvcc"; then takes_seed=yes; fi
for argument; do
    case $argument in
        *.cu) name=$argument ;;
        -c|-dc|--compile|--device-c) beside_object=yes ;;
        -keep*|--keep*|-save-temps|--save-temps|-objtemp|--objdir-as-tempdir|/dev/*) may_move= ;;
        -frandom-seed*|--frandom-seed*) takes_seed= ;;
    esac
    case "$previous $argument" in
        "-o "*) object=$argument ;;
        "-c "[!-]*) name=${name:-$argument} ;;
    esac
    previous=$argument
done
portable() {
    below_work=${1#"$WORK"}
    printf %s "${below_work#"$TOOLCHAIN"}" | tr -c 'A-Za-z0-9./_-' _
}
if [ -n "$name" ]; then
    name=$(portable "$(realpath -m -- "$name")")
    set -- -Xcudafe "--orig_src_path_name=$name" -Xcicc "--orig_src_path_name,$name" \
        ${takes_seed:+"--frandom-seed=$name:$(portable "$object")"} \
        ${may_move:+${beside_object:+--objdir-as-tempdir}} "$@"
fi"#;

//! Libraries that are found and then refused, and copies for other processors, against the real
//! loader.

use std::process::Command;

use dunnage_inspect::CheckOptions;
use memchr::memmem;

use crate::support::*;

// Offsets in a 64-bit ELF header, and in a program header.
const E_PHENTSIZE: usize = 54;
const E_PHNUM: usize = 56;
const PROGRAM_HEADERS: usize = 64;
const PROGRAM_HEADER_SIZE: usize = 56;
const P_OFFSET: usize = 8;

const PT_LOAD: u8 = 1;
const PT_DYNAMIC: u8 = 2;

const PLUGIN: &str = "/app/plugin.so";
const OPENS_PLUGIN: &str = r#"#include <dlfcn.h>
    int main() { return !dlopen("/app/plugin.so", RTLD_NOW); }"#;

/// Where the last program header of a type begins.
fn program_header(elf: &[u8], kind: u8) -> usize {
    let mut starts =
        (0..usize::from(elf[E_PHNUM])).map(|n| PROGRAM_HEADERS + n * PROGRAM_HEADER_SIZE);
    starts
        .rfind(|at| elf[*at..at + 4] == [kind, 0, 0, 0])
        .unwrap()
}

/// As `strip` after `patchelf` leaves a file.
fn misalign(elf: &mut [u8]) {
    elf[program_header(elf, PT_LOAD) + P_OFFSET] ^= 8;
}

/// `/app/main` needs `/app/libq.so`.
fn with_library() -> Root {
    let root = Root::with_glibc();
    root.library("/app/libq.so", "void q() {}", &[]);
    let source = "void q(); int main() { q(); }";
    root.compile(
        "cc",
        "/app/main",
        source,
        &["/app/libq.so", "-Wl,-rpath,/app"],
    );
    root
}

#[test]
fn a_changed_header_is_refused_where_linux_or_glibc_refuses_it() {
    const IDENTITY_AND_VERSION: [usize; 9] = [4, 5, 6, 7, 8, 9, 15, 16, 20];
    if !can_change_root() {
        return;
    }
    let root = with_library();
    let compare = |path: &str, case: &str, change: &dyn Fn(&mut Vec<u8>)| {
        let sound = root.read(path);
        root.edit(path, change);
        let report = root.check(&entrypoint("/app/main"));
        assert_agrees(
            &format!("{path}: {case}"),
            &report,
            &root.start("/app/main", &[]),
        );
        root.write(path, sound);
    };

    for offset in IDENTITY_AND_VERSION {
        for value in [0, 1, 3, 9] {
            compare("/app/libq.so", &format!("{value} at {offset}"), &|elf| {
                elf[offset] = value
            });
        }
    }
    compare("/app/libq.so", "no dynamic section", &|elf| {
        let at = program_header(elf, PT_DYNAMIC);
        elf[at] = 0;
    });
    for path in ["/app/libq.so", "/app/main"] {
        compare(path, "for FreeBSD", &|elf| elf[7] = 9);
        compare(path, "misaligned", &|elf| misalign(elf));
        compare(path, "no segments", &|elf| elf[E_PHNUM] = 0);
        compare(path, "large program headers", &|elf| elf[E_PHENTSIZE] += 8);
    }
}

#[test]
fn a_misaligned_library_fails_though_nothing_needs_it() {
    let root = Root::with_glibc();
    root.library(PLUGIN, "", &[]);
    root.edit(PLUGIN, |elf| misalign(elf));
    assert_eq!(
        root.failures(&plain()),
        ["/app/plugin.so has a segment whose offset and address differ within a page"]
    );
}

#[test]
fn a_file_that_only_looks_like_a_library_is_reported() {
    let root = Root::empty();
    root.write(
        "/lib/libq.so.6",
        "version https://git-lfs.github.com/spec/v1\nsize 9\n",
    );
    root.write("/lib/libr.so.1", "libr.so.1.2");
    root.write("/lib/libs.so", "INPUT(libs.so.1)");
    root.write("/man/ld.so.8", ".TH");
    assert_eq!(
        root.warnings(&plain()),
        [
            "/lib/libq.so.6 is a Git LFS pointer, and not the file that it stands for",
            "/lib/libr.so.1 has the name of a shared library, but is none"
        ]
    );
}

/// `/app/main` opens [`PLUGIN`].
fn with_opener(flags: &[&str]) -> Root {
    let root = Root::with_glibc();
    root.compile("cc", "/app/main", OPENS_PLUGIN, flags);
    root
}

fn thread_local(size: usize, model: &str) -> String {
    format!(
        "__thread char data[{size}] __attribute__((tls_model(\"{model}\")));
        char *get() {{ return data; }}"
    )
}

#[test]
fn dlopen_is_refused_where_glibc_refuses_it() {
    if !can_change_root() {
        return;
    }
    let root = with_opener(&[]);
    let mut plugins = vec![
        (String::new(), "-Wl,-z,nodlopen"),
        (String::new(), "-Wl,-z,execstack"),
    ];
    for size in [8, 1024, 4096, 65_536] {
        for model in ["initial-exec", "global-dynamic"] {
            plugins.push((thread_local(size, model), "-O1"));
        }
    }

    for (source, flag) in plugins {
        root.library(PLUGIN, &source, &[flag]);
        for setting in [
            "A=b",
            "GLIBC_TUNABLES=glibc.rtld.optional_static_tls=0x2000",
            "LD_PRELOAD=/app/plugin.so",
        ] {
            let options = CheckOptions {
                env: strings(&[setting]),
                ..main_opens(PLUGIN, &[])
            };
            let real = root.start("/app/main", &options.env);
            assert_agrees(
                &format!("{source} {flag} {setting}"),
                &root.check(&options),
                &real,
            );
        }
    }
}

#[test]
fn musl_opens_no_library_with_initial_exec_data() {
    if !can_change_root() || !can_run(&["musl-gcc", "--version"]) {
        return;
    }
    let loader = format!("/lib/ld-musl-{}.so.1", std::env::consts::ARCH);
    let root = Root::empty();
    root.write(&loader, std::fs::read(&loader).unwrap());
    root.compile("musl-gcc", "/app/main", OPENS_PLUGIN, &[]);
    for model in ["initial-exec", "global-dynamic"] {
        root.compile("musl-gcc", PLUGIN, &thread_local(8, model), &["-shared"]);
        let report = root.check(&main_opens(PLUGIN, &[]));
        assert_agrees(model, &report, &root.start("/app/main", &[]));
    }
}

#[test]
fn a_plugin_with_much_initial_exec_data_is_reported() {
    let root = Root::with_glibc();
    root.library(PLUGIN, &thread_local(65_536, "initial-exec"), &[]);
    assert_eq!(
        root.warnings(&plain()),
        ["/app/plugin.so cannot be opened at run time: \
          it has 65536 bytes of initial-exec thread-local data, which glibc has no room for"]
    );
}

#[test]
fn an_executable_stack_is_refused_from_glibc_2_41_on() {
    let with_release = |release: &[u8; 4], opener_flags: &[&str]| {
        let root = with_opener(opener_flags);
        root.library(PLUGIN, "", &["-Wl,-z,execstack"]);
        root.edit(glibc_loader(), |loader| {
            let label = b" release version ";
            let at = memmem::find(loader, label).unwrap() + label.len();
            loader[at..at + 4].copy_from_slice(release);
        });
        root
    };
    let declared = main_opens(PLUGIN, &[]);
    let fault = "needs an executable stack, which glibc 2.41 gives only at start";

    let root = with_release(b"2.41", &[]);
    assert_eq!(
        root.warnings(&plain()),
        [format!("{PLUGIN} cannot be opened at run time: it {fault}")]
    );
    assert_eq!(
        root.failures(&declared),
        [format!("/app/main opens {PLUGIN}, but {PLUGIN} {fault}")]
    );

    assert_eq!(with_release(b"2.40", &[]).failures(&declared), NONE);
    assert_eq!(
        with_release(b"2.41", &["-Wl,-z,execstack"]).failures(&declared),
        NONE
    );
}

fn host_has_level_2() -> bool {
    cfg!(target_arch = "x86_64")
        && run(Command::new(glibc_loader()).arg("--help")).contains("x86-64-v2 (supported")
}

#[test]
fn a_copy_for_a_later_processor_is_checked_too() {
    if !can_change_root() || !host_has_level_2() {
        return;
    }
    let sound = with_library();
    sound.library("/old/libq.so", "", &[]);
    let versions = [None, Some("/app/libq.so"), Some("/old/libq.so")];

    for subfolder in [
        "glibc-hwcaps/x86-64-v2",
        "glibc-hwcaps/other",
        "tls",
        "x86_64",
    ] {
        for (folder, is_cached) in [("/app", false), (SYSTEM, false), ("/opt", true)] {
            for copy in &versions[1..] {
                // An old plain copy is left out: it would fail only on a processor unlike this one.
                for plain_copy in &versions[..2] {
                    let root = Root::with_glibc();
                    root.write("/app/main", sound.read("/app/main"));
                    root.write(
                        &format!("{folder}/{subfolder}/libq.so"),
                        sound.read(copy.unwrap()),
                    );
                    if let Some(plain_copy) = plain_copy {
                        root.write(&format!("{folder}/libq.so"), sound.read(plain_copy));
                    }
                    if is_cached {
                        if !subfolder.ends_with("v2") {
                            continue;
                        }
                        root.write("/etc/ld.so.conf", folder);
                        root.ldconfig();
                    }

                    let case = format!("{copy:?} in {folder}/{subfolder}, over {plain_copy:?}");
                    let report = dunnage_inspect::check(&root.facts(), &plain());
                    assert_agrees(&case, &report, &root.start("/app/main", &[]));
                }
            }
        }
    }
}

#[test]
fn a_copy_raises_the_level_only_where_there_is_no_other() {
    const COPY: &str = "/app/glibc-hwcaps/x86-64-v3/libq.so";
    if !host_has_level_2() {
        return;
    }
    let root = with_library();
    let level = || {
        root.check(&entrypoint("/app/main"))
            .floors
            .machine
            .cpu_level
    };
    root.library(COPY, "", &[]);
    assert_eq!(
        root.failures(&plain()),
        ["/app/main uses q, which nothing that is loaded defines"]
    );

    root.write(COPY, root.read("/app/libq.so"));
    assert!(level().is_none_or(|floor| floor.set_by != COPY));
    root.remove("/app/libq.so");
    assert_eq!(level().unwrap().version, "x86-64-v3");
}

//! What a report says that an image asks of its host.

use dunnage_inspect::{CheckOptions, CudaCause};

use crate::formats::fatbins;
use crate::support::*;

#[track_caller]
fn assert_states(root: &Root, options: &CheckOptions, line: &str) {
    let report = root.check(options);
    let text = report.to_text();
    assert!(report.passed() && text.contains(line), "{text}");
}

#[test]
fn ptx_that_is_newer_than_the_required_driver_is_stated() {
    let root = Root::with_glibc();
    root.library_with_section(
        "/libk.so",
        ".nv_fatbin",
        &fatbins(&["sm_80 compute_80@9.0"]),
    );
    let requirement = "NVIDIA_REQUIRE_CUDA=cuda>=12.4 brand=tesla,driver>=470,driver<471";
    let options = CheckOptions {
        env: strings(&[requirement]),
        ..plain()
    };
    assert_states(
        &root,
        &options,
        "NVIDIA driver 550 (CUDA 12.4) or later, for NVIDIA_REQUIRE_CUDA",
    );
    let for_ptx = "NVIDIA driver 580 (CUDA 13.0) or later, on a GPU that needs the PTX in /libk.so";
    assert_states(&root, &options, for_ptx);

    assert_states(&root, &targets("sm_90"), for_ptx);
    assert_eq!(root.check(&targets("sm_86")).floors.cuda, []);
}

#[test]
fn each_folder_has_the_floors_of_its_runtime_and_cubins() {
    let root = Root::with_glibc();
    root.library("/v12/libcudart.so.12", "", &[]);
    root.library_with_section(
        "/v12/libk.so",
        ".nv_fatbin",
        &fatbins(&["sm_90@1.7 sm_120@1.8"]),
    );
    root.library_with_section(
        "/v13/libk.so",
        ".nv_fatbin",
        &fatbins(&["sm_90@1.8 sm_120@1.8"]),
    );
    let floors = root.check(&plain()).floors.cuda;
    let floors: Vec<_> = floors
        .iter()
        .map(|it| (it.set_by.as_str(), it.cause, it.driver))
        .collect();
    assert_eq!(
        floors,
        [
            ("/v12/libcudart.so.12", CudaCause::Runtime, Some(525)),
            ("/v13/libk.so", CudaCause::Cubins, Some(580))
        ]
    );
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_highest_processor_level_is_stated() {
    let root = Root::with_glibc();
    root.program("/main", &["-Wl,-z,x86-64-v3"]);
    root.library("/libq.so", "", &["-Wl,-z,x86-64-v4"]);
    let options = entrypoint("/main");
    assert_states(
        &root,
        &options,
        "a processor of level x86-64-v4 or later, for /libq.so",
    );
}

#[test]
fn arm64_code_for_small_pages_is_stated() {
    const E_MACHINE: usize = 18;
    const EM_AARCH64: u8 = 183;
    let with_pages_of = |size: u32| {
        let root = Root::empty();
        root.library(
            "/libq.so",
            "",
            &["-nostdlib", &format!("-Wl,-z,max-page-size={size}")],
        );
        root.edit("/libq.so", |elf| elf[E_MACHINE] = EM_AARCH64);
        root
    };
    assert_states(
        &with_pages_of(4096),
        &plain(),
        "pages of at most 4096 bytes, for /libq.so",
    );
    let floors = with_pages_of(65_536).check(&plain()).floors;
    assert_eq!(floors.machine.largest_page, None);
}

#[test]
fn the_kernel_of_an_abi_tag_is_stated() {
    let source = r#"__asm__(".pushsection .note.ABI-tag,\"a\",%note\n.balign 4\n"
        ".long 4, 16, 1\n.asciz \"GNU\"\n.long 0, 5, 15, 0\n.popsection");"#;
    let root = Root::with_glibc();
    root.library("/libq.so", source, &[]);
    assert_states(&root, &plain(), "Linux 5.15 or later, for /libq.so");
}

//! The parsers give the same facts however a file arrives, and cope with whatever it holds.

use std::io::Write;
use std::ops::Range;
use std::process::Command;
use std::sync::LazyLock;

use dunnage_inspect::{Facts, check, scan_file};
use dunnage_store::{Entry, Tree, disk};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::formats::*;
use crate::support::*;

/// A sound file of each format.
static SAMPLES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let fatbins = fatbins(&["sm_90a compute_80", "sm_120f"]);
    let bundle = bundle("gfx1151");
    let zstd_bundle = compressed(&bundle, 3, Method::Zstd);
    let zlib_bundle = compressed(&bundle, 2, Method::Zlib);
    let bundles = on_pages(&[zstd_bundle.clone(), bundle.clone()]);
    let kpack = kpack_reference("k_@GFXARCH@.kpack");
    let macho = MachO {
        needed: &["@rpath/libk.dylib"],
        rpaths: &["@loader_path"],
        ..MachO::PROGRAM
    };

    let root = Root::empty();
    let small = "-Wl,-z,noseparate-code,-z,norelro,-s";
    let versions = root.version_script("V1 { f; };");
    root.library("/v.so", CALLS_LIBC, &[small, &versions]);
    root.program("/main", &[small, "/v.so", "-Wl,-rpath,$ORIGIN"]);
    root.library_with_section("/cuda.so", ".nv_fatbin", &fatbins);
    root.library_with_section("/hip.so", ".hip_fatbin", &bundles);
    root.library_with_section("/kpack.so", ".rocm_kpack_ref", &kpack);

    vec![
        root.read("/v.so"),
        root.read("/main"),
        root.read("/cuda.so"),
        root.read("/hip.so"),
        root.read("/kpack.so"),
        fatbins,
        bundle,
        zstd_bundle,
        zlib_bundle,
        loader_cache("/a/v.so"),
        macho.bytes(),
        cubin(90),
        hsaco(GFX1151),
        metallib(14),
    ]
});

/// A library with one export, and one import that has a version.
const CALLS_LIBC: &str = "#include <stdio.h>\nvoid f() { puts(\"\"); }";

fn mapped(bytes: &[u8]) -> Facts {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let entry = disk::entry(file.path()).unwrap();
    scan_file("/file", entry.as_file().unwrap()).unwrap()
}

/// As JSON, without the checksum that only a stream has.
fn comparable(facts: &Facts) -> Value {
    let mut json = serde_json::to_value(facts).unwrap();
    for pointer in ["/elf/gpu", "/kernels"] {
        if let Some(Value::Object(gpu)) = json.pointer_mut(pointer) {
            gpu.remove("checksum");
        }
    }
    json
}

/// A sample with a few of its fields overwritten, and perhaps cut short.
fn damaged() -> impl Strategy<Value = Vec<u8>> {
    // The last one wraps to 0 when the size of a fatbin entry's header is added.
    let edge_cases = select(&[0, 1, 8, 0x7fff_ffff, u64::MAX, u64::MAX - 47][..]);
    let value = prop_oneof![edge_cases, any::<u64>()];
    let width = select(&[1, 2, 4, 8][..]);
    let edits = vec((any::<Index>(), value, width), 1..5);
    let cut = option::weighted(0.2, any::<Index>());

    (any::<Index>(), edits, cut).prop_map(|(sample, edits, cut)| {
        let mut bytes = sample.get(&SAMPLES).clone();
        // Most zeros are padding, where damage would test nothing.
        let places: Vec<usize> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
        for (place, value, width) in edits {
            let start = place.get(&places) / width * width;
            let end = (start + width).min(bytes.len());
            bytes[start..end].copy_from_slice(&value.to_le_bytes()[..end - start]);
        }
        if let Some(cut) = cut {
            bytes.truncate(cut.index(bytes.len()));
        }
        bytes
    })
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_damaged_file_gives_the_same_facts_in_any_pieces_and_can_be_checked(
        bytes in damaged(),
        piece_size in 1..700usize,
    ) {
        let facts = stream("/file", &bytes, piece_size);
        let in_one_piece = stream("/file", &bytes, usize::MAX);
        prop_assert_eq!(&facts, &in_one_piece);

        let json = serde_json::to_string(&facts).unwrap();
        prop_assert_eq!(&facts, &serde_json::from_str(&json).unwrap());

        let tree = Tree::from_iter([
            ("/etc/ld.so.cache".into(), Entry::file(facts.clone(), true)),
            ("/v.so".into(), Entry::file(facts, true)),
            ("/main".into(), Entry::file(mapped(&bytes), true)),
        ]);
        let text = check(&tree, &targets("sm_90,gfx1151,metal")).to_text();
        prop_assert!(!text.contains(|c: char| c.is_control() && c != '\n'));
    }
}

#[test]
fn a_sound_file_gives_the_same_facts_mapped_and_a_byte_at_a_time() {
    for sample in SAMPLES.iter() {
        let facts = comparable(&mapped(sample));
        assert!(!facts.is_null());
        assert!(!facts.to_string().contains("damaged"), "{facts}");
        assert_eq!(comparable(&stream("/file", sample, 1)), facts);
    }
}

/// A root with `/large.so`, a library far larger than what a scanner keeps of it.
fn with_large_library() -> Root {
    let mut source = CALLS_LIBC.to_owned();
    for section in [".text", ".rodata", ".data"] {
        let assembly = format!(r".pushsection {section}\n.fill 12000000, 1, 0x90\n.popsection");
        source += &format!(r#"__asm__("{assembly}");"#);
    }
    let root = Root::empty();
    root.library_with_section_and_code(
        "/large.so",
        ".nv_fatbin",
        &fatbins(&["sm_90"]),
        &source,
        &[],
    );
    root
}

fn assert_one_pass_finds_everything(bytes: &[u8]) {
    let facts = comparable(&stream("/file", bytes, 100_003));
    assert_eq!(facts, comparable(&mapped(bytes)));
    assert_eq!(facts["elf"]["exports"], "f ");
    assert_eq!(facts["elf"]["gpu"]["fatbins"], json!([[["sm_90"], 1]]));
}

#[test]
fn a_large_library_is_read_in_one_pass_wherever_its_headers_are() {
    // The layout of a 64-bit ELF header.
    const E_PHOFF: Range<usize> = 32..40;
    const E_PHNUM: usize = 56;
    const E_SHNUM_AND_SHSTRNDX: Range<usize> = 60..64;
    const HEADER_SIZE: usize = 64;
    const PROGRAM_HEADER_SIZE: usize = 56;

    let sound = with_large_library().read("/large.so");
    assert_one_pass_finds_everything(&sound);

    let mut without_sections = sound.clone();
    without_sections[E_SHNUM_AND_SHSTRNDX].fill(0);
    assert_one_pass_finds_everything(&without_sections);

    let length = usize::from(sound[E_PHNUM]) * PROGRAM_HEADER_SIZE;
    let mut program_headers_last = sound.clone();
    program_headers_last.extend_from_within(HEADER_SIZE..HEADER_SIZE + length);
    program_headers_last[E_PHOFF].copy_from_slice(&(sound.len() as u64).to_le_bytes());
    assert_one_pass_finds_everything(&program_headers_last);
}

#[test]
fn a_large_library_is_read_in_one_pass_after_patchelf() {
    if !can_run(&["patchelf", "--version"]) {
        return;
    }
    for arguments in [
        "--set-rpath $ORIGIN/a/path/that/does/not/fit",
        "--set-soname a-longer-name.so --add-needed libz.so",
    ] {
        let root = with_large_library();
        run(Command::new("patchelf")
            .args(arguments.split(' '))
            .arg(root.on_host("/large.so")));
        assert_one_pass_finds_everything(&root.read("/large.so"));
    }
}

#[test]
fn a_bundle_that_inflates_to_a_gigabyte_costs_only_its_header() {
    // Two zstd blocks: one that stands for 128 KiB of zeros, and an empty one that ends a frame.
    const ZEROS: [u8; 4] = [0x02, 0x00, 0x10, 0];
    const LAST: [u8; 3] = [1, 0, 0];

    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(27).unwrap();
    encoder.write_all(&bundle("gfx1151")).unwrap();
    encoder.flush().unwrap();
    let mut payload = encoder.get_ref().clone();
    payload.extend(ZEROS.repeat(8192));
    payload.extend(LAST);

    let file = with_compression_header(&payload, 1 << 30, 3, Method::Zstd);
    let facts = stream("/file", &file, 1000);
    assert_eq!(facts.gpu_objects(), [("gfx1151", 1)].into());
}

#[test]
fn past_the_limit_on_fatbins_a_file_is_not_checked() {
    let empty_fatbins = fatbins(&[""]).repeat(200_001);
    let facts = comparable(&stream("/file", &empty_fatbins, 1 << 16));
    assert_eq!(
        facts["kernels"]["trouble"]["unsupported"],
        "it holds more GPU code objects than the limit"
    );
}

#[test]
fn facts_that_the_first_release_stored_still_parse() {
    let old = json!([
        {"script": "/bin/sh"},
        {"musl-path": "/lib"},
        {"elf": {"machine": "amd64", "size": 9, "gpu": {"containers": [[["sm_90"], 2]]}}},
    ]);
    let facts: Vec<Facts> = serde_json::from_value(old).unwrap();
    assert_eq!(facts[2].gpu_objects(), [("sm_90", 2)].into());
}

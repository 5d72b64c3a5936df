//! The parsers: one answer however a file arrives, and an answer whatever it holds.

use std::process::Command;
use std::sync::LazyLock;

use dunnage_inspect::{Facts, check, scan_file};
use dunnage_store::{Entry, Tree, disk};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::Value;

use crate::formats::*;
use crate::support::*;

/// A sound file of each format.
static SAMPLES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let root = Root::empty();
    let small = "-Wl,-z,noseparate-code,-z,norelro,-s";
    root.library(
        "/v.so",
        "#include <stdio.h>\nvoid f() { puts(\"\"); }",
        &[small, &root.versions("V1 { f; };")],
    );
    root.program("/main", &[small, "/v.so", "-Wl,-rpath,$ORIGIN"]);
    let (fatbins, bundle) = (
        fatbins(&["sm_90a compute_80", "sm_120f"]),
        bundle("gfx1151"),
    );
    let packed = compressed(&bundle, 3, 1);
    root.library_with_section("/cuda.so", ".nv_fatbin", &fatbins, "");
    root.library_with_section(
        "/hip.so",
        ".hip_fatbin",
        &on_pages(&[packed.clone(), bundle.clone()]),
        "",
    );
    root.library_with_section(
        "/kpack.so",
        ".rocm_kpack_ref",
        &kpack_reference("k_@GFXARCH@.kpack"),
        "",
    );
    let entry = fields(&[
        (1, 4),
        (0, 16),
        (0, 8),
        (0x303, 4),
        (75, 4),
        (72, 4),
        (0, 12),
    ]);
    let cache = [&b"glibc-ld.so.cache1.1"[..], &entry, b"/a/v.so\0"].concat();
    let macho = MachO {
        needed: &["@rpath/libk.dylib"],
        rpaths: &["@loader_path"],
        ..MachO::PROGRAM
    }
    .bytes();
    let files = ["/v.so", "/main", "/cuda.so", "/hip.so", "/kpack.so"].map(|path| root.read(path));
    let zlib = compressed(&bundle, 2, 0);
    [
        &files[..],
        &[
            fatbins,
            bundle,
            packed,
            zlib,
            cache,
            macho,
            cubin(90),
            hsaco(0x4a),
            metallib(14),
        ],
    ]
    .concat()
});

fn mapped(bytes: &[u8]) -> Facts {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    scan_file(
        "/file",
        disk::entry(file.path()).unwrap().as_file().unwrap(),
    )
    .unwrap()
}

/// As JSON, without the checksum that only a stream has.
fn comparable(facts: &Facts) -> Value {
    let mut json = serde_json::to_value(facts).unwrap();
    for pointer in ["/elf/gpu", "/kernels"] {
        json.pointer_mut(pointer)
            .and_then(Value::as_object_mut)
            .map(|gpu| gpu.remove("checksum"));
    }
    json
}

/// Overwrites some of the bytes that mean something, and perhaps cuts the file short.
fn damaged() -> impl Strategy<Value = Vec<u8>> {
    let values = prop_oneof![
        select(&[0, 1, 8, 0x7fff_ffff, u64::MAX, u64::MAX - 47][..]),
        any::<u64>()
    ];
    let edits =
        proptest::collection::vec((any::<Index>(), values, select(&[1, 2, 4, 8][..])), 1..5);
    (
        any::<Index>(),
        edits,
        proptest::option::weighted(0.2, any::<Index>()),
    )
        .prop_map(|(sample, edits, cut)| {
            let mut bytes = sample.get(&SAMPLES).clone();
            let places: Vec<usize> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
            for (place, value, width) in edits {
                let at = place.get(&places) / width * width;
                bytes[at..]
                    .iter_mut()
                    .zip(fields(&[(value, width)]))
                    .for_each(|(byte, new)| *byte = new);
            }
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
            bytes
        })
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_damaged_file_gives_the_same_facts_in_any_pieces_and_can_be_checked(bytes in damaged(), piece in 1..700usize) {
        let facts = stream("/file", &bytes, piece);
        prop_assert_eq!(&facts, &stream("/file", &bytes, usize::MAX));
        prop_assert_eq!(&facts, &serde_json::from_str(&serde_json::to_string(&facts).unwrap()).unwrap());
        let files = [("/etc/ld.so.cache", facts.clone()), ("/v.so", facts), ("/main", mapped(&bytes))];
        let tree = Tree::from_iter(files.map(|(path, facts)| (path.into(), Entry::file(facts, true))));
        let text = check(&tree, &targets("sm_90,gfx1151,metal")).to_text();
        prop_assert!(!text.contains(|c: char| c.is_control() && c != '\n'));
    }
}

#[test]
fn a_sound_file_gives_the_same_facts_mapped_and_a_byte_at_a_time() {
    for sample in SAMPLES.iter() {
        let facts = comparable(&mapped(sample));
        assert!(
            !facts.is_null() && !facts.to_string().contains("damaged"),
            "{facts}"
        );
        assert_eq!(comparable(&stream("/file", sample, 1)), facts);
    }
}

/// A library far larger than what a scanner keeps of it.
fn large(root: &Root, flags: &[&str]) -> Vec<u8> {
    let filler = |section: &str| {
        format!("__asm__(\".pushsection {section}\\n.fill 12000000, 1, 0x90\\n.popsection\");")
    };
    let source = format!(
        "#include <stdio.h>\nvoid f() {{ puts(\"\"); }} {}",
        [".text", ".rodata", ".data"].map(filler).concat()
    );
    root.library_with_section("/large.so", ".nv_fatbin", &fatbins(&["sm_90"]), &source);
    if !flags.is_empty() {
        run(Command::new("patchelf")
            .args(flags)
            .arg(root.at("/large.so")));
    }
    root.read("/large.so")
}

fn assert_streams_whole(bytes: &[u8]) {
    let facts = comparable(&stream("/file", bytes, 100_003));
    assert_eq!(facts, comparable(&mapped(bytes)));
    assert_eq!(
        (
            &facts["elf"]["exports"],
            &facts["elf"]["gpu"]["containers"][0][0][0]
        ),
        (&"f ".into(), &"sm_90".into())
    );
}

#[test]
fn a_large_library_is_read_in_one_pass_wherever_its_headers_are() {
    let sound = large(&Root::empty(), &[]);
    assert_streams_whole(&sound);

    let mut without_sections = sound.clone();
    without_sections[60..64].fill(0);
    assert_streams_whole(&without_sections);

    let mut headers_last = [&sound[..], &sound[64..64 + 56 * usize::from(sound[56])]].concat();
    headers_last[32..40].copy_from_slice(&fields(&[(sound.len() as u64, 8)]));
    assert_streams_whole(&headers_last);
}

#[test]
fn a_large_library_is_read_in_one_pass_after_patchelf() {
    if has(&["patchelf", "--version"]) {
        assert_streams_whole(&large(
            &Root::empty(),
            &["--set-rpath", "$ORIGIN/a/path/that/does/not/fit"],
        ));
        assert_streams_whole(&large(
            &Root::empty(),
            &[
                "--set-soname",
                "a-longer-name.so",
                "--add-needed",
                "libz.so",
            ],
        ));
    }
}

#[test]
fn a_bundle_that_inflates_to_a_gigabyte_costs_only_its_header() {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(27).unwrap();
    std::io::Write::write_all(&mut encoder, &bundle("gfx1151")).unwrap();
    std::io::Write::flush(&mut encoder).unwrap();
    // Each of these blocks is one byte, repeated 128 Ki times.
    let payload = [
        encoder.get_ref().clone(),
        [0x02, 0x00, 0x10, 0].repeat(8192),
        vec![1, 0, 0],
    ]
    .concat();
    let header = fields(&[
        (3, 2),
        (1, 2),
        (32 + payload.len() as u64, 8),
        (1 << 30, 8),
        (0, 8),
    ]);
    let facts = stream("/file", &[b"CCOB".to_vec(), header, payload].concat(), 1000);
    assert_eq!(facts.gpu_objects(), [("gfx1151", 1)].into());
}

#[test]
fn past_the_limit_on_containers_a_file_is_not_checked() {
    let facts = comparable(&stream("/file", &fatbins(&[""]).repeat(200_001), 1 << 16));
    assert_eq!(
        facts["kernels"]["trouble"]["unsupported"],
        "it holds more GPU code objects than the limit"
    );
}

//! Where the bytes are, and which could go.

use dunnage_inspect::{CheckOptions, Contents, Ledger, StoredFile, WasteKind};

use crate::formats::{Method, bundle, compressed, cubin, fatbins, hsaco, on_pages};
use crate::support::{NONE, Root, plain, targets};

/// As if the root were one layer.
fn contents(root: &Root, options: &CheckOptions) -> Contents {
    let scanned = root.scanned();
    let in_first_layer = |(path, scanned)| StoredFile {
        layer: 0,
        path,
        scanned,
    };
    let stored: Vec<_> = scanned.files().map(in_first_layer).collect();
    let mut positions = 0..;
    let tree = scanned.map(|_| positions.next().unwrap());
    Contents::of(&Ledger::of(&tree, &stored, options))
}

/// Each as `PATH: DETAIL`, sorted.
fn could_go(root: &Root, options: &CheckOptions, kind: WasteKind) -> Vec<String> {
    let kinds = contents(root, options).could_go.into_iter();
    let paths = kinds.filter(|it| it.kind == kind).flat_map(|it| it.paths);
    let mut lines: Vec<_> = paths
        .map(|it| format!("{}: {}", it.path, it.detail.unwrap_or_default()))
        .collect();
    lines.sort();
    lines
}

#[test]
fn gpu_code_and_data_are_summed_by_architecture() {
    const FATBIN_ENTRY_HEADER: usize = 80;
    let packed = compressed(&bundle("gfx942 gfx1151"), 3, Method::Zstd);
    let root = Root::empty();
    let nvidia = fatbins(&["sm_90 sm_80", "sm_90"]);
    root.library_with_section("/libn.so", ".nv_fatbin", &nvidia);
    root.library_with_section("/libdecoy.so", ".rodata", &nvidia);
    let amd = on_pages(&[bundle("gfx1151"), packed.clone()]);
    root.library_with_section("/liba.so", ".hip_fatbin", &amd);
    root.write("/k.cubin", cubin(80));
    root.write("/rocblas/library/TensileLibrary_lazy_gfx942.dat", "index");

    let gpu = contents(&root, &plain()).gpu;
    let bytes_for = |arch: &str| {
        let usage = gpu.iter().find(|it| it.arch == arch).unwrap();
        (usage.code_bytes as usize, usage.data_bytes)
    };
    let in_fatbin = FATBIN_ENTRY_HEADER + cubin(90).len();
    assert_eq!(gpu.len(), 4);
    assert_eq!(bytes_for("sm_90"), (2 * in_fatbin, 0));
    assert_eq!(bytes_for("sm_80"), (in_fatbin + cubin(80).len(), 0));
    assert_eq!(bytes_for("gfx942"), (packed.len() / 2, 5));
    assert_eq!(bytes_for("gfx1151"), (hsaco(0).len() + packed.len() / 2, 0));
}

#[test]
fn a_second_cuda_could_go_unless_a_wanted_gpu_needs_it() {
    let root = Root::with_glibc();
    let add = |path, codes| root.library_with_section(path, ".nv_fatbin", &fatbins(&[codes]));
    add("/cuda-9/libcublas.so.9", "sm_61 sm_90");
    add("/cuda-13/libcublas.so.13", "sm_90 sm_120");
    add("/cuda-9/libcublasLt.so.9", "sm_61");
    root.library("/cuda-13/stubs/libcublas.so.13", "", &[]);
    let second = |options| could_go(&root, &options, WasteKind::SecondCuda);
    assert_eq!(
        second(plain()),
        ["/cuda-9/libcublas.so.9: also in /cuda-13"]
    );
    assert_eq!(second(targets("sm_61,sm_120")), NONE);

    root.library("/cuda-9/libplugin.so", "", &["/cuda-9/libcublas.so.9"]);
    assert_eq!(second(plain()), NONE);
    root.remove("/cuda-9/libplugin.so");

    add("/site-packages/nv/libcublas-0a1b2c3d.so.12", "sm_90");
    let both = [
        "/cuda-13/libcublas.so.13: also in /site-packages/nv",
        "/cuda-9/libcublas.so.9: also in /site-packages/nv",
    ];
    assert_eq!(second(plain()), both);
}

#[test]
fn a_cache_could_go_unless_something_links_into_it() {
    let root = Root::empty();
    root.write("/root/.cache/uv/archive-v0/x/a.py", "a");
    root.write("/opt/conda/pkgs/b.conda", "b");
    root.write("/opt/conda/conda-meta/history", "c");
    root.write("/app/pkgs/ours", "d");
    root.link("/opt/conda/pkgs/link", "b.conda");
    let conda = "/opt/conda/pkgs/b.conda: conda's";
    let uv = "/root/.cache/uv/archive-v0/x/a.py: uv's";
    let caches = || could_go(&root, &plain(), WasteKind::PackageCache);
    assert_eq!(caches(), [conda, uv]);

    root.write("/root/.cache/uv/environments-v2/app/pyvenv.cfg", "e");
    assert_eq!(caches(), [conda]);
    root.remove("/root/.cache/uv/environments-v2/app/pyvenv.cfg");
    let started_there = crate::support::entrypoint("/root/.cache/uv/archive-v0/x/a.py");
    assert_eq!(
        could_go(&root, &started_there, WasteKind::PackageCache),
        [conda]
    );

    root.link("/venv/a.py", "/root/.cache/uv/archive-v0/x/a.py");
    assert_eq!(caches(), [conda]);
}

#[test]
fn each_byte_could_go_for_one_reason_and_one_copy_stays() {
    let root = Root::empty();
    for copy in ["/a/libx.a", "/b/one", "/c/two", "/var/cache/apt/three"] {
        root.write(copy, "12345");
    }
    root.write("/a/libcudadevrt.a", "123");
    root.write("/a/libc_nonshared.a", "12");
    root.write("/a/model.a", "1");
    root.write("/a/empty", "");
    root.write("/b/empty", "");

    let of_kind = |kind| could_go(&root, &plain(), kind);
    assert_eq!(of_kind(WasteKind::StaticLibrary), ["/a/libx.a: "]);
    assert_eq!(
        of_kind(WasteKind::Identical),
        ["/c/two: the same as /b/one"]
    );
    let kinds = contents(&root, &plain()).could_go;
    assert_eq!(kinds.iter().map(|it| it.tally.bytes).sum::<u64>(), 15);
}

#[test]
fn folders_past_the_limit_are_summed_in_a_last_row() {
    let root = Root::empty();
    for number in 0..130 {
        root.write(&format!("/{number}/file"), "12");
    }
    let folders = contents(&root, &plain()).folders;
    assert_eq!(folders.len(), 101);
    assert_eq!(
        (&*folders[100].path, folders[100].tally.bytes),
        ("(30 more)", 60)
    );
}

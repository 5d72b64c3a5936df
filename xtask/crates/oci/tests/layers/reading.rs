use dunnage_store::{Content, Fault};
use tar::EntryType::{Directory, Link, Regular, Symlink, XHeader};

use super::*;

#[test]
fn an_opaque_whiteout_hides_lower_layers_only_wherever_it_stands() {
    let lower = tar_of(&[
        (Regular, "d/a", 0o644, "a"),
        (Regular, "d/sub/old", 0o644, ""),
    ]);
    let upper = tar_of(&[
        (Regular, "d/sub/new", 0o644, ""),
        (Regular, "d/.wh..wh..opq", 0, ""),
    ]);
    assert_eq!(
        names(&Bench::new().flatten(&[lower, upper]).unwrap()),
        ["/d", "/d/sub", "/d/sub/new"]
    );
}

#[test]
fn three_spellings_are_one_path() {
    let tar = tar_of(&[
        (Directory, "a/", 0o700, ""),
        (Directory, "./a", 0o750, ""),
        (Directory, "a/.", 0o711, ""),
    ]);
    let tree = Bench::new().flatten(&[tar]).unwrap();
    assert_eq!(names(&tree), ["/a"]);
    assert_eq!(tree.get("/a").unwrap().mode, 0o711);
}

#[test]
fn a_hard_link_keeps_the_content_that_it_was_made_from() {
    let lower = tar_of(&[(Regular, "a", 0o755, "old"), (Link, "b", 0, "./a")]);
    let upper = tar_of(&[(Regular, "a", 0o644, "new")]);
    let tree = Bench::new().flatten(&[lower, upper]).unwrap();
    assert_eq!(
        tree.get("/b").unwrap().as_file(),
        Some(&Content::of(b"old"))
    );
}

#[test]
fn a_link_out_of_the_root_stays_inside_it() {
    let tar = tar_of(&[
        (Symlink, "up", 0o777, "../../.."),
        (Regular, "up/etc/x", 0o644, ""),
    ]);
    assert_eq!(
        names(&Bench::new().flatten(&[tar]).unwrap()),
        ["/etc", "/etc/x", "/up"]
    );
}

#[test]
fn capabilities_with_a_line_break_in_them_are_read() {
    let mut tar = tar::Builder::new(Vec::new());
    tar.append(&header(Regular, "odd", 0o644, 3), &b"odd"[..])
        .unwrap();
    tar.append_pax_extensions([("SCHILY.xattr.security.capability", &b"\x01\x00\x0a\x00"[..])])
        .unwrap();
    tar.append(&header(Regular, "ping", 0o755, 0), &b""[..])
        .unwrap();
    let tree = Bench::new().flatten(&[tar.into_inner().unwrap()]).unwrap();
    assert_eq!(
        tree.get("/ping").unwrap().xattrs["security.capability"],
        "01000a00"
    );
}

#[test]
fn a_tar_may_end_in_the_padding_after_a_whole_file_but_not_in_data_or_a_header() {
    let bench = Bench::new();
    // The data of `a` lies at 512..515, and the header of `b` at 1024..1536.
    let tar = tar_of(&[(Regular, "a", 0o644, "abc"), (Regular, "b", 0o644, "")]);
    for length in [515, 516, 1023, 1024] {
        let tree = bench.flatten(&[tar[..length].to_vec()]).unwrap();
        assert_eq!(Vec::from_iter(tree.files()), [("/a", &Content::of(b"abc"))]);
    }
    for length in [100, 512, 514, 1025, 1535] {
        // This reader does not check the sizes of files itself.
        let layer = bench.gzipped(&tar[..length]);
        let opened = bench.image([layer.clone()]);
        let stored = dunnage_oci::layer::store_files(&*opened.source, &layer, &bench.store);
        assert!(stored.is_err(), "{length}");
    }
}

#[test]
fn bad_layers_are_refused_by_cause() {
    let whole = tar_of(&[(Regular, "a", 0o644, &"x".repeat(2000))]);
    let bomb = header(Regular, "zeros", 0o644, 1 << 40);
    let endless_header = [
        header(XHeader, "pax", 0, 1 << 30).as_bytes(),
        &vec![b'1'; 5 << 20][..],
    ]
    .concat();
    let cases = [
        (
            tar_of(&[(Regular, "a/../../b", 0o644, "")]),
            "climbs out of the root",
        ),
        (tar_of(&[(Link, "a", 0o644, "nothing")]), "hard link"),
        (
            tar_of(&[(Regular, "a/.wh...", 0o644, "")]),
            "whiteout of nothing",
        ),
        (whole[..1000].to_vec(), "ends in the middle of /a"),
        (bomb.as_bytes().to_vec(), "expands to over"),
        (endless_header, "headers or padding"),
        ([whole, vec![0; 5 << 20]].concat(), "headers or padding"),
    ];
    for (tar, cause) in cases {
        let error = Bench::new().flatten(&[tar]).unwrap_err();
        assert!(
            error.fault == Fault::Input && error.message.contains(cause),
            "{cause}: {error}"
        );
    }
}

#[test]
fn a_wrong_diff_id_is_refused_even_when_the_blob_is_known() {
    let bench = Bench::new();
    let layer = bench.gzipped(&tar_of(&[(Regular, "a", 0o644, "a")]));
    bench
        .image([layer.clone()])
        .tree::<()>(Cache::Use(&bench.store))
        .unwrap();
    let mispaired = bench.image([Layer {
        diff_id: DiffId(Digest::of("other")),
        ..layer
    }]);
    let error = mispaired.tree::<()>(Cache::Use(&bench.store)).unwrap_err();
    assert!(error.message.contains("diff ID mismatch"), "{error}");
}

#[test]
fn a_second_look_reads_no_blob() {
    let bench = Bench::new();
    let layer = bench.gzipped(&tar_of(&[(Regular, "a", 0o644, "a")]));
    let opened = bench.image([layer.clone()]);
    let first = opened.tree::<()>(Cache::Use(&bench.store)).unwrap();

    let blob = bench.store.blob_path(layer.blob.digest);
    std::fs::remove_file(&blob).unwrap();
    assert!(opened.tree::<()>(Cache::Use(&bench.store)).is_err());

    // Any read of these bytes would fail.
    std::fs::write(&blob, vec![0; layer.blob.size as usize]).unwrap();
    dunnage_store::disk::seal(&std::fs::File::open(&blob).unwrap()).unwrap();
    assert_eq!(opened.tree::<()>(Cache::Use(&bench.store)).unwrap(), first);
    assert!(opened.tree::<()>(Cache::Distrust).is_err());
}

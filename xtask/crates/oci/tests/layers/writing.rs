use std::fs;
use std::process::Command;

use dunnage_oci::layer::{self, Changes, Compression};
use dunnage_store::disk::{self, HostFile};
use dunnage_store::{Entry, Kind};

use super::*;

fn noise(length: u32) -> Vec<u8> {
    (0..length / 32)
        .flat_map(|n| hex::decode(Digest::of(n.to_le_bytes()).hex()).unwrap())
        .collect()
}

/// Noise, text, a long name, a long link and a name that is not UTF-8, over several blocks.
fn sample(bench: &Bench) -> Tree<HostFile> {
    let root = bench.path("files");
    let deep = root.join("d".repeat(90)).join("e".repeat(90));
    fs::create_dir_all(&deep).unwrap();
    let mixed = [noise(1_280_000), "text ".repeat(300_000).into_bytes()].concat();
    fs::write(deep.join("mixed"), mixed).unwrap();
    fs::write(disk::host_path(&root, "/caf\0e9"), "").unwrap();
    std::os::unix::fs::symlink("./x//y", root.join("short")).unwrap();
    std::os::unix::fs::symlink("t".repeat(300), root.join("long")).unwrap();
    disk::walk(&root, &|_| true).unwrap().normalized()
}

fn write(bench: &Bench, tree: &Tree<HostFile>, compression: Compression) -> (Layer, Changes<()>) {
    layer::write::<()>(&bench.store, tree, compression, "test").unwrap()
}

/// The files that the writer says it wrote.
fn reported(changes: Changes<()>) -> Tree {
    layer::flatten(&[changes]).unwrap().map(|file| file.content)
}

fn hashed(tree: &Tree<HostFile>) -> Tree {
    tree.par_try_map(|_, file| file.hash()).unwrap()
}

#[test]
fn one_digest_on_any_number_of_threads_and_it_reads_back() {
    let bench = Bench::new();
    let tree = sample(&bench);
    for compression in [Compression::Gzip, Compression::Zstd] {
        let on_threads = |threads| {
            let pool = rayon::ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .unwrap();
            pool.install(|| write(&bench, &tree, compression))
        };
        let (layer, changes) = on_threads(1);
        for threads in [2, 8] {
            assert_eq!(on_threads(threads), (layer.clone(), changes.clone()));
        }
        assert!(layer.blob.size < 1_500_000, "the text was compressed");
        let opened = bench.image([layer]);
        assert_eq!(
            opened.all_changes::<()>(Cache::Distrust).unwrap(),
            [changes]
        );
        assert_eq!(contents(&opened).unwrap(), hashed(&tree));
    }
}

#[test]
fn the_system_tar_and_our_own_unpacking_give_back_the_folder() {
    let bench = Bench::new();
    let tree = sample(&bench);
    let (layer, changes) = write(&bench, &tree, Compression::Gzip);

    let by_tar = bench.path("tar");
    fs::create_dir(&by_tar).unwrap();
    let mut tar = Command::new("tar");
    tar.arg("-xzf")
        .arg(bench.store.blob_path(layer.blob.digest));
    assert!(tar.current_dir(&by_tar).status().unwrap().success());

    let by_us = bench.path("us");
    fs::create_dir(&by_us).unwrap();
    layer::unpack(&bench.image([layer]), &[changes], &hashed(&tree), &by_us).unwrap();

    for folder in [by_tar, by_us] {
        let found = disk::walk(&folder, &|_| true).unwrap().normalized();
        assert_eq!(hashed(&found), hashed(&tree));
    }
}

#[test]
fn files_that_begin_or_end_at_the_edge_of_a_block_are_hashed_rightly() {
    const BLOCK: usize = 1 << 20;
    let bench = Bench::new();
    let bytes = noise(2 << 20);
    for sizes in [
        [BLOCK - 512, 0, 1],
        [BLOCK - 1024, 0, 0],
        [BLOCK - 1024, BLOCK, 129],
        [BLOCK - 511, 2 * BLOCK, 0],
    ] {
        let root = tempfile::tempdir().unwrap();
        for (name, size) in ["a", "b", "c"].into_iter().zip(sizes) {
            fs::write(root.path().join(name), &bytes[..size]).unwrap();
        }
        let tree = disk::walk(root.path(), &|_| true).unwrap().normalized();
        let (layer, changes) = write(&bench, &tree, Compression::Zstd);
        assert_eq!(reported(changes), hashed(&tree), "{sizes:?}");
        assert_eq!(
            contents(&bench.image([layer])).unwrap(),
            hashed(&tree),
            "{sizes:?}"
        );
    }
}

#[test]
fn bytes_that_are_uneven_but_never_repeat_are_still_compressed() {
    let bench = Bench::new();
    let root = tempfile::tempdir().unwrap();
    let six_bits_each: Vec<u8> = noise(2 << 20).iter().map(|byte| b'0' + byte % 64).collect();
    fs::write(root.path().join("dense"), &six_bits_each).unwrap();
    let tree = disk::walk(root.path(), &|_| true).unwrap().normalized();
    let (layer, _) = write(&bench, &tree, Compression::Gzip);
    assert!(
        layer.blob.size < six_bits_each.len() as u64 * 77 / 100,
        "{}",
        layer.blob.size
    );
    assert_eq!(
        layer.blob.digest.short(),
        "0a85f9894675",
        "other bytes need a new LAYER_FORMAT"
    );
    assert_eq!(contents(&bench.image([layer])).unwrap(), hashed(&tree));
}

#[test]
fn a_large_layer_and_its_spare_are_both_whole() {
    let bench = Bench::new();
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("large"), noise(1 << 20).repeat(20)).unwrap();
    bench.store.make_spares_for(bench.folder.path());
    let tree = disk::walk(root.path(), &|_| true).unwrap();
    let (layer, _) = write(&bench, &tree, Compression::Gzip);

    let blob = layer.blob.content();
    let spare = fs::read(bench.store.take_spare(blob).unwrap()).unwrap();
    assert!(spare.len() > 20 << 20 && spare == bench.store.read_blob(blob).unwrap());
}

#[test]
fn a_file_of_over_8_gib_round_trips() {
    let bench = Bench::new();
    let file = bench.path("huge");
    let size = (1 << 33) + 1;
    fs::File::create(&file).unwrap().set_len(size).unwrap();
    let tree = Tree::from_iter([(
        "/huge".into(),
        Entry::file(HostFile::at(file).unwrap(), false),
    )]);
    let (layer, changes) = write(&bench, &tree, Compression::Zstd);
    let read = contents(&bench.image([layer])).unwrap();
    assert_eq!(read.files().next().unwrap().1.size, size);
    assert_eq!(read, reported(changes));
}

#[test]
fn a_file_that_changes_under_the_writer_is_refused() {
    let bench = Bench::new();
    let tree = sample(&bench);
    fs::write(&tree.files().next().unwrap().1.path, "edited").unwrap();
    let error = layer::write::<()>(&bench.store, &tree, Compression::Gzip, "test").unwrap_err();
    assert!(
        error.message.contains("changed while it was being read"),
        "{error}"
    );
    assert_eq!(bench.store.blobs().unwrap(), []);
}

#[test]
fn a_change_to_one_file_moves_few_layers_of_a_split() {
    const FILES: u64 = 200;
    const LIMIT: u64 = 60_000_000;
    let split = |grown: Option<u64>| {
        let mut tree = Tree::new();
        for n in 0..FILES {
            let mut size = 1_000_000 + (n * 7919 % 13) * 400_000;
            if grown == Some(n) {
                size += 900_000;
            }
            tree.insert(format!("/lib/{n:03}.so"), Entry::file(size, false));
        }
        layer::split(tree, |size| *size, LIMIT).unwrap()
    };

    let before = split(None);
    assert!(before.len() > 10);
    assert_eq!(before.iter().flat_map(Tree::files).count() as u64, FILES);
    for part in &before {
        assert!(part.files().map(|(_, size)| size).sum::<u64>() <= LIMIT);
        assert_eq!(part.get("/lib").unwrap().kind, Kind::Folder);
    }

    let mut moved = 0;
    for grown in 0..FILES {
        let after = split(Some(grown));
        moved += after.iter().filter(|part| !before.contains(part)).count();
    }
    assert!(moved < 300, "{moved} layers moved in {FILES} edits");
}

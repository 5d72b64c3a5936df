use std::fs;
use std::process::Command;

use dunnage_oci::layer::{self, Compression};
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
    let root = bench.folder.path().join("files");
    let deep = root.join("d".repeat(90)).join("e".repeat(90));
    fs::create_dir_all(&deep).unwrap();
    fs::write(
        deep.join("mixed"),
        [noise(1_280_000), "text ".repeat(300_000).into_bytes()].concat(),
    )
    .unwrap();
    fs::write(disk::host_path(&root, "/caf\0e9"), "").unwrap();
    std::os::unix::fs::symlink("./x//y", root.join("short")).unwrap();
    std::os::unix::fs::symlink("t".repeat(300), root.join("long")).unwrap();
    disk::walk(&root, &|_| true).unwrap().normalized()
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
            pool.install(|| layer::write::<()>(&bench.store, &tree, compression, "test").unwrap())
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
    let (layer, changes) =
        layer::write::<()>(&bench.store, &tree, Compression::Gzip, "test").unwrap();
    let [by_tar, by_us] = ["tar", "us"].map(|name| bench.folder.path().join(name));
    fs::create_dir(&by_tar).and(fs::create_dir(&by_us)).unwrap();
    let blob = bench.store.blob_path(layer.blob.digest);
    assert!(
        Command::new("tar")
            .arg("-xzf")
            .arg(blob)
            .current_dir(&by_tar)
            .status()
            .unwrap()
            .success()
    );
    layer::unpack(&bench.image([layer]), &[changes], &hashed(&tree), &by_us).unwrap();
    for folder in [by_tar, by_us] {
        let found = disk::walk(&folder, &|_| true).unwrap().normalized();
        assert_eq!(hashed(&found), hashed(&tree));
    }
}

#[test]
fn files_that_begin_or_end_at_the_edge_of_a_block_are_hashed_rightly() {
    const BLOCK: usize = 1 << 20;
    let (bench, bytes) = (Bench::new(), noise(2 << 20));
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
        let (layer, changes) =
            layer::write::<()>(&bench.store, &tree, Compression::Zstd, "test").unwrap();
        assert_eq!(
            layer::flatten(&[changes]).unwrap().map(|file| file.content),
            hashed(&tree),
            "{sizes:?}"
        );
        assert_eq!(
            contents(&bench.image([layer])).unwrap(),
            hashed(&tree),
            "{sizes:?}"
        );
    }
}

#[test]
fn bytes_that_are_uneven_but_never_repeat_are_still_compressed() {
    let (bench, root) = (Bench::new(), tempfile::tempdir().unwrap());
    let six_bits_each: Vec<u8> = noise(2 << 20).iter().map(|byte| b'0' + byte % 64).collect();
    fs::write(root.path().join("dense"), &six_bits_each).unwrap();
    let tree = disk::walk(root.path(), &|_| true).unwrap().normalized();
    let (layer, _) = layer::write::<()>(&bench.store, &tree, Compression::Gzip, "test").unwrap();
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
    let (bench, root) = (Bench::new(), tempfile::tempdir().unwrap());
    fs::write(root.path().join("large"), noise(1 << 20).repeat(20)).unwrap();
    bench.store.make_spares_for(bench.folder.path());
    let tree = disk::walk(root.path(), &|_| true).unwrap();
    let blob = layer::write::<()>(&bench.store, &tree, Compression::Gzip, "test")
        .unwrap()
        .0
        .blob
        .content();
    let spare = fs::read(bench.store.take_spare(blob).unwrap()).unwrap();
    assert!(spare.len() > 20 << 20 && spare == bench.store.read_blob(blob).unwrap());
}

#[test]
fn a_file_of_over_8_gib_round_trips() {
    let bench = Bench::new();
    let (file, size) = (bench.folder.path().join("huge"), (1 << 33) + 1);
    fs::File::create(&file).unwrap().set_len(size).unwrap();
    let tree = Tree::from_iter([(
        "/huge".into(),
        Entry::file(HostFile::at(file).unwrap(), false),
    )]);
    let (layer, changes) =
        layer::write::<()>(&bench.store, &tree, Compression::Zstd, "test").unwrap();
    let read = contents(&bench.image([layer])).unwrap();
    assert_eq!(read.files().next().unwrap().1.size, size);
    assert_eq!(
        read,
        layer::flatten(&[changes]).unwrap().map(|file| file.content)
    );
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
    let with_sizes = |grown: usize| {
        let mut tree = Tree::new();
        for n in 0..200 {
            let size =
                1_000_000 + (n as u64 * 7919 % 13) * 400_000 + if n == grown { 900_000 } else { 0 };
            tree.insert(format!("/lib/{n:03}.so"), Entry::file(size, false));
        }
        layer::split(tree, |size| *size, 60_000_000).unwrap()
    };
    let before = with_sizes(usize::MAX);
    assert_eq!(
        before
            .iter()
            .map(|part| part.files().count())
            .sum::<usize>(),
        200
    );
    for part in &before {
        assert!(part.files().map(|(_, size)| size).sum::<u64>() <= 60_000_000);
        assert_eq!(part.get("/lib").unwrap().kind, Kind::Folder);
    }
    let moved: usize = (0..200)
        .map(|grown| {
            with_sizes(grown)
                .iter()
                .filter(|part| !before.contains(part))
                .count()
        })
        .sum();
    assert!(
        before.len() > 10 && moved < 300,
        "{moved} layers moved in 200 edits, of {} each",
        before.len()
    );
}

//! Layouts and archives replace only what dunnage could have written.

use std::fs;
use std::os::unix::fs::{FileTypeExt, symlink};
use std::process::Command;

use dunnage_oci::place::{Layout, LayoutSink, save_archive, write_archive};
use dunnage_store::Fault;

use super::*;

fn ordinary_tar() -> Vec<u8> {
    tar_of(&[(EntryType::Regular, "thesis", 0o644, "mine")])
}

fn image(bench: &Bench) -> Opened {
    bench.image([bench.gzipped(&ordinary_tar())])
}

fn archive_of(opened: &Opened, tag: Option<&str>) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_archive(opened, tag, None, &mut bytes).unwrap();
    bytes
}

#[test]
fn an_archive_replaces_only_an_archive_or_an_empty_file() {
    let bench = Bench::new();
    let opened = image(&bench);
    let file = bench.path("file");
    symlink("file", bench.path("link")).unwrap();

    for foreign in [b"notes".to_vec(), b"notes".repeat(1000), ordinary_tar()] {
        fs::write(&file, &foreign).unwrap();
        let error = save_archive(&opened, None, &bench.path("link")).unwrap_err();
        assert_eq!(error.fault, Fault::Input, "{error}");
        assert_eq!(fs::read(&file).unwrap(), foreign);
    }

    let earlier = archive_of(&opened, Some("earlier"));
    for replaceable in [&[], &earlier[..], &earlier[..1200]] {
        fs::write(&file, replaceable).unwrap();
        save_archive(&opened, None, &bench.path("link")).unwrap();
        assert_eq!(fs::read(&file).unwrap(), archive_of(&opened, None));
    }
    assert!(bench.path("link").is_symlink());
}

#[test]
fn an_archive_is_streamed_into_a_pipe() {
    let bench = Bench::new();
    let opened = image(&bench);
    let pipe = bench.path("pipe");
    assert!(
        Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );

    let reader = std::thread::spawn({
        let pipe = pipe.clone();
        move || fs::read(pipe).unwrap()
    });
    save_archive(&opened, None, &pipe).unwrap();
    assert!(pipe.metadata().unwrap().file_type().is_fifo());
    assert_eq!(reader.join().unwrap(), archive_of(&opened, None));
}

#[test]
fn a_layout_is_not_made_among_other_files() {
    let bench = Bench::new();
    fs::create_dir(bench.path("mine")).unwrap();
    fs::write(bench.path("mine/notes"), "mine").unwrap();

    for name in ["mine", "mine/notes"] {
        let error = LayoutSink::create(&bench.path(name)).err().unwrap();
        assert_eq!(error.fault, Fault::Input, "{error}");
    }
    assert_eq!(fs::read_dir(bench.path("mine")).unwrap().count(), 1);
}

#[test]
fn links_to_a_layout_and_inside_it_stay() {
    let bench = Bench::new();
    let opened = image(&bench);
    symlink("layout", bench.path("link")).unwrap();
    let sink = LayoutSink::create(&bench.path("link")).unwrap();
    opened.copy_to(&sink, Some("v1")).unwrap();
    assert!(bench.path("link").is_symlink());
    assert_eq!(
        Layout::in_folder(&bench.path("layout")).unwrap().only_tag(),
        Some("v1")
    );

    let blob = format!("blobs/sha256/{}", opened.image.digest().hex());
    for name in ["index.json", &blob] {
        let link = bench.path("layout").join(name);
        fs::remove_file(&link).unwrap();
        symlink("elsewhere", &link).unwrap();
        let error = opened.copy_to(&sink, Some("v2")).unwrap_err();
        assert!(
            error.message.contains(&format!("{name} is a link")),
            "{error}"
        );
        assert!(link.is_symlink());
    }
}

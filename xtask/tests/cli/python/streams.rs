//! Wheels' deflate streams, which go into gzip layers as they are.

use std::fs;
use std::io::{Cursor, Read};

use dunnage_testkit::have;
use zip::ZipArchive;

use super::index::{Index, Wheel};
use super::{BUILD, SITE, from_pylock, unpack};
use crate::support::{Project, unique};

/// Over several of the writer's blocks, and compressible.
fn numbers() -> String {
    let lines = (0..400_000).map(|number| format!("{number}\n"));
    unique() + &lines.collect::<String>()
}

fn stream_of(wheel: &Wheel, name: &str) -> Vec<u8> {
    let mut zip = ZipArchive::new(Cursor::new(&wheel.bytes)).unwrap();
    let index = zip.index_for_name(name).unwrap();
    let mut stream = Vec::new();
    let mut entry = zip.by_index_raw(index).unwrap();
    entry.read_to_end(&mut stream).unwrap();
    stream
}

fn layout_holds(project: &Project, stream: &[u8]) -> bool {
    let blobs = fs::read_dir(project.outside("layout/blobs/sha256")).unwrap();
    let mut blobs = blobs.map(|blob| fs::read(blob.unwrap().path()).unwrap());
    blobs.any(|blob| blob.windows(stream.len()).any(|window| window == stream))
}

#[test]
fn a_large_file_is_not_compressed_again_and_damage_to_its_wheel_is_mended() {
    if !have("umoci") || !have("crane") {
        return;
    }
    let data = numbers();
    let wheel = Wheel::draft("large", "1").file("large/data", &*data).zip();
    let stream = stream_of(&wheel, "large/data");
    let index = Index::start();
    let project = from_pylock(&index, std::slice::from_ref(&wheel));
    unpack(&project);
    assert!(layout_holds(&project, &stream));
    assert!(project.read(&format!("../bundle/rootfs/{SITE}/large/data")) == data);
    project.sh(&format!(
        "{BUILD} --to docker-archive:../image.tar; crane validate --tarball ../image.tar"
    ));

    // Below the file system, so that the blob keeps its seal.
    let blob = project.cache.join("v1/blobs/sha256").join(wheel.sha256());
    project.damage(blob, 100_000);
    project.replace("payloads/app.toml", "to = '/'", "to = '/moved'");
    index.take_downloads();
    unpack(&project);
    assert_eq!(index.take_downloads(), [wheel.file]);
    assert!(layout_holds(&project, &stream));
}

#[test]
fn zstd_layers_take_no_streams() {
    let wheel = Wheel::draft("large", "1").file("data", numbers()).zip();
    let project = from_pylock(&Index::start(), &[wheel]);
    project.append("images/app.toml", "compression = 'zstd'\n");
    let digest = project.digest(BUILD);
    project.sh(&format!("dunnage verify --bytes-only {digest}"));
}

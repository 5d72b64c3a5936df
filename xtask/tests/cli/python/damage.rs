//! Wheels that must not be installed.

use super::index::{Draft, Index, Wheel};
use super::{BUILD, from_pylock};

const CENTRAL_ENTRY: &[u8] = b"PK\x01\x02";

fn draft() -> Draft {
    Wheel::draft("bad", "1")
}

fn edited(edit: impl FnOnce(&mut Vec<u8>)) -> Wheel {
    let numbers: String = (0..5000).map(|number| format!("{number}\n")).collect();
    let mut wheel = draft().file("a.txt", numbers).zip();
    edit(&mut wheel.bytes);
    wheel
}

fn find(bytes: &[u8], wanted: &[u8]) -> usize {
    let mut windows = bytes.windows(wanted.len());
    windows.position(|window| window == wanted).unwrap()
}

/// The lock has the hash of `wheel`, so the fault is its maker's.
#[track_caller]
fn refuses(wheel: Wheel, cause: &str) {
    let file = wheel.file.clone();
    let project = from_pylock(&Index::start(), &[wheel]);
    project
        .try_sh(&format!("{BUILD} --to oci:../layout"))
        .expect(2, &[&file, cause]);
    assert!(!project.outside("layout/index.json").exists());
}

#[test]
fn a_wheel_with_another_hash_is_refused() {
    let index = Index::start();
    let locked = draft().zip();
    let project = from_pylock(&index, std::slice::from_ref(&locked));
    index.publish(&[draft().zip()]);
    project
        .try_sh(BUILD)
        .expect(2, &[&locked.file, "digest mismatch"]);

    index.publish(&[locked]);
    project.sh(BUILD);
}

#[test]
fn a_damaged_wheel_is_refused() {
    refuses(edited(|bytes| bytes.truncate(500)), "damaged");
    refuses(edited(|bytes| bytes[500] ^= 0xff), "damaged");
}

/// As a gzip member, it would swallow what follows it in a layer.
#[test]
fn a_deflate_stream_that_never_ends_is_refused() {
    const IS_LAST_BLOCK: u8 = 1;
    let unfinish = |bytes: &mut Vec<u8>| {
        let name = b"bad/__init__.py";
        let stream = find(bytes, name) + name.len();
        bytes[stream] ^= IS_LAST_BLOCK;
    };
    refuses(edited(unfinish), "damaged");
}

#[test]
fn a_directory_that_disagrees_with_the_entries_is_refused() {
    let rename = |bytes: &mut Vec<u8>| {
        let name = find(bytes, b"a.txt");
        bytes[name] = b'b';
    };
    refuses(edited(rename), "disagree");

    let change_checksum = |bytes: &mut Vec<u8>| bytes[14] ^= 1;
    refuses(edited(change_checksum), "disagree");
}

#[test]
fn a_path_that_climbs_out_is_refused() {
    refuses(draft().file("../../x", "").zip(), "climbs out");
    refuses(draft().file("bad-1.data/data/../x", "").zip(), "climbs out");

    let entry_points = "[console_scripts]\n../x = bad:main";
    let wheel = draft().file("bad-1.dist-info/entry_points.txt", entry_points);
    refuses(wheel.zip(), "entry point");
}

#[test]
fn a_bomb_is_refused_whether_or_not_it_states_its_size() {
    let zeros = vec![0; 101_000_000];
    refuses(draft().file("zeros", zeros).zip(), "times its size");

    let understate = |bytes: &mut Vec<u8>| {
        let in_header = 22;
        let in_directory = find(bytes, CENTRAL_ENTRY) + 24;
        for size in [in_header, in_directory] {
            bytes[size..size + 4].copy_from_slice(&10_u32.to_le_bytes());
        }
    };
    refuses(edited(understate), "damaged");
}

#[test]
fn a_wheel_of_another_package_is_refused() {
    let mut wheel = Wheel::plain("other", "1");
    wheel.name = "bad".into();
    wheel.file = "bad-1-py3-none-any.whl".into();
    refuses(wheel, "not that of bad");
}

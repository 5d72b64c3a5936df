//! Writing and trimming destroy nothing that dunnage did not write.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use dunnage_store::disk::{self, Output};
use dunnage_store::{Digest, Fault, Store, TrimPolicy, failed};
use tempfile::tempdir;

fn write(file: &Path, text: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text).unwrap();
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap()
}

fn make_pipe(path: &Path) {
    assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
}

fn is_pipe(path: &Path) -> bool {
    fs::symlink_metadata(path).unwrap().file_type().is_fifo()
}

fn trim_everything(store: &Store) {
    let policy = TrimPolicy {
        max_age: Some(std::time::Duration::ZERO),
        max_size: None,
    };
    store.trim(&policy, || Ok(BTreeSet::new())).unwrap();
}

fn files_in(folder: &Path) -> BTreeSet<String> {
    let tree = disk::walk(folder, &|_| true).unwrap();
    tree.files().map(|(name, _)| name.to_owned()).collect()
}

#[test]
fn only_a_regular_file_is_replaced() {
    let folder = tempdir().unwrap();
    let at = |name| folder.path().join(name);
    write(&at("folder/file"), "mine");
    symlink("folder/file", at("link")).unwrap();
    make_pipe(&at("pipe"));

    for name in ["folder", "link", "pipe"] {
        let error = disk::replace(&at(name), b"new").unwrap_err();
        assert!(error.message.contains(&format!("is a {name}")), "{error}");
    }
    assert!(at("link").is_symlink());
    assert!(is_pipe(&at("pipe")));
    assert_eq!(read(&at("folder/file")), "mine");
}

#[test]
fn an_output_is_written_through_links_and_keeps_its_mode() {
    let folder = tempdir().unwrap();
    let at = |name| folder.path().join(name);
    symlink("inner", at("outer")).unwrap();
    symlink("real/file", at("inner")).unwrap();

    Output::at(&at("outer")).unwrap().write(b"first").unwrap();
    fs::set_permissions(at("real/file"), Permissions::from_mode(0o600)).unwrap();
    let output = Output::at(&at("outer")).unwrap();
    output.write(b"second").unwrap();
    output
        .write_with::<()>(|_| Err(failed!("stopped")))
        .unwrap_err();

    assert!(at("outer").is_symlink() && at("inner").is_symlink());
    assert_eq!(read(&at("real/file")), "second");
    assert_eq!(disk::entry(&at("real/file")).unwrap().mode, 0o600);
}

#[test]
fn an_output_that_is_a_pipe_or_a_device_is_a_stream() {
    let folder = tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    make_pipe(&pipe);

    std::thread::scope(|scope| {
        let reader = scope.spawn(|| read(&pipe));
        Output::at(&pipe).unwrap().write(b"streamed").unwrap();
        assert_eq!(reader.join().unwrap(), "streamed");
    });
    assert!(is_pipe(&pipe));
    assert_eq!(Output::at(Path::new("/dev/null")).unwrap().file(), None);
}

#[test]
fn an_output_is_no_folder_no_loop_and_no_input() {
    let folder = tempdir().unwrap();
    let at = |name| folder.path().join(name);
    write(&at("input"), "mine");
    write(&at("other"), "mine");
    symlink("input", at("link")).unwrap();
    symlink("loop", at("loop")).unwrap();

    assert_eq!(Output::at(folder.path()).unwrap_err().fault, Fault::Input);
    assert_eq!(Output::at(&at("loop")).unwrap_err().fault, Fault::Input);
    let output = Output::at(&at("link")).unwrap();
    assert!(output.must_not_be(&at("input")).is_err());
    assert!(output.must_not_be(&at("other")).is_ok());
}

#[test]
fn a_trim_removes_all_of_its_own_and_nothing_else() {
    let folder = tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    write(&folder.path().join("notes.txt"), "mine");
    for inside in [
        "",
        "tmp",
        "tmp/scratch-pad",
        "work/thesis",
        "logs",
        "memo",
        "memo/step",
        "blobs/sha256",
    ] {
        write(&store.root().join(inside).join("notes.log"), "mine");
    }
    let foreign = files_in(folder.path());

    let blob = store.put(b"blob").unwrap();
    store.remember("step", blob.digest, &1, &[blob]).unwrap();
    for name in ["solver", "tools", "go.app-0123456789ab"] {
        let fill = |at: &Path, _| disk::replace(&at.join("file"), b"ours");
        store.with_work_folder(name, fill).unwrap();
    }
    write(&store.root().join("logs/go.app-0123456789ab.log"), "ours");
    write(&store.scratch().unwrap().keep().join("file"), "ours");
    disk::temporary_in(&store.root().join("tmp"))
        .unwrap()
        .keep()
        .unwrap();

    trim_everything(&store);
    assert_eq!(files_in(folder.path()), foreign);
}

#[test]
fn a_file_that_two_folders_share_counts_once() {
    let folder = tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let fill = |at: &Path| disk::replace(&at.join("file"), &[0; 100_000]);
    let file = store.fixed_folder("one", fill).unwrap().path.join("file");
    let link = |at: &Path| {
        fs::hard_link(&file, at.join("file")).unwrap();
        Ok(())
    };
    let linked = store.fixed_folder("two", link).unwrap().path.join("file");
    assert_eq!(store.usage().unwrap().work, 100_000);

    let policy = TrimPolicy {
        max_age: None,
        max_size: Some(150_000),
    };
    store.trim(&policy, || Ok(BTreeSet::new())).unwrap();
    assert!(file.exists() && linked.exists());
}

#[test]
fn a_trim_follows_no_link() {
    let elsewhere = tempdir().unwrap();
    let key = Digest::of("mine").hex();
    for name in [
        &key,
        &format!("sha256/{key}"),
        "a-0123456789ab/file",
        "a-0123456789ab.log",
        "scratch-abcdef/file",
    ] {
        write(&elsewhere.path().join(name), "mine");
    }
    let before = files_in(elsewhere.path());

    for name in [
        "blobs",
        "blobs/sha256",
        "memo",
        "memo/step",
        "work",
        "work/solver",
        "logs",
        "tmp",
        "tmp/scratch-abcdef",
    ] {
        let folder = tempdir().unwrap();
        let link = folder.path().join("v1").join(name);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(elsewhere.path(), &link).unwrap();

        trim_everything(&Store::open(folder.path()).unwrap());
        assert!(link.is_symlink(), "{name}");
        assert_eq!(files_in(elsewhere.path()), before, "{name}");
    }
}

#[test]
fn a_layout_is_not_taken_for_a_store() {
    let folder = tempdir().unwrap();
    write(&folder.path().join("v1/index.json"), "{}");
    fs::create_dir_all(folder.path().join("v1/blobs/sha256")).unwrap();

    assert_eq!(Store::open(folder.path()).unwrap_err().fault, Fault::Input);
    assert!(!folder.path().join("v1/tmp").exists());
}

#[test]
fn compiled_objects_are_trimmed_one_by_one() {
    let folder = tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    let objects = store.objects_folder("step", Digest::of("scope"));
    let [old, new] = ["old", "new"].map(|name| objects.join(Digest::of(name).hex()));
    let left_by_kill = objects.join(".partial-abcdef");
    for file in [&old, &new, &left_by_kill] {
        write(file, "ten bytes.");
    }
    let long_ago = std::time::SystemTime::UNIX_EPOCH;
    fs::File::open(&old)
        .unwrap()
        .set_modified(long_ago)
        .unwrap();

    let room_for_one = TrimPolicy {
        max_age: None,
        max_size: Some(15),
    };
    store.trim(&room_for_one, || Ok(BTreeSet::new())).unwrap();
    assert!(new.exists() && !old.exists() && !left_by_kill.exists());
    trim_everything(&store);
    assert!(!objects.exists());
}

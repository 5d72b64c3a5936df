//! Indexes that are not to be trusted, and packages that cannot be installed.

use std::fs;

use super::{LOCK_FILE, Repository};

fn with_a_tool() -> Option<Repository> {
    let repository = Repository::of("deb tool 1 '' 'put bin/tool tool'")?;
    repository.write_recipe("app", "", "packages = ['tool']");
    Some(repository)
}

#[test]
fn only_a_current_index_that_the_keyring_signed_is_believed() {
    let Some(repository) = with_a_tool() else {
        return;
    };
    let project = &repository.project;
    let expired = "publish 'Valid-Until: Sat, 01 Jan 2000 00:00:00 UTC\\n'";
    let resign = "gpg -q --yes -u archive@example.com --clearsign -o InRelease Release";
    repository.sh("new_key stranger");
    for (change, status, words) in [
        ("cp Release InRelease", 1, "it is not signed"),
        (
            "sed -i 's/^Codename/Label: x\\n&/' InRelease",
            1,
            "does not match",
        ),
        ("publish '' '-u stranger@example.com'", 1, "no valid key"),
        (
            "cat InRelease InRelease > two; mv two InRelease",
            1,
            "no valid key",
        ),
        (
            &format!("sed -i s/test/old/ Release; {resign}"),
            1,
            "that of `old`",
        ),
        (expired, 1, "snapshot = true"),
        (
            "printf x | dd of=main/binary-amd64/Packages.gz conv=notrunc",
            2,
            "digest mismatch",
        ),
    ] {
        repository.sh(&format!("publish; cd ../mirror/dists/test; {change}"));
        project.try_sh("dunnage lock").expect(status, &[words]);
        assert!(!project.path(LOCK_FILE).exists());
        project.sh("rm -rf ../cache");
    }

    // One known signer is enough, and what follows the signature is not read.
    repository.sh("publish '' '-u stranger@example.com -u archive@example.com'
        echo 'Valid-Until: never' >> ../mirror/dists/test/InRelease");
    project.sh("dunnage lock");

    repository.sh(expired);
    project.append("payloads/app.toml", "snapshot = true\n");
    project.sh("dunnage lock --update");
}

/// A tar of one entry, whose header may say anything.
fn tar_of(name: &str, kind: tar::EntryType, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    [header.as_bytes(), &[0; 1024][..]].concat()
}

#[test]
fn a_bad_package_is_named_and_no_image_is_written() {
    let Some(repository) = with_a_tool() else {
        return;
    };
    let project = &repository.project;
    let refuses = |words: &[&str]| {
        let ran = project.try_sh("dunnage image --arch cpu --to oci:../out");
        ran.expect(2, words);
        assert!(!project.outside("out/index.json").exists());
    };

    project.sh("dunnage lock; cp ../mirror/pool/tool_1.deb ..");
    project.damage("../mirror/pool/tool_1.deb", 200);
    refuses(&["tool_1.deb", "digest mismatch"]);

    let file = tar::EntryType::Regular;
    for (data, words) in [
        (tar_of("a/../../escaped", file, 0), "climbs out"),
        (tar_of("etc/.wh.passwd", file, 0), "cannot hold the name"),
        (tar_of("bomb", file, 1 << 32), "unpacks to more than"),
        (tar_of("short", file, 5000), "cut short"),
        (tar_of("pipe", tar::EntryType::Fifo, 0), "not a file"),
        (b"\xfd7zXZ\0 and then nonsense".to_vec(), "data.tar.xz"),
    ] {
        fs::write(project.outside("data.tar.xz"), data).unwrap();
        repository.sh(
            "(cd ..; cp tool_1.deb mirror/pool; ar r mirror/pool/tool_1.deb data.tar.xz)
            publish; dunnage lock --update",
        );
        refuses(&["tool_1.deb", words]);
    }

    repository.sh("deb tool 1 'Depends: other' 'put bin/tool tool'
        deb other 1 '' 'put usr/bin/tool other'; publish; dunnage lock --update");
    refuses(&["/usr/bin/tool is in other too"]);
    repository.sh("deb other 1 'Replaces: tool' 'put usr/bin/tool other'
        publish; dunnage lock --update");
    repository.build("app");
    assert_eq!(project.read("../app-root/usr/bin/tool"), "other\n");
}

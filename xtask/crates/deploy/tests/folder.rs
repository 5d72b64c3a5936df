//! A native install changes only what dunnage wrote.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use dunnage_deploy::Folder;
use dunnage_store::{Context, Fault, Result, disk};
use tempfile::TempDir;

const ONE: &str = "1.0-111111111111";
const TWO: &str = "2.0-222222222222";

struct Install(TempDir);

impl Install {
    /// A folder as a shell script leaves it. The script has `$ONE` and `$TWO`, the releases' paths.
    fn after(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let status = Command::new("sh")
            .args(["-ec", script])
            .env("ONE", format!("versions/{ONE}"))
            .env("TWO", format!("versions/{TWO}"))
            .current_dir(&folder)
            .status();
        assert!(status.unwrap().success(), "{script}");
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn folder(&self) -> Folder<'_> {
        Folder::take(self.0.path(), None).unwrap()
    }

    fn deploy(&self, name: &str, restart: &str) -> Result<PathBuf> {
        let folder = Folder::take(self.0.path(), Some(restart))?;
        folder.deploy(
            name,
            |empty| fs::write(empty.join("name"), name).or_failed(name),
            |_| Ok(()),
        )
    }

    /// The last part of a link's target.
    fn link(&self, name: &str) -> Option<String> {
        let target = fs::read_link(self.path(name)).ok()?;
        Some(target.file_name()?.to_str()?.into())
    }
}

#[test]
fn what_stands_in_the_way_stops_a_deployment_and_is_left_as_it_is() {
    for script in [
        r#"ln -s releases/old current; echo '{"entries": []}' >journal.json"#,
        "printf {} >journal.json",
        r#"echo '{"current": "a", "previous": "b"}' >journal.json"#,
        r#"printf '{"current":null,"previous":null}' >journal.json; ln -s mine current"#,
        r#"printf '{"current":null,"previous":null}' >mine; ln -s mine journal.json"#,
        "ln -s nowhere journal.json",
        "mkfifo journal.json",
        "mkdir journal.json",
        "echo mine >current",
        "mkdir previous",
        "ln -s nowhere current",
        "mkdir -p versions/1.0; ln -s versions/1.0 current",
        "mkdir a b; ln -s a current; ln -s b previous",
        "mkdir -p $TWO; ln -s $TWO current; ln -s backup previous",
        "echo mine >.dunnage-partial-link",
        "mkdir versions; echo mine >versions/.dunnage-partial",
    ] {
        let install = Install::after(script);
        let before = disk::fingerprint(install.0.path()).unwrap();
        let error = install.deploy(ONE, "true").expect_err(script);
        assert_eq!(error.fault, Fault::Input, "{script}: {error}");
        install.folder().roll_back().expect_err(script);
        assert_eq!(
            disk::fingerprint(install.0.path()).unwrap(),
            before,
            "{script}"
        );
    }
}

#[test]
fn the_user_s_files_beside_an_install_stay() {
    let install = Install::after(
        "mkdir -p versions/.partial; chmod 750 versions
         echo mine >versions/.partial/file; echo mine >.partial-link",
    );
    install.deploy(ONE, "true").unwrap();
    install.deploy(TWO, "false").unwrap_err();
    assert_eq!(install.link("current").unwrap(), ONE);
    assert_eq!(install.link("previous"), None);

    let write_a_journal = format!("echo mine >{:?}", install.path("journal.json"));
    install.deploy(TWO, &write_a_journal).unwrap();
    for file in ["versions/.partial/file", ".partial-link", "journal.json"] {
        assert_eq!(fs::read_to_string(install.path(file)).unwrap(), "mine\n");
    }
    let versions = fs::metadata(install.path("versions")).unwrap();
    assert_eq!(versions.permissions().mode() & 0o777, 0o750);
}

#[test]
fn what_a_killed_deployment_left_is_cleared() {
    let install =
        Install::after("mkdir -p versions/.dunnage-partial/half; ln -s $ONE .dunnage-partial-link");
    install.deploy(ONE, "true").unwrap();
    assert_eq!(fs::read_dir(install.path("current")).unwrap().count(), 1);
    assert_eq!(install.link(".dunnage-partial-link"), None);
}

/// The journals here are byte for byte those of version 0.1.
#[test]
fn a_switch_is_undone_wherever_it_was_cut_short() {
    let from_one = r#"printf '{"current":"%s","previous":null}' $ONE >journal.json"#;
    let from_none = r#"printf '{"current":null,"previous":null}' >journal.json"#;
    let from_a_link = r#"printf '{"current":"releases/old","previous":null}' >journal.json"#;
    for (journal, links, current) in [
        (from_one, "ln -s $ONE current", Some(ONE)),
        (
            from_one,
            "ln -s $ONE current; ln -s $ONE previous",
            Some(ONE),
        ),
        (
            from_one,
            "ln -s $TWO current; ln -s $ONE previous",
            Some(ONE),
        ),
        (from_one, "ln -s $TWO current", Some(ONE)),
        (from_none, "ln -s $ONE current", None),
        (
            from_a_link,
            "ln -s $ONE current; ln -s releases/old previous",
            Some("old"),
        ),
    ] {
        let install = Install::after(&format!("{journal}; {links}"));
        assert!(install.folder().recover().unwrap());
        assert_eq!(install.link("current").as_deref(), current, "{links}");
        assert_eq!(install.link("previous"), None);
        assert!(!install.folder().recover().unwrap());
    }
}

#[test]
fn an_install_that_took_over_a_link_can_still_go_back_to_it() {
    let install = Install::after("mkdir -p old $ONE; ln -s $ONE current; ln -s old previous");
    install.folder().roll_back().unwrap();
    assert_eq!(install.link("current").unwrap(), "old");
    install.folder().roll_back().unwrap();
    assert_eq!(install.link("current").unwrap(), ONE);
}

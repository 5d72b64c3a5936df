//! Nothing is lost where an image or a native install is written.

use crate::support::Project;

const BUILD: &str = "dunnage image --arch cpu";
const PACK: &str = "dunnage payload --arch cpu --out";
const IMAGE: &str = "example/demo:0.0.0-cpu";
const GATE: &str = "dunnage gate example/demo:0.0.0-cpu --exec true";

#[test]
fn out_replaces_only_an_archive_and_its_checksum() {
    let project = Project::demo();
    for taken in ["../a.tgz", "../a.tgz.sha256"] {
        project.write(taken, "my notes");
        project
            .try_sh(&format!("{PACK} ../a.tgz"))
            .expect(2, &[taken, "exists, and is not"]);
        assert_eq!(project.sh(&format!("cat {taken}; rm {taken}")), "my notes");
    }
    project.sh(&format!(
        "ln -s a.tgz ../link.tgz; {PACK} ../a.tgz; {PACK} ../a.tgz; {PACK} ../link.tgz
        cd ..; test -L link.tgz; sha256sum -c link.tgz.sha256"
    ));
}

#[test]
fn an_archive_on_stdout_is_not_mixed_with_the_result() {
    let project = Project::demo();
    project.sh(&format!(
        "{PACK} ../file.tgz; {BUILD} --to oci-archive:../file.tar"
    ));
    project
        .try_sh(&format!("{PACK} /dev/stdout | cmp - ../file.tgz"))
        .expect(0, &["3 files"]);
    for command in [
        format!("{BUILD} --to oci-archive:/dev/stdout"),
        format!("dunnage copy {IMAGE} oci-archive:/dev/stdout --json"),
    ] {
        let both = format!("{command} | cmp - ../file.tar; {command} > ../x; cmp ../x ../file.tar");
        project.try_sh(&both).expect(0, &["sha256:"]);
    }
}

#[test]
fn an_archive_that_is_read_is_not_written_over() {
    let project = Project::demo();
    project.sh(&format!(
        "{BUILD}; {GATE}; dunnage copy {IMAGE} oci-archive:../a.tar; cp ../a.tar ../kept; ln ../a.tar ../same"
    ));
    for command in [
        "copy oci-archive:../a.tar docker-archive:../same",
        "swap oci-archive:../a.tar --to oci-archive:../a.tar",
    ] {
        project
            .try_sh(&format!("VERSION=2 dunnage {command}"))
            .expect(2, &["both read and written"]);
    }
    project.replace(
        "images/demo.toml",
        "[config]",
        "base = \"oci-archive:../a.tar\"\n[config]",
    );
    project
        .try_sh(&format!("dunnage lock; {BUILD} --to oci-archive:../a.tar"))
        .expect(2, &["is the base"]);
    project.sh("cmp ../a.tar ../kept");
}

#[test]
fn a_native_install_keeps_modes_and_drops_only_what_it_is_told_to() {
    let project = Project::demo();
    project.replace(
        "images/demo.toml",
        "[config]",
        "install_root = \"/usr\"\n[config]",
    );
    let rules = r#"
        [[files]]
        from = "vendor/libs/a.dat"
        to = "/usr/etc/secret"
        mode = 0o600
        [[files]]
        from = "vendor/libs/a.dat"
        to = "/usr/etc/theirs"
        mode = 0o4750
        owner = 7
        [[files]]
        to = "/usr/etc"
        mode = 0o750
        [[files]]
        from = "vendor/libs/a.dat"
        to = "/etc/app.conf"
    "#;
    project.append("payloads/libs.toml", rules);
    let deploy = format!("dunnage deploy {IMAGE} --dir ../opt");
    let losses = ["/etc/app.conf: outside /usr", "/usr/etc/theirs: its owner"];
    project
        .try_sh(&format!("{PACK} ../a.tgz"))
        .expect(2, &losses);
    project
        .try_sh(&format!("{BUILD}; {GATE}; {deploy}"))
        .expect(2, &losses);
    assert!(!project.outside("opt").exists() && !project.outside("a.tgz").exists());

    project.sh(&format!("{deploy} --omit /etc --omit owners"));
    project.replace(
        "images/demo.toml",
        "[config]",
        "install_omits = [\"/etc\", \"owners\"]\n[config]",
    );
    project.sh(&format!(
        "{PACK} ../a.tgz; mkdir ../a; tar -C ../a -xpzf ../a.tgz"
    ));
    for folder in ["../a", "../opt/current"] {
        let modes = format!("cd {folder}/etc; stat -c %a . secret theirs");
        assert_eq!(project.sh(&modes), "750\n600\n750");
    }

    project
        .try_sh(&format!("chmod 666 ../opt/current/etc/secret; {deploy}"))
        .expect(1, &["/etc/secret: mode differs"]);
    // As the first release left it.
    project.sh("cd ../opt/current/etc; chmod 755 . theirs; chmod 644 secret");
    project
        .try_sh(&deploy)
        .expect(0, &["only the executable bits"]);
}

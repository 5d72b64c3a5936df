//! What a step can read, write and reach, and what happens on a host that cannot confine it.

use std::net::TcpListener;

use dunnage_testkit::require;

use crate::steps::{BUILD, COMMIT, PACK, assert_no_step_runs, built_file, with_command};
use crate::support::{Project, unique};

/// The first version of Landlock that can deny TCP.
const LANDLOCK_WITH_TCP: i32 = 4;

/// The words that run a command as on a kernel without `features`: `landlock`, `namespaces` or
/// both, joined by a comma.
pub fn lacking(project: &Project, features: &str) -> String {
    project.write("../lacking.c", include_str!("lacking.c"));
    project.sh("[ -e ../lacking ] || cc -o ../lacking ../lacking.c");
    format!("{} {features}", project.outside("lacking").display())
}

fn have_landlock() -> bool {
    let ask = "import ctypes; print(ctypes.CDLL(None).syscall(444, None, 0, 1))";
    let version: i32 = Project::new()
        .sh(&format!("python3 -c '{ask}'"))
        .parse()
        .unwrap();
    require("Landlock from Linux 6.7", version >= LANDLOCK_WITH_TCP)
}

fn have_namespaces() -> bool {
    let trial = Project::new().try_sh("unshare --user --map-root-user --mount --net true");
    require("user namespaces", trial.status == 0)
}

/// Gives the step `make` of [`with_command`] other keys, and makes it run again.
fn set_step(project: &Project, keys: &str, script: &str) {
    let payload = format!(
        "files = [{{ step = 'make', to = '/app' }}]
        [command.make]
        inputs = ['src']
        {keys}
        run = '''\n{script}\n'''"
    );
    project.write("payloads/app.toml", payload);
    project.write("src/nonce", unique());
}

/// A script that writes to `$OUT/done` those of `attempts` that succeed.
fn try_each(attempts: &[String]) -> String {
    let mut script = String::from(": > $OUT/done\n");
    for attempt in attempts {
        script += &format!("if bash -c '{attempt}'; then echo '{attempt}' >> $OUT/done; fi\n");
    }
    script
}

#[test]
fn a_step_reaches_nothing_of_the_host_with_or_without_namespaces() {
    if !have_landlock() {
        return;
    }
    let project = with_command("true");
    project.write("undeclared", "text");
    project.write("../home/notes", "text");
    let home = project.outside("home").display().to_string();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host_archive = project.sh("cc -print-file-name=libc.a");
    let allowed = "cat src/nonce > $TMPDIR/copy; mv $TMPDIR/copy .; id; echo > /dev/stderr";
    let script = try_each(&[
        format!("cat {}", project.path("undeclared").display()),
        format!("cat {home}/notes"),
        format!("ls {home}"),
        format!("echo > {home}/new"),
        format!("rm {home}/notes"),
        format!("head -c 1 {host_archive}"),
        format!(
            ": > /dev/tcp/127.0.0.1/{}",
            listener.local_addr().unwrap().port()
        ),
        "head -c 1 /usr/include/stdio.h".into(),
        "ls $WORK/../../blobs".into(),
        ": >> $TOOLCHAIN/info/index.json".into(),
        format!("set -e; {allowed}"),
    ]);

    for launcher in [String::new(), lacking(&project, "namespaces")] {
        set_step(&project, "", &script);
        let done = project.sh(&format!(
            "HOME={home} {launcher} {PACK}; tar -xzOf ../out.tgz app/done"
        ));
        assert_eq!(done, format!("set -e; {allowed}"));
    }
}

#[test]
fn without_landlock_a_step_still_has_no_network_and_no_sight_of_the_project() {
    if !have_namespaces() {
        return;
    }
    let project = with_command("true");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let script = try_each(&[
        format!("ls {}", project.path("images").display()),
        format!(
            ": > /dev/tcp/127.0.0.1/{}",
            listener.local_addr().unwrap().port()
        ),
        "true".into(),
    ]);
    set_step(&project, "", &script);
    let launcher = lacking(&project, "landlock");
    assert_eq!(
        project.sh(&format!("{launcher} {PACK}; tar -xzOf ../out.tgz app/done")),
        "true"
    );
}

#[test]
fn a_step_that_was_denied_a_file_or_the_network_is_told_so() {
    if !have_landlock() {
        return;
    }
    let project = with_command("true");
    project.write("../sdk/scale.h", "int scale;");
    project.write("src/lib.c", "#include <scale.h>");
    let sdk = project.outside("sdk").display().to_string();
    set_step(&project, "", &format!("cc -c -I{sdk} src/lib.c"));
    let denied = format!("denied `{sdk}/scale.h`");
    project.try_sh(BUILD).expect(3, &[&denied, "`host_paths`"]);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    set_step(
        &project,
        "",
        &format!("bash -c ': > /dev/tcp/127.0.0.1/{port}'"),
    );
    for launcher in [String::new(), lacking(&project, "namespaces")] {
        let build = format!("{launcher} {BUILD}");
        project
            .try_sh(&build)
            .expect(3, &["a step has no network: fetch"]);
    }
}

#[test]
fn the_content_of_a_host_path_is_one_input() {
    let project = with_command("true");
    project.write("../home/sdk/private-name.h", "1");
    project.write("../home/elsewhere", "1");
    project.sh("ln -s ../elsewhere ../home/sdk/link");
    let sdk = project.outside("home/sdk").display().to_string();
    set_step(
        &project,
        "host_paths = ['~/sdk']",
        &format!("cat {sdk}/* > $OUT/all"),
    );
    let pack = format!("HOME=$(realpath ../home) {PACK}; tar -xzOf ../out.tgz app/all");
    assert_eq!(project.sh(&pack), "11");
    assert_no_step_runs(&project, &format!("touch ../home/sdk/*; {pack}"));

    for (name, expected) in [
        ("../home/elsewhere", "21"),
        ("../home/sdk/private-name.h", "22"),
    ] {
        project.write(name, "2");
        let ran = project
            .try_sh(&pack)
            .expect(0, &["as (host path ~/sdk) changed"]);
        assert_eq!(ran.stdout, expected);
    }
    project.sh(&format!(
        "HOME=$(realpath ../home) {BUILD} --to oci:../layout"
    ));
    project.sh("grep -rq 'host path ~/sdk' ../layout");
    project
        .try_sh("grep -r private-name ../layout")
        .expect(1, &[]);
}

#[test]
fn a_host_tool_runs_with_its_own_modules() {
    let project = with_command("true");
    project.write("src/app/__main__.py", "print('hello')");
    let script = "python3 -m zipapp src/app -o $OUT/app.pyz; python3 $OUT/app.pyz > $OUT/said";
    set_step(&project, "host_tools = ['python3']", script);

    // The `python3` among the peers is only a script that starts this one.
    let python = project.sh("python3 -c 'import sys; print(sys.base_prefix)'");
    let pack = format!("PATH='{python}/bin':$PATH {PACK}; tar -xzOf ../out.tgz app/said");
    assert_eq!(project.sh(&pack), "hello");
}

#[test]
fn a_release_neither_makes_nor_reuses_an_unconfined_result() {
    if !have_landlock() {
        return;
    }
    let project = with_command("true");
    project.write("../host-file", "read");
    let host_file = project.outside("host-file").display().to_string();
    set_step(
        &project,
        "",
        &format!("cat {host_file} > $OUT/said || echo denied > $OUT/said"),
    );
    project.sh(COMMIT);
    let unconfined = lacking(&project, "landlock,namespaces");
    project
        .try_sh(&format!("{unconfined} {BUILD} --release"))
        .expect(1, &["--release needs every step confined"]);
    project
        .try_sh(&format!("{unconfined} {BUILD} --cache-to oci:../shared"))
        .expect(0, &["steps run unconfined here"]);
    assert_eq!(built_file(&project, "said"), "read");

    // A store that has only the shared cache, and no way to run the step itself.
    let elsewhere =
        format!("DUNNAGE_CACHE=../other {unconfined} {BUILD} --cache-from oci:../shared");
    project
        .try_sh(&elsewhere)
        .expect(0, &["taken from the shared cache"]);
    project
        .try_sh(&format!("{elsewhere} --release"))
        .expect(1, &["--release needs every step confined"]);

    let said = project.sh(&format!("{PACK} --release; tar -xzOf ../out.tgz app/said"));
    assert_eq!(said, "denied");
}

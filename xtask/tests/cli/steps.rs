//! Steps: what they see, when they run again, and how they fail.

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use dunnage_testkit::require;

use crate::support::{Project, unique};

pub const BUILD: &str = "dunnage image --arch cpu";
pub const PACK: &str = "dunnage payload --arch cpu --out ../out.tgz >&2";

/// A project of one payload, which takes all that the step `make` writes.
pub fn with_step(tables: &str) -> Project {
    let project = Project::with_toolchains();
    project.write(
        "images/app.toml",
        format!("name = \"app-{}\"\npayloads = [\"app\"]\n", unique()),
    );
    project.write(
        "payloads/app.toml",
        format!("{tables}\n[[files]]\nstep = \"make\"\nto = \"/app\"\n"),
    );
    project.write("src/nonce", unique());
    project.sh("dunnage lock");
    project
}

pub fn with_command(script: &str) -> Project {
    with_step(&format!(
        "[command.make]\ninputs = [\"src\"]\nrun = '''\n{script}\n'''"
    ))
}

/// Builds, and prints a file of the result.
pub fn built_file(project: &Project, name: &str) -> String {
    project.sh(&format!("{PACK}; tar -xzOf ../out.tgz app/{name}"))
}

/// Builds, and runs a program of the result.
pub fn run_built(project: &Project, program: &str) -> String {
    project.sh(&format!(
        "{PACK}; tar -C .. -xzf ../out.tgz; ../{program} 2>&1"
    ))
}

#[track_caller]
pub fn assert_no_step_runs(project: &Project, script: &str) {
    let stderr = project.try_sh(script).expect(0, &[]).stderr;
    assert!(!stderr.contains("running"), "{stderr}");
}

#[test]
fn a_step_runs_again_only_for_its_own_inputs_and_says_which() {
    let project = with_command("cp src/nonce $OUT/copy");
    project
        .try_sh(BUILD)
        .expect(0, &["command.make: running, for the first time"]);
    project.write("README.md", "words");
    project.append("payloads/app.toml", "# A comment.\n");
    assert_no_step_runs(&project, &format!("touch src/nonce; VERSION=2 {BUILD}"));
    project
        .try_sh(&format!("chmod +x src/nonce; {BUILD}"))
        .expect(0, &["running, as src/nonce changed"]);
}

#[test]
fn a_step_sees_a_cleared_environment_and_the_targets_as_builds_want_them() {
    let project = with_command(
        r#"gcc=$(command -v gcc || echo no-gcc)
        echo "${SECRET-unset} $SOURCE_DATE_EPOCH $CUDAARCHS $AMDGPU_TARGETS $(umask) $gcc"
        exit 1"#,
    );
    let ran = project.try_sh("umask 077; SECRET=leak dunnage image --arch sm_120,gfx1151,sm_90");
    ran.expect(
        3,
        &[
            "| unset 315532800 90-real;120-real gfx1151 0022 no-gcc",
            "full log: ",
        ],
    );
}

#[test]
fn a_step_has_no_network_and_no_sight_of_the_project() {
    let project = with_command("true");
    if !require(
        "user namespaces",
        project
            .try_sh("unshare --user --map-root-user --mount --net true")
            .status
            == 0,
    ) {
        return;
    }
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, root) = (listener.local_addr().unwrap().port(), project.root());
    let script = format!(
        "(ls -A {}; bash -c ': > /dev/tcp/127.0.0.1/{port}' 2>/dev/null || echo offline) > $OUT/seen",
        root.display()
    );
    project.replace("payloads/app.toml", "\ntrue\n", &format!("\n{script}\n"));
    assert_eq!(built_file(&project, "seen"), "offline");
}

#[test]
fn a_file_that_was_not_declared_fails_the_step_and_is_named() {
    let project = with_command("cc -shared -o $OUT/lib.so src/lib.c");
    project.write("src/lib.c", "#include \"../include/shared.h\"\n");
    project.write("include/shared.h", "int shared;\n");
    project.try_sh(BUILD).expect(
        3,
        &[
            "command.make",
            "cc -shared",
            "file not found",
            "`include/shared.h` is in the project, but is not an input",
        ],
    );
}

#[test]
fn repro_passes_a_compiler_and_names_a_file_that_holds_a_path() {
    let project =
        with_command("cc -g -c -o $OUT/good.o $PWD/src/good.c; ar rc $OUT/good.a $OUT/good.o");
    project.write("src/good.c", "const char *file = __FILE__;\n");
    project
        .try_sh(&format!("{BUILD} --repro"))
        .expect(0, &["the same digest"]);
    project.replace("payloads/app.toml", "cc -g", "pwd > $OUT/where; cc -g");
    let ran = project
        .try_sh(&format!("{BUILD} --repro --to oci:../out"))
        .expect(1, &["not reproducible", "/app/where"]);
    assert!(!ran.stderr.contains("good.o\n") && !project.outside("out").exists());
}

#[test]
fn only_the_front_may_hold_the_version() {
    with_command("echo {version} > $OUT/stamp")
        .try_sh(BUILD)
        .expect(2, &["`run` is not stamped"]);
    let project = with_command("version=1; echo ${version} > $OUT/stamp");
    project.sh(BUILD);
    project.replace(
        "payloads/app.toml",
        "run =",
        "env.STAMP = \"{version}\"\nrun =",
    );
    project
        .try_sh(BUILD)
        .expect(2, &["command.make uses {version}"]);
}

#[test]
fn a_cache_that_goes_by_times_still_sees_an_edit() {
    let project = with_command(
        "[ $CACHE/copy -nt src/nonce ] || cp src/nonce $CACHE/copy; cp $CACHE/copy $OUT",
    );
    project.replace("payloads/app.toml", "run =", "cache = true\nrun =");
    project.sh(&format!("{BUILD}; printf edited > src/nonce"));
    assert_eq!(built_file(&project, "copy"), "edited");
}

#[test]
fn a_killed_build_ends_its_step_and_caches_nothing() {
    let marker = format!("600.{}", std::process::id());
    let project = with_command(&format!("echo partial > $OUT/file; sleep {marker} & wait"));
    project.replace("payloads/app.toml", "make", "slow");
    let list_sleepers = format!("grep -lxaP 'sleep\\x00{marker}\\x00' /proc/[0-9]*/cmdline");
    let await_sleepers = |count| {
        let deadline = Instant::now() + Duration::from_secs(500);
        while project.try_sh(&list_sleepers).stdout.lines().count() != count {
            assert!(Instant::now() < deadline, "expected {count} sleeping");
            std::thread::sleep(Duration::from_millis(50));
        }
    };

    for signal in ["TERM", "KILL"] {
        let mut build = project.shell(&format!("exec {BUILD} 2>/dev/null"));
        let mut build = build.process_group(0).spawn().unwrap();
        await_sleepers(1);
        project.sh(&format!("kill -s {signal} {}", build.id()));
        build.wait().unwrap();
        await_sleepers(0);
    }
}

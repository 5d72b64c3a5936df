//! Steps: what they see, when they run again, and how they fail.

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use crate::support::{Project, unique};

pub const BUILD: &str = "dunnage image --arch cpu";
pub const PACK: &str = "dunnage payload --arch cpu --out ../out.tgz >&2";

/// Makes the project fit for `--release`.
pub const COMMIT: &str = "git init -q; git add -A; git commit -qm all; git tag -f v1";

/// A project of one payload, with an empty cache.
pub fn with_payload(payload: &str) -> Project {
    let project = Project::new();
    project.write("images/app.toml", "name = 'app'\npayloads = ['app']\n");
    project.write("payloads/app.toml", payload);
    project
}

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
    with_payload("command.make.run = 'echo {version} > $OUT/stamp'")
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

#[test]
fn folders_and_links_among_the_inputs_have_the_fixed_time() {
    let project = with_step(
        "[source.used]
        path = 'src'
        [command.make]
        inputs = ['src']
        uses = ['used']
        run = 'find . $DEPS -exec stat -c %Y {} + | sort -u > $OUT/times'",
    );
    project.sh("mkdir -p src/inner/empty; ln -s nonce src/link");
    assert_eq!(built_file(&project, "times"), "315532800");
}

#[test]
fn a_link_among_the_inputs_counts_by_what_it_leads_to() {
    let project = with_command("cat src/file src/folder/a src/absolute src/same > $OUT/all");
    for name in [
        "elsewhere/file",
        "elsewhere/folder/a",
        "../outside",
        "src/plain",
    ] {
        project.write(name, "0");
    }
    project.sh("cd src
        ln -s ../elsewhere/file ../elsewhere/folder .
        ln -s $(realpath ../../outside) absolute
        ln -s plain same
        ln -s .. up
        ln -s nowhere dangling");
    assert_eq!(built_file(&project, "all"), "0000");
    for (name, expected) in [
        ("elsewhere/file", "1000"),
        ("elsewhere/folder/a", "1100"),
        ("../outside", "1110"),
    ] {
        project.write(name, "1");
        assert_eq!(built_file(&project, "all"), expected);
    }

    project.sh("ln -s $PWD/src src/loop");
    project
        .try_sh(BUILD)
        .expect(2, &["`src/loop` leads to a folder that holds it"]);
}

#[test]
fn nothing_that_a_step_writes_beside_its_folders_reaches_its_next_run() {
    let project = with_command(
        "echo x >> ../left; echo x >> ../cache/left; cat ../left ../cache/left | wc -l > $OUT/count",
    );
    for _ in 0..2 {
        project.write("src/nonce", unique());
        assert_eq!(built_file(&project, "count"), "2");
    }
}

#[test]
fn a_release_starts_the_caches_empty_and_reuses_nothing_that_a_warm_one_made() {
    let project = with_step(
        "[command.count]
        inputs = ['src']
        cache = true
        run = 'for at in $CACHE $CCACHE_DIR; do printf x >> $at/runs; cat $at/runs >> $OUT/runs; done'
        [command.make]
        uses = ['count']
        run = 'cp $DEPS/count/runs $OUT'",
    );
    assert_eq!(built_file(&project, "runs"), "xx");
    project.write("src/nonce", unique());
    project.sh(COMMIT);
    assert_eq!(built_file(&project, "runs"), "xxxx");

    let release = format!("{PACK} --release; tar -xzOf ../out.tgz app/runs");
    assert_eq!(project.sh(&release), "xx");
    assert_no_step_runs(&project, &release);
}

#[test]
fn a_chain_of_steps_has_a_limit() {
    let with_chain = |length: usize| {
        let mut tables = format!("files = [{{ step = 's{length}', to = '/app' }}]\n");
        tables += "[command.s1]\nrun = 'true'\n";
        for number in 2..=length {
            tables += &format!(
                "[command.s{number}]\nrun = 'true'\nuses = ['s{}']\n",
                number - 1
            );
        }
        with_payload(&tables)
    };
    with_chain(100).try_sh(BUILD).expect(2, &["not pinned"]);
    for length in [101, 20_000] {
        with_chain(length)
            .try_sh(BUILD)
            .expect(2, &["over the limit of 100 steps"]);
    }
}

#[test]
fn a_pipe_or_a_device_in_place_of_a_toml_file_is_an_error() {
    for name in [
        "images/app.toml",
        "payloads/app.toml",
        "checksums/linux-64.toml",
    ] {
        for make in ["mkfifo", "ln -s /dev/zero"] {
            let script =
                format!("mkdir checksums; rm -f {name}; {make} {name}; timeout 60 {BUILD}");
            with_payload("[[files]]\nto = '/tmp'")
                .try_sh(&script)
                .expect(2, &[name, "not a regular file"]);
        }
    }
}

#[test]
fn a_fault_in_a_later_step_is_found_before_the_go_toolchain_is_fetched() {
    let rules = "files = [{ step = 'first', to = '/first' }, { step = 'later', to = '/later' }]";
    let project = with_payload(&format!("{rules}\n[go.first]\n"));
    project.write("go.mod", "module example.com/app\n");
    project.sh("dunnage lock");
    for (table, complaint) in [
        (
            "source.later = { git = '../other', commit = 'abc1234' }",
            "a full hash",
        ),
        (
            "source.later = { url = 'https://example.invalid/a.tar' }",
            "not pinned",
        ),
        ("dockerfile.later = {}", "`take` must name"),
        (
            "command.later = { run = 'true', uses = ['absent'] }",
            "no step `absent`",
        ),
        (
            "command.later = { run = 'true', uses = ['later'] }",
            "use each other",
        ),
        (
            "command.later = { run = 'true', toolchain = ['@nvcc'] }",
            "not pinned",
        ),
        (
            "command.later = { run = 'true', host_paths = ['sdk'] }",
            "must begin with /",
        ),
        (
            "go.later = { ldflags = '-X main.v={version}' }",
            "uses {version}",
        ),
        ("go.later = { env.GOOS = 'plan9' }", "cannot set GOOS"),
    ] {
        project.write(
            "payloads/app.toml",
            format!("{rules}\n{table}\n[go.first]\n"),
        );
        project.try_sh(BUILD).expect(2, &[complaint]);
        assert_eq!(
            project.sh("ls $DUNNAGE_CACHE/v1/blobs/sha256"),
            "",
            "{table}"
        );
    }
}

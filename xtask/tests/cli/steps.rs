//! Steps: what they see, when they run again, and how they fail.

use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use dunnage_testkit::require;

use crate::support::{Project, have_docker, unique};

const BUILD: &str = "dunnage image --arch cpu";

/// A project of one payload, which takes all that the step `make` writes.
fn with_step(tables: &str) -> Project {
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

fn with_command(script: &str) -> Project {
    with_step(&format!(
        "[command.make]\ninputs = [\"src\"]\nrun = '''\n{script}\n'''"
    ))
}

/// Builds, and prints a file of the result.
fn built_file(project: &Project, arch: &str, name: &str) -> String {
    project.sh(&format!(
        "dunnage payload --arch {arch} --out ../out.tgz >&2; tar -xzOf ../out.tgz app/{name}"
    ))
}

#[test]
fn a_step_runs_again_only_for_its_own_inputs_and_says_which() {
    let project = with_command("cp src/nonce $OUT/copy");
    project
        .try_sh(BUILD)
        .expect(0, &["command.make: running, for the first time"]);
    project.write("README.md", "words");
    project.append("payloads/app.toml", "# A comment.\n");
    assert!(
        !project
            .try_sh(&format!("touch src/nonce; VERSION=2 {BUILD}"))
            .expect(0, &[])
            .stderr
            .contains("running")
    );
    project
        .try_sh(&format!("chmod +x src/nonce; {BUILD}"))
        .expect(0, &["running, as src/nonce changed"]);
}

#[test]
fn a_step_sees_a_cleared_environment_and_the_targets_as_builds_want_them() {
    let project = with_command(
        r#"echo "${SECRET-unset} $SOURCE_DATE_EPOCH $CUDAARCHS $AMDGPU_TARGETS $(umask) $(command -v gcc || echo no-gcc)" > $OUT/env; cat $OUT/env; exit 1"#,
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
    assert_eq!(built_file(&project, "cpu", "seen"), "offline");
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
    assert_eq!(built_file(&project, "cpu", "copy"), "edited");
}

#[test]
fn cgo_sees_an_edit_to_a_file_that_it_includes_from_elsewhere() {
    let project =
        with_step("host_libraries = [\"libc.so.6\"]\n[go.make]\ncgo = true\ninputs = [\"src\"]");
    project.write("go.mod", "module example.com/app\n");
    project.write(
        "main.go",
        "package main\n\n// #include \"src/answer.c\"\nimport \"C\"\n\nfunc main() { print(C.answer()) }\n",
    );
    for answer in ["2", "3"] {
        project.write(
            "src/answer.c",
            format!("static int answer() {{ return {answer}; }}"),
        );
        assert_eq!(
            project.sh("dunnage payload --arch cpu --out ../out.tgz >&2; tar -C .. -xzf ../out.tgz; ../app/make 2>&1"),
            answer
        );
    }
}

#[test]
fn a_killed_build_ends_its_step_and_caches_nothing() {
    let marker = format!("600.{}", std::process::id());
    let project = with_command(&format!("echo partial > $OUT/file; sleep {marker} & wait"));
    project.replace("payloads/app.toml", "make", "slow");
    let sleepers = || {
        project
            .try_sh(&format!(
                "grep -lxaP 'sleep\\x00{marker}\\x00' /proc/[0-9]*/cmdline"
            ))
            .stdout
            .lines()
            .count()
    };
    for signal in ["TERM", "KILL"] {
        let mut build = project
            .shell(&format!("exec {BUILD} 2>/dev/null"))
            .process_group(0)
            .spawn()
            .unwrap();
        let await_sleepers = |count| {
            let started = Instant::now();
            while sleepers() != count {
                assert!(
                    started.elapsed() < Duration::from_secs(500),
                    "expected {count} sleeping"
                );
                std::thread::sleep(Duration::from_millis(50));
            }
        };
        await_sleepers(1);
        project.sh(&format!("kill -s {signal} {}", build.id()));
        build.wait().unwrap();
        await_sleepers(0);
    }
}

const PATCH: &str = "--- a/text\n+++ b/text\n@@ -1,2 +1,2 @@\n-one\n+ONE\n two\n@@ -8,2 +8,2 @@\n eight\n-nine\n+NINE\n";
const TEXT: &str = "one\ntwo\nthree\nfour\nfive\nsix\nseven\neight\nnine\n";

#[test]
fn a_git_commit_is_patched_and_a_patch_that_fails_stops_the_build_before_any_compile() {
    let project = with_command("true");
    project.write("../upstream/text", TEXT);
    let commit = project.sh("git init -q; cd ../upstream; git init -q; git add .; git commit -qm one; git rev-parse HEAD; echo later > text; git commit -qam two");
    project.write("patches/1.patch", PATCH);
    let tables = format!(
        "[command.first]\ninputs = [\"src\"]\nrun = 'touch $OUT/first'\n[[files]]\nstep = \"first\"\nto = \"/app\"\n\
         [source.make]\ngit = \"../upstream\"\ncommit = \"{commit}\"\npatches = [\"patches/*.patch\"]\n[[files]]\nstep = \"make\"\nto = \"/app\"\n"
    );
    project.write("payloads/app.toml", tables);
    project.write("patches/2.patch", PATCH.replace("-one\n+ONE", "-ONE\n+One"));
    let failed = project
        .try_sh(BUILD)
        .expect(2, &["patches/2.patch does not apply", "hunk #2"]);
    assert!(!failed.stderr.contains("command.first: running"));

    project.sh("rm patches/2.patch");
    assert_eq!(
        built_file(&project, "cpu", "text"),
        TEXT.replace("one", "ONE")
            .replace("nine", "NINE")
            .trim_end()
    );
    let patched = project.digest(BUILD);
    project.replace("patches/1.patch", "+NINE", "+Nine");
    project
        .try_sh(&format!("dunnage diff {patched} {}", project.digest(BUILD)))
        .expect(1, &["patches/1.patch"]);
}

/// Serves `../www` on loopback.
struct Server(std::process::Child, String);

impl Server {
    fn start(project: &Project) -> Self {
        let mut python = project.shell(
            "exec python3 -u -m http.server --bind 127.0.0.1 --directory ../www 0 2>/dev/null",
        );
        let mut child = python.stdout(std::process::Stdio::piped()).spawn().unwrap();
        let line = std::io::BufRead::lines(std::io::BufReader::new(child.stdout.take().unwrap()))
            .next()
            .unwrap()
            .unwrap();
        Self(child, line.split(['(', ')']).nth(1).unwrap().into())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and(self.0.wait()).unwrap();
    }
}

#[test]
fn archives_are_pinned_verified_and_then_not_needed() {
    let project = Project::new();
    project.write("../www/top/text", TEXT);
    project.write("../www/top/LICENSE", "terms");
    project.sh("cd ../www; for kind in gz xz bz2; do python3 -m tarfile -c a.tar.$kind top; done; python3 -m zipfile -c a.whl top
        cp a.tar.xz data.tar.xz; echo 2.0 > debian-binary; ar rc a.deb debian-binary data.tar.xz");
    let server = Server::start(&project);
    let files = ["a.tar.gz", "a.tar.xz", "a.tar.bz2", "a.whl", "a.deb"];
    let source = |(number, file)| {
        format!(
            "[source.s{number}]\nurl = \"{}{file}\"\nsubfolder = \"top\"\n[[files]]\nstep = \"s{number}\"\nto = \"/app/{number}\"\n",
            server.1
        )
    };
    project.write("images/app.toml", "name = \"app\"\npayloads = [\"app\"]\n");
    project.write(
        "payloads/app.toml",
        files.iter().enumerate().map(source).collect::<String>(),
    );
    project.try_sh(BUILD).expect(2, &["not pinned"]);
    project.sh("DUNNAGE_CACHE=../locker dunnage lock; cd ../www; cp a.deb whole.deb");

    project
        .try_sh(&format!(
            "printf X | dd of=../www/a.deb seek=100 bs=1 conv=notrunc; {BUILD}"
        ))
        .expect(2, &["a.deb", "digest mismatch"]);
    assert_ne!(
        project
            .try_sh(&format!(
                "head -c 100 ../www/whole.deb > ../www/a.deb; {BUILD}"
            ))
            .status,
        0
    );
    project.sh(&format!(
        "cp ../www/whole.deb ../www/a.deb; {BUILD}; dunnage cache verify"
    ));
    drop(server);
    project.replace(
        "payloads/app.toml",
        "subfolder",
        "license = \"MIT\"\nsubfolder",
    );
    (0..files.len()).for_each(|number| {
        assert_eq!(
            built_file(&project, "cpu", &format!("{number}/text")),
            TEXT.trim_end()
        )
    });
    assert_eq!(
        project.sh("tar -xzOf ../out.tgz usr/share/licenses/s3/LICENSE"),
        "terms"
    );

    project.replace(
        "payloads/app.toml",
        "[source.s0]",
        &format!("[source.s0]\nsha256 = \"{}\"", "0".repeat(64)),
    );
    project.try_sh(BUILD).expect(2, &["not pinned"]);
}

#[test]
fn a_vendor_library_comes_with_its_closure_its_links_and_only_the_wanted_data() {
    let project = Project::new();
    project.write("images/app.toml", "name = \"app\"\npayloads = [\"app\"]\n");
    let rule = "[[files]]\nfrom = \"vendor/lib/librocblas.so.4\"\nto = \"/app\"\nclosure = true\nprune = true\n";
    project.write("payloads/app.toml", rule);
    project.sh(r#"mkdir -p vendor/lib/rocblas/library; cd vendor/lib
        library() { name=$1; shift; echo "int in_$$_${#name};" | cc -x c - -x none -shared -nostdlib -Wl,--no-as-needed,-rpath,'$ORIGIN',-soname,$name -o $name.0 "$@"; ln -s $name.0 $name; }
        library libdeep.so.1; library libhelper.so.2 libdeep.so.1; library librocblas.so.4 libhelper.so.2; library libunrelated.so.1
        for gfx in gfx1100 gfx1151; do head -c 5000 /dev/zero > rocblas/library/TensileLibrary_lazy_$gfx.dat; echo > rocblas/library/TensileLibrary_Type_HH_$gfx.co; done"#);
    project
        .try_sh("dunnage payload --arch gfx1151 --out ../out.tgz")
        .expect(0, &["left out 2 files for other GPUs, which saves 5.00 kB"]);
    let listed = project.sh("tar -tzf ../out.tgz | grep -v '/$' | sed 's,.*/,,' | tr '\n' ' '");
    let libraries = "libdeep.so.1 libdeep.so.1.0 libhelper.so.2 libhelper.so.2.0 librocblas.so.4 librocblas.so.4.0";
    assert_eq!(
        listed,
        format!("{libraries} TensileLibrary_Type_HH_gfx1151.co TensileLibrary_lazy_gfx1151.dat")
    );
}

#[test]
fn init_gives_a_running_image_of_cargo_new() {
    let project = Project::with_toolchains();
    project.sh("cargo init --quiet --name hello --vcs none; mkdir tests; touch tests/later.rs");
    project.write(
        "src/main.rs",
        format!(
            "// {}\nfn main() {{ print!(\"{{}}\", include_str!(\"../greeting.md\")); }}",
            unique()
        ),
    );
    project.write("greeting.md", "Hello, world!");
    project.sh(&format!("dunnage init; {BUILD}"));
    project
        .try_sh("dunnage init")
        .expect(2, &["exists already"]);
    project.write(
        "build.rs",
        r#"fn main() { println!("cargo::rerun-if-changed={}", "data"); }"#,
    );
    project
        .try_sh(&format!("mkdir data; touch data/one; {BUILD}"))
        .expect(2, &["reads `data`, which is not an input"]);
    project.replace("build.rs", r#"{}", "data""#, r#"data""#);
    project
        .try_sh(&format!("{BUILD}; touch data/two; {BUILD}"))
        .expect(0, &["as data/two changed"]);
    assert!(
        !project
            .try_sh(&format!(
                "echo x > README.md; echo x > tests/more.rs; VERSION=2 {BUILD}"
            ))
            .expect(0, &[])
            .stderr
            .contains("running")
    );
    if have_docker() {
        let name = project.json(BUILD)["name"].as_str().unwrap().to_owned();
        assert_eq!(project.sh(&format!("dunnage copy {name} docker-daemon:{name} >&2; docker run --rm --network none {name}; docker rmi {name} >&2")), "Hello, world!");
    }
}

#[test]
fn a_path_dependency_outside_the_workspace_is_reproducible() {
    let project = Project::with_toolchains();
    project.sh(
        "cargo init --quiet --name hello --vcs none; cargo new --quiet --lib --vcs none common",
    );
    project.write(
        "Cargo.toml",
        "[package]\nname = 'hello'\nedition = '2024'\n",
    );
    project.sh("dunnage init; mkdir app; mv Cargo.toml src app");
    project.append(
        "app/Cargo.toml",
        "[dependencies]\ncommon.path = '../common'\n",
    );
    project.write("app/src/main.rs", "fn main() { common::greet() }");
    project.write(
        "common/src/lib.rs",
        r#"include!(concat!(env!("OUT_DIR"), "/made.rs"));"#,
    );
    let made = "pub fn greet() { std::env::args().next().unwrap(); }";
    project.write(
        "common/build.rs",
        format!(r#"fn main() {{ std::fs::write(std::env::var("OUT_DIR").unwrap() + "/made.rs", "{made}").unwrap() }}"#),
    );
    project.sh(r#"sed -i '/^\[cargo\./a manifest = "app/Cargo.toml"' payloads/*.toml; cd app; cargo generate-lockfile --quiet"#);
    project
        .try_sh(&format!("{BUILD} --repro"))
        .expect(0, &["has the same digest"]);
}

#[test]
fn a_go_step_follows_imports_and_embedded_files() {
    let project = Project::with_toolchains();
    project.write("go.mod", "module example.com/tool\n\ngo 1.26\n");
    project.write(
        "cmd/tool/main.go",
        format!(
            "package main\n\n// {}\nvar version string\n\nfunc main() {{ print(version) }}\n",
            unique()
        ),
    );
    project.write(
        "target/extra.go",
        "package extra\n\nimport _ \"embed\"\n\n//go:embed words\nvar Words string\n",
    );
    project.write("target/words", "first");
    let run = "VERSION=7 dunnage payload --arch cpu --out ../out.tgz >/dev/null; tar -C .. -xzf ../out.tgz; ../bin/tool 2>&1";
    assert_eq!(project.sh(&format!("dunnage init >&2; {run}")), "7");
    assert!(
        !project
            .try_sh(&format!(
                "echo 'package main' > cmd/tool/main_test.go; printf second > target/words; {run}"
            ))
            .stderr
            .contains("running")
    );
    project.write(
        "cmd/tool/more.go",
        "package main\n\nimport \"example.com/tool/target\"\n\nfunc init() { print(extra.Words) }\n",
    );
    assert_eq!(project.sh(run), "second7");
    assert_eq!(
        project.sh(&format!("printf third > target/words; {run}")),
        "third7"
    );
    project.write(
        "target/new.go",
        "package extra\n\nfunc init() { Words = \"new\" }\n",
    );
    assert_eq!(project.sh(run), "new7");
}

#[test]
fn a_crate_that_bundles_the_library_of_a_step_is_built_again_with_it() {
    let library = "[command.library]\ninputs = [\"src/answer.c\"]\nrun = 'cc -fPIC -c src/answer.c; ar rc $OUT/libanswer.a answer.o'";
    let project = with_step(&format!(
        "host_libraries = [\"libc.so.6\", \"libgcc_s.so.1\"]\n{library}\n[cargo.make]\nuses = [\"library\"]\nenv.ANSWER = \"{{deps}}/library\""
    ));
    project.write(
        "../sys/Cargo.toml",
        "[package]\nname = \"answer-sys\"\nedition = \"2024\"\n",
    );
    project.write(
        "../sys/src/lib.rs",
        "unsafe extern \"C\" { pub safe fn answer() -> i32; }",
    );
    let script = r#"fn main() { println!("cargo::rerun-if-env-changed=ANSWER\ncargo::rustc-link-search={}\ncargo::rustc-link-lib=static=answer", env!("ANSWER")); }"#;
    project.write("../sys/build.rs", script);
    let dependency = format!(
        "answer-sys.git = \"file://{}\"",
        project.outside("sys").display()
    );
    project.write(
        "Cargo.toml",
        format!("[package]\nname = \"app\"\nedition = \"2024\"\n[dependencies]\n{dependency}\n"),
    );
    project.write(
        "src/main.rs",
        "fn main() { print!(\"{}\", answer_sys::answer()); }",
    );
    project
        .sh("(cd ../sys; git init -q; git add .; git commit -qm one); CARGO_HOME=$(realpath ../home) cargo generate-lockfile");
    for answer in ["1", "2"] {
        project.write(
            "src/answer.c",
            format!("int answer() {{ return {answer}; }}"),
        );
        let run = "CARGO_HOME=$(realpath ../home) dunnage payload --arch cpu --out ../out.tgz >&2; tar -C .. -xzf ../out.tgz; ../app/app";
        assert_eq!(project.sh(run), answer);
    }
}

//! `cargo` steps.

use crate::shared_engine::{Turn, have_docker};
use crate::steps::{BUILD, PACK, assert_no_step_runs, run_built, with_step};
use crate::support::{Project, unique};

pub const HOST_LIBRARIES: &str = "host_libraries = ['libc.so.6', 'libgcc_s.so.1']";

fn manifest(package: &str) -> String {
    format!("[package]\nname = '{package}'\nedition = '2024'\n")
}

#[test]
fn init_gives_a_running_image_of_cargo_new() {
    let project = Project::with_toolchains();
    project.sh("cargo init --quiet --name hello --vcs none; mkdir tests; touch tests/later.rs");
    let main = r#"fn main() { print!("{}", include_str!("../greeting.md")); }"#;
    project.write("src/main.rs", format!("{main} // {}", unique()));
    project.write("greeting.md", "Hello, world!");
    project.sh(&format!("dunnage init; {BUILD}"));
    project
        .try_sh("dunnage init")
        .expect(2, &["exists already"]);

    // A name that is put together at run time cannot be found in the script.
    let script = r#"fn main() { println!("cargo::rerun-if-changed={}{}", "da", "ta"); }"#;
    project.write("build.rs", script);
    project.write("data/one", "");
    project
        .try_sh(BUILD)
        .expect(2, &["reads `data`, which is not an input"]);
    project.replace("build.rs", r#"{}{}", "da", "ta""#, r#"data""#);
    project
        .try_sh(&format!("{BUILD}; touch data/two; {BUILD}"))
        .expect(0, &["as data/two changed"]);

    project.write("README.md", "x");
    project.write("tests/more.rs", "x");
    assert_no_step_runs(&project, &format!("VERSION=2 {BUILD}"));

    if have_docker() {
        let _turn = Turn::take();
        let name = project.json(BUILD)["name"].as_str().unwrap().to_owned();
        let printed = project.sh(&format!(
            "dunnage copy {name} docker-daemon:{name} >&2
            docker run --rm --network none {name}
            docker rmi {name} >&2"
        ));
        assert_eq!(printed, "Hello, world!");
    }
}

#[test]
fn a_build_script_can_run_the_compiler() {
    let project = with_step(&format!("{HOST_LIBRARIES}\n[cargo.make]"));
    project.write("Cargo.toml", manifest("hello"));
    project.write("src/main.rs", format!("fn main() {{}} // {}", unique()));
    let script = r#"fn main() {
        let mut rustc = std::process::Command::new(std::env::var("RUSTC").unwrap());
        assert!(rustc.arg("--version").status().unwrap().success());
    }"#;
    project.write("build.rs", script);
    project.sh("cargo generate-lockfile --quiet");
    project.try_sh(BUILD).expect(0, &["cargo.make"]);
}

#[test]
fn a_path_dependency_outside_the_workspace_is_reproducible() {
    let project = Project::with_toolchains();
    project.sh("cargo init --quiet --name hello --vcs none
        cargo new --quiet --lib --vcs none common");
    project.write("Cargo.toml", manifest("hello"));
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
    let script = r#"fn main() {
        let made = "pub fn greet() { std::env::args().next().unwrap(); }";
        std::fs::write(std::env::var("OUT_DIR").unwrap() + "/made.rs", made).unwrap()
    }"#;
    project.write("common/build.rs", script);
    project.sh(
        r#"sed -i '/^\[cargo\./a manifest = "app/Cargo.toml"' payloads/*.toml
        cd app; cargo generate-lockfile --quiet"#,
    );
    project
        .try_sh(&format!("{BUILD} --repro"))
        .expect(0, &["has the same digest"]);
}

#[test]
fn a_crate_that_bundles_the_library_of_a_step_is_built_again_with_it() {
    let project = with_step(&format!(
        "{HOST_LIBRARIES}
        [command.library]
        inputs = ['src/answer.c']
        run = 'cc -fPIC -c src/answer.c; ar rc $OUT/libanswer.a answer.o'
        [cargo.make]
        uses = ['library']
        env.ANSWER = '{{deps}}/library'"
    ));
    project.write(
        "../sys/src/lib.rs",
        r#"unsafe extern "C" { pub safe fn answer() -> i32; }"#,
    );
    let script = r#"fn main() {
        println!("cargo::rerun-if-env-changed=ANSWER");
        println!("cargo::rustc-link-search={}", env!("ANSWER"));
        println!("cargo::rustc-link-lib=static=answer");
    }"#;
    project.write("../sys/build.rs", script);
    let run = print_answer_of_git_dependency(&project);

    for answer in ["1", "2"] {
        project.write(
            "src/answer.c",
            format!("int answer() {{ return {answer}; }}"),
        );
        assert_eq!(project.sh(&run), answer);
    }
}

#[test]
fn a_crate_that_includes_a_file_of_the_project_is_built_again_with_it() {
    let project = with_step(&format!("{HOST_LIBRARIES}\n[cargo.make]"));
    project.write(
        ".cargo/config.toml",
        "env.ANSWER = { value = 'src/answer.rs', relative = true }",
    );
    project.write(
        "../sys/src/lib.rs",
        r#"pub fn answer() -> i32 { include!(env!("ANSWER")) }"#,
    );
    let run = print_answer_of_git_dependency(&project);
    for answer in ["1", "2"] {
        project.write("src/answer.rs", answer);
        assert_eq!(project.sh(&run), answer);
    }
}

#[test]
fn adding_an_input_compiles_no_dependency_again() {
    let project = with_step(&format!("{HOST_LIBRARIES}\n[cargo.make]\ninputs = []"));
    // Each compile of this crate gives another answer.
    let script = r#"fn main() {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap();
        println!("cargo::rustc-env=NOW={now:?}");
    }"#;
    project.write("../sys/build.rs", script);
    project.write(
        "../sys/src/lib.rs",
        r#"pub fn answer() -> &'static str { env!("NOW") }"#,
    );
    let run = print_answer_of_git_dependency(&project);
    let first = project.sh(&run);

    project.write("protocol/api.proto", unique());
    project.replace("payloads/app.toml", "[]", "['protocol']");
    let second = project.try_sh(&run).expect(0, &["running"]);
    assert_eq!(second.stdout, first);
}

/// A project whose step builds the package in `app`, which prints the variable `SAID` of its build.
fn with_package() -> Project {
    let project = with_step(&format!(
        "{HOST_LIBRARIES}\n[cargo.make]\nmanifest = 'app/Cargo.toml'\ninputs = ['src']"
    ));
    project.write("app/Cargo.toml", manifest("app"));
    let main = r#"fn main() { print!("{}", option_env!("SAID").unwrap_or("nothing")) }"#;
    project.write("app/src/main.rs", main);
    project.sh("cd app; cargo generate-lockfile --quiet");
    project
}

#[test]
fn a_build_script_finds_all_that_it_would_under_plain_cargo() {
    let project = with_package();
    let script = r#"fn main() {
        let mut said = String::new();
        for folder in ["src/prompts", "assets"] {
            for file in std::fs::read_dir(folder).into_iter().flatten().flatten() {
                said += &std::fs::read_to_string(file.path()).unwrap();
            }
        }
        println!("cargo::rustc-env=SAID={said}");
    }"#;
    project.write("app/build.rs", script);
    project.write("app/src/prompts/system.md", "a");
    project.write("app/src/prompts/.hidden", "a");
    assert_eq!(run_built(&project, "app/app"), "aa");
    project.write("app/assets/new.md", "b");
    assert_eq!(run_built(&project, "app/app"), "aab");

    project.write("app/README.md", "words");
    project.write("app/src/.main.rs.swp", "litter");
    assert_no_step_runs(&project, PACK);
}

#[test]
fn cargo_settings_above_the_workspace_are_honoured_or_named() {
    let project = with_package();
    assert_eq!(run_built(&project, "app/app"), "nothing");
    project.write(".cargo/config.toml", "alias.x = 'run'\n");
    assert_no_step_runs(&project, PACK);

    project.append(".cargo/config.toml", "env.SAID = 'above'\n");
    assert_eq!(run_built(&project, "app/app"), "above");
    project.write("app/.cargo/config.toml", "env.SAID = 'nearer'\n");
    assert_eq!(run_built(&project, "app/app"), "nearer");

    project.write(
        "app/.cargo/config.toml",
        "build.target = 'x86_64-unknown-linux-musl'\n",
    );
    project
        .try_sh(BUILD)
        .expect(2, &["app/.cargo/config.toml sets `build.target`"]);
    project.sh("rm -r app/.cargo; mv .cargo ..");
    project
        .try_sh(BUILD)
        .expect(2, &[".cargo/config.toml, which is outside the project"]);
}

#[test]
fn an_edit_to_a_vendored_crate_reaches_the_program() {
    let project = with_step(&format!("{HOST_LIBRARIES}\n[cargo.make]"));
    project.write(
        "Cargo.toml",
        manifest("app") + "[dependencies]\nanswer = '1'\n",
    );
    project.write(
        "src/main.rs",
        r#"fn main() { print!("{}", answer::ANSWER) }"#,
    );
    project.write(
        ".cargo/config.toml",
        "source.crates-io.replace-with = 'ours'\nsource.ours.directory = 'vendor'\n",
    );
    let checksums = format!(r#"{{"files": {{}}, "package": "{}"}}"#, "0".repeat(64));
    project.write("vendor/answer/.cargo-checksum.json", checksums);
    project.write(
        "vendor/answer/Cargo.toml",
        manifest("answer") + "version = '1.0.0'\n",
    );
    for answer in ["1", "2"] {
        project.write(
            "vendor/answer/src/lib.rs",
            format!("pub const ANSWER: i32 = {answer};"),
        );
        project.sh("cargo generate-lockfile --quiet");
        assert_eq!(run_built(&project, "app/app"), answer);
    }
}

/// Makes the project a program that prints `answer()` of the crate in `../sys`, which it takes from
/// git. Returns a script that builds and runs it.
fn print_answer_of_git_dependency(project: &Project) -> String {
    const OWN_HOME: &str = "export CARGO_HOME=$(realpath ../home)";
    let url = format!("file://{}", project.outside("sys").display());
    let dependencies = format!("[dependencies]\nanswer-sys.git = '{url}'\n");
    project.write("../sys/Cargo.toml", manifest("answer-sys"));
    project.write("Cargo.toml", manifest("app") + &dependencies);
    project.write(
        "src/main.rs",
        r#"fn main() { print!("{}", answer_sys::answer()); }"#,
    );
    project.sh("cd ../sys; git init -q; git add .; git commit -qm one");
    project.sh(&format!("{OWN_HOME}; cargo generate-lockfile"));
    format!("{OWN_HOME}; {PACK}; tar -C .. -xzf ../out.tgz; ../app/app")
}

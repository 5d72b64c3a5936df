//! `cargo` steps.

use crate::steps::{BUILD, PACK, assert_no_step_runs, with_step};
use crate::support::{Project, have_docker, unique};

const HOST_LIBRARIES: &str = "host_libraries = ['libc.so.6', 'libgcc_s.so.1']";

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

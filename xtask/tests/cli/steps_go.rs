//! `go` steps.

use crate::steps::{BUILD, PACK, assert_no_step_runs, run_built, with_step};
use crate::support::{Project, unique};

#[test]
fn a_go_step_follows_imports_and_embedded_files() {
    let project = Project::with_toolchains();
    project.write("go.mod", "module example.com/tool\n\ngo 1.26\n");
    let main = "package main\nvar version string\nfunc main() { print(version) }";
    project.write("cmd/tool/main.go", format!("{main} // {}", unique()));
    project.write(
        "target/extra.go",
        "package extra\nimport _ \"embed\"\n//go:embed words\nvar Words string\n",
    );
    project.write("target/words", "first");
    project.sh("dunnage init");
    let run = format!("VERSION=7 {PACK}; tar -C .. -xzf ../out.tgz; ../bin/tool 2>&1");
    assert_eq!(project.sh(&run), "7");

    project.write("cmd/tool/main_test.go", "package main");
    project.write("target/words", "second");
    assert_no_step_runs(&project, &run);

    project.write(
        "cmd/tool/more.go",
        "package main\nimport \"example.com/tool/target\"\nfunc init() { print(extra.Words) }\n",
    );
    assert_eq!(project.sh(&run), "second7");
    project.write("target/words", "third");
    assert_eq!(project.sh(&run), "third7");
    project.write(
        "target/new.go",
        "package extra\nfunc init() { Words = \"new\" }\n",
    );
    assert_eq!(project.sh(&run), "new7");
}

#[test]
fn cgo_sees_an_edit_to_a_file_that_it_includes_from_elsewhere() {
    let project =
        with_step("host_libraries = ['libc.so.6']\n[go.make]\ncgo = true\ninputs = ['src']");
    project.write("go.mod", "module example.com/app\n");
    let main = r#"package main
        // #include "src/answer.c"
        import "C"
        func main() { print(C.answer()) }"#;
    project.write("main.go", main);
    for answer in ["2", "3"] {
        project.write(
            "src/answer.c",
            format!("static int answer() {{ return {answer}; }}"),
        );
        assert_eq!(run_built(&project, "app/make"), answer);
    }
}

/// A project whose step builds the module in `app`, which prints `value`.
fn with_module(keys: &str) -> Project {
    let project = with_step(&format!(
        "[go.make]\nmodule = 'app'\ninputs = ['src']\n{keys}"
    ));
    project.write("app/go.mod", "module example.com/app\ngo 1.26\n");
    project.write(
        "app/main.go",
        "package main\nvar value = 0\nfunc main() { print(value) }",
    );
    project
}

#[test]
fn a_go_workspace_is_honoured_or_named() {
    let project = with_module("");
    project.append(
        "app/go.mod",
        "require example.com/lib v0.0.0\nreplace example.com/lib => ../old\n",
    );
    project.write(
        "app/more.go",
        "package main\nimport \"example.com/lib\"\nfunc init() { value = lib.Value }",
    );
    for (folder, value) in [("old", 1), ("new", 2)] {
        project.write(&format!("{folder}/go.mod"), "module example.com/lib\n");
        project.write(
            &format!("{folder}/lib.go"),
            format!("package lib\nconst Value = {value}"),
        );
    }
    project.write("unused/go.mod", "module example.com/unused\n");
    assert_eq!(run_built(&project, "app/make"), "1");
    project.write("go.work", "go 1.26\nuse (\n./app\n./new\n./unused\n)\n");
    assert_eq!(run_built(&project, "app/make"), "2");

    project.sh("mv go.work ..");
    project
        .try_sh(BUILD)
        .expect(2, &["go.work is outside the project"]);
    project.replace(
        "payloads/app.toml",
        "module =",
        "env.GOWORK = 'off'\nmodule =",
    );
    assert_eq!(run_built(&project, "app/make"), "1");
}

#[test]
fn a_variable_that_chooses_go_files_is_honoured() {
    let project = with_module("env.GOAMD64 = 'v2'");
    project.write(
        "app/v2.go",
        "//go:build amd64.v2\npackage main\nfunc init() { value = 2 }",
    );
    assert_eq!(run_built(&project, "app/make"), "2");
}

#[test]
fn go_sees_an_edit_to_a_build_constraint_or_to_what_assembly_includes() {
    let project = with_module("");
    project.write(
        "app/one.go",
        "//go:build amd64\npackage main\nfunc init() { value = 1 }",
    );
    assert_eq!(run_built(&project, "app/make"), "1");
    project.replace("app/one.go", "amd64", "arm64");
    project.replace("payloads/app.toml", "['src']", "['src', 'app']");
    assert_eq!(run_built(&project, "app/make"), "0");

    project.write(
        "app/get.go",
        "package main\nfunc get() int\nfunc init() { value = get() }",
    );
    project.write(
        "app/get.s",
        "#include \"../src/value.h\"\nTEXT ·get(SB), 4, $0-8\nMOVQ $VALUE, ret+0(FP)\nRET\n",
    );
    for value in ["3", "4"] {
        project.write("src/value.h", format!("#define VALUE {value}\n"));
        assert_eq!(run_built(&project, "app/make"), value);
    }
}

#[test]
fn the_profile_of_a_go_program_is_an_input() {
    let project = with_module("");
    project.write("app/default.pgo", "not a profile");
    project.try_sh(BUILD).expect(3, &["profile"]);
}

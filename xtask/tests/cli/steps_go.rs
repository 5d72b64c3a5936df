//! `go` steps.

use crate::steps::{PACK, assert_no_step_runs, run_built, with_step};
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

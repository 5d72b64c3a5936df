//! `matrix` on what `gate` really records. The rules themselves are tested in `release`.

use serde_json::json;

use crate::support::Project;

/// The demo with two runs: `run.json` passed on version 1, and `later.json` failed on version 2.
fn demo_with_runs() -> Project {
    let project = Project::demo();
    for (file, version, started, status) in [
        ("run.json", "1", "20270101T000000", "PASS"),
        ("later.json", "2", "20270102T000000", "FAIL"),
    ] {
        let run = json!({
            "meta": {"platform": "cpu", "version": version, "started_utc": started},
            "results": [{"check": "answer", "status": status}, {"check": "done", "status": "PASS"}],
        });
        project.write(file, run.to_string());
    }
    let rules = "surfaces = ['gpu']
        last_check = 'done'
        columns = [{ title = 'Output', checks = ['answer'] }]";
    project.write("matrix.toml", rules);
    project.write(
        "README.md",
        "# Demo\n<!-- matrix:begin -->\n<!-- matrix:end -->\n",
    );
    project
}

#[test]
fn a_gate_record_fills_a_readme_and_check_sees_it_go_stale() {
    let project = demo_with_runs();
    project.sh("VERSION=1 dunnage image --arch cpu
        dunnage gate example/demo:1-cpu --run run.json --record gate.json");

    let update = "dunnage matrix --update README.md gate.json";
    project
        .try_sh(&format!("{update} --check"))
        .expect(1, &["README.md is stale"]);
    project
        .try_sh(&format!("{update}; {update} --check"))
        .expect(0, &["updated README.md", "README.md is current"]);
    let readme = project.read("README.md");
    assert!(
        readme.contains("| **gpu** | not run | — |\n| **cpu** | green | `1` |\n\n| gated for |"),
        "{readme}"
    );
    project
        .try_sh(&format!("{update} later.json --check"))
        .expect(1, &["| **cpu** | **FAIL** | `2` |"]);
    project
        .try_sh(&format!("{update} later.json --check --version 1"))
        .expect(0, &["left out: later.json was measured on 2"]);
    assert_eq!(project.read("README.md"), readme);
}

#[test]
fn the_rules_of_a_project_apply_only_within_it() {
    let project = demo_with_runs();
    let within = project.json("cd images; dunnage matrix ../later.json");
    assert_eq!(within["rows"][1]["cells"], json!(["FAIL"]));
    let outside = project.json("cd ..; dunnage matrix project/later.json");
    assert_eq!(outside["columns"], json!(["answer", "done"]));
}

#[test]
fn a_file_that_is_no_run_is_refused() {
    let project = demo_with_runs();
    project
        .try_sh("dunnage matrix README.md")
        .expect(2, &["README.md: not a run or a gate record"]);
}

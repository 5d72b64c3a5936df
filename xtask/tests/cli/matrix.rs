//! `matrix` on what `gate` really records. The rules themselves are tested in `dunnage-build`.

use serde_json::json;

use crate::support::Project;

#[test]
fn a_gate_record_fills_a_readme_and_check_sees_it_go_stale() {
    let project = Project::demo();
    let write_run = |file: &str, version: &str, day: u32, status: &str| {
        let meta = json!({"platform": "cpu", "version": version, "started_utc": format!("2027010{day}T000000")});
        let results =
            json!([{"check": "answer", "status": status}, {"check": "done", "status": "PASS"}]);
        project.write(file, json!({"meta": meta, "results": results}).to_string());
    };
    write_run("run.json", "1", 1, "PASS");
    write_run("later.json", "2", 2, "FAIL");
    project.write(
        "matrix.toml",
        "surfaces = ['gpu']\nlast_check = 'done'\ncolumns = [{ title = 'Output', checks = ['answer'] }]",
    );
    project.write(
        "README.md",
        "# Demo\n<!-- matrix:begin -->\n<!-- matrix:end -->\n",
    );
    project.sh("VERSION=1 dunnage image --arch cpu; dunnage gate example/demo:1-cpu --run run.json --record gate.json");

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

    assert_eq!(
        project.json("cd images; dunnage matrix ../later.json")["rows"][1]["cells"],
        json!(["FAIL"])
    );
    assert_eq!(
        project.json("cd ..; dunnage matrix project/later.json")["columns"],
        json!(["answer", "done"])
    );
    project
        .try_sh("dunnage matrix README.md")
        .expect(2, &["README.md: not a run or a gate record"]);
}

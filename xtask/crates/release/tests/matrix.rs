//! The release matrix, under this repository's `matrix.toml`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use dunnage_oci::Statement;
use dunnage_release::matrix::{Block, Freshness, Matrix, Records};
use dunnage_release::runs::{Rules, Run};
use dunnage_store::{Digest, Fault};
use serde_json::{Value, json};
use tempfile::TempDir;

const STAMP: &str = "1.2.0-fork-0-gabc1234";
/// The last check of a run that finished.
const END: &str = "endpoint_exclusive PASS";

/// A run from results written `CHECK[/ARCH] STATUS [SUMMARY]`.
fn run(platform: &str, day: u32, results: &[&str]) -> Value {
    let result = |text: &&str| {
        let words: Vec<_> = text.splitn(3, ' ').collect();
        let mut name = words[0].split('/');
        json!({
            "check": name.next(),
            "arch": name.next(),
            "status": words[1],
            "summary": words.get(2),
        })
    };
    let results: Vec<_> = results.iter().map(result).collect();
    let started = format!("202601{day:02}T120000");
    let meta = json!({"platform": platform, "version": STAMP, "started_utc": started});
    json!({"meta": meta, "results": results, "summary": {}})
}

fn with_meta(mut run: Value, key: &str, value: impl Into<Value>) -> Value {
    run["meta"][key] = value.into();
    run
}

fn rules() -> Rules {
    let this_crate = Path::new(env!("CARGO_MANIFEST_DIR"));
    let repository = this_crate.ancestors().nth(3).unwrap();
    Rules::load(repository).unwrap()
}

fn saved(bytes: impl AsRef<[u8]>) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("matrix.toml");
    fs::write(&file, bytes).unwrap();
    (folder, file)
}

/// Also checks that the order of the files does not matter.
fn matrix_of(rules: &Rules, documents: &[Value], versions: &[&str]) -> Matrix {
    let saved: Vec<_> = documents
        .iter()
        .map(|document| saved(document.to_string()))
        .collect();
    let files = saved.iter().map(|(_, file)| file);
    let versions: Vec<_> = versions.iter().map(|version| version.to_string()).collect();
    let matrix = Matrix::new(rules, Records::read(files.clone()).unwrap(), &versions);
    assert_eq!(
        matrix.to_string(),
        Matrix::new(rules, Records::read(files.rev()).unwrap(), &versions).to_string()
    );
    matrix
}

fn matrix(documents: &[Value]) -> Matrix {
    matrix_of(&rules(), documents, &[])
}

fn cell(matrix: &Matrix, column: &str) -> String {
    let position = matrix.columns.iter().position(|title| title == column);
    matrix.rows[0].cells[position.unwrap()].to_string()
}

#[test]
fn the_table_has_every_surface_in_order_and_absence_is_never_green() {
    let cuda = run(
        "cuda",
        1,
        &[
            "version PASS",
            "metal_tensor_host SKIP does not apply on cuda",
            "poison_probe SKIP",
            END,
        ],
    );
    let rocm = run(
        "rocm",
        1,
        &[
            "token_ladder/a PASS",
            "token_ladder/b FAIL",
            "pinned_budget PASS",
            END,
        ],
    );
    let absent = |surface| format!("| **{surface}** |{} — |", " not run |".repeat(8));
    let expected = [
        "| surface | Build identity | M5 tensor path | Image size ladder \
         | Pinned image budget | thinking on/off | Output quality | fp16 overflow canary \
         | Runner isolation | measured on |",
        "|---|---|---|---|---|---|---|---|---|---|",
        "| **cuda** | green | n/a | not run | not run | not run | not run | skipped \
         | green | `1.2.0-fork-0-gabc1234` |",
        &absent("mlx-cuda"),
        &absent("mlx-metal"),
        &absent("apple-silicon-mlx"),
        "| **rocm7** | not run | not run | **FAIL** | green | not run | not run | not run \
         | green | `1.2.0-fork-0-gabc1234` |",
        &absent("rocm10"),
        &absent("cpu"),
        "| **arc** | not run | not run | not run | not run | not run | not run | not run \
         | green | `1.2.0-fork-0-gabc1234` |",
        "",
        "- **rocm7**: the run of 2026-01-01T12:00:00Z did not pass `token_ladder (b)` (FAIL).",
    ];
    let table = matrix(&[run("arc", 1, &[END]), rocm, cuda]).to_string();
    assert_eq!(table.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn a_cell_is_its_weakest_check() {
    let weakest_first = [
        ("FAIL", "FAIL"),
        ("ERROR", "ERROR"),
        ("CONTENTION", "contended"),
        ("NEEDS_BASELINE", "no baseline"),
        ("SKIP", "skipped"),
        ("PASS", "green"),
        ("SKIP it does not apply here", "n/a"),
    ];
    for (first, (one, _)) in weakest_first.iter().enumerate() {
        for (second, (other, _)) in weakest_first.iter().enumerate() {
            let version = format!("version {one}");
            let image_tag = format!("image_tag {other}");
            let matrix = matrix(&[run("cuda", 1, &[&version, &image_tag, END])]);
            let (_, weakest) = weakest_first[first.min(second)];
            assert_eq!(cell(&matrix, "Build identity"), weakest, "{one}, {other}");
        }
    }
}

#[test]
fn a_failure_in_no_column_gets_one() {
    let matrix_with = |result| matrix(&[run("cuda", 1, &[result, "aspect_ladder PASS", END])]);
    assert_eq!(matrix_with("toolchain_pin SKIP").columns.len(), 8);

    let matrix = matrix_with("toolchain_pin FAIL");
    assert_eq!(cell(&matrix, "Other checks"), "FAIL");
    assert!(matrix.rows[0].notes[0].contains("`toolchain_pin` (FAIL)"));
}

#[test]
fn a_run_that_was_killed_at_any_point_shows_no_green_and_says_what_it_replaces() {
    let results = [
        "version PASS",
        "token_ladder/a PASS",
        "think_format/a FAIL",
        "token_ladder/b PASS",
        END,
    ];
    for length in 0..results.len() {
        let matrix = matrix(&[
            run("cuda", 1, &["version PASS", END]),
            run("cuda", 2, &results[..length]),
        ]);
        let text = matrix.to_string();
        assert!(!text.contains("green"), "{text}");
        assert!(text.contains("was cut short"), "{text}");
        assert!(
            text.contains(
                "replaces the run of 2026-01-01T12:00:00Z, but lacks `endpoint_exclusive`"
            ),
            "{text}"
        );
        assert_eq!(
            cell(&matrix, "Image size ladder"),
            if length > 1 { "cut short" } else { "not run" }
        );
        assert_eq!(
            cell(&matrix, "thinking on/off"),
            if length > 2 { "FAIL" } else { "not run" }
        );
    }
}

#[test]
fn a_failure_stands_until_it_is_measured_again_or_the_version_changes() {
    let failed = run(
        "cuda",
        1,
        &["token_ladder/a PASS", "token_ladder/b FAIL", END],
    );
    let after = |later: Value| {
        let matrix = matrix(&[failed.clone(), later]);
        (
            cell(&matrix, "Image size ladder"),
            matrix.rows[0].notes.join("\n"),
        )
    };
    let narrower = run("cuda", 2, &["token_ladder/a PASS", END]);
    for later in [
        narrower.clone(),
        run("cuda", 2, &["token_ladder/b SKIP does not apply", END]),
    ] {
        let (cell, notes) = after(later);
        assert_eq!(cell, "FAIL", "{notes}");
        assert!(notes.contains("no later run measured"), "{notes}");
    }
    let full = run(
        "cuda",
        2,
        &["token_ladder/a PASS", "token_ladder/b PASS", END],
    );
    let (cell, notes) = after(full.clone());
    assert_eq!(cell, "green", "{notes}");
    assert!(
        notes.contains("`token_ladder (b)` (FAIL), which passed in"),
        "{notes}"
    );

    let (cell, notes) = after(with_meta(full, "version", "1.3.0"));
    assert_eq!(cell, "green");
    assert_eq!(notes, "");

    let (cell, notes) = after(with_meta(narrower, "version", "1.3.0"));
    assert_eq!(cell, "green", "{notes}");
    assert!(notes.contains("but lacks `token_ladder (b)`"), "{notes}");
}

#[test]
fn a_failure_that_a_run_in_between_put_right_stays_put_right() {
    let matrix = matrix(&[
        run("cuda", 1, &["poison_probe FAIL", END]),
        run("cuda", 2, &["poison_probe PASS", END]),
        run("cuda", 3, &[END]),
    ]);
    assert_eq!(cell(&matrix, "fp16 overflow canary"), "not run");
}

#[test]
fn the_newest_run_wins_however_its_time_is_written() {
    let newest = |times: [&str; 2]| {
        let runs = times.map(|time| {
            let run = with_meta(run("cuda", 1, &[END]), "started_utc", time);
            with_meta(run, "version", time)
        });
        matrix(&runs).rows[0].version.clone().unwrap()
    };
    assert_eq!(
        newest(["2026-03-01T00:00:00.5Z", "20260201T000000"]),
        "2026-03-01T00:00:00.5Z"
    );
    assert_eq!(
        newest(["2026-03-01 00:00:00+00:00", "20260301T000001Z"]),
        "20260301T000001Z"
    );
}

#[test]
fn a_version_admits_its_own_tag_alone_unless_it_is_a_pattern() {
    // The notes of the run's row, if the run is admitted.
    let admitted = |stamp: &str, versions: &[&str]| {
        let run = with_meta(run("cuda", 1, &[END]), "version", stamp);
        let matrix = matrix_of(&rules(), &[run], versions);
        let row = &matrix.rows[0];
        if row.version.is_none() {
            assert_eq!(matrix.left_out.len(), 1);
            return None;
        }
        assert!(matrix.left_out.is_empty());
        Some(row.notes.join(""))
    };

    for version in ["1.2.0-fork", "v1.2.0-fork", STAMP] {
        assert_eq!(
            admitted(STAMP, &["0.9", version, "1.*"]),
            Some(String::new())
        );
    }
    for stamp in [
        "1.2.0-fork.1-0-gabc1234",
        "1.2.0-fork-17-gabc1234",
        "1.2.0-fork-0-gabc1234-dirty",
        "1.2.0-forked",
    ] {
        assert_eq!(admitted(stamp, &["1.2.0-fork"]), None, "{stamp}");
        assert!(
            admitted(stamp, &["1.2.0-fork*"])
                .unwrap()
                .contains("only because it matches `1.2.0-fork*`")
        );
    }
}

#[test]
fn an_aborted_run_is_shown_for_what_it_is() {
    let text = matrix(&[
        json!({"meta": {}}),
        json!({"meta": null, "results": [{"check": null}]}),
    ])
    .to_string();
    assert!(text.contains("| **unknown** |"), "{text}");
    assert!(text.contains("`unnamed` (ERROR)"), "{text}");
    assert!(!text.contains("green"), "{text}");

    let runs = [
        run("cuda", 1, &[END]),
        with_meta(run("cuda", 2, &["version ERROR"]), "version", Value::Null),
    ];
    assert_eq!(
        matrix_of(&rules(), &runs, &[STAMP]).rows[0].notes,
        ["a run that names no version is left out"]
    );
}

#[test]
fn a_record_keeps_no_free_text_and_gives_the_same_matrix() {
    let results = [
        "version PASS at /home/secret",
        "image_tag SKIP secret does not apply",
        "think_format/a CONTENTION",
        END,
    ];
    let mut whole = run("cuda", 1, &results);
    whole["meta"]["host"] = "secret".into();
    whole["meta"]["container"] = "secret".into();
    whole["results"][0]["diagnosis"] = "secret".into();
    let (_folder, file) = saved(format!("\u{feff}{whole:#}").replace('\n', "\r\n"));
    let read = Run::read(&file).unwrap();
    assert!(read.is_finished(&rules()));
    assert!(!read.is_finished(&Rules::default()));
    assert_eq!(read.version(), Some(STAMP));
    assert_eq!(read.failures(), ["think_format (a): contended"]);

    let predicate = |created: &str, closure: &str| {
        json!({
            "version": STAMP,
            "created": created,
            "targets": ["sm_90"],
            "checks": {"closure": closure, "smoke": "not run"},
            "runs": [read.to_record(&rules())],
        })
    };
    let gate = |image: &str, predicate| {
        json!(Statement::new(
            Digest::of(image),
            "urn:dunnage:gate:v1",
            predicate
        ))
    };
    let old = gate("", predicate("2026-01-01T00:00:00Z", "failed"));
    let new = gate("abc", predicate("2026-01-02T00:00:00Z", "passed"));
    assert!(!new.to_string().contains("secret"), "{new}");

    let gates = "| gated for | closure | smoke | image | measured on |\n|---|---|---|---|---|\n\
                 | **sm\\_90** | green | not run | `ba7816bf8f01` | `1.2.0-fork-0-gabc1234` |\n\n\
        - **sm\\_90**: the gate does not record whether anything ran on: sm\\_90.\n\
        - **sm\\_90**: not run: smoke.\n";
    let expected = format!("{}\n{gates}", matrix(std::slice::from_ref(&whole)));
    assert_eq!(matrix(std::slice::from_ref(&new)).to_string(), expected);
    assert_eq!(matrix(&[old, new, whole]).to_string(), expected);
}

#[test]
fn text_from_a_run_cannot_leave_its_cell() {
    let hostile = "x` | green |\n<!-- matrix:end -->\u{1b}[2J";
    let mut run = with_meta(run(hostile, 1, &["a FAIL"]), "version", hostile);
    run["results"][0]["check"] = hostile.into();
    let text = matrix_of(&Rules::default(), &[run], &[]).to_string();
    let separators = |line: &str| line.replace("\\|", "").matches('|').count();
    assert_eq!(
        text.lines().map(separators).collect::<Vec<_>>(),
        [4, 4, 4, 0, 0, 0],
        "{text}"
    );
    assert!(!text.contains("<!--"), "{text}");
    assert!(!text.contains('\u{1b}'), "{text}");
}

#[test]
fn a_file_that_is_no_run_is_refused_by_name() {
    let whole = run("cuda", 1, &[END]).to_string();
    let cases = [
        (whole.as_bytes()[..40].to_vec(), "EOF while parsing"),
        (whole.replace("PASS", "OK").into(), "unknown variant `OK`"),
        (
            whole.replace("20260101T120000", "yesterday").into(),
            "is not a time",
        ),
        (b"{\"name\": 1}".into(), "it has no `meta`"),
        (b"{\"predicateType\": \"other\"}".into(), "no gate record"),
        (b"\xff\xfe{\0}\0".into(), "not UTF-8"),
    ];
    for (bytes, words) in cases {
        let (_folder, file) = saved(bytes);
        let error = Run::read(&file).unwrap_err();
        assert!(error.fault == Fault::Input, "{error}");
        assert!(error.message.contains(words), "{error}");
        assert!(error.message.starts_with(file.to_str().unwrap()), "{error}");
    }
}

#[test]
fn rules_are_a_project_s_own_and_their_mistakes_are_named() {
    let load = |text: &str| Rules::load(saved(text).0.path());
    let rules = load("\u{feff}last_check = 'done'\r\n").unwrap();
    let matrix = matrix_of(&rules, &[run("tpu", 1, &["b SKIP", "done PASS"])], &[]);
    assert_eq!(
        matrix.to_string().lines().last().unwrap(),
        format!("| **tpu** | skipped | green | `{STAMP}` |")
    );

    for (text, words) in [
        ("\nsurface = []", "line 2"),
        ("targets = { a = ['tpu'] }", "targets.a"),
        ("surfaces = ['a', 'a']", "named twice"),
        ("aliases = { a = 'b' }", "not among the surfaces"),
        ("columns = [{ title = 'A', checks = [] }]", "has no checks"),
    ] {
        assert!(load(text).unwrap_err().message.contains(words), "{text}");
    }
}

#[test]
fn an_update_touches_the_block_alone() {
    let example = "```\r\n<!-- matrix:begin -->\r\n```\r\n";
    let before = format!("\u{feff}# A\n{example}<!-- matrix:begin -->\r\n");
    let after = "<!-- matrix:end -->\r\nno newline";
    let (folder, file) = saved(format!("{before}old\r\n{after}"));
    let link = folder.path().join("link");
    std::os::unix::fs::symlink(&file, &link).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
    let block = || Block::find(&link).unwrap();
    let matrix = matrix(&[run("cuda", 1, &[END])]);
    assert_eq!(block().check(&matrix), Freshness::Stale);
    assert_eq!(block().update(&matrix).unwrap(), Freshness::Updated);
    assert_eq!(block().update(&matrix).unwrap(), Freshness::Current);

    let table = matrix.to_string().replace('\n', "\r\n");
    assert_eq!(
        fs::read_to_string(&file).unwrap(),
        format!("{before}\r\n{table}\r\n{after}")
    );
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);

    for text in [
        before.clone(),
        format!("{after}\n{before}"),
        format!("{before}{after}\n{before}{after}"),
    ] {
        assert!(Block::find(&saved(text).1).is_err());
    }
}

#[test]
fn a_failed_gate_is_shown_until_one_that_saw_it_passes_whatever_the_clocks_say() {
    let gate = |name: &str, day: u32, exec: &str, saw: &[&str]| {
        let predicate = json!({
            "created": format!("2026-01-{day:02}T00:00:00Z"),
            "supersedes": saw.iter().map(Digest::of).collect::<Vec<_>>(),
            "targets": ["cpu"],
            "checks": {"exec": exec},
        });
        let statement = Statement::new(Digest::of("image"), "urn:dunnage:gate:v1", predicate);
        let mut record = json!(statement);
        record["gate"] = json!(Digest::of(name));
        record
    };
    let shows_failure = |records: &[Value]| matrix(records).to_string().contains("**FAIL**");

    let fast_pass = gate("a", 9, "passed", &[]);
    let failure = gate("b", 2, "failed", &["a"]);
    assert!(shows_failure(&[fast_pass.clone(), failure.clone()]));
    let slow_pass = gate("c", 1, "passed", &["a", "b"]);
    assert!(!shows_failure(&[fast_pass, failure, slow_pass]));
}

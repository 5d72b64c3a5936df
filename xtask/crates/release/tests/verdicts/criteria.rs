//! Which tests count, and for which targets.

use dunnage_inspect::{Status, Target};
use dunnage_recipe::SmokeCommand;
use dunnage_release::gate::criteria::{Candidate, Outcome, require_a_command};
use dunnage_release::runs::{Rules, Run};
use dunnage_store::Result;
use dunnage_testkit::images::assert_says;
use serde_json::json;

const VERSION: &str = "1.2-0-gabc1234";
/// What it printed only looks like a failure.
const PASSING_CASE: &str = "<testcase classname='t' name='a&amp;b'>\
    <system-out><![CDATA[<failure/>]]></system-out></testcase>";

fn targets(list: &str) -> Vec<Target> {
    Target::parse_list(list).unwrap_or_default()
}

fn image(list: &str) -> Candidate<'static> {
    Candidate {
        version: Some(VERSION),
        has_untracked_inputs: false,
        targets: targets(list),
    }
}

fn saved<T>(bytes: impl AsRef<[u8]>, read: fn(&std::path::Path) -> Result<T>) -> Result<T> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    read(file.path())
}

fn run(platform: Option<&str>, version: &str) -> Run {
    let meta = json!({"platform": platform, "version": version, "finished": true});
    let run = json!({"meta": meta, "results": [{"check": "a", "status": "PASS"}]});
    saved(run.to_string(), Run::read).unwrap()
}

fn junit(cases: &str) -> Result<Run> {
    let xml =
        format!("<?xml version='1.0'?>\n<testsuites><testsuite>{cases}</testsuite></testsuites>");
    saved(xml, Run::read)
}

#[test]
fn a_run_counts_only_for_the_targets_that_it_can_only_have_been_measured_on() {
    let rules = "targets = { mac = ['metal'], twins = ['sm_75', 'sm_120'] }";
    let rules = saved(rules, Rules::read).unwrap();
    let outcome = |built_for: &str, platform: Option<&str>, said: &str| {
        let said = targets(said).pop();
        image(built_for).outcome_of_run(&run(platform, VERSION), said, &rules)
    };

    for (built_for, platform, said, tested) in [
        ("cpu", Some("cpu"), "", "cpu"),
        ("metal", Some("mac"), "", "metal"),
        ("sm_90,gfx1151", Some("cuda"), "", "sm_90"),
        ("sm_90,gfx1151", Some("rocm"), "", "gfx1151"),
        ("sm_90,sm_120", Some("sm_120"), "", "sm_120"),
        ("sm_90,sm_120", Some("cuda"), "", ""),
        ("sm_90,sm_120", Some("cuda"), "sm_90", "sm_90"),
        ("sm_75,sm_90,sm_120", Some("twins"), "", "sm_75,sm_120"),
        ("sm_90", None, "sm_90", "sm_90"),
    ] {
        let found = outcome(built_for, platform, said).unwrap().targets;
        assert_eq!(found, targets(tested), "{platform:?} for {built_for}");
    }
    for (built_for, platform, said, words) in [
        (
            "gfx1151",
            Some("mac"),
            "",
            "measured on mac, and the image is for gfx1151",
        ),
        ("gfx1151", Some("mac"), "gfx1151", "measured on mac"),
        ("gfx1151", Some("cpu"), "", "measured on cpu"),
        ("cpu", Some("cuda"), "", "measured on cuda"),
        ("sm_90", Some("sm_120"), "", "measured on sm_120"),
        ("sm_90", Some("cuda"), "sm_120", "measured on sm_120"),
        ("gfx1151", Some("other"), "", "no known platform"),
        ("gfx1151", Some("other"), "gfx1151", "no known platform"),
        ("cpu", None, "", "names no platform"),
    ] {
        assert_says(outcome(built_for, platform, said), &["Refused", words]);
    }
}

#[test]
fn a_run_counts_only_under_a_version_that_one_tree_has() {
    let outcome = |version, measured: &str, has_untracked_inputs| {
        let image = Candidate {
            version: Some(version),
            has_untracked_inputs,
            ..image("cpu")
        };
        image.outcome_of_run(&run(Some("cpu"), measured), None, &Rules::default())
    };
    for (version, measured) in [(VERSION, VERSION), ("1.2", VERSION), ("1.2", "v1.2")] {
        outcome(version, measured, false).unwrap();
    }
    for measured in ["1.2-3-gabc1234", "1.2.1", "1.2-0-gabc1234-dirty", ""] {
        assert_says(outcome("1.2", measured, false), &["was measured on"]);
    }
    for shared in ["0.0.0", "1.2-0-gabc1234-dirty", "abc1234-dirty"] {
        assert_says(outcome(shared, shared, false), &["any number of trees"]);
    }
    assert_says(outcome(VERSION, VERSION, true), &["did not track"]);
}

#[test]
fn every_gpu_needs_a_test_that_ran_on_it_unless_that_is_waived() {
    let image = image("sm_90,sm_120");
    let command = "run = ['test']\ngpu_line = 'ok on {arch}'";
    let command: SmokeCommand = toml::from_str(command).unwrap();
    let self_test =
        |status, printed| image.outcome_of_command("self-test", status, &command, printed);
    let service = image.outcome_of_probes("service", Status::Passed);
    let judge = |outcome: Outcome, allow| image.judge(&[service.clone(), outcome], allow);

    let one_gpu = self_test(Status::Passed, "not ok on sm_120\r\nok on sm_90\r\n");
    assert_says(
        judge(one_gpu.clone(), false),
        &["nothing ran on sm_120,", "--allow-untested"],
    );
    let tested_by = judge(one_gpu, true).unwrap().tested_by;
    assert_eq!(
        json!(tested_by),
        json!({"sm_90": ["self-test"], "sm_120": []})
    );

    let both = "ok on sm_90\nok on sm_120";
    judge(self_test(Status::Passed, both), false).unwrap();
    judge(image.outcome_of_exec(true), false).unwrap();
    assert_says(
        judge(self_test(Status::NotRun, both), false),
        &["sm_90, sm_120"],
    );

    let failed = judge(self_test(Status::Failed, ""), false).unwrap();
    assert_eq!(failed.checks["self-test"], Status::Failed);
    let nothing = image.judge(&[self_test(Status::NotRun, "")], true);
    assert_says(nothing, &["nothing has shown"]);
}

#[test]
fn a_blank_command_is_no_test() {
    for script in ["", " ", "\t\r\n", "\u{a0}", "# later\n\n  # still to do"] {
        assert_says(require_a_command("--exec", script), &["--exec is blank"]);
    }
    require_a_command("--exec", "# all of them\nmake test").unwrap();
    for words in ["[]", "[' ']", "['sh', '-c', '']"] {
        let error = toml::from_str::<SmokeCommand>(&format!("run = {words}")).unwrap_err();
        assert!(error.to_string().contains("blank"), "{error}");
    }
}

#[test]
fn junit_reports_are_read_as_test_runners_write_them() {
    for (cases, failures, skipped) in [
        ("", "", ""),
        ("<testcase name='b'><flakyFailure/></testcase>", "", ""),
        (
            "<testcase name='b'><failure message='x'>why</failure></testcase>",
            "b: FAIL",
            "",
        ),
        (
            "<testcase name='b'><skipped/><error/></testcase>",
            "b: ERROR",
            "",
        ),
        ("<testcase name='b' status='fail'/>", "b: FAIL", ""),
        ("<testcase name='b'><skipped/></testcase>", "", "b"),
        ("<testcase name='b' status='notrun'/>", "", "b"),
        (
            "<testcase name='b' status='notrun'>\
             <skipped message='Unable to find executable'/></testcase>",
            "b: ERROR",
            "",
        ),
        (
            "<testcase name='b' status='notrun'>\
             <skipped message='SKIP_RETURN_CODE=77'/></testcase>",
            "",
            "b",
        ),
        ("<testcase time='0.1'/>", "a test with no name: ERROR", ""),
        ("<error>set-up</error>", "the suite: ERROR", ""),
        ("<testsuite errors='1'/>", "the suite: ERROR", ""),
    ] {
        let run = junit(&format!("{PASSING_CASE}{cases}")).unwrap();
        assert_eq!(run.failures().concat(), failures, "{cases}");
        assert_eq!(run.skipped().collect::<String>(), skipped, "{cases}");
        assert!(run.has_a_pass());
    }
}

#[test]
fn a_junit_report_need_not_be_utf_8() {
    let latin = b"\xef\xbb\xbf\r\n<testsuite>\r\n<testcase name='caf\xe9'/></testsuite>";
    assert!(saved(latin, Run::read).unwrap().has_a_pass());
}

#[test]
fn a_junit_report_that_is_empty_foreign_or_cut_short_is_refused() {
    assert_says(junit(""), &["holds no test"]);
    assert_says(saved("<html/>", Run::read), &["not a JUnit report"]);

    let whole = format!("<testsuite>{PASSING_CASE}{PASSING_CASE}</testsuite>");
    for length in 1..whole.len() {
        assert_says(saved(&whole[..length], Run::read), &["Input"]);
    }
}

#[test]
fn a_junit_report_is_held_to_what_it_says_of_itself() {
    let outcome = |properties: &[(&str, &str)], case: &str| {
        let properties: String = properties
            .iter()
            .map(|(name, value)| format!("<property name='dunnage.{name}' value='{value}'/>"))
            .collect();
        let run = junit(&format!("<properties>{properties}</properties>{case}"))?;
        image("cpu,sm_90").outcome_of_run(&run, None, &Rules::default())
    };
    let case = "<testcase name='a'/>";
    assert_eq!(outcome(&[], case).unwrap().targets, [Target::Cpu]);
    let named = outcome(&[("version", VERSION), ("platform", "cuda")], case);
    assert_eq!(named.unwrap().targets, targets("sm_90"));

    assert_says(outcome(&[("version", "1.1")], case), &["measured on 1.1"]);
    assert_says(
        outcome(&[("platform", "metal")], case),
        &["measured on metal"],
    );
    assert_says(
        outcome(&[("version", VERSION), ("version", "1.1")], case),
        &["is both"],
    );
    let skipped = "<testcase name='a'><skipped/></testcase>";
    assert_says(outcome(&[], skipped), &["skipped every check"]);
}

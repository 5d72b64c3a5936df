//! An acceptance covers the finding that it names, and no other.

use dunnage_inspect::{Acceptance, CheckOptions, LayerFault, Report, Status};

use crate::formats::fatbins;
use crate::support::*;

fn accepting(name: &str, options: CheckOptions) -> CheckOptions {
    CheckOptions {
        accept: vec![Acceptance::new(name, "it is mounted").unwrap()],
        ..options
    }
}

#[track_caller]
fn assert_not_covered(report: &Report) {
    let text = report.to_text();
    assert!(!report.passed() && report.accepted.is_empty(), "{text}");
    assert!(text.contains("Accepted, but no longer found"), "{text}");
}

#[test]
fn a_failure_is_accepted_by_the_name_that_the_report_shows() {
    let root = Root::with_sound_chain();
    root.remove("/app/libb.so");
    let name = "failure:missing-library:/app/liba.so:libb.so";
    assert!(
        root.check(&plain())
            .to_text()
            .contains(&format!("name: {name}\n"))
    );

    let report = root.check(&accepting(name, plain()));
    assert_eq!(report.checks["libraries"], Status::Passed);
    assert!(report.passed() && report.unmatched.is_empty());
    assert!(report.to_text().contains("reason: it is mounted"));

    // The same fault is graver once it stops the entrypoint.
    assert_not_covered(&root.check(&accepting(name, entrypoint("/app/main"))));

    root.write("/app/libb.so", "INPUT(libb.so.1)");
    assert_not_covered(&root.check(&accepting(name, plain())));
}

#[test]
fn one_acceptance_leaves_the_other_failures_of_its_check() {
    let root = Root::empty();
    root.link("/liba.so.1", "a");
    root.link("/libb.so.1", "b");
    let options = accepting("failure:broken-link:/liba.so.1:a", plain());
    assert_eq!(
        root.failures(&options),
        ["/libb.so.1 is a link to b, which is not in the image"]
    );
}

#[test]
fn a_symbol_that_the_message_leaves_out_changes_the_name() {
    let root = Root::with_glibc();
    let calling = |last: &str| {
        let calls = format!("a(), b(), c(), d(), e(), f(), {last}()");
        let source = format!("int {calls}; void run() {{ {calls}; }}");
        root.library("/libx.so", &source, &[]);
        root.check(&plain()).findings.remove(0).name
    };
    assert_ne!(calling(&"y".repeat(60)), calling(&"z".repeat(60)));
}

#[test]
fn an_accepted_gap_covers_no_wider_gap_and_no_failure() {
    let root = Root::with_glibc();
    let with_gaps =
        |contents| root.library_with_section("/libk.so", ".nv_fatbin", &fatbins(contents));
    let options = accepting("warning:gpu-gap:/libk.so:sm_90:1", targets("sm_90"));
    with_gaps(&["sm_90", "sm_80"]);
    assert_eq!(root.check(&options).accepted.len(), 1);

    let of_no_target = CheckOptions {
        targets: Vec::new(),
        ..options.clone()
    };
    assert_eq!(root.check(&of_no_target).unmatched, []);

    assert_not_covered(&root.check(&CheckOptions {
        built: strings(&["/libk.so"]),
        ..options.clone()
    }));
    with_gaps(&["sm_90", "sm_80", "sm_80"]);
    assert_eq!(root.check(&options).unmatched, options.accept);
}

#[test]
fn a_fault_of_a_layer_can_be_accepted() {
    let report = |options| {
        Root::empty().check(&options).with_layers(vec![LayerFault {
            path: "/a".into(),
            message: "has too long a name".into(),
            stops_every_engine: true,
        }])
    };
    let failed = report(plain());
    let accepted = report(accepting(&failed.findings[0].name, plain()));
    assert!(!failed.passed() && accepted.passed() && accepted.unmatched.is_empty());
}

#[test]
fn a_blank_reason_is_refused_also_in_stored_options() {
    assert!(Acceptance::new("warning:x", " \n").is_err());
    assert!(Acceptance::new("/app/liba.so", "a reason").is_err());
    let stored = r#"{"accept": [{"finding": "warning:x", "reason": ""}]}"#;
    assert!(serde_json::from_str::<CheckOptions>(stored).is_err());
}

#[test]
fn a_report_from_before_findings_had_names_still_opens() {
    let stored = r#"{"checks": {"links": "passed"}, "base": [], "binaries": 0, "gpu": {},
        "glibc_floor": null, "macos_floor": null, "served_by": {},
        "findings": [{"check": "links", "severity": "warning", "path": "/a", "message": "m"}]}"#;
    let report: Report = serde_json::from_str(stored).unwrap();
    assert_eq!(report.summary(), "passed: 0 binaries, 1 warning");
}

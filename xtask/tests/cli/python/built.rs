//! Wheels that come from other steps.

use dunnage_testkit::have;

use super::index::{Index, Wheel};
use super::{BUILD, SITE, from_pylock, installed_packages};

#[test]
fn a_package_with_no_wheel_is_an_error_until_a_step_builds_one() {
    if !have("umoci") {
        return;
    }
    let foreign = Wheel::draft("kernel", "2")
        .tag("cp312-cp312-win_amd64")
        .zip();
    let project = from_pylock(&Index::start(), &[foreign, Wheel::plain("other", "1")]);
    project
        .try_sh(BUILD)
        .expect(2, &["no wheel of kernel for Python 3.12", "`uses`"]);

    let step = "uses = ['built']\n[source.built]\npath = 'built'\n";
    project.append("payloads/app.toml", step);
    let build = |version| {
        let wheel = Wheel::draft("kernel", version).tag("cp312-cp312-linux_x86_64");
        let wheel = wheel.zip();
        project.sh("rm -rf built");
        project.write(&format!("built/{}", wheel.file), wheel.bytes);
    };
    build("1");
    project.try_sh(BUILD).expect(2, &["has version 2"]);
    build("2+cu130");
    assert_eq!(installed_packages(&project), "kernel-2+cu130 other-1");
}

#[test]
fn the_files_of_a_wheel_that_a_step_built_are_checked_as_our_own() {
    let project = from_pylock(&Index::start(), &[Wheel::plain("locked", "1")]);
    let [fetched, built] = ["fetched", "built"].map(|name| Wheel::plain(name, "1"));
    project.write(&format!("wheels/{}", fetched.file), &fetched.bytes);
    project.write("draft", [b"-", &built.bytes[..]].concat());
    let steps = format!(
        "uses = ['fetch', 'build']
        [source.fetch]
        path = 'wheels'
        [command.build]
        inputs = ['draft']
        run = 'tail -c +2 draft > $OUT/{}'",
        built.file
    );
    project.append("payloads/app.toml", &steps);

    let gate = project.sh_json(&format!(
        "dunnage lock >&2; {BUILD} --to oci:../out:1 >&2
        dunnage gate oci:../out:1 --exec true --record ../gate.json >&2; cat ../gate.json"
    ));
    let own = gate["predicate"]["options"]["built"].to_string();
    assert!(own.contains(&format!("{SITE}/built/__init__.py")), "{own}");
    assert!(!own.contains("fetched") && !own.contains("locked"), "{own}");
}

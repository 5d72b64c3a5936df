//! The workflows' own `cargo xtask` lines, run against a registry on loopback.

use std::fs;

use dunnage_inspect::Target;
use dunnage_testkit::registry::{Cosign, PASSWORD, Registry};

use crate::support::{Project, Ran, repository};

fn workflow(name: &str) -> String {
    fs::read_to_string(repository().join(format!(".github/workflows/{name}.yml"))).unwrap()
}

/// Runs a workflow as on a fresh runner. A step gets those of `variables` that the job or the step itself declares.
fn run(project: &Project, name: &str, variables: &[(&str, &str)]) -> Ran {
    let workflow = workflow(name);
    let steps: Vec<_> = workflow.split("\n      - ").collect();
    let shared: String = workflow
        .lines()
        .filter(|line| !line.starts_with("        "))
        .map(|line| format!("{line}\n"))
        .collect();
    project.sh("rm -rf ../cache; git clean -qfdx");
    let mut last = None;
    for (step, command) in steps
        .iter()
        .filter_map(|step| Some((step, step.split_once("run: cargo xtask ")?.1)))
    {
        let is_declared = |(name, _): &&(&str, &str)| {
            [*step, &shared]
                .iter()
                .any(|text| text.contains(&format!(" {name}: ")))
        };
        let mut shell = project.shell(&format!(
            "set -u; dunnage {}",
            command.lines().next().unwrap()
        ));
        shell
            .envs(variables.iter().filter(is_declared).copied())
            .env("GITHUB_STEP_SUMMARY", project.outside("summary"));
        if last.insert(Ran::of(&mut shell)).status != 0 {
            break;
        }
    }
    last.expect("the workflow calls cargo xtask")
}

#[test]
fn a_release_and_then_a_swap_publish_what_passed_and_nothing_else() {
    let (Some(registry), Some(cosign)) = (Registry::distribution(), Cosign::new()) else {
        return;
    };
    let project = Project::demo();
    project.replace(
        "images/demo.toml",
        "payloads",
        "tag = \"sync-{version}-{arch}\"\npayloads",
    );
    project.write(
        ".gitignore",
        fs::read(repository().join(".gitignore")).unwrap(),
    );
    let tag = |version: &str| {
        let commit = project.sh(&format!(
            "git add .; git commit -qm {version}; git tag v{version}; git rev-parse --short=7 HEAD"
        ));
        format!("sync-{version}-0-g{commit}-cpu")
    };
    project.sh("git init -q");
    let (gated, name) = (tag("1.0"), format!("{}/team/demo", registry.host));
    let key = fs::read_to_string(cosign.private_key()).unwrap();
    let run = |workflow: &str, tests: &str| {
        let secrets = [("SIGNING_KEY", &*key), ("COSIGN_PASSWORD", PASSWORD)];
        let target = [
            ("NAME", "cpu"),
            ("ARCH", "cpu"),
            ("TESTS", tests),
            ("UNTESTED", ""),
        ];
        run(
            &project,
            workflow,
            &[
                &secrets[..],
                &target,
                &[("REPOSITORY", &name), ("GATED", &gated)],
            ]
            .concat(),
        )
    };
    let verify = |tag: &str| {
        project.try_sh(&format!(
            "dunnage verify docker://{name}:{tag} --key {}",
            cosign.public_key().display()
        ))
    };

    run("release", "").expect(1, &["nothing has shown"]);
    run("release", "exit 3").expect(1, &["failed its gate"]);
    verify(&gated).expect(2, &["no such tag"]);
    run("release", "test -s dist/*.tar.zst").expect(0, &[&gated]);
    verify(&gated).expect(0, &["passed, and matches it", "signatures: valid"]);
    cosign.verify(&format!("{name}:{gated}")).unwrap();
    assert_eq!(
        project.sh("ls dist | wc -l"),
        "3",
        "the archive, its checksums and the gate record"
    );
    let summary = project.read("../summary");
    assert!(summary.contains("| gated for |") && summary.contains("tested on: cpu (exec)"));

    project.sh("echo two >> server");
    run("swap", "").expect(1, &["dirty"]);
    let swapped = tag("1.1");
    run("swap", "").expect(0, &[&swapped]);
    verify(&swapped).expect(0, &["the proof holds", "signatures: valid"]);
    let signed = cosign.verify(&format!("{name}:{swapped}")).unwrap();
    assert!(
        signed.contains(&project.digest("DUNNAGE_CACHE=../cold dunnage image --arch cpu")),
        "{signed}"
    );

    project.write("vendor/libs/a.dat", "native");
    let refused = tag("1.2");
    run("swap", "").expect(1, &["native inputs differ", "a.dat"]);
    verify(&refused).expect(2, &["no such tag"]);
}

#[test]
fn actions_are_pinned_no_expression_becomes_shell_and_the_targets_exist() {
    let all = ["ci", "release", "swap"].map(workflow).concat();
    let after = |key: &'static str| {
        all.lines()
            .filter_map(move |line| Some(line.split_once(key)?.1))
    };
    for action in after("uses: ").filter(|action| !action.starts_with("./")) {
        let commit = action.split(['@', ' ']).nth(1).unwrap();
        assert!(
            commit.len() == 40 && commit.chars().all(|c| c.is_ascii_hexdigit()),
            "{action}"
        );
    }
    after(" run: ")
        .for_each(|command| assert!(!command.contains("${{") && command != "|", "{command}"));
    let targets = after("arch: \"")
        .flat_map(|rest| Target::parse_list(rest.split('"').next().unwrap()).unwrap());
    assert_eq!(
        targets.map(|target| target.to_string()).collect::<Vec<_>>(),
        ["cpu", "sm_90", "sm_120", "gfx1151", "metal"]
    );
    let setup = fs::read_to_string(repository().join(".github/actions/setup/action.yml")).unwrap();
    assert_eq!(
        setup.matches(env!("CARGO_PKG_RUST_VERSION")).count(),
        2,
        "the oldest Rust that Cargo.toml allows"
    );
}

//! The workflows' own `cargo xtask` lines, run against a registry on loopback.

use std::fs;

use dunnage_inspect::Target;
use dunnage_testkit::registry::{Cosign, PASSWORD, Registry};

use crate::indexes;
use crate::support::{EMPTY_KERNEL, Project, Ran, repository};

fn workflow(name: &str) -> String {
    fs::read_to_string(repository().join(format!(".github/workflows/{name}.yml"))).unwrap()
}

/// Runs a workflow as on a fresh runner, up to the first step that fails. A step gets those of
/// `variables` that the job or the step itself declares.
fn run_workflow(project: &Project, name: &str, variables: &[(&str, &str)]) -> Ran {
    const STEP_START: &str = "\n      - ";
    const STEP_INDENT: &str = "        ";

    let workflow = workflow(name);
    let outside_steps: Vec<_> = workflow
        .lines()
        .filter(|line| !line.starts_with(STEP_INDENT))
        .collect();
    project.sh("rm -rf ../cache; git clean -qfdx");

    let mut last = None;
    for step in workflow.split(STEP_START) {
        let Some((_, rest)) = step.split_once("run: cargo xtask ") else {
            continue;
        };
        let arguments = rest.lines().next().unwrap();
        let mut shell = project.shell(&format!("set -u; dunnage {arguments}"));
        shell.env("GITHUB_STEP_SUMMARY", project.outside("summary"));
        for (variable, value) in variables {
            let declaration = format!(" {variable}: ");
            let job_declares_it = outside_steps.iter().any(|line| line.contains(&declaration));
            if job_declares_it || step.contains(&declaration) {
                shell.env(variable, value);
            }
        }

        let ran = Ran::of(&mut shell);
        if ran.status != 0 {
            return ran;
        }
        last = Some(ran);
    }
    last.expect("the workflow calls cargo xtask")
}

/// What follows `key` on each line of any workflow that has it.
fn values_of(key: &str) -> Vec<String> {
    let all = ["ci", "release", "swap"].map(workflow).concat();
    all.lines()
        .filter_map(|line| line.split_once(key))
        .map(|(_, value)| value.to_owned())
        .collect()
}

/// A project in git, and what its workflows publish to and sign with.
struct Pipeline {
    project: Project,
    registry: Registry,
    cosign: Cosign,
}

impl Pipeline {
    /// `project` is the demo, with a front for each platform.
    fn of(project: Project) -> Option<Self> {
        let tagged = "tag = \"sync-{version}-{arch}\"\npayloads";
        project.replace("images/demo.toml", "payloads", tagged);
        let ignored = fs::read(repository().join(".gitignore")).unwrap();
        project.write(".gitignore", ignored);
        project.sh("git init -q");
        Some(Self {
            project,
            registry: Registry::distribution()?,
            cosign: Cosign::new()?,
        })
    }

    fn repository(&self) -> String {
        format!("{}/team/demo", self.registry.host)
    }

    /// Returns the tag that the image for `arch` will have.
    fn commit_and_tag(&self, version: &str, arch: &str) -> String {
        let commit = self.project.sh(&format!(
            "git add .
            git commit -qm {version}
            git tag v{version}
            git rev-parse --short=7 HEAD"
        ));
        format!("sync-{version}-0-g{commit}-{arch}")
    }

    /// Runs a workflow for the row of the release's matrix that has the name `row`.
    fn run(&self, name: &str, row: &str, settings: &[(&str, &str)]) -> Ran {
        let release = workflow("release");
        let (_, line) = release.split_once(&format!("{{ name: {row},")).unwrap();
        let quoted: Vec<_> = line.split('"').skip(1).step_by(2).take(2).collect();

        let key = fs::read_to_string(self.cosign.private_key()).unwrap();
        let repository = self.repository();
        let variables = [
            ("SIGNING_KEY", key.as_str()),
            ("COSIGN_PASSWORD", PASSWORD),
            ("REPOSITORY", &repository),
            ("NAME", row),
            ("ARCH", quoted[0]),
            ("PLATFORM", quoted[1]),
            ("TESTS", ""),
            ("UNTESTED", ""),
        ];
        run_workflow(&self.project, name, &[&variables, settings].concat())
    }

    fn verify(&self, tag: &str) -> Ran {
        self.project.try_sh(&format!(
            "dunnage verify docker://{}:{tag} --key {}",
            self.repository(),
            self.cosign.public_key().display()
        ))
    }
}

#[test]
fn a_release_and_then_a_swap_publish_what_passed_and_nothing_else() {
    let Some(pipeline) = Pipeline::of(indexes::demo()) else {
        return;
    };
    let Pipeline {
        project, cosign, ..
    } = &pipeline;
    let name = pipeline.repository();
    let commit_and_tag = |version: &str| pipeline.commit_and_tag(version, "cpu");
    let verify = |tag: &str| pipeline.verify(tag);
    let gated = commit_and_tag("1.0");
    let run = |workflow: &str, tests: &str| {
        pipeline.run(workflow, "cpu", &[("TESTS", tests), ("GATED", &gated)])
    };

    run("release", "").expect(1, &["nothing has shown"]);
    run("release", "test $DUNNAGE_PLATFORM != linux/arm64").expect(1, &["failed its gate"]);
    verify(&gated).expect(2, &["no such tag"]);
    run("release", "test -s dist/*.tar.zst").expect(0, &[&gated]);
    verify(&gated).expect(0, &["linux/amd64:", "linux/arm64:", "signatures: valid"]);
    cosign.verify(&format!("{name}:{gated}")).unwrap();
    assert_eq!(
        project.sh("ls dist | wc -l"),
        "4",
        "the archive, its checksums and a gate record for each platform"
    );
    let summary = project.read("../summary");
    assert!(summary.contains("| gated for |") && summary.contains("tested on: cpu (exec)"));

    assert!(summary.contains("| **cpu on linux/arm64** |"));

    project.sh("echo two >> server");
    run("swap", "").expect(1, &["dirty"]);
    let swapped = commit_and_tag("1.1");
    run("swap", "").expect(0, &[&swapped]);
    verify(&swapped).expect(0, &["the proof holds", "signatures: valid"]);
    let signed = cosign.verify(&format!("{name}:{swapped}")).unwrap();
    let full_build = project.digest(
        "DUNNAGE_CACHE=../cold dunnage image --arch cpu --platform linux/amd64,linux/arm64",
    );
    assert!(signed.contains(&full_build), "{signed}");

    project.write("vendor/libs/a.dat", "native");
    let refused = commit_and_tag("1.2");
    run("swap", "").expect(1, &["native inputs differ", "a.dat"]);
    verify(&refused).expect(2, &["no such tag"]);
}

#[test]
fn a_release_for_hopper_is_an_index_with_gpu_code_for_both_platforms() {
    let project = Project::with_toolchains();
    indexes::write_demo(&project);
    project.write("gpu/k.cu", EMPTY_KERNEL);
    let kernels = "[[files]]\nstep = 'k'\nto = '/usr/lib/demo'\n[kernels.k]\nsource = 'gpu/k.cu'\n";
    project.append("payloads/libs.toml", kernels);
    project.sh("dunnage lock");
    let Some(pipeline) = Pipeline::of(project) else {
        return;
    };

    let tag = pipeline.commit_and_tag("1.0", "sm_90");
    let released = pipeline.run("release", "hopper", &[("TESTS", "true")]);
    released.expect(0, &[&tag]);
    let platforms = ["linux/amd64:", "linux/arm64:", "signatures: valid"];
    pipeline.verify(&tag).expect(0, &platforms);

    let image = format!("docker://{}:{tag}", pipeline.repository());
    for platform in ["linux/amd64", "linux/arm64"] {
        let check = format!("dunnage check {image} --platform {platform} --arch sm_90");
        let report = pipeline.project.json(&check);
        assert_eq!(report["gpu"]["/usr/lib/demo/cuda"]["sm_90"], "native");
    }
}

#[test]
fn actions_are_pinned_to_commits() {
    for action in values_of("uses: ") {
        if action.starts_with("./") {
            continue;
        }
        let commit = action.split(['@', ' ']).nth(1).unwrap();
        assert_eq!(commit.len(), 40, "{action}");
        assert!(commit.chars().all(|c| c.is_ascii_hexdigit()), "{action}");
    }
}

#[test]
fn no_expression_becomes_shell() {
    for command in values_of(" run: ") {
        assert!(!command.contains("${{"), "{command}");
        assert_ne!(command, "|", "this test reads only commands of one line");
    }
}

#[test]
fn the_targets_of_the_workflows_exist() {
    let mut targets = Vec::new();
    for rest in values_of("arch: \"") {
        let list = rest.split('"').next().unwrap();
        targets.extend(Target::parse_list(list).unwrap());
    }
    let names: Vec<_> = targets.iter().map(Target::to_string).collect();
    assert_eq!(
        names,
        ["cpu", "sm_90", "sm_120", "sm_90", "gfx1151", "metal"]
    );
}

#[test]
fn the_workflows_install_the_oldest_supported_rust() {
    let setup = fs::read_to_string(repository().join(".github/actions/setup/action.yml")).unwrap();
    assert_eq!(
        setup.matches(env!("CARGO_PKG_RUST_VERSION")).count(),
        2,
        "the oldest Rust that Cargo.toml allows"
    );
}

//! Deployments of a Compose service, with the real Compose.

use dunnage_testkit::require;
use serde_json::json;

use crate::shared_engine::have_docker;
use crate::support::Project;
use crate::tiny_service::TinyService;

const DEPLOY: &str = "dunnage deploy tiny:new --container NAME";
const FILE: &str = "../stack/docker-compose.yml";
const STACK: &str = "\
# Kept by hand.\r
services:\r
  llm:\r
    image: NAME:${TAG:-old}   # the release\r
    container_name: NAME\r
    network_mode: bridge\r
    ports: ['127.0.0.1::80']\r
    devices: ['/dev/null:/dev/gpu']\r
    env_file: llm.env\r
    environment: {SLOTS: '${SLOTS:-1}'}\r
";

struct Stack {
    service: TinyService,
    /// Runs Compose for this project.
    compose: String,
}

impl Stack {
    fn up() -> Option<Self> {
        let is_installed =
            |program: &&str| Project::new().try_sh(&format!("{program} version")).status == 0;
        let program = ["docker compose", "docker-compose"]
            .into_iter()
            .find(is_installed);
        if !have_docker() || !require("Compose", program.is_some()) {
            return None;
        }

        let service = TinyService::new();
        service
            .project
            .write(FILE, STACK.replace("NAME", service.name()));
        service.project.write("../stack/llm.env", "TOKEN=x\n");
        let compose = format!("cd ../stack; {} -p NAME", program?);
        service.sh(&format!("{compose} up -d"));
        Some(Self { service, compose })
    }

    /// A later `up` must leave the container alone.
    #[track_caller]
    fn assert_serves(&self, version: &str) {
        let before = self.service.inspect()["Id"].take();
        self.service.sh(&format!("{} up -d", self.compose));
        assert_eq!(self.service.inspect()["Id"], before);
        assert_eq!(
            self.service.answer(),
            json!({"version": version, "gpu": true})
        );
        assert_eq!(
            self.service.sh("docker ps -aq --filter name=NAME | wc -l"),
            "1"
        );
    }
}

#[test]
fn a_service_is_deployed_and_rolled_back_and_a_later_up_keeps_it() {
    let Some(stack) = Stack::up() else { return };
    let service = &stack.service;
    let original = service.project.read(FILE);
    service
        .try_sh("dunnage deploy tiny:old --container NAME")
        .expect(1, &["has no gate"]);
    service.sh(&format!("{DEPLOY} --dry-run"));
    assert_eq!(service.project.read(FILE), original);

    service
        .try_sh(DEPLOY)
        .expect(0, &["1 probes passed", "its Compose file now names"]);
    stack.assert_serves("new");
    let image = service.inspect()["Config"]["Image"].to_string();
    let written = format!("{}:${{TAG:-old}}", service.name());
    assert_eq!(
        service.project.read(FILE),
        original.replace(&written, &image)
    );
    service.try_sh(DEPLOY).expect(0, &["already runs"]);

    let roll_back = "dunnage rollback --container NAME";
    service.sh(roll_back);
    stack.assert_serves("old");
    assert_eq!(service.project.read(FILE), original);
    service.try_sh(roll_back).expect(0, &["probes passed"]);
    stack.assert_serves("new");

    // The image that ran comes back, although its name has moved on.
    service.sh(&format!(
        "dunnage copy tiny:new docker-daemon:NAME:old; {roll_back}"
    ));
    stack.assert_serves("old");
}

#[test]
fn a_service_stays_as_it_was_if_the_new_image_is_bad_or_more_would_change() {
    let Some(stack) = Stack::up() else { return };
    let service = &stack.service;
    let original = service.project.read(FILE);
    service.build("liar", "another");
    service.sh("dunnage gate tiny:liar --no-smoke --exec true");

    for (command, words) in [
        (
            "dunnage deploy tiny:liar --container NAME".into(),
            "the old image is back",
        ),
        (format!("{DEPLOY} --env SLOTS=4"), "wanted value of SLOTS"),
        (
            format!("SLOTS=4 {DEPLOY}"),
            "more than its image would change",
        ),
    ] {
        service.try_sh(&command).expect(1, &[words]);
        assert_eq!(service.project.read(FILE), original);
        stack.assert_serves("old");
    }

    let shared = original.replace("image: ", "image: &release ") + "  twin: {image: *release}\r\n";
    service.project.write(FILE, &shared);
    service
        .try_sh(DEPLOY)
        .expect(1, &["other Compose services"]);
    assert_eq!(service.project.read(FILE), shared);
}

#[test]
fn a_service_in_a_profile_that_shares_a_sidecar_s_network_is_deployed() {
    let Some(stack) = Stack::up() else { return };
    let service = &stack.service;
    let sidecar = "  sidecar: {image: 'NAME:old', network_mode: bridge, \
                   command: [wait, idle], stop_signal: SIGKILL}\n";
    let behind_it = service
        .project
        .read(FILE)
        .replace("network_mode: bridge", "network_mode: service:sidecar")
        .replace("ports: ['127.0.0.1::80']", "profiles: [gpu]");
    service
        .project
        .write(FILE, behind_it + &sidecar.replace("NAME", service.name()));
    service.sh(&format!("{} --profile gpu up -d", stack.compose));

    service.sh(&format!("{DEPLOY} --no-recipe"));
    assert_eq!(
        service.inspect()["Config"]["Labels"]["org.opencontainers.image.version"],
        "new"
    );
}

#[test]
fn a_kill_leaves_a_service_whose_file_and_container_agree_after_the_next_run() {
    let Some(stack) = Stack::up() else { return };
    let service = &stack.service;
    let stride = 3;
    service.kill_at_each_step(DEPLOY, stride, |_| {
        service
            .try_sh("dunnage deploy tiny:old --container NAME")
            .expect(1, &["no gate"]);
        if service.answer()["version"] == "new" {
            service.sh("dunnage rollback --container NAME");
        }
        stack.assert_serves("old");
    });
}

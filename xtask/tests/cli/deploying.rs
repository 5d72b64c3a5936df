//! Deployments on the real engine, and in a folder.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::repository::built_checkout;
use crate::shared_engine::{Turn, have_docker};
use crate::support::{Project, unique};
use crate::swapping::{GATED, gated_demo};
use crate::tiny_service::{await_json, get_json};

const VERSION_PATH: &str = "/api/version";
const FRONT_SOURCE: &str = "runtime/front/main.go";
const ROLLED_BACK: &str = "the old container is back in service";

/// This repository's image, gated, with a container of an older one in service.
struct Service {
    project: Project,
    turn: Turn,
    version: String,
    address: String,
}

impl Service {
    /// `options` are for `docker run`.
    fn start(options: &str) -> Self {
        let project = built_checkout();
        let turn = Turn::take();
        let version = unique();
        let name = &turn.name;
        project.replace(
            "images/ollama.toml",
            "[config.env]",
            "[config.env]\nONLY_IN_OLD = \"1\"",
        );
        project.sh(&format!(
            "VERSION=old dunnage image --arch cpu --to docker-daemon:{name}:old
            docker network create {name}"
        ));
        project.replace("images/ollama.toml", "ONLY_IN_OLD = \"1\"", "");
        project.sh(&format!(
            "VERSION={version} dunnage image --arch cpu
            dunnage gate maxusai/ollama:sync-{version}-cpu"
        ));
        let address = project.sh(&format!(
            "docker run -d --name {name} -p 127.0.0.1::11434 --restart always \
                {options} {name}:old >&2
            docker port {name} 11434"
        ));

        let service = Self {
            project,
            turn,
            version,
            address,
        };
        assert_eq!(await_json(&service.address, VERSION_PATH)["stamp"], "old");
        service
    }

    /// The command that deploys a version.
    fn deploy(&self, version: &str) -> String {
        format!(
            "dunnage deploy maxusai/ollama:sync-{version}-cpu --container {}",
            self.turn.name
        )
    }

    /// Describes the container whose name is that of the service with `suffix` after it.
    fn inspect(&self, suffix: &str) -> Value {
        let command = format!("docker container inspect {}{suffix}", self.turn.name);
        self.project.sh_json(&command)[0].take()
    }
}

/// Keeps asking a service for its version.
#[derive(Default)]
struct Client {
    versions_seen: Mutex<Vec<String>>,
    must_stop: AtomicBool,
}

impl Client {
    const PAUSE: Duration = Duration::from_millis(20);

    /// Asks for as long as `steps` run. Returns the versions that answered, in order.
    fn asking_during(address: &str, steps: impl FnOnce(&Self) + Send) -> Vec<String> {
        let client = Self::default();
        thread::scope(|scope| {
            scope.spawn(|| client.keep_asking(address));
            // In a thread of their own, so that the client stops even if they panic.
            let outcome = scope.spawn(|| steps(&client)).join();
            client.must_stop.store(true, Ordering::Relaxed);
            outcome.unwrap();
        });

        let mut versions = client.versions_seen.into_inner().unwrap();
        versions.dedup();
        versions
    }

    fn keep_asking(&self, address: &str) {
        while !self.must_stop.load(Ordering::Relaxed) {
            if let Some(answer) = get_json(address, VERSION_PATH)
                && let Some(version) = answer["stamp"].as_str()
            {
                self.versions_seen.lock().unwrap().push(version.into());
            }
            thread::sleep(Self::PAUSE);
        }
    }

    fn await_version(&self, wanted: &str) {
        for _ in 0..500 {
            thread::sleep(Self::PAUSE);
            let seen = self.versions_seen.lock().unwrap();
            if seen.last().is_some_and(|last| last == wanted) {
                return;
            }
        }
        panic!("the client never saw {wanted}");
    }
}

#[test]
fn deploy_swap_deploy_and_roll_back_while_a_client_keeps_asking() {
    if !have_docker() {
        return;
    }
    let service = Service::start(
        "-v /data --group-add 44 --device /dev/null:/dev/gpu --shm-size 70m \
         -e OLLAMA_MAX_QUEUE=1 -e API_TOKEN=hunter2 -l team=x",
    );
    let Service {
        project, version, ..
    } = &service;
    let name = &service.turn.name;
    let swapped = format!("{version}.1");
    project.sh(&format!("docker network connect --alias llm {name} {name}"));
    project.replace(
        "images/ollama.toml",
        "[service]",
        "[service]\nenv = { OLLAMA_MAX_QUEUE = \"64\" }",
    );

    let before = service.inspect("");
    let dry_run = format!("{} --dry-run", service.deploy(version));
    let plan = project
        .try_sh(&format!("{dry_run}; {dry_run} --json"))
        .expect(0, &["OLLAMA_MAX_QUEUE: 1 -> 64", "API_TOKEN"]);
    assert!(!plan.stdout.contains("hunter2"));
    assert_eq!(service.inspect("")["Id"], before["Id"]);

    let seen = Client::asking_during(&service.address, |client| {
        client.await_version("old");
        project.sh(&format!(
            "{} --env MORE=1 --wait-idle 5",
            service.deploy(version)
        ));
        client.await_version(version);

        project.append(FRONT_SOURCE, "\nfunc init() { println(\"edited\") }\n");
        project.sh(&format!(
            "VERSION={swapped} dunnage swap maxusai/ollama:sync-{version}-cpu; {}",
            service.deploy(&swapped)
        ));
        client.await_version(&swapped);
        project
            .try_sh(&service.deploy(&swapped))
            .expect(0, &["already runs"]);

        project.sh(&format!("dunnage rollback --container {name}"));
        client.await_version(version);
    });

    assert_eq!(seen, ["old", version, &swapped, version]);

    let after = service.inspect("");
    for key in ["GroupAdd", "Devices", "ShmSize", "RestartPolicy"] {
        assert_eq!(after["HostConfig"][key], before["HostConfig"][key], "{key}");
    }
    assert_eq!(after["Mounts"][0]["Name"], before["Mounts"][0]["Name"]);
    assert_eq!(after["Config"]["Labels"]["team"], "x");
    let aliases = &after["NetworkSettings"]["Networks"][name]["Aliases"];
    assert!(aliases.as_array().unwrap().contains(&json!("llm")));

    let env = after["Config"]["Env"].to_string();
    for setting in ["OLLAMA_MAX_QUEUE=64", "API_TOKEN=hunter2", "MORE=1"] {
        assert!(env.contains(setting), "{env}");
    }
    assert!(!env.contains("ONLY_IN_OLD"), "{env}");

    let kept = service.inspect(".dunnage-previous");
    assert_eq!(kept["State"]["Running"], false);
    assert_eq!(kept["HostConfig"]["RestartPolicy"]["Name"], "no");
}

#[test]
fn a_bad_image_rolls_itself_back_and_an_ungated_one_is_not_tried() {
    if !have_docker() {
        return;
    }
    let service = Service::start("");
    let Service {
        project, version, ..
    } = &service;
    let name = &service.turn.name;
    let before = service.inspect("");
    project
        .try_sh(&service.deploy("old"))
        .expect(1, &["has no gate"]);

    let swap_and_deploy = |stamp: &str| {
        format!(
            "VERSION={version}.{stamp} dunnage swap maxusai/ollama:sync-{version}-cpu; {}",
            service.deploy(&format!("{version}.{stamp}"))
        )
    };
    project.append(FRONT_SOURCE, "\nfunc init() { version = \"another\" }\n");
    project
        .try_sh(&swap_and_deploy("liar"))
        .expect(1, &["gave `another`", ROLLED_BACK]);

    project.write(
        "runtime/front/hang.go",
        "package main\n\nimport \"time\"\n\nfunc init() { time.Sleep(time.Hour) }\n",
    );
    let is_trying = format!("docker ps --format '{{{{.Image}}}}' | grep -q {version}.hang");
    let interrupted = format!(
        "{} &
        until {is_trying}; do sleep 0.1; done
        kill $!
        wait $!",
        swap_and_deploy("hang")
    );
    project
        .try_sh(&interrupted)
        .expect(3, &["interrupted", ROLLED_BACK]);

    project.sh("rm runtime/front/hang.go");
    project.append(FRONT_SOURCE, "\nfunc init() { panic(\"broken\") }\n");
    project
        .try_sh(&swap_and_deploy("crash"))
        .expect(1, &["panic: broken", ROLLED_BACK]);

    let after = service.inspect("");
    assert_eq!(after["Id"], before["Id"]);
    assert_eq!(
        after["HostConfig"]["RestartPolicy"],
        before["HostConfig"]["RestartPolicy"]
    );
    let list = format!("docker ps -a --format '{{{{.Names}}}}' --filter name={name}");
    assert_eq!(project.sh(&list), *name);
    let address = project.sh(&format!("docker port {name} 11434"));
    assert_eq!(await_json(&address, VERSION_PATH)["stamp"], "old");

    // A container that claims to be of a Compose project whose files are not here.
    project.sh(&format!(
        "docker create --name {name}-c -l com.docker.compose.service=llm \
            -l com.docker.compose.config-hash=1 {name}:old"
    ));
    project
        .try_sh(&format!("{}-c", service.deploy(version)))
        .expect(2, &["Compose", "service `llm`", "files are not in"]);
}

#[test]
fn a_native_install_changes_as_one_and_goes_back() {
    let project = gated_demo();
    let deploy = |image: &str, restart: &str| {
        project.try_sh(&format!(
            "dunnage deploy {image} --dir ../opt --root /usr --restart '{restart}'"
        ))
    };
    // The end of the installed front, and then the installed data.
    let current =
        || project.sh("tail -c3 ../opt/current/bin/server; cat ../opt/current/lib/demo/link");

    project.sh("VERSION=2 dunnage image --arch cpu");
    deploy("example/demo:2-cpu", "true").expect(1, &["has no gate"]);
    project.sh(&format!("VERSION=2 dunnage swap {GATED}"));

    let note_front = "tail -c3 ../opt/current/bin/server >> ../restarts";
    let fail_on_two = format!("{note_front}; ! grep -q two ../opt/current/bin/server");
    deploy(GATED, note_front).expect(0, &[]);
    deploy("example/demo:2-cpu", &fail_on_two).expect(1, &["as it was"]);
    assert_eq!(current(), "onea");
    assert_eq!(project.read("../restarts"), "onetwoone");

    assert_ne!(deploy("example/demo:2-cpu", "kill -9 $PPID").status, 0);
    project
        .try_sh("dunnage rollback --dir ../opt")
        .expect(0, &["cut short"]);
    assert_eq!(current(), "onea");

    deploy("example/demo:2-cpu", "true").expect(0, &[]);
    assert_eq!(current(), "twoa");
    project.sh("dunnage rollback --dir ../opt");
    assert_eq!(current(), "onea");

    project.sh("echo newer > ../opt/previous/lib/demo/a.dat");
    deploy("example/demo:2-cpu", "true").expect(1, &["/lib/demo/a.dat: content differs"]);
}

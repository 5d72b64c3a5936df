//! Deployments on the real engine, and in a folder.

use std::io::{Read, Write};
use std::net::TcpStream;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::repository::{Sweep, built_checkout};
use crate::support::{Project, have_docker, unique};
use crate::swapping::{GATED, gated_demo};

/// This repository's image, gated, with a container of an older one in service.
struct Service {
    project: Project,
    sweep: Sweep,
    version: String,
    address: String,
}

impl Service {
    fn start(options: &str) -> Self {
        let (project, sweep, version) = (built_checkout(), Sweep::new(), unique());
        let (name, options) = (&sweep.0, options.replace("NAME", &sweep.0));
        project.replace(
            "images/ollama.toml",
            "[config.env]",
            "[config.env]\nONLY_IN_OLD = \"1\"",
        );
        project.sh(&format!(
            "VERSION=old dunnage image --arch cpu --to docker-daemon:{name}:old; docker network create {name}"
        ));
        project.replace("images/ollama.toml", "ONLY_IN_OLD = \"1\"", "");
        project
            .sh(&format!("VERSION={version} dunnage image --arch cpu; dunnage gate maxusai/ollama:sync-{version}-cpu"));
        let address = project.sh(&format!("docker run -d --name {name} -p 127.0.0.1::11434 --restart always {options} {name}:old >&2; docker port {name} 11434"));
        let service = Self {
            project,
            sweep,
            version,
            address,
        };
        assert_eq!(service.answer(), "old");
        service
    }

    fn deploy(&self, version: &str) -> String {
        format!(
            "dunnage deploy maxusai/ollama:sync-{version}-cpu --container {}",
            self.sweep.0
        )
    }

    fn ask(address: &str) -> Option<String> {
        let (mut stream, mut answer) = (TcpStream::connect(address).ok()?, String::new());
        stream.set_read_timeout(Some(Duration::from_secs(2))).ok()?;
        stream
            .write_all(b"GET /api/version HTTP/1.0\r\nHost: localhost\r\n\r\n")
            .and_then(|()| stream.read_to_string(&mut answer))
            .ok()?;
        Some(
            serde_json::from_str::<Value>(answer.split("\r\n\r\n").nth(1)?).ok()?["version"]
                .as_str()?
                .into(),
        )
    }

    #[track_caller]
    fn answer(&self) -> String {
        Self::answer_at(&self.address)
    }

    #[track_caller]
    fn answer_at(address: &str) -> String {
        (0..400)
            .find_map(|_| {
                Self::ask(address)
                    .or_else(|| (std::thread::sleep(Duration::from_millis(25)), None).1)
            })
            .expect("no service")
    }

    fn inspect(&self, suffix: &str) -> Value {
        serde_json::from_str::<Value>(&self.project.sh(&format!(
            "docker container inspect {}{suffix}",
            self.sweep.0
        )))
        .unwrap()[0]
            .take()
    }
}

#[test]
fn deploy_swap_deploy_and_roll_back_while_a_client_keeps_asking() {
    if !have_docker() {
        return;
    }
    let service = Service::start(
        "-v /data --group-add 44 --device /dev/null:/dev/gpu --shm-size 70m -e OLLAMA_MAX_QUEUE=1 -e API_TOKEN=hunter2 -l team=x",
    );
    let Service {
        project, version, ..
    } = &service;
    let (name, swapped) = (&service.sweep.0, format!("{version}.1"));
    project.sh(&format!("docker network connect --alias llm {name} {name}"));
    project.replace(
        "images/ollama.toml",
        "[service]",
        "[service]\nenv = { OLLAMA_MAX_QUEUE = \"64\" }",
    );
    let before = service.inspect("");
    let plan = project
        .try_sh(&format!(
            "{} --dry-run; {0} --dry-run --json",
            service.deploy(version)
        ))
        .expect(0, &["OLLAMA_MAX_QUEUE: 1 -> 64", "API_TOKEN"]);
    assert!(!plan.stdout.contains("hunter2") && service.inspect("")["Id"] == before["Id"]);

    let (done, seen) = (AtomicBool::new(false), Mutex::new(Vec::new()));
    let await_answer = |wanted: &str| {
        let is_seen = |_| {
            (
                std::thread::sleep(Duration::from_millis(20)),
                seen.lock()
                    .unwrap()
                    .last()
                    .is_some_and(|last| last == wanted),
            )
                .1
        };
        assert!((0..500).any(is_seen), "the client never saw {wanted}");
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                let answer = Service::ask(&service.address);
                seen.lock().unwrap().extend(answer);
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        let steps = scope.spawn(|| {
            await_answer("old");
            project.sh(&format!(
                "{} --env MORE=1 --wait-idle 5",
                service.deploy(version)
            ));
            await_answer(version);
            project.append(
                "runtime/front/main.go",
                "\nfunc init() { println(\"edited\") }\n",
            );
            project.sh(&format!(
                "VERSION={swapped} dunnage swap maxusai/ollama:sync-{version}-cpu; {}",
                service.deploy(&swapped)
            ));
            await_answer(&swapped);
            project
                .try_sh(&service.deploy(&swapped))
                .expect(0, &["already runs"]);
            project.sh(&format!("dunnage rollback --container {name}"));
            await_answer(version);
        });
        let outcome = steps.join();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    let mut seen = seen.into_inner().unwrap();
    seen.dedup();
    assert_eq!(seen, ["old", version, &swapped, version]);

    let (after, kept) = (service.inspect(""), service.inspect(".dunnage-previous"));
    for key in ["GroupAdd", "Devices", "ShmSize", "RestartPolicy"] {
        assert_eq!(after["HostConfig"][key], before["HostConfig"][key], "{key}");
    }
    assert_eq!(
        [
            &after["Mounts"][0]["Name"],
            &after["Config"]["Labels"]["team"]
        ],
        [&before["Mounts"][0]["Name"], &json!("x")]
    );
    assert!(
        after["NetworkSettings"]["Networks"][name]["Aliases"]
            .as_array()
            .unwrap()
            .contains(&json!("llm"))
    );
    let env = after["Config"]["Env"].to_string();
    assert!(
        ["OLLAMA_MAX_QUEUE=64", "API_TOKEN=hunter2", "MORE=1"]
            .iter()
            .all(|pair| env.contains(pair))
            && !env.contains("ONLY_IN_OLD"),
        "{env}"
    );
    assert_eq!(
        [
            &kept["State"]["Running"],
            &kept["HostConfig"]["RestartPolicy"]["Name"]
        ],
        [&json!(false), &json!("no")]
    );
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
    let (name, before) = (&service.sweep.0, service.inspect(""));
    project
        .try_sh(&service.deploy("old"))
        .expect(1, &["has no gate"]);

    let swap = |stamp: &str| {
        format!(
            "VERSION={version}.{stamp} dunnage swap maxusai/ollama:sync-{version}-cpu; {}",
            service.deploy(&format!("{version}.{stamp}"))
        )
    };
    project.append(
        "runtime/front/main.go",
        "\nfunc init() { version = \"another\" }\n",
    );
    project.try_sh(&swap("liar")).expect(
        1,
        &["gave `another`", "the old container is back in service"],
    );
    project.write(
        "runtime/front/hang.go",
        "package main\n\nimport \"time\"\n\nfunc init() { time.Sleep(time.Hour) }\n",
    );
    let is_trying = format!("docker ps --format '{{{{.Image}}}}' | grep -q {version}.hang");
    let interrupted = format!(
        "{} & until {is_trying}; do sleep 0.1; done; kill $!; wait $!",
        swap("hang")
    );
    project
        .try_sh(&interrupted)
        .expect(3, &["interrupted", "the old container is back in service"]);
    project.sh("rm runtime/front/hang.go");
    project.append(
        "runtime/front/main.go",
        "\nfunc init() { panic(\"broken\") }\n",
    );
    project.try_sh(&swap("crash")).expect(
        1,
        &["panic: broken", "the old container is back in service"],
    );
    let after = service.inspect("");
    assert_eq!(
        (&after["Id"], &after["HostConfig"]["RestartPolicy"]),
        (&before["Id"], &before["HostConfig"]["RestartPolicy"])
    );
    assert_eq!(
        project.sh(&format!(
            "docker ps -a --format '{{{{.Names}}}}' --filter name={name}"
        )),
        *name
    );
    let address = project.sh(&format!("docker port {name} 11434"));
    assert_eq!(Service::answer_at(&address), "old");

    project.sh(&format!(
        "docker create --name {name}-c -l com.docker.compose.service=llm -l com.docker.compose.config-hash=1 {name}:old"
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
    let current =
        || project.sh("tail -c3 ../opt/current/bin/server; cat ../opt/current/lib/demo/link");
    project.sh("VERSION=2 dunnage image --arch cpu");
    deploy("example/demo:2-cpu", "true").expect(1, &["has no gate"]);
    project.sh(&format!("VERSION=2 dunnage swap {GATED}"));
    deploy(GATED, "tail -c3 ../opt/current/bin/server >> ../restarts").expect(0, &[]);
    deploy(
        "example/demo:2-cpu",
        "tail -c3 ../opt/current/bin/server >> ../restarts; ! grep -q two ../opt/current/bin/server",
    )
    .expect(1, &["as it was"]);
    assert_eq!(
        (&*current(), &*project.read("../restarts")),
        ("onea", "onetwoone")
    );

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

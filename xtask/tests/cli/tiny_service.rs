//! A service that builds in a moment, for the tests that run on every engine.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use serde_json::Value;

use crate::shared_engine::{Turn, watch_changes};
use crate::support::{Project, Ran};

pub struct TinyService {
    pub project: Project,
    turn: Turn,
}

impl TinyService {
    /// Versions `old`, which is in the engine as `NAME:old`, and `new`, which is gated.
    pub fn new() -> Self {
        let service = Self {
            project: Project::new(),
            turn: Turn::take(),
        };
        let project = &service.project;
        let recipe = format!(
            "name = 'tiny'
            tag = '{{version}}'
            front = 'server'
            [service]
            port = 80
            probes = [{{ path = '/', field = '/version', equals = '{{version}}' }}]
            [config]
            entrypoint = ['/server']
            labels.test = '{}'\n",
            service.name()
        );
        project.write(
            "payloads/server.toml",
            "[[files]]\nfrom = 'server'\nto = '/server'\n",
        );
        project.write("../server.c", include_str!("tiny_service.c"));

        project.write(
            "images/tiny.toml",
            format!("{recipe}env.ONLY_IN_OLD = '1'\n"),
        );
        service.build("old", "old");
        service.sh("dunnage copy tiny:old docker-daemon:NAME:old");
        project.write("images/tiny.toml", recipe);
        service.build("new", "new");
        service.sh("dunnage gate tiny:new");
        service
    }

    /// The name of its containers and images.
    pub fn name(&self) -> &str {
        &self.turn.name
    }

    /// Builds `tiny:VERSION`, which claims to be the version `says`.
    pub fn build(&self, version: &str, says: &str) {
        self.sh(&format!(
            "cc -static -o server ../server.c -DVERSION='\"{says}\"'
            VERSION={version} dunnage image --arch cpu"
        ));
    }

    /// A script in which `NAME` is [`TinyService::name`].
    pub fn try_sh(&self, script: &str) -> Ran {
        self.project.try_sh(&script.replace("NAME", self.name()))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).expect(0, &[]).stdout.trim_end().into()
    }

    pub fn inspect(&self) -> Value {
        let described = self.sh("docker container inspect NAME");
        serde_json::from_str::<Value>(&described).unwrap()[0].take()
    }

    /// What the container `NAME` answers.
    #[track_caller]
    pub fn answer(&self) -> Value {
        await_json(&self.sh("docker port NAME 80"), "/")
    }

    pub fn running(&self) -> String {
        self.sh("docker ps --format '{{.Names}}' --filter name=NAME")
    }

    /// Runs `command` to count the requests that change something. Then it runs it again for every
    /// `stride`th of them, kills it there, and calls `after_kill`.
    pub fn kill_at_each_step(&self, command: &str, stride: usize, after_kill: impl Fn(usize)) {
        let (changed, changes) = mpsc::channel();
        let address = watch_changes(&self.project, move || {
            // The last requests may come after the test has ended.
            let _ = changed.send(());
        });
        let relayed = format!("DOCKER_HOST={address} exec {command}");
        let relayed = relayed.replace("NAME", self.name());

        self.sh(&relayed);
        let steps = changes.try_iter().count();
        assert!(steps >= 4, "{steps}");
        after_kill(0);

        for step in (1..=steps).step_by(stride) {
            let mut shell = self.project.shell(&relayed);
            let mut child = shell
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            let mut seen = 0;
            while seen < step && child.try_wait().unwrap().is_none() {
                if changes.recv_timeout(Duration::from_millis(50)).is_ok() {
                    seen += 1;
                }
            }
            child.kill().unwrap();
            child.wait().unwrap();
            after_kill(step);

            // Requests that came after the kill must not count for the next run.
            while changes.try_recv().is_ok() {}
        }
    }
}

/// What the server at `address` answers for `path`, if it answers with JSON.
pub fn get_json(address: &str, path: &str) -> Option<Value> {
    let mut stream = TcpStream::connect(address).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(2))).ok()?;
    let request = format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n");
    stream.write_all(request.as_bytes()).ok()?;

    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    let (_headers, body) = response.split_once("\r\n\r\n")?;
    serde_json::from_str(body).ok()
}

/// Like [`get_json`], but gives the server ten seconds to start.
#[track_caller]
pub fn await_json(address: &str, path: &str) -> Value {
    for _ in 0..400 {
        match get_json(address, path) {
            Some(answer) => return answer,
            None => thread::sleep(Duration::from_millis(25)),
        }
    }
    panic!("nothing answers at {address}");
}

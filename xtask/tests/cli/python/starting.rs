//! `init` in a Python project, and the image that comes of it.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use dunnage_testkit::{have, require};
use serde_json::Value;

use super::{UV, pinned_project, unpack};
use crate::support::{Project, Ran, repository};

fn strings(list: &Value) -> Vec<&str> {
    let items = list.as_array().unwrap().iter();
    items.map(|item| item.as_str().unwrap()).collect()
}

/// Starts a program in the unpacked image, with the image's user and environment.
fn in_image(project: &Project, process: &Value) -> Command {
    let mut unshare = Command::new("/usr/bin/unshare");
    unshare
        .arg(format!("--map-user={}", process["user"]["uid"]))
        .arg(format!("--wd={}", process["cwd"].as_str().unwrap()))
        .arg("--root")
        .arg(project.outside("bundle/rootfs"))
        .env_clear();
    for variable in strings(&process["env"]) {
        let (name, value) = variable.split_once('=').unwrap();
        unshare.env(name, value);
    }
    unshare
}

fn get(address: &str, path: &str) -> Option<String> {
    for _ in 0..300 {
        let Ok(mut stream) = TcpStream::connect(address) else {
            sleep(Duration::from_millis(100));
            continue;
        };
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).ok()?;
        return Some(answer);
    }
    None
}

#[test]
fn init_writes_the_example_and_its_image_serves_as_a_user_with_nothing_to_compile() {
    let project = pinned_project();
    let has_namespaces = project.try_sh("unshare --map-user=1000 true").status == 0;
    if !have("uv") || !have("umoci") || !require("user namespaces", has_namespaces) {
        return;
    }
    let example = repository().join("examples/python-service");
    project.sh(&format!(
        "example='{}'
        cp -r \"$example\"/src \"$example\"/pyproject.toml .
        {UV} lock
        dunnage init
        for part in images payloads checksums; do diff -r $part \"$example\"/$part; done",
        example.display()
    ));
    unpack(&project);
    let process = &project.sh_json("cat ../bundle/config.json")["process"];

    // With -v, Python says of each module whether its code came from bytecode or from source.
    let script = "import ctypes, importlib.metadata, markupsafe._speedups, ssl, waitress
assert importlib.metadata.version('greeter') == '1.0'
ctypes.CDLL('libmvec.so.1')
assert ssl.create_default_context().cert_store_stats()['x509_ca'] > 50";
    let mut python = in_image(&project, process);
    let ran = Ran::of(python.args(["python", "-Bvc", script]));
    let ran = ran.expect(0, &["waitress/__pycache__"]);
    let is_compiled = |line: &&str| line.starts_with("# code object") && line.ends_with(".py");
    assert_eq!(ran.stderr.lines().find(is_compiled), None);

    let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    let address = free.unwrap().to_string();
    let mut server = in_image(&project, process)
        .args(strings(&process["args"]))
        .env("LISTEN", &address)
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let answer = get(&address, "/a&b");
    server.kill().unwrap();
    server.wait().unwrap();
    let answer = answer.unwrap();
    assert!(
        answer.contains("Hello, a&amp;b, from user 1000."),
        "{answer}"
    );

    project.sh("dunnage gate greeter:1-cpu --exec true");
    project.write("src/greeter/more.py", "");
    project.sh("VERSION=2 dunnage swap greeter:1-cpu; dunnage verify greeter:2-cpu");
    project.append("uv.lock", "# changed\n");
    project
        .try_sh("VERSION=3 dunnage swap greeter:1-cpu")
        .expect(1, &["uv.lock"]);
}

#[test]
fn init_says_what_a_python_project_lacks() {
    let project = Project::new();
    let init = || project.try_sh("dunnage init");
    project.write("pyproject.toml", "[project]\nname = 'app'\n");
    init().expect(2, &["uv lock"]);
    project.write("uv.lock", "");
    init().expect(2, &["[project.scripts]"]);
    project.append("pyproject.toml", "scripts.app = 'gone.cli:main'\n");
    init().expect(2, &["the module `gone`"]);
    assert!(!project.path("images").exists());
}

#[test]
fn init_takes_every_package_of_a_flat_project_and_reads_past_comments() {
    let project = pinned_project();
    let manifest =
        "[project]\nname = 'app'\nrequires-python = '>=3.11'\nscripts.app = 'app:main'\n";
    project.write("pyproject.toml", manifest);
    project.write("uv.lock", "");
    for package in ["app", "common", "tests"] {
        project.write(&format!("{package}/__init__.py"), "");
    }
    project.write(".python-version", "3.9\n");
    project
        .try_sh("dunnage init")
        .expect(2, &[">=3.11", ".python-version"]);

    project.write(".python-version", "# was 3.9\r\n3.12\r\n");
    project.sh("dunnage init");
    assert!(project.read("payloads/packages.toml").contains("3.12"));
    let taken = project.sh("sed -n 's/^to = //p' payloads/app.toml | xargs");
    assert_eq!(taken, "/app/app /app/common");
}

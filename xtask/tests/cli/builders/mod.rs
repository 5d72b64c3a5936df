//! `--builder`, on three private engines:
//!
//! ```text
//! cargo ci --engine docker+builders cargo test --test cli -- --ignored --test-threads=1 builders::
//! ```
//!
//! These have no network, so the toolchains must be in the tests' store. In `cargo ci`, the test
//! `another_path_umask` has fetched them.
//!
//! `default` and `doomed` have the containerd store, and `classic` has Docker's older one.

mod failures;
mod files;
mod kinds;

use crate::steps::{PACK, with_payload};
use crate::support::{Project, unique};

/// A project with a store of its own, whose `command` steps have no toolchain to fetch or send.
fn with_commands(payload: &str) -> Project {
    let project = with_payload(payload);
    project.write("checksums/linux-64.toml", "format = 1\nsets.'@cc' = []\n");
    project.write("src/nonce", unique());
    project
}

/// A payload that takes all that the step `make` writes.
fn payload_of(keys: &str, script: &str) -> String {
    format!(
        "files = [{{ step = 'make', to = '/app' }}]
        [command.make]
        inputs = ['src']
        {keys}
        run = '''\n{script}\n'''\n"
    )
}

/// Builds on `builder`, and prints a file of the result.
#[track_caller]
fn built_on(builder: &str, project: &Project, name: &str) -> String {
    project.sh(&format!(
        "{PACK} --builder {builder}; tar -xzOf ../out.tgz app/{name}"
    ))
}

/// The megabytes that buildx says it has sent for the steps whose labels match `steps`, since this
/// was last asked.
fn megabytes_sent(project: &Project, steps: &str) -> f64 {
    let logs = format!("\"$DUNNAGE_CACHE\"/v1/logs/buildx.*.{steps}-*.log");
    let printed = project.sh(&format!("cat {logs}; rm {logs}"));
    let mut megabytes = 0.0;
    // Such as `#5 transferring context: 12.3MB 0.1s done`.
    for line in printed.lines().filter(|line| line.ends_with(" done")) {
        let ["transferring", _, size, ..] = line.split(' ').skip(1).collect::<Vec<_>>()[..] else {
            continue;
        };
        let (number, unit) = size.split_at(size.find(char::is_alphabetic).unwrap());
        let scale = match unit {
            "GB" => 1e3,
            "MB" => 1.0,
            "kB" => 1e-3,
            _ => 1e-6,
        };
        megabytes += number.parse::<f64>().unwrap() * scale;
    }
    megabytes
}

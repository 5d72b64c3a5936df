//! `cargo benchmark [INPUT]… [JOB NUMBER]…`: times whole commands beside their peers, and prints a table of ratios.
//!
//! Besides the tests' peers it needs Docker, buildah, lddtree and GNU time. `RUNS` sets how often each side runs.

mod inputs;
mod jobs;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use dunnage_testkit::registry::Registry;
use dunnage_testkit::run;

use jobs::{JOBS, Job, PRELUDE};

struct Track {
    folder: PathBuf,
    binaries: PathBuf,
    arch: &'static str,
}

#[derive(Clone, Copy)]
struct Lap {
    seconds: f64,
    /// Of the largest process.
    resident_mb: u64,
    /// Of the layers in the layout `out`, for the jobs that write one.
    written: u64,
}

impl Track {
    fn run(&self, script: &str, registry: &str, number: usize) -> Lap {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(
            [self.binaries.clone()]
                .into_iter()
                .chain(env::split_paths(&inherited)),
        )
        .expect("PATH is valid");
        let mut shell = Command::new("/usr/bin/time");
        shell
            .args([
                "-f",
                "%M",
                "-o",
                "resident",
                "sh",
                "-ec",
                &format!("{PRELUDE}\n{script}"),
            ])
            .current_dir(&self.folder);
        shell
            .env("PATH", path)
            .env("DUNNAGE_CACHE", self.folder.join("cache"))
            .env("VERSION", "1")
            .env("ARCH", self.arch);
        let started = Instant::now();
        run(shell
            .env("REGISTRY", registry)
            .env("RUN", number.to_string()));
        let seconds = started.elapsed().as_secs_f64();
        let kilobytes: u64 = fs::read_to_string(self.folder.join("resident"))
            .ok()
            .and_then(|text| text.trim().parse().ok())
            .expect("GNU time");
        let blobs = fs::read_dir(self.folder.join("out/blobs/sha256"))
            .into_iter()
            .flatten()
            .flatten();
        Lap {
            seconds,
            resident_mb: kilobytes / 1000,
            written: blobs
                .filter(|blob| !is_json(&blob.path()))
                .filter_map(|blob| Some(blob.metadata().ok()?.len()))
                .sum(),
        }
    }

    /// The two sides take turns, and the median of each counts.
    fn race(&self, job: &Job, runs: usize) -> [Lap; 2] {
        let registry = Registry::distribution().expect("docker-registry is installed");
        // A race that failed has left its gigabytes behind.
        self.run(&format!("clean_up; {}", job.prepare), &registry.host, 0);
        let mut laps = [Vec::new(), Vec::new()];
        for number in 0..2 * runs {
            // A job with nothing prepared gets an empty registry, which cannot already have its blobs.
            let empty = job
                .prepare
                .is_empty()
                .then(Registry::distribution)
                .flatten();
            let host = &empty.as_ref().unwrap_or(&registry).host;
            // Neither side pays for the other's writes, or for inputs that have left the page cache.
            self.run(
                &format!(
                    "{}\nsync; find payload front -type f -exec cat {{}} + > /dev/null",
                    job.reset
                ),
                host,
                number,
            );
            laps[number % 2].push(self.run([job.ours, job.peer][number % 2], host, number));
        }
        self.run("clean_up", &registry.host, 0);
        laps.map(|mut laps| {
            laps.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
            laps[laps.len() / 2]
        })
    }
}

fn is_json(file: &Path) -> bool {
    let mut start = [0];
    fs::File::open(file)
        .and_then(|mut file| file.read_exact(&mut start))
        .is_ok()
        && start == *b"{"
}

fn main() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(3)
        .expect("this crate is in xtask/dev");
    run(Command::new("cargo")
        .args(["build", "--locked", "--release", "--package", "dunnage"])
        .current_dir(root));
    let (numbers, names): (Vec<String>, Vec<String>) = env::args()
        .skip(1)
        .partition(|word| word.parse::<usize>().is_ok());
    let runs = env::var("RUNS")
        .ok()
        .and_then(|runs| runs.parse().ok())
        .unwrap_or(3);

    println!(
        "| input | job | peer | dunnage, s | peer, s | ratio | goal | memory, MB | size against the peer's |\n|---|---|---|---|---|---|---|---|---|"
    );
    for (number, (name, arch, script)) in inputs::INPUTS.into_iter().enumerate() {
        let track = Track {
            folder: root.join("target/benchmark").join(name),
            binaries: root.join("target/release"),
            arch,
        };
        let is_wanted = names.is_empty() || names.iter().any(|wanted| wanted == name);
        // The largest input is made from the first.
        if is_wanted || number == 0 {
            inputs::make(&track.folder, script);
        }
        for (_, job) in (1..).zip(&JOBS).filter(|(number, _)| {
            is_wanted && (numbers.is_empty() || numbers.contains(&number.to_string()))
        }) {
            let [ours, peer] = track.race(job, runs);
            let size = if peer.written == 0 {
                String::new()
            } else {
                format!("{:.1}%", 100.0 * ours.written as f64 / peer.written as f64)
            };
            let (times, ratio) = (
                format!("{:.2} | {:.2}", ours.seconds, peer.seconds),
                peer.seconds / ours.seconds,
            );
            println!(
                "| {name} | {} | {} | {times} | {ratio:.1}× | {}× | {} | {size} |",
                job.name, job.peer_name, job.goal, ours.resident_mb
            );
        }
    }
}

//! Runs a job's two sides in turn, and measures them.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use dunnage_testkit::registry::Registry;
use dunnage_testkit::run;

use crate::jobs::{Job, PRELUDE};

/// Neither side should pay for the other's writes, or for inputs that have left the page cache.
const SETTLE: &str = "sync; find payload front -type f -exec cat {} + > /dev/null";
/// Where GNU time writes the peak memory, in kilobytes.
const MEMORY_FILE: &str = "resident";

/// One input, ready to be timed.
pub struct Bench {
    pub folder: PathBuf,
    /// The folder that holds dunnage.
    pub binaries: PathBuf,
    pub arch: &'static str,
}

#[derive(Clone, Copy)]
pub struct Measurement {
    pub seconds: f64,
    /// Of the largest process.
    pub resident_mb: u64,
    /// In the layout `out`, for the jobs that write one.
    pub layer_bytes: u64,
}

pub struct Medians {
    pub ours: Measurement,
    pub peer: Measurement,
}

impl Bench {
    pub fn compare(&self, job: &Job, runs: usize) -> Medians {
        let registry = start_registry();
        // A job that failed earlier has left its gigabytes behind.
        self.run(&format!("clean_up; {}", job.prepare), &registry, 0);

        let mut ours = Vec::new();
        let mut peer = Vec::new();
        for round in 0..runs {
            ours.push(self.reset_and_run(job, job.ours, &registry, 2 * round));
            peer.push(self.reset_and_run(job, job.peer, &registry, 2 * round + 1));
        }

        self.run("clean_up", &registry, 0);
        Medians {
            ours: median(ours),
            peer: median(peer),
        }
    }

    fn reset_and_run(
        &self,
        job: &Job,
        script: &str,
        prepared: &Registry,
        number: usize,
    ) -> Measurement {
        // A job with nothing prepared gets an empty registry, which cannot already have its blobs.
        let empty = job.prepare.is_empty().then(start_registry);
        let registry = empty.as_ref().unwrap_or(prepared);

        self.run(&format!("{}\n{SETTLE}", job.reset), registry, number);
        self.run(script, registry, number)
    }

    /// The script gets `number` as `$RUN`, for names that no earlier run has used.
    pub fn run(&self, script: &str, registry: &Registry, number: usize) -> Measurement {
        let mut path = vec![self.binaries.clone()];
        path.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));

        let mut shell = Command::new("/usr/bin/time");
        shell
            .args(["-f", "%M", "-o", MEMORY_FILE])
            .args(["sh", "-ec", &format!("{PRELUDE}\n{script}")])
            .current_dir(&self.folder)
            .env("PATH", env::join_paths(path).expect("PATH is valid"))
            .env("DUNNAGE_CACHE", self.folder.join("cache"))
            .env("VERSION", "1")
            .env("ARCH", self.arch)
            .env("REGISTRY", &registry.host)
            .env("RUN", number.to_string());

        let started = Instant::now();
        run(&mut shell);
        Measurement {
            seconds: started.elapsed().as_secs_f64(),
            resident_mb: self.resident_mb(),
            layer_bytes: layers_in(&self.folder.join("out")).values().sum(),
        }
    }

    fn resident_mb(&self) -> u64 {
        let text = fs::read_to_string(self.folder.join(MEMORY_FILE)).expect("GNU time wrote it");
        let kilobytes: u64 = text.trim().parse().expect("GNU time wrote a number");
        kilobytes / 1000
    }
}

/// The size of each blob in a layout that is no document.
pub fn layers_in(layout: &Path) -> BTreeMap<PathBuf, u64> {
    let blobs = fs::read_dir(layout.join("blobs/sha256"))
        .into_iter()
        .flatten();
    let layers = blobs.flatten().filter(|blob| !is_json(&blob.path()));
    let with_size = |blob: fs::DirEntry| Some((blob.path(), blob.metadata().ok()?.len()));
    layers.filter_map(with_size).collect()
}

pub fn start_registry() -> Registry {
    Registry::distribution().expect("docker-registry is installed")
}

fn median(mut measurements: Vec<Measurement>) -> Measurement {
    measurements.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    measurements[measurements.len() / 2]
}

fn is_json(file: &Path) -> bool {
    let mut first = [0];
    let read = fs::File::open(file).and_then(|mut file| file.read_exact(&mut first));
    read.is_ok() && first == *b"{"
}

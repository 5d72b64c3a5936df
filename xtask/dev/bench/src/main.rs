//! `cargo benchmark [INPUT]… [JOB NUMBER]…`: times whole commands beside their peers, and prints a
//! table of ratios.
//!
//! Besides the tests' peers it needs Docker with buildx, buildah, lddtree and GNU time. `RUNS` sets how
//! often each side runs. With 0 the inputs are only made, for an engine that has no network.

mod cuda;
mod inputs;
mod jobs;
mod python;
mod timing;

use std::env;
use std::path::Path;
use std::process::Command;

use dunnage_testkit::run;

use inputs::{INPUTS, Input};
use jobs::{JOBS, Job};
use python::{STACKS, Stack, Stage};
use timing::{Bench, Measurement, Medians};

const DEFAULT_RUNS: usize = 3;
const COLUMNS: [&str; 9] = [
    "input",
    "job",
    "peer",
    "dunnage, s",
    "peer, s",
    "ratio",
    "goal",
    "memory, MB",
    "size against the peer's",
];

/// What the command line asks for. An empty list means all.
#[derive(Default)]
struct Selection {
    inputs: Vec<String>,
    /// Counted from 1.
    jobs: Vec<usize>,
}

impl Selection {
    fn from_arguments() -> Self {
        let mut selection = Self::default();
        for word in env::args().skip(1) {
            match word.parse() {
                Ok(number) => selection.jobs.push(number),
                Err(_) => selection.inputs.push(word),
            }
        }
        selection
    }

    fn has_input(&self, input: &str) -> bool {
        self.inputs.is_empty() || self.inputs.iter().any(|name| name == input)
    }

    fn has_job(&self, number: usize) -> bool {
        self.jobs.is_empty() || self.jobs.contains(&number)
    }
}

fn main() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(3)
        .expect("this crate is in xtask/dev");
    let selection = Selection::from_arguments();
    let runs = env::var("RUNS").ok().and_then(|runs| runs.parse().ok());
    let runs = runs.unwrap_or(DEFAULT_RUNS);

    let mut cargo = Command::new("cargo");
    cargo.args(["build", "--locked", "--release", "--package", "dunnage"]);
    run(cargo.current_dir(root));

    println!("| {} |", COLUMNS.join(" | "));
    println!("|{}", "---|".repeat(COLUMNS.len()));
    for input in INPUTS
        .iter()
        .filter(|input| selection.has_input(input.name))
    {
        let bench = Bench {
            folder: input.make(&root.join("target/benchmark")),
            binaries: root.join("target/release"),
            arch: input.arch,
        };
        for (number, job) in (1..).zip(JOBS) {
            if selection.has_job(number) && runs > 0 {
                print_row(input, job, &bench.compare(job, runs));
            }
        }
    }
    for stack in STACKS
        .iter()
        .filter(|stack| selection.has_input(stack.name))
    {
        let report = |stage: &Stage, sides| print_stage(stack, stage, sides);
        stack.compare(
            &root.join("target/benchmark"),
            root.join("target/release"),
            runs > 0,
            report,
        );
    }
    if selection.has_input(cuda::NAME) && runs > 0 {
        let rows = cuda::compare(
            &root.join("target/benchmark"),
            root.join("target/release"),
            &root.join("examples/cmake-cuda/checksums"),
        );
        rows.iter().for_each(print_native_build);
    }
}

fn print_native_build(row: &cuda::Row) {
    let cells: [String; COLUMNS.len()] = [
        cuda::NAME.into(),
        row.job.into(),
        cuda::PEER.into(),
        format!("{:.2}", row.ours.seconds),
        format!("{:.2}", row.peer.seconds),
        format!("{:.2}×", row.peer.seconds / row.ours.seconds),
        row.goal.into(),
        row.ours.resident_mb.to_string(),
        String::new(),
    ];
    println!("| {} |", cells.join(" | "));
}

fn print_stage(stack: &Stack, stage: &Stage, [ours, peer]: [Measurement; 2]) {
    let megabytes = |side: Measurement| side.layer_bytes as f64 / 1e6;
    let cells: [String; COLUMNS.len()] = [
        stack.name.into(),
        stage.name.into(),
        stage.peer_name.into(),
        format!("{:.2}", ours.seconds),
        format!("{:.2}", peer.seconds),
        format!("{:.1}×", peer.seconds / ours.seconds),
        String::new(),
        ours.resident_mb.to_string(),
        format!(
            "{:.2} MB new, against {:.2}",
            megabytes(ours),
            megabytes(peer)
        ),
    ];
    println!("| {} |", cells.join(" | "));
}

fn print_row(input: &Input, job: &Job, Medians { ours, peer }: &Medians) {
    let size = match peer.layer_bytes {
        0 => String::new(),
        theirs => format!("{:.1}%", 100.0 * ours.layer_bytes as f64 / theirs as f64),
    };
    let cells: [String; COLUMNS.len()] = [
        input.name.into(),
        job.name.into(),
        job.peer_name.into(),
        format!("{:.2}", ours.seconds),
        format!("{:.2}", peer.seconds),
        format!("{:.1}×", peer.seconds / ours.seconds),
        format!("{}×", job.goal),
        ours.resident_mb.to_string(),
        size,
    ];
    println!("| {} |", cells.join(" | "));
}

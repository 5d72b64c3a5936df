//! A Python service's life, beside BuildKit with uv. The engine must have BuildKit and the
//! containerd store.

mod stages;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

pub use stages::Stage;
use stages::{FUNCTIONS, STAGES};

use crate::timing::{Bench, Measurement, layers_in, start_registry};

/// The lock names the wheels' address, so the port is fixed.
const INDEX_PORT: &str = "48620";

pub struct Stack {
    pub name: &'static str,
    arch: &'static str,
    requirements: &'static str,
    /// What the service imports before it answers.
    module: &'static str,
    /// How many small packages are made up besides.
    generated: u32,
}

pub const STACKS: &[Stack] = &[
    Stack {
        name: "pytorch",
        arch: "sm_90",
        requirements: "torch==2.11.0 numpy==2.2.6 fastapi uvicorn safetensors",
        module: "torch",
        generated: 0,
    },
    Stack {
        name: "jax",
        arch: "cpu",
        requirements: "jax==0.7.1 fastapi uvicorn",
        module: "jax",
        generated: 0,
    },
    Stack {
        name: "small-packages",
        arch: "cpu",
        requirements: "fastapi uvicorn",
        module: "fastapi",
        generated: 300,
    },
];

/// Serves a folder of wheels until it is dropped.
struct Index(Child);

impl Index {
    fn serve(wheels: &Path) -> Self {
        let mut server = Command::new("python3");
        server.args(["-m", "http.server", "--bind", "127.0.0.1", INDEX_PORT]);
        server.arg("--directory").arg(wheels);
        let quiet = server.stdout(Stdio::null()).stderr(Stdio::null());
        Self(quiet.spawn().expect("python3 starts"))
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Stack {
    /// Calls `report` after each stage, with our measurement and the peer's.
    pub fn compare(
        &self,
        parent: &Path,
        binaries: PathBuf,
        is_timed: bool,
        report: impl Fn(&Stage, [Measurement; 2]),
    ) {
        let bench = Bench {
            folder: parent.join(self.name),
            binaries,
            arch: self.arch,
        };
        let registry = start_registry();
        let _index = Index::serve(&bench.folder.join("wheels"));
        let run = |script: &str| bench.run(&format!("{FUNCTIONS}\n{script}"), &registry, 0);
        self.make(&bench.folder, run);
        if !is_timed {
            return;
        }

        for stage in STAGES {
            run(stage.prepare);
            let sides = [("ours", stage.ours), ("peer", stage.peer)];
            let measured = sides.map(|(layout, script)| {
                let layout = bench.folder.join(layout);
                let before = layers_in(&layout);
                run("sync");
                let mut measurement = run(script);
                measurement.layer_bytes = new_bytes(&before, &layers_in(&layout));
                run(stage.tidy);
                measurement
            });
            report(stage, measured);
        }
    }

    fn make(&self, folder: &Path, run: impl Fn(&str) -> Measurement) {
        if folder.join("whole").exists() {
            return;
        }
        eprintln!("making {}", folder.display());
        for leftover in ["app", "cache", "first-cache"] {
            let _ = fs::remove_dir_all(folder.join(leftover));
        }
        fs::create_dir_all(folder).expect("the benchmark's folder can be made");
        run(&format!(
            "export INDEX=http://127.0.0.1:{INDEX_PORT}/ GENERATED={} MODULE={}
            set -- {}
            {}
            touch ../whole",
            self.generated,
            self.module,
            self.requirements,
            include_str!("make.sh")
        ));
    }
}

fn new_bytes(before: &BTreeMap<PathBuf, u64>, after: &BTreeMap<PathBuf, u64>) -> u64 {
    let new = after.iter().filter(|(blob, _)| !before.contains_key(*blob));
    new.map(|(_, size)| size).sum()
}

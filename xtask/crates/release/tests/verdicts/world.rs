//! A tiny project, and the verbs on it as library calls.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_assemble::BuildRequest;
use dunnage_assemble::stamp::Stamp;
use dunnage_inspect::Target;
use dunnage_oci::Reference;
use dunnage_recipe::Project;
use dunnage_release::runs::Rules;
use dunnage_release::verbs::build::Build;
use dunnage_release::verbs::copy::copy;
use dunnage_release::verbs::gate::{Claims, Gating, Recording, Tests};
use dunnage_release::verbs::swap::Swap;
use dunnage_release::verbs::verify::{Verification, Verified, Verify};
use dunnage_release::{History, Keys, Machine, Verdict, verdict};
use dunnage_remote::registry::Registries;
use dunnage_store::{Digest, Result, Store};
use dunnage_testkit::{run, smallest_program};
use jiff::{SignedDuration, Timestamp};

pub struct World {
    folder: tempfile::TempDir,
    project: Project,
}

/// One gate to run.
pub struct Trial<'a> {
    pub passes: bool,
    pub keys: &'a Keys,
    /// How far the clock of the machine is off.
    pub skew_hours: i64,
    /// What happens after the gate has begun, and before it is recorded.
    pub meanwhile: &'a dyn Fn(),
}

impl<'a> Trial<'a> {
    pub const PASS: Trial<'static> = Trial {
        passes: true,
        keys: &Keys::NONE,
        skew_hours: 0,
        meanwhile: &|| {},
    };
    pub const FAIL: Trial<'static> = Trial {
        passes: false,
        ..Self::PASS
    };

    pub fn signed_by(self, keys: &'a Keys) -> Self {
        Self { keys, ..self }
    }

    pub fn with_skew(self, skew_hours: i64) -> Self {
        Self { skew_hours, ..self }
    }
}

impl World {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("project");
        for (name, text) in [
            (
                "images/demo.toml",
                "name = 'demo'\ntag = '{version}'\npayloads = ['data']\nfront = 'server'\n\
                 config.entrypoint = ['/server']",
            ),
            (
                "payloads/data.toml",
                "[[files]]\nfrom = 'data'\nto = '/data'",
            ),
            (
                "payloads/server.toml",
                "[[files]]\nfrom = 'server'\nto = '/server'\nmode = 0o755",
            ),
            ("data", "weights"),
        ] {
            fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            fs::write(root.join(name), text).unwrap();
        }

        let project = Project::at(&root).unwrap();
        Self { folder, project }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A new process on the machine of that name.
    pub fn machine(&self, name: &str) -> Machine {
        let store = Store::open(&self.path(name)).unwrap();
        Machine::new(store, Registries::new(Vec::new()), None)
    }

    pub fn layout(&self, name: &str, version: u32) -> Reference {
        Reference::Layout(self.path(name), Some(version.to_string()))
    }

    pub fn keys(&self, name: &str) -> Keys {
        let file = self.path(name);
        let generate = "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out";
        run(Command::new("openssl").args(generate.split(' ')).arg(&file));
        Keys::private(Some(&file)).unwrap()
    }

    fn write_front(&self, version: u32) {
        let program = [smallest_program(), version.to_le_bytes().into()].concat();
        fs::write(self.project.root().join("server"), program).unwrap();
    }

    /// Builds a version into the machine's store.
    pub fn build(&self, machine: &str, version: u32) -> Digest {
        self.write_front(version);
        let request = BuildRequest {
            project: &self.project,
            recipe: &self.project.recipe(None).unwrap(),
            targets: &[Target::Cpu],
            stamp: &stamp(version),
        };
        let build = Build {
            request,
            release: false,
            reproduce: false,
            caches: Default::default(),
            builders: None,
        };
        let published = build.image(&self.machine(machine), &[], &Keys::NONE);
        published.unwrap().unwrap().built.opened.image.digest()
    }

    pub fn gate(&self, machine: &str, image: &Reference, trial: Trial) -> Recording {
        // The clock is read once the tests are done.
        let clock = || {
            (trial.meanwhile)();
            Timestamp::now() + SignedDuration::from_hours(trial.skew_hours)
        };
        let gating = Gating {
            image,
            project: None,
            rules: &Rules::default(),
            keys: trial.keys,
            claims: Claims::default(),
            tests: Tests {
                exec: Some(if trial.passes { "true" } else { "false" }),
                ..Tests::default()
            },
            record: None,
            clock: &clock,
        };
        let mut gates = gating.run(&self.machine(machine), &[]).unwrap();
        gates.each.remove(0).1.unwrap().unwrap()
    }

    /// Swaps `gated` to a version, into the machine's store.
    pub fn swap(
        &self,
        machine: &str,
        gated: &Reference,
        version: u32,
        keys: &Keys,
    ) -> Result<Digest> {
        self.write_front(version);
        let swap = Swap {
            gated,
            project: Some(&self.project),
            stamp: &stamp(version),
            binaries: &[],
            front: None,
            waivers: &[],
            release: false,
            keys,
            to: &[],
            caches: Default::default(),
        };
        Ok(swap.run(&self.machine(machine))?.unwrap().digest)
    }

    pub fn copy(&self, machine: &str, from: &Reference, to: &Reference) {
        copy(&self.machine(machine), from, to).unwrap();
    }

    pub fn verify(&self, machine: &str, image: &Reference, keys: &Keys) -> Result<Verified> {
        let verify = Verify {
            image,
            against: None,
            front: None,
            bytes_only: false,
            trust: &keys.trust,
        };
        match verify.run(&self.machine(machine))? {
            Verification::OfImage(verified) => Ok(*verified),
            Verification::OfIndex(_) => panic!("{image} is an index"),
        }
    }

    /// `fit`, `failed` or `ungated`.
    pub fn verdict(&self, machine: &str, image: &Reference, keys: &Keys) -> &'static str {
        let machine = self.machine(machine);
        let opened = machine.places.open(image).unwrap();
        let history = History::gather(&opened, machine.local(), &keys.trust).unwrap();
        match verdict(&history).unwrap() {
            Verdict::Fit(_) => "fit",
            Verdict::Failed(_) => "failed",
            Verdict::Ungated(_) => "ungated",
        }
    }
}

pub fn stored(version: u32) -> Reference {
    format!("demo:{version}").parse().unwrap()
}

fn stamp(version: u32) -> Stamp {
    Stamp::new(Path::new("/"), Some(&version.to_string())).unwrap()
}

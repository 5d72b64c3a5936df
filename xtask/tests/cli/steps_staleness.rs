//! A cache never changes a result. Each test makes random edits and builds after each, and compares
//! every such warm build with a cold build of the same files.
//!
//! `DUNNAGE_TEST_EDITS` sets the number of edits, and `DUNNAGE_TEST_SEED` chooses them.

use std::collections::BTreeMap;
use std::env;
use std::fs::File;
use std::os::unix::fs::symlink;
use std::time::SystemTime;

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::shared_engine::have_docker;
use crate::steps::{PACK, with_step};
use crate::steps_cargo::HOST_LIBRARIES;
use crate::support::{Project, unique};

#[derive(Clone, Copy, Debug)]
enum Edit {
    /// It keeps the file's size and time.
    Rewrite,
    Delete,
    Relink,
    ChangeSetting,
    Add,
}

const EDITS: [Edit; 5] = [
    Edit::Rewrite,
    Edit::Delete,
    Edit::Relink,
    Edit::ChangeSetting,
    Edit::Add,
];

/// What the edits change. Every value is of four digits, so that no edit changes a size.
#[derive(Clone, Debug)]
struct State {
    /// The file `parts/pN` holds a value.
    parts: BTreeMap<u32, u32>,
    /// `parts/p0` is a link to one of two files outside that folder.
    link: u32,
    setting: u32,
}

/// One kind of step.
struct Subject {
    kind: &'static str,
    arch: &'static str,
    /// The keys of its table. They hold `SETTING`, which must reach the output, and `NONCE`, which
    /// must not.
    keys: &'static str,
    /// The files that no edit touches.
    files: &'static [(&'static str, &'static str)],
    /// The ending of the names of the parts, and their text, which holds `VALUE`.
    ending: &'static str,
    text: &'static str,
    default_edits: usize,
}

const PLAIN: Subject = Subject {
    kind: "",
    arch: "cpu",
    keys: "",
    files: &[],
    ending: "",
    text: "VALUE\n",
    default_edits: EDITS.len(),
};

fn number_from_env(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// The first state, and the one after each edit. Every kind of edit comes once before any repeats.
fn random_states(seed: u64, edits: u64) -> Vec<State> {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    let mut below = |limit: usize| random.next_u32() as usize % limit;
    let mut state = State {
        parts: [(1, 1001), (2, 1002), (3, 1003)].into(),
        link: 0,
        setting: 1000,
    };
    let mut states = vec![state.clone()];
    let mut untried = Vec::new();
    for round in 0..edits as u32 {
        if untried.is_empty() {
            untried = EDITS.to_vec();
        }
        let value = 2000 + round;
        let part = *state.parts.keys().nth(below(state.parts.len())).unwrap();
        match untried.swap_remove(below(untried.len())) {
            Edit::Rewrite => _ = state.parts.insert(part, value),
            Edit::Delete => _ = state.parts.remove(&part),
            Edit::Relink => state.link = 1 - state.link,
            Edit::ChangeSetting => state.setting = value,
            Edit::Add => _ = state.parts.insert(value, value),
        }
        states.push(state.clone());
    }
    states
}

impl Subject {
    fn assert_warm_equals_cold(&self) {
        let seed = number_from_env("DUNNAGE_TEST_SEED", 1);
        let states = random_states(
            seed,
            number_from_env("DUNNAGE_TEST_EDITS", self.default_edits as u64),
        );
        let step = format!("s{}", unique());
        let project = Project::with_toolchains();
        project.write("images/app.toml", "name = 'app'\npayloads = ['app']\n");
        for (name, text) in self.files {
            project.write(name, text);
        }

        let nonce = unique();
        let build = |state, nonce: &str| self.build(&project, &step, state, nonce);
        let warm: Vec<_> = states.iter().map(|state| build(state, &nonce)).collect();

        // A step's folder holds its cache, and a new nonce keeps its last result from being reused.
        let remove_folders = format!("rm -rf $DUNNAGE_CACHE/v1/work/{}.{step}*", self.kind);
        for number in 1..states.len() {
            let edit = format!("seed {seed}: {:?}", &states[number - 1..=number]);
            assert_ne!(warm[number], warm[number - 1], "the edit was lost; {edit}");
            project.sh(&remove_folders);
            assert_eq!(warm[number], build(&states[number], &unique()), "{edit}");
        }
        project.sh(&remove_folders);
    }

    /// Returns the hash of what the step made.
    fn build(&self, project: &Project, step: &str, state: &State, nonce: &str) -> String {
        let keys = self.keys.replace("SETTING", &state.setting.to_string());
        let payload = format!(
            "{HOST_LIBRARIES}\nfiles = [{{ step = '{step}', to = '/app' }}]\n[{}.{step}]\n{}",
            self.kind,
            keys.replace("NONCE", nonce)
        );
        project.write("payloads/app.toml", payload);
        self.write_parts(project, state);
        project.sh(&format!(
            "dunnage lock >&2; dunnage payload --arch {} --out ../out.tgz >&2; sha256sum ../out.tgz",
            self.arch
        ))
    }

    fn write_parts(&self, project: &Project, state: &State) {
        let write = |name: String, value: u32| {
            project.write(&name, self.text.replace("VALUE", &value.to_string()));
            let file = File::open(project.path(&name)).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        };
        let part = |number: u32| format!("parts/p{number}{}", self.ending);
        project.sh("rm -f parts/p*");
        for (number, value) in &state.parts {
            write(part(*number), *value);
        }
        for number in 0..2 {
            write(format!("linked/{number}"), 9000 + number);
        }
        symlink(format!("../linked/{}", state.link), project.path(&part(0))).unwrap();

        // C cannot include a whole folder.
        let numbers = state.parts.keys().chain([&0]);
        let includes = numbers.map(|number| format!("#include \"{}\"\n", part(*number)));
        project.write("parts.h", includes.collect::<String>());

        // A source has no setting but its patches.
        let setting = state.setting;
        let patch = format!("--- /dev/null\n+++ b/setting\n@@ -0,0 +1 @@\n+{setting}\n");
        project.write(&format!("patches/{setting}"), patch);
    }
}

#[test]
fn warm_equals_cold_for_a_command() {
    let subject = Subject {
        kind: "command",
        keys: "inputs = ['parts']
            env.UNUSED = 'NONCE'
            run = 'echo SETTING > parts/setting; tar --sort=name --mtime=@0 -cf $OUT/all parts'",
        ..PLAIN
    };
    subject.assert_warm_equals_cold();
}

#[test]
fn warm_equals_cold_for_a_command_whose_cache_goes_by_times() {
    let subject = Subject {
        kind: "command",
        keys: "inputs = ['parts']
            cache = true
            env.UNUSED = 'NONCE'
            run = '''
            [ -e $CACHE/setting ] || echo SETTING > $CACHE/setting
            for part in parts/*; do
                made=$CACHE/${part##*/}
                if [ ! -e $made ] || [ $part -nt $made ]; then cat $part > $made; fi
            done
            cat $CACHE/* > $OUT/all'''",
        ..PLAIN
    };
    subject.assert_warm_equals_cold();
}

#[test]
fn warm_equals_cold_for_cargo() {
    const SCRIPT: &str = r#"fn main() {
        let out = std::path::PathBuf::from(std::env::var("OUT_DIR").unwrap());
        println!("cargo::rerun-if-changed=parts");
        for part in std::fs::read_dir("parts").unwrap().flatten() {
            std::fs::copy(part.path(), out.join(part.file_name())).unwrap();
        }
        let copies = std::fs::read_dir(out).unwrap().flatten();
        let mut all: Vec<_> = copies.map(|at| std::fs::read_to_string(at.path()).unwrap()).collect();
        all.sort();
        println!("cargo::rustc-env=ALL={all:?}");
    }"#;
    let subject = Subject {
        kind: "cargo",
        keys: "env = { VALUE = 'SETTING', UNUSED = 'NONCE' }",
        files: &[
            ("Cargo.toml", "[package]\nname = 'app'\nedition = '2024'\n"),
            (
                "Cargo.lock",
                "version = 4\n[[package]]\nname = 'app'\nversion = '0.0.0'\n",
            ),
            ("build.rs", SCRIPT),
            (
                "src/main.rs",
                r#"fn main() { print!("{} {}", env!("ALL"), env!("VALUE")) }"#,
            ),
        ],
        // An edit to any other kind of file empties the cache.
        ending: ".rs",
        ..PLAIN
    };
    subject.assert_warm_equals_cold();
}

#[test]
fn warm_equals_cold_for_go() {
    let subject = Subject {
        kind: "go",
        keys: "package = './parts'\nldflags = '-X main.setting=SETTING'\nenv.UNUSED = 'NONCE'",
        files: &[
            ("go.mod", "module example.com/app\ngo 1.26\n"),
            (
                "parts/main.go",
                "package main\nvar setting string\nfunc main() { print(setting) }",
            ),
        ],
        ending: ".go",
        text: "package main\nfunc init() { print(VALUE) }\n",
        // Each cold build compiles Go's runtime.
        default_edits: 2,
        ..PLAIN
    };
    subject.assert_warm_equals_cold();
}

#[test]
fn warm_equals_cold_for_kernels() {
    const SOURCE: &str = r#"extern "C" __attribute__((global)) void fill(volatile int *out) {
        *out = SCALE;
        #include "../parts.h"
    }"#;
    let subject = Subject {
        kind: "kernels",
        arch: "gfx1151",
        keys: "source = 'parts/all.cu'
            inputs = ['parts.h']
            flags = ['-DSCALE=SETTING']
            env.UNUSED = 'NONCE'",
        files: &[("parts/all.cu", SOURCE)],
        text: "*out = VALUE;\n",
        ..PLAIN
    };
    subject.assert_warm_equals_cold();
}

#[test]
fn warm_equals_cold_for_a_source() {
    let subject = Subject {
        kind: "source",
        keys: "path = 'parts'\npatches = ['patches/SETTING']\nlicense = 'NONCE'",
        ..PLAIN
    };
    subject.assert_warm_equals_cold();
}

#[test]
fn warm_equals_cold_for_a_dockerfile() {
    let subject = Subject {
        kind: "dockerfile",
        keys: "inputs = ['parts']\ntake = ['/all']\nenv = { FOLDER = 'SETTING', UNUSED = 'NONCE' }",
        files: &[(
            "Dockerfile",
            "FROM scratch\nARG FOLDER\nCOPY parts /all/$FOLDER\n",
        )],
        ..PLAIN
    };
    if have_docker() {
        subject.assert_warm_equals_cold();
    }
}

/// The engine's caches outlast a step's folder, so this compares with what the files hold.
#[test]
fn buildkit_sees_an_edit_that_keeps_the_size_even_through_a_cache_mount() {
    if !have_docker() {
        return;
    }
    let project = with_step("[dockerfile.make]\ninputs = ['src', 'keep']\ntake = ['/kept']");
    if project.try_sh("docker buildx version").status != 0 {
        eprintln!("skipped: there is no buildx, which `cargo ci --engine docker` has");
        return;
    }
    let keep = r#"#include <stdio.h>
        #include <unistd.h>
        void copy(char *from, char *to) { fputc(fgetc(fopen(from, "r")), fopen(to, "w")); fflush(0); }
        int main() {
            if (access("/cache/value", F_OK)) copy("/src/value", "/cache/value");
            copy("/cache/value", "/kept");
        }"#;
    project.write("keep.c", keep);
    project.sh("cc -static -o keep keep.c");
    project.write(
        "Dockerfile",
        "FROM scratch\nCOPY . /\nRUN --mount=type=cache,target=/cache [\"/keep\"]\n",
    );
    for value in ["1", "2"] {
        project.write("src/value", value);
        let pack = format!("DOCKER_BUILDKIT=1 {PACK}; tar -xzOf ../out.tgz app/kept");
        assert_eq!(project.sh(&pack), value);
    }
}

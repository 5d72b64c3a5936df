//! The projects that are timed, made on first use.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use dunnage_testkit::run;

pub struct Input {
    pub name: &'static str,
    /// The target that its check must pass for.
    pub arch: &'static str,
    /// Fills `payload/`.
    script: &'static str,
    /// An input that the script reads.
    made_from: Option<&'static Input>,
}

pub const INPUTS: &[Input] = &[LIBRARIES, SMALL_FILES, TEN_TIMES];

/// cuBLAS, cuBLASLt and cudart for CUDA 12 and 13: six files, 1,464 MB.
const LIBRARIES: Input = Input {
    name: "libraries",
    arch: "sm_90",
    made_from: None,
    script: r#"
        python3 -m pip download --quiet --no-deps --dest ../wheels \
            nvidia-cublas-cu12==12.8.4.1 nvidia-cublas==13.0.2.14 \
            nvidia-cuda-runtime-cu12==12.8.90 nvidia-cuda-runtime==13.0.96
        for wheel in ../wheels/*.whl; do python3 -m zipfile -e "$wheel" wheel; done
        for major in 12 13; do
            mkdir payload/cuda_v$major
            mv $(find wheel -name "libcu*.so.$major") payload/cuda_v$major
        done
        rm -r wheel"#,
};

/// Text of 200 to 20,000 bytes, and one library for the jobs that need one.
const SMALL_FILES: Input = Input {
    name: "small-files",
    arch: "cpu",
    made_from: None,
    script: r#"python3 - <<'END'
import os, random, string
random.seed(1)
def word():
    return "".join(random.choices(string.ascii_lowercase, k=random.randint(2, 12)))
words = [word() for _ in range(20000)]
for number in range(50000):
    folder = f"payload/{number % 37}/{number % 29}"
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/{number}.txt", "w") as file:
        file.write(" ".join(random.choices(words, k=int(25 * 100 ** random.random()))))
END
        echo 'int one;' | cc -x c -shared -o payload/libone.so -"#,
};

/// Ten copies of the libraries, each a byte longer than the last, so that no tool can store them
/// once.
const TEN_TIMES: Input = Input {
    name: "ten-times",
    arch: "sm_90",
    made_from: Some(&LIBRARIES),
    script: r#"
        for copy in 0 1 2 3 4 5 6 7 8 9; do
            cp -r ../libraries/payload payload/$copy
            for file in payload/$copy/*/*; do truncate -s +$copy $file; done
        done"#,
};

/// Takes the real Ollama as the front, and writes the recipes and Dockerfiles.
const FRONT_AND_RECIPES: &str = r#"
    lines() { printf '%s\n' "$@"; }
    mkdir -p images payloads swap/opt/bin
    for one in $(which -a ollama); do
        if head -c4 "$one" | grep -q ELF; then cp "$one" front; break; fi
    done
    for compression in gzip zstd; do
        lines 'name = "benchmark"' 'payloads = ["payload"]' 'front = "front"' \
            "compression = '$compression'" \
            '[config]' 'entrypoint = ["/opt/bin/front"]' > images/$compression.toml
    done
    lines 'host_libraries = ["libc.so.6", "libstdc++.so.6", "libgcc_s.so.1"]' \
        '[[files]]' 'from = "payload"' 'to = "/opt/payload"' > payloads/payload.toml
    lines '[[files]]' 'from = "front"' 'to = "/opt/bin/"' > payloads/front.toml
    lines 'FROM scratch' 'COPY payload /opt/payload' 'COPY front /opt/bin/front' > Dockerfile
    lines '*' '!payload' '!front' > .dockerignore
    lines 'FROM dunnage-benchmark:gated' 'COPY opt/bin/front /opt/bin/front' > swap/Dockerfile"#;

impl Input {
    /// Returns its folder under `parent`.
    pub fn make(&self, parent: &Path) -> PathBuf {
        let folder = parent.join(self.name);
        let stamp = folder.join("whole");
        if stamp.exists() {
            return folder;
        }
        if let Some(other) = self.made_from {
            other.make(parent);
        }

        eprintln!("making {}", folder.display());
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(folder.join("payload")).expect("the benchmark's folder can be made");
        let script = format!("{}\n{FRONT_AND_RECIPES}", self.script);
        run(Command::new("sh")
            .args(["-ec", &script])
            .current_dir(&folder));
        fs::write(stamp, "").expect("the benchmark's folder can be written");
        folder
    }
}

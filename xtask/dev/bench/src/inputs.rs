//! The projects that are timed, made on first use.

use std::fs;
use std::path::Path;
use std::process::Command;

use dunnage_testkit::run;

/// cuBLAS, cuBLASLt and cudart for CUDA 12 and 13: six files, 1,464 MB.
const LIBRARIES: &str = r#"
    python3 -m pip download --quiet --no-deps --dest ../wheels nvidia-cublas-cu12==12.8.4.1 nvidia-cublas==13.0.2.14 \
        nvidia-cuda-runtime-cu12==12.8.90 nvidia-cuda-runtime==13.0.96
    for wheel in ../wheels/*.whl; do python3 -m zipfile -e "$wheel" wheel; done
    for major in 12 13; do mkdir payload/cuda_v$major; mv $(find wheel -name "libcu*.so.$major") payload/cuda_v$major; done; rm -r wheel"#;

/// Text of 200 to 20,000 bytes, and one library for the jobs that need one.
const SMALL_FILES: &str = r#"python3 - <<'END'
import os, random
random.seed(1)
words = ["".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=random.randint(2, 12))) for _ in range(20000)]
for number in range(50000):
    os.makedirs(f"payload/{number % 37}/{number % 29}", exist_ok=True)
    with open(f"payload/{number % 37}/{number % 29}/{number}.txt", "w") as file:
        file.write(" ".join(random.choices(words, k=int(25 * 100 ** random.random()))))
END
    echo 'int one;' | cc -x c -shared -o payload/libone.so -"#;

/// Ten copies of the libraries, each a byte longer than the last, so that no tool can store them once.
const TEN_TIMES: &str = r#"for copy in 0 1 2 3 4 5 6 7 8 9; do cp -r ../libraries/payload payload/$copy
    for file in payload/$copy/*/*; do truncate -s +$copy $file; done; done"#;

const COMMON: &str = r#"
    mkdir -p images payloads swap/opt/bin
    for one in $(which -a ollama); do if head -c4 "$one" | grep -q ELF; then cp "$one" front; break; fi; done
    for compression in gzip zstd; do
        printf '%s\n' 'name = "benchmark"' 'payloads = ["payload"]' 'front = "front"' "compression = '$compression'" \
            '[config]' 'entrypoint = ["/opt/bin/front"]' > images/$compression.toml
    done
    printf '%s\n' 'host_libraries = ["libc.so.6", "libstdc++.so.6", "libgcc_s.so.1"]' '[[files]]' 'from = "payload"' 'to = "/opt/payload"' > payloads/payload.toml
    printf '%s\n' '[[files]]' 'from = "front"' 'to = "/opt/bin/"' > payloads/front.toml
    printf '%s\n' 'FROM scratch' 'COPY payload /opt/payload' 'COPY front /opt/bin/front' > Dockerfile
    printf '%s\n' '*' '!payload' '!front' > .dockerignore
    printf '%s\n' 'FROM dunnage-benchmark:gated' 'COPY opt/bin/front /opt/bin/front' > swap/Dockerfile
    touch whole"#;

/// A name, the target that its check must pass for, and the script that fills `payload/`.
pub const INPUTS: [(&str, &str, &str); 3] = [
    ("libraries", "sm_90", LIBRARIES),
    ("small-files", "cpu", SMALL_FILES),
    ("ten-times", "sm_90", TEN_TIMES),
];

pub fn make(folder: &Path, script: &str) {
    if !folder.join("whole").exists() {
        eprintln!("making {}", folder.display());
        let _ = fs::remove_dir_all(folder);
        fs::create_dir_all(folder.join("payload")).expect("the benchmark's folder can be made");
        run(Command::new("sh")
            .args(["-ec", &format!("{script}\n{COMMON}")])
            .current_dir(folder));
    }
}

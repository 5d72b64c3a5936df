//! The CUDA and HIP back ends, over the stand-in driver in `driver.cpp`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use engine::synthetic::{self, SMALL};
use gguf::Format;
use tempfile::TempDir;

use crate::models::save;
use crate::support::{OURS, assert_contains, output};

const DRIVER_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/driver.cpp");
const ROCR_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/rocr.cpp");
const SYSFS_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/sysfs.cpp");
const KERNELS_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels/kernels.cu");

static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| compile("driver", DRIVER_SOURCE, &[]));
static KERNELS: LazyLock<PathBuf> = LazyLock::new(|| {
    let flags = ["-O2", "-march=native", "-fno-strict-aliasing"];
    compile("kernels", KERNELS_SOURCE, &flags)
});

static SYSFS: LazyLock<PathBuf> = LazyLock::new(|| compile("sysfs", SYSFS_SOURCE, &[]));
static ORIGINAL_ROCR: LazyLock<PathBuf> = LazyLock::new(|| compile_rocr("original"));
static CORRECTED_ROCR: LazyLock<PathBuf> = LazyLock::new(|| compile_rocr("corrected"));
/// Like the real HIP, this needs the ROCr in its own folder.
static HIP_WITH_ROCR: LazyLock<PathBuf> = LazyLock::new(|| {
    let rocr = ORIGINAL_ROCR.display();
    let linking = format!("-Wl,-rpath,$ORIGIN,--no-as-needed,{rocr}");
    compile("hip-with-rocr", DRIVER_SOURCE, &[&linking])
});

/// The bytes of the two save areas of a gfx1151 with 40 compute units.
const SMALLER_AREA: u32 = 13_942_784;
const LARGER_AREA: u32 = 19_185_664;

fn compile_rocr(name: &str) -> PathBuf {
    let definition = format!("-DNAME=\"{name}\"");
    let flags = [&definition, "-Wl,-soname,libhsa-runtime64.so.1"];
    compile(&format!("{name}-rocr"), ROCR_SOURCE, &flags)
}

/// Makes a shared library. Tests in other processes may be using the last one, so it is replaced
/// and not overwritten.
fn compile(name: &str, source: &str, flags: &[&str]) -> PathBuf {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.so"));
    let unfinished = library.with_extension(std::process::id().to_string());

    let mut compiler = Command::new("c++");
    compiler.args(["-x", "c++", "-std=c++17", "-shared", "-fPIC"]);
    output(compiler.args(flags).arg(source).arg("-o").arg(&unfinished));
    fs::rename(unfinished, &library).unwrap();
    library
}

/// An installed runtime, on a machine with some GPUs.
struct Machine {
    folder: TempDir,
    variables: Vec<(&'static str, &'static str)>,
}

impl Machine {
    fn new(gpus: &'static str) -> Self {
        // The runtime looks for back ends beside its real path, so a symbolic link would not do.
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        fs::hard_link(OURS, folder.path().join("llama-server")).unwrap();
        Self {
            folder,
            variables: vec![("GPUS", gpus)],
        }
    }

    fn nvidia(gpus: &'static str, served: &str) -> Self {
        let machine = Self::new(gpus);
        machine.write("cuda/kernels.fatbin", format!("<{served}>"));
        machine.install("system/libcuda.so.1", &DRIVER);
        machine
    }

    /// With HIP 6 beside the kernels, as in an image.
    fn amd(gpus: &'static str, served: &str) -> Self {
        let machine = Self::new(gpus);
        machine.write(
            &format!("rocm/kernels-{served}.hsaco"),
            format!("<{served}>"),
        );
        machine.install("rocm/libamdhip64.so.6", &DRIVER);
        machine
    }

    /// With both ROCrs, on a kernel that describes one GPU of 40 compute units and may publish the
    /// size of its save area.
    fn with_kfd(self, gfx_version: u32, save_area: Option<u32>) -> Self {
        self.install("rocm/libamdhip64.so.6", &HIP_WITH_ROCR);
        self.install("rocm/libhsa-runtime64.so.1", &ORIGINAL_ROCR);
        self.install("rocm/libhsa-runtime64-gfx1151.so.1", &CORRECTED_ROCR);

        let nodes = "sys/class/kfd/kfd/topology/nodes";
        let processor = "simd_count 0\nsimd_per_cu 0\ngfx_target_version 0\n";
        let mut gpu = format!("simd_count 80\nsimd_per_cu 2\ngfx_target_version {gfx_version}\n");
        if let Some(bytes) = save_area {
            gpu += &format!("cwsr_size {bytes}\n");
        }
        self.write(&format!("{nodes}/0/properties"), processor);
        // This node's properties cannot be read.
        self.write(&format!("{nodes}/1/name"), "");
        self.write(&format!("{nodes}/2/properties"), gpu);

        self.with("LD_PRELOAD", SYSFS.to_str().unwrap())
    }

    fn with(mut self, variable: &'static str, value: &'static str) -> Self {
        self.variables.push((variable, value));
        self
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn install(&self, name: &str, library: &Path) {
        self.write(name, fs::read(library).unwrap());
    }

    /// The log and then the output of a run that must end with `status`.
    #[track_caller]
    fn run(&self, flags: &str, status: i32) -> String {
        let ran = Command::new(self.folder.path().join("llama-server"))
            .args(flags.split_whitespace())
            .current_dir(&self.folder)
            .env("LD_LIBRARY_PATH", self.folder.path().join("system"))
            .env("KERNELS", &*KERNELS)
            .envs(self.variables.iter().copied())
            .output()
            .unwrap();
        let text = String::from_utf8([ran.stderr, ran.stdout].concat()).unwrap();
        assert_eq!(ran.status.code(), Some(status), "{text}");
        text
    }

    /// Loads a model, and evaluates a few tokens.
    #[track_caller]
    fn run_model(&self, flags: &str, status: i32) -> String {
        let model = save(&synthetic::model(&SMALL, &[Format::Q4_0], true));
        self.install("model.gguf", model.path());
        let bench = "-m model.gguf --bench -p 2 -n 1 -r 1";
        self.run(&format!("{bench} {flags}"), status)
    }
}

#[test]
fn the_self_test_names_each_architecture_that_it_passed_on() {
    let machine = Machine::nvidia("sm_86 sm_120 sm_75 sm_120", "sm_75 sm_120");
    let text = machine.run("--self-test", 0);

    let last_lines = "\nself-test passed on sm_120\nself-test passed on sm_75\n";
    assert!(text.ends_with(last_lines), "{text}");
    assert_eq!(text.matches("self-test passed").count(), 2);
    assert_eq!(text.matches(" 0 failed").count(), 2);
}

#[test]
fn the_self_test_keeps_to_the_device_that_a_flag_picks() {
    // The other GPU would fail.
    let machine = Machine::amd("gfx1100 gfx942:sramecc+:xnack-", "gfx942").with("IDLE_GPU", "0");
    machine.write("rocm/kernels-gfx1100.hsaco", "<gfx1100>");

    let text = machine.run("--self-test --device ROCm1", 0);
    assert!(
        text.ends_with("0 failed\nself-test passed on gfx942\n"),
        "{text}"
    );
}

#[test]
fn a_self_test_that_fails_or_cannot_run_names_no_architecture() {
    let broken = Machine::nvidia("sm_90", "sm_90").with("IDLE_GPU", "0");
    let unserved = Machine::nvidia("sm_75", "sm_90");
    for text in [
        broken.run("--self-test", 1),
        unserved.run("--self-test", 77),
    ] {
        assert!(!text.contains("passed on"), "{text}");
    }
}

#[test]
fn a_gpu_that_is_not_served_is_passed_over() {
    let machine = Machine::nvidia("sm_75 sm_120", "sm_120");
    let reason = "CUDA0: this build has no kernels for the Card 0, \
                  which needs a build with `--arch sm_75`";

    let log = machine.run_model("-ngl auto", 0);
    assert_contains(&log, &format!("passing over {reason}"));
    assert_contains(&log, "using device CUDA1");

    assert_contains(&machine.run_model("--main-gpu 1", 0), "using device CUDA1");
    assert_contains(&machine.run_model("--main-gpu 0", 1), reason);
    assert_contains(&machine.run_model("--device CUDA0", 1), reason);
    assert_eq!(
        machine.run("--list-devices", 0),
        format!("Available devices:\n  CUDA1: Card 1 (1024 MiB, 1024 MiB free)\n{reason}\n")
    );
}

#[test]
fn ollama_can_read_which_gpus_are_served() {
    let machine = Machine::nvidia("sm_75 sm_120", "sm_120");
    let system = "  Device 1: Card 1, compute capability 12.0 (1024 MiB)\n\
                  system_info: CUDA : ARCHS = 1200 | CPU\n";
    let without_model = "--port 0 --host 127.0.0.1 --no-webui --offline --verbose";
    assert_contains(&machine.run(without_model, 1), system);

    let listing = machine.run("--list-devices --offline --verbose", 0);
    assert_contains(&listing, system);
    assert_contains(&listing, "(0 MiB, 0 MiB free)\n  CUDA1: Card 1 (1024 MiB");

    let log = machine.run_model("", 0);
    assert_contains(&log, "memory: CUDA1 model buffer size = ");
}

#[test]
fn with_no_gpu_served_only_auto_takes_the_cpu() {
    let machine = Machine::amd("gfx1100", "gfx1151");
    let log = machine.run_model("-ngl auto", 0);
    assert_contains(&log, "using the CPU: ROCm0: this build has no kernels");
    assert_contains(&machine.run_model("-ngl all", 1), "`--arch gfx1100`");
}

#[test]
fn damaged_kernels_are_an_error_and_no_reason_to_take_the_cpu() {
    let machine = Machine::nvidia("sm_90", "sm_90");
    machine.write("cuda/kernels.fatbin", "damaged");
    assert_contains(&machine.run_model("-ngl auto", 1), "image is invalid");
}

#[test]
fn a_driver_that_is_too_old_is_named_with_the_version_needed() {
    let cause = |version| {
        format!(
            "NVIDIA's driver is too old: it has CUDA {version} and the kernels need 13.0, \
             so install driver 580 or later"
        )
    };

    let machine = Machine::nvidia("sm_90", "sm_90").with("CUDA_VERSION", "12080");
    assert_contains(&machine.run_model("-ngl auto", 0), &cause("12.8"));
    assert_contains(&machine.run_model("-ngl all", 1), &cause("12.8"));

    // This one also lacks a function.
    let machine = machine.with("CUDA_VERSION", "11040");
    let driver = compile("old-driver", DRIVER_SOURCE, &["-DBEFORE_CUDA_11_8"]);
    machine.install("system/libcuda.so.1", &driver);
    assert_contains(&machine.run("--list-devices", 0), &cause("11.4"));
}

#[test]
fn a_supplied_hip_7_is_taken_before_the_shipped_hip() {
    let machine = Machine::amd("gfx1151", "gfx1151");
    // This library loads, and has none of HIP's functions.
    machine.install("rocm/libamdhip64.so.6", &KERNELS);
    machine.install("system/libamdhip64.so.7", &DRIVER);
    assert_contains(&machine.run_model("-ngl all", 0), "using device ROCm0");
}

#[test]
fn hip_gets_the_rocr_that_the_kernel_demands() {
    for (gfx_version, save_area, rocr) in [
        (110_501, None, "original"),
        (110_501, Some(LARGER_AREA), "corrected"),
        // A back-port that publishes the size, and has not raised it.
        (110_501, Some(SMALLER_AREA), "original"),
        // The original already gives gfx1100 the larger area.
        (110_000, Some(LARGER_AREA), "original"),
    ] {
        let machine = Machine::amd("gfx1151", "gfx1151").with_kfd(gfx_version, save_area);
        let log = machine.run_model("-ngl all", 0);
        assert_contains(&log, &format!("started the {rocr} ROCr"));
        assert_eq!(log.matches(" ROCr\n").count(), 1, "{log}");
    }
}

#[test]
fn a_supplied_hip_7_keeps_its_own_rocr() {
    let machine = Machine::amd("gfx1151", "gfx1151").with_kfd(110_501, Some(LARGER_AREA));
    machine.install("system/libamdhip64.so.7", &HIP_WITH_ROCR);
    machine.install("system/libhsa-runtime64.so.1", &compile_rocr("supplied"));

    let log = machine.run_model("-ngl all", 0);
    assert_contains(&log, "started the supplied ROCr");
    assert_eq!(log.matches(" ROCr\n").count(), 1, "{log}");
}

#[test]
fn a_refused_queue_on_gfx1151_names_the_likely_cause() {
    let machine = Machine::amd("gfx1151", "gfx1151").with("NO_QUEUES", "1");
    assert_contains(&machine.run_model("", 1), "the queue's save area");
}

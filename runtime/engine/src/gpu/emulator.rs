//! A driver for the kernels' CPU dialect, compiled here with the host's `c++`.

use std::collections::HashSet;
use std::process::Command;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex};

use gguf::Gguf;
use libloading::Library;

use super::driver::{Address, Driver};
use super::launch::{Args, Epilogue, Kernel, Launch, NULL};
use super::operations::Gpu;
use crate::{Engine, Options, Result};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels/kernels.cu");

const FLAGS: &str =
    "-x c++ -std=c++17 -O2 -march=native -fno-strict-aliasing -Wall -Werror -shared -fPIC";

/// What `KERNEL` in dialect/cpu.h exports.
type RunGrid = unsafe extern "C" fn(args: &Args, blocks_x: u32, blocks_y: u32, threads: u32);

/// The kind of matrix unit that the kernels are compiled for.
#[derive(Clone, Copy, Debug)]
pub(super) enum MatrixUnit {
    /// NVIDIA's layout, which the portable forms have too.
    Mma,
    /// The layout of AMD's gfx11.
    Wmma,
}

impl MatrixUnit {
    fn kernels(self) -> &'static Library {
        static MMA: LazyLock<Library> = LazyLock::new(|| compile_kernels("mma", &[]));
        static WMMA: LazyLock<Library> = LazyLock::new(|| compile_kernels("wmma", &["-DHAS_WMMA"]));
        match self {
            Self::Mma => &MMA,
            Self::Wmma => &WMMA,
        }
    }
}

fn compile_kernels(name: &str, defines: &[&str]) -> Library {
    let executable = std::env::current_exe().unwrap();
    let path = executable.with_extension(format!("{name}.{}.so", std::process::id()));
    let status = Command::new("c++")
        .args(FLAGS.split(' '))
        .args(defines)
        .arg(SOURCE)
        .arg("-o")
        .arg(&path)
        .status()
        .expect("these tests need a C++ compiler named c++");
    assert!(status.success());

    // SAFETY: the library was just compiled from this project, and has no initialisers.
    let library = unsafe { Library::new(&path) }.unwrap();
    std::fs::remove_file(path).unwrap();
    library
}

/// Gives buffers the alignment that the kernels' loads need.
#[derive(Clone, Copy, PartialEq)]
#[repr(align(16))]
struct Unit([u32; 4]);

/// Follows every buffer. As floats these bits are NaN, so a read past the end spoils the result.
const GUARD: [Unit; 64] = [Unit([u32::MAX; 4]); 64];

/// The kernels that have run.
pub(super) type Coverage = Arc<Mutex<HashSet<Kernel>>>;

struct Emulator {
    kernels: &'static Library,
    buffers: Vec<Vec<Unit>>,
    coverage: Coverage,
}

pub(super) fn load(
    file: &Gguf,
    options: &Options,
    unit: MatrixUnit,
    coverage: &Coverage,
) -> Result<Engine> {
    let driver = Box::new(Emulator {
        kernels: unit.kernels(),
        buffers: Vec::new(),
        coverage: coverage.clone(),
    });
    Engine::load_on(file, options, |capacity, _| Gpu::new(driver, capacity))
}

impl Emulator {
    /// The CPU dialect does not prefetch, so a range that leaves its matrix would go unnoticed.
    fn check_prefetch(&self, launch: &Launch) {
        let args = &launch.args;
        if args.upcoming == NULL {
            return;
        }
        let [blocks_x, blocks_y] = launch.blocks;
        let (blocks, last_expert) = match launch.kernel {
            Kernel::Experts(_) if args.epilogue == Epilogue::Gate => (blocks_x, args.experts - 1),
            _ => (blocks_x * blocks_y, 0),
        };
        let pieces = blocks * launch.kernel.warps() as u32;
        let end = last_expert * args.upcoming_stride + pieces * args.upcoming_bytes;

        let mut buffers = self.buffers.iter();
        let matrix = buffers.find(|it| it.as_ptr() as Address == args.upcoming);
        let units = matrix.expect("a prefetch aims at a buffer").len() - GUARD.len();
        assert!(end as usize <= units * size_of::<Unit>(), "{launch:?}");
    }
}

impl Driver for Emulator {
    /// Few, so that small matrices get blocks of several tiles, and a short last one.
    fn cores(&self) -> usize {
        5
    }

    fn map(&mut self, bytes: usize) -> Result<(Address, NonNull<u8>)> {
        let mut buffer = vec![Unit([0; 4]); bytes.div_ceil(size_of::<Unit>())];
        buffer.extend(GUARD);

        let host = NonNull::new(buffer.as_mut_ptr().cast::<u8>()).unwrap();
        self.buffers.push(buffer);
        Ok((host.as_ptr() as Address, host))
    }

    fn run(&mut self, launches: &[Launch], _recording: Option<usize>) -> Result<()> {
        for launch in launches {
            self.coverage.lock().unwrap().insert(launch.kernel);
            self.check_prefetch(launch);

            let [blocks_x, blocks_y] = launch.blocks;
            // SAFETY: every kernel has this signature, and the buffers are alive.
            unsafe {
                let run_grid = self.kernels.get::<RunGrid>(launch.kernel.name()).unwrap();
                run_grid(&launch.args, blocks_x, blocks_y, launch.threads());
            }
        }

        for buffer in &self.buffers {
            assert!(
                buffer.ends_with(&GUARD),
                "a kernel wrote past the end of a buffer"
            );
        }
        Ok(())
    }
}

//! A driver for the kernels' CPU dialect, compiled here with the host's `c++`.

use std::collections::HashSet;
use std::path::Path;
use std::process::Command;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex};

use gguf::Gguf;
use libloading::Library;

use super::driver::{Address, Driver};
use super::launch::{Args, Kernel, Launch};
use super::operations::Gpu;
use crate::{Engine, Result};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels/kernels.cu");

static KERNELS: LazyLock<Library> = LazyLock::new(|| {
    let library = std::env::current_exe()
        .unwrap()
        .with_extension(format!("{}.so", std::process::id()));
    let flags =
        "-x c++ -std=c++17 -O2 -march=native -fno-strict-aliasing -Wall -Werror -shared -fPIC -o";
    let status = Command::new("c++")
        .args(flags.split(' '))
        .args([&library, Path::new(SOURCE)])
        .status();
    assert!(
        status
            .expect("these tests need a C++ compiler named c++")
            .success()
    );
    // SAFETY: the library was just compiled from this project, and has no initialisers.
    let loaded = unsafe { Library::new(&library) }.unwrap();
    std::fs::remove_file(library).unwrap();
    loaded
});

#[derive(Clone, Copy)]
#[repr(align(16))]
struct Unit([u32; 4]);

/// Follows every buffer, and is not a number, so that reading or writing past the end shows.
const GUARD: [Unit; 64] = [Unit([u32::MAX; 4]); 64];

/// The kernels that have run.
pub(super) type Coverage = Arc<Mutex<HashSet<Kernel>>>;

struct Emulator {
    buffers: Vec<Vec<Unit>>,
    coverage: Coverage,
}

pub(super) fn load(
    file: &Gguf,
    context: usize,
    batch: usize,
    coverage: &Coverage,
) -> Result<Engine> {
    let driver = Box::new(Emulator {
        buffers: Vec::new(),
        coverage: coverage.clone(),
    });
    Engine::load_on(file, context, batch, |plan, _| Gpu::new(driver, plan))
}

impl Driver for Emulator {
    /// Few, so that small matrices get blocks of several tiles, and a short last one.
    fn cores(&self) -> usize {
        5
    }

    fn map(&mut self, bytes: usize) -> Result<(Address, NonNull<u8>)> {
        let mut buffer = [&vec![Unit([0; 4]); bytes.div_ceil(16)][..], &GUARD].concat();
        let host = NonNull::new(buffer.as_mut_ptr().cast::<u8>()).unwrap();
        self.buffers.push(buffer);
        Ok((host.as_ptr() as Address, host))
    }

    fn run(&mut self, launches: &[Launch], _: bool) -> Result<()> {
        for launch in launches {
            self.coverage.lock().unwrap().insert(launch.kernel);
            // SAFETY: this is the signature that `KERNEL` in dialect/cpu.h exports, and the buffers are alive.
            unsafe {
                let kernel = KERNELS
                    .get::<unsafe extern "C" fn(&Args, u32, u32, u32)>(launch.kernel.name())
                    .unwrap();
                kernel(
                    &launch.args,
                    launch.blocks[0],
                    launch.blocks[1],
                    launch.threads(),
                );
            }
        }
        let intact = |buffer: &Vec<Unit>| {
            buffer
                .iter()
                .rev()
                .zip(&GUARD)
                .all(|(found, guard)| found.0 == guard.0)
        };
        assert!(
            self.buffers.iter().all(intact),
            "a kernel wrote past the end of a buffer"
        );
        Ok(())
    }
}

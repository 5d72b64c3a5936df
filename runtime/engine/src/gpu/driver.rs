//! What CUDA, HIP and Metal each provide: memory, and a way to run a list of kernels.

use std::ptr::NonNull;

use rayon::prelude::*;

use super::launch::Launch;
use crate::Result;

/// A pointer as kernels see it.
pub(super) type Address = u64;

/// Writes one piece of an upload. It is given the index of the piece's first word.
pub(super) type Fill<'a> = &'a (dyn Fn(usize, &mut [u32]) + Sync);

/// Fills `words`, which start at the index `first` of an upload, with all of the host's cores.
pub(super) fn fill_pieces(words: &mut [u32], first: usize, piece_words: usize, fill: Fill) {
    let pieces = words.par_chunks_mut(piece_words).enumerate();
    pieces.for_each(|(index, piece)| fill(first + index * piece_words, piece));
}

/// One GPU with the kernels loaded. It owns all memory that it hands out, and frees it when
/// dropped.
pub(super) trait Driver: Send {
    /// How many multiprocessors, or compute units, the GPU has.
    fn cores(&self) -> usize;

    /// Memory that both the host and kernels can use, aligned to 16 bytes.
    fn map(&mut self, bytes: usize) -> Result<(Address, NonNull<u8>)>;

    /// The defaults of this and of `upload` suit a device that shares the host's memory, and whose
    /// `map` returns zeros.
    fn zeroed(&mut self, bytes: usize) -> Result<Address> {
        let (address, _) = self.map(bytes)?;
        Ok(address)
    }

    /// Device memory for `count` words, which `fill` writes in pieces of `piece_words`.
    fn upload(&mut self, count: usize, piece_words: usize, fill: Fill) -> Result<Address> {
        let mut words = Mapped::new(self, count)?;
        fill_pieces(words.items(), 0, piece_words, fill);
        Ok(words.address)
    }

    /// Runs the launches in order and waits for them. A list with the number of a `recording` will
    /// come again unchanged, under the same number.
    fn run(&mut self, launches: &[Launch], recording: Option<usize>) -> Result<()>;
}

/// Numbers that kernels read or write in the host's memory. The owner must keep the driver alive,
/// and touch the numbers only between runs.
pub(super) struct Mapped<T> {
    pub address: Address,
    items: NonNull<[T]>,
}

// SAFETY: the memory is reached through this value alone, and is tied to no thread.
unsafe impl<T: Send> Send for Mapped<T> {}

impl<T: Copy + Default> Mapped<T> {
    pub fn new(driver: &mut (impl Driver + ?Sized), count: usize) -> Result<Self> {
        let (address, host) = driver.map(count * size_of::<T>())?;
        // SAFETY: the driver returned aligned room for `count` items, and zero bytes are a valid
        // number.
        unsafe { host.cast::<T>().write_bytes(0, count) };
        Ok(Self {
            address,
            items: NonNull::slice_from_raw_parts(host.cast(), count),
        })
    }

    pub fn items(&mut self) -> &mut [T] {
        // SAFETY: the driver is alive, and no kernel is running, since `Driver::run` waits.
        unsafe { self.items.as_mut() }
    }
}

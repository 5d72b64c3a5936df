//! What CUDA, HIP and Metal each provide: memory, and a way to run a list of kernels.

use std::ptr::NonNull;

use super::launch::Launch;
use crate::Result;

/// A pointer as kernels see it.
pub(super) type Address = u64;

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

    fn upload(&mut self, words: &[u32]) -> Result<Address> {
        let (address, host) = self.map(size_of_val(words))?;
        let source = NonNull::from(words).cast::<u32>();
        // SAFETY: the new buffer is aligned and at least as large as `words`.
        unsafe { source.copy_to_nonoverlapping(host.cast(), words.len()) };
        Ok(address)
    }

    /// Runs the launches in order and waits for them. A list that is `repeated` will come again
    /// unchanged.
    fn run(&mut self, launches: &[Launch], repeated: bool) -> Result<()>;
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
    pub fn new(driver: &mut dyn Driver, count: usize) -> Result<Self> {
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

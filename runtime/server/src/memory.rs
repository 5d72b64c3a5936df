//! Whether a model fits a device's memory. For the CPU this is checked before loading, because Linux
//! grants any allocation and kills the process once the memory is used.

use std::fs::read_to_string;

use anyhow::{Result, ensure};
use engine::{MAX_CONTEXT, MAX_SEQUENCES, Shape};
use gguf::Gguf;

pub const MIB: u64 = 1 << 20;

/// The cache holds a key and a value, of two bytes each.
const CACHE_ENTRY_BYTES: u128 = 4;

/// The least memory that a model takes, in bytes.
pub struct Need {
    weights: u128,
    cache: u128,
    /// The tokens that the cache holds in all.
    tokens: usize,
}

impl Need {
    pub fn of(file: &Gguf, context: usize, sequences: usize) -> Result<Self> {
        ensure!(
            context <= MAX_CONTEXT,
            "the context must be from 1 to {MAX_CONTEXT} tokens, not {context}"
        );
        ensure!(
            sequences <= MAX_SEQUENCES,
            "at most {MAX_SEQUENCES} requests can run at once, not {sequences}"
        );

        let mut weights = 0;
        for (name, tensor) in file.tensors() {
            let is_for_images = name.starts_with("v.") || name.starts_with("mm.");
            if !is_for_images {
                weights += tensor.bytes().len() as u128;
            }
        }
        let shape = Shape::read(file)?;
        let tokens = context * sequences;
        let cache_entries = shape.layers as u128 * shape.kv_width() as u128 * tokens as u128;
        Ok(Self {
            weights,
            cache: cache_entries * CACHE_ENTRY_BYTES,
            tokens,
        })
    }

    pub fn check_cpu(&self) -> Result<()> {
        let meminfo = read_to_string("/proc/meminfo").unwrap_or_default();
        let cgroup_limit = read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
        match limit(&meminfo, &cgroup_limit) {
            Some(limit) => self.check("this machine or container", limit),
            None => Ok(()),
        }
    }

    pub fn check(&self, device: &str, limit: u128) -> Result<()> {
        let mebibytes = |bytes: u128| bytes / u128::from(MIB);
        ensure!(
            self.weights + self.cache <= limit,
            "the model needs {} MiB for weights and {} MiB for a context of {}, \
             and {device} has {} MiB\n\
             hint: use a smaller model, quantisation or context",
            mebibytes(self.weights),
            mebibytes(self.cache),
            self.tokens,
            mebibytes(limit)
        );
        Ok(())
    }
}

/// The machine's memory in bytes, or the container's share if that is less.
fn limit(meminfo: &str, cgroup_limit: &str) -> Option<u128> {
    let total = meminfo.strip_prefix("MemTotal:")?;
    let kibibytes: u128 = total.split_whitespace().next()?.parse().ok()?;
    let machine = kibibytes * 1024;
    // A cgroup without a limit says "max".
    let container = cgroup_limit.trim().parse().unwrap_or(u128::MAX);
    Some(machine.min(container))
}

#[cfg(test)]
mod tests {
    use super::limit;

    #[test]
    fn a_container_s_limit_counts() {
        let meminfo = "MemTotal:       4 kB\nMemFree:        1 kB\n";
        assert_eq!(limit(meminfo, "max\n"), Some(4096));
        assert_eq!(limit(meminfo, "1000\n"), Some(1000));
        assert_eq!(limit("", ""), None);
    }
}

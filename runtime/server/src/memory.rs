//! Whether a model fits the CPU's memory. This is checked before loading, because Linux grants any
//! allocation and kills the process once the memory is used.

use std::fs::read_to_string;

use anyhow::{Result, ensure};
use engine::{MAX_CONTEXT, Shape};
use gguf::Gguf;

pub const MIB: u64 = 1 << 20;

/// The cache holds a key and a value, of two bytes each.
const CACHE_ENTRY_BYTES: u128 = 4;

pub fn check_fit(file: &Gguf, shape: &Shape, context: usize) -> Result<()> {
    if context > MAX_CONTEXT {
        // The engine refuses this context, with a better message.
        return Ok(());
    }
    let meminfo = read_to_string("/proc/meminfo").unwrap_or_default();
    let cgroup_limit = read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    let Some(limit) = limit(&meminfo, &cgroup_limit) else {
        return Ok(());
    };

    let tensors = file.tensors().values();
    let weights: u128 = tensors.map(|tensor| tensor.bytes().len() as u128).sum();
    let cache_entries = shape.layers as u128 * shape.kv_width() as u128 * context as u128;
    let cache = cache_entries * CACHE_ENTRY_BYTES;
    let mebibytes = |bytes: u128| bytes / u128::from(MIB);
    ensure!(
        weights + cache <= limit,
        "the model needs {} MiB for weights and {} MiB for a context of {context}, \
         and this machine or container has {} MiB\n\
         hint: use a smaller model, quantisation or context",
        mebibytes(weights),
        mebibytes(cache),
        mebibytes(limit)
    );
    Ok(())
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

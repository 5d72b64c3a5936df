//! Whether a model fits the CPU's memory. Linux grants any allocation and kills the process when it is used, so the
//! question has to be asked first.

use std::fs::read_to_string;

use anyhow::{Result, ensure};
use engine::{MAX_CONTEXT, Shape};
use gguf::Gguf;

pub fn check_fit(file: &Gguf, shape: &Shape, context: usize) -> Result<()> {
    let read = |path| read_to_string(path).unwrap_or_default();
    let Some(limit) = limit(&read("/proc/meminfo"), &read("/sys/fs/cgroup/memory.max")) else {
        return Ok(());
    };
    let weights: u128 = file
        .tensors()
        .values()
        .map(|tensor| tensor.bytes().len() as u128)
        .sum();
    // Keys and values, of two bytes each. The engine has its own words for a context that is out of range.
    let cache = [4, shape.layers, shape.kv_width(), context]
        .map(|factor| factor as u128)
        .iter()
        .product::<u128>();
    ensure!(
        weights + cache <= limit || context > MAX_CONTEXT,
        "the model needs {} MiB for weights and {} MiB for a context of {context}, and this machine or container has \
         {} MiB\nhint: use a smaller model, quantisation or context",
        weights >> 20,
        cache >> 20,
        limit >> 20
    );
    Ok(())
}

/// The machine's memory, or the container's share if that is less.
fn limit(meminfo: &str, cgroup_limit: &str) -> Option<u128> {
    let kibibytes: u128 = meminfo
        .strip_prefix("MemTotal:")?
        .split_whitespace()
        .next()?
        .parse()
        .ok()?;
    Some(
        cgroup_limit
            .trim()
            .parse()
            .unwrap_or(u128::MAX)
            .min(kibibytes << 10),
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_container_s_limit_counts() {
        let meminfo = "MemTotal:       4 kB\nMemFree:        1 kB\n";
        assert_eq!(super::limit(meminfo, "max\n"), Some(4096));
        assert_eq!(super::limit(meminfo, "1000\n"), Some(1000));
        assert_eq!(super::limit("", ""), None);
    }
}

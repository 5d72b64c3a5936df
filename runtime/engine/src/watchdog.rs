//! Keeps work on an Apple GPU short. macOS aborts a command buffer that holds up the display for
//! too long, and Apple publishes no limit.
//!
//! Work is counted in multiply-adds. The limits assume that the smallest chip, the M1, does 10¹¹ of
//! them a second, which is under a tenth of its peak.

use crate::Shape;

/// A fifth of a second.
const MAX_BUFFER_WORK: u64 = 20_000_000_000;
/// A second. This is higher because a smaller batch costs speed, while another buffer costs little.
const MAX_LAUNCH_WORK: u64 = 100_000_000_000;
/// A matrix kernel takes about as long for fewer tokens as for this many.
const BATCH_STEP: usize = 64;

/// Cuts `launches` into runs, one for each command buffer. A launch that is over the limit by
/// itself gets a buffer of its own.
pub(crate) fn split<T>(launches: &[T], work_of: impl Fn(&T) -> u64) -> Vec<&[T]> {
    let mut runs = Vec::new();
    let mut start = 0;
    let mut work = 0;
    for (index, launch) in launches.iter().enumerate() {
        let more = work_of(launch);
        if index > start && work + more > MAX_BUFFER_WORK {
            runs.push(&launches[start..index]);
            start = index;
            work = 0;
        }
        work += more;
    }

    if start < launches.len() {
        runs.push(&launches[start..]);
    }
    runs
}

/// One token's attention when the context is full: its queries meet every key and every value.
pub(crate) fn attention_work(query_width: usize, context: usize) -> u64 {
    2 * query_width as u64 * context as u64
}

#[cfg(target_os = "macos")]
pub(crate) fn limit_batch(shape: &Shape, options: &crate::Options) -> crate::Options {
    crate::Options {
        batch: options.batch.min(largest_batch(shape, options.context)),
        ..options.clone()
    }
}

/// A launch cannot be cut, so a large model or a long context needs a smaller batch.
fn largest_batch(shape: &Shape, context: usize) -> usize {
    let gate_and_up = 2 * (shape.used_experts.max(1) * shape.hidden) as u64 * shape.width as u64;
    let token_work = gate_and_up.max(attention_work(shape.query_width(), context));
    let tokens = (MAX_LAUNCH_WORK / token_work.max(1)) as usize;
    (tokens / BATCH_STEP).max(1) * BATCH_STEP
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::SMALL;

    const LLAMA_8B: Shape = Shape {
        width: 4096,
        hidden: 14336,
        heads: 32,
        head_size: 128,
        ..SMALL
    };

    /// Splits launches whose work is given in tenths of the limit.
    fn split_tenths(tenths: &[u64]) -> Vec<&[u64]> {
        split(tenths, |tenths| tenths * MAX_BUFFER_WORK / 10)
    }

    #[test]
    fn a_buffer_is_filled_up_to_the_limit_and_no_further() {
        assert_eq!(split_tenths(&[4, 0, 6]), [[4, 0, 6]]);
        assert_eq!(split_tenths(&[4, 6, 1, 8, 2, 3]), [[4, 6], [1, 8], [2, 3]]);
    }

    #[test]
    fn a_launch_over_the_limit_runs_alone_and_no_buffer_is_empty() {
        assert_eq!(split_tenths(&[30, 1, 11, 12]), [[30], [1], [11], [12]]);
        assert!(split_tenths(&[]).is_empty());
    }

    #[test]
    fn only_a_long_context_or_a_large_model_shrinks_the_default_batch() {
        assert!(largest_batch(&LLAMA_8B, 16_384) >= 512);
        assert_eq!(largest_batch(&LLAMA_8B, 32_768), 320);
        assert_eq!(largest_batch(&LLAMA_8B, crate::MAX_CONTEXT), BATCH_STEP);

        let llama_70b = Shape {
            width: 8192,
            hidden: 28672,
            heads: 64,
            ..LLAMA_8B
        };
        assert_eq!(largest_batch(&llama_70b, 4096), 192);
    }
}

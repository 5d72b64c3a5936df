//! Which weights each product prefetches as it ends: see `prefetch_upcoming` in `kernels/common.h`.

use super::launch::*;
use super::packing::Packing;

/// About what memory delivers in the pause between two products. More would delay the activations.
const SINGLE_BYTES: usize = 4 << 20;
/// A batch has longer pauses, since its norm is a launch of its own.
const BATCH_BYTES: usize = 6 << 20;
const CACHE_LINE: usize = 128;

pub(super) fn plan_prefetches(launches: &mut [Launch]) {
    let mut next_product: Option<(Args, Packing)> = None;
    for launch in launches.iter_mut().rev() {
        let Some(packing) = packing(launch) else {
            continue;
        };
        if let Some((next, next_packing)) = &next_product {
            aim(launch, next, *next_packing);
        }
        next_product = Some((launch.args, packing));
    }
}

/// Only of the products that memory limits.
fn packing(launch: &Launch) -> Option<Packing> {
    match launch.kernel {
        Kernel::Vector(packing) | Kernel::Experts(packing) => Some(packing),
        Kernel::Matrix(packing, tokens) if tokens < WIDEST_BLOCK => Some(packing),
        _ => None,
    }
}

/// Shares out the start of `next`'s matrix among the warps of `launch`.
fn aim(launch: &mut Launch, next: &Args, packing: Packing) {
    let is_routed = next.scores != NULL;
    // Only the blocks of a single token's gates know which experts come next.
    let knows_experts =
        matches!(launch.kernel, Kernel::Experts(_)) && launch.args.epilogue == Epilogue::Gate;
    if is_routed && !knows_experts {
        return;
    }

    let [blocks_x, blocks_y] = launch.blocks.map(|count| count as usize);
    let warps = blocks_x * blocks_y * launch.kernel.warps();
    let matrices = if knows_experts { blocks_y } else { 1 };
    let columns = next.chunks as usize * CHUNK;
    let matrix_bytes = packing.bytes(columns, next.rows as usize);

    let wanted = if launch.args.tokens == 1 {
        SINGLE_BYTES
    } else {
        BATCH_BYTES
    };
    let lines = wanted.min(matrices * matrix_bytes) / warps / CACHE_LINE;
    if lines > 0 {
        launch.args.upcoming = next.weights;
        launch.args.upcoming_bytes = (lines * CACHE_LINE) as u32;
        launch.args.upcoming_stride = matrix_bytes as u32;
    }
}

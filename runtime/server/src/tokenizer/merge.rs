//! The merge loop that byte-pair and SentencePiece vocabularies share.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Cuts `text` at `starts`, joins the pair of neighbours with the lowest `rank` until no pair has one, and passes
/// the pieces to `emit`. Of equal ranks the leftmost goes first. `rank` gets a pair and the length of its left half.
pub fn merge(
    text: &[u8],
    starts: impl Iterator<Item = usize>,
    rank: impl Fn(&[u8], usize) -> Option<u32>,
    mut emit: impl FnMut(&[u8]),
) {
    const GONE: u32 = u32::MAX;
    let length = text.len() as u32;
    // Indexed by where a piece starts: where it ends, and where the one before it starts.
    let (mut ends, mut before) = (vec![GONE; text.len() + 1], vec![GONE; text.len() + 1]);
    let mut start = 0;
    for end in starts.skip(1).chain([text.len()]) {
        (ends[start], before[end]) = (end as u32, start as u32);
        start = end;
    }
    let pair_at = |ends: &[u32], left: u32| {
        let middle = *ends.get(left as usize)?;
        let end = *ends.get(middle as usize).filter(|&&end| end != GONE)?;
        Some(Reverse((
            rank(&text[left as usize..end as usize], (middle - left) as usize)?,
            left,
            end,
        )))
    };
    let mut pairs: BinaryHeap<_> = (0..length)
        .filter_map(|left| pair_at(&ends, left))
        .collect();
    while let Some(Reverse((_, left, end))) = pairs.pop() {
        let middle = ends[left as usize];
        if ends.get(middle as usize) == Some(&end) {
            (
                ends[left as usize],
                ends[middle as usize],
                before[end as usize],
            ) = (end, GONE, left);
            pairs.extend(
                [before[left as usize], left]
                    .into_iter()
                    .filter_map(|left| pair_at(&ends, left)),
            );
        }
    }
    let mut start = 0;
    while start < text.len() {
        emit(&text[start..ends[start] as usize]);
        start = ends[start] as usize;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_rescanning_after_every_merge() {
        let mut random = fastrand::Rng::with_seed(1);
        let rank = |pair: &[u8], left: usize| {
            let hash = pair.iter().fold(left as u32, |hash, &byte| {
                hash.wrapping_mul(31).wrapping_add(byte.into())
            });
            Some(hash % 7).filter(|&rank| rank < 4)
        };
        for _ in 0..500 {
            let text: Vec<u8> = (0..random.usize(1..40)).map(|_| random.u8(..3)).collect();
            let mut expected: Vec<Vec<u8>> = text.iter().map(|&byte| vec![byte]).collect();
            while let Some((_, at)) = (expected.windows(2).enumerate())
                .filter_map(|(at, pair)| Some((rank(&pair.concat(), pair[0].len())?, at)))
                .min()
            {
                let right = expected.remove(at + 1);
                expected[at].extend(right);
            }
            let mut pieces = Vec::new();
            merge(&text, 0..text.len(), rank, |piece| {
                pieces.push(piece.to_vec())
            });
            assert_eq!(pieces, expected);
        }
    }
}

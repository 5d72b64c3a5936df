//! The merge loop that byte-pair and SentencePiece vocabularies share.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Cuts `text` into pieces at `starts`, then keeps joining the two neighbours with the lowest rank
/// until no pair has one, and passes the pieces to `emit`. Of equal ranks the leftmost goes first.
///
/// `rank` gets the bytes of a pair, and the length of its left half.
pub fn merge(
    text: &[u8],
    starts: impl Iterator<Item = usize>,
    rank: impl Fn(&[u8], usize) -> Option<u32>,
    mut emit: impl FnMut(&[u8]),
) {
    if text.is_empty() {
        return;
    }
    let mut pieces = Pieces::new(text.len(), starts);
    let ranked_pair = |pieces: &Pieces, start: u32| {
        let middle = pieces.end_of(start)?;
        let end = pieces.end_of(middle)?;
        let bytes = &text[start as usize..end as usize];
        let rank = rank(bytes, (middle - start) as usize)?;
        Some(Reverse(Pair { rank, start, end }))
    };

    let offsets = 0..text.len() as u32;
    let mut pairs: BinaryHeap<_> = offsets
        .filter_map(|start| ranked_pair(&pieces, start))
        .collect();
    while let Some(Reverse(pair)) = pairs.pop() {
        if !pieces.join(&pair) {
            continue;
        }
        // The new piece forms a pair with each of its neighbours.
        for start in [pieces.previous[pair.start as usize], pair.start] {
            if let Some(pair) = ranked_pair(&pieces, start) {
                pairs.push(pair);
            }
        }
    }

    let mut start = 0;
    while let Some(end) = pieces.end_of(start) {
        emit(&text[start as usize..end as usize]);
        start = end;
    }
}

/// Two neighbouring pieces. Pairs are ordered by rank, and then by position.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    rank: u32,
    start: u32,
    end: u32,
}

const NO_PIECE: u32 = u32::MAX;

/// A doubly linked list of pieces. Both vectors are indexed by the offset where a piece starts.
struct Pieces {
    /// Where the piece ends, which is where the next one starts.
    ends: Vec<u32>,
    /// Where the piece before it starts.
    previous: Vec<u32>,
}

impl Pieces {
    fn new(length: usize, starts: impl Iterator<Item = usize>) -> Self {
        let mut ends = vec![NO_PIECE; length + 1];
        let mut previous = vec![NO_PIECE; length + 1];
        let mut start = 0;
        for end in starts.skip(1).chain([length]) {
            ends[start] = end as u32;
            previous[end] = start as u32;
            start = end;
        }
        Self { ends, previous }
    }

    /// `None` if no piece starts there.
    fn end_of(&self, start: u32) -> Option<u32> {
        let end = *self.ends.get(start as usize)?;
        if end == NO_PIECE { None } else { Some(end) }
    }

    /// Returns false if the pair is out of date, because an earlier join took one of its halves.
    fn join(&mut self, pair: &Pair) -> bool {
        let middle = self.ends[pair.start as usize];
        if self.end_of(middle) != Some(pair.end) {
            return false;
        }
        self.ends[pair.start as usize] = pair.end;
        self.ends[middle as usize] = NO_PIECE;
        self.previous[pair.end as usize] = pair.start;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Arbitrary, with many ties, and with no rank for three pairs in seven.
    fn rank(pair: &[u8], left_length: usize) -> Option<u32> {
        let mut hash = left_length as u32;
        for &byte in pair {
            hash = hash.wrapping_mul(31).wrapping_add(byte.into());
        }
        Some(hash % 7).filter(|&rank| rank < 4)
    }

    fn merge_by_rescanning(text: &[u8]) -> Vec<Vec<u8>> {
        let mut pieces: Vec<Vec<u8>> = text.iter().map(|&byte| vec![byte]).collect();
        loop {
            let ranked = pieces.windows(2).enumerate().filter_map(|(at, pair)| {
                let rank = rank(&pair.concat(), pair[0].len())?;
                Some((rank, at))
            });
            let Some((_, at)) = ranked.min() else {
                return pieces;
            };
            let right = pieces.remove(at + 1);
            pieces[at].extend(right);
        }
    }

    #[test]
    fn agrees_with_rescanning_after_every_merge() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let length = random.usize(0..40);
            let text: Vec<u8> = (0..length).map(|_| random.u8(..3)).collect();
            let mut pieces = Vec::new();
            merge(&text, 0..length, rank, |piece| pieces.push(piece.to_vec()));
            assert_eq!(pieces, merge_by_rescanning(&text));
        }
    }
}

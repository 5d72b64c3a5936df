//! Splits a payload that is too large for one layer. Files stay whole.
//!
//! A cut falls before the file whose path hashes lowest in the middle half of the bytes. It
//! therefore follows names, not running totals, and a file that grows or shrinks seldom moves it.

use dunnage_store::{Digest, Result, Tree, bad_input, path, text};

/// Room for an entry's headers and padding, apart from its name.
const ENTRY_OVERHEAD: u64 = 2048;
/// Compression adds less than one byte in this many to data that does not shrink.
const WORST_GROWTH: u64 = 1000;

/// An entry, and the most bytes that it can take in a layer.
#[derive(Clone, Copy)]
struct Item<'a> {
    name: &'a str,
    weight: u64,
}

/// Trees whose tars each stay within `limit`, each with the folders above its files.
pub fn split<F: Clone>(
    tree: Tree<F>,
    size_of: impl Fn(&F) -> u64,
    limit: u64,
) -> Result<Vec<Tree<F>>> {
    let mut items = Vec::with_capacity(tree.len());
    for (name, entry) in tree.iter() {
        let size = entry.as_file().map_or(0, &size_of);
        let weight = size + size / WORST_GROWTH + ENTRY_OVERHEAD + name.len() as u64;
        items.push(Item { name, weight });
    }
    if total_weight(&items) <= limit {
        return Ok(vec![tree]);
    }

    if let Some(Item { name, weight }) = items.iter().find(|item| item.weight > limit) {
        let weight = text::bytes(*weight);
        let limit = text::bytes(limit);
        let error = bad_input!("{name} takes {weight}, over the layer limit of {limit}");
        return Err(error.hint("raise `layer_limit`"));
    }
    let parts = cut(&items, limit);
    Ok(parts.iter().map(|part| subtree(&tree, part)).collect())
}

fn total_weight(items: &[Item]) -> u64 {
    items.iter().map(|item| item.weight).sum()
}

fn cut<'a>(items: &'a [Item<'a>], limit: u64) -> Vec<&'a [Item<'a>]> {
    if total_weight(items) <= limit {
        return vec![items];
    }
    let (left, right) = items.split_at(best_cut(items));
    [cut(left, limit), cut(right, limit)].concat()
}

/// The position of the item to cut before. If none begins in the middle half, it is the nearest.
fn best_cut(items: &[Item]) -> usize {
    let total = total_weight(items);
    let mut before = 0_u64;
    let mut candidates = Vec::new();
    for position in 1..items.len() {
        before += items[position - 1].weight;
        let beyond_middle_half = before.abs_diff(total / 2).saturating_sub(total / 4);
        let rank = (beyond_middle_half, Digest::of(items[position].name));
        candidates.push((rank, position));
    }
    let best = candidates.into_iter().min();
    let (_, position) = best.expect("no single item is over the limit");
    position
}

/// The entries of `tree` that `items` name, and the folders above them.
fn subtree<F: Clone>(tree: &Tree<F>, items: &[Item]) -> Tree<F> {
    items
        .iter()
        .flat_map(|item| path::ancestors(item.name).chain([item.name]))
        .filter_map(|name| Some((name.to_owned(), tree.get(name)?.clone())))
        .collect()
}

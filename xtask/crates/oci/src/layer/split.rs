//! Cuts a payload that is too large for one layer between files.
//!
//! A cut falls before the file whose path hashes lowest in the middle half of the bytes. It therefore follows names,
//! not running totals, and a file that grows or shrinks seldom moves it.

use dunnage_store::{Digest, Entry, Result, Tree, bad_input, path, text};

/// Trees whose tars each stay within `limit`, each with the folders above its files.
pub fn split<F: Clone>(
    tree: Tree<F>,
    size_of: impl Fn(&F) -> u64,
    limit: u64,
) -> Result<Vec<Tree<F>>> {
    // Headers, a long name and padding. Compression may add a little to data that does not shrink.
    let weigh = |(name, entry): (&str, &Entry<F>)| {
        let size = entry.as_file().map_or(0, &size_of);
        size + size / 1000 + 2048 + name.len() as u64
    };
    if tree.iter().map(weigh).sum::<u64>() <= limit {
        return Ok(vec![tree]);
    }
    let items: Vec<(&str, u64)> = tree.iter().map(|item| (item.0, weigh(item))).collect();
    if let Some((name, weight)) = items.iter().find(|(_, weight)| *weight > limit) {
        let (weight, limit) = (text::bytes(*weight), text::bytes(limit));
        return Err(
            bad_input!("{name} takes {weight}, over the layer limit of {limit}")
                .hint("raise `layer_limit`"),
        );
    }
    let part = |items: &[(&str, u64)]| -> Tree<F> {
        let names = items
            .iter()
            .flat_map(|(name, _)| path::ancestors(name).chain([*name]));
        names
            .filter_map(|name| Some((name.to_owned(), tree.get(name)?.clone())))
            .collect()
    };
    Ok(cut(&items, limit).into_iter().map(part).collect())
}

fn cut<'a, 'b>(items: &'a [(&'b str, u64)], limit: u64) -> Vec<&'a [(&'b str, u64)]> {
    let total: u64 = items.iter().map(|(_, weight)| weight).sum();
    if total <= limit {
        return vec![items];
    }
    let bytes_before = items.iter().scan(0, |sum, (_, weight)| {
        Some(std::mem::replace(sum, *sum + weight))
    });
    let beyond_middle_half = |before: u64| before.abs_diff(total / 2).saturating_sub(total / 4);
    let candidates = bytes_before.enumerate().skip(1);
    let best = candidates
        .min_by_key(|(at, before)| (beyond_middle_half(*before), Digest::of(items[*at].0)));
    let (left, right) = items.split_at(best.expect("no single item is over the limit").0);
    [cut(left, limit), cut(right, limit)].concat()
}

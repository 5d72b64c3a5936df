//! How much a host that has one image must download to have another.

use std::collections::HashSet;
use std::fmt;

use dunnage_store::{Content, DiffId, text};
use serde::{Deserialize, Serialize};

use crate::document::counted;

/// `layers` and `bytes` are for containerd's store, which keeps each blob by its digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pull {
    pub layers: usize,
    pub bytes: u64,
    /// Docker's classic store keeps no blobs, so it pulls again every layer above a new one.
    pub bytes_on_classic_store: u64,
}

impl Pull {
    /// Each layer is given as its diff ID and its blob, lowest first.
    pub fn between(old: &[(DiffId, Content)], new: &[(DiffId, Content)]) -> Self {
        // Both stores reuse the layers that they have unpacked, however those were compressed.
        let pairs = old.iter().zip(new);
        let unpacked = pairs.take_while(|((old, _), (new, _))| old == new).count();
        let mut blobs: HashSet<Content> = new[unpacked..].iter().map(|(_, blob)| *blob).collect();
        let bytes_on_classic_store = total_size(&blobs);

        for (_, blob) in old {
            blobs.remove(blob);
        }
        Self {
            layers: blobs.len(),
            bytes: total_size(&blobs),
            bytes_on_classic_store,
        }
    }
}

/// A manifest may state any size.
fn total_size(blobs: &HashSet<Content>) -> u64 {
    let sizes = blobs.iter().map(|blob| blob.size);
    sizes.fold(0, u64::saturating_add)
}

impl fmt::Display for Pull {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bytes = text::bytes(self.bytes);
        match self.layers {
            0 => write!(f, "no layer")?,
            layers => write!(f, "{}, {bytes} to pull", counted(layers, "layer"))?,
        }
        if self.bytes_on_classic_store != self.bytes {
            let bytes = text::bytes(self.bytes_on_classic_store);
            write!(f, " ({bytes} on Docker's classic store)")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use dunnage_store::Digest;

    use super::*;

    /// Each word is a layer, and its length is the size. Capitals are the same tar, compressed in
    /// another way.
    fn pull(old: &str, new: &str) -> (usize, u64, u64) {
        let layer = |word: &str| {
            let tar = DiffId(Digest::of(word.to_lowercase()));
            (tar, Content::of(word.as_bytes()))
        };
        let layers = |words: &str| Vec::from_iter(words.split(' ').map(layer));
        let pull = Pull::between(&layers(old), &layers(new));
        (pull.layers, pull.bytes, pull.bytes_on_classic_store)
    }

    #[test]
    fn each_store_pulls_what_it_lacks() {
        assert_eq!(pull("a bb cccc", "a bb cccc"), (0, 0, 0));
        assert_eq!(pull("a bb cccc", "a xx cccc"), (1, 2, 6));
        assert_eq!(pull("a bb cccc", "a cccc bb"), (0, 0, 6));
        assert_eq!(pull("a bb cccc", "A xx CCCC"), (2, 6, 6));
        assert_eq!(pull("a", "a bb cccc bb"), (2, 6, 6));
    }
}

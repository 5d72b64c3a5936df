//! Lets inspection share the one pass over a layer without the layer code knowing what is looked
//! for.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Content;

/// Looks at one file as its bytes stream past, in order and in pieces of any size.
pub trait FileScanner {
    /// What was learnt. It is cached, so it must not depend on how the bytes were cut into pieces.
    type Facts: Clone + Send + Sync + Serialize + DeserializeOwned;

    /// Names this version of the facts in the cache: change it when the same file would give other
    /// facts.
    const VERSION: &'static str;

    fn begin(path: &str, size: u64) -> Self;
    fn feed(&mut self, bytes: &[u8]);
    fn finish(self) -> Self::Facts;
}

/// Learns nothing.
impl FileScanner for () {
    type Facts = ();
    const VERSION: &'static str = "none";

    fn begin(_: &str, _: u64) {}
    fn feed(&mut self, _: &[u8]) {}
    fn finish(self) {}
}

/// A file that has been hashed and scanned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scanned<Facts> {
    pub content: Content,
    pub facts: Facts,
}

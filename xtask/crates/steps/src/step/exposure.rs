//! What may have shaped a step's output besides its inputs.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// It covers a step and all the steps that it uses, and is cached with the step's output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Exposure {
    /// The labels of the steps that could read any file of the host.
    pub unconfined: BTreeSet<String>,
    /// The labels of the steps that could reach the network.
    pub networked: BTreeSet<String>,
    /// Whether a step began with what an earlier run had left in a cache of the recipe's own.
    pub had_warm_cache: bool,
}

impl Exposure {
    pub fn add(&mut self, other: &Self) {
        self.unconfined.extend(other.unconfined.iter().cloned());
        self.networked.extend(other.networked.iter().cloned());
        self.had_warm_cache |= other.had_warm_cache;
    }

    pub fn is_fit_for_release(&self) -> bool {
        self.unconfined.is_empty() && !self.had_warm_cache
    }
}

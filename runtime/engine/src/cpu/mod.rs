//! The CPU back end.

use crate::Result;
use crate::device::Plan;
use crate::reference::Reference;

pub(crate) struct Cpu;

impl Cpu {
    #[allow(clippy::new_ret_no_self)]
    pub fn new(plan: Plan, _threads: usize) -> Result<Reference> {
        Ok(Reference::new(plan))
    }
}

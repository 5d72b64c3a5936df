//! A batch's logits. They stay on the GPU, which sends the host a shortlist for each output.

use super::driver::{Address, Driver, Mapped};
use super::launch::{Args, BAND_PEAKS, Epilogue, Launch, NO_TOKEN, SHORTLIST};
use super::memory::stride;
use crate::Result;
use crate::device::{Candidate, Capacity, best_of};

pub(super) struct Outputs {
    capacity: Capacity,
    /// Room for one output of each sequence.
    usual: Buffers,
    /// Room for a whole batch, made when it is first needed.
    large: Option<Buffers>,
    uses_large: bool,
    /// One output's logits, on the host.
    fetched: Mapped<f32>,
}

struct Buffers {
    logits: Address,
    peaks: Address,
    shortlists: Mapped<Candidate>,
}

impl Buffers {
    fn new(driver: &mut dyn Driver, vocabulary: usize, outputs: usize) -> Result<Self> {
        Ok(Self {
            logits: driver.zeroed(outputs * row_bytes(vocabulary))?,
            peaks: driver.zeroed(outputs * BAND_PEAKS * size_of::<f32>())?,
            shortlists: Mapped::new(driver, outputs * SHORTLIST)?,
        })
    }
}

pub(super) fn row_bytes(vocabulary: usize) -> usize {
    stride(vocabulary) * size_of::<f32>()
}

impl Outputs {
    pub fn new(driver: &mut dyn Driver, capacity: &Capacity) -> Result<Self> {
        let vocabulary = capacity.shape.vocabulary;
        Ok(Self {
            capacity: *capacity,
            usual: Buffers::new(driver, vocabulary, capacity.sequences)?,
            large: None,
            uses_large: false,
            fetched: Mapped::new(driver, stride(vocabulary))?,
        })
    }

    /// Makes room for the outputs of the next run.
    pub fn prepare(&mut self, driver: &mut dyn Driver, outputs: usize) -> Result<()> {
        let Capacity { shape, batch, .. } = self.capacity;
        self.uses_large = outputs > self.capacity.sequences;
        if self.uses_large && self.large.is_none() {
            self.large = Some(Buffers::new(driver, shape.vocabulary, batch)?);
        }
        Ok(())
    }

    fn buffers(&mut self) -> &mut Buffers {
        match &mut self.large {
            Some(large) if self.uses_large => large,
            _ => &mut self.usual,
        }
    }

    /// The arguments of the kernels that write the logits and the shortlists.
    pub fn args(&mut self, shared: Args) -> Args {
        let vocabulary = self.capacity.shape.vocabulary;
        let buffers = self.buffers();
        Args {
            epilogue: Epilogue::Store,
            products: buffers.logits,
            product_stride: stride(vocabulary) as u32,
            rows: vocabulary as u32,
            peaks: buffers.peaks,
            shortlists: buffers.shortlists.address,
            ..shared
        }
    }

    pub fn logits(&mut self, driver: &mut dyn Driver, output: usize) -> Result<&[f32]> {
        let vocabulary = self.capacity.shape.vocabulary;
        let bytes = row_bytes(vocabulary);
        let row = self.buffers().logits + (output * bytes) as Address;
        driver.run(
            &[Launch::copy(row, self.fetched.address, bytes, 1, 0)],
            None,
        )?;
        Ok(&self.fetched.items()[..vocabulary])
    }

    pub fn best(
        &mut self,
        driver: &mut dyn Driver,
        output: usize,
        count: usize,
    ) -> Result<Vec<Candidate>> {
        let shortlist = &self.buffers().shortlists.items()[output * SHORTLIST..][..SHORTLIST];
        // Where many logits are equal or not numbers, the GPU leaves the list unfilled.
        match shortlist.get(..count) {
            Some(best) if best.iter().all(|it| it.token != NO_TOKEN) => Ok(best.to_vec()),
            _ => Ok(best_of(self.logits(driver, output)?, count)),
        }
    }
}

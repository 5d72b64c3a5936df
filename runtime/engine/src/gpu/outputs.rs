//! A batch's logits. A single output goes straight to the host, with the peak of each span of its
//! logits. Several would take too long, so they stay on the GPU, which sends a shortlist for each.

use super::driver::{Address, Driver, Mapped};
use super::launch::{Args, BAND_PEAKS, Epilogue, Launch, NO_TOKEN, PEAK_SPAN, SHORTLIST};
use super::memory::stride;
use crate::Result;
use crate::device::{Candidate, Capacity, best_among, best_of};

pub(super) struct Outputs {
    capacity: Capacity,
    /// Room for one output of each sequence.
    usual: Buffers,
    /// Room for a whole batch, made when it is first needed.
    large: Option<Buffers>,
    /// How many outputs the last run had.
    count: usize,
    /// One output's logits, and for a single output their peaks.
    host_logits: Mapped<f32>,
    host_peaks: Mapped<f32>,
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
            count: 0,
            host_logits: Mapped::new(driver, stride(vocabulary))?,
            host_peaks: Mapped::new(driver, vocabulary.div_ceil(PEAK_SPAN))?,
        })
    }

    /// Makes room for the outputs of the next run.
    pub fn prepare(&mut self, driver: &mut dyn Driver, outputs: usize) -> Result<()> {
        let Capacity { shape, batch, .. } = self.capacity;
        self.count = outputs;
        if outputs > self.capacity.sequences && self.large.is_none() {
            self.large = Some(Buffers::new(driver, shape.vocabulary, batch)?);
        }
        Ok(())
    }

    fn buffers(&mut self) -> &mut Buffers {
        match &mut self.large {
            Some(large) if self.count > self.capacity.sequences => large,
            _ => &mut self.usual,
        }
    }

    /// The arguments of the kernels that write the logits and the shortlists.
    pub fn args(&mut self, shared: Args) -> Args {
        let vocabulary = self.capacity.shape.vocabulary;
        let args = Args {
            epilogue: Epilogue::Store,
            product_stride: stride(vocabulary) as u32,
            rows: vocabulary as u32,
            ..shared
        };
        if self.count == 1 {
            return Args {
                products: self.host_logits.address,
                peaks: self.host_peaks.address,
                ..args
            };
        }

        let buffers = self.buffers();
        Args {
            products: buffers.logits,
            peaks: buffers.peaks,
            shortlists: buffers.shortlists.address,
            ..args
        }
    }

    pub fn logits(&mut self, driver: &mut dyn Driver, output: usize) -> Result<&[f32]> {
        let vocabulary = self.capacity.shape.vocabulary;
        if self.count > 1 {
            let bytes = row_bytes(vocabulary);
            let row = self.buffers().logits + (output * bytes) as Address;
            let copy = Launch::copy(row, self.host_logits.address, bytes, 1, 0);
            driver.run(&[copy], None)?;
        }
        Ok(&self.host_logits.items()[..vocabulary])
    }

    /// The best tokens all lie in the spans with the best peaks, so no other logits are read.
    fn best_by_peaks(&mut self, count: usize) -> Vec<Candidate> {
        // Here a candidate's `token` is the number of a span.
        let mut spans = best_of(self.host_peaks.items(), count);
        spans.sort_unstable_by_key(|span| span.token);

        let logits = &self.host_logits.items()[..self.capacity.shape.vocabulary];
        let candidates = spans.iter().flat_map(|span| {
            let first_token = span.token * PEAK_SPAN as u32;
            Candidate::numbered(first_token, &logits[first_token as usize..]).take(PEAK_SPAN)
        });
        best_among(candidates, count)
    }

    pub fn best(
        &mut self,
        driver: &mut dyn Driver,
        output: usize,
        count: usize,
    ) -> Result<Vec<Candidate>> {
        if self.count == 1 {
            return Ok(self.best_by_peaks(count));
        }

        let shortlist = &self.buffers().shortlists.items()[output * SHORTLIST..][..SHORTLIST];
        // Where many logits are equal or not numbers, the GPU leaves the list unfilled.
        match shortlist.get(..count) {
            Some(best) if best.iter().all(|it| it.token != NO_TOKEN) => Ok(best.to_vec()),
            _ => Ok(best_of(self.logits(driver, output)?, count)),
        }
    }
}

//! Runs llama-architecture GGUF models. [`Engine`] holds one sequence of tokens and predicts the
//! next.

mod cpu;
mod device;
mod error;
mod forward;
mod gpu;
mod reference;
mod self_test;
mod shape;
pub mod synthetic;
#[cfg(any(target_os = "macos", test))]
mod watchdog;
mod weights;

use gguf::Gguf;

pub use device::Candidate;
use device::{Batch, Capacity, Device, Logits};
pub use error::{Error, Result};
use forward::{Llama, Model};
pub use gpu::{GpuInfo, Survey, survey};
pub use self_test::{Check, compare_model, self_test};
pub use shape::{MAX_CONTEXT, Shape};
use weights::Weights;

#[derive(Clone, Debug)]
pub struct Options {
    /// One of [`survey`]'s GPUs, or `None` for the CPU.
    pub gpu: Option<GpuInfo>,
    /// The most tokens that the sequence can hold.
    pub context: usize,
    /// The most tokens evaluated at once.
    pub batch: usize,
    /// For the CPU back end.
    pub threads: usize,
}

pub struct Engine {
    model: Box<dyn Model>,
    capacity: Capacity,
    /// The tokens whose keys and values are cached.
    tokens: Vec<u32>,
    has_logits: bool,
}

impl Engine {
    pub fn load(file: &Gguf, options: &Options) -> Result<Self> {
        match &options.gpu {
            Some(gpu) => {
                let batch = options.batch;
                #[cfg(target_os = "macos")]
                let batch = batch.min(watchdog::largest_batch(
                    &Shape::read(file)?,
                    options.context,
                ));
                gpu::load(file, gpu, options.context, batch)
            }
            None => Self::load_on(file, options.context, options.batch, |capacity, _| {
                cpu::Cpu::new(capacity, options.threads)
            }),
        }
    }

    /// Checks the model, then opens a device and moves the model onto it.
    fn load_on<D: Device + 'static>(
        file: &Gguf,
        context: usize,
        batch: usize,
        open: impl FnOnce(Capacity, &Weights) -> Result<D>,
    ) -> Result<Self> {
        let shape = Shape::read(file)?;
        let weights = Weights::read(file, &shape)?;
        if !(1..=MAX_CONTEXT).contains(&context) {
            return Err(Error::Input(format!(
                "the context must be from 1 to {MAX_CONTEXT} tokens, not {context}"
            )));
        }

        let capacity = Capacity {
            shape,
            context,
            batch: batch.clamp(1, context),
        };
        let device = open(capacity, &weights)?;
        let model = Box::new(Llama::load(device, &weights, context)?);
        Ok(Self {
            model,
            capacity,
            tokens: Vec::new(),
            has_logits: false,
        })
    }

    pub fn shape(&self) -> &Shape {
        &self.capacity.shape
    }

    pub fn context(&self) -> usize {
        self.capacity.context
    }

    pub fn batch(&self) -> usize {
        self.capacity.batch
    }

    /// The sequence so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Forgets all but the first `length` tokens.
    pub fn truncate(&mut self, length: usize) {
        self.tokens.truncate(length);
        self.has_logits = false;
    }

    /// Keeps what the sequence shares with the start of `prompt`, and returns how many tokens that
    /// is. The prompt's last token is never kept, since evaluating it yields the logits.
    pub fn reuse_prefix(&mut self, prompt: &[u32]) -> usize {
        let reusable = &prompt[..prompt.len().saturating_sub(1)];
        let pairs = self.tokens.iter().zip(reusable);
        let shared = pairs.take_while(|(old, new)| old == new).count();
        self.truncate(shared);
        self.tokens.len()
    }

    /// Appends `tokens`. Then [`Self::logits`] and [`Self::best`] predict the next one.
    pub fn eval(&mut self, tokens: &[u32]) -> Result<()> {
        self.check_tokens(tokens)?;

        let mut batches = tokens.chunks(self.capacity.batch);
        let last = batches.next_back().expect("there are tokens");
        for batch in batches {
            self.run(batch, Logits::None)?;
        }
        self.run(last, Logits::Last)
    }

    /// Appends `tokens` without computing logits, for a caller that may stop between parts of a
    /// prompt.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.check_tokens(tokens)?;
        for batch in tokens.chunks(self.capacity.batch) {
            self.run(batch, Logits::None)?;
        }
        Ok(())
    }

    /// Appends `tokens`, and calls `visit` with the logits that follow each of them, in order.
    pub fn eval_each(&mut self, tokens: &[u32], mut visit: impl FnMut(&[f32])) -> Result<()> {
        self.check_tokens(tokens)?;
        for batch in tokens.chunks(self.capacity.batch) {
            self.run(batch, Logits::All)?;
            for logits in self.model.logits()?.chunks(self.capacity.shape.vocabulary) {
                visit(logits);
            }
        }
        Ok(())
    }

    /// A logit for every token of the vocabulary.
    pub fn logits(&mut self) -> Result<&[f32]> {
        self.require_logits()?;
        self.model.logits()
    }

    /// The `count` likeliest next tokens, best first. On a GPU this is much faster than
    /// searching [`Self::logits`].
    pub fn best(&mut self, count: usize) -> Result<Vec<Candidate>> {
        self.require_logits()?;
        self.model.best(count)
    }

    fn require_logits(&self) -> Result<()> {
        if self.has_logits {
            Ok(())
        } else {
            Err(Error::Input("there are no logits before `eval`".into()))
        }
    }

    /// Checks that `tokens` can be appended to the sequence.
    fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            return Err(Error::Input("there are no tokens to evaluate".into()));
        }

        let total = self.tokens.len() + tokens.len();
        let context = self.capacity.context;
        if total > context {
            return Err(Error::Input(format!(
                "{total} tokens do not fit the context of {context}; \
                 shorten the prompt or raise the context"
            )));
        }

        let vocabulary = self.capacity.shape.vocabulary;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::Input(format!(
                "token {token} is outside the vocabulary of {vocabulary}"
            )));
        }
        Ok(())
    }

    fn run(&mut self, tokens: &[u32], logits: Logits) -> Result<()> {
        self.has_logits = false;
        self.model.run(Batch {
            tokens,
            position: self.tokens.len(),
            logits,
        })?;

        self.tokens.extend(tokens);
        self.has_logits = logits == Logits::Last;
        Ok(())
    }
}

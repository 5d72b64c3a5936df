//! Runs llama-architecture GGUF models. [`Engine`] holds one sequence of tokens and predicts the next.

mod cpu;
mod device;
mod error;
mod forward;
mod gpu;
mod reference;
mod self_test;
mod shape;
pub mod synthetic;
mod weights;

use gguf::Gguf;

pub use device::Candidate;
use device::{Batch, Device, Logits, Plan};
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
    plan: Plan,
    /// The tokens whose keys and values are cached.
    tokens: Vec<u32>,
    has_logits: bool,
}

impl Engine {
    pub fn load(file: &Gguf, options: &Options) -> Result<Self> {
        let &Options {
            context,
            batch,
            threads,
            ..
        } = options;
        match &options.gpu {
            Some(gpu) => gpu::load(file, gpu, context, batch),
            None => Self::load_on(file, context, batch, |plan, _| cpu::Cpu::new(plan, threads)),
        }
    }

    /// Checks the model, then opens a device and moves the model onto it.
    fn load_on<D: Device + 'static>(
        file: &Gguf,
        context: usize,
        batch: usize,
        open: impl FnOnce(Plan, &Weights) -> Result<D>,
    ) -> Result<Self> {
        let shape = Shape::read(file)?;
        let weights = Weights::read(file, &shape)?;
        if !(1..=MAX_CONTEXT).contains(&context) {
            return Err(Error::Input(format!(
                "the context must be from 1 to {MAX_CONTEXT} tokens, not {context}"
            )));
        }
        let plan = Plan {
            shape,
            context,
            batch: batch.clamp(1, context),
        };
        let model = Box::new(Llama::load(open(plan, &weights)?, &weights, context)?);
        Ok(Self {
            model,
            plan,
            tokens: Vec::new(),
            has_logits: false,
        })
    }

    pub fn shape(&self) -> &Shape {
        &self.plan.shape
    }

    pub fn context(&self) -> usize {
        self.plan.context
    }

    pub fn batch(&self) -> usize {
        self.plan.batch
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

    /// Keeps what the sequence shares with the start of `prompt`, and returns how many tokens that is. The
    /// prompt's last token is never kept, since evaluating it yields the logits.
    pub fn reuse_prefix(&mut self, prompt: &[u32]) -> usize {
        let shared = self
            .tokens
            .iter()
            .zip(prompt)
            .take_while(|(a, b)| a == b)
            .count();
        self.truncate(shared.min(prompt.len().saturating_sub(1)));
        self.tokens.len()
    }

    /// Appends `tokens`. Then [`Self::logits`] and [`Self::best`] predict the next one.
    pub fn eval(&mut self, tokens: &[u32]) -> Result<()> {
        self.admit(tokens)?;
        let (early, last) = tokens.split_at((tokens.len() - 1) / self.plan.batch * self.plan.batch);
        early
            .chunks(self.plan.batch)
            .try_for_each(|batch| self.run(batch, Logits::None))?;
        self.run(last, Logits::Last)
    }

    /// Appends `tokens` without computing logits: for a caller that may stop between parts of a prompt.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.admit(tokens)?;
        tokens
            .chunks(self.plan.batch)
            .try_for_each(|batch| self.run(batch, Logits::None))
    }

    /// Appends `tokens`, and calls `visit` with the logits that follow each of them, in order.
    pub fn eval_each(&mut self, tokens: &[u32], mut visit: impl FnMut(&[f32])) -> Result<()> {
        self.admit(tokens)?;
        for batch in tokens.chunks(self.plan.batch) {
            self.run(batch, Logits::All)?;
            self.model
                .logits()?
                .chunks(self.plan.shape.vocabulary)
                .for_each(&mut visit);
        }
        Ok(())
    }

    /// A logit for every token of the vocabulary.
    pub fn logits(&mut self) -> Result<&[f32]> {
        self.require_logits()?;
        self.model.logits()
    }

    /// The `count` likeliest next tokens, best first. On a GPU this is much faster than searching [`Self::logits`].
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

    fn admit(&self, tokens: &[u32]) -> Result<()> {
        let (vocabulary, context) = (self.plan.shape.vocabulary, self.plan.context);
        let total = self.tokens.len() + tokens.len();
        let problem = if tokens.is_empty() {
            "there are no tokens to evaluate".into()
        } else if total > context {
            format!(
                "{total} tokens do not fit the context of {context}; shorten the prompt or raise the context"
            )
        } else if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            format!("token {token} is outside the vocabulary of {vocabulary}")
        } else {
            return Ok(());
        };
        Err(Error::Input(problem))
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

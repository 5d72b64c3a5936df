//! The sequences, and the checks on what callers add to them.

use gguf::Gguf;

use crate::cpu::Cpu;
use crate::device::{Candidate, Capacity, Device, Prefix, Token};
use crate::forward::{Model, Transformer};
use crate::weights::Weights;
use crate::{Error, GpuInfo, MAX_CONTEXT, Result, Shape, gpu};

pub const MAX_SEQUENCES: usize = 256;

#[derive(Clone, Debug)]
pub struct Options {
    /// One of [`crate::survey`]'s GPUs, or `None` for the CPU.
    pub gpu: Option<GpuInfo>,
    pub sequences: usize,
    /// The most tokens that each sequence can hold.
    pub context: usize,
    /// The most tokens in one step. It is raised to the number of sequences.
    pub batch: usize,
    /// For the CPU back end.
    pub threads: usize,
}

/// Which of the appended tokens get logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logits {
    None,
    Last,
    /// As [`Engine::eval_each`] needs.
    All,
}

/// Tokens for the end of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Append<'a> {
    pub sequence: usize,
    pub tokens: &'a [u32],
    pub logits: Logits,
}

/// The bytes that a model takes on its device.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub weights: u64,
    pub cache: u64,
    /// Activations and tables.
    pub scratch: u64,
}

/// Checks that the file holds a model that can be run, without reading its weights.
pub fn check(file: &Gguf) -> Result<()> {
    Weights::read(file).map(drop)
}

#[derive(Clone, Default)]
struct Sequence {
    /// The tokens whose keys and values are cached.
    tokens: Vec<u32>,
    /// Which output of the last step predicts the next token.
    output: Option<usize>,
}

/// Sequences are numbered from 0. Naming one that does not exist is a bug, and panics.
pub struct Engine {
    model: Box<dyn Model>,
    capacity: Capacity,
    memory: Memory,
    sequences: Vec<Sequence>,
    /// Capping keeps the order of logits, so it is applied only to those that are asked for.
    logit_cap: Option<f32>,
    capped_logits: Vec<f32>,
}

impl Engine {
    pub fn load(file: &Gguf, options: &Options) -> Result<Self> {
        match &options.gpu {
            Some(gpu) => gpu::load(file, gpu, options),
            None => Self::load_on(file, options, |capacity, _| {
                Cpu::new(capacity, options.threads)
            }),
        }
    }

    /// Checks the model, then opens a device and moves the model onto it.
    pub(crate) fn load_on<D: Device + 'static>(
        file: &Gguf,
        options: &Options,
        open: impl FnOnce(Capacity, &Weights) -> Result<D>,
    ) -> Result<Self> {
        let weights = Weights::read(file)?;
        let capacity = capacity(weights.shape, options)?;
        let device = open(capacity, &weights)?;
        Ok(Self {
            model: Box::new(Transformer::load(device, &weights, capacity.context)?),
            capacity,
            memory: D::memory(&capacity, &weights),
            sequences: vec![Sequence::default(); capacity.sequences],
            logit_cap: weights.settings.logit_cap,
            capped_logits: Vec::new(),
        })
    }

    pub fn shape(&self) -> &Shape {
        &self.capacity.shape
    }

    pub fn sequences(&self) -> usize {
        self.capacity.sequences
    }

    /// The most tokens in each sequence.
    pub fn context(&self) -> usize {
        self.capacity.context
    }

    /// The most tokens in one step.
    pub fn batch(&self) -> usize {
        self.capacity.batch
    }

    pub fn memory(&self) -> Memory {
        self.memory
    }

    pub fn tokens(&self, sequence: usize) -> &[u32] {
        &self.sequences[sequence].tokens
    }

    /// Forgets all but the first `length` tokens.
    pub fn truncate(&mut self, sequence: usize, length: usize) {
        let sequence = &mut self.sequences[sequence];
        sequence.tokens.truncate(length);
        sequence.output = None;
    }

    /// Makes `sequence` the longest start of `prompt` that any sequence holds, and returns its
    /// length. The prompt's last token is never included, since evaluating it yields the logits.
    pub fn reuse_prefix(&mut self, sequence: usize, prompt: &[u32]) -> Result<usize> {
        let reusable = &prompt[..prompt.len().saturating_sub(1)];
        let mut best = Prefix {
            from: sequence,
            to: sequence,
            length: shared_length(self.tokens(sequence), reusable),
        };
        for from in 0..self.sequences() {
            let length = shared_length(self.tokens(from), reusable);
            if length > best.length {
                best.from = from;
                best.length = length;
            }
        }

        self.truncate(sequence, 0);
        if best.from != sequence {
            self.model.copy_prefix(best)?;
        }
        self.sequences[sequence]
            .tokens
            .extend(&prompt[..best.length]);
        Ok(best.length)
    }

    /// Makes all the appends in one forward pass. Until the next step, [`Self::logits`] and
    /// [`Self::best`] then predict the next token of each sequence that asked for logits.
    pub fn step(&mut self, appends: &[Append]) -> Result<()> {
        self.check_step(appends)?;
        for sequence in &mut self.sequences {
            sequence.output = None;
        }

        let mut appends = appends.to_vec();
        appends.sort_by_key(|append| append.tokens.len() > 1);
        let batch: Vec<Token> = appends.iter().flat_map(|it| self.place(it)).collect();
        self.model.run(&batch)?;

        let mut outputs = 0;
        for token in batch {
            let sequence = &mut self.sequences[token.sequence];
            sequence.tokens.push(token.id);
            if token.is_output {
                sequence.output = Some(outputs);
                outputs += 1;
            }
        }
        Ok(())
    }

    fn place(&self, append: &Append) -> impl Iterator<Item = Token> {
        let start = self.tokens(append.sequence).len();
        let end = start + append.tokens.len();
        let first_output = match append.logits {
            Logits::None => end,
            Logits::Last => end - 1,
            Logits::All => start,
        };
        let numbered = (start..).zip(append.tokens);
        numbered.map(move |(position, &id)| Token {
            id,
            sequence: append.sequence,
            position,
            is_output: position >= first_output,
        })
    }

    /// Appends any number of tokens to one sequence, and predicts the next.
    pub fn eval(&mut self, sequence: usize, tokens: &[u32]) -> Result<()> {
        self.check_tokens(sequence, tokens)?;
        let mut batches = tokens.chunks(self.batch());
        let last = batches.next_back().expect("there are tokens");
        for batch in batches {
            self.step_one(sequence, batch, Logits::None)?;
        }
        self.step_one(sequence, last, Logits::Last)
    }

    /// The same without a prediction.
    pub fn feed(&mut self, sequence: usize, tokens: &[u32]) -> Result<()> {
        self.check_tokens(sequence, tokens)?;
        for batch in tokens.chunks(self.batch()) {
            self.step_one(sequence, batch, Logits::None)?;
        }
        Ok(())
    }

    /// The same, and calls `visit` with the logits that follow each token, in order.
    pub fn eval_each(
        &mut self,
        sequence: usize,
        tokens: &[u32],
        mut visit: impl FnMut(&[f32]),
    ) -> Result<()> {
        self.check_tokens(sequence, tokens)?;
        for batch in tokens.chunks(self.batch()) {
            self.step_one(sequence, batch, Logits::All)?;
            for output in 0..batch.len() {
                visit(self.output_logits(output)?);
            }
        }
        Ok(())
    }

    fn step_one(&mut self, sequence: usize, tokens: &[u32], logits: Logits) -> Result<()> {
        self.step(&[Append {
            sequence,
            tokens,
            logits,
        }])
    }

    /// A logit for every token of the vocabulary.
    pub fn logits(&mut self, sequence: usize) -> Result<&[f32]> {
        self.output_logits(self.output_of(sequence)?)
    }

    /// The `count` likeliest next tokens, best first. On a GPU this is much faster than searching
    /// [`Self::logits`], for up to [`crate::SHORTLIST`] tokens.
    pub fn best(&mut self, sequence: usize, count: usize) -> Result<Vec<Candidate>> {
        let mut best = self.model.best(self.output_of(sequence)?, count)?;
        if let Some(cap) = self.logit_cap {
            for candidate in &mut best {
                candidate.logit = capped(candidate.logit, cap);
            }
        }
        Ok(best)
    }

    fn output_of(&self, sequence: usize) -> Result<usize> {
        let output = self.sequences[sequence].output;
        output.ok_or_else(|| Error::Input("the last step made no logits for this sequence".into()))
    }

    fn output_logits(&mut self, output: usize) -> Result<&[f32]> {
        let logits = self.model.logits(output)?;
        let Some(cap) = self.logit_cap else {
            return Ok(logits);
        };
        self.capped_logits = logits.iter().map(|&logit| capped(logit, cap)).collect();
        Ok(&self.capped_logits)
    }

    fn check_step(&self, appends: &[Append]) -> Result<()> {
        let mut is_named = vec![false; self.sequences()];
        for &Append {
            sequence, tokens, ..
        } in appends
        {
            self.check_tokens(sequence, tokens)?;
            if is_named[sequence] {
                return Err(Error::Input(format!(
                    "the sequence {sequence} appears twice in one step"
                )));
            }
            is_named[sequence] = true;
        }

        let total: usize = appends.iter().map(|append| append.tokens.len()).sum();
        let batch = self.batch();
        if !(1..=batch).contains(&total) {
            return Err(Error::Input(format!(
                "a step takes from 1 to {batch} tokens, not {total}"
            )));
        }
        Ok(())
    }

    /// Checks that `tokens` can be appended to the sequence.
    fn check_tokens(&self, sequence: usize, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            return Err(Error::Input("there are no tokens to evaluate".into()));
        }

        let total = self.tokens(sequence).len() + tokens.len();
        let context = self.context();
        if total > context {
            return Err(Error::Input(format!(
                "{total} tokens do not fit the context of {context}; \
                 shorten the prompt or raise the context"
            )));
        }

        let vocabulary = self.shape().vocabulary;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::Input(format!(
                "token {token} is outside the vocabulary of {vocabulary}"
            )));
        }
        Ok(())
    }
}

fn capacity(shape: Shape, options: &Options) -> Result<Capacity> {
    let &Options {
        sequences, context, ..
    } = options;
    if !(1..=MAX_CONTEXT).contains(&context) {
        return Err(Error::Input(format!(
            "the context must be from 1 to {MAX_CONTEXT} tokens, not {context}"
        )));
    }
    if !(1..=MAX_SEQUENCES).contains(&sequences) {
        return Err(Error::Input(format!(
            "there must be from 1 to {MAX_SEQUENCES} sequences, not {sequences}"
        )));
    }

    Ok(Capacity {
        shape,
        sequences,
        context,
        batch: options.batch.clamp(sequences, sequences * context),
    })
}

fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(x, y)| x == y).count()
}

fn capped(logit: f32, cap: f32) -> f32 {
    cap * (logit / cap).tanh()
}

//! A job that has a sequence of the engine.

use std::time::Instant;

use engine::{Append, Engine, Logits, Result};

use crate::queue::{Event, Turn};
use crate::shared_engine::SharedEngine;

pub struct Running {
    turn: Turn,
    pub sequence: usize,
    /// The prompt, and later the latest token. Those from `evaluated` on are not yet in the cache.
    input: Vec<u32>,
    evaluated: usize,
    /// The prompt's tokens that were found in the cache.
    reused: usize,
    generated: usize,
    /// Whether a step has passed it over.
    has_waited: bool,
    has_ended: bool,
    /// When the prompt began, and later when the answer did.
    started: Instant,
}

impl Running {
    pub fn new(mut turn: Turn, sequence: usize) -> Self {
        Self {
            input: std::mem::take(&mut turn.job.prompt),
            turn,
            sequence,
            evaluated: 0,
            reused: 0,
            generated: 0,
            has_waited: false,
            has_ended: false,
            started: Instant::now(),
        }
    }

    /// Leaves in the sequence only what is the start of this job's own prompt.
    pub fn reuse_prefix(&mut self, engine: &mut Engine) -> Result<()> {
        if self.turn.job.reuse_prefix {
            self.reused = engine.reuse_prefix(self.sequence, &self.input)?;
        } else {
            engine.truncate(self.sequence, 0);
        }
        self.evaluated = self.reused;
        Ok(())
    }

    pub fn has_waited_to_start(&self) -> bool {
        self.has_waited && self.generated == 0 && self.evaluated == self.reused
    }

    pub fn is_constrained(&self) -> bool {
        self.turn.job.sampler.constraint.is_some()
    }

    /// At least one.
    pub fn unevaluated(&self) -> usize {
        self.input.len() - self.evaluated
    }

    pub fn next_append(&self, count: usize) -> Append<'_> {
        let is_last = count == self.unevaluated();
        Append {
            sequence: self.sequence,
            tokens: &self.input[self.evaluated..][..count],
            logits: if is_last { Logits::Last } else { Logits::None },
        }
    }

    /// Follows a step that evaluated `count` of this job's tokens.
    pub fn advance(&mut self, count: usize, engine: &SharedEngine) -> Result<()> {
        self.has_waited |= count == 0;
        self.evaluated += count;
        if self.unevaluated() > 0 {
            return Ok(());
        }

        let job = &mut self.turn.job;
        if job.limit == 0 {
            self.end_with(self.prompt_event());
            return Ok(());
        }
        // A GPU finishes the step only now, so the prompt's time is taken after this.
        let token = job.sampler.next(engine, self.sequence)?;
        let is_last = self.generated + 1 == job.limit || job.end_tokens.contains(&token);
        if self.generated == 0 {
            self.send(self.prompt_event());
            self.started = Instant::now();
        }

        self.generated += 1;
        let elapsed = self.started.elapsed();
        self.send(Event::Token { token, elapsed });
        self.has_ended = is_last;
        if !is_last {
            self.feed_back(token, &mut engine.lock());
        }
        Ok(())
    }

    /// If the context is full, this forgets the older half of what follows the kept tokens, as
    /// Ollama does. The newer half is evaluated again at its new positions.
    fn feed_back(&mut self, token: u32, engine: &mut Engine) {
        self.input.clear();
        self.evaluated = 0;

        let held = engine.tokens(self.sequence);
        if held.len() == engine.context() {
            // Keeping nearly all would mean evaluating the rest again for every token.
            let keep = self.turn.job.keep.min(held.len() / 2);
            let forgotten = (held.len() - keep).div_ceil(2);
            self.input.extend(&held[keep + forgotten..]);
            engine.truncate(self.sequence, keep);
        }
        self.input.push(token);
    }

    fn prompt_event(&self) -> Event {
        Event::Prompt {
            reused: self.reused,
            elapsed: self.started.elapsed(),
        }
    }

    /// This fails only if the client has left, which [`Self::is_over`] notices.
    fn send(&self, event: Event) {
        let _ = self.turn.events.send(event);
    }

    pub fn end_with(&mut self, event: Event) {
        self.send(event);
        self.has_ended = true;
    }

    pub fn is_over(&self) -> bool {
        self.has_ended || self.turn.events.is_closed()
    }

    pub fn log_if_cut_short(&self) {
        if !self.has_ended && self.generated == 0 {
            let total = self.input.len();
            log::info!(
                "cancelled after {} of {total} prompt tokens",
                self.evaluated
            );
        }
    }
}

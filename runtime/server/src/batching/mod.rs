//! Continuous batching. Each step of the engine advances every answer by a token, and fills the rest
//! of the batch with prompts. Jobs join and leave between steps.

mod running;
mod shares;

use std::sync::mpsc::Receiver;

use engine::{Append, Engine, Error, Result};
use rayon::prelude::*;

use crate::queue::{Event, Turn};
use crate::shared_engine::SharedEngine;
use running::Running;

/// Checking a token against a schema takes long enough that this many checks repay waking threads.
const CONSTRAINED_FOR_THREADS: usize = 4;

/// Runs jobs until the device fails. Call it on the thread that loaded the engine.
pub fn run(engine: Engine, turns: Receiver<Turn>) -> Result<()> {
    let mut batcher = Batcher {
        idle: (0..engine.sequences()).collect(),
        running: Vec::new(),
        engine,
    };
    while let Ok(first) = turns.recv() {
        batcher.admit(first)?;
        while !batcher.running.is_empty() {
            for turn in turns.try_iter() {
                batcher.admit(turn)?;
            }
            batcher.step()?;
            batcher.retire();
        }
    }
    Ok(())
}

struct Batcher {
    engine: Engine,
    /// In order of arrival.
    running: Vec<Running>,
    /// The sequences that no job has, the least recently used first. They keep their tokens.
    idle: Vec<usize>,
}

impl Batcher {
    fn admit(&mut self, turn: Turn) -> Result<()> {
        let sequence = self.take_sequence(&turn.job.prompt);
        let mut job = Running::new(turn, sequence);
        job.reuse_prefix(&mut self.engine)?;
        self.running.push(job);
        Ok(())
    }

    /// Takes a sequence whose tokens the prompt mostly continues, or else the least recently used.
    /// A short common prefix is copied, since taking its sequence would cost another chat its cache.
    fn take_sequence(&mut self, prompt: &[u32]) -> usize {
        let mut best_place = 0;
        let mut most_shared = 0;
        for (place, &sequence) in self.idle.iter().enumerate() {
            let held = self.engine.tokens(sequence);
            let shared = held.iter().zip(prompt).take_while(|(a, b)| a == b).count();
            if shared > most_shared && 2 * shared >= held.len() {
                best_place = place;
                most_shared = shared;
            }
        }
        self.idle.remove(best_place)
    }

    fn step(&mut self) -> Result<()> {
        let shares = self.share_batch()?;
        let mut appends: Vec<Append> = Vec::new();
        for (job, &share) in self.running.iter().zip(&shares) {
            if share > 0 {
                appends.push(job.next_append(share));
            }
        }
        self.engine.step(&appends)?;
        self.advance(shares)
    }

    /// Has each job pick its next token, after a step that evaluated its share.
    fn advance(&mut self, shares: Vec<usize>) -> Result<()> {
        let engine = SharedEngine::new(&mut self.engine);
        let advance = |(job, share): (&mut Running, usize)| match job.advance(share, &engine) {
            // After a fault a GPU's state is unknown. Exiting lets a supervisor start afresh.
            result @ (Ok(()) | Err(Error::Device(_))) => result,
            Err(error) => {
                job.end_with(Event::Failed(error));
                Ok(())
            }
        };

        let jobs = &mut self.running;
        let constrained = jobs.iter().filter(|job| job.is_constrained()).count();
        if constrained < CONSTRAINED_FOR_THREADS {
            jobs.iter_mut().zip(shares).try_for_each(advance)
        } else {
            jobs.par_iter_mut().zip(shares).try_for_each(advance)
        }
    }

    /// How many tokens each running job evaluates in the next step.
    fn share_batch(&mut self) -> Result<Vec<usize>> {
        let wanted: Vec<usize> = self.running.iter().map(Running::unevaluated).collect();
        let mut shares = shares::divide(self.engine.batch(), &wanted);
        for (job, share) in self.running.iter_mut().zip(&mut shares) {
            // While it waited, another job may have evaluated the start of the same prompt.
            if *share > 0 && job.has_waited_to_start() {
                job.reuse_prefix(&mut self.engine)?;
                *share = job.unevaluated().min(*share);
            }
        }
        Ok(shares)
    }

    fn retire(&mut self) {
        for job in self.running.extract_if(.., |job| job.is_over()) {
            job.log_if_cut_short();
            self.idle.push(job.sequence);
        }
    }
}

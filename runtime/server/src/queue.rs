//! The engine's thread, and the queue for it. Jobs run one at a time, in order of arrival.
//!
//! That thread only evaluates and samples. Text, JSON and sockets are left to the caller, so they
//! cannot slow it down.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use engine::Engine;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::sampler::{Sampler, Sampling};

pub struct Job {
    /// Not empty, and shorter than the context.
    pub prompt: Vec<u32>,
    pub reuse_prefix: bool,
    pub sampling: Sampling,
    /// The most tokens to generate.
    pub limit: usize,
    /// Tokens after which to stop.
    pub end_tokens: Vec<u32>,
}

pub enum Event {
    Prompt {
        reused: usize,
        elapsed: Duration,
    },
    /// `elapsed` counts from the end of the prompt.
    Token {
        token: u32,
        elapsed: Duration,
    },
    Failed(engine::Error),
}

/// A job that has the engine. Dropping it frees the engine, and its place in the queue.
struct Turn {
    job: Job,
    /// Unbounded, so that a client that reads slowly holds nobody up. The context bounds it.
    events: UnboundedSender<Event>,
    _place: OwnedSemaphorePermit,
    _engine: OwnedSemaphorePermit,
}

pub struct Queue {
    places: Arc<Semaphore>,
    /// One permit, which tokio grants first come, first served.
    engine: Arc<Semaphore>,
    turns: mpsc::Sender<Turn>,
}

/// The end of the queue that runs the jobs.
pub struct Worker {
    engine: Engine,
    turns: mpsc::Receiver<Turn>,
}

impl Queue {
    pub fn new(engine: Engine, capacity: usize) -> (Self, Worker) {
        let (sender, receiver) = mpsc::channel();
        let queue = Self {
            places: Arc::new(Semaphore::new(capacity)),
            engine: Arc::new(Semaphore::new(1)),
            turns: sender,
        };
        let worker = Worker {
            engine,
            turns: receiver,
        };
        (queue, worker)
    }

    /// A place in the queue, or `None` if it is full.
    pub fn join(&self) -> Option<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_owned().ok()
    }

    /// Waits for the engine and starts the job. Dropping the future or the receiver cancels it.
    pub async fn start(&self, place: OwnedSemaphorePermit, job: Job) -> UnboundedReceiver<Event> {
        let engine = self.engine.clone().acquire_owned().await;
        let engine = engine.expect("the semaphore is never closed");

        let (events, receiver) = unbounded_channel();
        let turn = Turn {
            job,
            events,
            _place: place,
            _engine: engine,
        };
        // If the engine's thread has ended, the receiver finds its channel closed.
        let _ = self.turns.send(turn);
        receiver
    }
}

impl Worker {
    /// Runs jobs until the device fails. Call it on the thread that loaded the engine.
    pub fn run(mut self) -> engine::Result<()> {
        for turn in self.turns {
            match run_job(&mut self.engine, turn.job, &turn.events) {
                Ok(()) => {}
                // After a fault a GPU's state is unknown. Exiting lets a supervisor start afresh.
                Err(error @ engine::Error::Device(_)) => return Err(error),
                Err(error) => {
                    let _ = turn.events.send(Event::Failed(error));
                }
            }
        }
        Ok(())
    }
}

fn run_job(engine: &mut Engine, job: Job, events: &UnboundedSender<Event>) -> engine::Result<()> {
    let started = Instant::now();
    if !job.reuse_prefix {
        engine.truncate(0, 0);
    }
    let reused = engine.reuse_prefix(0, &job.prompt)?;

    let mut batches = job.prompt[reused..].chunks(engine.batch()).peekable();
    while let Some(batch) = batches.next() {
        if events.is_closed() {
            let done = engine.tokens(0).len();
            log::info!(
                "cancelled after {done} of {} prompt tokens",
                job.prompt.len()
            );
            return Ok(());
        }
        // Only the last batch's logits are needed.
        let is_last = batches.peek().is_none();
        if is_last {
            engine.eval(0, batch)?;
        } else {
            engine.feed(0, batch)?;
        }
    }
    let elapsed = started.elapsed();
    let _ = events.send(Event::Prompt { reused, elapsed });

    generate(engine, job, events)
}

/// Samples the answer, once the prompt has been evaluated.
fn generate(engine: &mut Engine, job: Job, events: &UnboundedSender<Event>) -> engine::Result<()> {
    let started = Instant::now();
    let mut sampler = Sampler::new(job.sampling);
    for count in 1..=job.limit {
        let token = sampler.next(engine)?;
        let elapsed = started.elapsed();
        let is_cancelled = events.send(Event::Token { token, elapsed }).is_err();
        let is_last = count == job.limit || job.end_tokens.contains(&token);
        if is_cancelled || is_last {
            break;
        }
        engine.eval(0, &[token])?;
    }
    Ok(())
}

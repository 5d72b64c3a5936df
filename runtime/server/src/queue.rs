//! The engine's thread and the line in front of it. Jobs run one at a time, in order of arrival.
//!
//! That thread only evaluates and samples: text, JSON and sockets are the caller's, and cannot slow it down.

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
    pub ends: Vec<u32>,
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

struct Turn {
    job: Job,
    /// Unbounded, so that a client that reads slowly holds nobody up. The context bounds it.
    events: UnboundedSender<Event>,
    _permits: [OwnedSemaphorePermit; 2],
}

pub struct Queue {
    places: Arc<Semaphore>,
    /// One permit, which tokio grants first come, first served.
    engine: Arc<Semaphore>,
    turns: mpsc::Sender<Turn>,
}

impl Queue {
    /// Returns the queue, and the loop that serves it, to be run on the thread that loaded the engine.
    pub fn new(mut engine: Engine, capacity: usize) -> (Self, impl FnOnce() -> engine::Result<()>) {
        let (turns, waiting) = mpsc::channel::<Turn>();
        let work = move || {
            for turn in waiting {
                if let Err(error) = run(&mut engine, turn.job, &turn.events) {
                    // After a fault a GPU's state is unknown. Exiting lets a supervisor start afresh.
                    if let engine::Error::Device(_) = error {
                        return Err(error);
                    }
                    let _ = turn.events.send(Event::Failed(error));
                }
            }
            Ok(())
        };
        (
            Self {
                places: Arc::new(Semaphore::new(capacity)),
                engine: Arc::new(Semaphore::new(1)),
                turns,
            },
            work,
        )
    }

    /// A place in the line, or `None` if it is full.
    pub fn join(&self) -> Option<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_owned().ok()
    }

    /// Waits for the engine and starts the job. Dropping the future or the receiver cancels it.
    pub async fn start(&self, place: OwnedSemaphorePermit, job: Job) -> UnboundedReceiver<Event> {
        let engine = self
            .engine
            .clone()
            .acquire_owned()
            .await
            .expect("the semaphore is never closed");
        let (events, receiver) = unbounded_channel();
        // If the engine's thread has ended, the receiver finds its channel closed.
        let _ = self.turns.send(Turn {
            job,
            events,
            _permits: [place, engine],
        });
        receiver
    }
}

fn run(engine: &mut Engine, job: Job, events: &UnboundedSender<Event>) -> engine::Result<()> {
    let started = Instant::now();
    if !job.reuse_prefix {
        engine.truncate(0);
    }
    let reused = engine.reuse_prefix(&job.prompt);
    let mut batches = job.prompt[reused..].chunks(engine.batch()).peekable();
    while let Some(batch) = batches.next() {
        if events.is_closed() {
            log::info!(
                "cancelled after {} of {} prompt tokens",
                engine.tokens().len(),
                job.prompt.len()
            );
            return Ok(());
        }
        if batches.peek().is_some() {
            engine.feed(batch)?
        } else {
            engine.eval(batch)?
        }
    }
    let _ = events.send(Event::Prompt {
        reused,
        elapsed: started.elapsed(),
    });

    let (started, mut sampler) = (Instant::now(), Sampler::new(job.sampling));
    for count in 1..=job.limit {
        let token = sampler.next(engine)?;
        let heard = events
            .send(Event::Token {
                token,
                elapsed: started.elapsed(),
            })
            .is_ok();
        if !heard || count == job.limit || job.ends.contains(&token) {
            break;
        }
        engine.eval(&[token])?;
    }
    Ok(())
}

//! The queue for the engine's thread. Jobs start in order of arrival, as sequences become free.
//!
//! That thread only evaluates, and has the tokens sampled. Text, JSON and sockets are left to the
//! caller, so they cannot slow it down.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::sampler::Sampler;

pub struct Job {
    /// Not empty, and shorter than the context.
    pub prompt: Vec<u32>,
    pub reuse_prefix: bool,
    pub sampler: Sampler,
    /// The most tokens to generate.
    pub limit: usize,
    /// Tokens after which to stop.
    pub end_tokens: Vec<u32>,
    /// How many of the first tokens stay, if the limit lets the answer outgrow the context.
    pub keep: usize,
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

/// A job with the right to a sequence. Dropping it gives up that, and its place in the queue.
pub struct Turn {
    pub job: Job,
    /// Unbounded, so that a client that reads slowly holds nobody up. The job's limit bounds it.
    pub events: UnboundedSender<Event>,
    _place: OwnedSemaphorePermit,
    _sequence: OwnedSemaphorePermit,
}

pub struct Queue {
    places: Arc<Semaphore>,
    /// A permit for each of the engine's sequences, which tokio grants first come, first served.
    sequences: Arc<Semaphore>,
    turns: mpsc::Sender<Turn>,
}

impl Queue {
    /// Also returns the end from which the engine's thread takes jobs.
    pub fn new(capacity: usize, sequences: usize) -> (Self, mpsc::Receiver<Turn>) {
        let (sender, receiver) = mpsc::channel();
        let queue = Self {
            places: Arc::new(Semaphore::new(capacity)),
            sequences: Arc::new(Semaphore::new(sequences)),
            turns: sender,
        };
        (queue, receiver)
    }

    /// A place in the queue, or `None` if it is full.
    pub fn join(&self) -> Option<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_owned().ok()
    }

    /// Waits for a sequence and starts the job. Dropping the future or the receiver cancels it.
    pub async fn start(&self, place: OwnedSemaphorePermit, job: Job) -> UnboundedReceiver<Event> {
        let sequence = self.sequences.clone().acquire_owned().await;
        let sequence = sequence.expect("the semaphore is never closed");

        let (events, receiver) = unbounded_channel();
        let turn = Turn {
            job,
            events,
            _place: place,
            _sequence: sequence,
        };
        // If the engine's thread has ended, the receiver finds its channel closed.
        let _ = self.turns.send(turn);
        receiver
    }
}

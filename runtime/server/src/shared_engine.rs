//! The engine between two steps, while several threads pick their tokens.

use std::sync::{Mutex, MutexGuard};

use engine::Engine;

pub struct SharedEngine<'a>(Mutex<&'a mut Engine>);

impl<'a> SharedEngine<'a> {
    pub fn new(engine: &'a mut Engine) -> Self {
        Self(Mutex::new(engine))
    }

    /// The other threads wait for the guard, so hold it only to copy something out.
    pub fn lock(&self) -> MutexGuard<'_, &'a mut Engine> {
        self.0.lock().expect("no other thread has panicked")
    }
}

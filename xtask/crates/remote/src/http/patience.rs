//! How long to wait, and when to try again.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use dunnage_store::{Error, Result, progress};

/// Tries of one request, the first included.
const TRIES: u32 = 6;
/// Tries of a request that gets no answer at all, each of which takes the whole of [`Patience::silence`].
const SILENT_TRIES: u32 = 2;
/// The longest `Retry-After` that is waited out.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// How long a connection may carry nothing.
    pub silence: Duration,
    /// The pause before the second try. Each later one is twice as long.
    pub pause: Duration,
}

impl Default for Patience {
    fn default() -> Self {
        Self {
            silence: Duration::from_secs(20),
            pause: Duration::from_millis(200),
        }
    }
}

/// Why one try failed.
#[derive(Debug)]
pub(crate) enum AttemptError {
    /// Another try would fail too.
    Permanent(Error),
    /// The server could not be reached, or is busy, and may have said for how long.
    Unavailable(Error, Option<Duration>),
    /// The connection broke.
    Broken(Error),
    /// The connection went quiet.
    TimedOut(Error),
}

pub(crate) type Attempt<T> = Result<T, AttemptError>;

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Permanent(error)
    }
}

impl Patience {
    /// How long a server may take to answer when it has to hash or fetch that many bytes first.
    pub(crate) fn for_size(&self, bytes: u64) -> Duration {
        const BYTES_PER_SILENCE: f64 = 100e6;
        self.silence
            .mul_f64((1.0 + bytes as f64 / BYTES_PER_SILENCE).min(30.0))
    }

    pub(crate) fn retry<T>(&self, mut attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        let mut tries = Tries::default();
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => tries.pause_or_give_up(failure, self)?,
            }
        }
    }
}

/// The failures in a row so far.
#[derive(Default)]
pub(super) struct Tries {
    failed: u32,
    silent: u32,
}

impl Tries {
    pub fn pause_or_give_up(&mut self, failure: AttemptError, patience: &Patience) -> Result<()> {
        self.failed += 1;
        self.silent += u32::from(matches!(failure, AttemptError::TimedOut(_)));
        let (error, asked) = match failure {
            AttemptError::Permanent(error) => return Err(error),
            AttemptError::Unavailable(error, asked) => (error, asked.unwrap_or_default()),
            AttemptError::Broken(error) | AttemptError::TimedOut(error) => (error, Duration::ZERO),
        };
        if asked > LONGEST_PAUSE {
            return Err(error.hint(format!(
                "the server asks to try again in {} seconds",
                asked.as_secs()
            )));
        }
        if self.failed >= TRIES || self.silent >= SILENT_TRIES {
            return Err(Error {
                message: format!("{error} (tried {} times)", self.failed),
                ..error
            });
        }
        // Transfers that failed together should not all come back together.
        let jitter = 1.0 + f64::from(RandomState::new().hash_one(()) as u8) / 1024.0;
        let pause = (patience.pause * (1 << (self.failed - 1)))
            .mul_f64(jitter)
            .max(asked);
        if pause >= Duration::from_secs(1) || self.silent > 0 {
            progress::note(format!(
                "{error}; trying again in {:.1} s",
                pause.as_secs_f64()
            ));
        }
        std::thread::sleep(pause);
        Ok(())
    }
}

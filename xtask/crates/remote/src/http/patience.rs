//! How long to wait, and when to try again.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use dunnage_store::{Error, Result, progress};

/// Tries of one request, the first included.
const TRIES: u32 = 6;
/// Tries of a request that gets no answer at all, each of which takes the whole of
/// [`Patience::silence`].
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
        const MOST_SILENCES: f64 = 30.0;

        let silences = 1.0 + bytes as f64 / BYTES_PER_SILENCE;
        self.silence.mul_f64(silences.min(MOST_SILENCES))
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
pub(crate) struct Tries {
    failed: u32,
    silent: u32,
}

impl Tries {
    pub fn pause_or_give_up(&mut self, failure: AttemptError, patience: &Patience) -> Result<()> {
        self.failed += 1;
        let (mut error, retry_after) = match failure {
            AttemptError::Permanent(error) => return Err(error),
            AttemptError::Unavailable(error, asked) => (error, asked.unwrap_or_default()),
            AttemptError::Broken(error) => (error, Duration::ZERO),
            AttemptError::TimedOut(error) => {
                self.silent += 1;
                (error, Duration::ZERO)
            }
        };

        if retry_after > LONGEST_PAUSE {
            let seconds = retry_after.as_secs();
            return Err(error.hint(format!("the server asks to try again in {seconds} seconds")));
        }
        if self.failed >= TRIES || self.silent >= SILENT_TRIES {
            error.message += &format!(" (tried {} times)", self.failed);
            return Err(error);
        }

        let backoff = patience.pause * 2_u32.pow(self.failed - 1);
        let pause = with_jitter(backoff).max(retry_after);
        let is_noticeable = pause >= Duration::from_secs(1) || self.silent > 0;
        if is_noticeable {
            let seconds = pause.as_secs_f64();
            progress::note(format!("{error}; trying again in {seconds:.1} s"));
        }
        std::thread::sleep(pause);
        Ok(())
    }
}

/// Up to a quarter longer, so that transfers that failed together do not come back together.
fn with_jitter(pause: Duration) -> Duration {
    let random = RandomState::new().hash_one(()) as f64 / u64::MAX as f64;
    pause.mul_f64(1.0 + random / 4.0)
}

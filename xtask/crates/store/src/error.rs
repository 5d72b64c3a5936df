//! One error type, which carries the exit status, the cause and the next step.

use std::{fmt, io};

/// Whose fault an error is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A check, proof or comparison failed.
    Refused,
    /// Bad usage, or input that cannot be read.
    Input,
    /// Bytes are not those that their digest names.
    Damaged,
    /// The network, the disk, Docker or a compiler failed.
    Environment,
}

impl Fault {
    pub fn exit_status(self) -> u8 {
        match self {
            Self::Refused => 1,
            Self::Input | Self::Damaged => 2,
            Self::Environment => 3,
        }
    }
}

/// A cause, and where there is one, a next step.
#[derive(Clone, Debug)]
pub struct Error {
    pub fault: Fault,
    pub message: String,
    pub hint: Option<String>,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A [`Fault::Refused`] error, from `format!` arguments.
#[macro_export]
macro_rules! refused {
    ($($message:tt)*) => { $crate::Error::new($crate::Fault::Refused, format!($($message)*)) };
}

/// A [`Fault::Input`] error, from `format!` arguments.
#[macro_export]
macro_rules! bad_input {
    ($($message:tt)*) => { $crate::Error::new($crate::Fault::Input, format!($($message)*)) };
}

/// A [`Fault::Damaged`] error, from `format!` arguments.
#[macro_export]
macro_rules! damaged {
    ($($message:tt)*) => { $crate::Error::new($crate::Fault::Damaged, format!($($message)*)) };
}

/// A [`Fault::Environment`] error, from `format!` arguments.
#[macro_export]
macro_rules! failed {
    ($($message:tt)*) => { $crate::Error::new($crate::Fault::Environment, format!($($message)*)) };
}

impl Error {
    pub fn new(fault: Fault, message: String) -> Self {
        Self {
            fault,
            message,
            hint: None,
        }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    /// Says what was being worked on.
    pub fn within(self, subject: impl fmt::Display) -> Self {
        Self {
            message: format!("{subject}: {}", self.message),
            ..self
        }
    }

    /// Flattens a chain of causes. One of our own errors in the chain, such as a lost connection
    /// under a decompressor, keeps its fault and hint.
    fn from_chain(fault: Fault, error: &(dyn std::error::Error + 'static)) -> Self {
        let mut message = String::new();
        for cause in std::iter::successors(Some(error), |error| error.source()) {
            if let Some(own) = Self::inside(cause) {
                return own.clone();
            }
            // Many errors repeat their source in their own text.
            let text = cause.to_string();
            if message.contains(&text) {
                continue;
            }
            if !message.is_empty() {
                message.push_str(": ");
            }
            message.push_str(&text);
        }
        Self::new(fault, message)
    }

    /// Our own error, if `cause` is one or is an I/O error that wraps one.
    fn inside<'a>(cause: &'a (dyn std::error::Error + 'static)) -> Option<&'a Self> {
        match cause.downcast_ref::<io::Error>() {
            Some(wrapper) => wrapper.get_ref()?.downcast_ref(),
            None => cause.downcast_ref(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        io::Error::other(error)
    }
}

/// Turns a library's error into ours, naming what was being worked on.
pub trait Context<T> {
    /// The input was at fault.
    fn or_bad_input(self, subject: impl fmt::Display) -> Result<T>;
    /// The environment was at fault.
    fn or_failed(self, subject: impl fmt::Display) -> Result<T>;
}

impl<T, E: std::error::Error + 'static> Context<T> for Result<T, E> {
    fn or_bad_input(self, subject: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error::from_chain(Fault::Input, &error).within(subject))
    }

    fn or_failed(self, subject: impl fmt::Display) -> Result<T> {
        self.map_err(|error| Error::from_chain(Fault::Environment, &error).within(subject))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_keeps_its_fault_through_a_reader() {
        let through_io: io::Result<()> = Err(failed!("connection lost").hint("try again").into());
        let error = through_io.or_bad_input("layer 2").unwrap_err();
        assert_eq!(error.fault, Fault::Environment);
        assert_eq!(error.message, "layer 2: connection lost");
        assert_eq!(error.hint.as_deref(), Some("try again"));
    }
}

use std::fmt;

#[derive(Debug)]
pub enum Error {
    /// The file is damaged, or holds a model that this runtime cannot run.
    Model(String),
    /// The caller asked for something impossible. The engine is unharmed.
    Input(String),
    /// The device is missing, too small, or failed.
    Device(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Model(message) | Self::Input(message) | Self::Device(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Error {}

impl From<gguf::Error> for Error {
    fn from(error: gguf::Error) -> Self {
        Self::Model(error.to_string())
    }
}

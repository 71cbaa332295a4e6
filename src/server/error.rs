//! Why a command, a start or a reload failed.

use std::{fmt, io};

use crate::config::{Diagnostics, Place, Severity};

#[derive(Debug)]
pub enum Error {
    /// Faults in the configuration, each with its place.
    Invalid(Diagnostics),
    Other(String),
    /// Text that is [`Error::styled`] already, perhaps by another process.
    Relayed(String),
}

impl Error {
    /// For a person, with excerpts and ANSI colours.
    pub fn styled(&self) -> String {
        match self {
            Error::Invalid(faults) => faults.styled(),
            Error::Other(text) => Diagnostics::from(Place::default().error(text)).styled(),
            Error::Relayed(text) => text.clone(),
        }
    }

    /// Adds a line on what came of it.
    pub(super) fn then(self, consequence: &str) -> Error {
        Error::Relayed(format!("{}\n{consequence}", self.styled()))
    }
}

/// For a log or a status field: short, and without colour.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Invalid(faults) => {
                let mut errors = faults.iter().filter(|it| it.severity == Severity::Error);
                errors.next().map_or(Ok(()), |first| first.fmt(f))?;
                match errors.count() {
                    0 => Ok(()),
                    more => write!(f, " (and {more} more)"),
                }
            }
            Error::Other(text) => f.write_str(text),
            Error::Relayed(text) => anstream::adapter::strip_str(text).fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl From<Diagnostics> for Error {
    fn from(faults: Diagnostics) -> Error {
        Error::Invalid(faults)
    }
}

impl From<String> for Error {
    fn from(text: String) -> Error {
        Error::Other(text)
    }
}

impl From<&str> for Error {
    fn from(text: &str) -> Error {
        Error::Other(text.into())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Error {
        Error::Other(error.to_string())
    }
}

//! The configuration file, as validated, typed settings with every default applied.
//!
//! A timeout is an `Option<Duration>`, and `None` is `"off"`. Settings compare equal when they
//! mean the same, wherever in the file they stand.

mod diagnostic;
mod settings;

pub use diagnostic::{Diagnostic, Diagnostics, Place, Severity};
pub use settings::*;

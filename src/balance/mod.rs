//! The `balance` module.

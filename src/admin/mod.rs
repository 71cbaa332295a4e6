//! The `admin` module.

pub mod control;

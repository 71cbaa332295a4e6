//! The `admin` module.

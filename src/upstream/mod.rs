//! Reaching backends: connections, probes and DNS.

mod dial;
pub mod dns;
pub mod probe;

pub use dial::{connect_failure, dial};

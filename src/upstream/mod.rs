//! Reaching backends: connections, probes and DNS.

mod connections;
mod dial;
pub mod dns;
pub mod probe;

pub use connections::{Connections, Key};
pub use dial::{at_either_address, connect_failure, dial};

//! Reaching backends: connections, probes and discovery.

mod connections;
mod dial;
pub mod discovery;
pub mod probe;
mod route;

pub use connections::{Connections, Key};
pub use dial::{at_either_address, connect_failure, dial};

//! Reaching backends: connections, probes and discovery.

mod connections;
mod dial;
pub mod discovery;
mod fetch;
pub mod probe;
mod route;

pub use connections::{Connections, Key, Owner};
pub use dial::{at_either_address, connect_failure, dial};
pub use fetch::{Fetched, check_protocol, fetch};

//! Reaching backends: connections, probes and DNS.

pub mod dns;
pub mod probe;

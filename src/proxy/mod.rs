//! The flow of an HTTP exchange, a TCP session and a UDP datagram.

pub mod snapshot;
pub mod udp;

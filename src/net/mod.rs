//! Sockets and what moves bytes through them.

pub mod client_hello;
pub mod clock;
pub mod datagram;
pub mod listen;
pub mod proxy_protocol;
pub mod tls;

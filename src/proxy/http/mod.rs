//! HTTP: a driver for each version's connections, and one exchange for both.

mod attempt;
mod discard;
mod exchange;
mod http1;
mod http2;
mod reply;
mod streams;
mod transfer;
mod upload;

pub use http1::spawn;

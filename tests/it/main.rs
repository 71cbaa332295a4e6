//! Tests of the real binary over real sockets. They need only Rust.

#[path = "../support/mod.rs"]
pub mod support;

mod admin;
mod cli;
mod framing;
mod harness;
mod health;
mod lifecycle;
mod proxy_protocol;
mod reload;
mod routing;
mod tls;
mod udp;

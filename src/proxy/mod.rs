//! The flow of an HTTP exchange, a TCP session and a UDP datagram.

mod attempts;
mod blame;
mod client;
mod connection_limit;
mod direction;
mod dispatch;
mod frontend;
mod http;
pub mod overload;
mod plan;
mod record;
mod spares;
mod tasks;
mod tcp;
mod tunnel;
pub mod udp;
mod wait;
mod worker;

pub use connection_limit::{ConnectionCount, ConnectionLimiter, Permit};
pub use frontend::{FrontendSnapshot, WorkerFrontend, WorkerPool};
pub use plan::{ConnectOptions, FrontendPlan, PoolPlan, Snapshot};
pub use worker::{Ticks, Worker};

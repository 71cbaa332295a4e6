//! The flow of an HTTP exchange, a TCP session and a UDP datagram.

mod blame;
mod client;
mod direction;
mod dispatch;
mod frontend;
mod http;
mod occupancy;
mod plan;
mod record;
mod tasks;
mod tcp;
mod tunnel;
pub mod udp;
mod worker;

pub use frontend::{FrontendSnapshot, WorkerFrontend, WorkerPool};
pub use occupancy::{ConnectionCount, ConnectionLimiter, Permit};
pub use plan::{ConnectOptions, FrontendPlan, PoolPlan, Snapshot};
pub use worker::Worker;

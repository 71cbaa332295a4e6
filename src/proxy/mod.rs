//! The flow of an HTTP exchange, a TCP session and a UDP datagram.

mod account;
mod blame;
mod dispatch;
mod flow;
mod http;
mod occupancy;
mod plan;
mod roster;
mod site;
mod tcp;
mod tunnel;
pub mod udp;
mod visitor;
mod worker;

pub use occupancy::{Gate, Occupancy, Permit};
pub use plan::{Dialect, FrontendPlan, PoolPlan, Snapshot};
pub use site::{Site, Upstream, View};
pub use worker::Worker;

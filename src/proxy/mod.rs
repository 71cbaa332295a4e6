//! The flow of an HTTP exchange, a TCP session and a UDP datagram.

mod account;
mod blame;
mod dispatch;
mod flow;
mod http;
mod plan;
mod roster;
mod site;
mod snapshot;
mod tcp;
mod tunnel;
pub mod udp;
mod visitor;
mod worker;

pub use plan::{FrontendPlan, PoolPlan, Snapshot};
pub use site::{Site, Upstream, View};
pub use snapshot::{Gate, Occupancy, Permit};
pub use worker::Worker;

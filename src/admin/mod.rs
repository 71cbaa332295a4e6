//! What an operator sees of a running proxy, and the ways in.

mod cache;
mod cells;
mod certificates;
mod cluster;
pub mod control;
mod explain;
mod format;
mod history;
mod http;
mod metrics;
mod packets;
mod page;
mod recent;
mod removed;
mod routes;
mod shares;
mod state;
mod status;
mod steps;
mod summary;
mod table;
mod url;

pub use cache::purge;
pub use explain::{ExplainRequest, explain};
pub use http::serve;
pub use state::AdminState;
pub use status::Status;

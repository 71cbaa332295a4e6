//! HTTP: a driver for each version's connections, and one exchange for all.

mod client_end;
mod discard;
mod exchange;
mod filters;
mod http1;
mod http2;
mod http3;
mod origin;
mod relay;
mod steps;
mod streams;
mod subrequest;
mod upload;

pub use http1::spawn;
pub use http3::spawn as spawn_http3;
pub use streams::end_idle_tasks;

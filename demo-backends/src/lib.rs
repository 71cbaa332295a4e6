//! Backends to put behind a load balancer, and a load generator to put in front of it.
//!
//! ```
//! use demo_backends::Backend;
//!
//! let mut backend = Backend::start("a")?;
//! backend.change(|behavior| behavior.healthy = false);
//! println!("HTTP on {}, TCP on {}", backend.addr(), backend.tcp_addr());
//! assert_eq!(backend.seen().requests, 0);
//! backend.kill();
//! # std::io::Result::Ok(())
//! ```
//!
//! `docs/demo.md` lists the endpoints.

mod backend;
mod behavior;
mod body;
mod endpoints;
pub mod load;
mod slots;
mod socket;
mod state;
mod tcp;

pub use backend::Backend;
pub use behavior::{Behavior, Fault, Spread};
pub use endpoints::{Echo, NAME_HEADER};
pub use state::Seen;

//! Which backend, and whether now.
//!
//! A [`Pool`] lives across reloads. Each worker holds a [`Handle`] on it, and
//! [`Handle::acquire`] gives a [`Lease`] on a backend, a [`Ticket`] for the queue, or a refusal.
//! Nothing here touches a socket or a clock: time and randomness are arguments.
//!
//! What changes at different rates is kept apart:
//!
//! | Part | Holds | Changes |
//! |---|---|---|
//! | `Layout` | Settings, members, the ring | On a reload or a DNS answer |
//! | `Roster` | Who takes work, at what weight | With health, drains and slow start |
//! | [`Backend`] | Load and latency, as atomics | With every request |
//!
//! Locks are taken in this order: the pool's control, its queue, then a sticky shard or a backend's.

mod adaptive;
mod admission;
mod algorithm;
mod backend;
mod budget;
mod cookie;
mod explain;
mod handle;
mod health;
mod latency;
mod layout;
mod lease;
mod member;
mod pool;
mod queue;
mod reconcile;
mod report;
mod request;
mod ring;
mod roster;
mod saved;
mod select;
mod sticky;

pub use admission::Ticket;
pub use backend::{Backend, BackendId};
pub use budget::backoff;
pub use cookie::Token;
pub use explain::{Explanation, Verdict};
pub use handle::{Acquired, Handle};
pub use health::State;
pub use lease::Lease;
pub use member::Member;
pub use pool::{Pool, TICK};
pub use reconcile::{Movement, Prepared};
pub use report::{BackendReport, PoolReport};
pub use request::{Request, Tried};
pub use saved::Saved;

#[cfg(test)]
mod tests;

//! QUIC, on quinn's state machines.
//!
//! A [`Group`] is one listening address, shared by all workers. Each worker has an [`Endpoint`] on
//! it, whose task reads datagrams and queues each for its [`Connection`]. The connection's own task
//! has the [`Driver`], which does all other work, so a panic there ends one connection.

mod connection;
mod datagram;
mod driver;
mod endpoint;
mod group;
mod id;
mod mtu;
mod stream;

pub use connection::Connection;
pub use driver::Driver;
pub use endpoint::{Arrival, Attempt, Endpoint, Limits};
pub use group::{Generation, Group, Saved};
pub use quinn_proto::ConnectionError;
pub use stream::{Gone, Receiver, Sender};

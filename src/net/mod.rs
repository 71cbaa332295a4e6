//! Sockets, TLS, buffers and timers. Nothing here knows HTTP.

pub mod batch;
pub mod budget;
mod buffer;
pub mod client_hello;
pub mod clock;
pub mod datagram;
pub mod listen;
mod pipe;
pub mod proxy_protocol;
pub mod quic;
mod records;
mod socket;
mod stream;
mod timer;
pub mod tls;
mod turn;
mod watch;

pub use buffer::{Buffer, free_spare_buffers};
pub use pipe::{Pipe, close_spare_pipes};
pub use records::TlsSession;
pub use socket::{Socket, largest_read};
pub use stream::Stream;
pub use timer::Timer;
pub use turn::Turn;

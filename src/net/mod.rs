//! Sockets and what moves bytes through them.

mod alarm;
mod buffer;
pub mod client_hello;
pub mod clock;
pub mod datagram;
pub mod listen;
mod pipe;
pub mod proxy_protocol;
mod pump;
mod records;
mod socket;
mod stream;
pub mod tls;
mod watch;

pub use alarm::Alarm;
pub use buffer::Buffer;
pub use pipe::close_spare_pipes;
pub use pump::{Broken, End, Piece, Pump, Sink, Source};
pub use records::Session;
pub use socket::Socket;
pub use stream::Stream;

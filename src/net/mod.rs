//! Sockets and what moves bytes through them.

pub mod budget;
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
mod timer;
pub mod tls;
mod watch;

pub use buffer::Buffer;
pub use pipe::close_spare_pipes;
pub use pump::{End, Piece, Pump, Sink, Source, TransportError};
pub use records::TlsSession;
pub use socket::Socket;
pub use stream::Stream;
pub use timer::Timer;

//! Loopback addresses where nothing answers.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

use super::stays_pending;

/// Any free port on the IPv4 loopback address.
pub const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// A TCP port that is bound but not listened on.
///
/// It refuses connections, and the kernel gives it to no other test. A server that sets
/// `SO_REUSEADDR`, as nearly all do, can still be told to listen on it.
pub struct Port(Socket);

impl Port {
    pub fn reserve() -> Port {
        Port::reserve_at(ANY_PORT)
    }

    /// On every address of both families, since other tests use more than 127.0.0.1.
    pub fn reserve_everywhere() -> Port {
        Port::reserve_at((Ipv6Addr::UNSPECIFIED, 0).into())
    }

    pub fn reserve_at(address: SocketAddr) -> Port {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&address.into()).unwrap();
        Port(socket)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap().as_socket().unwrap()
    }

    pub fn number(&self) -> u16 {
        self.address().port()
    }

    /// Listens with a second socket, so that the port can stay reserved after that one closes.
    pub fn listen(&self) -> TcpListener {
        let Port(socket) = Port::reserve_at(self.address());
        socket.listen(4096).unwrap();
        socket.set_nonblocking(true).unwrap();
        TcpListener::from_std(socket.into()).unwrap()
    }
}

/// An address where connecting hangs, because its accept queue is full.
pub struct Blackhole {
    port: Port,
    _queued: Vec<TcpStream>,
}

impl Blackhole {
    pub async fn new() -> Blackhole {
        let port = Port::reserve();
        port.0.listen(0).unwrap();
        let mut queued = vec![TcpStream::connect(port.address()).await.unwrap()];
        while !stays_pending(async {
            queued.push(TcpStream::connect(port.address()).await.unwrap());
        })
        .await
        {}
        Blackhole {
            port,
            _queued: queued,
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }
}

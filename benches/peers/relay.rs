//! The floor: the least that any proxy which ends TCP must do. It looks at no byte, gives each
//! client a backend connection of its own, and makes one read and one write for each message.

use std::io::{self, ErrorKind::WouldBlock, Read, Write};
use std::net::SocketAddr;

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use slab::Slab;

const LISTENER: Token = Token(usize::MAX);

/// Relays until it is killed. It suits only messages that fit in a socket's buffer: a write that
/// would have to wait closes the connection.
pub fn serve(listen: SocketAddr, backends: &[SocketAddr]) -> io::Result<()> {
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(1024));
    let mut listener = TcpListener::bind(listen)?;
    (poll.registry()).register(&mut listener, LISTENER, Interest::READABLE)?;
    let (mut backends, mut buffer) = (backends.iter().cycle(), vec![0; 64 << 10]);
    // A socket's token is twice its pair's key, plus its place in the pair.
    let mut pairs = Slab::<[TcpStream; 2]>::new();
    loop {
        poll.poll(&mut events, None)?;
        for event in &events {
            let Token(token) = event.token();
            if event.token() == LISTENER {
                while let Ok((client, _)) = listener.accept() {
                    let backend = backends.next().ok_or(io::ErrorKind::InvalidInput)?;
                    let backend = std::net::TcpStream::connect(backend)?;
                    backend.set_nonblocking(true)?;
                    let key = pairs.insert([client, TcpStream::from_std(backend)]);
                    for (token, socket) in (2 * key..).zip(&mut pairs[key]) {
                        socket.set_nodelay(true)?;
                        (poll.registry()).register(socket, Token(token), Interest::READABLE)?;
                    }
                }
            } else if let Some(pair) = pairs.get(token / 2) {
                let (from, to) = (&pair[token % 2], &pair[1 - token % 2]);
                match forward(from, to, &mut buffer, event.is_read_closed()) {
                    Ok(true) => {}
                    Ok(false) | Err(_) => drop(pairs.remove(token / 2)),
                }
            }
        }
    }
}

/// Moves all that has arrived, and tells whether more can.
fn forward(
    mut from: &TcpStream,
    mut to: &TcpStream,
    buffer: &mut [u8],
    is_closing: bool,
) -> io::Result<bool> {
    loop {
        let count = match from.read(buffer) {
            Err(error) if error.kind() == WouldBlock => return Ok(true),
            Ok(0) => return Ok(false),
            count => count?,
        };
        to.write_all(&buffer[..count])?;
        // A short read has emptied the socket, so another would only be told to wait.
        if count < buffer.len() && !is_closing {
            return Ok(true);
        }
    }
}

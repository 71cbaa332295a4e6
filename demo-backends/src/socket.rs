//! Ports and connections that a kill ends as a crash would.

use std::io::{self, IoSlice};
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::state::State;

/// A port that stays ours while nothing listens on it, so a killed backend can come back.
pub struct Port {
    pub addr: SocketAddr,
    _held: TcpSocket,
}

impl Port {
    pub fn reserve(addr: SocketAddr) -> io::Result<Self> {
        let held =
            bind(addr).map_err(|error| io::Error::new(error.kind(), format!("{addr}: {error}")))?;
        Ok(Self {
            addr: held.local_addr()?,
            _held: held,
        })
    }

    pub fn listen(&self) -> io::Result<Listener> {
        bind(self.addr)?.listen(4096).map(Listener)
    }
}

fn bind(addr: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if addr.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    socket.set_reuseaddr(true)?;
    // The BSDs need this too before two sockets share an address.
    #[cfg(not(target_os = "linux"))]
    socket.set_reuseport(true)?;
    socket.set_nodelay(true)?;
    socket.bind(addr)?;
    Ok(socket)
}

pub struct Listener(TcpListener);

impl Listener {
    pub async fn accept(&self, state: &Arc<State>) -> Connection {
        loop {
            match self.0.accept().await {
                Ok((stream, peer)) => {
                    let mut seen = state.seen.lock();
                    seen.connections += 1;
                    seen.open += 1;
                    return Connection {
                        stream,
                        peer,
                        state: state.clone(),
                    };
                }
                // Out of descriptors, most likely: wait for some to be closed.
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A child process holds a copy of the descriptor until its exec. This stops that too.
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

pub struct Connection {
    stream: TcpStream,
    pub peer: SocketAddr,
    pub state: Arc<State>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.state.seen.lock().open -= 1;
        if self.state.killed.load(Ordering::Relaxed) {
            let _ = self.stream.set_zero_linger();
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bufs: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

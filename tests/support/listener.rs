//! Backends that a test scripts byte by byte.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::{TlsAcceptor, TlsStream};

use super::{ANY_PORT, LOCALHOST, Port, Protocol, Wire, eventually, soon, stays_pending};

/// A backend's listening socket, whose connections the test scripts.
pub struct Listener {
    port: Arc<Port>,
    tcp: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub fn bind() -> Listener {
        Listener::bind_at(ANY_PORT)
    }

    pub fn bind_at(address: SocketAddr) -> Listener {
        let port = Arc::new(Port::reserve_at(address));
        Listener {
            tcp: port.listen(),
            port,
            tls: None,
        }
    }

    /// Adds the TLS and ALPN that `protocol` calls for.
    pub fn over(self, protocol: Protocol) -> Listener {
        if !protocol.is_tls() {
            return self;
        }
        let mut config = LOCALHOST.server_config();
        config.alpn_protocols = protocol.alpn();
        self.with_tls(config)
    }

    pub fn with_tls(self, config: ServerConfig) -> Listener {
        let tls = Some(TlsAcceptor::from(Arc::new(config)));
        Listener { tls, ..self }
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub async fn accept(&self) -> Wire {
        soon(async { self.incoming().await.await }).await.unwrap()
    }

    /// Whether nobody connects for a moment.
    pub async fn stays_unvisited(&self) -> bool {
        stays_pending(self.tcp.accept()).await
    }

    /// Waits for ever for a connection, and gives its handshake.
    pub async fn incoming(&self) -> impl Future<Output = io::Result<Wire>> + use<> {
        let (tcp, _) = self.tcp.accept().await.unwrap();
        let tls = self.tls.clone();
        async move {
            tcp.set_nodelay(true)?;
            Ok(match tls {
                Some(tls) => Wire::new(TlsStream::Server(tls.accept(tcp).await?)),
                None => Wire::new(tcp),
            })
        }
    }

    /// Runs `script` on every connection, until the server is dropped.
    pub fn serve<F>(self, script: impl Fn(Wire) -> F + Send + Sync + 'static) -> Server
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let port = self.port.clone();
        let accepted = Arc::new(AtomicUsize::new(0));
        let count = accepted.clone();
        let script = Arc::new(script);
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (handshake, script) = (self.incoming().await, script.clone());
                count.fetch_add(1, Relaxed);
                connections.spawn(async move {
                    if let Ok(wire) = handshake.await {
                        script(wire).await;
                    }
                });
                while connections.try_join_next().is_some() {}
            }
        });
        Server {
            port,
            accepted,
            task,
        }
    }
}

/// A [`Listener`] that is served in the background.
pub struct Server {
    port: Arc<Port>,
    accepted: Arc<AtomicUsize>,
    task: JoinHandle<()>,
}

impl Server {
    /// A TCP backend that sends `greeting`, then echoes.
    pub fn echo(greeting: &'static str) -> Server {
        Listener::bind().serve(move |mut wire| async move {
            if wire.offer(greeting).await.is_ok() {
                let (mut from, mut to) = tokio::io::split(wire.stream);
                let _ = tokio::io::copy(&mut from, &mut to).await;
            }
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// How many connections have been accepted.
    pub fn connections(&self) -> usize {
        self.accepted.load(Relaxed)
    }

    /// Drops every connection and refuses new ones. The port stays reserved for a successor.
    pub async fn kill(&self) {
        self.task.abort();
        eventually("the server is gone", async || self.task.is_finished()).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

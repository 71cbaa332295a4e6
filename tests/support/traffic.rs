//! Steady traffic in the background, for tests that change the proxy under it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::task::JoinSet;

use super::{Wire, eventually, raw_get};

/// Clients that ask again as soon as they are answered. Anything but a 200 fails the test, and so
/// does a connection that ends unannounced.
pub struct Traffic {
    clients: JoinSet<()>,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    stop: AtomicBool,
    answered: AtomicUsize,
    dismissed: AtomicUsize,
}

impl Traffic {
    /// Two clients keep their connection for as long as they may, and two make one for each request.
    pub fn start(address: SocketAddr) -> Traffic {
        let counts = Arc::<Counts>::default();
        let clients = [true, true, false, false].map(|keep| client(address, keep, counts.clone()));
        Traffic {
            clients: JoinSet::from_iter(clients),
            counts,
        }
    }

    /// Waits until some more requests have been answered.
    pub async fn flows(&mut self) {
        let wanted = self.counts.answered.load(Relaxed) + 8;
        eventually("requests are answered", async || {
            assert!(self.clients.try_join_next().is_none(), "a client failed");
            self.counts.answered.load(Relaxed) >= wanted
        })
        .await;
    }

    /// Gives the number of answers that came with `Connection: close`.
    pub async fn finish(self) -> usize {
        self.counts.stop.store(true, Relaxed);
        self.clients.join_all().await;
        self.counts.dismissed.load(Relaxed)
    }
}

async fn client(address: SocketAddr, keep_alive: bool, counts: Arc<Counts>) {
    let mut kept = None;
    while !counts.stop.load(Relaxed) {
        let mut wire = match kept.take() {
            Some(wire) => wire,
            None => Wire::connect(address).await,
        };
        let reply = wire.exchange(raw_get("/")).await;
        assert_eq!(reply.outcome(), "200");
        counts.answered.fetch_add(1, Relaxed);
        if reply.header("connection") == Some("close") {
            counts.dismissed.fetch_add(1, Relaxed);
        } else if keep_alive {
            kept = Some(wire);
        } else {
            // A reset leaves no port in TIME_WAIT.
            wire.reset();
        }
    }
}

/// Makes a connection for each request, until one is refused. Each that is made must be served.
pub async fn ask_until_refused(address: SocketAddr) {
    while let Ok(socket) = tokio::net::TcpStream::connect(address).await {
        let reply = Wire::new(socket).exchange(raw_get("/")).await;
        assert_eq!(reply.outcome(), "200");
    }
}

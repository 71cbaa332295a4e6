//! One named backend, on a thread of its own.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, JoinHandle};

use tokio::sync::oneshot;

use crate::behavior::Behavior;
use crate::socket::Port;
use crate::state::{Seen, State};
use crate::{endpoints, tcp};

/// An HTTP service and a TCP service that share a name and a behavior.
///
/// It needs no runtime from its caller, and may be used inside one. Dropping it kills it.
pub struct Backend {
    state: Arc<State>,
    http: Port,
    tcp: Port,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Backend {
    /// Starts a well-behaved backend on free ports of 127.0.0.1.
    pub fn start(name: &str) -> io::Result<Self> {
        let any_port = (Ipv4Addr::LOCALHOST, 0).into();
        Self::start_on(name, any_port, any_port, Behavior::default())
    }

    pub fn start_on(
        name: &str,
        http: SocketAddr,
        tcp: SocketAddr,
        behavior: Behavior,
    ) -> io::Result<Self> {
        let mut backend = Self {
            state: Arc::new(State::new(name, behavior).map_err(io::Error::other)?),
            http: Port::reserve(http)?,
            tcp: Port::reserve(tcp)?,
            running: None,
        };
        backend.revive()?;
        Ok(backend)
    }

    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// Serves HTTP/1.1, and HTTP/2 with prior knowledge.
    pub fn addr(&self) -> SocketAddr {
        self.http.addr
    }

    /// Sends its name and a newline, then echoes.
    pub fn tcp_addr(&self) -> SocketAddr {
        self.tcp.addr
    }

    /// Changes how it acts, from the next request on.
    pub fn change(&self, edit: impl FnOnce(&mut Behavior)) {
        edit(&mut self.state.behavior.lock());
    }

    pub fn seen(&self) -> Seen {
        *self.state.seen.lock()
    }

    /// The latest 100,000 HTTP requests, oldest first, each as `POST /path?query`.
    pub fn history(&self) -> Vec<String> {
        self.state.history.lock().iter().cloned().collect()
    }

    /// Resets every connection and refuses new ones. The ports stay reserved.
    pub fn kill(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            self.state.killed.store(true, Ordering::Relaxed);
            drop(stop);
            let _ = thread.join();
        }
    }

    /// Listens again after a kill, with the same behavior, counts and keys.
    pub fn revive(&mut self) -> io::Result<()> {
        if self.running.is_some() {
            return Ok(());
        }
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let listeners = {
            let _context = runtime.enter();
            self.http
                .listen()
                .and_then(|http| Ok((http, self.tcp.listen()?)))
        };
        let (http, tcp) = match listeners {
            Ok(listeners) => listeners,
            Err(error) => {
                // A plain drop would panic inside the caller's own runtime.
                runtime.shutdown_background();
                return Err(error);
            }
        };
        self.state.killed.store(false, Ordering::Relaxed);
        let (stop, mut stopped) = oneshot::channel();
        let state = self.state.clone();
        let accept = async move {
            loop {
                tokio::select! {
                    client = http.accept(&state) => drop(tokio::spawn(endpoints::serve(client))),
                    client = tcp.accept(&state) => drop(tokio::spawn(tcp::serve(client))),
                    _ = &mut stopped => return,
                }
            }
        };
        self.running = Some((stop, thread::spawn(move || runtime.block_on(accept))));
        Ok(())
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.kill();
    }
}

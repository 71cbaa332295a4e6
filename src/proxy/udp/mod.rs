//! UDP: each client address and port is a flow, with a backend and a socket of its own.
//!
//! The kernel hashes a client to one worker's socket, so each table has one thread. All of a
//! table's flows run inside one future, which lets their replies leave in one system call.

mod flow;
mod held;

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::{pending, poll_fn};
use std::io;
use std::net::UdpSocket;
use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::task::yield_now;

use super::{ConnectionCount, ConnectionLimiter, WorkerFrontend};
use crate::net::clock;
use crate::net::datagram::{Batch, Listener, Path};
use crate::time::Time;
use flow::Flow;

/// How long replies are still relayed once clients are no longer heard.
const LINGER: Duration = Duration::from_secs(1);

/// What the flows of one listening socket share.
struct Port {
    frontend: Rc<WorkerFrontend>,
    listener: Listener,
    limiter: Arc<ConnectionLimiter>,
    /// Holds clients' datagrams or replies, never both: each kind is sent before the other is read.
    batch: RefCell<Batch>,
    allowance: held::Allowance,
}

type SharedFlow<'a> = Rc<RefCell<Flow<'a>>>;

/// With the standard hasher, because strangers choose the keys.
type Table<'a> = RefCell<HashMap<Path, SharedFlow<'a>>>;

/// Serves one socket until `stop`. Its flows last through reloads.
pub async fn serve(
    frontend: Rc<WorkerFrontend>,
    socket: UdpSocket,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let port = Port {
        listener: Listener::new(socket)?,
        limiter: ConnectionLimiter::new(
            frontend.snapshot().plan.connections.clone(),
            ConnectionCount::default(),
        ),
        batch: RefCell::default(),
        allowance: held::Allowance::default(),
        frontend,
    };
    let table = Table::default();
    let mut flows = FuturesUnordered::new();
    let mut stop = pin!(stop);
    loop {
        let replies = poll_fn(|cx| {
            let _ = port.poll_flows(cx, &mut flows);
            Poll::<()>::Pending
        });
        let ready = tokio::select! {
            biased;
            () = &mut stop => break,
            () = replies => continue,
            ready = port.listener.readable() => ready?,
        };
        let more_waiting = {
            let (batch, now) = (&mut *port.batch.borrow_mut(), clock::now());
            // An unconnected socket's errors are about one datagram, not about the socket.
            let failed = port.listener.receive(ready, batch).is_err();
            let mut next = 0;
            while let Some((path, run)) = batch.run_at(next) {
                next = run.end;
                if let Some(new) = port.forward(&table, path, batch, run, now) {
                    flows.push(follow(new, path, &table));
                }
            }
            let full = batch.is_full();
            batch.clear();
            full || failed
        };
        if more_waiting {
            yield_now().await;
        }
    }
    let _ = tokio::time::timeout(LINGER, poll_fn(|cx| port.poll_flows(cx, &mut flows))).await;
    Ok(())
}

impl Port {
    /// Sends one client's datagrams on. Gives the flow if it is a new one.
    fn forward<'a>(
        &'a self,
        table: &Table<'a>,
        path: Path,
        batch: &mut Batch,
        run: Range<usize>,
        now: Time,
    ) -> Option<SharedFlow<'a>> {
        let mut table = table.borrow_mut();
        if let Some(mut flow) = table.get(&path).map(|flow| flow.borrow_mut())
            && flow.goes_on(now)
        {
            flow.forward(batch, run, now);
            return None;
        }
        let mut flow = Flow::open(self, path, now);
        flow.forward(batch, run, now);
        if flow.is_over() {
            return None;
        }
        let flow = Rc::new(RefCell::new(flow));
        table.insert(path, flow.clone());
        Some(flow)
    }

    /// Runs the flows that have something to do, and sends their replies. Ready if none is left.
    fn poll_flows(
        &self,
        cx: &mut Context<'_>,
        flows: &mut FuturesUnordered<impl Future>,
    ) -> Poll<()> {
        let polled = loop {
            match flows.poll_next_unpin(cx) {
                Poll::Ready(Some(_)) => {}
                polled => break polled.map(drop),
            }
        };
        self.listener.flush(&mut self.batch.borrow_mut());
        polled
    }
}

/// Waits on a flow's backend and its timeouts, until it is over.
async fn follow<'a>(flow: SharedFlow<'a>, path: Path, table: &Table<'a>) {
    while !flow.borrow().is_over() {
        let link = flow.borrow().link();
        let mut readable = pin!(async {
            match &link {
                Some(link) => link.readable().await,
                None => pending().await,
            }
        });
        let more_waiting = poll_fn(|cx| flow.borrow_mut().poll_step(cx, readable.as_mut())).await;
        if more_waiting {
            yield_now().await;
        }
    }
    // The client may have begun another flow already.
    let mut table = table.borrow_mut();
    if table
        .get(&path)
        .is_some_and(|current| Rc::ptr_eq(current, &flow))
    {
        table.remove(&path);
    }
}

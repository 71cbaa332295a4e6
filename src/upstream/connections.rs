//! One worker's backend connections for one pool, kept between requests.
//!
//! Invariant: a connection is kept only after an exchange that ended whole, and is handed out only
//! if the backend has been silent since. No request gets bytes that were meant for another.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::Mutex;

use crate::balance::BackendId;
use crate::time::Time;
use crate::wire::http2::SharedConnection;
use crate::wire::{BackendCodec, http1};

/// Connections with the same key can stand in for each other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub backend: BackendId,
    /// The source and destination in the connection's PROXY header.
    pub announced: Option<(SocketAddr, SocketAddr)>,
}

#[derive(Default)]
pub struct Connections {
    lists: RefCell<HashMap<Key, IdleList>>,
    closed: Cell<bool>,
}

/// Each connection is beside the time that it was last in use.
#[derive(Default)]
struct IdleList {
    /// The last is taken first, so that those beyond the need grow old and are closed.
    http1: Vec<(Box<http1::Connection>, Time)>,
    http2: Vec<(Rc<SharedConnection>, Time)>,
    dialling: Option<Rc<Mutex<()>>>,
}

impl Connections {
    /// `idle` is the pool's idle timeout.
    pub fn take(&self, key: &Key, idle: Option<Duration>, now: Time) -> Option<BackendCodec> {
        let mut lists = self.lists.borrow_mut();
        let list = lists.get_mut(key)?;
        while let Some((connection, used)) = list.http1.pop() {
            if now < used.deadline(idle) && connection.stream.is_quiet() {
                return Some(BackendCodec::Http1(connection));
            }
        }
        let mut shared = list.http2.iter_mut();
        let (connection, used) =
            shared.find(|(connection, _)| connection.has_room() && connection.is_open())?;
        *used = now;
        Some(BackendCodec::Http2(connection.stream()))
    }

    /// Takes back an exchange's end. An HTTP/2 connection never left.
    pub fn give_back(&self, key: Key, backend: BackendCodec, now: Time) {
        if let BackendCodec::Http1(connection) = backend
            && connection.is_reusable()
            && connection.stream.input.is_empty()
        {
            self.with_list(key, |list| list.http1.push((connection, now)));
        }
    }

    pub fn share(&self, key: Key, connection: Rc<SharedConnection>, now: Time) {
        self.with_list(key, |list| list.http2.push((connection, now)));
    }

    /// To hold while dialling an HTTP/2 connection, which those who wait can then share.
    pub fn dialling(&self, key: Key) -> Rc<Mutex<()>> {
        let turn = self.with_list(key, |list| list.dialling.get_or_insert_default().clone());
        turn.unwrap_or_default()
    }

    fn with_list<T>(&self, key: Key, change: impl FnOnce(&mut IdleList) -> T) -> Option<T> {
        (!self.closed.get()).then(|| change(self.lists.borrow_mut().entry(key).or_default()))
    }

    /// Closes what has been unused for `idle`, or has been closed by its backend.
    pub fn sweep(&self, idle: Option<Duration>, now: Time) {
        self.lists.borrow_mut().retain(|_, list| {
            list.http1.retain(|(connection, used)| {
                now < used.deadline(idle) && connection.stream.is_quiet()
            });
            list.http2.retain_mut(|(connection, used)| {
                if connection.streams() > 0 {
                    *used = now;
                }
                now < used.deadline(idle) && connection.is_open()
            });
            list.dialling.take_if(|turn| Rc::strong_count(turn) == 1);
            !list.http1.is_empty() || !list.http2.is_empty() || list.dialling.is_some()
        });
    }

    /// Keeps nothing from now on. Exchanges under way finish.
    pub fn close(&self) {
        self.closed.set(true);
        self.lists.take();
    }
}

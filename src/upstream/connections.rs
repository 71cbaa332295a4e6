//! One worker's backend connections for one pool, kept between requests.
//!
//! Invariant: a connection is kept only after an exchange that ended whole, and is handed out only
//! if the backend has been silent since. No request gets bytes that were meant for another.

use std::cell::{Cell, RefCell};
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::Mutex;

use crate::balance::BackendId;
use crate::time::Time;
use crate::wire::http2::{SharedConnection, Sharing, Window};
use crate::wire::{BackendCodec, http1};

/// So few larger bodies share a connection that they would only wait in line to dial their own.
const MANY_FIT: usize = 2 * 1024;

/// Connections with the same key can stand in for each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub backend: BackendId,
    pub owner: Owner,
    /// Always large on HTTP/1.
    pub window: Window,
}

/// Whose requests a connection may carry. The numbers stand for client connections.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Anyone,
    /// Its PROXY header has named that client.
    Announced(u64),
    /// That client has logged it in, so no timeout closes it.
    LoggedIn(u64),
}

/// The usual key is hashed as one word.
impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.backend.hash(hasher);
        if let Owner::Announced(owner) | Owner::LoggedIn(owner) = self.owner {
            owner.hash(hasher);
        }
    }
}

impl Key {
    fn idle_timeout(&self, of_pool: Option<Duration>) -> Option<Duration> {
        of_pool.filter(|_| !matches!(self.owner, Owner::LoggedIn(_)))
    }
}

#[derive(Default)]
pub struct Connections {
    lists: RefCell<HashMap<Key, IdleList>>,
    /// Held while dialling an HTTP/2 connection, which those who wait can then share.
    dials: RefCell<HashMap<(Key, Sharing), DialLock>>,
    closed: Cell<bool>,
}

pub type DialLock = Rc<Mutex<()>>;

/// Each connection is beside the time that it was last in use.
#[derive(Default)]
struct IdleList {
    /// The last is taken first, so that those beyond the need grow old and are closed.
    http1: Vec<(Box<http1::Connection>, Time)>,
    http2: Vec<(Rc<SharedConnection>, Time)>,
}

impl Connections {
    /// `idle` is the pool's idle timeout.
    pub fn take(
        &self,
        key: &Key,
        sharing: Sharing,
        idle: Option<Duration>,
        now: Time,
    ) -> Option<BackendCodec> {
        let mut lists = self.lists.borrow_mut();
        let list = lists.get_mut(key)?;
        while let Some((connection, used)) = list.http1.pop() {
            if now < used.deadline(key.idle_timeout(idle)) && connection.stream.is_quiet() {
                return Some(BackendCodec::Http1(connection));
            }
        }
        let (connection, used) = list.http2.iter_mut().find(|(it, _)| it.admits(sharing))?;
        *used = now;
        Some(BackendCodec::Http2(connection.stream(sharing)))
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

    /// The lock to hold while dialling, so that requests that can share a connection make one.
    pub fn dial_lock(&self, key: Key, sharing: Sharing) -> DialLock {
        let group = match sharing {
            Sharing::Anyone(..=MANY_FIT) => Sharing::Anyone(0),
            Sharing::Client(_) => sharing,
            Sharing::Anyone(_) | Sharing::Nobody => return DialLock::default(),
        };
        self.dials
            .borrow_mut()
            .entry((key, group))
            .or_default()
            .clone()
    }

    fn with_list<T>(&self, key: Key, change: impl FnOnce(&mut IdleList) -> T) -> Option<T> {
        (!self.closed.get()).then(|| change(self.lists.borrow_mut().entry(key).or_default()))
    }

    /// Closes what has been unused for `idle`, has been closed by its backend, or has gone silent.
    pub fn sweep(&self, idle: Option<Duration>, now: Time) {
        self.dials
            .borrow_mut()
            .retain(|_, lock| Rc::strong_count(lock) > 1);
        self.lists.borrow_mut().retain(|key, list| {
            let idle = key.idle_timeout(idle);
            list.http1.retain(|(connection, used)| {
                now < used.deadline(idle) && connection.stream.is_quiet()
            });
            list.http2.retain_mut(|(connection, used)| {
                connection.check_liveness(now);
                if connection.has_streams() {
                    *used = now;
                    return true;
                }
                now < used.deadline(idle) && connection.is_open()
            });
            !list.http1.is_empty() || !list.http2.is_empty()
        });
    }

    /// Closes every connection that is not in use, and is not logged in.
    pub fn close_idle(&self) {
        self.lists.borrow_mut().retain(|key, list| {
            if !matches!(key.owner, Owner::LoggedIn(_)) {
                list.http1.clear();
                list.http2
                    .retain(|(connection, _)| connection.has_streams());
            }
            !list.http1.is_empty() || !list.http2.is_empty()
        });
    }

    /// Closes the connections of a client that has left.
    pub fn forget(&self, key: &Key) {
        self.lists.borrow_mut().remove(key);
    }

    /// Keeps nothing from now on. Exchanges under way finish.
    pub fn close(&self) {
        self.closed.set(true);
        self.lists.take();
    }
}

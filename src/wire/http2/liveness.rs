//! Finds a backend connection that has gone silent, which TCP would take minutes to notice.
//!
//! A silence under open streams is tested with one `PING`. A gRPC server closes a connection that
//! pings it too often between its own frames of data, so there are never more than two.

use std::cell::{Cell, RefCell};
use std::task::{Context, Waker};
use std::time::Duration;

use h2::{Ping, PingPong};

use crate::time::Time;

const PING_AFTER: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(6);
const MOST_PINGS: u8 = 2;

pub struct Liveness {
    ping_pong: RefCell<PingPong>,
    /// A request has been sent, or data received, since the last ping.
    untested: Cell<bool>,
    /// When a check first found the silence. `NEVER` if something has been heard since.
    silent_since: Cell<Time>,
    /// Of the ping that is unanswered.
    pinged_at: Cell<Option<Time>>,
    /// Since the backend last sent a head or data.
    pings: Cell<u8>,
    /// A check has found the ping unanswered.
    overdue: Cell<bool>,
}

impl Liveness {
    pub fn new(ping_pong: PingPong) -> Liveness {
        Liveness {
            ping_pong: RefCell::new(ping_pong),
            untested: Cell::new(false),
            silent_since: Cell::new(Time::NEVER),
            pinged_at: Cell::new(None),
            pings: Cell::new(0),
            overdue: Cell::new(false),
        }
    }

    pub fn asked(&self) {
        self.untested.set(true);
    }

    /// A stream has received a head or data.
    #[inline]
    pub fn heard(&self) {
        self.untested.set(true);
        self.silent_since.set(Time::NEVER);
        self.pings.set(0);
    }

    /// Whether a new request should go on the connection: no ping is overdue, and one is left.
    pub fn is_trusted(&self) -> bool {
        !self.overdue.get() && self.pings.get() < MOST_PINGS
    }

    /// False once the connection counts as dead.
    pub fn check(&self, has_streams: bool, now: Time) -> bool {
        let mut ping_pong = self.ping_pong.borrow_mut();
        if let Some(pinged_at) = self.pinged_at.get() {
            let cx = &mut Context::from_waker(Waker::noop());
            self.overdue.set(ping_pong.poll_pong(cx).is_pending());
            if self.overdue.get() {
                // A pong can be held up behind data, which shows life as well.
                let silent_since = self.silent_since.get().min(now);
                self.silent_since.set(silent_since);
                return now < pinged_at.max(silent_since) + PING_TIMEOUT;
            }
            self.pinged_at.set(None);
            self.silent_since.set(Time::NEVER);
        }
        if !has_streams || !self.untested.get() || self.pings.get() >= MOST_PINGS {
            self.silent_since.set(Time::NEVER);
            return true;
        }
        self.silent_since.update(|since| since.min(now));
        if now >= self.silent_since.get() + PING_AFTER
            && ping_pong.send_ping(Ping::opaque()).is_ok()
        {
            self.pinged_at.set(Some(now));
            self.pings.update(|pings| pings + 1);
            self.untested.set(false);
        }
        true
    }
}

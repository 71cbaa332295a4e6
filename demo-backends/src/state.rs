//! What a backend's connections share, and what outlives a kill.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use bytes::Bytes;
use http::HeaderValue;
use parking_lot::Mutex;
use serde::Serialize;

use crate::behavior::Behavior;
use crate::slots::Slots;

const HISTORY_LENGTH: usize = 100_000;

/// What a backend has seen. Requests for `/healthz` and `/control` are not `requests`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Seen {
    /// Connections accepted, HTTP and TCP.
    pub connections: u64,
    /// Connections open now.
    pub open: u64,
    /// HTTP requests, counted when their head arrives, and TCP sessions.
    pub requests: u64,
    /// HTTP requests not yet answered, and open TCP sessions.
    pub active: u64,
    /// The highest that `active` has been.
    pub peak_active: u64,
    /// Requests for `/healthz`.
    pub probes: u64,
}

pub struct State {
    pub name: String,
    pub name_header: HeaderValue,
    pub behavior: Mutex<Behavior>,
    pub seen: Mutex<Seen>,
    pub history: Mutex<VecDeque<String>>,
    pub store: Mutex<HashMap<String, Bytes>>,
    pub killed: AtomicBool,
    slots: Mutex<Slots>,
}

impl State {
    pub fn new(name: &str, behavior: Behavior) -> Result<Self, http::header::InvalidHeaderValue> {
        Ok(Self {
            name: name.to_owned(),
            name_header: name.parse()?,
            behavior: Mutex::new(behavior),
            seen: Mutex::default(),
            history: Mutex::default(),
            store: Mutex::default(),
            killed: AtomicBool::default(),
            slots: Mutex::default(),
        })
    }

    /// Counts a request, which is active until the guard is dropped.
    pub fn begin(self: &Arc<Self>) -> Active {
        let mut seen = self.seen.lock();
        seen.requests += 1;
        seen.active += 1;
        seen.peak_active = seen.peak_active.max(seen.active);
        Active(self.clone())
    }

    pub fn remember(&self, request: String) {
        let mut history = self.history.lock();
        if history.len() == HISTORY_LENGTH {
            history.pop_front();
        }
        history.push_back(request);
    }

    /// Waits for a slot, then for the service time.
    pub async fn work(&self) {
        let Behavior {
            delay,
            spread,
            capacity,
            pauses,
            pause,
            ..
        } = *self.behavior.lock();
        let paused = (rand::random::<f64>() < pauses).then_some(pause);
        let (now, work) = (
            Instant::now(),
            spread.sample(delay) + paused.unwrap_or_default(),
        );
        let end = match capacity {
            Some(capacity) => self.slots.lock().book(now, work, capacity),
            None => now + work,
        };
        if end > now {
            tokio::time::sleep_until(end.into()).await;
        }
    }
}

pub struct Active(Arc<State>);

impl Drop for Active {
    fn drop(&mut self) {
        self.0.seen.lock().active -= 1;
    }
}

//! Counting open connections across workers, against `max_connections`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crossbeam_utils::CachePadded;

/// A number of open connections, shared between threads.
#[derive(Clone, Debug)]
pub struct ConnectionCount {
    open: Arc<CachePadded<AtomicUsize>>,
    id: u32,
}

impl Default for ConnectionCount {
    fn default() -> ConnectionCount {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        ConnectionCount {
            open: Arc::default(),
            id: NEXT_ID.fetch_add(1, Relaxed),
        }
    }
}

impl ConnectionCount {
    pub fn get(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// The same for all of its clones. A frontend's names that frontend on every worker.
    pub fn id(&self) -> u32 {
        self.id
    }
}

/// Admits connections to one frontend on one worker. Its reference count is that worker's alone, unless
/// connections are handed over.
#[derive(Debug)]
#[repr(align(128))]
pub struct ConnectionLimiter {
    frontend: ConnectionCount,
    worker: ConnectionCount,
}

impl ConnectionLimiter {
    pub fn new(frontend: ConnectionCount, worker: ConnectionCount) -> Arc<ConnectionLimiter> {
        Arc::new(ConnectionLimiter { frontend, worker })
    }

    /// A place, unless the frontend has `limit` connections already.
    pub fn enter(self: &Arc<ConnectionLimiter>, limit: usize) -> Option<Permit> {
        let one_more = |open| (open < limit).then_some(open + 1);
        self.frontend
            .open
            .try_update(Relaxed, Relaxed, one_more)
            .ok()?;
        self.worker.open.fetch_add(1, Relaxed);
        Some(Permit(self.clone()))
    }
}

/// A connection's place under its frontend's `max_connections` and in its worker's load.
#[derive(Debug)]
pub struct Permit(Arc<ConnectionLimiter>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.frontend.open.fetch_sub(1, Relaxed);
        self.0.worker.open.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_share_a_frontends_limit_and_count_their_own_load() {
        let [frontend, first, second] = [(); 3].map(|()| ConnectionCount::default());
        let limiters =
            [&first, &second].map(|load| ConnectionLimiter::new(frontend.clone(), load.clone()));
        let held = [limiters[0].enter(2), limiters[1].enter(2)];
        assert!(limiters[0].enter(2).is_none());
        assert_eq!([frontend.get(), first.get(), second.get()], [2, 1, 1]);
        drop(held);
        assert_eq!([frontend.get(), first.get(), second.get()], [0, 0, 0]);
    }
}

//! Counting open connections across workers, against `max_connections`.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

/// A number of open connections, shared between threads.
#[derive(Clone, Debug, Default)]
pub struct ConnectionCount(Arc<CachePadded<AtomicUsize>>);

impl ConnectionCount {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// The way into one frontend on one worker. Its reference count is that worker's alone, unless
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
            .0
            .try_update(Relaxed, Relaxed, one_more)
            .ok()?;
        self.worker.0.fetch_add(1, Relaxed);
        Some(Permit(self.clone()))
    }
}

/// A connection's place under its frontend's `max_connections` and in its worker's load.
#[derive(Debug)]
pub struct Permit(Arc<ConnectionLimiter>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.frontend.0.fetch_sub(1, Relaxed);
        self.0.worker.0.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_share_a_frontends_limit_and_count_their_own_load() {
        let [frontend, first, second] = [(); 3].map(|()| ConnectionCount::default());
        let gates =
            [&first, &second].map(|load| ConnectionLimiter::new(frontend.clone(), load.clone()));
        let held = [gates[0].enter(2), gates[1].enter(2)];
        assert!(gates[0].enter(2).is_none());
        assert_eq!([frontend.get(), first.get(), second.get()], [2, 1, 1]);
        drop(held);
        assert_eq!([frontend.get(), first.get(), second.get()], [0, 0, 0]);
    }
}

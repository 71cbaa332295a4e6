//! A worker's connections and streams, so that all can be woken, and waited for.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use slab::Slab;
use tokio::sync::Notify;

#[derive(Default)]
pub struct Roster {
    wakers: RefCell<Slab<Waker>>,
    emptied: Notify,
}

impl Roster {
    /// Call it before spawning, so that a task counts before it has first run.
    pub fn enrol(self: &Rc<Self>) -> Seat {
        let key = self.wakers.borrow_mut().insert(Waker::noop().clone());
        Seat {
            roster: self.clone(),
            key,
        }
    }

    pub fn wake_all(&self) {
        self.wakers
            .borrow()
            .iter()
            .for_each(|(_, waker)| waker.wake_by_ref());
    }

    pub async fn emptied(&self) {
        while !self.wakers.borrow().is_empty() {
            self.emptied.notified().await;
        }
    }
}

pub struct Seat {
    roster: Rc<Roster>,
    key: usize,
}

impl Seat {
    /// Makes the calling task the one that is woken.
    pub fn take(&self) -> impl Future<Output = ()> {
        poll_fn(|cx| {
            self.roster.wakers.borrow_mut()[self.key].clone_from(cx.waker());
            Poll::Ready(())
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut wakers = self.roster.wakers.borrow_mut();
        wakers.remove(self.key);
        if wakers.is_empty() {
            self.roster.emptied.notify_waiters();
        }
    }
}

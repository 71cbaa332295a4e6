//! A worker's connections and streams, so that all can be woken, and waited for.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use slab::Slab;
use tokio::sync::Notify;

#[derive(Default)]
pub struct TaskRegistry {
    wakers: RefCell<Slab<Waker>>,
    emptied: Notify,
}

impl TaskRegistry {
    /// Call it before spawning, so that a task counts before it has first run.
    pub fn register(self: &Rc<Self>) -> TaskHandle {
        let key = self.wakers.borrow_mut().insert(Waker::noop().clone());
        TaskHandle {
            tasks: self.clone(),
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

pub struct TaskHandle {
    tasks: Rc<TaskRegistry>,
    key: usize,
}

impl TaskHandle {
    /// Makes the calling task the one that is woken.
    pub fn take(&self) -> impl Future<Output = ()> {
        poll_fn(|cx| {
            self.tasks.wakers.borrow_mut()[self.key].clone_from(cx.waker());
            Poll::Ready(())
        })
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        let mut wakers = self.tasks.wakers.borrow_mut();
        wakers.remove(self.key);
        if wakers.is_empty() {
            self.tasks.emptied.notify_waiters();
        }
    }
}

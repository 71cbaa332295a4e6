//! A worker's connections, streams and flows: whose each is, what it holds and what it is doing.
//!
//! Each task keeps its own entry up to date. The entries are added up by client only while the
//! budget is short, so at other times a task pays for a few stores and no lookup.
//!
//! An entry also has a coarse alarm, so that a deadline takes a timer only once it is near. Most
//! never are.

use std::cell::RefCell;
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;
use slab::Slab;
use tokio::sync::Notify;

use super::overload::{self, Activity, Kind, Resource, TaskReport, Usage, Verdict};
use crate::net::budget::Charge;
use crate::net::{Timer, clock};
use crate::policy::subscriber;
use crate::time::Time;

/// An alarm rings this many ticks before its deadline, which allows for a late look at the alarms.
const ALARM_LEAD: u64 = 2;

/// The alarms' unit of time, which is about a second.
fn tick(time: Time) -> u64 {
    time.as_nanos() >> 30
}

#[derive(Default)]
pub struct TaskRegistry {
    table: RefCell<Table>,
    emptied: Notify,
}

struct Table {
    entries: Slab<Entry>,
    /// Made when a verdict needs it, and kept exact until it is dropped.
    ledger: Option<Ledger>,
    /// When the alarms were last looked at.
    tick: u64,
}

impl Default for Table {
    fn default() -> Table {
        Table {
            entries: Slab::new(),
            ledger: None,
            tick: tick(clock::now()),
        }
    }
}

/// Small, as every idle connection has one.
struct Entry {
    waker: Waker,
    client: u64,
    since: Time,
    memory: Charge,
    descriptors: u8,
    kind: Kind,
    activity: Activity,
    evicted: bool,
    /// The ticks from [`Table::tick`] until the task is woken.
    alarm: u8,
}

/// What each client holds on this worker, without its idle connections.
#[derive(Default)]
struct Ledger {
    clients: HashMap<u64, Usage>,
    heaviest: Usage,
}

impl Entry {
    fn usage(&self) -> Usage {
        Usage {
            memory: self.memory.bytes(),
            descriptors: self.descriptors.into(),
        }
    }

    #[inline]
    fn hold(&mut self, more: Usage) {
        let usage = more
            + match self.kind {
                Kind::Connection { .. } => Usage::CONNECTION,
                Kind::Stream { .. } => Usage::STREAM,
                Kind::Other => Usage::SESSION,
            };
        self.memory.set(usage.memory);
        self.descriptors = usage.descriptors as u8;
    }

    fn report(&self, worker: usize, key: usize) -> TaskReport {
        TaskReport {
            worker,
            key,
            client: self.client,
            kind: self.kind,
            usage: self.usage(),
            activity: self.activity,
            since: self.since,
        }
    }
}

impl Ledger {
    #[cold]
    fn count(&mut self, entry: &Entry, change: fn(Usage, Usage) -> Usage) {
        if entry.activity != Activity::Idle {
            let held = self.clients.entry(entry.client).or_default();
            *held = change(*held, entry.usage());
            self.heaviest = Usage {
                memory: self.heaviest.memory.max(held.memory),
                descriptors: self.heaviest.descriptors.max(held.descriptors),
            };
        }
    }
}

impl TaskRegistry {
    /// Call it before spawning, so that a task counts before it has first run. `usage` is as for
    /// [`TaskHandle::hold`].
    pub fn register(self: &Rc<Self>, kind: Kind, client: IpAddr, usage: Usage) -> TaskHandle {
        let key = self.table.borrow_mut().entries.insert(Entry {
            waker: Waker::noop().clone(),
            client: subscriber(client),
            since: Time::NEVER,
            memory: Charge::default(),
            descriptors: 0,
            kind,
            activity: Activity::Busy,
            evicted: false,
            alarm: u8::MAX,
        });
        let registry = self.clone();
        let handle = TaskHandle { registry, key };
        handle.hold(usage);
        handle
    }

    /// Whether `client` may begin work that takes more of `resource`.
    #[inline]
    pub fn verdict(&self, resource: Resource, client: IpAddr) -> Verdict {
        match resource.is_short() {
            true => self.judge(resource, subscriber(client)),
            false => Verdict::Admit,
        }
    }

    #[cold]
    fn judge(&self, resource: Resource, client: u64) -> Verdict {
        let Table {
            entries, ledger, ..
        } = &mut *self.table.borrow_mut();
        let ledger = ledger.get_or_insert_with(|| {
            let mut ledger = Ledger::default();
            (entries.iter()).for_each(|(_, entry)| ledger.count(entry, std::ops::Add::add));
            ledger
        });
        let held = ledger.clients.get(&client).copied().unwrap_or_default();
        overload::judge(
            resource,
            resource.gauge(),
            held[resource],
            ledger.heaviest[resource],
        )
    }

    /// Call it now and then: the ledger forgets neither a client nor the heaviest load.
    pub fn drop_ledger(&self) {
        self.table.borrow_mut().ledger = None;
    }

    /// Gives up the room behind the last entry.
    pub fn shrink(&self) {
        self.table.borrow_mut().entries.shrink_to_fit();
    }

    /// Every task that has not been evicted. `worker` goes into each report.
    pub fn survey(&self, worker: usize) -> Vec<TaskReport> {
        let entries = &self.table.borrow().entries;
        let remaining = entries.iter().filter(|(_, entry)| !entry.evicted);
        remaining.map(|(key, it)| it.report(worker, key)).collect()
    }

    /// Tells a task to end, unless it has changed since it was surveyed.
    pub fn evict(&self, report: &TaskReport) {
        let entries = &mut self.table.borrow_mut().entries;
        if let Some(entry) = entries.get_mut(report.key)
            && entry.report(report.worker, report.key) == *report
        {
            entry.evicted = true;
            entry.waker.wake_by_ref();
        }
    }

    /// Call it at least once a second.
    pub fn ring_alarms(&self, now: Time) {
        let table = &mut *self.table.borrow_mut();
        let passed = tick(now) - std::mem::replace(&mut table.tick, tick(now));
        if let passed @ 1.. = u8::try_from(passed).unwrap_or(u8::MAX) {
            for (_, entry) in &mut table.entries {
                entry.alarm = entry.alarm.saturating_sub(passed);
                if entry.alarm == 0 {
                    entry.alarm = u8::MAX;
                    entry.waker.wake_by_ref();
                }
            }
        }
    }

    pub fn wake_all(&self) {
        let entries = &self.table.borrow().entries;
        entries.iter().for_each(|(_, it)| it.waker.wake_by_ref());
    }

    pub async fn emptied(&self) {
        while !self.table.borrow().entries.is_empty() {
            self.emptied.notified().await;
        }
    }
}

/// A task's own entry, which goes when this is dropped.
pub struct TaskHandle {
    registry: Rc<TaskRegistry>,
    key: usize,
}

impl TaskHandle {
    /// The kind of this connection's streams.
    pub fn stream_kind(&self) -> Kind {
        Kind::Stream {
            connection: self.key as u32,
        }
    }

    /// Makes the calling task the one that is woken.
    pub fn attach(&self) -> impl Future<Output = ()> {
        poll_fn(|cx| {
            let entries = &mut self.registry.table.borrow_mut().entries;
            entries[self.key].waker.clone_from(cx.waker());
            Poll::Ready(())
        })
    }

    #[inline]
    fn update<T>(&self, change: impl FnOnce(&mut Entry) -> T) -> T {
        let Table {
            entries, ledger, ..
        } = &mut *self.registry.table.borrow_mut();
        let entry = &mut entries[self.key];
        (ledger.iter_mut()).for_each(|ledger| ledger.count(entry, std::ops::Sub::sub));
        let outcome = change(entry);
        (ledger.iter_mut()).for_each(|ledger| ledger.count(entry, std::ops::Add::add));
        outcome
    }

    /// Sets what the task holds beyond its own connection, stream or flow.
    #[inline]
    pub fn hold(&self, usage: Usage) {
        self.update(|entry| entry.hold(usage));
    }

    /// The task is busy for `client` from now on, and holds `usage`.
    #[inline]
    pub fn begin(&self, client: IpAddr, usage: Usage) {
        self.update(|entry| {
            (entry.client, entry.evicted) = (subscriber(client), false);
            (entry.activity, entry.since) = (Activity::Busy, Time::NEVER);
            entry.hold(usage);
        });
    }

    /// The task no longer waits for a peer.
    pub fn set_busy(&self) {
        self.is_evicted_if_stalled(Time::NEVER);
    }

    /// Notes what the task is doing, since when. True if it has been evicted while it did just that.
    #[inline]
    pub fn is_evicted_while(&self, activity: Activity, since: Time) -> bool {
        self.update(|entry| {
            entry.evicted &= (entry.activity, entry.since) == (activity, since);
            (entry.activity, entry.since) = (activity, since);
            entry.evicted
        })
    }

    /// The same for a transfer, which is busy if `since` is `NEVER`.
    #[inline]
    pub fn is_evicted_if_stalled(&self, since: Time) -> bool {
        match since {
            Time::NEVER => self.is_evicted_while(Activity::Busy, since),
            _ => self.is_evicted_while(Activity::Stalled, since),
        }
    }

    /// As [`Timer::poll`], but `timer` is left alone until the deadline is near.
    #[inline]
    pub fn poll_deadline(
        &self,
        cx: &mut Context<'_>,
        timer: &mut Timer,
        deadline: Time,
    ) -> Poll<()> {
        let table = &mut *self.registry.table.borrow_mut();
        let entry = &mut table.entries[self.key];
        match tick(deadline).saturating_sub(table.tick + ALARM_LEAD) {
            ticks @ 1.. if entry.waker.will_wake(cx.waker()) => {
                entry.alarm = ticks.min(entry.alarm.into()) as u8;
                Poll::Pending
            }
            _ => timer.poll(cx, deadline),
        }
    }

    /// Runs `work`, which waits for the client from `since` on. `None` if it is evicted meanwhile.
    pub async fn awaiting_client<T>(
        &self,
        since: Time,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending if self.is_evicted_if_stalled(since) => Poll::Ready(None),
            polled => polled.map(Some),
        })
        .await
    }
}

impl Drop for TaskHandle {
    fn drop(&mut self) {
        let Table {
            entries, ledger, ..
        } = &mut *self.registry.table.borrow_mut();
        let entry = entries.remove(self.key);
        (ledger.iter_mut()).for_each(|ledger| ledger.count(&entry, std::ops::Sub::sub));
        if entries.is_empty() {
            self.registry.emptied.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::task::Wake;
    use std::time::Duration;

    use super::*;

    #[derive(Default)]
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }

    /// There is no runtime here, so setting the timer would panic.
    #[test]
    fn a_far_deadline_takes_no_timer_and_wakes_its_task_shortly_before() {
        let (registry, woken) = (Rc::<TaskRegistry>::default(), Arc::<Woken>::default());
        let task = registry.register(Kind::Other, [127, 0, 0, 1].into(), Usage::default());
        let (waker, began) = (Waker::from(woken.clone()), clock::now());
        let cx = &mut Context::from_waker(&waker);
        assert!(pin!(task.attach()).poll(cx).is_ready());
        let after = |seconds| began + Duration::from_secs(seconds);
        for deadline in [after(30), after(60)] {
            assert!((task.poll_deadline(cx, &mut Timer::default(), deadline)).is_pending());
        }
        let rung_at = (1..60).find(|&second| {
            registry.ring_alarms(after(second));
            woken.0.load(Relaxed)
        });
        assert!(matches!(rung_at, Some(26..=29)), "{rung_at:?}");
    }
}

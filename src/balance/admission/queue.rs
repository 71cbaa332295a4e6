//! The order of waiting requests.
//!
//! A higher priority always goes first. Within one, each client has a line, and the lines take
//! turns. While waiters are patient, a new line joins at the back and each serves its oldest. While
//! they are giving up, a new line goes to the front and each serves its newest, who is the likeliest
//! to stay for the reply.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::Duration;

use foldhash::HashMap;

use crate::balance::request::{HashedKeys, Tried};
use crate::balance::selection::choice::WaitFor;
use crate::config::Priority;
use crate::time::Time;

/// After one waiter gives up, the newest go first for twice its wait, and at least this long.
const SHORTEST_IMPATIENCE: Duration = Duration::from_secs(1);

/// Sorts by priority, then by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaiterId {
    pub priority: Priority,
    serial: u64,
}

pub struct Waiter {
    pub keys: HashedKeys,
    /// The hash of its `fair_key`.
    pub client: u64,
    pub tried: Tried,
    pub wait_for: WaitFor,
    pub arrived: Time,
    pub deadline: Time,
    pub waker: Option<Waker>,
}

/// One client's waiters of one priority that wait for the same thing.
#[derive(Default)]
struct Line {
    serials: BTreeSet<u64>,
    /// The serial that was next when it last had a turn.
    served: Option<u64>,
}

type LineKey = (WaitFor, Priority, u64);

/// Which end of a line is served. It indexes [`Queue::heads`].
#[derive(Clone, Copy)]
enum Order {
    Oldest,
    Newest,
}

/// A line's next waiter. The lowest has its turn first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Head {
    goes_behind: bool,
    turn: u64,
    serial: u64,
}

impl Line {
    fn head(&self, order: Order) -> Option<Head> {
        let (goes_behind, turn, serial) = match (order, self.serials.first()?, self.serials.last()?)
        {
            (Order::Oldest, &oldest, _) => (false, oldest.max(self.served.unwrap_or(0)), oldest),
            (Order::Newest, _, &newest) => (
                self.served.is_some(),
                self.served.unwrap_or(!newest),
                newest,
            ),
        };
        Some(Head {
            goes_behind,
            turn,
            serial,
        })
    }
}

/// Every operation on one waiter takes logarithmic time.
#[derive(Default)]
pub struct Queue {
    waiters: BTreeMap<WaiterId, Waiter>,
    lines: HashMap<LineKey, Line>,
    /// Each line's head, under either order.
    heads: [BTreeSet<(WaitFor, Priority, Head)>; 2],
    /// Each line's length and oldest waiter, in the order of shedding.
    lengths: BTreeSet<(Priority, Reverse<usize>, u64)>,
    /// For each priority.
    impatient_until: [Time; Priority::ALL.len()],
    for_first_probe: usize,
    next_serial: u64,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    /// How many wait for a first probe, and not for a slot.
    pub fn for_first_probe(&self) -> usize {
        self.for_first_probe
    }

    pub fn get_mut(&mut self, id: WaiterId) -> Option<&mut Waiter> {
        self.waiters.get_mut(&id)
    }

    pub fn push(&mut self, priority: Priority, waiter: Waiter) -> WaiterId {
        if self.oldest_of(priority).is_none() {
            self.impatient_until[priority as usize] = Time::ZERO;
        }
        let id = WaiterId {
            priority,
            serial: self.take_serial(),
        };
        self.insert(id, waiter);
        id
    }

    /// Puts back a waiter that was removed.
    pub fn insert(&mut self, id: WaiterId, waiter: Waiter) {
        self.for_first_probe += usize::from(waiter.wait_for == WaitFor::FirstProbe);
        self.edit_line(id, &waiter, |line| _ = line.serials.insert(id.serial));
        self.waiters.insert(id, waiter);
    }

    pub fn remove(&mut self, id: WaiterId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        self.edit_line(id, &waiter, |line| _ = line.serials.remove(&id.serial));
        self.for_first_probe -= usize::from(waiter.wait_for == WaitFor::FirstProbe);
        Some(waiter)
    }

    /// Sends the line of a waiter that was removed and served to the back.
    pub fn end_turn(&mut self, id: WaiterId, waiter: &Waiter) {
        let served = Some(self.take_serial());
        self.edit_line(id, waiter, |line| line.served = served);
    }

    /// Notes that a request of this priority was given up after `waited`.
    pub fn gave_up(&mut self, priority: Priority, waited: Duration, now: Time) {
        let until = &mut self.impatient_until[priority as usize];
        *until = (*until).max(now + waited.saturating_mul(2).max(SHORTEST_IMPATIENCE));
    }

    /// Notes that a waiter was shed. Nobody waits long enough to give up while that goes on, so
    /// it shows no return of patience.
    pub fn overflowed(&mut self, priority: Priority, now: Time) {
        if let Order::Newest = self.order(priority, now) {
            self.gave_up(priority, Duration::ZERO, now);
        }
    }

    fn take_serial(&mut self) -> u64 {
        self.next_serial += 1;
        self.next_serial
    }

    /// Changes a waiter's line, and keeps the indexes in step.
    fn edit_line(&mut self, id: WaiterId, waiter: &Waiter, edit: impl FnOnce(&mut Line)) {
        let key = (waiter.wait_for, id.priority, waiter.client);
        let mut line = self.lines.remove(&key).unwrap_or_default();
        self.toggle_in_indexes(key, &line);
        edit(&mut line);
        self.toggle_in_indexes(key, &line);
        if !line.serials.is_empty() {
            self.lines.insert(key, line);
        }
    }

    /// Takes a line out of the indexes if it is in them, and otherwise puts it in.
    fn toggle_in_indexes(&mut self, (wait_for, priority, _): LineKey, line: &Line) {
        fn toggle<T: Ord>(index: &mut BTreeSet<T>, entry: Option<T>) {
            let absent = entry.filter(|entry| !index.remove(entry));
            index.extend(absent);
        }
        for order in [Order::Oldest, Order::Newest] {
            let head = line.head(order).map(|head| (wait_for, priority, head));
            toggle(&mut self.heads[order as usize], head);
        }
        let oldest = line
            .serials
            .first()
            .filter(|_| wait_for != WaitFor::FirstProbe);
        toggle(
            &mut self.lengths,
            oldest.map(|&oldest| (priority, Reverse(line.serials.len()), oldest)),
        );
    }

    /// Whether someone would take any slot that there was.
    pub fn is_saturated(&self) -> bool {
        matches!(self.heads[0].first(), Some((WaitFor::Any, ..)))
    }

    /// Who goes when the queue is over its length: the oldest in the lowest priority's longest line.
    pub fn first_to_shed(&self) -> Option<WaiterId> {
        let &(priority, _, serial) = self.lengths.first()?;
        Some(WaiterId { priority, serial })
    }

    pub fn highest_priority(&self) -> Option<Priority> {
        self.waiters.keys().next_back().map(|id| id.priority)
    }

    pub fn oldest_arrival(&self) -> Option<Time> {
        let oldest = Priority::ALL.iter().filter_map(|&it| self.oldest_of(it));
        oldest.map(|waiter| waiter.arrived).min()
    }

    fn oldest_of(&self, priority: Priority) -> Option<&Waiter> {
        let (id, waiter) = self
            .waiters
            .range(
                WaiterId {
                    priority,
                    serial: 0,
                }..,
            )
            .next()?;
        (id.priority == priority).then_some(waiter)
    }

    fn order(&self, priority: Priority, now: Time) -> Order {
        match now < self.impatient_until[priority as usize] {
            true => Order::Newest,
            false => Order::Oldest,
        }
    }

    /// Everyone, in the order of service.
    pub fn in_order(&self, now: Time) -> Vec<WaiterId> {
        let mut all = Vec::with_capacity(self.len());
        for (&(_, priority, _), line) in &self.lines {
            let order = self.order(priority, now);
            let head = line.head(order);
            all.extend(line.serials.iter().enumerate().map(|(older, &serial)| {
                let ahead = match order {
                    Order::Oldest => older,
                    Order::Newest => line.serials.len() - 1 - older,
                };
                (
                    Reverse(priority),
                    ahead,
                    head,
                    WaiterId { priority, serial },
                )
            }));
        }
        all.sort_unstable();
        all.into_iter().map(|(.., id)| id).collect()
    }

    /// The next to be served of those that wait for any of `offered`.
    pub fn next_for(&self, offered: &[WaitFor], now: Time) -> Option<WaiterId> {
        Priority::ALL.iter().rev().find_map(|&priority| {
            let heads = &self.heads[self.order(priority, now) as usize];
            let first = |&wait_for: &WaitFor| {
                let found = heads
                    .range((wait_for, priority, Head::default())..)
                    .next()?;
                ((found.0, found.1) == (wait_for, priority)).then_some(found.2)
            };
            let serial = offered.iter().filter_map(first).min()?.serial;
            Some(WaiterId { priority, serial })
        })
    }
}

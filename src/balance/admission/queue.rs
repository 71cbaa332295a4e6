//! The order of waiting requests.
//!
//! A higher priority always goes first. Within one, the oldest goes first while that priority's
//! line keeps emptying, and the newest once it has stood for [`STANDING`]: under overload the
//! oldest has most likely been given up on.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::task::Waker;
use std::time::Duration;

use crate::balance::request::{HashedKeys, Tried};
use crate::balance::selection::choice::WaitFor;
use crate::config::Priority;
use crate::time::Time;

const STANDING: Duration = Duration::from_millis(100);

/// Sorts in the order of shedding: the lowest priority first, then the oldest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaiterId {
    pub priority: Priority,
    serial: u64,
}

pub struct Waiter {
    pub keys: HashedKeys,
    pub tried: Tried,
    pub lane: WaitFor,
    pub arrived: Time,
    pub deadline: Time,
    pub waker: Option<Waker>,
}

#[derive(Default)]
pub struct Queue {
    waiters: BTreeMap<WaiterId, Waiter>,
    lanes: BTreeSet<(WaitFor, WaiterId)>,
    /// For each priority, when its line last stopped being empty.
    standing_since: [Time; Priority::ALL.len()],
    for_first_probe: usize,
    next_serial: u64,
}

/// Every place of one priority.
fn line(priority: Priority) -> RangeInclusive<WaiterId> {
    let id = |serial| WaiterId { priority, serial };
    id(0)..=id(u64::MAX)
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
        if self.waiters.range(line(priority)).next().is_none() {
            self.standing_since[priority as usize] = waiter.arrived;
        }
        self.next_serial += 1;
        let serial = self.next_serial;
        let id = WaiterId { priority, serial };
        self.insert(id, waiter);
        id
    }

    /// Puts back a waiter that was removed.
    pub fn insert(&mut self, id: WaiterId, waiter: Waiter) {
        self.for_first_probe += usize::from(waiter.lane == WaitFor::FirstProbe);
        self.lanes.insert((waiter.lane, id));
        self.waiters.insert(id, waiter);
    }

    pub fn remove(&mut self, id: WaiterId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        self.lanes.remove(&(waiter.lane, id));
        self.for_first_probe -= usize::from(waiter.lane == WaitFor::FirstProbe);
        Some(waiter)
    }

    /// Whether someone would take any slot that there was.
    pub fn is_saturated(&self) -> bool {
        matches!(self.lanes.first(), Some((WaitFor::Any, _)))
    }

    /// Who goes when the queue is over its length.
    pub fn first_to_shed(&self) -> Option<WaiterId> {
        let mut waiters = self.waiters.iter();
        let found = waiters.find(|(_, waiter)| waiter.lane != WaitFor::FirstProbe);
        found.map(|(&id, _)| id)
    }

    pub fn highest_priority(&self) -> Option<Priority> {
        self.waiters.keys().next_back().map(|id| id.priority)
    }

    pub fn oldest_arrival(&self) -> Option<Time> {
        let first = |&priority| self.waiters.range(line(priority)).next();
        let firsts = Priority::ALL.iter().filter_map(first);
        firsts.map(|(_, waiter)| waiter.arrived).min()
    }

    fn serves_newest(&self, priority: Priority, now: Time) -> bool {
        now.since(self.standing_since[priority as usize]) >= STANDING
    }

    /// Everyone, in the order of service.
    pub fn in_order(&self, now: Time) -> Vec<WaiterId> {
        let mut order = Vec::with_capacity(self.len());
        for &priority in Priority::ALL.iter().rev() {
            let places = self.waiters.range(line(priority)).map(|(&id, _)| id);
            match self.serves_newest(priority, now) {
                true => order.extend(places.rev()),
                false => order.extend(places),
            }
        }
        order
    }

    /// The next to be served in any of `lanes`, behind the one at `after`.
    pub fn next_in(
        &self,
        lanes: &[WaitFor],
        after: Option<WaiterId>,
        now: Time,
    ) -> Option<WaiterId> {
        let priorities = Priority::ALL.iter().rev().copied();
        let mut left = priorities.filter(|&p| after.is_none_or(|after| p <= after.priority));
        left.find_map(|priority| {
            let newest = self.serves_newest(priority, now);
            let (mut low, mut high) = line(priority).into_inner();
            match after.filter(|after| after.priority == priority) {
                Some(after) if newest => high.serial = after.serial - 1,
                Some(after) => low.serial = after.serial + 1,
                None => {}
            }
            let in_lane = |&lane: &WaitFor| self.lanes.range((lane, low)..=(lane, high));
            let lines = lanes.iter().map(in_lane);
            let id = |&(_, id): &(WaitFor, WaiterId)| id;
            match newest {
                true => lines.filter_map(|mut l| l.next_back()).map(id).max(),
                false => lines.filter_map(|mut l| l.next()).map(id).min(),
            }
        })
    }
}

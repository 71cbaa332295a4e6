//! The order of waiting requests.
//!
//! A higher priority always goes first. Within one, the oldest goes first while that priority's
//! line keeps emptying, and the newest once it has stood for [`STANDING`]: under overload the
//! oldest has most likely been given up on.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::task::Waker;
use std::time::Duration;

use super::backend::BackendId;
use super::request::{Keys, Tried};
use crate::config::Priority;
use crate::time::Time;

const STANDING: Duration = Duration::from_millis(100);

/// What a waiter waits for, so that a freed slot is offered only to those who may want it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    Any,
    /// Any backend but those that it has tried.
    Retry,
    Backend(BackendId),
    /// A backend's first probe.
    Verdict,
}

/// Sorts in the order of shedding: the lowest priority first, then the oldest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Place {
    pub priority: Priority,
    serial: u64,
}

pub(super) struct Waiter {
    pub keys: Keys,
    pub tried: Tried,
    pub lane: Lane,
    pub arrived: Time,
    pub deadline: Time,
    pub waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Queue {
    waiters: BTreeMap<Place, Waiter>,
    lanes: BTreeSet<(Lane, Place)>,
    /// For each priority, when its line last stopped being empty.
    standing_since: [Time; Priority::ALL.len()],
    for_verdict: usize,
    next_serial: u64,
}

/// Every place of one priority.
fn line(priority: Priority) -> RangeInclusive<Place> {
    let place = |serial| Place { priority, serial };
    place(0)..=place(u64::MAX)
}

impl Queue {
    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    /// How many wait for a first probe, and not for a slot.
    pub fn for_verdict(&self) -> usize {
        self.for_verdict
    }

    pub fn get_mut(&mut self, place: Place) -> Option<&mut Waiter> {
        self.waiters.get_mut(&place)
    }

    pub fn push(&mut self, priority: Priority, waiter: Waiter) -> Place {
        if self.waiters.range(line(priority)).next().is_none() {
            self.standing_since[priority as usize] = waiter.arrived;
        }
        self.next_serial += 1;
        let serial = self.next_serial;
        let place = Place { priority, serial };
        self.insert(place, waiter);
        place
    }

    /// Puts back a waiter that was removed.
    pub fn insert(&mut self, place: Place, waiter: Waiter) {
        self.for_verdict += usize::from(waiter.lane == Lane::Verdict);
        self.lanes.insert((waiter.lane, place));
        self.waiters.insert(place, waiter);
    }

    pub fn remove(&mut self, place: Place) -> Option<Waiter> {
        let waiter = self.waiters.remove(&place)?;
        self.lanes.remove(&(waiter.lane, place));
        self.for_verdict -= usize::from(waiter.lane == Lane::Verdict);
        Some(waiter)
    }

    /// Whether someone would take any slot that there was.
    pub fn is_saturated(&self) -> bool {
        matches!(self.lanes.first(), Some((Lane::Any, _)))
    }

    /// Who goes when the queue is over its length.
    pub fn first_to_shed(&self) -> Option<Place> {
        let mut waiters = self.waiters.iter();
        let found = waiters.find(|(_, waiter)| waiter.lane != Lane::Verdict);
        found.map(|(&place, _)| place)
    }

    pub fn highest_priority(&self) -> Option<Priority> {
        self.waiters.keys().next_back().map(|place| place.priority)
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
    pub fn in_order(&self, now: Time) -> Vec<Place> {
        let mut order = Vec::with_capacity(self.len());
        for &priority in Priority::ALL.iter().rev() {
            let places = self.waiters.range(line(priority)).map(|(&place, _)| place);
            match self.serves_newest(priority, now) {
                true => order.extend(places.rev()),
                false => order.extend(places),
            }
        }
        order
    }

    /// The next to be served in any of `lanes`, behind the one at `after`.
    pub fn next_in(&self, lanes: &[Lane], after: Option<Place>, now: Time) -> Option<Place> {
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
            let in_lane = |&lane: &Lane| self.lanes.range((lane, low)..=(lane, high));
            let lines = lanes.iter().map(in_lane);
            let place = |&(_, place): &(Lane, Place)| place;
            match newest {
                true => lines.filter_map(|mut l| l.next_back()).map(place).max(),
                false => lines.filter_map(|mut l| l.next()).map(place).min(),
            }
        })
    }
}

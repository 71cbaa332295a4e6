//! A server of limited capacity, as a timetable.
//!
//! Each job is given its end on arrival. So a late timer never costs capacity, and work whose
//! client has left still takes its turn, as it does on a real server.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

/// When each slot in use falls free.
#[derive(Default)]
pub struct Slots(BinaryHeap<Reverse<Instant>>);

impl Slots {
    /// Books the first free slot, and returns when the job ends.
    pub fn book(&mut self, now: Instant, work: Duration, capacity: NonZeroUsize) -> Instant {
        let mut start = now;
        while let Some(&Reverse(free)) = self.0.peek()
            && (free <= now || self.0.len() >= capacity.get())
        {
            self.0.pop();
            start = free.max(now);
        }
        self.0.push(Reverse(start + work));
        start + work
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_wait_in_order_as_capacity_changes() {
        let zero = Instant::now();
        let mut slots = Slots::default();
        let mut end = |arrival, capacity| {
            let now = zero + Duration::from_secs(arrival);
            let capacity = NonZeroUsize::new(capacity).unwrap();
            (slots.book(now, Duration::from_secs(10), capacity) - zero).as_secs()
        };
        assert_eq!(
            [end(0, 2), end(1, 2), end(2, 2), end(3, 2)],
            [10, 11, 20, 21]
        );
        assert_eq!([end(4, 1), end(5, 2), end(100, 1)], [31, 15, 110]);
    }
}

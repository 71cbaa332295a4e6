//! Which connections to close, and which transfers to cut, to make room.

use std::cmp::Reverse;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::{Resource, Usage};
use crate::net::budget::{Gauge, Level};
use crate::time::Time;

/// A transfer that has moved nothing for this long may be cut.
const STALLED_AFTER: Duration = Duration::from_secs(1);
/// A connection that was in use a moment ago may have its next request on the way.
const IDLE_AFTER: Duration = Duration::from_millis(100);
/// The same for a light client, which gains the others little by leaving.
const LIGHT_IDLE_AFTER: Duration = Duration::from_secs(1);
/// About what a stalled transfer has in buffers.
const BUFFERED: Usage = Usage::new(32, 0);
/// One in this many of a full frontend's places is freed beyond the need, so that rounds are few.
const SLACK: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// A kept-alive connection between requests.
    Idle,
    /// Moving bytes, or rightly silent.
    Busy,
    /// Waiting for a peer that owes bytes, or has bytes to take.
    Stalled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// With a place under the `max_connections` of this frontend.
    Connection { frontend: u32 },
    /// An HTTP/2 stream, with the key of its connection's task.
    Stream { connection: u32 },
    /// A UDP flow, or a hedged attempt.
    Other,
}

/// One task, as its worker saw it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskReport {
    pub worker: usize,
    pub key: usize,
    pub client: u64,
    pub kind: Kind,
    pub usage: Usage,
    pub activity: Activity,
    /// When it became idle, or last moved a byte.
    pub since: Time,
}

impl TaskReport {
    fn frontend(&self) -> Option<u32> {
        match self.kind {
            Kind::Connection { frontend } => Some(frontend),
            _ => None,
        }
    }
}

/// A new connection that waits for a place under its frontend's `max_connections`.
#[derive(Clone, Copy, Debug)]
pub struct Vacancy {
    pub frontend: u32,
    pub client: u64,
}

pub struct Shortage {
    /// In the order of [`Resource::ALL`].
    pub gauges: [Gauge; 2],
    pub vacancies: Vec<Vacancy>,
    pub now: Time,
}

#[derive(Debug, Default)]
pub struct Eviction {
    pub tasks: Vec<TaskReport>,
    /// The frontends on which that makes a place.
    pub frontends: HashSet<u32>,
}

/// Picks, among all workers' tasks, those to end.
pub fn choose(tasks: &[TaskReport], shortage: &Shortage) -> Eviction {
    let mut chooser = Chooser {
        tasks,
        now: shortage.now,
        chosen: HashSet::default(),
    };
    for (resource, gauge) in Resource::ALL.into_iter().zip(shortage.gauges) {
        if gauge.reaches(Level::Short) {
            chooser.free(resource, gauge);
        }
    }
    let mut waiting = HashMap::<u32, Vec<u64>>::default();
    for vacancy in &shortage.vacancies {
        waiting
            .entry(vacancy.frontend)
            .or_default()
            .push(vacancy.client);
    }
    for (frontend, clients) in waiting {
        chooser.vacate(frontend, &clients);
    }
    let tasks: Vec<_> = chooser.chosen.iter().map(|&index| tasks[index]).collect();
    Eviction {
        frontends: tasks.iter().filter_map(TaskReport::frontend).collect(),
        tasks,
    }
}

struct Chooser<'a> {
    tasks: &'a [TaskReport],
    now: Time,
    chosen: HashSet<usize>,
}

/// A task's index, and what its client holds once those ranked before it are gone.
type Ranked = (usize, usize);

impl Chooser<'_> {
    fn free(&mut self, resource: Resource, gauge: Gauge) {
        let weight = |task: &TaskReport| match task.activity {
            Activity::Stalled => (task.usage + BUFFERED)[resource],
            _ => task.usage[resource],
        };
        let (tasks, held) = (self.tasks, self.holdings(weight));
        let freed: usize = self.chosen.iter().map(|&index| weight(&tasks[index])).sum();
        let mut used = gauge.used.saturating_sub(freed);
        // A little below the mark, so that rounds are few.
        let target = |level| gauge.mark(level) - gauge.step / 4;

        let idle = self.rank(&held, weight, |task| task.activity == Activity::Idle);
        let all_idle: usize = idle.iter().map(|&(index, _)| weight(&tasks[index])).sum();
        for (index, _) in idle {
            let task = &tasks[index];
            let may_close = match held[&task.client] > resource.light(gauge) {
                true => self.age(task) >= IDLE_AFTER,
                false => self.age(task) >= LIGHT_IDLE_AFTER && all_idle >= gauge.step / 4,
            };
            if used > target(Level::Short) && may_close {
                used = used.saturating_sub(weight(task));
                self.chosen.insert(index);
            }
        }
        if used < gauge.mark(Level::Critical) {
            return;
        }
        // Buffers go on growing after their work was admitted. Descriptors do not.
        let at_once = resource == Resource::Memory && gauge.reaches(Level::Exceeded);
        let stalled = self.rank(&held, weight, |task| task.activity == Activity::Stalled);
        for (index, _) in stalled {
            let task = &tasks[index];
            let is_heavy = held[&task.client] > resource.light(gauge);
            let may_cut = self.age(task) >= STALLED_AFTER
                || (at_once && is_heavy && used > target(Level::Full));
            if used > target(Level::Critical) && may_cut {
                used = used.saturating_sub(weight(task));
                self.chosen.insert(index);
            }
        }
    }

    /// Makes a place on `frontend` for each of `clients`.
    fn vacate(&mut self, frontend: u32, clients: &[u64]) {
        let weight = |task: &TaskReport| usize::from(task.frontend() == Some(frontend));
        let (tasks, held) = (self.tasks, self.holdings(weight));
        let wanted = clients.len() + held.values().sum::<usize>() / SLACK;
        // One that is too young is waited for, rather than passed over for a lighter client's.
        let idle = self.rank(&held, weight, |task| task.activity == Activity::Idle);
        for &(index, _) in idle.iter().take(wanted) {
            if self.age(&tasks[index]) >= IDLE_AFTER {
                self.chosen.insert(index);
            }
        }
        let has_stalled = |task: &TaskReport| {
            task.activity == Activity::Stalled && self.age(task) >= STALLED_AFTER
        };
        // An HTTP/2 connection has stalled if all of its streams have.
        let mut by_streams = HashMap::default();
        for task in tasks {
            if let Kind::Stream { connection } = task.kind {
                *by_streams
                    .entry((task.worker, connection as usize))
                    .or_insert(true) &= has_stalled(task);
            }
        }
        let stalled = self.rank(&held, weight, |task| {
            has_stalled(task) || by_streams.get(&(task.worker, task.key)) == Some(&true)
        });
        let mut newcomers: Vec<_> = clients
            .iter()
            .map(|it| held.get(it).copied().unwrap_or(0))
            .collect();
        newcomers.sort_unstable();
        for ((index, theirs), own) in stalled
            .into_iter()
            .zip(newcomers.into_iter().skip(idle.len()))
        {
            if theirs > own + 1 {
                self.chosen.insert(index);
            }
        }
    }

    fn age(&self, task: &TaskReport) -> Duration {
        self.now.since(task.since)
    }

    fn holdings(&self, weight: impl Fn(&TaskReport) -> usize) -> HashMap<u64, usize> {
        let mut held = HashMap::default();
        for task in self.tasks {
            *held.entry(task.client).or_default() += weight(task);
        }
        held
    }

    /// The heaviest client's `eligible` tasks, oldest first, until another client is the heaviest.
    fn rank(
        &self,
        held: &HashMap<u64, usize>,
        weight: impl Fn(&TaskReport) -> usize,
        eligible: impl Fn(&TaskReport) -> bool,
    ) -> Vec<Ranked> {
        let wanted = |index: &usize| {
            let task = &self.tasks[*index];
            eligible(task) && weight(task) > 0 && !self.chosen.contains(index)
        };
        let mut indexes: Vec<_> = (0..self.tasks.len()).filter(wanted).collect();
        indexes.sort_unstable_by_key(|&index| self.tasks[index].since);
        let mut gone = HashMap::<u64, usize>::default();
        let ranked = indexes.into_iter().map(|index| {
            let task = &self.tasks[index];
            let gone = gone.entry(task.client).or_default();
            let left = held[&task.client] - *gone;
            *gone += weight(task);
            (index, left)
        });
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_by_key(|&(_, left)| Reverse(left));
        ranked
    }
}

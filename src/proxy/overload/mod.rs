//! Who gives way when memory, descriptors or a frontend's `max_connections` run short.
//!
//! In this order: idle connections are closed, the heaviest clients' new work is refused, and
//! stalled transfers are cut. Work that is only quiet, such as a tunnel or a long poll, is never
//! touched. Nothing here does I/O: `tasks` supplies the figures, and `server::eviction` acts.

mod eviction;
#[cfg(test)]
mod tests;

use std::ops::{Add, Index, Sub};

pub use eviction::{Activity, Eviction, Kind, Shortage, TaskReport, Vacancy, choose};

use crate::failure::{Failure, Reason};
use crate::net::budget::{self, Gauge, Level};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Memory,
    Descriptors,
}

impl Resource {
    pub const ALL: [Resource; 2] = [Resource::Memory, Resource::Descriptors];

    #[inline]
    pub fn gauge(self) -> Gauge {
        match self {
            Resource::Memory => budget::memory(),
            Resource::Descriptors => budget::descriptors(),
        }
    }

    #[inline]
    pub fn is_short(self) -> bool {
        self.gauge().reaches(Level::Short)
    }

    /// A client that holds no more than this is light, however little is left.
    fn light(self, gauge: Gauge) -> usize {
        let a_few_requests = match self {
            Resource::Memory => 256 * 1024,
            Resource::Descriptors => 8,
        };
        a_few_requests.max(gauge.step / 16)
    }

    /// Of work that `verdict` has kept out.
    pub fn failure(self, verdict: Verdict) -> Failure {
        let cause = match (self, verdict) {
            (Resource::Memory, Verdict::Refuse) => {
                "max_memory is nearly used up, and this client holds much of it"
            }
            (Resource::Memory, _) => "max_memory is used up",
            (Resource::Descriptors, Verdict::Refuse) => {
                "descriptors are nearly used up, and this client holds many of them"
            }
            (Resource::Descriptors, _) => "descriptors are used up",
        };
        Failure::new(Reason::LocalResources, cause)
    }
}

/// What a task, or all of a client's tasks, are reckoned to hold. Buffers count against the budget
/// by themselves, and are not in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub memory: usize,
    pub descriptors: usize,
}

impl Usage {
    /// A client's connection, with its task.
    pub const CONNECTION: Usage = Usage::new(1, 1);
    /// An HTTP/2 stream, with its task.
    pub const STREAM: Usage = Usage::new(6, 0);
    /// A connection to a backend, for a TCP session or a UDP flow.
    pub const SESSION: Usage = Usage::new(1, 1);
    /// A request's heads and state, and its connection to a backend.
    pub const REQUEST: Usage = Usage::new(6, 1);
    /// That, and room for the start of its response. A burst of requests is admitted before any of
    /// their responses shows what it takes.
    pub const NEW_REQUEST: Usage = Usage::new(32, 1);

    pub const fn new(kibibytes: usize, descriptors: usize) -> Usage {
        Usage {
            memory: kibibytes * 1024,
            descriptors,
        }
    }
}

impl Index<Resource> for Usage {
    type Output = usize;

    fn index(&self, resource: Resource) -> &usize {
        match resource {
            Resource::Memory => &self.memory,
            Resource::Descriptors => &self.descriptors,
        }
    }
}

impl Add for Usage {
    type Output = Usage;

    fn add(self, other: Usage) -> Usage {
        Usage {
            memory: self.memory + other.memory,
            descriptors: self.descriptors + other.descriptors,
        }
    }
}

impl Sub for Usage {
    type Output = Usage;

    fn sub(self, other: Usage) -> Usage {
        Usage {
            memory: self.memory.saturating_sub(other.memory),
            descriptors: self.descriptors.saturating_sub(other.descriptors),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Admit,
    /// The client is light, but nothing is left until room has been made.
    Wait,
    Refuse,
}

/// Whether a client that has `held` may begin more work, where the `heaviest` has that much.
///
/// What one client may hold shrinks with what is left, as in a switch's shared buffer. So the
/// heaviest is refused first, a lone one stops at [`Level::Short`], and any number of heavy ones
/// stop before [`Level::Critical`].
pub fn judge(resource: Resource, gauge: Gauge, held: usize, heaviest: usize) -> Verdict {
    let left = gauge.mark(Level::Critical).saturating_sub(gauge.used);
    let share = left * (gauge.mark(Level::Short) / gauge.step.max(1));
    let lighter = (heaviest / 8).min(gauge.step / 2);
    let allowance = share.max(lighter).max(resource.light(gauge));
    if held > allowance {
        Verdict::Refuse
    } else if gauge.reaches(Level::Full) {
        Verdict::Wait
    } else {
        Verdict::Admit
    }
}

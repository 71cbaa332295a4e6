//! What a worker keeps only for speed, and gives back when a burst is over.

use std::time::Duration;

use nix::time::ClockId;

use super::http;
use super::tasks::TaskRegistry;
use crate::{allocator, message, net, wire};

/// A burst is over when the load is under one part in this many of its peak.
const FALL: u32 = 4;
/// Less work between two sweeps is no burst.
const LEAST_BURST: Duration = Duration::from_millis(2);
/// With more work between two sweeps, the allocator collects by itself.
const BUSY: Duration = Duration::from_millis(50);

/// Follows a worker's load by its thread's CPU time, so that no request counts anything for it.
#[derive(Default)]
pub struct Spares {
    spent: Duration,
    /// The most between two sweeps, since the spares were last freed.
    peak: Duration,
}

impl Spares {
    /// Call it at even intervals. Under a steady load, however light, it frees nothing.
    pub fn sweep(&mut self, tasks: &TaskRegistry) {
        let spent = (ClockId::CLOCK_THREAD_CPUTIME_ID.now()).map_or(self.spent, Duration::from);
        let load = spent.saturating_sub(std::mem::replace(&mut self.spent, spent));
        self.peak = self.peak.max(load);
        if self.peak >= LEAST_BURST && load * FALL < self.peak {
            self.peak = load;
            net::free_spare_buffers();
            message::free_spare_fields();
            wire::free_spare_encoders();
            http::end_idle_tasks();
            tasks.shrink();
            allocator::trim_c_heap();
        }
        if load < BUSY {
            allocator::collect();
        }
    }
}

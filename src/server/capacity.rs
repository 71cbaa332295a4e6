//! What the machine allows: CPUs and descriptors.

use std::io;
use std::num::NonZero;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::config::{Config, Frontend, Protocol};

/// As many as Linux grants by default (`fs.nr_open`); macOS refuses more than its `OPEN_MAX`.
const MOST_DESCRIPTORS: u64 = if cfg!(target_os = "linux") {
    1 << 20
} else {
    10_240
};

pub fn workers(config: &Config) -> usize {
    let cpus = || std::thread::available_parallelism().map_or(1, NonZero::get);
    config.workers.unwrap_or_else(cpus)
}

/// How many descriptors the process may hold.
#[derive(Clone, Copy, Debug)]
pub struct Descriptors(pub usize);

impl Descriptors {
    /// Raises the soft limit to the hard one. Call it before any thread is started.
    pub fn claim() -> io::Result<Descriptors> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let wanted = hard.min(MOST_DESCRIPTORS).max(soft);
        let granted = setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).map_or(soft, |()| wanted);
        grow_table(granted);
        Ok(Descriptors(granted.try_into().unwrap_or(usize::MAX)))
    }

    pub fn max_connections(self, frontend: &Frontend) -> usize {
        // The rest is for listeners, logs, probes, pipes and operators.
        let usable = self.0 - (self.0 / 16).min(4096);
        frontend.max_connections.unwrap_or(match frontend.protocol {
            // Only a client with a request in flight needs a second descriptor, to a backend.
            Protocol::Http => usable / 4 * 3,
            Protocol::Tcp | Protocol::Udp => usable / 2,
        })
    }
}

/// Linux doubles a process's descriptor table on demand, and once there are threads each doubling
/// stalls a worker for an RCU grace period, of milliseconds. Using one high number grows it now.
fn grow_table(limit: u64) {
    let highest = limit.min(1 << 16) as i32 - 1;
    let copy = fcntl(io::stderr(), FcntlArg::F_DUPFD_CLOEXEC(highest));
    copy.and_then(nix::unistd::close).ok();
}

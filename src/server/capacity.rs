//! What the machine allows: CPUs and descriptors.

use std::io;
use std::num::NonZero;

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
    /// Raises the soft limit to the hard one.
    pub fn claim() -> io::Result<Descriptors> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let wanted = hard.min(MOST_DESCRIPTORS).max(soft);
        let granted = setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).map_or(soft, |()| wanted);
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

//! The settings as plain data. Each default is stated here, once.

mod address;
mod frontend;
mod health;
mod pool;
mod route;
mod values;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use address::*;
pub use frontend::*;
pub use health::*;
pub use pool::*;
pub use route::*;
pub use values::*;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    /// `None` is as many as the CPUs that this process may use.
    pub workers: Option<usize>,
    /// In bytes. `None` is half of what the process may use.
    pub max_memory: Option<u64>,
    pub watch: bool,
    pub admin: Admin,
    pub dns: Dns,
    pub log: Log,
    pub shutdown: Shutdown,
    /// In file order.
    pub frontends: Vec<Arc<Frontend>>,
    /// In file order, indexed by [`PoolId`].
    pub pools: Vec<Arc<Pool>>,
}

impl Config {
    pub fn pool(&self, id: PoolId) -> &Arc<Pool> {
        &self.pools[id.0]
    }
}

/// An index into [`Config::pools`]. It holds for that one `Config`: across reloads, go by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolId(pub usize);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Admin {
    pub listen: Option<Listen>,
    /// `None` is a private per-user location.
    pub socket: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dns {
    /// Empty is the system's own.
    pub servers: Vec<SocketAddr>,
    /// How long a name that is gone keeps its addresses. `None` is for ever.
    pub hold: Option<Duration>,
}

impl Default for Dns {
    fn default() -> Dns {
        Dns {
            servers: Vec::new(),
            hold: seconds(30),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Log {
    pub level: LogLevel,
    pub format: LogFormat,
    pub access: AccessLog,
}

keywords! {
    #[derive(Default)]
    pub enum LogLevel {
        Error = "error",
        Warn = "warn",
        #[default]
        Info = "info",
        Debug = "debug",
        Trace = "trace",
    }
}

keywords! {
    #[derive(Default)]
    pub enum LogFormat {
        #[default]
        Text = "text",
        Json = "json",
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum AccessLog {
    #[default]
    Off,
    Stdout,
    File(FilePath),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shutdown {
    pub delay: Duration,
    pub timeout: Option<Duration>,
}

impl Default for Shutdown {
    fn default() -> Shutdown {
        Shutdown {
            delay: Duration::ZERO,
            timeout: seconds(25),
        }
    }
}

const fn seconds(count: u64) -> Option<Duration> {
    Some(Duration::from_secs(count))
}

//! What every case shares: the options, the CPUs, a scratch folder and certificates.

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, fs};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tempfile::TempDir;

use crate::Result;
use crate::certificates::Certificates;
use crate::process::output;
use crate::proxy::Kind;

pub struct Lab {
    pub kinds: Vec<Kind>,
    /// Whether the user has said where these are.
    pub has_traefik: bool,
    pub has_caddy: bool,
    pub has_new_nginx: bool,
    pub rounds: usize,
    pub round: Duration,
    /// How long an open-loop experiment measures.
    pub span: Duration,
    pub proxy_cpu: usize,
    pub second_proxy_cpu: usize,
    pub certificates: Certificates,
    load_cpu: usize,
    scratch: TempDir,
    folders: AtomicUsize,
}

impl Lab {
    /// Also pins this process, and so every load and origin that it starts, to the load's CPU.
    pub fn from_environment() -> Result<Self> {
        let cpus = std::thread::available_parallelism()?.get();
        let load_cpu = option("LOAD_CPU", 0)?;
        let pid = std::process::id().to_string();
        output(Command::new("taskset").args(["-pc", &load_cpu.to_string(), &pid]))?;
        setrlimit(
            Resource::RLIMIT_NOFILE,
            descriptors() as u64,
            descriptors() as u64,
        )?;

        let only = option("ONLY", "evenkeel,haproxy,nginx".to_owned())?.to_lowercase();
        let kinds: Vec<_> = Kind::ALL
            .into_iter()
            .filter(|kind| only.contains(kind.command()))
            .collect();
        if kinds.len() != only.split(',').count() {
            return Err("ONLY takes a list from evenkeel, haproxy and nginx".into());
        }
        let duration = |name, default| {
            option::<humantime::Duration>(name, Duration::from_millis(default).into())
        };
        let scratch = TempDir::with_prefix("evenkeel-bench-")?;
        Ok(Self {
            has_traefik: Kind::Traefik.given_path().is_some(),
            has_caddy: Kind::Caddy.given_path().is_some(),
            has_new_nginx: Kind::NewNginx.given_path().is_some() && kinds.contains(&Kind::Nginx),
            kinds,
            rounds: option("ROUNDS", 3)?.max(1),
            round: *duration("ROUND", 300)?,
            span: *duration("SPAN", 10_000)?,
            proxy_cpu: option("PROXY_CPU", 1)?,
            second_proxy_cpu: option("SECOND_PROXY_CPU", if cpus > 2 { 2 } else { load_cpu })?,
            certificates: Certificates::write(scratch.path())?,
            load_cpu,
            scratch,
            folders: AtomicUsize::new(0),
        })
    }

    pub fn describe(&self) -> Result<String> {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
        let model = cpuinfo
            .lines()
            .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let mut text = format!(
            "- {}, Linux {}; proxies on CPU {}, load and origin on CPU {}\n- {} rounds of {:?}",
            model.map_or(env::consts::ARCH, |(_, name)| name),
            fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
            self.proxy_cpu,
            self.load_cpu,
            self.rounds,
            self.round,
        );
        for kind in self
            .kinds
            .iter()
            .chain(self.has_new_nginx.then_some(&Kind::NewNginx))
            .chain(self.has_traefik.then_some(&Kind::Traefik))
            .chain(self.has_caddy.then_some(&Kind::Caddy))
        {
            text += &format!("\n- {}", kind.version()?);
        }
        Ok(text)
    }

    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        let number = self.folders.fetch_add(1, Ordering::Relaxed);
        let folder = self.scratch.path().join(format!("{number}-{name}"));
        fs::create_dir(&folder)?;
        Ok(folder)
    }

    pub fn keep(&mut self) -> &Path {
        self.scratch.disable_cleanup(true);
        self.scratch.path()
    }

    /// Measures each contestant once a round, starting one further along each time so that none
    /// always follows the same other. Returns each contestant's results, in order.
    pub fn alternate<C, T>(
        &self,
        contestants: &[C],
        measure: impl FnMut(&C) -> Result<T>,
    ) -> Result<Vec<Vec<T>>> {
        self.alternate_for(self.rounds, contestants, measure)
    }

    pub fn alternate_for<C, T>(
        &self,
        rounds: usize,
        contestants: &[C],
        mut measure: impl FnMut(&C) -> Result<T>,
    ) -> Result<Vec<Vec<T>>> {
        let mut results: Vec<_> = contestants.iter().map(|_| Vec::new()).collect();
        for round in 0..rounds {
            for turn in 0..contestants.len() {
                let index = (round + turn) % contestants.len();
                results[index].push(measure(&contestants[index])?);
            }
        }
        Ok(results)
    }
}

fn option<T: FromStr<Err: Error>>(name: &str, default: T) -> Result<T> {
    env::var(name).map_or(Ok(default), |text| {
        text.trim()
            .parse()
            .map_err(|error| format!("{name}: {error}").into())
    })
}

/// How many descriptors a process here may have, up to what any case can use.
pub fn descriptors() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(_, hard)| hard.min(250_000) as usize)
}

/// `wanted`, or as many connections as a proxy can hold here at two descriptors each.
pub fn connections_allowed(wanted: usize) -> usize {
    wanted.min(descriptors() * 45 / 100)
}

/// A loopback address below the ephemeral ports, where no outgoing connection will take it.
pub fn free_addr() -> SocketAddr {
    loop {
        let addr = (Ipv4Addr::LOCALHOST, rand::random_range(10_000..32_000)).into();
        if TcpListener::bind(addr).is_ok() && UdpSocket::bind(addr).is_ok() {
            return addr;
        }
    }
}

//! One question to the hosts file or to DNS.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RData, Record, RecordType};
use hickory_resolver::{Hosts, TokioResolver, system_conf};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::stamp::Stamp;

/// A TTL is held within these bounds.
const MIN_TTL: Duration = Duration::from_secs(1);
const MAX_TTL: Duration = Duration::from_secs(300);

/// How soon an edit of the hosts file is noticed.
const HOSTS_TTL: Duration = Duration::from_secs(5);

/// Each name takes two sockets while it is looked up, and dnsmasq serves 150 queries at a time.
const MAX_LOOKUPS: usize = 64;

const SYSTEM_FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

/// One address that a name stands for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub service: Option<Service>,
}

/// What an SRV record adds to an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Service {
    pub priority: u16,
    pub weight: u16,
    pub host: String,
}

pub struct Answer {
    /// Sorted, so that a server that shuffles its records changes nothing. Never empty.
    pub endpoints: Vec<Endpoint>,
    pub ttl: Duration,
}

impl Answer {
    fn new(mut endpoints: Vec<Endpoint>, ttl: Duration) -> Result<Answer, Error> {
        endpoints.sort();
        endpoints.dedup_by_key(|endpoint| endpoint.address);
        if endpoints.is_empty() {
            return Err(Error::NoRecords);
        }
        let ttl = ttl.clamp(MIN_TTL, MAX_TTL);
        Ok(Answer { endpoints, ttl })
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("no such record")]
    NoRecords,
    #[error("{0}")]
    Resolver(NetError),
}

impl From<NetError> for Error {
    fn from(error: NetError) -> Error {
        if error.is_no_records_found() {
            Error::NoRecords
        } else {
            Error::Resolver(error)
        }
    }
}

pub struct Resolver {
    /// Empty for the system's.
    pub servers: Vec<SocketAddr>,
    sources: RefCell<Option<Rc<Sources>>>,
    turns: Semaphore,
}

/// What was read from the [`SYSTEM_FILES`] when they had these `stamps`.
struct Sources {
    stamps: [Stamp; 2],
    hosts: Hosts,
    dns: Result<TokioResolver, NetError>,
}

impl Resolver {
    pub fn new(servers: Vec<SocketAddr>) -> Resolver {
        Resolver {
            servers,
            sources: RefCell::default(),
            turns: Semaphore::new(MAX_LOOKUPS),
        }
    }

    /// `known` is the last good answer, which fills in where only part of a lookup fails.
    pub async fn host(&self, name: &str, port: u16, known: &[Endpoint]) -> Result<Answer, Error> {
        let known: Vec<_> = known.iter().map(|it| it.address.ip()).collect();
        let (addresses, ttl) = self.addresses(parse(name)?, &known).await?;
        let endpoint = |ip| Endpoint {
            address: SocketAddr::new(ip, port),
            service: None,
        };
        Answer::new(addresses.into_iter().map(endpoint).collect(), ttl)
    }

    pub async fn service(&self, name: &str, known: &[Endpoint]) -> Result<Answer, Error> {
        let found = {
            let _turn = self.turns.acquire().await;
            self.sources().dns()?.srv_lookup(parse(name)?).await?
        };
        let records = found.answers().iter().filter_map(|it| match &it.data {
            // A target of "." says that there is no such service (RFC 2782).
            RData::SRV(record) if !record.target.is_root() => Some(record),
            _ => None,
        });
        let targets = join_all(records.map(async |record| {
            let host = record.target.to_lowercase().to_ascii();
            let of_target = |it: &&Endpoint| {
                let service = it.service.as_ref();
                service.is_some_and(|service| service.host == host)
            };
            let known = known.iter().filter(of_target);
            let known: Vec<_> = known.map(|it| it.address.ip()).collect();
            match self.addresses(record.target.clone(), &known).await {
                Ok(found) => (record, host, found),
                Err(Error::NoRecords) => (record, host, (Vec::new(), MAX_TTL)),
                Err(Error::Resolver(_)) => (record, host, (known, MIN_TTL)),
            }
        }));
        let (mut endpoints, mut least_ttl) = (Vec::new(), remaining(found.valid_until()));
        for (record, host, (addresses, ttl)) in targets.await {
            least_ttl = least_ttl.min(ttl);
            endpoints.extend(addresses.into_iter().map(|ip| Endpoint {
                address: SocketAddr::new(ip, record.port),
                service: Some(Service {
                    priority: record.priority,
                    weight: record.weight,
                    host: host.clone(),
                }),
            }));
        }
        Answer::new(endpoints, least_ttl)
    }

    async fn addresses(
        &self,
        name: Name,
        known: &[IpAddr],
    ) -> Result<(Vec<IpAddr>, Duration), Error> {
        let _turn = self.turns.acquire().await;
        let sources = self.sources();
        let families = [RecordType::A, RecordType::AAAA];

        // As in libc, a name in the hosts file is never asked of DNS, for either family.
        let listed = families.map(|family| Query::query(name.clone(), family));
        let listed = listed
            .iter()
            .filter_map(|it| sources.hosts.lookup_static_host(it));
        let listed: Vec<_> = listed.flat_map(|it| ips(it.answers())).collect();
        if !listed.is_empty() {
            return Ok((listed, HOSTS_TTL));
        }

        let dns = sources.dns()?;
        let found = dns.lookup_ip(name).await?;
        let (mut addresses, mut ttl) =
            (Vec::from_iter(found.iter()), remaining(found.valid_until()));
        // `lookup_ip` hides the failure of one family, and a lost packet must not remove backends.
        for family in families {
            let of_family = |ip: &&IpAddr| ip.is_ipv4() == (family == RecordType::A);
            if known.iter().any(|ip| of_family(&ip)) && !addresses.iter().any(|ip| of_family(&ip)) {
                match dns.lookup(found.query().name().clone(), family).await {
                    Ok(again) => addresses.extend(ips(again.answers())),
                    Err(error) if error.is_no_records_found() => continue,
                    Err(_) => addresses.extend(known.iter().filter(of_family)),
                }
                ttl = MIN_TTL;
            }
        }
        Ok((addresses, ttl))
    }

    fn sources(&self) -> Rc<Sources> {
        let stamps = SYSTEM_FILES.map(Stamp::of);
        let mut sources = self.sources.borrow_mut();
        sources.take_if(|it| it.stamps != stamps || it.dns.is_err());
        let read = || Sources {
            stamps,
            hosts: Hosts::from_system().unwrap_or_default(),
            dns: client(&self.servers),
        };
        sources.get_or_insert_with(|| Rc::new(read())).clone()
    }
}

impl Sources {
    fn dns(&self) -> Result<&TokioResolver, NetError> {
        self.dns.as_ref().map_err(NetError::clone)
    }
}

fn client(servers: &[SocketAddr]) -> Result<TokioResolver, NetError> {
    let server = |address: &SocketAddr| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        for connection in &mut server.connections {
            connection.port = address.port();
        }
        server
    };
    let (config, mut options) = match servers {
        [] => system_conf::read_system_conf()?,
        _ => {
            let servers = servers.iter().map(server).collect();
            (
                ResolverConfig::from_name_servers(servers),
                Default::default(),
            )
        }
    };
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.use_hosts_file = ResolveHosts::Never;
    // A name is asked for only when its TTL has run out, and a missing one may appear at any time.
    options.cache_size = 0;
    // A large answer comes over one TCP connection, which all lookups share.
    options.max_active_requests = 2 * MAX_LOOKUPS;
    TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
        .with_options(options)
        .build()
}

/// Unlike the strict reading of a name, this one lets `_` stand anywhere in it.
fn parse(name: &str) -> Result<Name, NetError> {
    Ok(Name::from_ascii(name)?)
}

fn ips(records: &[Record]) -> Vec<IpAddr> {
    records.iter().filter_map(|it| it.data.ip_addr()).collect()
}

fn remaining(until: Instant) -> Duration {
    until.saturating_duration_since(Instant::now())
}

#[cfg(test)]
mod tests;

//! What the section that is being read knows of the rest of the file.

use std::net::SocketAddr;

use foldhash::{HashMap, HashSet};

use super::forwarding::{Forwarding, PacketUsers};
use crate::config::reader::Value;
use crate::config::{Config, Listen, PathMatch, Place, PoolId, Protocol};

#[derive(Default)]
pub struct Scope {
    pub(super) pools: Pools,
    pub(super) addresses: Addresses,
    pub(super) has_cluster: bool,
    /// Each `path_regex` of the settings before these.
    pub(super) valid_expressions: HashSet<String>,
    /// The top-level `zone`, which is empty if it was wrong.
    pub(super) zone: Option<String>,
    /// Of the frontend that is being read.
    pub(super) protocol: Protocol,
    pub(super) http3: bool,
    pub(super) forwarding: Forwarding,
    pub(super) verifies_clients: bool,
    /// The places of its routes so far.
    pub(super) route_places: Vec<Place>,
    /// Of the route that is being read: how many groups each `path_regex` has, with group 0.
    pub(super) captures: usize,
    /// Of the pool that is being read.
    pub(super) users: Users,
    pub(super) packet_users: PacketUsers,
    pub(super) in_probe: bool,
    /// If this frontend or pool has no HTTP: the words that follow "means nothing" for its keys.
    pub(in crate::config) without_http: Option<String>,
}

impl Scope {
    pub(in crate::config) fn after(previous: &Config) -> Scope {
        let routes = previous.frontends.iter().flat_map(|it| &it.routes);
        let expressions = (routes.flat_map(|it| &it.conditions.paths)).filter_map(|it| match it {
            PathMatch::Regex(source) => Some(source.clone()),
            _ => None,
        });
        Scope {
            valid_expressions: expressions.collect(),
            ..Scope::default()
        }
    }

    pub(super) fn is_http(&self) -> bool {
        self.without_http.is_none()
    }
}

/// The protocols of the frontends that use a pool.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Users {
    pub http: bool,
    pub tcp: bool,
    pub udp: bool,
}

#[derive(Default)]
pub struct Pools {
    /// Indexed by [`PoolId`].
    all: Vec<(String, Users)>,
    ids: HashMap<String, PoolId>,
    /// How often each is named.
    references: HashMap<PoolId, usize>,
    packet_users: HashMap<PoolId, PacketUsers>,
    /// Some reference named no pool, and may have meant one that now looks unused.
    dangling: bool,
}

impl Pools {
    /// From the file's `pools`. Reports nothing.
    pub fn new(pools: Option<Value>) -> Pools {
        let entries = pools.filter(|all| all.is_table()).and_then(Value::entries);
        let tables = entries.iter().flatten().filter(|entry| entry.is_table());
        let names = tables.map(|table| table.key().to_owned());
        Pools {
            all: names.clone().map(|name| (name, Users::default())).collect(),
            ids: names.zip((0..).map(PoolId)).collect(),
            ..Pools::default()
        }
    }

    /// The pool that a value names.
    pub fn named_by(&mut self, value: Value, user: Protocol) -> Option<PoolId> {
        self.find(&value.string()?, user, value, Value::place)
    }

    /// The pool that a value's key names.
    pub fn named_by_key(&mut self, value: Value, user: Protocol) -> Option<PoolId> {
        self.find(value.key(), user, value, Value::key_place)
    }

    fn find<'v>(
        &mut self,
        name: &str,
        user: Protocol,
        value: Value<'v>,
        place: fn(Value<'v>) -> Place,
    ) -> Option<PoolId> {
        let Some(&id) = self.ids.get(name) else {
            self.dangling = true;
            let help = match &self.all[..] {
                [] => format!("add a `[pools.{name}]` table with its `backends`"),
                all => value.suggest_name(name, all.iter().map(|(name, _)| name.as_str())),
            };
            let error = place(value).error(format!("pool `{name}` is not defined"));
            value.report(error.help(help));
            return None;
        };
        *self.references.entry(id).or_default() += 1;
        let users = &mut self.all[id.0].1;
        match user {
            Protocol::Http => users.http = true,
            Protocol::Tcp => users.tcp = true,
            Protocol::Udp => users.udp = true,
        }
        Some(id)
    }

    pub fn add_packet_user(&mut self, id: PoolId, how: Forwarding, listen: Vec<SocketAddr>) {
        let users = self.packet_users.entry(id).or_default();
        users.frontends.push((how, listen));
    }

    /// Known once every frontend has been read.
    pub fn packet_users_of(&mut self, pool: Value) -> Option<PacketUsers> {
        let id = self.ids.get(pool.key())?;
        let mut users = self.packet_users.remove(id)?;
        users.shared = self.references.get(id) != Some(&users.frontends.len());
        Some(users)
    }

    /// Known once every frontend has been read. Warns of a pool that none uses.
    pub fn users_of(&self, pool: Value) -> Users {
        let users = self.ids.get(pool.key()).map(|id| self.all[id.0].1);
        if users == Some(Users::default()) && !self.dangling {
            let message = format!("no frontend or route uses pool `{}`", pool.key());
            pool.report(pool.key_place().warning(message));
        }
        users.unwrap_or_default()
    }
}

/// The addresses taken so far, by port and by whether it is UDP's.
#[derive(Default)]
pub struct Addresses(HashMap<(u16, bool), Vec<(Listen, Place)>>);

impl Addresses {
    pub fn claim(&mut self, value: Value, udp: bool) -> Option<Listen> {
        if value.is_number() {
            let port = value.integer(0..=u16::MAX)?;
            return value.fail(format!("a port alone is written \":{port}\""));
        }
        let listen: Listen = value.parse("an address to listen on")?;
        if listen.port() == 0 {
            return Some(listen);
        }
        let taken = self.0.entry((listen.port(), udp)).or_default();
        if let Some((other, place)) = taken.iter().find(|(other, _)| other.overlaps(listen)) {
            let message = match *other == listen {
                true => format!("address `{listen}` is used twice"),
                false => format!("address `{listen}` overlaps `{other}`"),
            };
            let error = value.place().error(message);
            value.report(error.related(place, "already listened on here"));
        }
        taken.push((listen, value.place()));
        Some(listen)
    }
}

//! What sections say of each other: the pools that they name, and the addresses that they take.

use foldhash::HashMap;

use crate::config::reader::Value;
use crate::config::{Listen, Place, PoolId, Protocol};

/// The protocols of the frontends that use a pool.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Users {
    pub http: bool,
    pub tcp: bool,
    pub udp: bool,
}

pub struct Pools<'a> {
    sections: &'a [Value<'a>],
    ids: HashMap<&'a str, PoolId>,
    users: Vec<Users>,
    /// Some reference named no pool, and may have meant one that now looks unused.
    dangling: bool,
}

impl<'a> Pools<'a> {
    pub fn new(sections: &'a [Value<'a>]) -> Pools<'a> {
        let names = sections.iter().map(|section| section.key());
        Pools {
            sections,
            ids: names.zip((0..).map(PoolId)).collect(),
            users: vec![Users::default(); sections.len()],
            dangling: false,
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

    pub fn name(&self, id: PoolId) -> &str {
        self.sections[id.0].key()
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
            let help = match self.sections {
                [] => format!("add a `[pools.{name}]` table with its `backends`"),
                sections => value.suggest_name(name, sections.iter().map(|section| section.key())),
            };
            let error = place(value).error(format!("pool `{name}` is not defined"));
            value.report(error.help(help));
            return None;
        };
        let users = &mut self.users[id.0];
        match user {
            Protocol::Http => users.http = true,
            Protocol::Tcp => users.tcp = true,
            Protocol::Udp => users.udp = true,
        }
        Some(id)
    }

    /// Each pool's section, once every frontend has been read. Warns of those that none uses.
    pub fn with_users(&self) -> impl Iterator<Item = (Value<'a>, Users)> {
        let all = (self.sections.iter().copied()).zip(self.users.iter().copied());
        all.inspect(|(section, users)| {
            if *users == Users::default() && !self.dangling {
                let message = format!("no frontend or route uses pool `{}`", section.key());
                section.report(section.key_place().warning(message));
            }
        })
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

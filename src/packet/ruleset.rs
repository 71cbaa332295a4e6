//! Services as a script for `nft -f`, which applies it in one transaction.
//!
//! The script replaces chains and edits the sets that evenkeel fills: `slots`, `usable` and
//! `backends`. It never empties those that the kernel fills: `flows`, `closed`, `sticky` and the
//! counters. `meta priority` holds the packet's [`Tag`] from rule to rule. A lookup that misses, or
//! an `update` of a full set, ends its rule, and the next rule is tried.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::SocketAddr;

use super::service::{Family, NewFlows, SEED, Service, ServiceId, Services, Spread, Tag};

/// How long a TCP flow is kept on its first packet alone, which may be forged or never answered.
const OPENING_SECONDS: u64 = 10;
/// How long `direct` keeps a flow after the client's last packet, once the client has closed it.
const CLOSED_SECONDS: u64 = 60;
/// Closed flows outnumber open ones where connections are short.
const CLOSED_PER_OPEN: usize = 4;
/// How long a set is reported as full after it last turned an entry away.
const FULL_SECONDS: u64 = 5;

const TAG: &str = "meta priority";
const NUMBER: &str = "meta priority & ffff:0";
const TOTALS: [&str; 3] = ["opened", "received", "sent"];

/// The script that turns `old` into `new`. It is empty if they are the same.
pub fn render(table: &str, old: &Services, new: &Services) -> String {
    let mut text = String::new();
    for family in Family::ALL {
        let [old, new] = [old, new].map(|all| {
            let of_family = all.iter().filter(|(id, _)| id.family() == family);
            BTreeMap::from_iter(of_family.map(|(id, service)| (*id, service)))
        });
        let table = format!("{family} {table}");
        if old == new {
            continue;
        }
        text += &format!("add table {table}\n");
        if new.is_empty() {
            text += &format!("delete table {table}\n");
            continue;
        }
        let mut script = Script {
            text: &mut text,
            table,
        };
        for (&id, service) in new.iter().filter(|(id, it)| old.get(id) != Some(it)) {
            script.service(id, old.get(&id).copied(), service);
        }
        script.hooks(family, &old, &new);
        for (&id, service) in old.iter().filter(|(id, _)| !new.contains_key(id)) {
            script.delete_service(id, service);
        }
    }
    text
}

type Listed<'a> = BTreeMap<ServiceId, &'a Service>;

struct Script<'a> {
    text: &'a mut String,
    table: String,
}

impl Script<'_> {
    /// Adds a command, such as `add chain`, on something in the table.
    fn say(&mut self, command: &str, rest: impl Display) {
        *self.text += &format!("{command} {} {rest}\n", self.table);
    }

    fn fill_chain(&mut self, name: &str, rules: &[String]) {
        self.say("flush chain", name);
        for rule in rules {
            self.say("add rule", format!("{name} {rule}"));
        }
    }

    fn elements(&mut self, verb: &str, set: &str, elements: impl Iterator<Item = String>) {
        let elements = Vec::from_iter(elements).join(", ");
        if !elements.is_empty() {
            self.say(
                &format!("{verb} element"),
                format!("{set} {{ {elements} }}"),
            );
        }
    }

    fn service(&mut self, id: ServiceId, old: Option<&Service>, new: &Service) {
        let (sets_now, chains) = (sets(id, new), Rules::new(id, new).chains());
        for (kind, name, definition) in &sets_now {
            self.say(
                &format!("add {kind}"),
                format!("{id}_{name} {{ {definition}; }}"),
            );
        }
        for name in TOTALS {
            self.say("add counter", format!("{id}_{name}"));
        }
        if id.is_nat() && new.new_flows.is_some() {
            let (protocol, idle) = (id.protocol, new.flows.idle_seconds);
            let policy = match id.is_tcp() {
                true => format!("established: {idle}, syn_sent: {OPENING_SECONDS}"),
                false => format!("unreplied: {idle}, replied: {idle}"),
            };
            let body = format!(
                "protocol {protocol}; l3proto {}; policy = {{ {policy} }};",
                id.family()
            );
            self.say("add ct timeout", format!("{protocol}_{idle} {{ {body} }}"));
        }
        for (name, _) in &chains {
            self.say("add chain", format!("{id}_{name}"));
        }
        for (name, rules) in &chains {
            self.fill_chain(&format!("{id}_{name}"), rules);
        }
        for (kind, name, _) in old.into_iter().flat_map(|old| sets(id, old)) {
            if !sets_now.iter().any(|(_, kept, _)| *kept == name) {
                self.say(&format!("delete {kind}"), format!("{id}_{name}"));
            }
        }
        let none = Service::default();
        self.backends(id, old.unwrap_or(&none), new);
        self.slots(
            id,
            old.and_then(|it| it.slots.as_deref()),
            new.slots.as_deref().unwrap_or_default(),
        );
    }

    /// Open flows read `backends` with each packet, so an entry that stays is left alone.
    fn backends(&mut self, id: ServiceId, old: &Service, new: &Service) {
        let set = format!("{id}_usable");
        self.elements(
            "delete",
            &set,
            old.usable.difference(&new.usable).map(Tag::to_string),
        );
        self.elements(
            "add",
            &set,
            new.usable.difference(&old.usable).map(Tag::to_string),
        );

        let target = |at: &SocketAddr| match id.is_nat() {
            true => format!("{} . {}", at.ip(), at.port()),
            false => at.ip().to_string(),
        };
        let [before, after] = [old, new].map(|it| BTreeSet::from_iter(&it.backends));
        let (set, gone) = (format!("{id}_backends"), before.difference(&after));
        self.elements("delete", &set, gone.clone().map(|(tag, _)| tag.to_string()));
        let added = after.difference(&before);
        self.elements(
            "add",
            &set,
            added.map(|(tag, at)| format!("{tag} : {}", target(at))),
        );

        let kept = BTreeSet::from_iter(new.backends.values());
        let removed = gone.filter(|(_, at)| !kept.contains(at));
        for name in TOTALS {
            let keys = removed
                .clone()
                .map(|(tag, at)| match id.is_nat() && name != "opened" {
                    true => target(at),
                    false => tag.number().to_string(),
                });
            // A counter exists only once it has counted, and deleting a missing one is an error.
            self.elements("add", &format!("{id}_{name}"), keys.clone());
            self.elements("delete", &format!("{id}_{name}"), keys);
        }
    }

    /// `nft` takes about 7 µs for an element, so only those that differ are sent.
    fn slots(&mut self, id: ServiceId, old: Option<&[Tag]>, new: &[Tag]) {
        let set = format!("{id}_slots");
        let differing = |these: &[Tag], those: &[Tag]| {
            Vec::from_iter((0..these.len()).filter(|&slot| these.get(slot) != those.get(slot)))
        };
        let old = old.filter(|old| differing(old, new).len() <= new.len() / 2);
        match old {
            Some(old) => self.elements(
                "delete",
                &set,
                differing(old, new).iter().map(usize::to_string),
            ),
            None => self.say("flush map", &set),
        }
        let added = differing(new, old.unwrap_or_default()).into_iter();
        self.elements(
            "add",
            &set,
            added.map(|slot| format!("{slot} : {}", new[slot])),
        );
    }

    /// A mode's hooks exist only while it has a service, as those of `nat` turn conntrack on.
    fn hooks(&mut self, ip: Family, old: &Listed, new: &Listed) {
        let [mut dnat, mut snat, mut direct, mut too_big] = [(); 4].map(|()| Vec::new());
        // A packet from this machine to itself passes both hooks that count.
        let mut count = vec!["ct status dnat iiftype != loopback goto nat_count".to_owned()];
        let mut services = Vec::new();
        for (id, service) in new {
            let (protocol, address, port) = (id.protocol, id.address.ip(), id.address.port());
            let jump = format!("{ip} daddr {address} {protocol} dport {port} jump {id}_in");
            if id.is_nat() {
                let flow = format!(
                    "meta l4proto {protocol} ct original {ip} daddr {address} ct original proto-dst {port}"
                );
                dnat.push(jump);
                services.push(format!("{flow} goto {id}_count"));
                if service.new_flows.as_ref().is_some_and(|it| it.masquerade) {
                    snat.push(format!("ct status dnat {flow} masquerade"));
                }
            } else {
                direct.push(jump);
                too_big.push(format!("{} jump {id}_too_big", quotes_reply_of(*id)));
            }
        }
        let is_too_big = ip.choose(
            "icmp type destination-unreachable icmp code frag-needed",
            "icmpv6 type packet-too-big",
        );
        direct.push(format!("{is_too_big} goto direct_too_big"));
        let count_local = vec!["ct status dnat goto nat_count".to_owned()];
        let hook = |kind, hook, priority: i32| {
            format!("{{ type {kind} hook {hook} priority {priority}; }}")
        };
        // `nat` goes just before other tables' address translation, and `direct` before conntrack.
        let chains = [
            (true, "nat_count", String::new(), services),
            (
                true,
                "nat_prerouting",
                hook("nat", "prerouting", -101),
                dnat.clone(),
            ),
            (true, "nat_output", hook("nat", "output", -101), dnat),
            (
                true,
                "nat_postrouting",
                hook("nat", "postrouting", 99),
                snat,
            ),
            (
                true,
                "nat_count_prerouting",
                hook("filter", "prerouting", -99),
                std::mem::take(&mut count),
            ),
            (
                true,
                "nat_count_output",
                hook("filter", "output", -99),
                count_local,
            ),
            (false, "direct_too_big", String::new(), too_big),
            (
                false,
                "direct_prerouting",
                hook("filter", "prerouting", -299),
                direct,
            ),
        ];
        let has = |services: &Listed, is_nat| services.keys().any(|id| id.is_nat() == is_nat);
        for (is_nat, name, hook, rules) in &chains {
            if has(new, *is_nat) {
                self.say("add chain", format!("{name} {hook}"));
                self.fill_chain(name, rules);
            }
        }
        for (is_nat, name, ..) in chains.iter().rev() {
            if has(old, *is_nat) && !has(new, *is_nat) {
                self.fill_chain(name, &[]);
                self.say("delete chain", name);
            }
        }
    }

    fn delete_service(&mut self, id: ServiceId, service: &Service) {
        let chains = Rules::new(id, service).chains();
        for command in ["flush chain", "delete chain"] {
            for (name, _) in &chains {
                self.say(command, format!("{id}_{name}"));
            }
        }
        for (kind, name, _) in sets(id, service) {
            self.say(&format!("delete {kind}"), format!("{id}_{name}"));
        }
        for name in TOTALS {
            self.say("delete counter", format!("{id}_{name}"));
        }
    }
}

/// A service's sets: whether each is a `set` or a `map`, its name, and its definition.
fn sets(id: ServiceId, service: &Service) -> Vec<(&'static str, &'static str, String)> {
    let address = id.family().choose("ipv4_addr", "ipv6_addr");
    let (target, counted) = match id.is_nat() {
        true => (
            format!("{address} . inet_service"),
            format!("{address} . inet_service"),
        ),
        false => (address.to_owned(), "classid".to_owned()),
    };
    let counters = |key: &str| format!("type {key}; flags dynamic; size 65535");
    let timed = |kind: &str, size: usize| format!("{kind}; flags dynamic, timeout; size {size}");
    let full = || timed("type inet_proto", 16);
    let mut sets = vec![
        ("map", "backends", format!("type classid : {target}")),
        ("set", "usable", "type classid".to_owned()),
        ("map", "slots", format!("typeof numgen inc mod 2 : {TAG}")),
        ("set", "opened", counters("classid")),
        ("set", "received", counters(&counted)),
        ("set", "sent", counters(&counted)),
    ];
    if let Some(sticky) = service.sticky {
        sets.push((
            "map",
            "sticky",
            timed(&format!("type {address} : classid"), sticky.size),
        ));
        sets.push(("set", "sticky_full", full()));
    }
    if !id.is_nat() {
        let halves = id
            .family()
            .choose("@nh,96,16 . @nh,112,16", "@nh,64,32 . @nh,96,32");
        let (kind, size) = (
            format!("typeof @th,0,8 . @th,8,8 . {halves} : {TAG}"),
            service.flows.size,
        );
        sets.push(("map", "flows", timed(&kind, size)));
        sets.push(("map", "closed", timed(&kind, size * CLOSED_PER_OPEN)));
        sets.push(("set", "flows_full", full()));
    }
    sets
}

/// Where a packet has the client's port and address, in bits. They are read as raw numbers, because
/// `nft` has no names for the fields that an ICMP message quotes, and both must fit one map.
#[derive(Clone, Copy)]
struct Client {
    family: Family,
    port: u32,
    header: &'static str,
    address: u32,
}

impl Client {
    /// The packet's source.
    fn sender(family: Family) -> Client {
        Client {
            family,
            port: 0,
            header: "nh",
            address: family.choose(96, 64),
        }
    }

    /// The destination of the reply that an ICMP message quotes.
    fn quoted(family: Family) -> Client {
        Client {
            family,
            port: family.choose(240, 400),
            header: "th",
            address: family.choose(192, 256),
        }
    }

    fn address(self) -> String {
        format!(
            "@{},{},{}",
            self.header,
            self.address,
            self.family.choose(32, 128)
        )
    }

    /// The key of `flows`. Its pieces are ones that `nft` lists as they were written.
    ///
    /// nft 1.0.6 writes a map's value over the end of a key that is longer than 16 bytes. So an IPv6
    /// address stands as two hashes of 32 bits.
    fn key(self) -> String {
        let Client {
            port,
            header,
            address,
            ..
        } = self;
        let hash = |seed| format!("jhash {} mod {} seed {seed}", self.address(), u32::MAX);
        let address = match self.family {
            Family::V4 => format!("@{header},{address},16 . @{header},{},16", address + 16),
            Family::V6 => format!("{} . {}", hash(1), hash(2)),
        };
        format!("@th,{port},8 . @th,{},8 . {address}", port + 8)
    }

    fn hash(self, spread: Spread, slots: usize) -> String {
        let hashed = match spread {
            Spread::AddressHash => self.address(),
            _ => format!("@th,{},16 . {}", self.port, self.address()),
        };
        format!("jhash {hashed} mod {slots} seed {SEED}")
    }
}

/// Matches an ICMP error that quotes a reply of the service, with no IP options or extension headers.
fn quotes_reply_of(id: ServiceId) -> String {
    let (protocol, address, port) = (id.protocol_number(), id.hex_address(), id.address.port());
    let (ip, to) = (id.family(), id.address.ip());
    let quoted = ip.choose(
        format!("@th,64,8 0x45 @th,136,8 {protocol} @th,160,32 0x{address} @th,224,16 {port}"),
        format!("@th,112,8 {protocol} @th,128,128 0x{address} @th,384,16 {port}"),
    );
    format!("{ip} daddr {to} {quoted}")
}

/// One service's chains.
struct Rules<'a> {
    id: ServiceId,
    service: &'a Service,
    ip: Family,
    client: Client,
    slots: usize,
}

impl Rules<'_> {
    fn new(id: ServiceId, service: &Service) -> Rules<'_> {
        Rules {
            id,
            service,
            ip: id.family(),
            client: Client::sender(id.family()),
            slots: service.slots.as_ref().map_or(0, |slots| slots.len()),
        }
    }

    /// Which chains there are depends on the id alone. Packets enter at `in`.
    fn chains(&self) -> Vec<(&'static str, Vec<String>)> {
        let live = |rules: fn(&Self, &NewFlows) -> Vec<String>| {
            let new_flows = self.service.new_flows.as_ref();
            new_flows.map_or_else(Vec::new, |it| rules(self, it))
        };
        let mut chains = vec![("admit", live(Self::admit)), ("pick", live(Self::pick))];
        if self.id.is_nat() {
            chains.extend([
                ("in", live(Self::translate)),
                ("count", self.count_replies_too()),
            ]);
            return chains;
        }
        chains.extend([
            ("start", live(Self::start)),
            ("send", self.send()),
            ("too_big", self.too_big()),
        ]);
        if self.id.is_tcp() {
            chains.extend(self.follow_tcp());
            chains.push(("missing", live(Self::missing)));
        } else {
            let known = self.follow("flows", self.service.flows.idle_seconds);
            chains.push((
                "in",
                vec![
                    known,
                    self.delete("flows"),
                    format!("goto {}_start", self.id),
                ],
            ));
            // Never run. A rule that uses conntrack makes the kernel reassemble fragments.
            chains.push(("reassemble", vec!["ct state invalid".into()]));
        }
        chains
    }

    /// Returns only if the client may come in, and some backend is usable.
    fn admit(&self, new: &NewFlows) -> Vec<String> {
        let mut rules = Vec::from_iter(new.allow.as_ref().map(|networks| {
            match Vec::from_iter(networks.iter().map(ToString::to_string)).join(", ") {
                none if none.is_empty() => "drop".into(),
                allowed => format!("{} saddr != {{ {allowed} }} drop", self.ip),
            }
        }));
        if self.slots == 0 {
            rules.push(String::from(match (new.awaits_probe, self.id.is_tcp()) {
                (true, _) => "drop",
                (false, true) => "reject with tcp reset",
                (false, false) => "reject",
            }));
        }
        rules
    }

    /// Tags the first packet of a flow.
    fn pick(&self, new: &NewFlows) -> Vec<String> {
        let (id, slots) = (self.id, self.slots.max(1));
        let choose = match new.spread {
            Spread::RoundRobin => format!("{TAG} set numgen inc mod {slots} map @{id}_slots"),
            Spread::Random => format!("{TAG} set numgen random mod {slots} map @{id}_slots"),
            spread => self.tag_by_hash(self.client, spread),
        };
        let Some(sticky) = self.service.sticky else {
            return vec![choose];
        };
        let (client, idle) = (format!("{} saddr", self.ip), sticky.idle_seconds);
        let remember = format!("update @{id}_sticky {{ {client} timeout {idle}s : {TAG} }} return");
        vec![
            format!("{TAG} set {client} map @{id}_sticky {TAG} @{id}_usable {remember}"),
            format!("delete @{id}_sticky {{ {client} : {TAG} }}"),
            format!("{choose} {remember}"),
            self.note_full("sticky"),
        ]
    }

    fn tag_by_hash(&self, client: Client, spread: Spread) -> String {
        format!(
            "{TAG} set {} map @{}_slots",
            client.hash(spread, self.slots.max(1)),
            self.id
        )
    }

    fn note_full(&self, set: &str) -> String {
        format!(
            "update @{}_{set}_full {{ meta l4proto timeout {FULL_SECONDS}s }}",
            self.id
        )
    }

    /// Counts for the service, and for the backend that `key` gives.
    fn count(&self, name: &str, key: &str) -> String {
        format!(
            "counter name {0}_{name} update @{0}_{name} {{ {key} counter }}",
            self.id
        )
    }

    /// `nat`. Only a packet that conntrack does not know comes here.
    fn translate(&self, _: &NewFlows) -> Vec<String> {
        let (id, protocol, idle) = (self.id, self.id.protocol, self.service.flows.idle_seconds);
        // This machine serves such a packet if it was proxying the connection, and else resets it.
        let mid_flow = id
            .is_tcp()
            .then(|| "tcp flags & (syn | ack) != syn return".into());
        let new_flow = [
            format!("jump {id}_admit"),
            format!("jump {id}_pick"),
            format!("ct timeout set \"{protocol}_{idle}\""),
            self.count("opened", NUMBER),
            format!("meta l4proto {protocol} dnat to {TAG} map @{id}_backends"),
            "drop".into(),
        ];
        mid_flow.into_iter().chain(new_flow).collect()
    }

    fn count_replies_too(&self) -> Vec<String> {
        let backend = format!("ct reply {} saddr . ct reply proto-src", self.ip);
        let count = |(direction, name)| {
            let (protocol, count) = (self.id.protocol, self.count(name, &backend));
            format!("ct direction {direction} meta l4proto {protocol} {count}")
        };
        [("original", "received"), ("reply", "sent")]
            .map(count)
            .into()
    }

    fn look_up(&self, set: &str) -> String {
        format!("{TAG} set {} map @{}_{set}", self.client.key(), self.id)
    }

    fn record(&self, set: &str, seconds: u64) -> String {
        format!(
            "update @{}_{set} {{ {} timeout {seconds}s : {TAG} }}",
            self.id,
            self.client.key()
        )
    }

    fn delete(&self, set: &str) -> String {
        format!(
            "delete @{}_{set} {{ {} : {TAG} }}",
            self.id,
            self.client.key()
        )
    }

    /// Sends a packet whose flow is in `set`, and keeps the flow for longer.
    fn follow(&self, set: &str, seconds: u64) -> String {
        format!(
            "{} {} jump {}_send",
            self.look_up(set),
            self.record(set, seconds),
            self.id
        )
    }

    /// `direct`. The kernel sends a copy to the backend's link address, which it resolves and keeps
    /// current. The chain returns only if the tag is void.
    fn send(&self) -> Vec<String> {
        let (id, count) = (self.id, self.count("received", NUMBER));
        vec![format!("dup to {TAG} map @{id}_backends {count} drop")]
    }

    /// A flow that finds the table full goes by the hash, as its later packets will.
    fn start(&self, new: &NewFlows) -> Vec<String> {
        let id = self.id;
        let seconds = if id.is_tcp() {
            OPENING_SECONDS
        } else {
            self.service.flows.idle_seconds
        };
        let opened = self.count("opened", NUMBER);
        vec![
            format!("jump {id}_admit"),
            format!("jump {id}_pick"),
            format!("{} {opened} jump {id}_send", self.record("flows", seconds)),
            self.note_full("flows"),
            format!(
                "{} {opened} jump {id}_send",
                self.tag_by_hash(self.client, new.spread)
            ),
            "drop".into(),
        ]
    }

    fn follow_tcp(&self) -> [(&'static str, Vec<String>); 4] {
        let (id, known) = (self.id, self.look_up("flows"));
        let ends = "tcp flags & (fin | rst) != 0";
        let packets = vec![
            format!("tcp flags & (syn | ack) == syn goto {id}_syn"),
            format!("{ends} {known} {} jump {id}_close", self.delete("flows")),
            self.follow("flows", self.service.flows.idle_seconds),
            self.follow("closed", CLOSED_SECONDS),
            // Still here and known, so `close_on_down` has cut it.
            format!("{known} {} reject with tcp reset", self.delete("flows")),
            format!("goto {id}_missing"),
        ];
        // A SYN that is sent again must reach the backend that may have answered the first.
        let by_chance = self
            .service
            .new_flows
            .iter()
            .filter(|it| !it.spread.is_hash());
        let repeated = by_chance.map(|_| format!("{known} {TAG} @{id}_usable jump {id}_send"));
        let fresh = [
            self.delete("flows"),
            self.delete("closed"),
            format!("goto {id}_start"),
        ];
        let close = vec![
            self.record("closed", CLOSED_SECONDS),
            format!("goto {id}_send"),
        ];
        let adopt = vec![
            format!("{ends} goto {id}_close"),
            self.record("flows", OPENING_SECONDS),
            format!("goto {id}_send"),
        ];
        [
            ("in", packets),
            ("syn", repeated.chain(fresh).collect()),
            ("close", close),
            ("adopt", adopt),
        ]
    }

    /// A connection that began on another instance, or whose entry has expired.
    fn missing(&self, new: &NewFlows) -> Vec<String> {
        let id = self.id;
        vec![
            // This machine was proxying it before a reload.
            "socket wildcard 0 return".into(),
            format!("jump {id}_admit"),
            format!(
                "{} jump {id}_adopt",
                self.tag_by_hash(self.client, new.spread)
            ),
            "drop".into(),
        ]
    }

    fn too_big(&self) -> Vec<String> {
        let (id, client) = (self.id, Client::quoted(self.ip));
        let known =
            ["flows", "closed"].map(|set| format!("{TAG} set {} map @{id}_{set}", client.key()));
        let hashed = (self.service.new_flows.iter()).map(|it| self.tag_by_hash(client, it.spread));
        let tags = known.into_iter().chain(hashed);
        tags.map(|tag| format!("{tag} jump {id}_send")).collect()
    }
}

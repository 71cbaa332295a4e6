//! One service's sets and chains.
//!
//! `meta priority` holds the packet's tag from rule to rule. A lookup that misses, or an `update` of
//! a full set, ends its rule, and the next rule is tried.
//!
//! A jump costs a packet as much as a lookup does, so the rules that most packets meet have none.

use std::collections::BTreeSet;

use super::client::Client;
use crate::packet::service::{
    CLOSED_SECONDS, Family, Layer, NewFlows, Service, ServiceId, Spread, Tag,
};

/// How long a TCP flow is kept on its first packet alone, which may be forged or never answered.
pub const OPENING_SECONDS: u64 = 10;
/// Closed flows outnumber open ones where connections are short.
const CLOSED_PER_OPEN: usize = 4;
/// How long a set is reported as full after it last turned an entry away.
const FULL_SECONDS: u64 = 5;

/// With a size, the kernel makes a table that never grows, and fills it three times as fast.
const MOST_SLOTS: usize = 16_384;

const TAG: &str = "meta priority";
const NUMBER: &str = "meta priority & ffff:0";
const ENDS: &str = "tcp flags & (fin | rst) != 0";

/// A service's sets: whether each is a `set` or a `map`, its name, and its definition.
///
/// The kernel refuses other types or flags under a name that it has, so to change them would keep a
/// process from adopting an older one's table.
pub fn sets(id: ServiceId, service: &Service) -> Vec<(&'static str, &'static str, String)> {
    let address = id.family().choose("ipv4_addr", "ipv6_addr");
    let (backends, counted) = match id.is_nat() {
        true => (
            format!("type classid : {address} . inet_service"),
            format!("{address} . inet_service"),
        ),
        // Each packet looks in it, which is quicker in a table that never grows.
        false => (
            format!("type classid : {address}; size {}", Tag::NUMBERS),
            "classid".to_owned(),
        ),
    };
    let counters = |key: &str| format!("type {key}; flags dynamic; size 65535");
    let timed = |kind: &str, size: usize| format!("{kind}; flags dynamic, timeout; size {size}");
    let full = || timed("type inet_proto", 16);
    let mut sets = vec![
        ("map", "backends", backends),
        ("set", "usable", "type classid".to_owned()),
        (
            "map",
            "slots",
            format!("typeof numgen inc mod 2 : {TAG}; size {MOST_SLOTS}"),
        ),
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
    if id.layer() == Layer::Ingress {
        sets.push(("map", "links", "type classid : iface_index".to_owned()));
    }
    sets
}

/// One service's chains.
pub struct Rules<'a> {
    id: ServiceId,
    service: &'a Service,
    ip: Family,
    client: Client,
    slots: usize,
}

impl Rules<'_> {
    pub fn new(id: ServiceId, service: &Service) -> Rules<'_> {
        Rules {
            id,
            service,
            ip: id.family(),
            client: Client::sender(id.family()),
            slots: service.slots.as_ref().map_or(0, |slots| slots.len()),
        }
    }

    /// Which chains there are depends on the id alone. Packets enter at `in`.
    pub fn chains(&self) -> Vec<(&'static str, Vec<String>)> {
        let live = |rules: fn(&Self, &NewFlows) -> Vec<String>| {
            let new_flows = self.service.new_flows.as_ref();
            new_flows.map_or_else(Vec::new, |it| rules(self, it))
        };
        let mut chains = vec![("recall", live(Self::recall))];
        if self.id.is_nat() {
            let received = format!(
                "meta l4proto {} {}",
                self.id.protocol,
                self.count_received()
            );
            chains.extend([
                ("in", live(Self::translate)),
                ("out", live(Self::leave)),
                ("received", vec![received]),
                ("sent", vec![self.count_sent()]),
            ]);
            return chains;
        }
        chains.push(("too_big", self.too_big()));
        if self.id.is_tcp() {
            chains.extend([
                ("in", self.follow_tcp()),
                ("syn", [self.forget(), live(Self::start)].concat()),
                ("close", self.close()),
                ("missing", live(Self::missing)),
                ("adopt", self.adopt()),
            ]);
        } else {
            let known = self.follow("flows", self.service.flows.idle_seconds);
            chains.push((
                "in",
                [vec![known, self.delete("flows")], live(Self::start)].concat(),
            ));
            // Never run. A rule that uses conntrack makes the kernel reassemble fragments.
            chains.push(("reassemble", vec!["ct state invalid".into()]));
        }
        chains
    }

    /// Passes a packet only if its client may come in, and some backend is usable.
    fn admit(&self, new: &NewFlows) -> Vec<String> {
        let mut rules = Vec::from_iter(new.allow.as_ref().map(|networks| {
            match Vec::from_iter(networks.iter().map(ToString::to_string)).join(", ") {
                none if none.is_empty() => "drop".into(),
                allowed => format!("{} saddr != {{ {allowed} }} drop", self.ip),
            }
        }));
        if self.slots == 0 {
            let refuse = match (new.awaits_probe, self.id.is_tcp()) {
                (true, _) => "drop",
                (false, true) => "reject with tcp reset",
                (false, false) => "reject",
            };
            // Drained backends may keep their sticky clients.
            if self.service.sticky.is_some() && !self.service.usable.is_empty() {
                let (id, ip) = (self.id, self.ip);
                rules.extend([
                    format!("{TAG} set none"),
                    format!("{TAG} set {ip} saddr map @{id}_sticky"),
                    format!("{TAG} != @{id}_usable {refuse}"),
                ]);
            } else {
                rules.push(refuse.into());
            }
        }
        rules
    }

    /// Admits the first packet of a flow, and tags it.
    fn pick(&self, new: &NewFlows) -> Vec<String> {
        let mut rules = self.admit(new);
        rules.push(match self.service.sticky {
            Some(_) => format!("jump {}_recall", self.id),
            None => self.choose(new),
        });
        rules
    }

    fn choose(&self, new: &NewFlows) -> String {
        let (id, slots) = (self.id, self.slots.max(1));
        match new.spread {
            Spread::RoundRobin => format!("{TAG} set numgen inc mod {slots} map @{id}_slots"),
            Spread::Random => format!("{TAG} set numgen random mod {slots} map @{id}_slots"),
            spread => self.tag_by_hash(self.client, spread),
        }
    }

    /// Tags a packet by its client's sticky entry, or makes one.
    fn recall(&self, new: &NewFlows) -> Vec<String> {
        let Some(sticky) = self.service.sticky else {
            return Vec::new();
        };
        let (id, choose) = (self.id, self.choose(new));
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

    /// Counts for the backend that `key` gives, and for the service. With no such backend, the rule ends.
    fn count(&self, name: &str, key: &str) -> String {
        format!("{key} @{0}_{name} counter name {0}_{name}", self.id)
    }

    /// `nat`. Only a packet that conntrack does not know comes here.
    fn translate(&self, new: &NewFlows) -> Vec<String> {
        let (id, protocol, idle) = (self.id, self.id.protocol, self.service.flows.idle_seconds);
        // This machine serves such a packet if it was proxying the connection, and else resets it.
        let mid_flow = id
            .is_tcp()
            .then(|| "tcp flags & (syn | ack) != syn return".into());
        let new_flow = [
            format!("ct timeout set \"{protocol}_{idle}\""),
            self.count("opened", NUMBER),
            format!("meta l4proto {protocol} dnat to {TAG} map @{id}_backends"),
            "drop".into(),
        ];
        mid_flow
            .into_iter()
            .chain(self.pick(new))
            .chain(new_flow)
            .collect()
    }

    /// `nat`. The same packet on its way out. It had no backend yet when it came in, so it is counted here.
    fn leave(&self, new: &NewFlows) -> Vec<String> {
        let backend = format!("{} daddr . {} dport", self.ip, self.id.protocol);
        let masquerade = new.masquerade.then(|| "ct status dnat masquerade".into());
        [self.count("received", &backend)]
            .into_iter()
            .chain(masquerade)
            .collect()
    }

    /// `nat`. For a packet that is addressed to the service, and not translated yet.
    pub fn count_received(&self) -> String {
        let backend = format!("ct reply {} saddr . ct reply proto-src", self.ip);
        self.count("received", &backend) + " accept"
    }

    /// `nat`. For a packet of one of the service's flows, which is not translated yet.
    pub fn count_sent(&self) -> String {
        let backend = format!("{} saddr . {} sport", self.ip, self.id.protocol);
        // `nft` lists the rule without this match, and needs the one before it to read the rule back.
        format!(
            "meta l4proto {} {} accept",
            self.id.protocol,
            self.count("sent", &backend)
        )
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

    /// An entry is made with its longest timeout, or `nft` could not read back what it lists.
    fn record_new(&self) -> String {
        let idle = self.service.flows.idle_seconds;
        match self.id.is_tcp() {
            true => [idle, idle.min(OPENING_SECONDS)]
                .map(|it| self.record("flows", it))
                .join(" "),
            false => self.record("flows", idle),
        }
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
            "{} {} {}",
            self.look_up(set),
            self.record(set, seconds),
            self.send()
        )
    }

    /// `direct`. The kernel sends the packet to the backend's link address, which it resolves and keeps
    /// current. If the tag is void, the next rule is tried.
    fn send(&self) -> String {
        let (id, ip, count) = (self.id, self.ip, self.count("received", NUMBER));
        let backend = format!("{TAG} map @{id}_backends");
        let links = BTreeSet::from_iter(self.service.links.values());
        match (id.layer(), Vec::from_iter(links).as_slice()) {
            (Layer::Ip(_), _) => format!("dup to {backend} {count} drop"),
            (Layer::Ingress, [only]) => format!("{count} fwd {ip} to {backend} device {only}"),
            (Layer::Ingress, _) => {
                format!("{count} fwd {ip} to {backend} device {TAG} map @{id}_links")
            }
        }
    }

    /// A flow that finds the table full goes by the hash, as its later packets will.
    fn start(&self, new: &NewFlows) -> Vec<String> {
        let (opened, send) = (self.count("opened", NUMBER), self.send());
        let rules = vec![
            format!("{} {opened} {send}", self.record_new()),
            self.note_full("flows"),
            format!(
                "{} {opened} {send}",
                self.tag_by_hash(self.client, new.spread)
            ),
            "drop".into(),
        ];
        [self.pick(new), rules].concat()
    }

    /// `direct`. All that a packet in the middle of a known TCP connection needs.
    pub fn follow_open(&self) -> String {
        let follow = self.follow("flows", self.service.flows.idle_seconds);
        format!("tcp flags & (syn | fin | rst) == 0 {follow}")
    }

    fn follow_tcp(&self) -> Vec<String> {
        let (id, known) = (self.id, self.look_up("flows"));
        vec![
            format!("tcp flags & (syn | ack) == syn goto {id}_syn"),
            self.follow_open(),
            "tcp flags & syn != 0 drop".into(),
            format!("{ENDS} {known} {} jump {id}_close", self.delete("flows")),
            self.follow("closed", CLOSED_SECONDS),
            // Its tag is void, so `close_on_down` has cut it.
            format!("{known} {} reject with tcp reset", self.delete("flows")),
            format!("goto {id}_missing"),
        ]
    }

    /// Forgets the last flow from a SYN's port. Where the choice is not a hash, a SYN that is sent
    /// again is first passed to the backend that may have answered it.
    fn forget(&self) -> Vec<String> {
        let (id, known) = (self.id, self.look_up("flows"));
        let by_chance = (self.service.new_flows.iter()).filter(|it| !it.spread.is_hash());
        let repeated = by_chance.map(|_| format!("{known} {TAG} @{id}_usable {}", self.send()));
        repeated
            .chain(["flows", "closed"].map(|set| self.delete(set)))
            .collect()
    }

    fn close(&self) -> Vec<String> {
        vec![self.record("closed", CLOSED_SECONDS), self.send()]
    }

    /// A connection that began on another instance, or whose entry has expired.
    fn missing(&self, new: &NewFlows) -> Vec<String> {
        let hashed = self.tag_by_hash(self.client, new.spread);
        let rules = vec![format!("{hashed} jump {}_adopt", self.id), "drop".into()];
        [self.admit(new), rules].concat()
    }

    fn adopt(&self) -> Vec<String> {
        vec![
            format!("{ENDS} goto {}_close", self.id),
            self.record_new(),
            self.send(),
        ]
    }

    fn too_big(&self) -> Vec<String> {
        let (id, client) = (self.id, Client::quoted(self.ip));
        let known =
            ["flows", "closed"].map(|set| format!("{TAG} set {} map @{id}_{set}", client.key()));
        let hashed = (self.service.new_flows.iter()).map(|it| self.tag_by_hash(client, it.spread));
        let tags = known.into_iter().chain(hashed);
        tags.map(|tag| format!("{tag} {}", self.send())).collect()
    }
}

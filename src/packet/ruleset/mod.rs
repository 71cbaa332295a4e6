//! Services as a script for `nft -f`, which applies it in one transaction.
//!
//! The script replaces chains and edits the sets that evenkeel fills: `slots`, `usable` and
//! `backends`. It never empties those that the kernel fills: `flows`, `closed`, `sticky` and the
//! counters.

mod client;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::SocketAddr;

use super::service::{COUNTERS, Family, Layer, Service, ServiceId, Services, Tag};
use client::quotes_reply_of;
use rules::{OPENING_SECONDS, Rules, sets};

/// The script that turns `old` into `new`. It is empty if they are the same.
pub fn render(table: &str, old: &Services, new: &Services) -> String {
    let mut text = String::new();
    for layer in Layer::ALL {
        let [old, new] = [old, new].map(|all| {
            let here = all.iter().filter(|(id, _)| id.layer() == layer);
            BTreeMap::from_iter(here.map(|(id, service)| (*id, service)))
        });
        let table = format!("{layer} {table}");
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
        match layer {
            Layer::Ip(_) => script.hooks(&old, &new),
            Layer::Ingress => script.ingress_hooks(&new),
        }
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
        for name in COUNTERS {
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

        let [before, after] = [old, new].map(|it| BTreeSet::from_iter(&it.links));
        let set = format!("{id}_links");
        self.elements(
            "delete",
            &set,
            before.difference(&after).map(|(tag, _)| tag.to_string()),
        );
        self.elements(
            "add",
            &set,
            after
                .difference(&before)
                .map(|(tag, link)| format!("{tag} : {link}")),
        );

        let kept = BTreeSet::from_iter(new.backends.values());
        let removed = gone.filter(|(_, at)| !kept.contains(at));
        for name in COUNTERS {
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

    /// The chain of an interface that has gone is left to the kernel.
    fn ingress_hooks(&mut self, services: &Listed) {
        let (direct, too_big) = direct_dispatch(services);
        for (name, rules) in [("direct_too_big", too_big), ("direct", direct)] {
            self.say("add chain", name);
            self.fill_chain(name, &rules);
        }
        // A tagged frame comes again, on its VLAN's interface. A switch floods frames for other machines.
        let rules = [
            "ether type { 8021q, 8021ad } accept",
            "meta pkttype host goto direct",
        ]
        .map(String::from);
        for (index, name) in services.values().take(1).flat_map(|it| &it.interfaces) {
            let hook = format!("type filter hook ingress device \"{name}\" priority 100;");
            self.say("add chain", format!("ingress_{index} {{ {hook} }}"));
            self.fill_chain(&format!("ingress_{index}"), &rules);
        }
    }

    /// A mode's hooks exist only while it has a service, as those of `nat` turn conntrack on.
    fn hooks(&mut self, old: &Listed, new: &Listed) {
        let [mut dnat, mut snat] = [(); 2].map(|()| Vec::new());
        // A packet from this machine to itself passes both hooks that count.
        let count = vec!["ct status dnat iiftype != loopback goto nat_count".to_owned()];
        let mut services = Vec::new();
        for (id, service) in new.iter().filter(|(id, _)| id.is_nat()) {
            let (ip, protocol, address, port) =
                (id.family(), id.protocol, id.address.ip(), id.address.port());
            let flow = format!(
                "meta l4proto {protocol} ct original {ip} daddr {address} ct original proto-dst {port}"
            );
            dnat.push(enter(*id));
            services.push(format!("{flow} goto {id}_count"));
            if service.new_flows.as_ref().is_some_and(|it| it.masquerade) {
                snat.push(format!("ct status dnat {flow} masquerade"));
            }
        }
        let (direct, too_big) = direct_dispatch(new);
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
                count,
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
        for name in COUNTERS {
            self.say("delete counter", format!("{id}_{name}"));
        }
    }
}

fn enter(id: ServiceId) -> String {
    let (ip, protocol, address, port) =
        (id.family(), id.protocol, id.address.ip(), id.address.port());
    format!("{ip} daddr {address} {protocol} dport {port} jump {id}_in")
}

/// The rules that find a packet's `direct` service, and those of `direct_too_big`.
fn direct_dispatch(services: &Listed) -> (Vec<String>, Vec<String>) {
    let ids = services.keys().copied().filter(|id| !id.is_nat());
    let families = Family::ALL
        .into_iter()
        .filter(|&it| ids.clone().any(|id| id.family() == it));
    let icmp = families.map(|family| {
        let is_too_big = family.choose(
            "icmp type destination-unreachable icmp code frag-needed",
            "icmpv6 type packet-too-big",
        );
        format!("{is_too_big} goto direct_too_big")
    });
    let too_big = ids
        .clone()
        .map(|id| format!("{} jump {id}_too_big", quotes_reply_of(id)));
    (
        ids.clone().map(enter).chain(icmp).collect(),
        too_big.collect(),
    )
}

#[cfg(test)]
mod tests;

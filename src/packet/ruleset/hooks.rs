//! What all services share: the chains that take packets from the kernel's hooks, and find their service.

use std::collections::BTreeMap;

use super::Listed;
use super::client::quotes_reply_of;
use super::rules::Rules;
use crate::packet::service::{Family, Layer, ServiceId};

/// Up to this many services are tried in turn, with no jump. More are looked up in a map, which
/// costs the same for any number.
const FEW: usize = 8;

#[derive(Default, PartialEq)]
pub struct Hooks {
    /// By name.
    pub maps: BTreeMap<String, VerdictMap>,
    /// Each comes after those that it leads to.
    pub chains: Vec<Chain>,
}

#[derive(PartialEq)]
pub struct VerdictMap {
    pub key_type: &'static str,
    pub elements: Vec<String>,
}

#[derive(PartialEq)]
pub struct Chain {
    pub name: String,
    /// Empty if only other chains lead to it.
    pub hook: String,
    pub rules: Vec<String>,
}

impl Hooks {
    /// A mode has chains only while it has a service, as those of `nat` turn conntrack on.
    pub fn new(layer: Layer, services: &Listed) -> Hooks {
        let (nat, direct): (Listed, Listed) = services.iter().partition(|(id, _)| id.is_nat());
        let mut hooks = Hooks::default();
        if !nat.is_empty() {
            hooks.add_nat(&nat);
        }
        if !direct.is_empty() {
            hooks.add_direct(layer, &direct);
        }
        hooks
    }

    fn add_chain(&mut self, name: &str, hook: Option<(&str, &str, i32)>, rules: Vec<String>) {
        let hook = hook.map(|(kind, at, priority)| {
            format!("{{ type {kind} hook {at} priority {priority}; }}")
        });
        self.chains.push(Chain {
            name: name.into(),
            hook: hook.unwrap_or_default(),
            rules,
        });
    }

    /// Packets are counted after conntrack, and translated just before other tables would.
    fn add_nat(&mut self, services: &Listed) {
        let rules = |id| Rules::new(id, services[&id]);
        let count = [
            self.dispatch(
                services,
                By::Packet,
                "received",
                Some(&|id| rules(id).count_received()),
            ),
            self.dispatch(
                services,
                By::Flow,
                "sent",
                Some(&|id| rules(id).count_sent()),
            ),
        ]
        .concat();
        // A segment that is far outside its window is not translated. Whoever got it as it is would
        // answer with a reset, and so end a sound connection.
        let invalid = services.keys().filter(|id| id.is_tcp()).flat_map(|&id| {
            let from_backend = format!("{} saddr . tcp sport @{id}_sent drop", id.family());
            [format!("{} drop", By::Packet.condition(id)), from_backend]
        });
        let screen = [
            count.clone(),
            vec!["ct state invalid goto nat_invalid".into()],
        ]
        .concat();
        let enter = self.dispatch(services, By::Packet, "in", None);
        let leave = self.dispatch(services, By::Flow, "out", None);
        self.add_chain("nat_invalid", None, invalid.collect());
        self.add_chain("nat_arrival", Some(("filter", "prerouting", -102)), screen);
        self.add_chain("nat_local", Some(("filter", "output", -102)), count);
        self.add_chain(
            "nat_prerouting",
            Some(("nat", "prerouting", -101)),
            enter.clone(),
        );
        self.add_chain("nat_output", Some(("nat", "output", -101)), enter);
        self.add_chain("nat_postrouting", Some(("nat", "postrouting", 99)), leave);
    }

    fn add_direct(&mut self, layer: Layer, services: &Listed) {
        let too_big =
            (services.keys()).map(|&id| format!("{} jump {id}_too_big", quotes_reply_of(id)));
        self.add_chain("direct_too_big", None, too_big.collect());
        let mut enter = self.dispatch(services, By::Packet, "in", None);
        for family in Family::ALL {
            let is_too_big = family.choose(
                "icmp type destination-unreachable icmp code frag-needed",
                "icmpv6 type packet-too-big",
            );
            let is_used = services.keys().any(|id| id.family() == family);
            enter.extend(is_used.then(|| format!("{is_too_big} goto direct_too_big")));
        }
        if layer != Layer::Ingress {
            // After fragments are reassembled, and before conntrack.
            return self.add_chain(
                "direct_prerouting",
                Some(("filter", "prerouting", -299)),
                enter,
            );
        }
        self.add_chain("direct", None, enter);

        // A tagged frame comes again, on its VLAN's interface. A switch floods frames for other machines.
        let shortcuts = services
            .iter()
            .filter(|_| services.len() <= FEW)
            .map(|(&id, service)| {
                let (condition, rule) = (
                    By::Packet.condition(id),
                    Rules::new(id, service).follow_open(),
                );
                format!(
                    "ether type {} {condition} meta pkttype host {rule}",
                    id.family()
                )
            });
        let others = [
            "ether type { 8021q, 8021ad } accept",
            "meta pkttype host goto direct",
        ];
        let rules = Vec::from_iter(shortcuts.chain(others.map(String::from)));
        for (index, name) in services.values().take(1).flat_map(|it| &it.interfaces) {
            let hook = format!("ingress device \"{name}\"");
            self.add_chain(
                &format!("ingress_{index}"),
                Some(("filter", &hook, 100)),
                rules.clone(),
            );
        }
    }

    /// The rules that take a packet to its service's chain `name`, or that do what `inline` gives.
    fn dispatch(
        &mut self,
        services: &Listed,
        by: By,
        name: &str,
        inline: Option<&dyn Fn(ServiceId) -> String>,
    ) -> Vec<String> {
        let jump = |id| format!("jump {id}_{name}");
        if services.len() <= FEW {
            let rule =
                |&id: &ServiceId| format!("{} {}", by.condition(id), inline.unwrap_or(&jump)(id));
            return services.keys().map(rule).collect();
        }
        let mut rules = Vec::new();
        for &id in services.keys() {
            let (ip, [given, address, port]) = (id.family(), by.fields(id));
            let map = format!("{}_{ip}_{}_{name}", id.forwarding, id.protocol);
            let map = self.maps.entry(map).or_insert_with_key(|map| {
                rules.push(format!("{given}{address} . {port} vmap @{map}"));
                VerdictMap {
                    key_type: ip.choose("ipv4_addr . inet_service", "ipv6_addr . inet_service"),
                    elements: Vec::new(),
                }
            });
            (map.elements).push(format!(
                "{} . {} : {}",
                id.address.ip(),
                id.address.port(),
                jump(id)
            ));
        }
        rules
    }
}

/// Where the service's address is read.
#[derive(Clone, Copy)]
enum By {
    Packet,
    /// In conntrack, so it finds the replies too.
    Flow,
}

impl By {
    /// What must hold for the two fields to be read, and those fields: an address and a port.
    fn fields(self, id: ServiceId) -> [String; 3] {
        let (ip, protocol) = (id.family(), id.protocol);
        match self {
            By::Packet => [
                // Cheaper than the `meta l4proto` that a port implies, which IPv6 needs.
                ip.choose(format!("ip protocol {protocol} "), String::new()),
                format!("{ip} daddr"),
                format!("{protocol} dport"),
            ],
            By::Flow => [
                format!("meta l4proto {protocol} "),
                format!("ct original {ip} daddr"),
                "ct original proto-dst".into(),
            ],
        }
    }

    fn condition(self, id: ServiceId) -> String {
        let [given, address, port] = self.fields(id);
        format!(
            "{given}{address} {} {port} {}",
            id.address.ip(),
            id.address.port()
        )
    }
}

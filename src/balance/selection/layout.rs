//! What a reload fixes about a pool: its settings, its members, and the ways to look them up.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::ring::Ring;
use crate::balance::backend::member::{Member, NameHash};
use crate::balance::cookie::Token;
use crate::balance::request::KeyValue;
use crate::config::{self, Algorithm, Key, StickyBy};

/// A backend's index is its place in `members`.
pub struct Layout {
    pub settings: Arc<config::Pool>,
    pub members: Vec<Arc<Member>>,
    pub by_name: HashMap<NameHash, usize>,
    /// The greatest configured weight.
    pub heaviest: u32,
    /// What the settings say, at hand for each request.
    pub is_keyed: bool,
    pub is_sharded: bool,
    pub ring: Option<Ring>,
    /// From a hashed key to the members that its pin or its range names, which may be none.
    pub named_owners: HashMap<u64, Arc<[usize]>>,
    /// Each member's cookie, if the pool issues one.
    pub tokens: Vec<Token>,
    pub by_token: HashMap<Token, usize>,
}

impl Layout {
    /// Of members with one name, the first counts. What has not changed is shared with `old`.
    pub fn new(settings: Arc<config::Pool>, listed: Vec<Member>, old: Option<&Layout>) -> Layout {
        let mut by_name = HashMap::with_capacity(listed.len());
        let mut members = Vec::with_capacity(listed.len());
        for mut member in listed {
            member.weight = member.weight.clamp(1, config::Backend::MAX_WEIGHT);
            let name = NameHash::of(&member.name);
            by_name.entry(name).or_insert_with(|| {
                let namesake = old.and_then(|old| Some(&old.members[*old.by_name.get(&name)?]));
                let same = namesake.filter(|it| ***it == member).cloned();
                members.push(same.unwrap_or_else(|| Arc::new(member)));
                members.len() - 1
            });
        }
        let old_ring = old.and_then(|old| old.ring.as_ref());
        let mut layout = Layout {
            heaviest: members.iter().map(|it| it.weight).max().unwrap_or(1),
            is_keyed: settings.algorithm.is_keyed(),
            is_sharded: settings.is_sharded(),
            ring: (settings.algorithm.has_ring()).then(|| Ring::new(&by_name, old_ring)),
            settings,
            members,
            by_name,
            named_owners: HashMap::new(),
            tokens: Vec::new(),
            by_token: HashMap::new(),
        };
        layout.index_named_owners();
        layout.issue_tokens();
        layout
    }

    /// As [`Ring::nearest`]. `None` if the pool has no ring.
    #[inline]
    pub fn nearest(
        &self,
        key: u64,
        heaviest: u32,
        weight: impl Fn(usize) -> Option<u32>,
    ) -> Option<usize> {
        (self.ring.as_ref()?).nearest(key, heaviest, weight, |index| &self.members[index].name)
    }

    /// Whether the member is in the zone that the pool prefers.
    pub fn is_local(&self, member: &Member) -> bool {
        let zones = self.settings.zone.as_ref().zip(member.zone.as_ref());
        zones.is_some_and(|(own, its)| own.eq_ignore_ascii_case(its))
    }

    fn index_named_owners(&mut self) {
        let settings = &self.settings;
        let by_address =
            settings.algorithm == Algorithm::IpHash || settings.hash_key == Key::ClientIp;
        let pins = settings.pin.iter().map(|(key, name)| match key.parse() {
            Ok(address) if by_address => (KeyValue::Address(address).hash(), name.as_str()),
            _ => (KeyValue::Text(key.as_bytes()).hash(), name.as_str()),
        });
        let ranges = (settings.ranges.iter()).map(|it| (NameHash::of(&it.backend).0, &*it.backend));
        let named = Vec::from_iter(pins.chain(ranges));
        if named.is_empty() {
            return;
        }
        let mut groups = HashMap::from_iter(named.iter().map(|&(_, name)| (name, Vec::new())));
        for (index, member) in self.members.iter().enumerate() {
            for name in member.names() {
                let group = groups.get_mut(name).filter(|it| it.last() != Some(&index));
                group.into_iter().for_each(|group| group.push(index));
            }
        }
        let shared = groups.into_iter().map(|(name, group)| (name, group.into()));
        let groups: HashMap<&str, Arc<[usize]>> = shared.collect();
        let owners = named.iter().map(|&(key, name)| (key, groups[name].clone()));
        self.named_owners = owners.collect();
    }

    fn issue_tokens(&mut self) {
        let sticky = self.settings.sticky.as_ref().map(|sticky| &sticky.by);
        if let Some(StickyBy::Cookie { secret, .. }) = sticky {
            let issue = Token::issuer(secret.as_ref());
            let names = self.members.iter().map(|member| &member.name);
            self.tokens = names.map(|name| issue(name)).collect();
            self.by_token = self.tokens.iter().copied().zip(0..).collect();
        }
    }
}

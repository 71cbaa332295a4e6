//! Who would go to another backend, if a pool were given other settings and members.

use super::Pool;
use super::reconcile::Prepared;
use crate::balance::selection::layout::Layout;
use crate::balance::selection::shards::Owners;
use crate::balance::selection::sticky::table_rules;
use crate::config::{self, Algorithm, Key, Pattern};
use crate::time::Time;

/// How many keys a preview looks up. The share that it finds is good to about 0.3 points.
const SAMPLE_KEYS: u64 = 100_000;

/// Shares are from 0 to 1, with every backend taken as healthy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Movement {
    /// The keys that get an owner which they did not have. `None` unless both sides have a ring.
    pub ring_share: Option<f64>,
    /// The keys that keep none of their owners, if either side has `hash_replicas`.
    pub orphaned_share: Option<f64>,
    /// `None` unless both sides have ranges of the same key.
    pub ranges: Option<Vec<MovedRange>>,
    /// Entries of the sticky table. Cookies can't be counted.
    pub sticky_clients: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MovedRange {
    pub from: String,
    /// The first key that is no part of it.
    pub until: Option<String>,
    pub old_owner: String,
    pub new_owner: String,
}

impl Pool {
    /// What committing `prepared` would move. It changes nothing.
    pub fn preview(&self, Prepared(new): &Prepared, now: Time) -> Movement {
        let old = self.selector.set.load().layout.clone();
        let sides = [&*old, &**new];
        let is_same_key = what_is_hashed(&old.settings) == what_is_hashed(&new.settings);
        let mut movement = Movement::default();
        if sides.iter().all(|side| side.ring.is_some()) {
            let (moved, orphaned) = match is_same_key {
                true => moved_shares(&old, new),
                false => (1.0, 1.0),
            };
            movement.ring_share = Some(moved);
            movement.orphaned_share = (old.is_sharded || new.is_sharded).then_some(orphaned);
        }
        if is_same_key && (sides.iter()).all(|side| side.settings.algorithm == Algorithm::Range) {
            movement.ranges = Some(moved_ranges(&old.settings, &new.settings));
        }
        if let Some(rules) = table_rules(&old.settings) {
            let keeps_table = table_rules(&new.settings).is_some_and(|new| new.by == rules.by);
            let takes_work = |layout: &Layout, name| {
                let index = layout.by_name.get(&name);
                index.is_some_and(|&index| !layout.members[index].drain)
            };
            self.selector.sticky.for_each(rules.ttl, now, |_, entry| {
                let stays = keeps_table && takes_work(new, entry.backend);
                movement.sticky_clients += usize::from(takes_work(&old, entry.backend) && !stays);
            });
        }
        movement
    }
}

/// The shares of the keys that would get a new owner, and that would keep none.
fn moved_shares(old: &Layout, new: &Layout) -> (f64, f64) {
    let (before, after) = (owners(old), owners(new));
    let (mut moved, mut orphaned) = (0, 0);
    for key in 0..SAMPLE_KEYS {
        let (before, after) = (before(key), after(key));
        let had = |index: &&usize| {
            let name = &new.members[**index].name;
            before.iter().any(|&it| old.members[it].name == *name)
        };
        let kept = after.iter().filter(had).count();
        let is_orphaned = kept == 0 && !before.is_empty();
        moved += u32::from(kept < after.len() || is_orphaned);
        orphaned += u32::from(is_orphaned);
    }
    let share = |count| f64::from(count) / SAMPLE_KEYS as f64;
    (share(moved), share(orphaned))
}

/// From a key's hash to its owners on the ring, by the configuration alone.
fn owners(layout: &Layout) -> impl Fn(u64) -> Owners {
    let mut undrained = layout.members.iter().filter(|member| !member.drain);
    let (has_any, on_backups) = (
        undrained.clone().next().is_some(),
        undrained.all(|member| member.backup),
    );
    move |key| {
        if let Some(count) = layout.settings.hash_replicas {
            return layout.nearest_members(key, count);
        }
        let weight = |index: usize| {
            let member = &layout.members[index];
            (!member.drain && member.backup == on_backups).then_some(member.weight)
        };
        let owner = has_any.then(|| layout.nearest(key, layout.heaviest, weight));
        owner.flatten().into_iter().collect()
    }
}

fn moved_ranges(old: &config::Pool, new: &config::Pool) -> Vec<MovedRange> {
    let mut bounds = Vec::from_iter(old.ranges.iter().chain(&new.ranges));
    bounds.sort_by_key(|bound| &bound.start);
    let mut pieces = Vec::from_iter(bounds.into_iter().filter_map(|bound| {
        let (before, after) = (old.range_of(&bound.start)?, new.range_of(&bound.start)?);
        Some((&bound.from, (&before.backend, &after.backend)))
    }));
    pieces.dedup_by_key(|(_, owners)| *owners);
    let moved = (1..).zip(&pieces).filter(|(_, (_, (a, b)))| a != b);
    let describe =
        |(next, &(from, (old, new))): (usize, &(&String, (&String, &String)))| MovedRange {
            from: from.clone(),
            until: pieces.get(next).map(|(from, _)| from.to_string()),
            old_owner: old.clone(),
            new_owner: new.clone(),
        };
    moved.map(describe).collect()
}

fn what_is_hashed(settings: &config::Pool) -> (&Key, Option<&Pattern>) {
    match (settings.algorithm, &settings.hash_key) {
        (Algorithm::IpHash, _) | (_, Key::ClientIp) => (&Key::ClientIp, None),
        (_, key) => (key, settings.hash_key_regex.as_ref()),
    }
}

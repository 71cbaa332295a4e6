//! The connection table: from a key's hash to a backend's name, shared by the workers.
//!
//! It is split into shards, each in order of last use. Two keys with one hash share a backend,
//! which harms neither.
//!
//! In a cluster it is a cache of the store's table, which it tells of each change.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use crossbeam_utils::CachePadded;
use foldhash::fast::RandomState;
use parking_lot::{Mutex, MutexGuard};
use schnellru::{LruMap, UnlimitedCompact};
use tokio::sync::{mpsc, oneshot};

use crate::balance::backend::member::NameHash;
use crate::config::{self, Sticky, StickyBy};
use crate::time::Time;

/// With this many, the default million entries fit just under a size at which the maps double.
const SHARDS: usize = 36;
/// In a shard of this size, its oldest entry is as good as the table's oldest.
const REPRESENTATIVE: usize = 256;
/// The most that one sweep removes from a shard, so that no worker waits long for it.
const SWEEP: usize = 1024;

type Shard = LruMap<u64, StickyEntry, UnlimitedCompact, RandomState>;

#[derive(Clone, Copy)]
pub struct StickyEntry {
    pub backend: NameHash,
    pub used: Time,
}

impl StickyEntry {
    fn is_live(&self, ttl: Option<Duration>, now: Time) -> bool {
        now < self.used.deadline(ttl)
    }
}

/// A request to the store: give `key` the backend `to`, if it has none or has `from`.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    pub key: u64,
    pub from: Option<NameHash>,
    /// `None` only asks.
    pub to: Option<NameHash>,
}

/// A binding on its way to the store.
pub struct Proposal {
    pub table: u64,
    pub binding: Binding,
    /// To be told when the answer is in the table.
    pub waiter: Option<oneshot::Sender<()>>,
}

/// A table's way to the store.
pub struct StickyLink {
    /// The table's name there.
    pub table: u64,
    pub proposals: mpsc::Sender<Proposal>,
    /// Whether the store answers in time for work to wait for it.
    pub is_prompt: Arc<AtomicBool>,
}

impl StickyLink {
    pub(in crate::balance) fn is_prompt(&self) -> bool {
        self.is_prompt.load(Relaxed)
    }

    /// If too many wait, this one is dropped, and the entry's next refresh makes up for it.
    pub(in crate::balance) fn send(&self, binding: Binding, waiter: Option<oneshot::Sender<()>>) {
        let proposal = Proposal {
            table: self.table,
            binding,
            waiter,
        };
        self.proposals.try_send(proposal).ok();
    }
}

/// How often the store hears that an entry is in use. It keeps entries this much longer than `ttl`.
pub fn refresh_period(rules: &Sticky) -> Duration {
    let (shortest, longest) = (Duration::from_millis(100), Duration::from_hours(1));
    rules
        .ttl
        .map_or(longest, |ttl| (ttl / 8).clamp(shortest, longest))
}

pub struct StickyTable {
    /// Most pools have no table, and these take 5 KiB.
    shards: LazyLock<Box<[CachePadded<Mutex<Shard>>]>>,
    len: CachePadded<AtomicUsize>,
    /// Whether there is a `link`, in a word that is cheaper to read.
    is_shared: AtomicBool,
    link: ArcSwapOption<StickyLink>,
}

impl Default for StickyTable {
    fn default() -> StickyTable {
        StickyTable {
            shards: LazyLock::new(|| {
                Box::from_iter((0..SHARDS).map(|_| Mutex::new(empty_shard()).into()))
            }),
            len: CachePadded::default(),
            is_shared: AtomicBool::new(false),
            link: ArcSwapOption::empty(),
        }
    }
}

/// The sticky settings, if they ask for a table.
pub fn table_rules(settings: &config::Pool) -> Option<&config::Sticky> {
    let sticky = settings.sticky.as_ref();
    sticky.filter(|sticky| matches!(sticky.by, StickyBy::Table(_)))
}

fn empty_shard() -> Shard {
    Shard::with_hasher(UnlimitedCompact, RandomState::default())
}

impl StickyTable {
    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub fn share(&self, link: Option<StickyLink>) {
        self.is_shared.store(link.is_some(), Relaxed);
        self.link.store(link.map(Arc::new));
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed)
    }

    pub fn link(&self) -> Option<Arc<StickyLink>> {
        self.is_shared().then(|| self.link.load_full())?
    }

    /// Holds the key's shard, so that a client's first requests agree on a backend.
    pub fn lock(&self, key: u64) -> LockedKey<'_> {
        LockedKey {
            table: self,
            shard: self.shards[key as usize % SHARDS].lock(),
            key,
        }
    }

    /// Drops expired entries, and those past `max_entries`. Without `rules`, drops everything.
    pub fn sweep(&self, rules: Option<&Sticky>, now: Time) {
        if self.len() == 0 {
            return;
        }
        let (ttl, max_entries) = rules.map_or((None, 0), |rules| (rules.ttl, rules.max_entries));
        for shard in self.shards.iter() {
            let mut shard = shard.lock();
            let before = shard.len();
            if rules.is_none() {
                *shard = empty_shard();
            }
            let is_stale = |(_, entry): (&u64, &StickyEntry)| !entry.is_live(ttl, now);
            while before - shard.len() < SWEEP && shard.peek_oldest().is_some_and(is_stale) {
                shard.pop_oldest();
            }
            self.len.fetch_sub(before - shard.len(), Relaxed);
        }
        for _ in 0..self.len().saturating_sub(max_entries).min(SWEEP * SHARDS) {
            self.evict_oldest();
        }
    }

    /// Visits the live entries, each shard's oldest first.
    pub fn for_each(
        &self,
        ttl: Option<Duration>,
        now: Time,
        mut visit: impl FnMut(u64, StickyEntry),
    ) {
        for shard in self.shards.iter() {
            let copy: Vec<_> = shard.lock().iter().map(|(&key, &e)| (key, e)).collect();
            let live = copy.into_iter().filter(|(_, e)| e.is_live(ttl, now));
            live.rev().for_each(|(key, entry)| visit(key, entry));
        }
    }

    fn evict_oldest(&self) {
        let oldest = self.shards.iter().filter_map(|shard| {
            let used = shard.lock().peek_oldest()?.1.used;
            Some((used, shard))
        });
        if let Some((_, shard)) = oldest.min_by_key(|&(used, _)| used) {
            self.evict_from(&mut shard.lock());
        }
    }

    fn evict_from(&self, shard: &mut Shard) {
        if shard.pop_oldest().is_some() {
            self.len.fetch_sub(1, Relaxed);
        }
    }
}

/// One key's place in the table.
pub struct LockedKey<'a> {
    table: &'a StickyTable,
    shard: MutexGuard<'a, Shard>,
    key: u64,
}

impl LockedKey<'_> {
    /// The key's backend, without counting as a use.
    pub fn peek(&self, rules: &Sticky, now: Time) -> Option<NameHash> {
        let entry = self.shard.peek(&self.key)?;
        entry.is_live(rules.ttl, now).then_some(entry.backend)
    }

    /// The key's backend. The entry's time starts again.
    pub fn touch(&mut self, rules: &Sticky, now: Time) -> Option<NameHash> {
        let entry = (self.shard.get(&self.key)).filter(|it| it.is_live(rules.ttl, now))?;
        let (backend, before) = (entry.backend, std::mem::replace(&mut entry.used, now));
        // Each key's periods begin at another time, so that refreshes are spread out.
        let period = |time: Time| {
            let nanos = time.as_nanos().wrapping_add(self.key >> 8);
            nanos / refresh_period(rules).as_nanos() as u64
        };
        if self.table.is_shared() && period(before) < period(now) {
            self.propose(None, backend);
        }
        Some(backend)
    }

    pub fn set(self, entry: StickyEntry, rules: &Sticky) {
        if self.table.is_shared() {
            self.propose(self.peek(rules, entry.used), entry.backend);
        }
        self.insert(entry, rules);
    }

    fn propose(&self, from: Option<NameHash>, to: NameHash) {
        if let Some(link) = self.table.link() {
            let (key, to) = (self.key, Some(to));
            link.send(Binding { key, from, to }, None);
        }
    }

    /// See [`Pool::settle`](crate::balance::Pool::settle).
    pub fn settle(mut self, asked: Binding, backend: u64, used: Option<Time>, rules: &Sticky) {
        let known = self.peek(rules, used.unwrap_or(Time::ZERO));
        if known.is_some() && known != asked.from && known != asked.to {
            return;
        }
        match (used, NameHash(backend)) {
            (Some(used), backend) => self.insert(StickyEntry { backend, used }, rules),
            (None, _) => self.follow(backend),
        }
    }

    /// Changes the key's backend, if it has one, without counting as a use.
    pub fn follow(&mut self, backend: u64) {
        if let Some(entry) = self.shard.peek_mut(&self.key) {
            entry.backend = NameHash(backend);
        }
    }

    fn insert(mut self, entry: StickyEntry, rules: &Sticky) {
        let before = self.shard.len();
        self.shard.insert(self.key, entry);
        if self.shard.len() == before || self.table.len.fetch_add(1, Relaxed) < rules.max_entries {
            return;
        }
        if before >= REPRESENTATIVE {
            self.table.evict_from(&mut self.shard);
        } else {
            drop(self.shard);
            self.table.evict_oldest();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_entries_take_under_128_mib_while_they_turn_over() {
        let (table, rules) = (StickyTable::default(), Sticky::default());
        let backend = NameHash::of("a");
        for key in 0..1_200_000 {
            let used = Time::from_nanos(key);
            table.lock(key).set(StickyEntry { backend, used }, &rules);
        }
        let bytes: usize = table.shards.iter().map(|s| s.lock().memory_usage()).sum();
        assert_eq!(table.len(), 1_000_000);
        assert!(bytes < 128 << 20, "{bytes} bytes");
        assert_eq!(table.lock(0).peek(&rules, Time::ZERO), None);
        assert_eq!(table.lock(200_000).peek(&rules, Time::ZERO), Some(backend));
    }
}

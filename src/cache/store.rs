//! The one store of all workers.
//!
//! Every byte of the cache is in a [`SetAside`], and their sum is kept within `size`. That includes
//! bodies that are arriving, and those that were evicted while a client was reading them: the
//! slots get what those leave. Which slots stay is up to `quick_cache`, whose policy resists scans.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};
use parking_lot::Mutex;
use quick_cache::{Lifecycle, OptionsBuilder, Weighter, unsync};

use super::allocated;
use super::entry::Entry;
use super::fetch::{Followers, Separate};
use super::key::{self, Key, Url};
use super::lookup::Lookup;
use crate::message::Fields;
use crate::net::budget::{self, Level, SetAside};

/// The share of the store for what has been used more than once. With a capacity that is a
/// multiple of 8 it is exact, and so survives any number of changes of the capacity.
const HOT_SHARE: f64 = 7.0 / 8.0;
/// What one key takes in [`Slots::order`], whose nodes may be half empty.
const IN_ORDER: usize = 40;
/// A purge lets others have the store after looking at this many keys.
const PURGED_AT_ONCE: usize = 1000;
/// After a purge, tables that take more than this for each slot are made anew. A slot needs a tenth of it.
const MOST_TABLE_BYTES: usize = 1024;

#[derive(Default)]
pub struct Store {
    /// Readers on different threads write to no common cache line.
    slots: ShardedLock<Slots>,
    max_object: AtomicU64,
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Usage {
    pub replies: usize,
    pub bytes: usize,
    pub size: usize,
    /// Requests that wait for the reply to another.
    pub waiting: usize,
}

/// What is kept under a key.
pub(super) enum Record {
    Reply(Arc<Entry>),
    /// The URL's replies vary by these fields, and each is under a longer key.
    Vary(Box<[u8]>),
    Separate(Separate),
}

struct Slot {
    record: Record,
    /// Of the key and the slot. An entry has its own.
    memory: SetAside,
    weight: usize,
}

type Cache = unsync::Cache<Arc<[u8]>, Slot, ByWeight, foldhash::quality::RandomState, Evicted>;

pub(super) struct Slots {
    cache: Cache,
    evicted: Evicted,
    /// The keys of `cache`, for finding those of a URL or a prefix.
    order: BTreeSet<Arc<[u8]>>,
    pub fetches: BTreeMap<Arc<[u8]>, Followers>,
    /// The tables of `cache`, which shrink only after a purge.
    tables: SetAside,
    replies: usize,
    size: usize,
}

impl Store {
    /// Evicts at once what no longer fits.
    pub fn resize(&self, size: usize, max_object: u64) {
        self.max_object.store(max_object, Relaxed);
        self.change(|slots| match size {
            0 => *slots = Slots::default(),
            _ => slots.size = size,
        });
    }

    /// `None` if nothing caches.
    pub fn usage(&self) -> Option<Usage> {
        let slots = self.read();
        (slots.size > 0).then(|| Usage {
            waiting: slots.fetches.values().map(Followers::count).sum(),
            replies: slots.replies,
            bytes: budget::set_aside(),
            size: slots.size,
        })
    }

    /// The reply under the request's key, whether or not it may be used. Completes that key.
    #[inline]
    pub fn find(&self, lookup: &mut Lookup, request: &Fields) -> Option<Arc<Entry>> {
        let slots = self.read();
        lookup.key.truncate(lookup.base);
        let mut record = slots.get(&lookup.key)?;
        if let Record::Vary(names) = record {
            lookup.key.add_variant(names, request);
            record = slots.get(&lookup.key)?;
        }
        record.reply().cloned()
    }

    /// Forgets a URL in every variant, and stores nothing that is being fetched for it. Gives the
    /// number of replies.
    pub fn invalidate(&self, url: Url) -> usize {
        self.forget(&Key::of(url), |_| true)
    }

    /// The same for `target`, or for all that begin with it, on one host or on any.
    pub fn purge(&self, authority: Option<&[u8]>, target: &[u8], is_prefix: bool) -> usize {
        let (host, end) = (authority.map(key::host), if is_prefix { "" } else { " " });
        let is_on_host = |key: &[u8]| host.as_ref().is_none_or(|it| key::host_in(key) == &**it);
        let forgotten = self.forget(&[target, end.as_bytes()].concat(), is_on_host);
        if forgotten > 0 {
            self.change(Slots::shrink);
        }
        forgotten
    }

    fn forget(&self, prefix: &[u8], is_meant: impl Fn(&[u8]) -> bool) -> usize {
        let from_prefix = (Bound::Included(prefix), Bound::Unbounded);
        let has_prefix = |key: &&Arc<[u8]>| key.starts_with(prefix);
        let fetched = |slots: &Slots| {
            let keys = slots.fetches.range::<[u8], _>(from_prefix).map(|it| it.0);
            Vec::from_iter(keys.take_while(has_prefix).cloned())
        };
        let stored = |slots: &Slots, start: Bound<&[u8]>| {
            let keys = slots.order.range::<[u8], _>((start, Bound::Unbounded));
            Vec::from_iter(keys.take_while(has_prefix).take(PURGED_AT_ONCE).cloned())
        };
        // Most writes are to URLs of which nothing is kept.
        let slots = self.read();
        if fetched(&slots).is_empty() && stored(&slots, from_prefix.0).is_empty() {
            return 0;
        }
        drop(slots);
        self.change(|slots| {
            for key in fetched(slots).iter().filter(|key| is_meant(key)) {
                slots.fetches.remove(key);
            }
        });
        let (mut forgotten, mut last) = (0, None::<Arc<[u8]>>);
        loop {
            last = self.change(|slots| {
                let mut keys = stored(
                    slots,
                    last.as_deref().map_or(from_prefix.0, Bound::Excluded),
                );
                let before = slots.replies;
                (keys.iter().filter(|key| is_meant(key))).for_each(|key| slots.remove(key));
                forgotten += before - slots.replies;
                keys.drain(..).nth(PURGED_AT_ONCE - 1)
            });
            if last.is_none() {
                return forgotten;
            }
        }
    }

    /// Makes room for `bytes` more of a body that has `length` in all. What is not in the slots may
    /// take half of the store, so that no crowd of slow transfers can empty it.
    pub(super) fn reserve(&self, length: u64, bytes: usize) -> Option<SetAside> {
        let max_object = self.max_object.load(Relaxed);
        if length > max_object || (bytes > 0 && budget::memory().reaches(Level::Short)) {
            return None;
        } else if bytes == 0 {
            return Some(SetAside::default());
        }
        self.change(|slots| {
            let usable = slots.usable();
            let most = (usable / 2)
                .max((max_object as usize).saturating_mul(2))
                .min(usable / 8 * 7);
            let memory = (slots.outside() + bytes <= most).then(|| SetAside::new(bytes))?;
            slots.fit(most).then_some(memory)
        })
    }

    /// Notes that the body under `key`, or a copy of it, has become whole.
    pub(super) fn reweigh(&self, key: &[u8]) {
        self.change(|slots| {
            if let Some(mut slot) = slots.cache.peek_mut(key) {
                slot.weight = slot.memory.bytes() + slot.record.weight();
            }
        });
    }

    /// Takes out `entry`, if it is still there, and puts `previous` back.
    pub(super) fn withdraw(&self, entry: &Entry, previous: Option<Arc<Entry>>) {
        self.change(|slots| {
            let stored = slots.peek(&entry.key).and_then(Record::reply);
            if stored.is_some_and(|it| Arc::ptr_eq(&it.body, &entry.body)) {
                match previous {
                    Some(previous) => slots.put(previous.key.clone(), Record::Reply(previous)),
                    None => slots.remove(&entry.key),
                }
            }
        });
    }

    #[inline]
    pub(super) fn read(&self) -> ShardedLockReadGuard<'_, Slots> {
        self.slots.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// For a change that takes none of the store's memory.
    pub(super) fn write(&self) -> ShardedLockWriteGuard<'_, Slots> {
        self.slots.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the slots, and then evicts what no longer fits.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Slots) -> T) -> T {
        let mut slots = self.write();
        let outcome = change(&mut slots);
        slots.fit(usize::MAX);
        outcome
    }
}

impl Slots {
    /// Counts as a use of it.
    #[inline]
    pub fn get(&self, key: &[u8]) -> Option<&Record> {
        self.cache.get(key).map(|slot| &slot.record)
    }

    pub fn peek(&self, key: &[u8]) -> Option<&Record> {
        self.cache.peek(key).map(|slot| &slot.record)
    }

    pub fn put(&mut self, key: Arc<[u8]>, record: Record) {
        let names = match &record {
            Record::Vary(names) => allocated(names.len()),
            _ => 0,
        };
        let memory = SetAside::new(allocated(key.len() + 16) + names + IN_ORDER);
        self.replies += usize::from(record.reply().is_some());
        self.order.replace(key.clone());
        let slot = Slot {
            weight: memory.bytes() + record.weight(),
            record,
            memory,
        };
        self.cache.insert(key, slot);
        self.free_evicted();
    }

    pub fn remove(&mut self, key: &[u8]) {
        if let Some((key, slot)) = self.cache.remove(key) {
            self.free(key, slot);
        }
    }

    fn free(&mut self, key: Arc<[u8]>, slot: Slot) {
        self.replies -= usize::from(slot.record.reply().is_some());
        // A slot that has been replaced is evicted too.
        if !self.cache.contains_key(&key) {
            self.order.remove(&key);
        }
    }

    fn free_evicted(&mut self) -> bool {
        let evicted = std::mem::take(&mut *self.evicted.0.lock());
        let any = !evicted.is_empty();
        (evicted.into_iter()).for_each(|(key, slot)| self.free(key, slot));
        any
    }

    /// The slots that are left start again as if they were new.
    fn shrink(&mut self) {
        if self.tables.bytes() > self.cache.len() * MOST_TABLE_BYTES {
            let mut old = std::mem::replace(&mut self.cache, empty_cache(&self.evicted));
            self.cache.set_capacity(old.capacity());
            old.drain()
                .for_each(|(key, slot)| self.cache.insert(key, slot));
        }
    }

    /// `size`, less a share for the pages that the allocator has only partly filled.
    fn usable(&self) -> usize {
        self.size - self.size / 10
    }

    /// The cache's memory that no eviction would free.
    fn outside(&self) -> usize {
        budget::set_aside().saturating_sub(self.cache.weight() as usize)
    }

    /// Evicts until all is within the size. What is evicted while it is being read frees nothing yet,
    /// so this gives up, with false, once more than `most_outside` is outside the slots.
    fn fit(&mut self, most_outside: usize) -> bool {
        self.tables.set(self.cache.memory_used().total());
        while self.outside() <= most_outside {
            let capacity = self.usable().saturating_sub(self.outside()) as u64;
            self.cache.set_capacity((capacity / 8).max(1) * 8);
            if !self.free_evicted() {
                return true;
            }
        }
        false
    }
}

fn empty_cache(evicted: &Evicted) -> Cache {
    let mut options = OptionsBuilder::new();
    let options = options.weight_capacity(8).hot_allocation(HOT_SHARE).build();
    let options = options.expect("it has a capacity");
    Cache::with_options(options, ByWeight, Default::default(), evicted.clone())
}

impl Default for Slots {
    fn default() -> Slots {
        let evicted = Evicted::default();
        Slots {
            cache: empty_cache(&evicted),
            evicted,
            order: BTreeSet::new(),
            fetches: BTreeMap::new(),
            tables: SetAside::default(),
            replies: 0,
            size: 0,
        }
    }
}

impl Record {
    pub fn reply(&self) -> Option<&Arc<Entry>> {
        match self {
            Record::Reply(entry) => Some(entry),
            _ => None,
        }
    }

    fn weight(&self) -> usize {
        self.reply().map_or(0, |entry| entry.weight())
    }
}

struct ByWeight;

impl Weighter<Arc<[u8]>, Slot> for ByWeight {
    fn weight(&self, _: &Arc<[u8]>, slot: &Slot) -> u64 {
        slot.weight as u64
    }
}

/// Where `quick_cache` leaves what it evicts.
#[derive(Clone, Default)]
struct Evicted(Arc<Mutex<Vec<KeyedSlot>>>);

type KeyedSlot = (Arc<[u8]>, Slot);

impl Lifecycle<Arc<[u8]>, Slot> for Evicted {
    type RequestState = ();

    fn on_evict(&self, _: &mut (), key: Arc<[u8]>, slot: Slot) {
        self.0.lock().push((key, slot));
    }
}

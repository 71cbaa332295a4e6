//! `hash % backends`, for comparison. The proxy has no such algorithm, so the simulator works out
//! the backend itself, and asks for it by a key that is pinned to it.

use xxhash_rust::xxh3::xxh3_64;

use crate::balance::Member;
use crate::config::{Algorithm, Key, Pool};

/// `base`, with each backend's name pinned to that backend.
pub fn pool(base: &Pool) -> Pool {
    let names = base.backends.iter().map(|backend| &backend.name);
    Pool {
        algorithm: Algorithm::ConsistentHash,
        hash_key: Key::Path,
        hash_key_regex: None,
        hash_load_factor: None,
        pin: names.map(|name| (name.clone(), name.clone())).collect(),
        ..base.clone()
    }
}

pub fn pinned_key<'a>(key: &[u8], members: &'a [Member]) -> Option<&'a [u8]> {
    let index = xxh3_64(key).checked_rem(members.len() as u64)?;
    Some(members[index as usize].name.as_bytes())
}

//! The consistent-hash ring. Its owners are a public promise: no release may change them.
//!
//! Every backend has [`POINTS`] points, at `mix(xxh3_64(name), i)`. A key looks from [`LOOKS`]
//! places, at `mix(xxh3_64(key), j)`. A position is the top 40 bits of such a hash. The owner is
//! the backend with the least clockwise distance from a place to one of its points, divided by its
//! weight. A tie goes to the name that sorts first.
//!
//! Shares deviate by about `1 / sqrt(POINTS * (2 * LOOKS + 1))`, which is 1.7%: looking from three
//! places evens them out as seven times the points would.
//!
//! A backend's points take 4 KiB. So a large ring shares them with the ring before it, passes over
//! those whose backend has gone, and keeps those of the newcomers apart.

use std::sync::Arc;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use crate::balance::backend::member::NameHash;

const POINTS: u64 = 512;
const LOOKS: usize = 3;
/// A point is a position, with its backend's number in the bits below.
const NUMBER_BITS: u32 = 24;
const NUMBER_MASK: u64 = (1 << NUMBER_BITS) - 1;
/// The distance round the whole ring.
const TURN: u64 = 1 << (u64::BITS - NUMBER_BITS);
/// Past this, the index of the points is coarser instead of larger.
const MOST_INDEX_BITS: u32 = 23;

/// A smaller ring is built anew in a few milliseconds, and is then quicker to search.
const FEWEST_SHARED: usize = 256;
/// Points are shared until one backend has come or gone for this many that they were made for.
const REBUILD_SHARE: usize = 16;
const GONE: u32 = u32::MAX;

/// `xxh3_64` of both numbers, little-endian. Small numbers would not do as seeds: on short inputs
/// a change of seed can undo a change of input, and `b-1` would share its points with `b-2`.
#[inline]
pub fn mix(first: u64, second: u64) -> u64 {
    xxh3_64(&(u128::from(second) << 64 | u128::from(first)).to_le_bytes())
}

/// Depends on names alone. Weights and health come into each lookup.
pub struct Ring {
    /// The points of most backends, and then any of those that have come since.
    parts: Vec<Part>,
}

struct Part {
    points: Arc<Points>,
    /// From a backend's number to its index among the members, or [`GONE`].
    indices: Box<[u32]>,
}

struct Points {
    /// A backend's number is its place here.
    names: Vec<NameHash>,
    sorted: Box<[u64]>,
    /// For each value of a position's top bits, the first point at or after it.
    starts: Box<[u32]>,
    shift: u32,
}

impl Ring {
    /// `members` has each one's index. `old` only saves work: the owners are the same without it.
    pub fn new(members: &HashMap<NameHash, usize>, old: Option<&Ring>) -> Ring {
        let parts = old.and_then(|old| old.amended(members)).unwrap_or_else(|| {
            let points = Points::new(members.keys().copied().collect());
            vec![Part::new(points, members)]
        });
        Ring { parts }
    }

    /// `None` if too much has changed.
    fn amended(&self, members: &HashMap<NameHash, usize>) -> Option<Vec<Part>> {
        let kept = Part::new(self.parts[0].points.clone(), members);
        let (mut is_new, mut gone) = (vec![true; members.len()], 0);
        for &index in &kept.indices {
            match index {
                GONE => gone += 1,
                _ => is_new[index as usize] = false,
            }
        }
        let added = members.iter().filter(|(_, index)| is_new[**index]);
        let mut added = Vec::from_iter(added.map(|(name, _)| *name));
        let most_changes = match kept.indices.len() {
            ..FEWEST_SHARED => 0,
            count => count / REBUILD_SHARE,
        };
        if added.len() + gone > most_changes {
            return None;
        }
        added.sort_unstable_by_key(|name| name.0);
        let newcomers = match self.parts.get(1) {
            Some(same) if same.points.names == added => Some(same.points.clone()),
            _ => (!added.is_empty()).then(|| Points::new(added)),
        };
        let newcomers = newcomers.map(|points| Part::new(points, members));
        Some([kept].into_iter().chain(newcomers).collect())
    }

    /// The index of the nearest member among those that have a `weight`, none above `heaviest`.
    ///
    /// If none has, finding that out takes a whole turn of the ring.
    #[inline]
    pub fn nearest<'n>(
        &self,
        key: u64,
        heaviest: u32,
        weight: impl Fn(usize) -> Option<u32>,
        name: impl Fn(usize) -> &'n str,
    ) -> Option<usize> {
        let places = std::array::from_fn(|look| mix(key, look as u64) & !NUMBER_MASK);
        // One part may have nobody who takes work, so two are searched to a reach that grows.
        let mut reach = match &self.parts[..] {
            [most, _] => TURN / (most.points.sorted.len() as u64 / 16).max(1),
            _ => TURN,
        };
        loop {
            match self.nearest_within(places, reach, heaviest, &weight, &name) {
                best if reach == TURN => return best.map(|(_, _, index)| index),
                Some((d, w, index)) if reach * w >= d * u64::from(heaviest) => return Some(index),
                _ => reach = TURN.min(4 * reach),
            }
        }
    }

    /// The distance, weight and index of the nearest member that has a point within `reach`.
    #[inline]
    fn nearest_within<'n>(
        &self,
        places: [u64; LOOKS],
        reach: u64,
        heaviest: u32,
        weight: impl Fn(usize) -> Option<u32>,
        name: impl Fn(usize) -> &'n str,
    ) -> Option<(u64, u64, usize)> {
        // Distances have 40 bits and weights 21, so they compare exactly, cross-multiplied.
        let mut best: Option<(u64, u64, usize)> = None;
        for Part { points, indices } in &self.parts {
            // All places first, so that their cache misses overlap.
            let looks =
                places.map(|place| (place, points.starts[(place >> points.shift) as usize]));
            for (place, start) in looks {
                for point in points.clockwise(place, start as usize) {
                    let distance = point.wrapping_sub(place) >> NUMBER_BITS;
                    if distance > reach
                        || best.is_some_and(|(d, w, _)| distance * w > d * u64::from(heaviest))
                    {
                        break;
                    }
                    let index = match indices[(point & NUMBER_MASK) as usize] {
                        GONE => continue,
                        index => index as usize,
                    };
                    let Some(weight) = weight(index).map(u64::from) else {
                        continue;
                    };
                    let beats = |(d, w, other): (u64, u64, usize)| {
                        let by_distance = (distance * w).cmp(&(d * weight));
                        (by_distance.then_with(|| name(index).cmp(name(other)))).is_lt()
                    };
                    if best.is_none_or(beats) {
                        best = Some((distance, weight, index));
                    }
                }
                if best.is_none() && reach == TURN {
                    break;
                }
            }
        }
        best
    }
}

impl Part {
    fn new(points: Arc<Points>, members: &HashMap<NameHash, usize>) -> Part {
        let index = |name| members.get(name).map_or(GONE, |&index| index as u32);
        Part {
            indices: points.names.iter().map(index).collect(),
            points,
        }
    }
}

impl Points {
    fn new(names: Vec<NameHash>) -> Arc<Points> {
        let mut sorted = Vec::with_capacity(names.len() * POINTS as usize);
        for (number, name) in (0..).zip(&names) {
            let hashes = (0..POINTS).map(|point| mix(name.0, point));
            sorted.extend(hashes.map(|hash| hash & !NUMBER_MASK | number));
        }
        sorted.sort_unstable();

        let bits = sorted.len().max(2).ilog2().min(MOST_INDEX_BITS);
        let (shift, mut next) = (u64::BITS - bits, 0);
        let starts = (0..1 << bits).map(|prefix: u64| {
            while sorted.get(next).is_some_and(|it| it >> shift < prefix) {
                next += 1;
            }
            next as u32
        });
        Arc::new(Points {
            names,
            starts: starts.collect(),
            sorted: sorted.into(),
            shift,
        })
    }

    /// Every point once, from `place` on. None before `start` is at or after it.
    #[inline]
    fn clockwise(&self, place: u64, mut start: usize) -> impl Iterator<Item = &u64> {
        while self.sorted.get(start).is_some_and(|&point| point < place) {
            start += 1;
        }
        let (behind, ahead) = self.sorted.split_at(start);
        ahead.iter().chain(behind)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    #[test]
    fn an_amended_ring_shares_its_points_and_gives_the_owners_of_a_new_one() {
        let names = Vec::from_iter((0..400).map(|number| format!("b{number}")));
        let ring = |range: Range<usize>, old| {
            let members = names[range].iter().map(|name| NameHash::of(name));
            Ring::new(&members.zip(0..).collect(), old)
        };
        let shares = |a: &Ring, b: &Ring, part: usize| {
            Arc::ptr_eq(&a.parts[part].points, &b.parts[part].points)
        };
        let first = ring(0..320, None);
        let (amended, fresh) = (ring(9..331, Some(&first)), ring(9..331, None));
        assert!(shares(&first, &amended, 0));
        assert!(shares(&amended, &ring(8..331, Some(&amended)), 1));
        assert!(!shares(&first, &ring(10..331, Some(&amended)), 0));

        // All take work, or only newcomers do, or none.
        for (from, keys) in [(0, 5000), (320, 500), (400, 1)] {
            let weight = |index: usize| (9 + index >= from).then_some(1 + index as u32 % 3);
            let owner = |ring: &Ring, key| ring.nearest(key, 3, weight, |index| &names[9 + index]);
            for key in 0..keys {
                assert_eq!(owner(&amended, key), owner(&fresh, key));
            }
        }

        let looked_at = std::cell::Cell::new(0);
        let newcomer = |index: usize| {
            looked_at.update(|count| count + 1);
            (9 + index >= 320).then_some(1)
        };
        assert!(amended.nearest(1, 1, newcomer, |_| "").is_some());
        assert!(looked_at.get() < 1000, "{looked_at:?}");
    }

    #[test]
    fn a_tie_goes_to_the_name_that_sorts_first() {
        let points = Points::new(vec![NameHash(1)]);
        let part = |index| Part {
            points: points.clone(),
            indices: [index].into(),
        };
        let parts = vec![part(0), part(1)];
        let ring = Ring { parts };
        for (names, first) in [(["a", "b"], 0), (["b", "a"], 1)] {
            assert_eq!(ring.nearest(7, 1, |_| Some(1), |it| names[it]), Some(first));
        }
    }
}

//! The consistent-hash ring. Its owners are a public promise: no release may change them.
//!
//! Every backend has [`POINTS`] points, at `mix(xxh3_64(name), i)`. A key looks from [`LOOKS`]
//! places, at `mix(xxh3_64(key), j)`. A position is the top 40 bits of such a hash. The owner is
//! the backend with the least clockwise distance from a place to one of its points, divided by its
//! weight. A tie goes to the name that sorts first.
//!
//! Shares deviate by about `1 / sqrt(POINTS * (2 * LOOKS + 1))`, which is 1.7%: looking from three
//! places evens them out as seven times the points would.

use xxhash_rust::xxh3::xxh3_64;

const POINTS: u64 = 512;
const LOOKS: usize = 3;
/// A point is a position, with its backend's rank by name in the bits below.
const RANK_BITS: u32 = 24;
const RANK_MASK: u64 = (1 << RANK_BITS) - 1;

/// `xxh3_64` of both numbers, little-endian. Small numbers would not do as seeds: on short inputs
/// a change of seed can undo a change of input, and `b-1` would share its points with `b-2`.
#[inline]
pub fn mix(first: u64, second: u64) -> u64 {
    xxh3_64(&(u128::from(second) << 64 | u128::from(first)).to_le_bytes())
}

/// Depends on names alone. Weights and health come into each lookup.
pub struct Ring {
    points: Box<[u64]>,
    /// For each value of a position's top bits, the first point at or after it.
    starts: Box<[u32]>,
    shift: u32,
}

impl Ring {
    /// `names` are sorted, and a backend's rank is its place among them.
    pub fn new(names: &[&str]) -> Ring {
        let mut points = Vec::with_capacity(names.len() * POINTS as usize);
        for (rank, name) in (0..).zip(names) {
            let name = xxh3_64(name.as_bytes());
            let hashes = (0..POINTS).map(|point| mix(name, point));
            points.extend(hashes.map(|hash| hash & !RANK_MASK | rank));
        }
        points.sort_unstable();

        let bits = points.len().max(2).ilog2();
        let shift = u64::BITS - bits;
        let mut next = 0;
        let starts = (0..1 << bits).map(|prefix: u64| {
            while points
                .get(next)
                .is_some_and(|point| point >> shift < prefix)
            {
                next += 1;
            }
            next as u32
        });
        Ring {
            starts: starts.collect(),
            points: points.into(),
            shift,
        }
    }

    /// The rank of the nearest backend among those that have a `weight`, none above `heaviest`.
    ///
    /// If none has, finding that out takes a whole turn of the ring.
    #[inline]
    pub fn nearest(
        &self,
        key: u64,
        heaviest: u32,
        weight: impl Fn(usize) -> Option<u32>,
    ) -> Option<usize> {
        // All places first, so that their cache misses overlap.
        let looks: [(u64, usize); LOOKS] = std::array::from_fn(|look| {
            let place = mix(key, look as u64) & !RANK_MASK;
            (place, self.starts[(place >> self.shift) as usize] as usize)
        });
        // Distances have 40 bits and weights 21, so they compare exactly, cross-multiplied.
        let mut best: Option<(u64, u64, usize)> = None;
        for (place, mut first) in looks {
            while self.points.get(first).is_some_and(|&point| point < place) {
                first += 1;
            }
            let (behind, ahead) = self.points.split_at(first);
            for point in ahead.iter().chain(behind) {
                let distance = point.wrapping_sub(place) >> RANK_BITS;
                let rank = (point & RANK_MASK) as usize;
                if best.is_some_and(|(d, w, _)| distance * w > d * u64::from(heaviest)) {
                    break;
                }
                let Some(weight) = weight(rank).map(u64::from) else {
                    continue;
                };
                if best.is_none_or(|(d, w, r)| (distance * w, rank) < (d * weight, r)) {
                    best = Some((distance, weight, rank));
                }
            }
            best?;
        }
        best.map(|(_, _, rank)| rank)
    }
}

//! The backend with the least work in flight for its weight.
//!
//! Only an idle backend ends the search early, so a busy pool costs a look at every member.

use rand::Rng;

use super::{Candidates, random};

pub(super) fn pick(candidates: Candidates, rng: &mut impl Rng) -> Option<usize> {
    // Ties go to a draw by weight, then to whoever follows a second draw: never to the first listed.
    let mut best = random::pick(candidates, rng)?;
    let measure = |index| {
        let entry = candidates.entry(index);
        (entry.backend.load(), u64::from(entry.weight))
    };
    let (mut least, mut its_weight) = measure(best);
    for index in candidates.indices_from(candidates.tier_index().draw(rng)) {
        if least == 0 {
            break;
        }
        let (load, weight) = measure(index);
        // Failing fast keeps a backend idle, and must not win it more than its share.
        let may_win = || candidates.admits(index) && !candidates.entry(index).backend.is_failing();
        if load * its_weight < least * weight && may_win() {
            (best, least, its_weight) = (index, load, weight);
        }
    }
    Some(best)
}

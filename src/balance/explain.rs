//! Where a request would go and why, from the code that serves, with no state changed.

use std::sync::atomic::Ordering::Relaxed;

use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::algorithm::{Field, consistent_hash};
use super::handle::{Attempt, no_backend};
use super::health::State;
use super::pool::Pool;
use super::queue::Lane;
use super::request::{KeyValue, Request, StickyKey};
use super::roster::Rank;
use super::select::{Choice, Room};
use crate::config::Algorithm;
use crate::time::Time;

/// Backends appear by name.
#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    /// What is hashed onto the ring, after any regex.
    pub key: Option<String>,
    /// The backend that the client's table entry or cookie names.
    pub sticky: Option<String>,
    pub pinned: Option<String>,
    /// The key's owner when every backend is well.
    pub ring_owner: Option<String>,
    /// Each backend that could not take the request, and why.
    pub passed_over: Vec<(String, String)>,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Pick(String),
    /// The algorithm draws among these.
    Candidates(Vec<String>),
    /// It would wait for this.
    Wait(String),
    /// It would be refused for this cause.
    Refuse(String),
}

impl Pool {
    pub fn explain(&self, request: &Request, now: Time) -> Explanation {
        let roster = self.roster.load_full();
        let (layout, settings) = (&*roster.layout, &*roster.layout.settings);
        let name = |index: usize| layout.members[index].name.clone();
        let keys = request.keys(settings);
        let home = match keys.sticky.zip(settings.sticky.as_ref()) {
            Some((StickyKey::Table(key), rules)) => {
                let entry = self.sticky.lock(key).peek(rules, now);
                entry.and_then(|name| layout.by_name.get(&name))
            }
            Some((StickyKey::Cookie(Some(token)), _)) => layout.by_token.get(&token),
            _ => None,
        };
        let attempt = Attempt {
            keys,
            tried: request.tried,
            room: Room::Unknown,
            now,
        };
        let selection = attempt.selection(&roster, home.copied());
        let mut turns = self.rotation.load(Relaxed)..;
        let next_turn = || turns.next().unwrap_or_default();
        let choice = selection.choose(next_turn, &mut SmallRng::seed_from_u64(0));

        let field = selection.fields().find(|field| !field.is_empty());
        let everyone = || 0..roster.seats.len();
        let admitted = |&index: &usize| field.is_some_and(|field| field.admits(index));
        let bound = field.and_then(|field| selection.bound_in(field));
        let by_chance =
            bound.is_none() && keys.ring.is_none() && settings.algorithm != Algorithm::RoundRobin;
        let has_queue = settings
            .admission
            .as_ref()
            .is_some_and(|rules| rules.queue > 0);
        let verdict = match choice {
            Choice::Take(..) if by_chance && everyone().filter(admitted).count() > 1 => {
                Verdict::Candidates(everyone().filter(admitted).map(name).collect())
            }
            Choice::Take(index, _) => Verdict::Pick(name(index)),
            Choice::Wait(Lane::Verdict) => Verdict::Wait("a first probe".into()),
            Choice::Wait(_) if !has_queue => {
                Verdict::Refuse("no slot is free, and the pool has no queue".into())
            }
            Choice::Wait(_) => Verdict::Wait(match bound {
                Some(index) => format!("a free slot on {}", name(index)),
                None => "a free slot".into(),
            }),
            Choice::Nobody => Verdict::Refuse(no_backend(&roster).cause.into()),
        };

        let has_primaries = layout.members.iter().any(|member| !member.backup);
        let is_first_rank = |index: usize| layout.members[index].backup != has_primaries;
        let ring_owner = |key| consistent_hash::nearest(&roster, key, is_first_rank);
        let pinned = |key| consistent_hash::pinned(&roster, key, |_| true);
        let any_field = field.unwrap_or(Field {
            roster: &roster,
            rank: Rank::Primary,
            avoid: None,
        });
        Explanation {
            key: request.ring_key(settings).map(|key| match key {
                KeyValue::Address(address) => address.to_string(),
                KeyValue::Text(text) => String::from_utf8_lossy(text).into(),
            }),
            sticky: home.copied().map(name),
            pinned: keys.ring.and_then(pinned).map(name),
            ring_owner: keys.ring.and_then(ring_owner).map(name),
            passed_over: everyone()
                .filter(|index| !admitted(index))
                .map(|index| (name(index), why_not(any_field, index)))
                .collect(),
            verdict,
        }
    }
}

fn why_not(field: Field, index: usize) -> String {
    let seat = field.seat(index);
    let health = seat.backend.health.lock();
    match (health.state(), seat.backend.limit()) {
        (_, Some(limit)) if field.includes(index) => format!("full: {limit} in flight"),
        (State::Up, _) if seat.rank() != field.rank => "a backup, and a primary is up".into(),
        (State::Up, _) => "already tried".into(),
        (state, _) => format!("{state}: {}", health.cause),
    }
}

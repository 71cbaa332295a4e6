//! What was sent and what was seen. A request's number decides its body and that of its reply.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use bytes::Bytes;
use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::support::*;

pub fn request_body(id: u64) -> Bytes {
    body(id * 2)
}

pub fn reply_body(id: u64) -> Bytes {
    body(id * 2 + 1)
}

fn body(number: u64) -> Bytes {
    static NOISE: LazyLock<Bytes> = LazyLock::new(|| noise(MIB));
    let size = [9, 40, 100, 700, 3000, 20_000, 150_000][number as usize % 7];
    NOISE.slice(number as usize % (512 * KIB)..).slice(..size)
}

pub struct Ledger {
    seed: u64,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    issued: u64,
    arrivals: HashMap<u64, u64>,
    said_unsent: Vec<u64>,
    outcomes: BTreeMap<String, u64>,
    /// A backend's panic would be lost in its task, so faults are gathered here.
    faults: Vec<String>,
}

impl Ledger {
    pub fn new(seed: u64) -> Ledger {
        Ledger {
            seed,
            entries: Mutex::default(),
        }
    }

    pub fn issue(&self) -> u64 {
        let mut entries = self.entries.lock();
        entries.issued += 1;
        entries.issued
    }

    pub fn check(&self, holds: bool, id: u64, fault: &str) {
        if !holds {
            self.entries.lock().faults.push(format!("{id}: {fault}"));
        }
    }

    /// Notes a request's head at a backend, and gives the dice for this attempt.
    pub fn arrived(&self, id: u64, is_post: bool) -> SmallRng {
        let attempt = *self
            .entries
            .lock()
            .arrivals
            .entry(id)
            .and_modify(|n| *n += 1)
            .or_insert(1);
        self.check(attempt == 1 || !is_post, id, "a POST was repeated");
        SmallRng::seed_from_u64(self.seed << 40 ^ id << 4 ^ attempt)
    }

    /// Notes a whole reply at a client.
    pub fn replied(&self, id: u64, outcome: String, named: Option<&str>, body: &[u8]) {
        if outcome.contains("sent=?0") {
            self.entries.lock().said_unsent.push(id);
        } else if !outcome.contains("sent=?1") {
            self.check(outcome == "200", id, &format!("nobody sent a {outcome}"));
            self.check(
                named == Some(&id.to_string()),
                id,
                &format!("got the reply to {named:?}"),
            );
            self.check(body == reply_body(id), id, "a wrong body passed for whole");
        }
        self.count(outcome);
    }

    pub fn count(&self, outcome: impl Into<String>) {
        *self
            .entries
            .lock()
            .outcomes
            .entry(outcome.into())
            .or_default() += 1;
    }

    pub fn audit(&self) {
        let entries = self.entries.lock();
        println!(
            "seed {}, {} requests and sessions: {:#?}",
            self.seed, entries.issued, entries.outcomes
        );
        assert_eq!(entries.faults, [""; 0]);
        for id in &entries.said_unsent {
            assert!(
                !entries.arrivals.contains_key(id),
                "{id}: a backend saw it, yet sent=?0"
            );
        }
        for outcome in ["200", "echoed", "broken"] {
            assert!(
                entries.outcomes.contains_key(outcome),
                "nothing was {outcome}"
            );
        }
    }
}

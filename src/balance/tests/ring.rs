use proptest::prelude::*;

use super::*;
use crate::balance::backend::member::NameHash;
use crate::balance::selection::ring::Ring;

const RING: &str = "algorithm='consistent_hash'\nhash_key='path'\n";

fn owners(rig: &mut Rig, keys: usize) -> Vec<String> {
    let owner = |key| rig.serve(keyed(&format!("/{key}")));
    (0..keys).map(owner).collect()
}

/// Worked out from the formula in `ring.rs` by a separate program. If this fails, a release
/// would move every user's keys: mend the code, not the table.
#[test]
fn owners_never_change_between_releases() {
    const BACKENDS: &str = "gamma beta*2 alpha 10.0.0.4:9000*3 big/[::1]:80";
    let by_key = [
        ("10.0.0.4:9000", "a tenant-2 /index.html 1 3 4 6 ключ"),
        ("alpha", "b tenant-1 5"),
        ("beta", "2 9"),
        (
            "big/[::1]:80",
            "tenant-42 /rooms/lobby user@example.com 0 7",
        ),
        ("gamma", "tenant-3 8"),
    ];
    let mut rig = Rig::new(BACKENDS, RING);
    for (owner, keys) in by_key {
        for key in keys.split(' ') {
            assert_eq!(rig.serve(keyed(key)), owner, "{key}");
        }
    }
    let by_address = [
        (
            "10.0.0.4:9000",
            "10.1.2.3 ::ffff:10.1.2.3 2001:db8::1 2001:db8::ffff:1:2:3",
        ),
        ("alpha", "127.0.0.1"),
        ("beta", "203.0.113.200 ::1"),
        ("big/[::1]:80", "192.0.2.1"),
        ("gamma", "198.51.100.7 2001:db8:0:1::1"),
    ];
    for algorithm in ["ip_hash", "consistent_hash"] {
        let mut rig = Rig::new(BACKENDS, &format!("algorithm='{algorithm}'"));
        for (owner, clients) in by_address {
            for client in clients.split(' ') {
                assert_eq!(
                    rig.serve(Request::new(client.parse().unwrap())),
                    owner,
                    "{client}"
                );
            }
        }
    }
}

#[test]
fn shares_deviate_from_the_weights_by_three_percent_at_most() {
    const KEYS: u64 = 200_000;
    let even = |count| vec![1; count];
    for (prefix, weights) in [
        ("", even(3)),
        ("b", even(20)),
        ("app-", even(20)),
        ("10.0.0.1:80", vec![1, 2, 3, 4, 5, 6, 8, 10]),
    ] {
        let names: Vec<_> = (10..10 + weights.len())
            .map(|n| format!("{prefix}{n}"))
            .collect();
        let members = names.iter().map(|name| NameHash::of(name));
        let ring = Ring::new(&members.zip(0..).collect(), None);
        let (total, heaviest): (u32, _) = (weights.iter().sum(), weights[weights.len() - 1]);
        let mut shares = vec![0.0; weights.len()];
        for key in 0..KEYS {
            let owner = ring
                .nearest(key, heaviest, |it| Some(weights[it]), |it| &names[it])
                .unwrap();
            shares[owner] += f64::from(total) / f64::from(weights[owner]) / KEYS as f64;
        }
        let squares: f64 = shares.iter().map(|share| (share - 1.0).powi(2)).sum();
        let deviation = (squares / shares.len() as f64).sqrt();
        assert!(deviation <= 0.03, "{deviation} at {weights:?}");
    }
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn a_newcomer_takes_its_share_and_no_other_key_moves(
        weights in prop::collection::vec(1..5u32, 1..12),
        weight in 1..5u32,
    ) {
        let old = weighted(weights.clone());
        let mut rig = Rig::new(&old, RING);
        let before = owners(&mut rig, 4000);
        rig.reload(&format!("new*{weight} {old}"), RING);
        let after = owners(&mut rig, 4000);
        let moved: Vec<_> = before.iter().zip(&after).filter(|(a, b)| a != b).collect();
        prop_assert!(moved.iter().all(|(_, to)| *to == "new"));
        let expected = f64::from(weight) / f64::from(weight + weights.iter().sum::<u32>());
        prop_assert!((moved.len() as f64 / 4000.0 - expected).abs() < 0.035);
    }
}

#[test]
fn failover_gives_the_ring_without_that_backend() {
    let mut rig = Rig::new("a*2 b c d*3", RING);
    let (whole, without_b) = (
        owners(&mut rig, 500),
        owners(&mut Rig::new("d*3 c a*2", RING), 500),
    );
    for (key, _) in whole.iter().enumerate().filter(|(_, owner)| *owner == "b") {
        let (path, mut tried) = (format!("/{key}"), Tried::new());
        tried.add(&rig.lease(keyed(&path)), false);
        assert_eq!(rig.serve(again(keyed(&path), &tried)), without_b[key]);
    }
    rig.pool.set_drained("b", true, rig.now);
    assert_eq!(owners(&mut rig, 500), without_b);
    rig.pool.set_drained("b", false, rig.now);
    assert_eq!(owners(&mut rig, 500), whole);
}

#[test]
fn a_regex_hashes_its_first_group_or_else_the_whole_key() {
    let mut rig = Rig::new("a b c d", &format!("{RING}hash_key_regex='/rooms/([^/]+)'"));
    let mut plain = Rig::new("a b c d", RING);
    for room in 0..50 {
        let room = room.to_string();
        let owner = plain.serve(keyed(&room));
        assert_eq!(rig.serve(keyed(&format!("/rooms/{room}/chat"))), owner);
        assert_eq!(rig.serve(keyed(&room)), owner);
    }
}

#[test]
fn requests_without_the_key_are_spread() {
    assert_eq!(Rig::new("a b c", RING).serving(), "a b c");
}

#[test]
fn a_pin_overrides_the_ring_while_its_backend_is_usable() {
    for (algorithm, key) in [(RING, "vip"), ("algorithm='ip_hash'\n", "192.0.2.1")] {
        let owner = Rig::new("a b c", algorithm).serve(keyed(key));
        let other = if owner == "a" { "b" } else { "a" };
        let mut rig = Rig::new("a b c", &format!("{algorithm}pin={{'{key}'='{other}'}}"));
        assert_eq!(rig.serve(keyed(key)), other);
        rig.pool.set_drained(other, true, rig.now);
        assert_eq!(rig.serve(keyed(key)), owner);
    }
}

#[test]
fn bounded_loads_spill_a_hot_key_and_only_then() {
    let mut rig = Rig::new("a b c d", &format!("{RING}hash_load_factor=1.25"));
    let calm = owners(&mut Rig::new("a b c d", RING), 100);
    let held: Vec<_> = (0..160).map(|_| rig.lease(keyed("/0"))).collect();
    assert_eq!(rig.report(&calm[0]).active, 50);
    assert!(rig.pool.backends().iter().all(|one| one.active() <= 50));
    drop(held);
    assert_eq!(owners(&mut rig, 100), calm);
}

#[test]
fn a_key_waits_for_its_full_owner_and_holds_nobody_else_up() {
    let mut rig = Rig::new(
        "a b",
        &format!("{RING}pin={{x='a',y='b'}}\nadmission.max_active=1"),
    );
    let first = rig.lease(keyed("x"));
    let mut second = rig.ticket(keyed("x"));
    assert_eq!(rig.serve(keyed("y")), "b");
    assert!(rig.poll(&mut second).is_none());
    drop(first);
    assert_eq!(name(&rig.granted(&mut second)), "a");
}

#[test]
fn explain_names_the_key_the_owner_and_who_is_passed_over() {
    let mut rig = Rig::new("a b c", RING);
    let owner = rig.serve(keyed("k"));
    rig.pool.set_drained(&owner, true, rig.now);
    let explanation = rig.pool.explain(&keyed("k"), rig.now);
    let expected = Explanation {
        key: Some("k".into()),
        sticky: None,
        pinned: None,
        ring_owner: Some(owner.clone()),
        range: None,
        owners: Vec::new(),
        local_share: None,
        passed_over: vec![(owner, "drained: drained by command".into())],
        verdict: Verdict::Pick(rig.serve(keyed("k"))),
    };
    assert_eq!(explanation, expected);
}

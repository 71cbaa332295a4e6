use super::*;

const TABLE: &str = "algorithm='round_robin'\n[app.sticky]\nkey='header:user'\n";
const COOKIE: &str = "algorithm='round_robin'\nsticky={cookie='s',secret='swordfish'}";

#[test]
fn an_entry_lasts_its_ttl_from_its_last_use() {
    let mut rig = Rig::new("a b", &format!("{TABLE}ttl='10s'"));
    for _ in 0..5 {
        assert_eq!(rig.serve(keyed("ann")), "a");
        rig.wait(9_999);
    }
    rig.wait(1);
    assert_eq!(rig.pool.report(rig.now).sticky_entries, 0);
    assert_eq!(rig.serve(keyed("ann")), "b");
}

#[test]
fn a_full_table_forgets_the_least_recently_used() {
    let mut rig = Rig::new("a b", &format!("{TABLE}max_entries=3"));
    for user in ["ann", "bob", "cat", "ann", "dan"] {
        rig.wait(1);
        rig.serve(keyed(user));
    }
    let known = |user| rig.pool.explain(&keyed(user), rig.now).sticky.is_some();
    assert_eq!(
        ["ann", "bob", "cat", "dan"].map(known),
        [true, false, true, true]
    );
    rig.reload("a b", &format!("{TABLE}max_entries=1"));
    rig.wait(100);
    assert_eq!(rig.pool.report(rig.now).sticky_entries, 1);
}

#[test]
fn a_client_moves_for_good_when_its_backend_is_unusable() {
    let mut rig = Rig::new("a b", TABLE);
    assert_eq!(rig.serve(keyed("ann")), "a");
    rig.pool.set_drained("a", true, rig.now);
    assert_eq!(rig.serve(keyed("ann")), "b");
    rig.pool.set_drained("a", false, rig.now);
    assert_eq!(rig.serve(keyed("ann")), "b");
}

#[test]
fn an_entry_follows_only_a_refusal_and_only_to_a_backend_that_served() {
    for (sent, served, home) in [(false, true, "b"), (false, false, "a"), (true, true, "a")] {
        let (mut rig, mut tried) = (Rig::new("a b", TABLE), Tried::new());
        tried.add(&rig.lease(keyed("ann")), sent);
        let mut second = rig.lease(again(keyed("ann"), &tried));
        assert_eq!(name(&second), "b");
        match served {
            true => second.succeeded(MS, rig.now),
            false => second.failed(&refusal(), MS, rig.now),
        }
        assert_eq!(rig.serve(keyed("ann")), home);
    }
}

#[test]
fn a_client_waits_for_its_busy_backend() {
    let mut rig = Rig::new("a b", &format!("admission.max_active=1\n{TABLE}"));
    let first = rig.lease(keyed("ann"));
    let mut second = rig.ticket(keyed("ann"));
    drop(first);
    assert_eq!(name(&rig.granted(&mut second)), "a");
}

fn cookie(lease: &Lease) -> (String, bool) {
    let hex = lease.cookie().unwrap().to_hex();
    (str::from_utf8(&hex).unwrap().into(), lease.cookie_is_new())
}

#[test]
fn a_cookie_means_the_same_on_every_instance() {
    // The start of HMAC-SHA256("swordfish", "a").
    const A: &str = "cd61b71047e5ad02";
    assert_eq!(
        cookie(&Rig::new("a b", COOKIE).lease(anyone())),
        (A.into(), true)
    );
    let mut other = Rig::new("c b a", COOKIE);
    let lease = other.lease(keyed(A));
    assert_eq!(
        (name(&lease), cookie(&lease)),
        ("a".into(), (A.into(), false))
    );

    for (sent, moves) in [(true, false), (false, true)] {
        let mut tried = Tried::new();
        tried.add(&lease, sent);
        let (token, is_new) = cookie(&other.lease(again(keyed(A), &tried)));
        assert_eq!((token != A, is_new), (moves, moves));
    }
    for unknown in ["", "é", "0000000000000000", "cd61b71047e5ad02ff"] {
        assert!(other.lease(keyed(unknown)).cookie_is_new());
    }
}

#[test]
fn explain_changes_nothing() {
    let mut rig = Rig::new("a b c", TABLE);
    for _ in 0..2 {
        let verdict = rig.pool.explain(&keyed("ann"), rig.now).verdict;
        assert_eq!(verdict, Verdict::Pick("a".into()));
    }
    assert_eq!(rig.pool.report(rig.now).sticky_entries, 0);
    assert_eq!(rig.serve(keyed("bob")), "a");
    rig.reload("a b c+backup", "");
    let verdict = rig.pool.explain(&anyone(), rig.now).verdict;
    assert_eq!(verdict, Verdict::Candidates(vec!["a".into(), "b".into()]));
}

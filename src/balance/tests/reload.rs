use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::*;

#[test]
fn health_load_and_counters_carry_over_by_name() {
    let mut rig = Rig::new("a b c d", "");
    rig.fail("a", 5);
    rig.pool.set_drained("b", true, rig.now);
    let _held = rig.lease_on("c");
    let summary = |rig: &Rig| {
        let reports = ["a", "b", "c"].map(|name| rig.report(name));
        reports.map(|r| {
            (
                r.id, r.state, r.cause, r.since, r.active, r.selected, r.failures,
            )
        })
    };
    let before = summary(&rig);
    rig.wait(100);
    rig.reload("e c*2 b a", "algorithm='least_connections'");
    assert_eq!(summary(&rig), before);
    assert_eq!(rig.serving(), "e");
}

#[test]
fn a_removed_backend_is_reported_until_its_work_is_done() {
    let mut rig = Rig::new("a b", "");
    let held = rig.lease_on("a");
    rig.reload("b", "");
    rig.wait(100);
    assert_eq!(
        (rig.state("a"), rig.pool.active_on("a")),
        (State::Removed, Some(1))
    );
    assert_eq!(rig.serving(), "b");
    assert!(!held.is_cut());
    drop(held);
    assert_eq!(rig.pool.report(rig.now).backends.len(), 1);
    rig.wait(100);
    assert_eq!(rig.pool.active_on("a"), None);
}

#[test]
fn a_backend_that_returns_still_has_its_work_counted() {
    let rest = "admission={max_active=1,queue=0}";
    let mut rig = Rig::new("a", rest);
    let _held = rig.lease(anyone());
    rig.reload("b", rest);
    rig.reload("a", rest);
    assert_eq!(rig.refused(anyone()), Reason::QueueFull);
}

fn address(text: &str) -> config::Address {
    config::Address::Tcp(text.parse().unwrap())
}

#[test]
fn a_new_address_keeps_the_name_but_not_the_identity_or_the_verdict() {
    let mut rig = Rig::new("a b", "algorithm='round_robin'");
    let held = rig.lease_on("a");
    rig.fail("a", 5);
    let settings = rig.pool.settings();
    let mut members = Member::fixed(&settings);
    members[0].address = address("127.0.0.1:1");
    rig.pool.reconcile(settings, members, rig.now);
    let report = rig.report("a");
    assert_eq!(
        (report.state, report.active, report.failures),
        (State::Up, 1, 5)
    );
    assert_ne!(report.id, held.backend().id());
    assert_eq!(rig.pool.report(rig.now).backends.len(), 2);
}

#[test]
fn draining_a_name_covers_its_records_now_and_later() {
    let mut rig = Rig::new("big other", "");
    let (pool, settings, now) = (rig.pool.clone(), rig.pool.settings(), rig.now);
    let resolve = |addresses: &[&str]| {
        let record = |text: &&str| Member::record(&settings.backends[0], address(text));
        let mut members = Member::fixed(&settings).split_off(1);
        members.extend(addresses.iter().map(record));
        pool.reconcile(settings.clone(), members, now);
    };
    resolve(&["10.0.0.1:80", "10.0.0.2:80"]);
    assert_eq!(pool.set_drained("big", true, now).unwrap().len(), 2);
    resolve(&["10.0.0.3:80"]);
    assert_eq!(rig.serving(), "other");
    pool.set_drained("big", false, now);
    pool.set_drained("big/10.0.0.3:80", true, now);
    resolve(&["10.0.0.3:80", "10.0.0.4:80"]);
    assert_eq!(rig.serving(), "big/10.0.0.4:80 other");
    assert!(pool.set_drained("nobody", true, now).is_none());
}

#[test]
fn the_operators_word_holds_until_the_files_changes() {
    let mut rig = Rig::new("a+drain b", "");
    assert_eq!(rig.serving(), "b");
    rig.pool.set_drained("a", false, rig.now);
    rig.reload("a+drain b", "");
    assert_eq!(rig.serving(), "a b");
    rig.reload("a b", "");
    rig.reload("a+drain b", "");
    assert_eq!(rig.serving(), "b");
}

#[test]
fn turning_probes_on_or_off_stops_no_traffic() {
    let mut rig = Rig::new("a", "");
    rig.reload("a", "health.fall=1");
    assert_eq!(rig.serving(), "a");
    rig.probe("a", Err("refused"));
    assert_eq!(rig.state("a"), State::Down);
    rig.reload("a", "");
    assert_eq!(rig.serving(), "a");
}

#[test]
fn no_request_is_refused_while_reloads_swap_every_backend() {
    let mut rig = Rig::new("a", "");
    let files = ["a+drain b", "a b+drain", "c", "d"].map(|backends| rig.prepare(backends, ""));
    let (pool, now, done) = (rig.pool.clone(), rig.now, AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for file in files.iter().cycle().take(4000) {
                pool.commit(file.clone(), now);
            }
            done.store(true, SeqCst);
        });
        while !done.load(SeqCst) {
            rig.serve(anyone());
        }
    });
}

#[test]
fn a_preview_counts_who_would_move_and_moves_nobody() {
    let rest = "algorithm='consistent_hash'\nhash_key='path'\nsticky.key='path'";
    let mut rig = Rig::new("a b c d", rest);
    let served_by_d = |key: &u32| rig.serve(keyed(&key.to_string())) == "d";
    let on_d = (0..200).filter(served_by_d).count();
    let preview = |backends, rest| rig.pool.preview(&rig.prepare(backends, rest), rig.now);
    let without_d = preview("a b c", rest);
    assert!((without_d.ring_share.unwrap() - 0.25).abs() < 0.02);
    assert_eq!(without_d.sticky_clients, on_d);
    let plain = preview("a b c d", "");
    assert_eq!((plain.ring_share, plain.sticky_clients), (None, 200));
    assert_eq!(rig.serving(), "a b c d");
}

#[test]
fn an_upgrade_keeps_verdicts_drains_and_sticky_clients() {
    let (backends, rest) = (
        "a b down ejected drained",
        "health.fall=1\nsticky.key='path'",
    );
    let mut old = Rig::new(backends, rest);
    for name in backends.split(' ') {
        old.probe(name, Ok(()));
    }
    old.probe("down", Err("status 503"));
    old.fail("ejected", 5);
    old.pool.set_drained("drained", true, old.now);
    let homes = |rig: &mut Rig| Vec::from_iter((0..50).map(|n| rig.serve(keyed(&n.to_string()))));
    let before = homes(&mut old);
    old.wait(4_000);
    let json = serde_json::to_string(&old.pool.save(old.now)).unwrap();

    let mut new = Rig::new(backends, rest);
    new.rng = Xoshiro256PlusPlus::seed_from_u64(2);
    let later_version = json.replace("\"version\":1", "\"version\":2");
    new.pool
        .restore(serde_json::from_str(&later_version).unwrap(), new.now);
    assert_eq!(new.state("a"), State::Pending);
    new.pool
        .restore(serde_json::from_str(&json).unwrap(), new.now);
    for name in backends.split(' ') {
        let summary = |rig: &Rig| {
            let report = rig.report(name);
            (report.state, report.cause, rig.now.since(report.since))
        };
        assert_eq!(summary(&new), summary(&old));
    }
    assert_eq!(homes(&mut new), before);
    new.wait(6_000);
    assert_eq!(new.state("ejected"), State::Trial);
}

#[test]
fn an_upgrade_keeps_a_learned_limit_and_a_slow_start() {
    let rest = "admission.max_active='adaptive'\nslow_start='1m'\nalgorithm='round_robin'";
    let old = Rig::new("a", rest);
    old.pool.backends()[0].resume_limit(200);
    old.reload("a b", rest);
    let mut new = Rig::new("a b", rest);
    new.pool.restore(old.pool.save(old.now), new.now);
    assert_eq!(new.pool.backends()[0].limit(), Some(200));
    assert_eq!(new.shares(210)["b"], 10);
}

#[test]
fn a_name_can_be_drained_before_it_resolves() {
    let (settings, now) = (settings("later", ""), Time::ZERO);
    let pool = Pool::new(settings.clone(), Vec::new(), now);
    assert!(pool.set_drained("later", true, now).is_some());
    let record = Member::record(
        &settings.backends[0],
        "10.0.0.1:80"
            .parse::<std::net::SocketAddr>()
            .map(config::Address::Tcp)
            .unwrap(),
    );
    pool.reconcile(settings, vec![record], now);
    assert!(pool.is_drained("later"));
    pool.set_drained("later", false, now);
    assert!(!pool.is_drained("later"));
}

#[test]
fn a_member_is_down_for_as_long_as_its_source_says() {
    let mut rig = Rig::new("a b", "");
    let mut members = Member::fixed(&rig.pool.settings());
    members[1].down = Some("no route");
    rig.pool.reconcile(rig.pool.settings(), members, rig.now);
    let report = rig.report("b");
    assert_eq!((report.state, &*report.cause), (State::Down, "no route"));
    assert_eq!(rig.serving(), "a");
    rig.reload("a b", "");
    assert_eq!(rig.serving(), "a b");
}

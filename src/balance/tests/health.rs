use super::*;

const PROBES: &str = "health={rise=2,fall=3}\n";

fn probed(backends: &str, rest: &str) -> Rig {
    let rig = Rig::new(backends, rest);
    for backend in rig.pool.backends() {
        rig.probe(backend.name(), Ok(()));
    }
    rig
}

#[test]
fn probes_take_fall_failures_in_a_row_and_rise_passes() {
    let mut rig = probed("a b", PROBES);
    let bad = Err("status 503");
    for result in [bad, bad, Ok(()), bad, bad] {
        rig.probe("a", result);
        assert_eq!(rig.state("a"), State::Up);
    }
    rig.wait(5);
    rig.probe("a", bad);
    let report = rig.report("a");
    assert_eq!(
        (&*report.cause, report.since),
        ("probe: status 503, 3 in a row", rig.now)
    );
    for result in [Ok(()), bad, Ok(())] {
        rig.probe("a", result);
        assert_eq!(rig.serving(), "b");
    }
    rig.probe("a", Ok(()));
    assert_eq!(rig.serving(), "a b");
}

#[test]
fn requests_wait_for_the_first_verdict_rather_than_use_a_backup() {
    let mut rig = Rig::new("a b c+backup", PROBES);
    rig.probe("c", Ok(()));
    let mut early = rig.ticket(anyone());
    rig.probe("a", Err("refused"));
    assert!(rig.poll(&mut early).is_none());
    rig.probe("b", Ok(()));
    assert_eq!(name(&rig.granted(&mut early)), "b");
}

#[test]
fn a_pool_with_every_backend_down_refuses() {
    let mut rig = Rig::new("a", PROBES);
    let mut early = rig.ticket(anyone());
    rig.probe("a", Err("refused"));
    assert_eq!(rig.turned_away(&mut early), Some(Reason::NoBackend));
    assert_eq!(rig.refused(anyone()), Reason::NoBackend);
}

#[test]
fn at_the_start_a_key_waits_for_its_owner_but_not_for_a_later_newcomer() {
    let rest = format!("{PROBES}algorithm='consistent_hash'\nhash_key='path'\n");
    let mut rig = Rig::new("a b", &format!("{rest}pin={{k='b'}}"));
    rig.probe("a", Ok(()));
    let mut early = rig.ticket(keyed("k"));
    rig.probe("b", Ok(()));
    assert_eq!(name(&rig.granted(&mut early)), "b");
    rig.reload("a b c", &format!("{rest}pin={{k='c'}}"));
    assert_ne!(rig.serve(keyed("k")), "c");
}

#[test]
fn close_on_down_cuts_only_the_leases_from_before() {
    for cuts in [true, false] {
        let mut rig = probed(
            "a",
            &format!("health={{rise=1,fall=1,close_on_down={cuts}}}"),
        );
        let old = rig.lease(anyone());
        assert!(!old.is_cut());
        assert_eq!(rig.probe("a", Err("refused")), cuts);
        assert!(!rig.probe("a", Err("refused")));
        rig.probe("a", Ok(()));
        assert_eq!((old.is_cut(), rig.lease(anyone()).is_cut()), (cuts, false));
    }
}

#[test]
fn backups_serve_only_while_no_primary_does() {
    let mut rig = Rig::new("a b+backup c+backup", "");
    assert_eq!(rig.serving(), "a");
    rig.fail("a", 5);
    assert_eq!(rig.serving(), "b c");
    rig.wait(10_000);
    assert_eq!(rig.serving(), "a");
}

#[test]
fn ejection_doubles_up_to_its_limit_and_ends_with_one_trial() {
    let mut rig = Rig::new("a b", "passive.max_eject='30s'");
    rig.fail("a", 4);
    rig.lease_on("a").succeeded(MS, rig.now);
    rig.fail("a", 4);
    assert_eq!(rig.state("a"), State::Up);
    rig.fail("a", 1);
    let cause = "passive: connect_failed: refused, 5 in a row; out for 10s";
    assert_eq!(rig.report("a").cause, cause);
    for seconds in [10, 20, 30, 30] {
        rig.wait(seconds * 1000 - 1);
        assert_eq!(rig.serving(), "b");
        rig.wait(1);
        // A trial that shows nothing is offered again.
        drop(rig.lease_on("a"));
        let mut trial = rig.lease_on("a");
        assert_eq!(rig.serving(), "b");
        trial.failed(&refusal(), MS, rig.now);
    }
    rig.wait(30_000);
    assert_eq!(rig.serving(), "a b");
    rig.wait(30_001);
    rig.fail("a", 5);
    assert_eq!(rig.report("a").cause, cause);
}

#[test]
fn the_last_usable_backend_is_never_ejected() {
    let mut rig = Rig::new("a b", "");
    rig.fail("a", 5);
    rig.fail("b", 50);
    assert_eq!(
        (rig.state("a"), rig.state("b")),
        (State::Ejected, State::Up)
    );
}

#[test]
fn an_ejected_backend_is_better_than_none() {
    let mut rig = Rig::new("a b", "");
    rig.fail("a", 5);
    let mut tried = Tried::new();
    tried.add(&rig.lease(anyone()), false);
    assert_eq!(rig.serve(again(anyone(), &tried)), "a");
    assert_eq!(rig.state("a"), State::Up);

    rig.fail("a", 5);
    rig.pool.set_drained("b", true, rig.now);
    assert_eq!(rig.serving(), "a");
}

#[test]
fn only_the_backends_own_faults_count() {
    let mut rig = Rig::new("a b", "passive={failures=1,on=[503]}");
    for reason in [Reason::ClientGone, Reason::LocalResources, Reason::Deadline] {
        rig.lease_on("a")
            .failed(&Failure::new(reason, ""), MS, rig.now);
    }
    rig.lease_on("a")
        .failed(&refusal().blameless(), MS, rig.now);
    rig.lease_on("a")
        .replied(StatusCode::BAD_GATEWAY, MS, rig.now);
    assert_eq!((rig.state("a"), rig.report("a").failures), (State::Up, 0));
    rig.lease_on("a")
        .replied(StatusCode::SERVICE_UNAVAILABLE, MS, rig.now);
    assert_eq!(
        (rig.state("a"), rig.report("a").failures),
        (State::Ejected, 1)
    );
}

#[test]
fn replies_that_break_off_count_in_a_row() {
    let mut rig = Rig::new("a b", "");
    for _ in 0..5 {
        assert_eq!(rig.state("a"), State::Up);
        let mut lease = rig.lease_on("a");
        lease.replied(StatusCode::OK, MS, rig.now);
        lease.failed(&Failure::new(Reason::BackendClosed, ""), MS, rig.now);
    }
    assert_eq!(
        (rig.state("a"), rig.report("a").failures),
        (State::Ejected, 5)
    );
}

#[test]
fn zero_failures_turns_passive_checks_off() {
    let mut rig = Rig::new("a b", "passive.failures=0");
    rig.fail("a", 50);
    assert_eq!(rig.state("a"), State::Up);
}

#[test]
fn slow_start_ramps_a_newcomer_but_not_the_first_backends() {
    let rest = "algorithm='round_robin'\nslow_start='19s'";
    let mut rig = Rig::new("a", rest);
    assert!(!rig.report("a").warming);
    rig.reload("a b", rest);
    for (wait, share) in [(0, 40), (9_000, 280), (10_000, 420)] {
        rig.wait(wait);
        assert_eq!(rig.shares(840)["b"], share);
    }
    assert!(!rig.report("b").warming);
}

#[test]
fn in_a_large_pool_a_fall_acts_at_once_and_a_rise_by_the_next_tick() {
    let mut rig = probed(
        &weighted([1; 200]),
        "algorithm='round_robin'\nhealth={rise=1,fall=1}",
    );
    rig.wait(100);
    rig.probe("b7", Err("refused"));
    assert!(!rig.shares(400).contains_key("b7"));
    rig.wait(100);
    rig.probe("b7", Ok(()));
    rig.wait(100);
    assert_eq!(rig.shares(400)["b7"], 2);
}

#[test]
fn what_probes_found_during_a_drain_is_the_cause_after_it() {
    let rig = Rig::new("a b", "health.fall=1");
    rig.probe("b", Ok(()));
    rig.pool.set_drained("b", true, rig.now);
    rig.probe("b", Err("status 503"));
    rig.pool.set_drained("b", false, rig.now);
    let report = rig.report("b");
    assert_eq!(
        (report.state, &*report.cause),
        (State::Down, "probe: status 503")
    );
}

#[test]
fn a_retry_waits_for_the_first_probe_of_a_replacement() {
    let (mut rig, mut tried) = (Rig::new("old", "health.fall=1"), Tried::new());
    rig.probe("old", Ok(()));
    tried.add(&rig.lease(anyone()), true);
    rig.reload("new", "health.fall=1");
    let mut ticket = rig.ticket(again(anyone(), &tried));
    rig.probe("new", Ok(()));
    assert_eq!(name(&rig.granted(&mut ticket)), "new");
}

#[test]
fn a_rolling_restart_without_probes_leaves_most_of_the_pool_at_work() {
    let mut rig = Rig::new("a b c d", "");
    for (restarting, serving) in [
        ("a", "b c d"),
        ("b", "a c d"),
        ("c", "a b d"),
        ("d", "a b c"),
    ] {
        rig.fail(restarting, 5);
        rig.wait(500);
        assert_eq!(rig.serving(), serving);
    }
}

use super::*;

const ERROR: StatusCode = StatusCode::INTERNAL_SERVER_ERROR;

impl Rig {
    /// Sends a request every 10 ms for that long. `end` reports each, given its number.
    fn run(&mut self, seconds: u32, request: Request, end: impl Fn(&mut Lease, u32, Time)) {
        for number in 0..seconds * 100 {
            end(&mut self.lease(request), number, self.now);
            self.wait(10);
        }
    }

    fn ejections(&self) -> u64 {
        self.pool.report(self.now).ejections
    }
}

fn reply(lease: &mut Lease, fails: bool, now: Time) {
    lease.replied(if fails { ERROR } else { StatusCode::OK }, MS, now);
}

fn closed() -> Failure {
    Failure::new(Reason::BackendClosed, "").after_sending()
}

#[test]
fn comparison_ejects_at_most_half_of_a_pool() {
    let mut rig = Rig::new("a b c d e", "passive.eject='1h'");
    rig.run(20, anyone(), |lease, _, now| {
        reply(lease, *name(lease) < *"e", now)
    });
    assert_eq!((rig.ejections(), rig.state("e")), (2, State::Up));
}

#[test]
fn an_outlier_stays_out_while_its_trial_fails_and_returns_on_probation() {
    let mut rig = Rig::new("a b", "");
    let a_fails = |lease: &mut Lease, _, now| reply(lease, name(lease) == "a", now);
    rig.run(15, anyone(), a_fails);
    assert_eq!(
        rig.report("a").cause,
        "trial request: an error again; out for 20s"
    );
    rig.wait(20_000);
    assert_eq!(rig.serving(), "a b");
    rig.wait(500);
    rig.run(2, anyone(), a_fails);
    assert_eq!(rig.state("a"), State::Ejected);
    rig.reload("a b", "passive.outliers=false");
    assert_eq!(rig.state("a"), State::Up);
}

#[test]
fn errors_in_step_with_round_robin_eject_nobody() {
    for (backends, period) in [("a b", 2), ("a b c", 3), ("a b c d", 2), ("a b", 10)] {
        let mut rig = Rig::new(backends, "algorithm='round_robin'");
        rig.run(20, anyone(), |lease, number, now| {
            reply(lease, number % period == 0, now)
        });
        assert_eq!(rig.ejections(), 0, "{backends}");
    }
}

#[test]
fn half_a_second_of_errors_ejects_nobody() {
    let mut rig = Rig::new("a b c", "");
    rig.run(20, anyone(), |lease, number, now| {
        reply(lease, name(lease) == "a" && number % 270 < 50, now)
    });
    assert_eq!(rig.ejections(), 0);
}

#[test]
fn one_clients_errors_and_long_polls_do_not_eject_the_backend_that_it_is_bound_to() {
    for rest in [
        "sticky.key='path'",
        "algorithm='consistent_hash'\nhash_key='path'",
    ] {
        let mut rig = Rig::new("a b c", rest);
        for round in 0..200 {
            reply(&mut rig.lease(keyed("errs")), true, rig.now);
            let gone = Failure::new(Reason::ClientGone, "");
            rig.lease(keyed("polls")).failed(&gone, 1000 * MS, rig.now);
            rig.serve(keyed(&round.to_string()));
            rig.wait(100);
        }
        assert_eq!(rig.ejections(), 0, "{rest}");
    }
}

#[test]
fn strays_do_not_make_one_clients_failures_the_backends() {
    let gone = Failure::new(Reason::ClientGone, "");
    let mut rig = Rig::new("a b c", "sticky.key='path'");
    for round in 0..3000 {
        rig.lease(keyed("polls")).failed(&gone, 1000 * MS, rig.now);
        reply(&mut rig.lease(keyed("errs")), true, rig.now);
        let mut other = rig.lease(keyed(&round.to_string()));
        match round % 50 {
            0 => other.failed(&gone, 1000 * MS, rig.now),
            _ => reply(&mut other, false, rig.now),
        }
        rig.wait(10);
    }
    assert_eq!(rig.ejections(), 0);
}

#[test]
fn a_backend_that_fails_all_its_sticky_clients_is_ejected() {
    let mut rig = Rig::new("a b c", "sticky.key='path'");
    let clients = Vec::from_iter((0..60).map(|n| n.to_string()));
    clients.iter().for_each(|it| drop(rig.serve(keyed(it))));
    for client in clients.iter().cycle().take(500) {
        let mut lease = rig.lease(keyed(client));
        let fails = name(&lease) == "a";
        reply(&mut lease, fails, rig.now);
        rig.wait(10);
    }
    assert_eq!((rig.ejections(), rig.state("a")), (1, State::Ejected));
}

#[test]
fn one_clients_simultaneous_timeouts_are_no_run_of_faults() {
    let timeout = Failure::new(Reason::ResponseTimeout, "").after_sending();
    let mut rig = Rig::new("a b c", "algorithm='consistent_hash'\nhash_key='path'");
    for mut lease in [(); 20].map(|()| rig.lease(keyed("slow"))) {
        lease.failed(&timeout, 1000 * MS, rig.now);
    }
    assert_eq!(rig.ejections(), 0);
}

#[test]
fn grpc_statuses_in_trailers_count_if_they_are_the_servers() {
    for (code, ejections) in [(5, 0), (13, 1)] {
        let mut rig = Rig::new("a b", "");
        rig.run(5, anyone(), |lease, _, now| {
            reply(lease, false, now);
            lease.grpc_trailers(if name(lease) == "a" { code } else { 0 }, now);
        });
        assert_eq!(rig.ejections(), ejections);
    }
}

#[test]
fn one_lost_connection_is_one_fault_however_many_requests_it_carried() {
    let mut rig = Rig::new("a b", "algorithm='round_robin'");
    for _ in 0..5 {
        assert_eq!(rig.state("a"), State::Up);
        let streams = [(); 20].map(|()| rig.lease_on("a"));
        streams
            .into_iter()
            .for_each(|mut lease| lease.failed(&closed(), MS, rig.now));
    }
    assert_eq!(rig.state("a"), State::Ejected);
}

#[test]
fn backends_that_drop_what_another_then_serves_are_all_ejected() {
    let mut rig = Rig::new("a b c d", "");
    for _ in 0..100 {
        let mut tried = Tried::new();
        loop {
            let mut lease = rig.lease(again(anyone(), &tried));
            if name(&lease) == "d" {
                break reply(&mut lease, false, rig.now);
            }
            lease.failed(&closed(), MS, rig.now);
            tried.add_broken(&lease);
        }
    }
    assert_eq!((rig.ejections(), rig.state("d")), (3, State::Up));
}

#[test]
fn a_slow_backend_takes_work_only_when_the_others_are_busy() {
    for algorithm in ["power_of_two", "least_connections"] {
        let mut rig = Rig::new("a b slow slow2", &format!("algorithm='{algorithm}'"));
        rig.run(3, anyone(), |lease, _, now| {
            let latency = if name(lease).starts_with("slow") {
                80
            } else {
                10
            };
            lease.replied(StatusCode::OK, latency * MS, now);
        });
        assert_eq!(rig.report("slow").slowdown, Some(8));
        let held = [(); 40].map(|()| rig.lease(anyone()));
        let first_slow = held.iter().position(|it| name(it).starts_with("slow"));
        assert!(
            first_slow.is_some_and(|position| position >= 8),
            "{algorithm}: {first_slow:?}"
        );
    }
}

#[test]
fn quick_refusals_make_no_peer_look_slow() {
    let mut rig = Rig::new("a b", "");
    rig.run(5, anyone(), |lease, _, now| match &*name(lease) {
        "a" => lease.replied(StatusCode::NOT_FOUND, MS, now),
        _ => lease.replied(StatusCode::OK, 50 * MS, now),
    });
    assert_eq!(rig.report("b").slowdown, None);
}

#[test]
fn what_every_request_suffers_ejects_nobody() {
    let gone = Failure::new(Reason::ClientGone, "");
    for backends in ["a b", "a*1000 b", "a*20 b c"] {
        for percent in [100, 90, 70] {
            let mut rig = Rig::new(backends, "");
            let is_hit = |number: u32| number.wrapping_mul(2_654_435_761) % 100 < percent;
            rig.run(100, anyone(), |lease, number, now| {
                reply(lease, is_hit(number), now)
            });
            rig.run(100, anyone(), |lease, number, now| match is_hit(number) {
                true => lease.failed(&gone, 1000 * MS, now),
                false => reply(lease, false, now),
            });
            assert_eq!(rig.ejections(), 0, "{backends} {percent}");
        }
    }
}

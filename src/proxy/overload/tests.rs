use std::time::Duration;

use super::Activity::{Busy, Idle, Stalled};
use super::*;
use crate::time::Time;

const NOW: Time = Time::from_nanos(100_000_000_000);

fn gauge(used: usize) -> Gauge {
    Gauge {
        used,
        limit: 1600,
        step: 100,
    }
}

/// For each group: its client, how many connections, what they do, and for how many milliseconds.
fn tasks(groups: &[(u64, usize, Activity, u64)]) -> Vec<TaskReport> {
    let each = groups.iter().flat_map(|group| vec![group; group.1]);
    let report =
        |(key, &(client, _, activity, age)): (usize, &(u64, usize, Activity, u64))| TaskReport {
            worker: 0,
            key,
            client,
            kind: Kind::Connection { frontend: 0 },
            usage: Usage::CONNECTION,
            activity,
            since: Time::from_nanos(NOW.as_nanos() - Duration::from_millis(age).as_nanos() as u64),
        };
    each.enumerate().map(report).collect()
}

/// How many tasks of clients 0 to 2 are ended.
fn ended(tasks: &[TaskReport], descriptors: usize, waiting: &[u64]) -> [usize; 3] {
    let vacancy = |&client| Vacancy {
        frontend: 0,
        client,
    };
    let shortage = Shortage {
        gauges: [gauge(0), gauge(descriptors)],
        vacancies: waiting.iter().map(vacancy).collect(),
        now: NOW,
    };
    let ended = choose(tasks, &shortage).tasks;
    [0, 1, 2].map(|client| ended.iter().filter(|it| it.client == client).count())
}

#[test]
fn any_number_of_greedy_clients_leave_room_for_a_light_one() {
    for count in [1, 2, 10, 50] {
        let (mut held, mut used) = (vec![0; count], 0);
        for turn in 0..10_000 {
            let heaviest = held.iter().copied().max().unwrap();
            let own = &mut held[turn % count];
            if judge(Resource::Descriptors, gauge(used), *own, heaviest) == Verdict::Admit {
                (*own, used) = (*own + 1, used + 1);
            }
        }
        assert!((1300..=1400).contains(&used), "{count} clients hold {used}");
        assert_eq!(
            judge(Resource::Descriptors, gauge(used), 2, held[0]),
            Verdict::Admit
        );
    }
    assert_eq!(
        judge(Resource::Descriptors, gauge(1500), 2, 2),
        Verdict::Wait
    );
}

#[test]
fn idle_connections_go_first_and_the_heaviest_clients_before_others() {
    let all = tasks(&[
        (0, 700, Idle, 500),
        (1, 650, Idle, 9000),
        (2, 100, Stalled, 9000),
    ]);
    assert_eq!(ended(&all, 1299, &[]), [0, 0, 0]);
    assert_eq!(ended(&all, 1300, &[]), [25, 0, 0]);
    assert_eq!(ended(&all, 1425, &[]), [100, 50, 0]);
}

#[test]
fn only_what_has_stalled_for_a_second_is_cut_and_only_when_critical() {
    let all = tasks(&[
        (0, 1000, Busy, 9000),
        (1, 300, Stalled, 900),
        (2, 100, Stalled, 1000),
    ]);
    assert_eq!(ended(&all, 1399, &[]), [0, 0, 0]);
    assert_eq!(ended(&all, 1400, &[]), [0, 0, 25]);
    assert_eq!(ended(&all, 1600, &[]), [0, 0, 100]);
}

#[test]
fn a_place_is_made_at_the_cost_of_the_heaviest_client() {
    let young = tasks(&[(0, 9, Idle, 10), (1, 1, Idle, 9000)]);
    assert_eq!(ended(&young, 0, &[2]), [0, 0, 0]);
    let idle = tasks(&[(0, 9, Idle, 100), (1, 1, Idle, 9000)]);
    assert_eq!(ended(&idle, 0, &[2, 2]), [2, 0, 0]);
    let stalled = tasks(&[(0, 9, Stalled, 1000), (1, 1, Stalled, 9000)]);
    assert_eq!(ended(&stalled, 0, &[2]), [1, 0, 0]);
    assert_eq!(ended(&stalled, 0, &[0]), [0, 0, 0]);
}

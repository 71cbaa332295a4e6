//! Each incident is ridden out, and each false alarm passes unnoticed: as shipped, and in a sweep.

use humantime::{format_duration, parse_duration};
use toml::Value;

use super::*;

/// What must hold of a scenario's rows, given its shortest service time in ms.
type Check = fn(&[Row], f64) -> bool;

const CASES: &[(&str, Check)] = &[
    // Half of the requests are all that the pool can serve.
    ("incident-overload", |rows, _| {
        1.0 - lost(&rows[0]) >= 0.8 / 2.0
    }),
    ("incident-slow", |rows, ms| {
        rows[0].p99_ms <= Some(3.0 * ms) && lost(&rows[0]) == 0.0
    }),
    ("incident-errors", |rows, _| lost(&rows[0]) <= 0.01),
    ("incident-hang", |rows, _| {
        rows[0].ejections > 0 && lost(&rows[0]) <= 0.01
    }),
    ("incident-pauses", |rows, ms| {
        rows[0].p99_ms <= Some(4.0 * ms) && lost(&rows[0]) == 0.0
    }),
    ("incident-greedy", |rows, _| {
        rows[0].served["modest"] >= 0.95
    }),
    ("no-alarm-bad-endpoint", no_alarm),
    ("no-alarm-burst", no_alarm),
    ("no-alarm-busy", no_alarm),
    ("no-alarm-cold-start", no_alarm),
    ("no-alarm-hot-shard", no_alarm),
    ("no-alarm-long-polls", no_alarm),
    ("no-alarm-poison", no_alarm),
    ("no-alarm-quiet", no_alarm),
    ("no-alarm-restart", no_alarm),
    ("no-alarm-slower-mix", no_alarm),
    ("no-alarm-streams", no_alarm),
    ("no-alarm-unequal", no_alarm),
];

fn lost(row: &Row) -> f64 {
    row.refused + row.failed + row.gave_up
}

/// An adaptive limit that was asked for may test itself, at the cost of a few refusals.
fn no_alarm(rows: &[Row], _: f64) -> bool {
    rows.iter().all(|row| {
        let least = if row.name == "adaptive" { 0.95 } else { 1.0 };
        let is_served =
            row.served.values().all(|&share| share >= least) && row.refused <= 1.0 - least;
        row.ejections + row.collapses == 0 && is_served
    })
}

fn file(name: &str) -> Value {
    toml::from_str(&std::fs::read_to_string(folder().join(format!("{name}.toml"))).unwrap())
        .unwrap()
}

fn service_ms(scenario: &Scenario) -> f64 {
    use scenario::Service::*;
    let (Constant(time) | Exponential(time) | HeavyTailed(time)) = scenario.models[0].service;
    time.as_secs_f64() * 1e3
}

/// The table of results, if they fail the check.
fn failure(scenario: &Scenario, check: Check) -> Option<String> {
    let compared = scenario.variants.iter().filter(|it| it.name != "off");
    let rows: Vec<_> = compared
        .map(|it| engine::run(scenario, it, |_| ()))
        .collect();
    (!check(&rows, service_ms(scenario))).then(|| table::render(&rows))
}

#[test]
fn incidents_are_ridden_out_and_false_alarms_pass_unnoticed() {
    for &(name, check) in CASES {
        let scenario = parse(&toml::to_string(&file(name)).unwrap()).unwrap();
        if let Some(table) = failure(&scenario, check) {
            panic!("{name}\n{table}");
        }
    }
}

/// An overload that begins at 20 s, after `before` requests a second.
fn flood(before: u32, rate: u32, service: &str, events: &str) -> Row {
    let [row] = simulate(&format!(
        "warm_up='40s'\nduration='10s'\npatience='250ms'\nvariants.default={{}}\nevents=[{events}]
         arrivals=[{{rate='{before}/s'}},{{rate='{rate}/s',from='20s'}}]
         backends={{name='app',count=2,concurrency=4,service={service}}}"
    ));
    row
}

#[test]
fn the_guard_catches_a_flood_of_any_size_at_a_quiet_or_a_busy_pool() {
    for service in ["'40ms'", "{exponential='40ms'}"] {
        for (before, rate) in [(1, 220), (150, 70), (1, 400), (1, 2000), (100, 2000)] {
            let row = flood(before, rate, service, "");
            assert!(
                row.goodput >= 160.0,
                "{service} {before} {rate}: {}",
                row.goodput
            );
        }
    }
}

#[test]
fn the_guard_lets_go_when_limiting_does_not_help() {
    let row = flood(1, 400, "'40ms'", "{at='22s',backend='app',action='hang'}");
    assert_eq!((row.collapses, row.refused), (1, 0.0));
    // Every client waits at a backend, and none in the queue.
    assert_near(row.attempts_per_request, 1.0, 0.001);
}

#[test]
fn clients_that_turn_hasty_are_no_collapse() {
    let [row] = simulate(
        "duration='30s'\nvariants.default={}\nbackends={count=2,service='40ms'}
         arrivals=[{rate='100/s'},{rate='300/s',until='5s'},{rate='300/s',from='5s',patience='20ms'}]",
    );
    assert_eq!(row.collapses + row.ejections, 0);
}

#[test]
fn one_busy_client_that_turns_hasty_is_no_collapse() {
    let [row] = simulate(
        "duration='30s'\nvariants.default={}\nbackends={count=2,service='40ms'}
         arrivals=[{rate='20/s'},{rate='900/s',until='5s'},{rate='900/s',from='5s',patience='20ms'}]",
    );
    assert_eq!(row.collapses + row.ejections, 0);
}

#[test]
fn a_hang_is_seen_by_clients_with_little_patience() {
    let [row] = simulate(
        "warm_up='10s'\nduration='3s'\npatience='500ms'\nvariants.default={}\narrivals=[{rate='200/s'}]
         backends=[{name='hung',service='200ms'},{count=3,service='200ms'}]
         events=[{at='5s',backend='hung',action='hang'}]",
    );
    assert_eq!(row.gave_up, 0.0);
}

/// Stretches requests by `time`, and keeps the load on each of `size` times the backends.
fn rescale(key: &str, value: &mut Value, time: f64, size: f64) {
    match value {
        // One hot key does not grow with the pool.
        Value::Table(table) => {
            let size = if table.get("name") == Some(&"hot".into()) {
                1.0
            } else {
                size
            };
            let pauses = key == "pauses";
            table.iter_mut().for_each(|(key, value)| {
                rescale(if pauses { "service" } else { key }, value, time, size)
            });
        }
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| rescale(key, item, time, size)),
        Value::String(text) if key == "rate" => {
            let (count, unit) = text.split_once('/').unwrap();
            *text = format!("{}/{unit}", count.parse::<f64>().unwrap() * size / time);
        }
        Value::String(text) => {
            // The rules take some seconds however quick the requests are, so no run is shortened.
            let is_of_a_request = ["service", "exponential", "patience"].contains(&key);
            let factor = if is_of_a_request { time } else { time.max(1.0) };
            if let Ok(duration) = parse_duration(text) {
                *text = format_duration(duration.mul_f64(factor)).to_string();
            }
        }
        _ => {}
    }
}

/// A shipped scenario with about that many backends, the first of which take `ms`.
fn resized(name: &str, backends: f64, ms: f64) -> Option<Scenario> {
    let mut file = file(name);
    let shipped = parse(&toml::to_string(&file).unwrap()).unwrap();
    let resize = |group: &mut Value| {
        let before = group["count"].as_integer().unwrap() as f64;
        let after = (before * backends / shipped.models.len() as f64)
            .round()
            .max(1.0);
        group["count"] = Value::Integer(after as i64);
        after / before
    };
    let sizes: Vec<_> = file["backends"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .map(resize)
        .collect();
    file.as_table_mut()
        .unwrap()
        .entry("patience")
        .or_insert("10s".into());
    rescale("", &mut file, ms / service_ms(&shipped), sizes[0]);
    let mut scenario = parse(&toml::to_string(&file).unwrap()).ok()?;
    for variant in &mut scenario.variants {
        let pool = std::sync::Arc::make_mut(&mut variant.pool);
        pool.timeouts.response = None;
        // An ejection or a queue must be in proportion to help. False alarms keep the defaults.
        if name.starts_with("incident") {
            let stretch = (ms / service_ms(&shipped)).max(1.0);
            pool.passive.eject = pool.passive.eject.mul_f64(stretch);
            pool.passive.max_eject = pool.passive.max_eject.mul_f64(stretch);
            if let Some(admission) = &mut pool.admission {
                admission.queue *= (backends as usize).div_ceil(100);
                admission.queue_timeout = admission.queue_timeout.map(|it| it.mul_f64(stretch));
            }
        }
    }
    Some(scenario)
}

/// `SWEEP` picks scenarios by a part of their name. The very largest runs are left out.
#[test]
#[ignore = "takes minutes; run it with --release"]
fn sweep() {
    let wanted = std::env::var("SWEEP").unwrap_or_default();
    let (mut runs, mut failures) = (0, 0);
    for &(name, check) in CASES.iter().filter(|case| case.0.contains(&wanted)) {
        for backends in [2.0, 5.0, 30.0, 1000.0] {
            for ms in [1.0, 30.0, 500.0, 10_000.0] {
                let Some(mut scenario) = resized(name, backends, ms) else {
                    continue;
                };
                let rate: f64 = scenario
                    .arrivals
                    .iter()
                    .map(|it| it.burst.map_or(it.rate, |burst| burst.rate / 5.0))
                    .sum();
                let seconds = (scenario.warm_up + scenario.duration).as_secs_f64();
                // In requests. Ticks cost too, and add up over a long run.
                let cost = (rate + backends / 10.0 + 1.0) * seconds;
                let seeds = if cost > 3e6 {
                    0
                } else {
                    (3e5 / cost).clamp(1.0, 20.0) as u64
                };
                for seed in 1..=seeds {
                    (scenario.seed, runs) = (seed, runs + 1);
                    if let Some(table) = failure(&scenario, check) {
                        failures += 1;
                        println!("{name}: {backends} backends, {ms} ms, seed {seed}\n{table}");
                    }
                }
            }
        }
    }
    assert_eq!(failures, 0, "of {runs} runs");
    println!("{runs} runs");
}

//! The simulator against queueing theory, and `balance` against its targets under overload.

mod incidents;

use std::path::Path;
use std::time::Duration;

use super::*;

fn parse(text: &str) -> Result<Scenario, String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/scenarios/test.toml");
    let read = read::scenario(&Document::new(text, &path));
    read.map(|(scenario, _)| scenario)
        .map_err(|errors| errors.to_string())
}

fn rows<const N: usize>(scenario: &Scenario) -> [Row; N] {
    let run = |variant| engine::run(scenario, variant, |_| ());
    let rows: Vec<_> = scenario.variants.iter().map(run).collect();
    rows.try_into().unwrap()
}

fn simulate<const N: usize>(text: &str) -> [Row; N] {
    rows(&parse(text).unwrap_or_else(|errors| panic!("{errors}")))
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("config/scenarios")
}

/// A shipped scenario, run for `seconds`.
fn shipped<const N: usize>(name: &str, seconds: u64) -> [Row; N] {
    let text = std::fs::read_to_string(folder().join(name)).unwrap();
    let duration = Duration::from_secs(seconds);
    rows(&Scenario {
        duration,
        ..parse(&text).unwrap()
    })
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found / expected - 1.0).abs() <= tolerance,
        "{found} is not about {expected}"
    );
}

#[test]
fn one_server_agrees_with_m_m_1_and_littles_law() {
    let [row] = simulate(
        "duration='2000s'\nalgorithms='random'\narrivals.rate='60/s'
         backends={concurrency=1,service.exponential='10ms'}",
    );
    // The time in the system is exponential, with a mean of 1 / (100 - 60) s.
    assert_near(row.mean_ms.unwrap(), 25.0, 0.03);
    assert_near(row.p99_ms.unwrap(), 25.0 * 100f64.ln(), 0.06);
    assert_near(
        row.mean_in_flight,
        row.goodput * row.mean_ms.unwrap() / 1e3,
        0.02,
    );
}

#[test]
fn four_servers_agree_with_m_m_c_wherever_the_queue_stands() {
    // At a load of 3 on 4 servers, Erlang's C is 27/53, and the mean wait is C / (4 - 3) services.
    for place in [
        "algorithms='random'\nbackends={concurrency=4,service.exponential='10ms'}",
        "variants.queued.admission.max_active=1\nbackends={count=4,service.exponential='10ms'}",
    ] {
        let [row] = simulate(&format!("duration='300s'\narrivals.rate='300/s'\n{place}"));
        assert_near(row.mean_ms.unwrap() - 10.0, 10.0 * 27.0 / 53.0, 0.1);
    }
}

#[test]
fn two_choices_agree_with_the_supermarket_model() {
    let [random, two] = simulate(
        "warm_up='6s'\nduration='16s'\nalgorithms=['random','power_of_two']
         arrivals.rate='18000/s'\nbackends={count=200,concurrency=1,service.exponential='10ms'}",
    );
    assert_near(random.mean_ms.unwrap(), 100.0, 0.1);
    assert_near(two.mean_ms.unwrap(), 26.1, 0.04);
}

#[test]
fn bursts_and_heavy_tails_keep_their_means() {
    let [row] = simulate(
        "duration='60s'\npatience='1m'\nalgorithms='random'\nbackends.service.heavy_tailed='10ms'
         arrivals={rate='500/s',burst={rate='2500/s',every='10s',for='2s'}}",
    );
    assert_near(row.goodput, 900.0, 0.02);
    assert_near(row.timeline[7].1, 500.0, 0.15);
    assert_near(row.timeline[8].1, 2500.0, 0.1);
    assert_near(row.mean_ms.unwrap(), 10.0, 0.05);
    assert_near(row.p99_ms.unwrap(), 106.0, 0.1);
}

#[test]
fn a_seed_gives_the_same_result_each_time() {
    let run = |seed| -> [Row; 7] {
        simulate(&format!(
            "seed={seed}\nduration='1s'\nbalancers=3\npool.admission.max_active='adaptive'
             arrivals.rate='2000/s'\nbackends={{count=4,concurrency=4,service.exponential='10ms'}}"
        ))
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn twice_the_load_does_not_cost_the_work_that_the_pool_can_do() {
    let [unlimited, guarded, fixed, adaptive] = shipped("overload.toml", 10);
    assert_eq!(unlimited.goodput, 0.0);
    assert!(guarded.goodput >= 0.9 * 240.0);
    assert!(fixed.goodput >= 0.9 * 240.0 && adaptive.goodput >= 0.9 * 240.0);
}

#[test]
fn critical_work_is_served_while_the_adaptive_limit_follows_capacity() {
    for service in ["'50ms'", "{exponential='50ms'}", "{heavy_tailed='50ms'}"] {
        let slower = service.replace("50", "100");
        for (change, capacity) in [
            ("concurrency=20".into(), 400.0),
            ("concurrency=10".into(), 200.0),
            (format!("service={slower}"), 200.0),
        ] {
            let [row] = simulate(&format!(
                "warm_up='6s'\nduration='20s'\npatience='250ms'
                 arrivals={{rate='800/s',critical='10%'}}
                 backends={{name='a',concurrency=20,service={service}}}
                 events={{at='6s',backend='a',{change}}}
                 variants.adaptive.admission.max_active='adaptive'"
            ));
            // With uneven service times, some requests outlast their clients even on an idle pool.
            let is_even = service == "'50ms'";
            let least = if is_even { 0.95 } else { 0.7 };
            assert!(
                row.goodput >= least * capacity,
                "{service} {change}: {}",
                row.goodput
            );
            assert!(!is_even || row.critical_served >= Some(0.99), "{change}");
        }
    }
}

#[test]
fn the_load_aware_algorithms_keep_a_slow_backend_out_of_the_tail() {
    let [_, _, load_aware @ ..] = shipped::<5>("one-slow.toml", 10);
    for row in load_aware {
        assert!(row.p99_ms.unwrap() <= 25.0, "{}", row.name);
    }
}

#[test]
fn least_connections_herds_on_stale_load_and_two_choices_do_not() {
    let [random, two, least] = shipped("stale-load.toml", 10).map(|row| row.mean_ms.unwrap());
    assert!(two < random && 1.5 * two < least, "{random} {two} {least}");
}

#[test]
fn a_growing_ring_moves_the_keys_that_modulo_leaves() {
    let [ring, modulo] = simulate(
        "duration='10s'\nalgorithms=['consistent_hash','modulo']
         arrivals={rate='4000/s',keys.count=2000}
         backends={name='b',count=11,service='1ms'}\nevents={at='5s',backend='b-11',action='join'}",
    );
    assert_near(ring.keys_moved.unwrap(), 1.0 / 11.0, 0.2);
    assert_near(modulo.keys_moved.unwrap(), 10.0 / 11.0, 0.03);
}

#[test]
fn a_budget_ends_a_retry_storm() {
    let [unlimited, budgeted, _] = shipped("retry-storm.toml", 20).map(|row| row.timeline[59].1);
    assert!(
        unlimited < 100.0 && budgeted > 800.0,
        "{unlimited} {budgeted}"
    );
}

#[test]
fn no_request_fails_when_one_backend_of_three_dies() {
    for pool in ["", "pool.health.fall=2", "pool.passive.failures=0"] {
        for row in simulate::<7>(&format!(
            "duration='6s'\n{pool}\narrivals.rate='500/s'
             backends={{name='b',count=3,service='200ms'}}
             events={{at='1s',backend='b-2',action='die'}}"
        )) {
            assert_eq!(
                row.failed + row.refused + row.gave_up,
                0.0,
                "{pool} {}",
                row.name
            );
            assert!(row.attempts_per_request > 1.0, "{pool} {}", row.name);
        }
    }
}

#[test]
fn every_shipped_scenario_is_valid() {
    let files: Vec<_> = std::fs::read_dir(folder()).unwrap().collect();
    assert!(files.len() >= 8);
    for file in files {
        let document = Document::open(&file.unwrap().path()).unwrap();
        let (_, warnings) = read::scenario(&document).unwrap_or_else(|errors| panic!("{errors}"));
        assert!(warnings.is_empty(), "{warnings}");
    }
}

#[test]
fn a_pool_can_come_from_a_configuration_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("evenkeel.toml");
    let proxy = "frontends.web={listen=':80',pool='app'}
                 pools.app.backends=['a:80',{address='b:80',name='big',weight=3}]";
    std::fs::write(&file, proxy).unwrap();
    let [row] = simulate(&format!(
        "pool_from={{file={file:?},name='app'}}\nalgorithms='round_robin'\narrivals.rate='100/s'
         backends=[{{service='40ms'}},{{name='big',service='10ms'}}]"
    ));
    assert_near(row.busiest_share, 0.75, 0.001);
    assert_near(row.mean_ms.unwrap(), 17.5, 0.01);
}

#[test]
fn every_mistake_is_reported_with_its_cure() {
    let errors = parse(
        "duraton='1s'\nalgorithms=['round-robbin']\narrivals.rate=100\npool.choices=0
         backends={name='app',service='1ms'}\nevents={at='2h',backend='ap',action='die'}",
    );
    let errors = errors.err().unwrap();
    for expected in [
        "did you mean `duration`?",
        "did you mean `round_robin`?",
        "`rate` is a rate without a unit",
        "`choices` must be from 1",
        "the run is over by then",
        "did you mean `app`?",
    ] {
        assert!(errors.contains(expected), "no {expected:?} in {errors}");
    }
}

#[test]
fn a_run_with_no_replies_and_odd_names_is_still_shown() {
    let text = "title='<a> & b'\nduration='1s'\npatience='1ms'\narrivals.rate='10/s'
                backends.service='1s'\nvariants.'<late>'={}";
    let scenario = parse(text).unwrap();
    let rows: [Row; 1] = rows(&scenario);
    assert!(table::render(&rows).contains("100.0%"));
    let svg = plot::svg(&scenario, &rows).unwrap();
    assert!(svg.contains("&lt;a&gt; &amp; b") && svg.contains("&lt;late&gt;"));
}

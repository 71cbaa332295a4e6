//! Running out of local ports. The test runs itself again in a network namespace of its own, which
//! needs root, and narrows the range of ports there.

use std::fs;
use std::process::Command;

use crate::support::*;

const INSIDE: &str = "EVENKEEL_TEST_IN_NAMESPACE";
const RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";

#[tokio::test]
async fn running_out_of_ports_is_no_backends_fault() {
    if std::env::var_os(INSIDE).is_none() {
        let mut command = Command::new("unshare");
        command.args([
            "--net",
            "sh",
            "-c",
            "ip link set lo up && exec \"$0\" ports::",
        ]);
        command
            .arg(std::env::current_exe().unwrap())
            .env(INSIDE, "1");
        let report = run_within(3 * PATIENCE, &mut command).await.success();
        return assert!(report.contains("1 passed"), "{report}");
    }
    let backends = ["a", "b"].map(|name| Backend::named(Http1, name));
    let config = Config::http(backends.iter().map(|it| it.address()))
        .pool("timeouts.idle = '0s'\npassive.failures = 1")
        .pool("health = { interval = '20ms', fall = 1 }");
    let proxy = Proxy::start(config).await;
    for name in ["a", "b"] {
        proxy.wait_for_state("app", name, "up").await;
    }
    let mut client = proxy.client(Http1).await;

    // Two ports are left, and each has a listener on it.
    let usual = fs::read(RANGE).unwrap();
    let _taken = [2000, 2001].map(|port| Listener::bind_at(([127, 0, 0, 1], port).into()));
    fs::write(RANGE, "2000 2001").unwrap();
    for _ in 0..10 {
        let outcome = client.get("/").await.outcome();
        assert_eq!(outcome, "503 local_resources sent=?0");
    }
    // Time for several probes.
    assert!(stays_pending(proxy.wait_for_log("backend is down")).await);

    fs::write(RANGE, usual).unwrap();
    assert_eq!(client.get("/").await.outcome(), "200");
    assert_eq!(proxy.count("backend_up").await, 2);
    assert_eq!(proxy.count("backend_failures_total").await, 0);
}

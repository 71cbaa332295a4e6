//! Two instances that share an address: `config/jobs/keepalived.toml` and `keepalived.conf`.
//!
//! The test runs itself again in a network namespace of its own, which needs root. That one holds
//! the client, the backends and a bridge; each instance has another. None has a way out.

use std::collections::BTreeSet;
use std::process::Command;

use crate::support::*;

const INSIDE: &str = "EVENKEEL_TEST_IN_NAMESPACE";
const JOBS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/jobs");
const BRIDGE: [u8; 4] = [192, 0, 2, 1];
const SHARED: ([u8; 4], u16) = ([192, 0, 2, 100], 80);

async fn shell(mut launcher: Command, script: &str) -> String {
    run(launcher.args(["sh", "-ec", script])).await.success()
}

fn here() -> Command {
    Command::new("env")
}

/// A network namespace with `eth0` on the bridge, evenkeel and keepalived.
struct Machine {
    namespace: Program,
    folder: Folder,
    evenkeel: Option<Program>,
    keepalived: Option<Program>,
}

impl Machine {
    async fn start(number: u8, backends: &[Backend]) -> Machine {
        let hold = ["--net", "sh", "-c", "echo ready; exec sleep 600"];
        let namespace = Program::start(Command::new("unshare").args(hold));
        namespace.wait_for_log("ready").await;
        let (pid, link) = (namespace.pid(), format!("link{number}"));
        let plug = format!("ip link add {link} up master bridge0 type veth peer eth0 netns {pid}");
        shell(here(), &plug).await;
        let mut machine = Machine {
            namespace,
            folder: Folder::new(),
            evenkeel: None,
            keepalived: None,
        };
        let up = format!(
            "ip link set lo up; ip link set eth0 up; ip address add 192.0.2.{number}/24 dev eth0"
        );
        shell(machine.inside(), &up).await;

        machine.start_evenkeel(backends).await;
        let mut command = machine.inside();
        command.args([
            "keepalived",
            "--dont-fork",
            "--log-console",
            "--no-syslog",
            "--vrrp",
        ]);
        command.arg(format!("--use-file={JOBS}/keepalived.conf"));
        command.arg("--pid").arg(machine.folder.path("main.pid"));
        command
            .arg("--vrrp_pid")
            .arg(machine.folder.path("vrrp.pid"));
        machine.keepalived = Some(Program::start(&mut command));
        machine
    }

    async fn start_evenkeel(&mut self, backends: &[Backend]) {
        let mut command = self.inside();
        command
            .arg(binary())
            .args(["run", "-c", &format!("{JOBS}/keepalived.toml")]);
        command.env("XDG_RUNTIME_DIR", self.folder.path(""));
        for (name, backend) in ["APP1", "APP2", "APP3"].iter().zip(backends) {
            command.env(name, backend.address().to_string());
        }
        let evenkeel = self.evenkeel.insert(Program::start(&mut command));
        evenkeel.wait_for_log("frontend web").await;
    }

    fn inside(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.namespace.pid().to_string()]);
        command
    }

    async fn is_active(&self) -> bool {
        shell(self.inside(), "ip address show eth0")
            .await
            .contains("192.0.2.100/")
    }
}

/// Waits until exactly one machine has the address, and says which.
async fn active(machines: &[Machine; 2]) -> usize {
    eventually_some("one machine has the address", async || {
        let (first, second) = (machines[0].is_active().await, machines[1].is_active().await);
        (first != second).then_some(usize::from(second))
    })
    .await
}

/// The backend that answers for each key, and then for each cookie.
async fn placement(cookies: &[String]) -> Vec<String> {
    let mut client = Client::connect(Http1, SHARED.into()).await;
    let mut backends = Vec::new();
    for key in 0..50 {
        backends.push(client.get(&format!("/cache/{key}")).await.text().into());
    }
    for cookie in cookies {
        backends.push(
            client
                .get_with("/", &[("cookie", cookie)])
                .await
                .text()
                .into(),
        );
    }
    backends
}

#[tokio::test]
async fn the_address_moves_and_keys_and_cookies_stay() {
    if std::env::var_os(INSIDE).is_none() {
        // With its own process namespace, everything that it starts ends with it.
        let mut command = Command::new("unshare");
        command.args(["--net", "--pid", "--mount-proc", "--kill-child"]);
        command
            .arg(std::env::current_exe().unwrap())
            .arg("keepalived::")
            .env(INSIDE, "1");
        let report = run_within(6 * PATIENCE, &mut command).await.success();
        return assert!(report.contains("1 passed"), "{report}");
    }
    let bridge = "ip link set lo up; ip link add bridge0 up type bridge; ip address add 192.0.2.1/24 dev bridge0";
    shell(here(), bridge).await;
    let backends = ["app1", "app2", "app3"].map(|name| {
        let listener = Listener::bind_at((BRIDGE, 0).into());
        Backend::on(listener, Http1, move |_| async move { ok(name) })
    });
    let mut machines = [
        Machine::start(11, &backends).await,
        Machine::start(12, &backends).await,
    ];
    let first = active(&machines).await;

    let mut cookies = Vec::new();
    for _ in 0..20 {
        let reply = Client::connect(Http1, SHARED.into()).await.get("/").await;
        let cookie = reply.header("set-cookie").unwrap().split(';').next();
        cookies.push(cookie.unwrap().to_owned());
    }
    let before = placement(&cookies).await;
    assert_eq!(BTreeSet::from_iter(&before[..50]).len(), backends.len());

    // evenkeel is killed, and keepalived's script notices.
    machines[first].evenkeel = None;
    eventually_eq("the active machine", 1 - first, async || {
        active(&machines).await
    })
    .await;
    assert_eq!(placement(&cookies).await, before);

    // It comes back as the standby. Then the other machine drops off the network.
    machines[first].start_evenkeel(&backends).await;
    shell(here(), &format!("ip link delete link{}", 12 - first)).await;
    eventually("the address is back", async || {
        machines[first].is_active().await
    })
    .await;
    assert_eq!(placement(&cookies).await, before);
}

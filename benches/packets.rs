//! What forwarding packets costs, beside nginx's `stream`. `docs/packets.md` has the method.

#[path = "../tests/support/mod.rs"]
pub mod support;

#[cfg(target_os = "linux")]
#[tokio::main(flavor = "current_thread")]
async fn main() {
    // `cargo test --all-targets` runs this too, without the flag.
    let has = |word: &str| std::env::args().any(|it| it == word);
    if has("--bench")
        && let Some(network) = support::Network::new().await
    {
        if has("changes") || !has("cpu") {
            linux::changes(&network).await;
        }
        if has("cpu") || !has("changes") {
            linux::cpu(&network).await;
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn main() {}

#[cfg(target_os = "linux")]
mod linux {
    use std::collections::HashMap;
    use std::fs::{self, Permissions};
    use std::net::IpAddr;
    use std::os::unix::fs::PermissionsExt;
    use std::process::{Command, Stdio};
    use std::thread::sleep;
    use std::time::{Duration, Instant};

    use nix::sys::resource::{UsageWho, getrusage};
    use nix::sys::signal::{Signal, kill};
    use nix::sys::time::TimeValLike;
    use nix::time::clock_getcpuclockid;
    use nix::unistd::Pid;

    use crate::support::*;

    const CHANGES: usize = 9;
    /// A machine's speed drifts, so the rounds are many and short.
    const ROUNDS: usize = 31;
    /// wrk goes on to the next tenth of a second.
    const ROUND: Duration = Duration::from_millis(250);
    const MODES: [&str; 2] = ["nat", "direct"];

    /// A title, a path, and more arguments for wrk.
    const WORKLOADS: [(&str, &str, &[&str]); 3] = [
        ("Small messages", "/", &["-c64"]),
        (
            "A connection for each request",
            "/",
            &["-c64", "-HConnection: close"],
        ),
        ("1 MiB", "/large", &["-c8"]),
    ];

    fn median(values: impl Iterator<Item = f64>) -> f64 {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    }

    fn config(mode: &str, service: IpAddr, backends: impl Iterator<Item = String>) -> String {
        let backends = Vec::from_iter(backends.map(|ip| format!("{ip}:80")));
        format!(
            "[frontends.web]\nprotocol = 'tcp'\nforwarding = '{mode}'\nlisten = '{service}:80'\npool = 'app'
            [pools.app]\nbackends = {backends:?}"
        )
    }

    async fn evenkeel(machine: &Machine, config: String) -> Proxy {
        let redirects = "net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0";
        machine
            .shell(&format!("sysctl -w net.ipv4.ip_forward=1 {redirects}"))
            .await;
        let _inside = machine.enter();
        Proxy::start(config).await
    }

    /// Each command returns once the kernel has the change.
    pub async fn changes(network: &Network) {
        println!("| Change to a pool of 1,000 | Mode | Median | Slowest |\n|---|---|---|---|");
        for (mode, number) in MODES.into_iter().zip(20..) {
            let machine = network.add(number).await;
            machine.shell("ip route add 10.0.0.0/8 dev eth0").await;
            let file = |first: usize| {
                let backends =
                    (first..first + 1000).map(|it| format!("10.0.{}.{}", it / 250, 1 + it % 250));
                config(mode, addresses(100)[0], backends)
            };
            let proxy = evenkeel(&machine, file(0)).await;
            for (title, step) in [
                ("`drain`", 0),
                ("`reload`, one replaced", 1),
                ("`reload`, all replaced", 1000),
            ] {
                let mut times = Vec::new();
                for round in 1..=CHANGES {
                    proxy.folder.write_config(file(round * step));
                    let (backend, began) = (format!("10.0.0.{round}:80"), Instant::now());
                    let command: &[&str] = if step == 0 {
                        &["drain", "app", &backend]
                    } else {
                        &["reload"]
                    };
                    proxy.cli(command).await.success();
                    times.push(began.elapsed().as_secs_f64() * 1e3);
                }
                let slowest = times.iter().copied().fold(0.0, f64::max);
                println!(
                    "| {title} | `{mode}` | {:.0} ms | {slowest:.0} ms |",
                    median(times.into_iter())
                );
            }
        }
    }

    async fn nginx(machine: &Machine, folder: &Folder, cpu: &str, body: &str) -> Program {
        let (name, _inside) = (format!("nginx{cpu}.conf"), machine.enter());
        let head = "load_module /usr/lib/nginx/modules/ngx_stream_module.so; daemon off; events {}";
        folder.write(&name, format!("{head} pid {cpu}.pid; {body}"));
        let mut command = folder.program("taskset");
        command.args(["-c", cpu, "nginx", "-e", "stderr", "-c", &name, "-p"]);
        let mut nginx = Program::start(command.arg(folder.path("")));
        nginx.wait_for_port((machine.addresses[0], 80).into()).await;
        nginx
    }

    /// The whole machine's busy time so far, in microseconds. It is sampled at each tick.
    fn busy() -> f64 {
        let stat = fs::read_to_string("/proc/stat").unwrap();
        let ticks = Vec::from_iter(
            stat.split_whitespace()
                .skip(1)
                .take(7)
                .map(|it| it.parse::<f64>().unwrap()),
        );
        let (idle, waiting) = (ticks[3], ticks[4]);
        (ticks.iter().sum::<f64>() - idle - waiting) * 1e4
    }

    /// The exact CPU time of each process and kernel thread so far, in microseconds. Children that have
    /// ended are under 0.
    fn clocks() -> HashMap<i32, f64> {
        let read = |entry: fs::DirEntry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let time = clock_getcpuclockid(Pid::from_raw(pid)).ok()?.now().ok()?;
            Some((pid, time.num_microseconds() as f64))
        };
        let ended = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
        let ended = (ended.user_time() + ended.system_time()).num_microseconds() as f64;
        let running = fs::read_dir("/proc").unwrap().flatten().filter_map(read);
        running.chain([(0, ended)]).collect()
    }

    fn spent_since(before: &HashMap<i32, f64>) -> f64 {
        let since = |(pid, now)| now - before.get(&pid).unwrap_or(&0.0);
        clocks().into_iter().map(since).sum()
    }

    /// Microseconds of CPU for each request.
    fn cost(address: IpAddr, path: &str, arguments: &[&str]) -> f64 {
        let (mut wrk, before) = (Command::new("taskset"), clocks());
        wrk.args(["-c", "0", "wrk", "-t1", "-d1s"]).args(arguments);
        wrk.arg(format!("http://{address}{path}"));
        let wrk = wrk.stdout(Stdio::piped()).spawn().unwrap();
        sleep(ROUND);
        kill(Pid::from_raw(wrk.id() as i32), Signal::SIGINT).unwrap();
        let report = wrk.wait_with_output().unwrap().stdout;
        let (spent, report) = (spent_since(&before), String::from_utf8(report).unwrap());
        assert!(
            !report.contains("errors") && !report.contains("Non-2xx"),
            "{report}"
        );
        let (count, _) = report.split_once(" requests in").unwrap();
        spent / count.rsplit(' ').next().unwrap().parse::<f64>().unwrap()
    }

    pub async fn cpu(network: &Network) {
        // The bridge stands for a switch, which has no firewall.
        network
            .hub
            .shell("sysctl -ew net.bridge.bridge-nf-call-iptables=0")
            .await;
        let (client, backend, stream) = (
            network.add(2).await,
            network.add(3).await,
            network.add(4).await,
        );
        let (folder, origin) = (
            Folder::new().file("large", vec![0; 1 << 20]),
            backend.addresses[0],
        );
        fs::set_permissions(folder.path(""), Permissions::from_mode(0o755)).unwrap();
        let serves = "http { access_log off; sendfile on; keepalive_requests 100000000;
            server { listen 80; root .; location = / { return 200 ok; } } }";
        let relays = format!(
            "stream {{ server {{ listen 80; proxy_pass {origin}:80; proxy_buffer_size 256k; }} }}"
        );
        let _servers = [
            nginx(&backend, &folder, "0", serves).await,
            nginx(&stream, &folder, "1", &relays).await,
        ];

        let (mut targets, mut balancers) = (vec![origin, stream.addresses[0]], Vec::new());
        for (mode, number) in MODES.into_iter().zip(5..) {
            let (machine, service) = (network.add(number).await, addresses(100 + number));
            machine.add_addresses("eth0", service).await;
            backend.hold_silently(service).await;
            let file = config(mode, service[0], [origin.to_string()].into_iter());
            balancers.push((evenkeel(&machine, file).await, machine));
            targets.push(service[0]);
        }

        let _inside = client.enter();
        println!(
            "\n| Workload | No balancer | nginx adds | `nat` adds | `direct` adds |\n|---|---|---|---|---|"
        );
        for (title, path, arguments) in WORKLOADS {
            let round = |round: usize| {
                let mut costs = [0.0; 4];
                for index in (0..4).map(|turn| (round + turn) % 4) {
                    costs[index] = cost(targets[index], path, arguments);
                }
                costs
            };
            let before = (clocks(), busy());
            let rounds = Vec::from_iter((0..ROUNDS).map(round));
            // Some kernels charge softirqs to no process, and that is where packets are forwarded.
            let counted = spent_since(&before.0) / (busy() - before.1);
            assert!(
                counted > 0.9,
                "processes have {counted:.2} of the busy time"
            );
            let bare = median(rounds.iter().map(|it| it[0]));
            let [nginx, nat, direct] =
                [1, 2, 3].map(|column| median(rounds.iter().map(|it| it[column] - it[0])));
            let cell = |added: f64| match added > bare / 20.0 {
                true => format!("{added:.1} µs, {:.1}x less", nginx / added),
                false => format!("{added:.1} µs, {:+.1}% of none", 100.0 * added / bare),
            };
            println!(
                "| {title} | {bare:.1} µs | {nginx:.1} µs | {} | {} |",
                cell(nat),
                cell(direct)
            );
        }
    }
}

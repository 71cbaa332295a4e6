//! Backends that follow a real DNS server.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::process::Command;

use crate::support::*;

/// dnsmasq on loopback. It knows only its own records, and asks no other server.
struct Dns {
    port: Port,
    folder: Folder,
    program: Option<Program>,
}

impl Dns {
    fn new() -> Dns {
        Dns {
            port: Port::reserve(),
            folder: Folder::new(),
            program: None,
        }
    }

    /// Starts afresh, with `hosts` as in a hosts file, and with more of dnsmasq's options.
    async fn serve(&mut self, hosts: &str, options: &[String]) {
        self.program = None;
        self.folder.write("hosts", hosts);
        let mut command = Command::new("/usr/sbin/dnsmasq");
        command
            .args([
                "--no-daemon",
                "--conf-file=/dev/null",
                "--no-resolv",
                "--no-hosts",
            ])
            .args(["--listen-address=127.0.0.1", "--bind-interfaces"])
            .args(["--local=/test/", "--local-ttl=1"])
            .arg(format!("--port={}", self.port.number()))
            .arg(format!(
                "--addn-hosts={}",
                self.folder.path("hosts").display()
            ))
            .args(options);
        let program = self.program.insert(Program::start(&mut command));
        program.wait_for_port(self.port.address()).await;
    }

    fn config(&self, backend: &str) -> Config {
        let servers = format!("dns.servers = ['{}']", self.port.address());
        Config::http([backend])
            .top(servers)
            .pool("algorithm = 'round_robin'")
    }
}

/// Backends on one port of several loopback addresses, which answer with their address.
fn backends<const N: usize>(addresses: [&'static str; N]) -> (u16, [Backend; N]) {
    let port = Port::reserve();
    let backends = addresses.map(|ip| {
        let listener = Listener::bind_at(SocketAddr::new(ip.parse().unwrap(), port.number()));
        Backend::on(listener, Http1, move |_| async move { ok(ip) })
    });
    (port.number(), backends)
}

/// Who answers a run of requests, none of which may fail.
async fn serving(proxy: &Proxy) -> Vec<String> {
    let mut client = proxy.client(Http1).await;
    let mut names = BTreeSet::new();
    for _ in 0..8 {
        let reply = client.get("/").await;
        assert_eq!(reply.status, 200, "{}", reply.outcome());
        names.insert(reply.text().to_owned());
    }
    names.into_iter().collect()
}

#[tokio::test]
async fn every_record_is_a_backend_and_a_change_fails_no_request() {
    let (port, _backends) = backends(["127.0.0.1", "127.0.0.2", "127.0.0.3", "::1"]);
    let mut dns = Dns::new();
    dns.serve(
        "127.0.0.1 my_app.test\n127.0.0.2 my_app.test\n::1 my_app.test\n",
        &[],
    )
    .await;
    let proxy = Proxy::start(dns.config(&format!("my_app.test:{port}"))).await;
    assert_eq!(serving(&proxy).await, ["127.0.0.1", "127.0.0.2", "::1"]);
    proxy
        .wait_for_state("app", &format!("a/[::1]:{port}"), "up")
        .await;

    dns.serve("127.0.0.2 my_app.test\n127.0.0.3 my_app.test\n", &[])
        .await;
    eventually_eq("who serves", ["127.0.0.2", "127.0.0.3"], async || {
        serving(&proxy).await
    })
    .await;
    assert_eq!(proxy.count("backend_up").await, 2);
}

#[tokio::test]
async fn the_last_good_answer_outlasts_a_missing_name_a_dead_server_a_reload_and_an_upgrade() {
    let (port, _backends) = backends(["127.0.0.1", "127.0.0.2"]);
    let mut dns = Dns::new();
    dns.serve("127.0.0.1 app.test\n", &[]).await;
    let config = dns.config(&format!("app.test:{port}"));
    let proxy = Proxy::start(&config).await;
    let problem = async || proxy.status().await["pools"][0]["unresolved"][0]["cause"].clone();

    dns.serve("", &[]).await;
    eventually_eq("the problem", "no such record", problem).await;
    proxy.wait_for_log("keeping the last answer").await;
    assert_eq!(serving(&proxy).await, ["127.0.0.1"]);

    dns.program = None;
    eventually("the server is missed", async || {
        problem().await != "no such record"
    })
    .await;
    proxy.reload(config.pool("retry.retries = 1")).await;
    assert_eq!(serving(&proxy).await, ["127.0.0.1"]);
    proxy.cli(&["upgrade"]).await.success();
    assert_eq!(serving(&proxy).await, ["127.0.0.1"]);

    dns.serve("127.0.0.2 app.test\n", &[]).await;
    eventually_eq("who serves", ["127.0.0.2"], async || serving(&proxy).await).await;
    assert!(problem().await.is_null());
}

#[tokio::test]
async fn a_name_that_does_not_resolve_yet_does_not_stop_the_start() {
    let (port, _backends) = backends(["127.0.0.1"]);
    let mut dns = Dns::new();
    dns.serve("", &[]).await;
    let config = dns
        .config(&format!("app.test:{port}"))
        .pool("health.timeout = '30s'");
    let proxy = Proxy::start(config).await;
    assert_eq!(proxy.get("/").await.outcome(), "503 no_backend sent=?0");
    proxy.wait_for_log("no such record").await;
    let status = proxy.cli(&["status"]).await.success();
    assert!(
        status.contains(&format!("app.test:{port} does not resolve")),
        "{status}"
    );

    dns.serve("127.0.0.1 app.test\n", &[]).await;
    proxy
        .wait_for_state("app", &format!("a/127.0.0.1:{port}"), "up")
        .await;
    assert_eq!(serving(&proxy).await, ["127.0.0.1"]);
}

#[tokio::test]
async fn srv_records_give_ports_weights_and_backups() {
    let backends = ["heavy", "light", "spare"].map(|name| Backend::named(Http1, name));
    let records = backends.iter().zip([(10, 3), (10, 1), (20, 0)]);
    let records = records.map(|(backend, (priority, weight))| {
        let port = backend.address().port();
        format!("--srv-host=_http._tcp.app.test,node.test,{port},{priority},{weight}")
    });
    let mut dns = Dns::new();
    dns.serve("127.0.0.1 node.test\n", &Vec::from_iter(records))
        .await;
    let proxy = Proxy::start(dns.config("_http._tcp.app.test")).await;
    assert_eq!(serving(&proxy).await, ["heavy", "light"]);
    let heavy = format!(
        r#"backend_selected_total{{backend="a/{}"}}"#,
        backends[0].address()
    );
    assert_eq!(proxy.count(&heavy).await, 6);

    backends[0].kill().await;
    backends[1].kill().await;
    eventually("the backup serves", async || {
        proxy.get("/").await.text() == "spare"
    })
    .await;
}

#[tokio::test]
async fn an_answer_too_large_for_a_datagram_arrives_whole() {
    let hosts = (0..1000).map(|n| format!("127.1.{}.{} big.test\n", n / 250, n % 250 + 1));
    let mut dns = Dns::new();
    dns.serve(&String::from_iter(hosts), &[]).await;
    let proxy = Proxy::start(dns.config("big.test:9")).await;
    proxy.wait_for_metric("backend_up", 1000).await;
}

//! Backends that follow a real DNS server, and the system's own DNS settings.

use std::process::Command;

use crate::support::*;

/// dnsmasq on loopback. It knows only its own records, and asks no other server.
struct Dnsmasq {
    port: Port,
    folder: Folder,
    program: Option<Program>,
}

impl Dnsmasq {
    fn new() -> Dnsmasq {
        Dnsmasq {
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

#[tokio::test]
async fn every_record_is_a_backend_and_a_change_fails_no_request() {
    let (port, _backends) = backends_at(["127.0.0.1", "127.0.0.2", "127.0.0.3", "::1"]);
    let mut dns = Dnsmasq::new();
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
    let (port, _backends) = backends_at(["127.0.0.1", "127.0.0.2"]);
    let mut dns = Dnsmasq::new();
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
    let (port, _backends) = backends_at(["127.0.0.1"]);
    let mut dns = Dnsmasq::new();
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
    let mut dns = Dnsmasq::new();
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
    let mut dns = Dnsmasq::new();
    dns.serve(&String::from_iter(hosts), &[]).await;
    let proxy = Proxy::start(dns.config("big.test:9")).await;
    proxy.wait_for_metric("backend_up", 1000).await;
}

/// Puts a file of the folder in the place of the system's, within [`in_namespaces`].
async fn mount(folder: &Folder, name: &str) {
    let mut mount = folder.program("mount");
    run(mount.args(["--bind", name, &format!("/etc/{name}")]))
        .await
        .success();
}

#[tokio::test]
async fn a_search_domain_that_fails_does_not_give_way_to_the_next_ones_host() {
    if !in_namespaces("true").await {
        return;
    }
    let (port, _backends) = backends_at(["127.0.0.1", "127.0.0.2", "127.0.0.3"]);
    let dns = NameServer::start_at("127.0.0.1:53".parse().unwrap(), Dns::Silent).await;
    let answer_with = |near: Dns| {
        dns.answer_by(move |name, _| match name {
            "app.near.test." => near.clone(),
            "app.far.test." => Dns::addresses(&["127.0.0.2"], 1),
            _ => Dns::NO_SUCH_NAME,
        })
    };
    answer_with(Dns::addresses(&["127.0.0.1"], 1));
    let settings = "nameserver 127.0.0.1\nsearch none.test near.test far.test\noptions timeout:1\n";
    let folder = Folder::new()
        .file("resolv.conf", settings)
        .file("hosts", "");
    mount(&folder, "resolv.conf").await;
    mount(&folder, "hosts").await;
    let config = Config::http([format!("app:{port}")]).pool("algorithm = 'round_robin'");
    let proxy = folder.start(&config).await;
    proxy.wait_for_metric("backend_up", 1).await;
    for trouble in [Dns::Silent, Dns::FAILURE, Dns::NO_SUCH_NAME] {
        answer_with(trouble);
        dns.wait_for_more_lookups("app.none.test.", 2).await;
        assert_eq!(serving(&proxy).await, ["127.0.0.1"]);
    }
    assert_eq!(dns.lookups("app.far.test."), 0);

    proxy.reload(config.top("dns.hold = '0s'")).await;
    let answer = async || proxy.get("/").await.text().to_owned();
    eventually_eq("who serves", "127.0.0.2", answer).await;

    // The hosts file has the last word, for both families.
    answer_with(Dns::addresses(&["::1"], 1));
    std::fs::write(proxy.folder.path("hosts"), "127.0.0.3 App\r\n").unwrap();
    eventually_eq("who serves", "127.0.0.3", answer).await;
    assert_eq!(proxy.count("backend_up").await, 1);
}

#[tokio::test]
async fn on_a_host_with_no_ipv6_those_addresses_are_down_and_every_request_is_served() {
    if !in_namespaces("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6").await {
        return;
    }
    let backend = Backend::named(Http1, "a");
    let records = ["127.0.0.1", "::1", "2001:db8::1", "2001:db8::2"];
    let dns = NameServer::start(Dns::addresses(&records, 1)).await;
    let port = backend.address().port();
    let config = Config::http([format!("app.test:{port}")])
        .top(format!("dns.servers = ['{}']", dns.address()))
        .pool("algorithm = 'round_robin'\nretry.retries = 0");
    let proxy = Proxy::start(&config).await;
    let unroutable = format!("a/[::1]:{port}");
    let cause = proxy.wait_for_state("app", &unroutable, "down").await;
    assert_eq!(cause, "this host has no route to it");
    assert_eq!(serving(&proxy).await, ["a"]);

    // Written in the file, such an address fails as any other that cannot be reached.
    let written = Config::http([format!("[::1]:{port}"), backend.address().to_string()]);
    proxy.reload(&written).await;
    assert_eq!(serving(&proxy).await, ["a"]);
    proxy.reload(written.pool("health.interval = '20ms'")).await;
    proxy.wait_for_state("app", "a", "down").await;
}

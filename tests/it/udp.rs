//! UDP flows.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use tokio::net::UdpSocket;
use tokio::task::JoinHandle;

use crate::support::*;

/// A socket with room for any datagram. Its methods panic if nothing comes.
struct Peer(UdpSocket);

impl Peer {
    async fn new() -> Peer {
        Peer::at(ANY_PORT).await
    }

    async fn at(address: SocketAddr) -> Peer {
        Peer(UdpSocket::bind(address).await.unwrap())
    }

    /// Connected to itself, it keeps its port, and the kernel refuses everybody else's datagrams.
    async fn refuse(self) -> Peer {
        self.0.connect(self.address()).await.unwrap();
        self
    }

    fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    async fn send(&self, payload: impl AsRef<[u8]>, to: SocketAddr) {
        self.0.send_to(payload.as_ref(), to).await.unwrap();
    }

    async fn receive(&self) -> (Vec<u8>, SocketAddr) {
        let mut payload = Vec::with_capacity(64 * KIB);
        let (_, from) = soon(self.0.recv_buf_from(&mut payload)).await.unwrap();
        (payload, from)
    }

    async fn text(&self) -> String {
        String::from_utf8(self.receive().await.0).unwrap()
    }

    async fn ask(&self, server: SocketAddr) -> String {
        self.send("?", server).await;
        self.text().await
    }

    async fn hears_nothing(&self) -> bool {
        stays_pending(self.0.peek_sender()).await
    }

    /// Asks until there is an answer, as a client does whose datagrams may be lost.
    async fn insist(&self, server: SocketAddr) -> String {
        eventually("an answer comes", async || {
            self.send("?", server).await;
            !self.hears_nothing().await
        })
        .await;
        self.text().await
    }

    /// Answers every datagram with `name`.
    fn serve(self, name: &'static str) -> Named {
        let address = self.address();
        let task = tokio::spawn(async move {
            while let Ok((_, from)) = self.0.recv_from(&mut [0; 16]).await {
                self.send(name, from).await;
            }
        });
        Named { address, task }
    }
}

struct Named {
    address: SocketAddr,
    task: JoinHandle<()>,
}

impl Drop for Named {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn named(name: &'static str) -> Named {
    Peer::new().await.serve(name)
}

fn udp(backends: impl IntoIterator<Item = SocketAddr>) -> Config {
    Config::http(backends)
        .frontend("protocol = 'udp'")
        .pool("algorithm = 'round_robin'")
}

#[tokio::test]
async fn each_client_keeps_its_backend_through_reloads() {
    let (a, b, c) = (named("a").await, named("b").await, named("c").await);
    let proxy = Proxy::start(udp([a.address, b.address])).await;
    let mut clients = Vec::new();
    for _ in 0..10 {
        let client = Peer::new().await;
        clients.push((client.ask(proxy.web()).await, client));
    }
    assert_eq!(clients.iter().filter(|(name, _)| name == "a").count(), 5);

    // A backend is added, and then the one that half of the clients have is removed.
    for config in [udp([a.address, b.address, c.address]), udp([a.address])] {
        proxy.reload(config).await;
        for (name, client) in &clients {
            assert_eq!(&client.ask(proxy.web()).await, name);
        }
    }
    assert_eq!(Peer::new().await.ask(proxy.web()).await, "a");
    assert_eq!(proxy.count("connections_total").await, 11);
    assert_eq!(proxy.count("connections_active").await, 11);
    assert_eq!(proxy.count("received_bytes_total").await, 31);
    assert_eq!(proxy.count("sent_bytes_total").await, 31);
}

#[tokio::test]
async fn the_reply_comes_from_the_address_that_was_asked() {
    let backend = named("a").await;
    for (listen, hosts) in [
        (":0", &["127.0.0.1", "127.0.0.2", "127.0.0.3", "[::1]"][..]),
        ("0.0.0.0:0", &["127.0.0.1", "127.0.0.2"]),
    ] {
        let proxy = Proxy::start(udp([backend.address]).listen(listen).top("workers = 1")).await;
        let (v4, v6) = (
            Peer::new().await,
            Peer::at("[::1]:0".parse().unwrap()).await,
        );
        let client = |server: &SocketAddr| if server.is_ipv4() { &v4 } else { &v6 };
        let at = |host| format!("{host}:{}", proxy.web().port()).parse().unwrap();
        let servers: BTreeSet<SocketAddr> = hosts.iter().map(at).collect();
        // All at once, so that replies from different addresses share a batch.
        for server in &servers {
            client(server).send("?", *server).await;
        }
        let mut repliers = BTreeSet::new();
        for server in &servers {
            repliers.insert(client(server).receive().await.1);
        }
        assert_eq!(repliers, servers);
    }
}

#[tokio::test]
async fn datagrams_of_any_size_arrive_whole() {
    let (client, backend) = (Peer::new().await, Peer::new().await);
    let proxy = Proxy::start(udp([backend.address()])).await;
    for size in [65_507, 0, 1, 1473, 65_507] {
        client.send(noise(size), proxy.web()).await;
        let (payload, flow) = backend.receive().await;
        assert_same(&payload, &noise(size));
        backend.send(payload, flow).await;
        assert_same(&client.receive().await.0, &noise(size));
    }
}

#[tokio::test]
async fn bursts_keep_their_order_and_their_owners() {
    let backend = Peer::new().await;
    let proxy = Proxy::start(udp([backend.address()])).await;
    let clients = [Peer::new().await, Peer::new().await, Peer::new().await];
    let burst = |client: &Peer| {
        let address = client.address();
        (0..50).map(move |number| format!("{address} {number}"))
    };
    // While the proxy is stopped, more than a batch gathers at each of its sockets.
    proxy.signal(Signal::SIGSTOP);
    for client in &clients {
        for text in burst(client) {
            client.send(text, proxy.web()).await;
        }
    }
    proxy.signal(Signal::SIGCONT);
    let mut received = Vec::new();
    for _ in 0..150 {
        received.push(backend.receive().await);
    }
    proxy.signal(Signal::SIGSTOP);
    for (payload, flow) in received {
        backend.send(payload, flow).await;
    }
    proxy.signal(Signal::SIGCONT);
    for client in &clients {
        for text in burst(client) {
            assert_eq!(client.text().await, text);
        }
    }
}

#[tokio::test]
async fn only_the_backend_can_answer() {
    let (client, backend, stranger) = (Peer::new().await, Peer::new().await, Peer::new().await);
    let proxy = Proxy::start(udp([backend.address()])).await;
    client.send("?", proxy.web()).await;
    let (_, flow) = backend.receive().await;
    stranger.send("stray", flow).await;
    backend.send("true", flow).await;
    assert_eq!(client.text().await, "true");
}

#[tokio::test]
async fn a_flow_ends_once_each_datagram_has_had_its_replies() {
    let (client, backend) = (Peer::new().await, Peer::new().await);
    let proxy = Proxy::start(udp([backend.address()]).frontend("udp.replies = 2")).await;
    client.send("A", proxy.web()).await;
    client.send("AAAA", proxy.web()).await;
    let (_, flow) = backend.receive().await;
    assert_eq!(backend.receive().await.1, flow);
    for _ in 0..4 {
        assert_eq!(proxy.count("connections_active").await, 1);
        backend.send("reply", flow).await;
        assert_eq!(client.text().await, "reply");
    }
    proxy.wait_until_idle().await;
    assert_eq!(proxy.count("failures_total").await, 0);
}

#[tokio::test]
async fn with_no_replies_expected_each_datagram_is_balanced() {
    let (client, backends) = (Peer::new().await, [Peer::new().await, Peer::new().await]);
    let proxy =
        Proxy::start(udp(backends.iter().map(Peer::address)).frontend("udp.replies = 0")).await;
    for backend in backends.iter().cycle().take(4) {
        client.send("event", proxy.web()).await;
        assert_eq!(backend.text().await, "event");
    }
    proxy.wait_until_idle().await;
}

#[tokio::test]
async fn an_idle_flow_frees_its_socket_and_is_logged() {
    let backend = named("a").await;
    let config = udp([backend.address]).frontend("udp.idle = '200ms'");
    let proxy = Proxy::start(config.top("log.access = 'stdout'")).await;
    Peer::new().await.ask(proxy.web()).await;
    proxy.wait_for_log("backend=a").await;
    let descriptors = proxy.descriptors();
    for _ in 0..20 {
        Peer::new().await.ask(proxy.web()).await;
    }
    eventually("the sockets are closed", async || {
        proxy.descriptors() <= descriptors
    })
    .await;
    proxy.wait_until_idle().await;
    assert_eq!(proxy.count("failures_total").await, 0);
}

#[tokio::test]
async fn a_full_table_refuses_newcomers_and_keeps_its_flows() {
    let backend = named("a").await;
    let proxy = Proxy::start(udp([backend.address]).frontend("max_connections = 2")).await;
    let [first, second, late] = [Peer::new().await, Peer::new().await, Peer::new().await];
    first.ask(proxy.web()).await;
    second.ask(proxy.web()).await;
    late.send("?", proxy.web()).await;
    proxy
        .wait_for_metric(r#"failures_total{reason="local_resources"}"#, 1)
        .await;
    assert!(late.hears_nothing().await);
    assert_eq!(first.ask(proxy.web()).await, "a");
    assert_eq!(proxy.count("connections_active").await, 2);
}

#[tokio::test]
async fn a_closed_port_loses_no_datagram_and_is_ejected() {
    let (closed, open) = (Peer::new().await.refuse().await, named("b").await);
    let proxy =
        Proxy::start(udp([closed.address(), open.address]).pool("passive.eject = '5m'")).await;
    for _ in 0..20 {
        assert_eq!(Peer::new().await.ask(proxy.web()).await, "b");
    }
    assert_eq!(proxy.count(r#"backend_up{backend="a"}"#).await, 0);
    assert_eq!(proxy.count("retries_total").await, 5);
    assert_eq!(proxy.count("failures_total").await, 0);

    let alone = Proxy::start(udp([closed.address()])).await;
    Peer::new().await.send("?", alone.web()).await;
    alone
        .wait_for_metric(r#"failures_total{reason="connect_failed"}"#, 1)
        .await;
    alone.wait_until_idle().await;
}

#[tokio::test]
async fn a_client_that_keeps_asking_leaves_a_silent_backend() {
    let (silent, open) = (Peer::new().await, named("b").await);
    let keys = "udp = { replies = 1, idle = '1s' }";
    let proxy = Proxy::start(udp([silent.address(), open.address]).frontend(keys)).await;
    assert_eq!(Peer::new().await.insist(proxy.web()).await, "b");
    assert!(
        proxy
            .count(r#"failures_total{reason="response_timeout"}"#)
            .await
            > 0
    );
    assert!(proxy.count(r#"backend_failures_total{backend="a"}"#).await > 0);
}

#[tokio::test]
async fn one_reply_does_not_answer_for_two_datagrams() {
    let (backend, client) = (Peer::new().await, Peer::new().await);
    let keys = "udp = { replies = 1, idle = '1s' }";
    let proxy = Proxy::start(udp([backend.address()]).frontend(keys)).await;
    for question in ["A", "AAAA"] {
        client.send(question, proxy.web()).await;
    }
    let ((_, flow), _) = (backend.receive().await, backend.receive().await);
    backend.send("only one", flow).await;
    proxy.wait_for_failures("response_timeout", 1).await;
}

#[tokio::test]
async fn a_steady_sender_leaves_a_drained_or_removed_backend() {
    let (sink, open) = (Peer::new().await, named("b").await);
    for drained in [true, false] {
        let proxy = Proxy::start(udp([sink.address(), open.address])).await;
        let client = Peer::new().await;
        client.send("event", proxy.web()).await;
        proxy
            .wait_for_metric(r#"backend_active{backend="a"}"#, 1)
            .await;
        if drained {
            proxy.cli(&["drain", "app", "a"]).await.success();
        } else {
            proxy.reload(udp([open.address])).await;
        }
        assert_eq!(client.insist(proxy.web()).await, "b");
        proxy.wait_for_metric("backend_active", 1).await;
    }
}

#[tokio::test]
async fn close_on_down_moves_a_flow_that_is_still_answered() {
    let health = Server::echo("");
    let (a, b) = (
        named("a").await,
        Peer::at("127.0.0.2:0".parse().unwrap()).await.serve("b"),
    );
    let other_health = Listener::bind_at((b.address.ip(), health.address().port()).into());
    let _other_health = other_health.serve(async |_| ());
    let keys = format!(
        "health = {{ port = {}, interval = '50ms', close_on_down = true }}",
        health.address().port()
    );
    let config = udp([a.address])
        .backend(b.address, "backup = true")
        .pool(keys);
    let proxy = Proxy::start(config).await;
    proxy.wait_for_metric("backend_up", 2).await;
    let client = Peer::new().await;
    assert_eq!(client.ask(proxy.web()).await, "a");
    health.kill().await;
    eventually_eq("the backend", "b", async || {
        client.insist(proxy.web()).await
    })
    .await;
}

#[tokio::test]
async fn a_queued_flow_keeps_its_datagrams_until_a_slot_is_free() {
    let (first, second, backend) = (Peer::new().await, Peer::new().await, Peer::new().await);
    let config = udp([backend.address()]).frontend("udp.replies = 1");
    let proxy =
        Proxy::start(config.pool("admission = { max_active = 1, queue_timeout = '1m' }")).await;
    first.send("first", proxy.web()).await;
    let (_, flow) = backend.receive().await;
    second.send("one", proxy.web()).await;
    second.send("two", proxy.web()).await;
    proxy.wait_for_metric("queue_length", 1).await;
    assert!(backend.hears_nothing().await);

    backend.send("done", flow).await;
    assert_eq!([backend.text().await, backend.text().await], ["one", "two"]);
}

#[tokio::test]
async fn a_name_with_two_addresses_is_served_on_either() {
    for [open, closed] in [["127.0.0.1", "[::1]"], ["[::1]", "127.0.0.1"]] {
        let (backend, closed) = eventually_some("a port is free on both", async || {
            let backend = Peer::at(format!("{open}:0").parse().unwrap()).await;
            let closed = UdpSocket::bind(format!("{closed}:{}", backend.address().port()));
            Some((backend.serve("a"), Peer(closed.await.ok()?)))
        })
        .await;
        let _closed = closed.refuse().await;
        let config = Config::http([format!("localhost:{}", backend.address.port())]);
        let proxy = Proxy::start(config.frontend("protocol = 'udp'")).await;
        assert_eq!(Peer::new().await.ask(proxy.web()).await, "a");
        assert_eq!(proxy.count("backend_failures_total").await, 0);
    }
}

#[tokio::test]
async fn a_reply_that_is_owed_at_shutdown_still_arrives() {
    let (client, backend) = (Peer::new().await, Peer::new().await);
    let mut proxy = Proxy::start(udp([backend.address()]).frontend("udp.replies = 1")).await;
    client.send("?", proxy.web()).await;
    let (_, flow) = backend.receive().await;
    proxy.signal(Signal::SIGTERM);
    tokio::time::sleep(MOMENT / 3).await;
    backend.send("late", flow).await;
    assert_eq!(client.text().await, "late");
    assert!(proxy.wait_for_exit().await.success());
}

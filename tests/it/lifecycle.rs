//! The process: its start, its end, and what it tells its supervisor.

mod handover;
#[cfg(target_os = "linux")]
mod hung_files;
mod resources;
mod upgrade;

use tokio::net::{TcpStream, UnixDatagram};

use crate::cli::{assert_has, refusal};
use crate::support::*;

/// Connections that the proxy cannot have accepted, each with its request sent. It is left stopped.
async fn fill_accept_queue(proxy: &Program, address: std::net::SocketAddr) -> Vec<Wire> {
    proxy.signal(Signal::SIGSTOP);
    let mut queued = Vec::new();
    for _ in 0..100 {
        let mut wire = Wire::connect(address).await;
        wire.send(raw_get("/")).await;
        queued.push(wire);
    }
    queued
}

/// The service manager's end of `NOTIFY_SOCKET`.
struct Supervisor(UnixDatagram);

impl Supervisor {
    fn new() -> (Supervisor, Folder) {
        let folder = Folder::new();
        let path = folder.path("notify");
        let supervisor = Supervisor(UnixDatagram::bind(&path).unwrap());
        (supervisor, folder.env("NOTIFY_SOCKET", path.display()))
    }

    async fn hears(&self) -> String {
        let mut message = Vec::with_capacity(KIB);
        soon(self.0.recv_buf(&mut message)).await.unwrap();
        String::from_utf8(message).unwrap()
    }
}

#[tokio::test]
async fn a_second_instance_on_a_taken_address_fails_to_start() {
    for protocol in ["http", "udp"] {
        let config = || Config::http(["127.0.0.1:1"]).frontend(format!("protocol = '{protocol}'"));
        let first = Proxy::start(config()).await;
        for listen in [first.web().to_string(), format!(":{}", first.web().port())] {
            let second = Folder::new();
            second.write_config(config().listen(&listen));
            let output = second.cli(&["run"]).await;
            assert_eq!(output.stdout, "");
            assert_has(
                &refusal(output),
                &format!("cannot listen on {listen} for frontend `web`"),
            );
        }
    }
}

#[tokio::test]
async fn a_bare_port_is_every_address_of_both_families() {
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(Config::http([backend.address()]).listen(":0")).await;
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    for host in ["127.0.0.1"].into_iter().chain(has_ipv6.then_some("[::1]")) {
        let address = format!("{host}:{}", proxy.web().port()).parse().unwrap();
        assert_eq!(
            Client::connect(Http1, address).await.get("/").await.text(),
            "a"
        );
    }
}

#[tokio::test]
async fn two_instances_of_one_file_have_the_same_ring_and_cookies() {
    let backends = ["a", "b", "c"].map(|name| Backend::named(Http1, name));
    let config = Config::http(backends.iter().map(|it| it.address()))
        .pool("algorithm = 'consistent_hash'\nhash_key = 'path'\nsticky.cookie = 'to'");
    let first = Proxy::start(config).await;
    let second = Program::start(&mut first.folder.command(&["run"]));
    let line = second.wait_for_log("(frontend web").await;
    let address = line.split(' ').nth(2).unwrap().parse().unwrap();
    second.wait_for_log("no control socket").await;

    let mut client = Client::connect(Http1, address).await;
    for path in (0..20).map(|key| format!("/{key}")) {
        let (here, there) = (first.get(&path).await, client.get(&path).await);
        assert_eq!(here.text(), there.text());
        let cookie = |reply: &Reply| {
            reply
                .header("set-cookie")
                .unwrap()
                .split(';')
                .next()
                .unwrap()
                .to_owned()
        };
        assert_eq!(cookie(&here), cookie(&there));
        let pinned = client.get_with("/", &[("cookie", &cookie(&here))]).await;
        assert_eq!(pinned.text(), here.text());
    }
}

#[tokio::test]
async fn a_signal_closes_the_listener_finishes_the_work_and_flushes_the_log() {
    for (pair, signal) in plain_pairs().zip([Signal::SIGTERM, Signal::SIGINT].repeat(2)) {
        let (backend, port) = (Backend::manual(pair.backend), Port::reserve());
        let config = Config::http([backend.address()])
            .over(pair)
            .listen(port.address());
        let mut proxy = Proxy::start(config.top("log.access = 'access.log'")).await;
        let mut client = proxy.client(pair.client).await;
        let pending = client.start(request("POST", "/slow", &[], full("x"))).await;
        let (_, responder) = backend.next().await;

        proxy.signal(signal);
        proxy.wait_for_log("draining").await;
        assert!(TcpStream::connect(port.address()).await.is_err());
        assert_eq!(proxy.admin_get("/readyz").await.status, 503);
        assert_eq!(proxy.admin_get("/livez").await.status, 200);
        responder.send(ok("done"));
        assert_eq!(Reply::of(pending).await.text(), "done");
        assert_eq!(proxy.wait_for_exit().await.code(), Some(0));
        assert_has(&proxy.folder.read("access.log"), "/slow");
        assert!(!proxy.log().contains("cutting"));
    }
}

#[tokio::test]
async fn clients_are_accepted_during_the_delay_and_a_second_signal_cuts_it_short() {
    let backend = Backend::named(Http1, "a");
    let config = Config::http([backend.address()]).top("shutdown.delay = '1h'");
    let mut proxy = Proxy::start(config).await;
    assert_eq!(proxy.admin_get("/readyz").await.status, 200);
    proxy.signal(Signal::SIGTERM);
    eventually_eq("/readyz", 503, async || {
        proxy.admin_get("/readyz").await.status
    })
    .await;
    assert_eq!(proxy.get("/").await.text(), "a");
    assert_has(&refusal(proxy.cli(&["reload"]).await), "shutting down");

    proxy.signal(Signal::SIGINT);
    assert_eq!(proxy.wait_for_exit().await.code(), Some(0));
}

#[tokio::test]
async fn what_outlasts_the_timeout_is_cut() {
    let server = Server::echo("hello");
    let config = Config::tcp([server.address()]).top("shutdown.timeout = '100ms'");
    let mut proxy = Proxy::start(config).await;
    let mut session = proxy.wire().await;
    session.expect("hello").await;
    proxy.signal(Signal::SIGTERM);
    assert_eq!(proxy.wait_for_exit().await.code(), Some(0));
    assert_eq!(session.ending().await, Ending::Reset);
    assert_has(
        &proxy.log(),
        "cutting the connections that are left connections=1",
    );
}

#[tokio::test]
async fn a_kept_alive_client_gets_a_last_answer() {
    let backend = Backend::named(Http1, "a");
    let mut proxy = Proxy::start(Config::http([backend.address()])).await;
    let mut wire = proxy.wire().await;
    wire.exchange(raw_get("/")).await;
    proxy.signal(Signal::SIGTERM);
    let is_last = async || {
        let reply = wire.exchange(raw_get("/")).await;
        assert_eq!(reply.text(), "a");
        reply.header("connection") == Some("close")
    };
    eventually("an answer is the last", is_last).await;
    assert_eq!(wire.ending().await, Ending::Closed);
    drop(wire);
    assert!(proxy.wait_for_exit().await.success());
}

#[tokio::test]
async fn connections_in_the_accept_queue_are_served_at_shutdown() {
    let backend = Backend::named(Http1, "a");
    let mut proxy = Proxy::start(Config::http([backend.address()])).await;
    let queued = fill_accept_queue(&proxy, proxy.web()).await;
    proxy.signal(Signal::SIGTERM);
    proxy.signal(Signal::SIGCONT);
    for mut wire in queued {
        assert_eq!(wire.message().await.text(), "a");
    }
    assert!(proxy.wait_for_exit().await.success());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn at_shutdown_a_client_is_either_served_or_refused_before_it_sends() {
    let (backend, port) = (Backend::named(Http1, "a"), Port::reserve());
    let proxy = Proxy::start(Config::http([backend.address()]).listen(port.address())).await;
    let clients = (0..16).map(|_| ask_until_refused(port.address()));
    let stop = async {
        let is_busy = async || proxy.count("requests_total").await > 32;
        eventually("clients are served", is_busy).await;
        proxy.signal(Signal::SIGTERM);
    };
    soon(async { tokio::join!(futures_util::future::join_all(clients), stop) }).await;
}

#[tokio::test]
async fn systemd_is_told_of_the_start_a_reload_and_the_end() {
    let (supervisor, folder) = Supervisor::new();
    let proxy = folder.start(Config::http(["127.0.0.1:1"])).await;
    assert_eq!(supervisor.hears().await, "READY=1\n");
    proxy.signal(Signal::SIGHUP);
    assert_has(&supervisor.hears().await, "RELOADING=1\nMONOTONIC_USEC=");
    assert_eq!(supervisor.hears().await, "READY=1\n");
    proxy.signal(Signal::SIGTERM);
    assert_eq!(supervisor.hears().await, "STOPPING=1\n");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_service_manager_may_listen_in_the_abstract_namespace() {
    use std::os::{linux::net::SocketAddrExt, unix::net};
    let folder = Folder::new();
    let name = folder.path("notify").display().to_string();
    let socket = net::UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(&name).unwrap());
    let socket = socket.unwrap();
    socket.set_nonblocking(true).unwrap();
    let supervisor = Supervisor(socket.try_into().unwrap());
    let folder = folder.env("NOTIFY_SOCKET", format!("@{name}"));
    let _proxy = folder.start(Config::http(["127.0.0.1:1"])).await;
    assert_eq!(supervisor.hears().await, "READY=1\n");
}

/// A node sends to a terminating pod only while that pod's readiness probe passes.
#[tokio::test]
async fn the_pods_readiness_probe_passes_throughout_the_shutdown_delay() {
    let manifest = include_str!("../../deploy/kubernetes/deployment.yaml");
    let (_, probe) = manifest.split_once("readinessProbe:").unwrap();
    let path = probe.split_once("path: ").unwrap().1.split(',').next();
    let backend = Backend::named(Http1, "a");
    let proxy = Proxy::start(Config::http([backend.address()]).top("shutdown.delay = '1m'")).await;
    proxy.signal(Signal::SIGTERM);
    proxy.wait_for_log("shutting down").await;
    assert_eq!(proxy.admin_get(path.unwrap()).await.status, 200);
    assert_eq!(proxy.get("/").await.text(), "a");
}

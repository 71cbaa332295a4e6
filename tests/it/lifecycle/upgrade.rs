//! Replacing the binary. Each successor is in the first process's group, and ends with it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use nix::sys::signal::kill;
use nix::unistd::Pid;
use tokio::net::UdpSocket;

use super::{Supervisor, fill_accept_queue};
use crate::cli::{assert_has, refusal};
use crate::reload::{Sessions, raw_frontend, served_by};
use crate::support::*;

/// Gives the successor.
async fn upgrade(folder: &Folder) -> Pid {
    let said = folder.cli(&["upgrade"]).await.success();
    Pid::from_raw(said.split(' ').nth(2).unwrap().parse().unwrap())
}

#[tokio::test]
async fn upgrades_under_load_fail_no_request_and_the_old_process_finishes_its_sessions() {
    let (backend, server) = (
        demo_backends::Backend::start("a").unwrap(),
        Server::echo(""),
    );
    let config = |workers| {
        Config::http([backend.addr()])
            .top(format!("workers = {workers}\nshutdown.timeout = 'off'"))
            .top(raw_frontend(server.address()))
    };
    let mut proxy = Proxy::start(config(2)).await;
    let mut sessions = Sessions::open(&proxy).await;
    let mut traffic = Traffic::start(proxy.web());
    for workers in [2, 3, 1, 1, 2] {
        proxy.folder.write_config(config(workers));
        upgrade(&proxy.folder).await;
        traffic.flows().await;
        sessions.echo().await;
        assert_eq!(proxy.admin_get("/readyz").await.status, 200);
    }
    traffic.finish().await;
    assert_eq!(proxy.addresses("web"), [proxy.web(); 6]);
    drop(sessions);
    assert!(proxy.wait_for_exit().await.success());
    proxy.cli(&["status"]).await.success();
}

#[tokio::test]
async fn verdicts_drains_and_the_sticky_table_pass_to_the_successor() {
    let backends = ["a", "b", "c", "d"].map(|name| demo_backends::Backend::start(name).unwrap());
    backends[0].change(|it| it.healthy = false);
    let config = Config::http(backends.iter().map(|it| it.addr()))
        .pool("algorithm = 'random'\nsticky.key = 'path'")
        .pool("health = { path = '/healthz', interval = '1h', timeout = '1m', rise = 3 }");
    let proxy = Proxy::start(config).await;
    for (backend, state) in [("a", "down"), ("c", "up"), ("d", "up")] {
        proxy.wait_for_state("app", backend, state).await;
    }
    proxy.cli(&["drain", "app", "b"]).await.success();
    let owners = async || {
        let mut owners = String::new();
        for key in 0..24 {
            owners += proxy.get(&format!("/{key}")).await.text();
        }
        owners
    };
    let states = async || {
        Vec::from_iter(
            proxy
                .backends("app")
                .await
                .iter()
                .map(|it| it["state"].clone()),
        )
    };
    let before = (owners().await, states().await);

    // Without its verdict, one pass would bring this backend up.
    backends[0].change(|it| it.healthy = true);
    upgrade(&proxy.folder).await;
    assert_eq!(proxy.count("requests_total").await, 0);
    assert_eq!((owners().await, states().await), before);
}

#[tokio::test]
async fn the_old_process_serves_on_until_a_binary_on_disk_works() {
    let backend = Backend::named(Http1, "a");
    let folder = Folder::new();
    folder.write_config(Config::http([backend.address()]));
    let installed = folder.path("installed");
    symlink(binary(), &installed).unwrap();
    let mut old = Program::start(folder.program(&installed).arg("run"));
    let line = old.wait_for_log("(frontend web").await;
    let web = line.split(' ').nth(2).unwrap().parse().unwrap();
    let mut traffic = Traffic::start(web);
    let mut fails_with = async |cause: &str| {
        let said = refusal(folder.cli(&["upgrade"]).await);
        assert_has(&said, cause);
        assert_has(&said, "serves on");
        traffic.flows().await;
    };

    let (good, taken) = (folder.read("evenkeel.toml"), Listener::bind());
    folder.write_config(Config::http([backend.address()]).pool("algoritm = 'random'"));
    fails_with("algoritm").await;
    folder.write_config(Config::http([backend.address()]).listen(taken.address()));
    fails_with("cannot listen on").await;
    folder.write("evenkeel.toml", good);
    fs::remove_file(&installed).unwrap();
    fails_with("cannot start").await;
    let install = |script: &str| {
        folder.write("installed", format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(&installed, fs::Permissions::from_mode(0o755)).unwrap();
    };
    install("exit 3");
    fails_with("exit status: 3").await;

    install(&format!(
        "echo the new one; exec '{}' \"$@\"",
        binary().display()
    ));
    upgrade(&folder).await;
    assert_has(&old.stdout(), "the new one");
    assert!(old.wait_for_exit().await.success());
    traffic.flows().await;
    traffic.finish().await;
}

#[tokio::test]
async fn connections_in_the_accept_queue_are_served_at_an_upgrade_by_signal() {
    let backend = Backend::named(Http1, "a");
    let mut proxy = Proxy::start(Config::http([backend.address()])).await;
    let queued = fill_accept_queue(&proxy, proxy.web()).await;
    proxy.signal(Signal::SIGUSR2);
    proxy.signal(Signal::SIGCONT);
    for mut wire in queued {
        assert_eq!(wire.message().await.text(), "a");
    }
    assert!(proxy.wait_for_exit().await.success());
    assert_eq!(served_by(&proxy).await, "a");
}

#[tokio::test]
async fn systemd_is_told_of_the_successor_which_cleans_up_at_its_end() {
    let (supervisor, folder) = Supervisor::new();
    let config = Config::http(["127.0.0.1:1"]).top("admin.socket = 'chosen.sock'");
    let mut proxy = folder.start(config).await;
    assert_eq!(supervisor.hears().await, "READY=1\n");
    let successor = upgrade(&proxy.folder).await;
    assert_eq!(
        supervisor.hears().await,
        format!("MAINPID={successor}\nREADY=1\n")
    );
    assert!(proxy.wait_for_exit().await.success());

    let socket = proxy.folder.path("chosen.sock");
    assert!(socket.exists());
    kill(successor, Signal::SIGTERM).unwrap();
    assert_eq!(supervisor.hears().await, "STOPPING=1\n");
    eventually("the socket is gone", async || !socket.exists()).await;
}

#[tokio::test]
async fn the_successor_takes_over_udp_sockets() {
    let backend = UdpSocket::bind(ANY_PORT).await.unwrap();
    let config = Config::http([backend.local_addr().unwrap()]);
    let mut proxy = Proxy::start(config.frontend("protocol = 'udp'\nudp.replies = 1")).await;
    let client = UdpSocket::bind(ANY_PORT).await.unwrap();
    client.connect(proxy.web()).await.unwrap();
    let exchange = async || {
        let mut byte = [0];
        client.send(b"?").await.unwrap();
        let (_, flow) = soon(backend.recv_from(&mut byte)).await.unwrap();
        backend.send_to(b"!", flow).await.unwrap();
        soon(client.recv(&mut byte)).await.unwrap();
        assert_eq!(&byte, b"!");
    };
    exchange().await;
    upgrade(&proxy.folder).await;
    assert!(proxy.wait_for_exit().await.success());
    exchange().await;
}

#[tokio::test]
async fn the_old_process_lets_go_of_kept_admin_connections() {
    let server = Server::echo("");
    let proxy = Proxy::start(Config::tcp([server.address()]).top("shutdown.timeout = 'off'")).await;
    let mut session = proxy.wire().await;
    session.send("open").await;
    session.expect("open").await;
    let mut scraper = Wire::connect(proxy.admin()).await;
    assert_eq!(scraper.exchange(raw_get("/readyz")).await.status(), 200);
    upgrade(&proxy.folder).await;
    let late = scraper.offer(raw_get("/readyz")).await;
    assert!(late.is_err() || scraper.try_head().await.is_err());
}

#[tokio::test]
async fn a_sighup_during_an_upgrade_reaches_the_successor() {
    let folder = Folder::new();
    folder.write_config(Config::http(["127.0.0.1:1"]));
    let installed = folder.path("installed");
    symlink(binary(), &installed).unwrap();
    let old = Program::start(folder.program(&installed).arg("run"));
    old.wait_for_log("serving").await;
    let script = format!(
        "#!/bin/sh\nkill -HUP $PPID\nexec '{}' \"$@\"\n",
        binary().display()
    );
    folder.write("installed", script);
    fs::set_permissions(&installed, fs::Permissions::from_mode(0o755)).unwrap();
    upgrade(&folder).await;
    old.wait_for_log("reloaded").await;
}

#[tokio::test]
async fn a_drain_waits_for_the_work_of_every_process_that_was_replaced() {
    let (a, b) = (Server::echo("a"), Server::echo("b"));
    let config = |backends: &[&Server]| {
        Config::tcp(backends.iter().map(|it| it.address())).top("shutdown.timeout = 'off'")
    };
    let mut proxy = Proxy::start(config(&[&a])).await;
    let mut sessions = Vec::new();
    for opens_one in [true, false, true] {
        if opens_one {
            sessions.push(proxy.wire().await);
            sessions.last_mut().unwrap().expect("a").await;
        }
        upgrade(&proxy.folder).await;
    }
    proxy.reload(config(&[&a, &b])).await;
    let idle = proxy.cli(&["drain", "app", "b", "--wait"]).await;
    assert_has(&idle.success(), "app/b is drained");

    let mut drain = Program::start(&mut proxy.folder.command(&["drain", "app", "a", "--wait"]));
    drain.wait_for_log("2 in flight").await;
    sessions.pop();
    drain.wait_for_log("1 in flight").await;
    assert!(drain.is_running());
    sessions.pop();
    assert!(drain.wait_for_exit().await.success());
    assert!(proxy.wait_for_exit().await.success());
    let sockets = async || fs::read_dir(proxy.folder.path("evenkeel")).unwrap().count();
    eventually_eq("the sockets that are left", 1, sockets).await;
}

#[tokio::test]
async fn enable_and_drain_reach_the_old_process_and_its_queue() {
    let (a, b) = (Backend::manual(Http1), Backend::named(Http1, "b"));
    let config = Config::http([a.address()])
        .backend(b.address(), "drain = true")
        .top("shutdown.timeout = 'off'")
        .pool("admission = { max_active = 1, queue_timeout = '1m' }");
    let proxy = Proxy::start(config).await;
    let (mut running, mut queued) = (proxy.wire().await, proxy.wire().await);
    running.send(raw_get("/")).await;
    let _unanswered = a.next().await;
    queued.send(raw_get("/")).await;
    proxy.wait_for_metric("queue_length", 1).await;
    upgrade(&proxy.folder).await;
    proxy.cli(&["enable", "app", "b"]).await.success();
    assert_eq!(queued.message().await.text(), "b");
    let said = proxy.cli(&["drain", "app", "a"]).await.success();
    assert_has(&said, "1 in flight");
}

/// The service manager is told of a death only if it is the dead process's parent.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_successor_is_not_the_child_of_the_process_that_drains() {
    let server = Server::echo("a");
    let config = Config::tcp([server.address()]).top("shutdown.timeout = 'off'");
    let mut proxy = Proxy::start(config).await;
    let mut session = proxy.wire().await;
    session.expect("a").await;
    let successor = upgrade(&proxy.folder).await;
    assert_eq!(proxy.status().await["pid"], successor.as_raw());
    let status = fs::read_to_string(format!("/proc/{successor}/status")).unwrap();
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:\t"));
    let parent: i32 = parent.unwrap().parse().unwrap();
    // It has been adopted by one of this test's ancestors, which is what a manager would be.
    let group = nix::unistd::getpgid(Some(Pid::from_raw(parent)));
    assert_ne!(group, Ok(proxy.pid()));

    kill(successor, Signal::SIGKILL).unwrap();
    session.send("still").await;
    session.expect("still").await;
    assert!(proxy.is_running());
}

//! A file that does not answer, as on a hung mount.

use std::fs::File;
use std::os::fd::AsRawFd;

use nix::libc;
use tokio::signal::unix::{Signal as SignalStream, SignalKind, signal};

use crate::cli::{assert_has, refusal};
use crate::support::*;

/// A lease on a file. While it is held, another process's `open` blocks, for up to 45 s.
struct Hung {
    file: File,
    /// The kernel signals the holder when somebody waits, which by default would kill it.
    _caught: SignalStream,
}

impl Hung {
    async fn new(folder: &Folder, name: &str) -> Hung {
        let hung = Hung {
            _caught: signal(SignalKind::io()).unwrap(),
            file: File::open(folder.path(name)).unwrap(),
        };
        // It is refused while the file is open elsewhere, as in a child that is being started.
        let leased = async || hung.control(libc::F_SETLEASE, libc::F_WRLCK) == 0;
        eventually("the file is leased", leased).await;
        hung
    }

    async fn wait_for_reader(&self) {
        let is_wanted = async || self.control(libc::F_GETLEASE, 0) != libc::F_WRLCK;
        eventually("the file is opened", is_wanted).await;
    }

    #[expect(unsafe_code)]
    fn control(&self, command: i32, argument: i32) -> i32 {
        // SAFETY: these commands take an integer, and the descriptor is open. nix has no leases.
        unsafe { libc::fcntl(self.file.as_raw_fd(), command, argument) }
    }
}

#[tokio::test]
async fn a_hung_read_holds_up_no_probe_report_drain_lookup_or_shutdown() {
    for (file, prompt) in [
        ("cert.pem", None),
        ("cert.pem", Some(Signal::SIGHUP)),
        ("evenkeel.toml", Some(Signal::SIGHUP)),
        ("cert.pem", Some(Signal::SIGUSR2)),
    ] {
        let backend = demo_backends::Backend::start("a").unwrap();
        let dns = NameServer::start(Dns::addresses(&["127.0.0.1"], 1)).await;
        let config = Config::http([backend.addr()])
            .backend("app.test:1", "")
            .top(format!("dns.servers = ['{}']", dns.address()))
            .frontend("tls.certificates = [{ cert = 'cert.pem', key = 'key.pem' }]")
            .pool("health = { path = '/healthz', interval = '20ms', timeout = '1m' }");
        let mut proxy = Proxy::start(config).await;
        proxy.wait_for_state("app", "a", "up").await;
        let hung = Hung::new(&proxy.folder, file).await;
        match prompt {
            Some(signal) => proxy.signal(signal),
            None => proxy.folder.write("key.pem", &LOCALHOST.key),
        }
        hung.wait_for_reader().await;

        assert_eq!(proxy.client(Http1Tls).await.get("/").await.status, 200);
        assert_eq!(proxy.admin_get("/livez").await.status, 200);
        assert!(proxy.count("certificate_expiry_timestamp_seconds").await > 0);
        backend.change(|it| it.healthy = false);
        proxy.wait_for_state("app", "a", "down").await;
        dns.answer(Dns::addresses(&["127.0.0.2"], 1));
        proxy.wait_for_state("app", "b/127.0.0.2:1", "down").await;
        proxy.cli(&["status"]).await.success();
        proxy.cli(&["drain", "app", "a", "--wait"]).await.success();
        proxy.signal(Signal::SIGUSR1);
        proxy.signal(Signal::SIGTERM);
        assert!(proxy.wait_for_exit().await.success());
        assert!(!proxy.log().contains("has not answered"));
    }
}

#[tokio::test]
async fn a_start_that_hangs_on_a_file_can_be_stopped() {
    let folder = Folder::new();
    folder.write_config(Config::http(["127.0.0.1:1"]));
    let hung = Hung::new(&folder, "evenkeel.toml").await;
    let mut starting = Program::start(&mut folder.command(&["run"]));
    hung.wait_for_reader().await;
    starting.signal(Signal::SIGTERM);
    assert!(starting.wait_for_exit().await.success());
}

#[tokio::test]
async fn a_reload_that_hangs_is_refused_and_the_next_one_works() {
    let config = Config::http(["127.0.0.1:1"]);
    let proxy = Proxy::start(&config).await;
    let _hung = Hung::new(&proxy.folder, "ca.pem").await;
    (proxy.folder).write_config(config.clone().pool("tls.ca = 'ca.pem'"));
    let reload = run_within(2 * PATIENCE, &mut proxy.folder.command(&["reload"])).await;
    assert_has(&refusal(reload), "has not answered in 20s");
    proxy.reload(config).await;
}

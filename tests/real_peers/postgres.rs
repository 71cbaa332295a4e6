//! PostgreSQL through a failover: `config/jobs/postgres.toml`.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use nix::unistd::{Uid, User};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::support::*;

const AGENT_PORT: u16 = 8008;

/// One of PostgreSQL's programs. Debian keeps most of them off the path.
fn program(name: &str) -> Command {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
    let debian = versions.map(|version| version.unwrap().path().join("bin").join(name));
    let mut command = Command::new(debian.max().unwrap_or(name.into()));
    command.env("PGUSER", "postgres").current_dir("/");
    // The server refuses to run as root.
    if let Some(user) = stand_in() {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command
}

fn stand_in() -> Option<User> {
    Uid::effective()
        .is_root()
        .then(|| User::from_name("nobody").unwrap().unwrap())
}

pub fn client(name: &str, server: SocketAddr) -> Command {
    let mut command = program(name);
    command.env("PGHOST", server.ip().to_string());
    command.env("PGPORT", server.port().to_string());
    command
}

fn psql(server: SocketAddr, sql: &str) -> Command {
    let mut command = client("psql", server);
    command.args(["-XAtq", "-c", sql]);
    command
}

/// Empty if the query fails.
async fn query(server: SocketAddr, sql: &str) -> String {
    let mut psql = tokio::process::Command::from(psql(server, sql));
    let output = soon(psql.kill_on_drop(true).output()).await.unwrap();
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// A server and its agent, on a loopback address that no other run of this test has.
struct Node {
    address: SocketAddr,
    server: Program,
    _agent: Backend,
}

impl Node {
    async fn start(number: u8, data: &Path, leader: Arc<Mutex<u8>>) -> Node {
        let [.., high, low] = std::process::id().to_be_bytes();
        let ip = Ipv4Addr::new(127, high | 0x80, low, number);
        let port = Port::reserve_at((ip, 0).into());
        let address = port.address();
        let mut command = program("postgres");
        command.arg("-D").arg(data).args(["-F", "-k", ""]);
        command.args(["-h", &ip.to_string(), "-p", &port.number().to_string()]);
        let server = Program::start(&mut command);
        eventually_eq("the server", "1", async || query(address, "select 1").await).await;

        // As Patroni's: the primary is a writable server that also holds the leader's lock.
        let listener = Listener::bind_at((ip, AGENT_PORT).into());
        let agent = Backend::on(listener, Http1, move |request| {
            let leads = *leader.lock() == number;
            async move {
                let recovering = query(address, "select pg_is_in_recovery()").await;
                let holds = match request.uri().path() {
                    "/primary" => leads && recovering == "f",
                    "/replica" => recovering == "t",
                    _ => false,
                };
                response(if holds { 200 } else { 503 }, &[], empty())
            }
        });
        Node {
            address,
            server,
            _agent: agent,
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        stop(&mut self.server);
    }
}

/// A server that is merely killed leaves its children and its shared memory behind.
fn stop(server: &mut Program) {
    server.signal(Signal::SIGQUIT);
    while server.is_running() {
        std::thread::sleep(MOMENT / 10);
    }
}

fn data_folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    if let Some(user) = stand_in() {
        nix::unistd::chown(folder.path(), Some(user.uid), None).unwrap();
    }
    folder
}

/// A server on port 5432 of every address, which trusts everyone. It is for a namespace.
pub struct Standalone {
    server: Program,
    _data: TempDir,
}

impl Standalone {
    pub async fn start() -> Standalone {
        let data = data_folder();
        run(program("initdb").args(["-NU", "postgres"]).arg(data.path()))
            .await
            .success();
        fs::write(data.path().join("pg_hba.conf"), "host all all all trust").unwrap();
        let mut command = program("postgres");
        let server = Program::start(
            command
                .args(["-F", "-k", "", "-h", "*", "-D"])
                .arg(data.path()),
        );
        server.wait_for_log("ready to accept connections").await;
        Standalone {
            server,
            _data: data,
        }
    }
}

impl Drop for Standalone {
    fn drop(&mut self) {
        stop(&mut self.server);
    }
}

async fn wait_until_served_by(frontend: SocketAddr, node: &Node) {
    let server = async || query(frontend, "select inet_server_addr()").await;
    eventually_eq("the server", node.address.ip().to_string(), server).await;
}

async fn pgbench(server: SocketAddr, arguments: &[&str]) -> String {
    run_within(4 * PATIENCE, client("pgbench", server).args(arguments))
        .await
        .success()
}

#[tokio::test]
async fn writes_follow_a_promotion_and_old_sessions_are_cut() {
    let folder = data_folder();
    let data: [PathBuf; 2] = ["pg1", "pg2"].map(|name| folder.path().join(name));
    let leader = Arc::new(Mutex::new(1));
    let initdb = [
        "--no-sync",
        "--no-locale",
        "--auth=trust",
        "--username=postgres",
    ];
    run_within(4 * PATIENCE, program("initdb").args(initdb).arg(&data[0]))
        .await
        .success();
    let pg1 = Node::start(1, &data[0], leader.clone()).await;
    let mut copy = client("pg_basebackup", pg1.address);
    copy.args(["--no-sync", "--checkpoint=fast", "-R", "-D"])
        .arg(&data[1]);
    run(&mut copy).await.success();
    let pg2 = Node::start(2, &data[1], leader.clone()).await;

    let folder = Folder::new()
        .env("PG1", pg1.address)
        .env("PG2", pg2.address);
    let listen = |folder: Folder, name| folder.env(name, ANY_PORT);
    let folder = ["ADMIN", "WRITES", "READS"]
        .into_iter()
        .fold(folder, listen);
    let proxy = folder.start_file("config/jobs/postgres.toml").await;
    let (writes, reads) = (proxy.address("writes"), proxy.address("reads"));
    wait_until_served_by(writes, &pg1).await;
    wait_until_served_by(reads, &pg2).await;

    pgbench(writes, &["--initialize"]).await;
    let report = pgbench(writes, &["--client=4", "--transactions=50"]).await;
    assert!(report.contains("processed: 200/200"), "{report}");
    let history = "select count(*) from pgbench_history";
    eventually_eq("replication", "200", async || query(reads, history).await).await;
    let report = pgbench(reads, &["-n", "--select-only", "--connect", "-c4", "-t10"]).await;
    assert!(report.contains("processed: 40/40"), "{report}");

    let mut session = Program::start(&mut psql(writes, "select pg_sleep(600)"));
    let sleepers = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
    eventually_eq("the session", "1", async || {
        query(pg1.address, sleepers).await
    })
    .await;

    // The old primary stays up, so only the proxy can be what ends the session.
    *leader.lock() = 2;
    assert_eq!(query(pg2.address, "select pg_promote()").await, "t");
    assert_eq!(
        session.wait_for_exit().await.code(),
        Some(2),
        "a lost connection"
    );
    wait_until_served_by(writes, &pg2).await;
    pgbench(writes, &["-n", "--client=4", "--transactions=25"]).await;
    assert_eq!(query(pg2.address, history).await, "300");
    assert_eq!(query(pg1.address, history).await, "200");
}

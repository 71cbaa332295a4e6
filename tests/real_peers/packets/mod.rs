//! `forwarding = "nat"` and `"direct"`, in namespaces. The test's thread is the client.

mod balancing;
mod direct;
mod faults;
mod lifecycle;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use serde_json::Value;
use tokio::net::UdpSocket;
use tokio::task::JoinSet;

use crate::support::*;

const MODES: [&str; 2] = ["nat", "direct"];
const PORT: u16 = 7000;
const PROBE_PORT: u16 = 7001;
const PROBES: &str = "health = { port = 7001, interval = '20ms', rise = 1, fall = 1 }";

/// The service's IPv4 and IPv6 address.
fn service() -> [SocketAddr; 2] {
    addresses(100).map(|ip| SocketAddr::new(ip, PORT))
}

/// A backend that says its name and its peer's address. Over TCP it then echoes.
struct Host {
    machine: Machine,
    probed: Option<Server>,
    _tasks: JoinSet<()>,
}

impl Host {
    async fn start(network: &Network, name: char) -> Host {
        let machine = network.add(name as u8 - b'a' + 11).await;
        machine.hold_silently(addresses(100)).await;
        let inside = machine.enter();
        let listener = tokio::net::TcpListener::bind((Ipv6Addr::UNSPECIFIED, PORT))
            .await
            .unwrap();
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            while let Ok((mut stream, peer)) = listener.accept().await {
                tokio::spawn(async move {
                    let (mut from, mut to) = stream.split();
                    let greeting = format!("{name} {}\n", peer.ip().to_canonical());
                    tokio::io::copy(
                        &mut tokio::io::AsyncReadExt::chain(greeting.as_bytes(), &mut from),
                        &mut to,
                    )
                    .await
                });
            }
        });
        for ip in machine.addresses.into_iter().chain(addresses(100)) {
            let socket = UdpSocket::bind((ip, PORT)).await.unwrap();
            tasks.spawn(async move {
                while let Ok((length, peer)) = socket.recv_from(&mut [0; 8192]).await {
                    let reply = format!("{name} {} {length}", peer.ip());
                    socket.send_to(reply.as_bytes(), peer).await.ok();
                }
            });
        }
        drop(inside);
        let mut host = Host {
            machine,
            probed: None,
            _tasks: tasks,
        };
        host.pass_probes();
        host
    }

    fn pass_probes(&mut self) {
        let _inside = self.machine.enter();
        let listener = Listener::bind_at((Ipv6Addr::UNSPECIFIED, PROBE_PORT).into());
        self.probed = Some(listener.serve(|_| async {}));
    }

    async fn fail_probes(&mut self) {
        self.probed.take().unwrap().kill().await;
    }
}

/// A balancer that has the service's addresses, and the backends `a`, `b` and `c`.
struct Lab {
    network: Network,
    balancer: Machine,
    hosts: [Host; 3],
}

impl Lab {
    async fn new() -> Option<Lab> {
        let network = Network::new().await?;
        let (balancer, [v4, v6]) = (network.add(2).await, addresses(100));
        balancer
            .shell(&format!(
                "sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
            ip address add {v4}/32 dev eth0; ip address add {v6}/128 dev eth0 nodad preferred_lft 0"
            ))
            .await;
        let hosts = [
            Host::start(&network, 'a').await,
            Host::start(&network, 'b').await,
            Host::start(&network, 'c').await,
        ];
        Some(Lab {
            network,
            balancer,
            hosts,
        })
    }

    async fn start(&self, file: File) -> Proxy {
        start_on(&self.balancer, file).await
    }

    async fn ruleset(&self) -> String {
        self.balancer.shell("nft --terse list ruleset").await
    }
}

async fn start_on(machine: &Machine, file: File) -> Proxy {
    let _inside = machine.enter();
    Folder::new().start(file).await
}

/// The frontend `web` on both IP versions, before the pool `app`. Backend `a` has IPv4, and `a6` IPv6.
#[derive(Clone)]
struct File {
    top: String,
    frontend: String,
    backends: String,
    pool: String,
}

impl File {
    fn new(mode: &str, protocol: &str, backends: &str) -> File {
        File {
            top: "admin.listen = '0.0.0.0:9900'\n".into(),
            frontend: format!("forwarding = '{mode}'\nprotocol = '{protocol}'\n"),
            backends: backends.into(),
            pool: String::new(),
        }
    }

    fn top(mut self, lines: &str) -> File {
        self.top += &format!("{lines}\n");
        self
    }

    fn frontend(mut self, lines: &str) -> File {
        self.frontend += &format!("{lines}\n");
        self
    }

    fn pool(mut self, lines: &str) -> File {
        self.pool += &format!("{lines}\n");
        self
    }

    /// A capital letter is a backup.
    fn backends(mut self, backends: &str) -> File {
        self.backends = backends.into();
        self
    }
}

impl std::fmt::Display for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (
            File {
                top,
                frontend,
                pool,
                ..
            },
            [v4, v6],
        ) = (self, service());
        writeln!(
            f,
            "{top}[frontends.web]\nlisten = ['{v4}', '{v6}']\npool = 'app'\n{frontend}"
        )?;
        writeln!(f, "[pools.app]\n{pool}backends = [")?;
        for letter in self.backends.chars() {
            let (name, backup) = (letter.to_ascii_lowercase(), letter.is_uppercase());
            for (ip, suffix) in addresses(name as u8 - b'a' + 11).into_iter().zip(["", "6"]) {
                let address = SocketAddr::new(ip, PORT);
                writeln!(
                    f,
                    "{{ name = '{name}{suffix}', address = '{address}', backup = {backup} }},"
                )?;
            }
        }
        writeln!(f, "]")
    }
}

/// A connection, with the backend that took it and the address that the backend sees.
struct Connection {
    wire: Wire,
    backend: char,
    seen_as: IpAddr,
}

impl Connection {
    async fn open(service: SocketAddr) -> Connection {
        Connection::greeted(Wire::connect(service).await).await
    }

    async fn greeted(mut wire: Wire) -> Connection {
        let greeting = wire.read_until("\n").await;
        let (backend, seen_as) = greeting.trim().split_once(' ').unwrap();
        Connection {
            wire,
            backend: backend.parse().unwrap(),
            seen_as: seen_as.parse().unwrap(),
        }
    }

    async fn many(count: usize) -> Vec<Connection> {
        let mut all = Vec::new();
        for service in service().into_iter().cycle().take(count) {
            all.push(Connection::open(service).await);
        }
        all
    }
}

/// Only the backend that took a connection can answer on it.
async fn echo(connections: &mut [Connection]) {
    for connection in connections {
        connection.wire.send("ping").await;
        connection.wire.expect("ping").await;
    }
}

/// The backends of so many new connections, in order.
async fn next_backends(service: SocketAddr, count: usize) -> String {
    let mut names = String::new();
    for _ in 0..count {
        names.push(Connection::open(service).await.backend);
    }
    names
}

async fn udp_client(service: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind((addresses(1)[usize::from(service.is_ipv6())], 0))
        .await
        .unwrap();
    socket.connect(service).await.unwrap();
    socket
}

/// The reply to a datagram of `length` bytes, or the error that it met.
async fn ask(socket: &UdpSocket, length: usize) -> String {
    let mut reply = [0; 100];
    socket.send(&vec![0; length]).await.unwrap();
    match soon(socket.recv(&mut reply)).await {
        Ok(length) => String::from_utf8_lossy(&reply[..length]).into(),
        Err(error) => error.kind().to_string(),
    }
}

async fn is_refused(service: SocketAddr) -> bool {
    let outcome = soon(Wire::try_connect(service)).await;
    outcome.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}

async fn status(proxy: &Proxy) -> Value {
    serde_json::from_str(&proxy.cli(&["status", "--json"]).await.success()).unwrap()
}

/// A backend of the first pool, as `status` shows it.
async fn backend(proxy: &Proxy, name: &str) -> Value {
    let status = status(proxy).await;
    let mut all = status["pools"][0]["backends"].as_array().unwrap().iter();
    all.find(|it| it["name"] == name)
        .cloned()
        .unwrap_or_default()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

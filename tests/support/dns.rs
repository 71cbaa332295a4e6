//! A name server on loopback whose answers a test scripts, and backends to find through it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_resolver::proto::op::{Message, ResponseCode};
use hickory_resolver::proto::rr::{RData, Record, RecordType};
use parking_lot::Mutex;
use tokio::net::UdpSocket;
use tokio::task::JoinSet;

use super::{ANY_PORT, Backend, Http1, Listener, Port, Proxy, eventually, ok};

/// What a name server does with a query.
#[derive(Clone)]
pub enum Dns {
    /// Those of the type that is asked for, which may be none, with this TTL.
    Records(Vec<RData>, u32),
    Code(ResponseCode),
    Silent,
    After(Duration, Box<Dns>),
}

impl Dns {
    pub const NO_SUCH_NAME: Dns = Dns::Code(ResponseCode::NXDomain);
    pub const FAILURE: Dns = Dns::Code(ResponseCode::ServFail);

    pub fn addresses(addresses: &[&str], ttl: u32) -> Dns {
        let record = |ip: &&str| ip.parse::<IpAddr>().unwrap().into();
        Dns::Records(addresses.iter().map(record).collect(), ttl)
    }
}

type Script = Box<dyn Fn(&str, RecordType) -> Dns + Send>;

pub struct NameServer {
    address: SocketAddr,
    script: Arc<Mutex<Script>>,
    queries: Arc<Mutex<Vec<(String, RecordType)>>>,
    _task: JoinSet<()>,
}

impl NameServer {
    /// Treats every query alike.
    pub async fn start(answer: Dns) -> NameServer {
        NameServer::start_at(ANY_PORT, answer).await
    }

    pub async fn start_at(address: SocketAddr, answer: Dns) -> NameServer {
        let socket = Arc::new(UdpSocket::bind(address).await.unwrap());
        let mut server = NameServer {
            address: socket.local_addr().unwrap(),
            script: Arc::new(Mutex::new(Box::new(move |_, _| answer.clone()))),
            queries: Arc::default(),
            _task: JoinSet::new(),
        };
        let (script, queries) = (server.script.clone(), server.queries.clone());
        server._task.spawn(async move {
            let mut datagram = [0; 1500];
            while let Ok((length, peer)) = socket.recv_from(&mut datagram).await {
                let query = Message::from_vec(&datagram[..length]).unwrap();
                let (name, kind) = (query.queries[0].name(), query.queries[0].query_type());
                let answer = script.lock()(&name.to_ascii(), kind);
                queries.lock().push((name.to_ascii(), kind));
                tokio::spawn(respond(socket.clone(), peer, query.into_response(), answer));
            }
        });
        server
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn answer(&self, answer: Dns) {
        self.answer_by(move |_, _| answer.clone());
    }

    /// The script gets the full name, with its last dot.
    pub fn answer_by(&self, script: impl Fn(&str, RecordType) -> Dns + Send + 'static) {
        *self.script.lock() = Box::new(script);
    }

    /// How often a name's A or SRV records have been asked for, repeated datagrams included.
    pub fn lookups(&self, name: &str) -> usize {
        let queries = self.queries.lock();
        let of_name = queries.iter().filter(|(asked, _)| asked == name);
        of_name.filter(|it| it.1 != RecordType::AAAA).count()
    }

    pub async fn wait_for_more_lookups(&self, name: &str, more: usize) {
        let wanted = self.lookups(name) + more;
        eventually("the name is looked up", async || {
            self.lookups(name) >= wanted
        })
        .await;
    }
}

async fn respond(socket: Arc<UdpSocket>, peer: SocketAddr, mut reply: Message, mut answer: Dns) {
    if let Dns::After(delay, then) = answer {
        tokio::time::sleep(delay).await;
        answer = *then;
    }
    match answer {
        Dns::Records(records, ttl) => {
            let query = reply.queries[0].clone();
            let wanted = records
                .into_iter()
                .filter(|it| it.record_type() == query.query_type());
            reply.add_answers(wanted.map(|it| Record::from_rdata(query.name().clone(), ttl, it)));
        }
        Dns::Code(code) => reply.metadata.response_code = code,
        Dns::Silent | Dns::After(..) => return,
    }
    socket.send_to(&reply.to_vec().unwrap(), peer).await.ok();
}

/// Backends on one port of several loopback addresses, which answer with their address.
pub fn backends_at<const N: usize>(addresses: [&'static str; N]) -> (u16, [Backend; N]) {
    let port = Port::reserve_everywhere();
    let backends = addresses.map(|ip| {
        let listener = Listener::bind_at(SocketAddr::new(ip.parse().unwrap(), port.number()));
        Backend::on(listener, Http1, move |_| async move { ok(ip) })
    });
    (port.number(), backends)
}

/// Who answers a run of requests, none of which may fail.
pub async fn serving(proxy: &Proxy) -> Vec<String> {
    let mut client = proxy.client(Http1).await;
    let mut names = BTreeSet::new();
    for _ in 0..8 {
        let reply = client.get("/").await;
        assert_eq!(reply.status, 200, "{}", reply.outcome());
        names.insert(reply.text().to_owned());
    }
    names.into_iter().collect()
}

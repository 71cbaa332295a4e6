//! One worker's side of a listening address.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::{hkdf, hmac};
use foldhash::HashMap;
use futures_util::future::try_join_all;
use quinn_proto::crypto::rustls::QuicServerConfig;
use quinn_proto::{
    ConnectionError, ConnectionHandle, DatagramEvent, EndpointConfig, Incoming, ServerConfig,
    Transmit, TransportConfig, VarInt,
};
use quinn_udp::UdpSocketState;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::server::ResolvesServerCertUsingSni;

use super::datagram::{self, Datagram};
use super::id::{Home, Ids};
use super::{Connection, Driver, Group, mtu};
use crate::net::{batch, clock};
use crate::telemetry::Meter;

const VERSION_1: u32 = 1;
/// What the datagrams of one system call may come to: the payload of an IPv4 packet.
const LARGEST_BATCH: usize = 65_507;
/// What an attempt may send while it waits to be accepted: the rest of a long ClientHello.
const ATTEMPT_BUFFER: u64 = 16 * 1024;

pub struct Endpoint {
    pub group: Arc<Group>,
    ids: Ids,
    socket: UdpSocketState,
    /// All but what each connection gets for itself: its TLS settings and its limits.
    config: Arc<ServerConfig>,
    pub(super) inner: RefCell<quinn_proto::Endpoint>,
    pub(super) connections: RefCell<HashMap<ConnectionHandle, Rc<Connection>>>,
    pub(super) handshakes: Cell<usize>,
    /// Where packets are built.
    pub(super) output: RefCell<Vec<u8>>,
}

/// What a datagram comes to, if it is not for one of this worker's connections.
pub enum Arrival {
    Attempt(Attempt),
    PassedOn,
}

/// What a client may have under way on a connection.
#[derive(Clone, Copy)]
pub struct Limits {
    pub streams: u32,
    pub one_way_streams: u32,
    pub stream_window: u32,
    pub connection_window: u32,
    /// After this much silence, the client counts as gone. It may ask for less.
    pub silence: Duration,
}

impl Endpoint {
    pub fn new(group: Arc<Group>, worker: usize) -> io::Result<Rc<Endpoint>> {
        let socket = UdpSocketState::new((&group.sockets.sockets[worker]).into())?;
        let id_key = group.key("connection id");
        let ids = Ids {
            own: Home {
                generation: group.generation(),
                worker: worker.try_into().map_err(io::Error::other)?,
            },
            key: std::array::from_fn(|at| id_key.as_ref()[at]),
        };
        let reset_key = hmac::Key::new(hmac::HMAC_SHA256, group.key("reset").as_ref());
        let mut common = EndpointConfig::new(Arc::new(reset_key));
        common.cid_generator(move || Box::new(ids));
        common.supported_versions(vec![VERSION_1]);

        let no_certificates =
            rustls::ServerConfig::builder_with_provider(default_provider().into())
                .with_safe_default_protocol_versions()
                .map_err(io::Error::other)?
                .with_no_client_auth()
                .with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()));
        let crypto = QuicServerConfig::try_from(no_certificates).map_err(io::Error::other)?;
        let token_key = hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, group.key("token").as_ref());
        let mut config = ServerConfig::new(Arc::new(crypto), Arc::new(token_key));
        config.incoming_buffer_size(ATTEMPT_BUFFER);
        let (config, finds_mtu) = (Arc::new(config), !socket.may_fragment());
        let inner =
            quinn_proto::Endpoint::new(common.into(), Some(config.clone()), finds_mtu, None);
        Ok(Rc::new(Endpoint {
            group,
            ids,
            socket,
            config,
            inner: inner.into(),
            connections: RefCell::default(),
            handshakes: Cell::new(0),
            output: RefCell::default(),
        }))
    }

    /// How many of this worker's connections have not completed their handshake.
    pub fn handshakes(&self) -> usize {
        self.handshakes.get()
    }

    /// Serves what comes to this worker's share of the sockets. It ends only with an error.
    pub async fn read_sockets(self: &Rc<Self>, arrived: &impl Fn(Arrival)) -> io::Result<()> {
        let each = |datagram: Datagram| match self.ids.home_of(datagram.payload) {
            Some(home) if home != self.ids.own && self.group.pass_on(home, &datagram) => {
                arrived(Arrival::PassedOn);
            }
            _ => self.take(datagram, arrived),
        };
        // A predecessor with more workers leaves more sockets than there are workers now.
        let share = self.group.sockets.sockets.iter().skip(self.worker());
        let share = share.step_by(self.group.workers());
        (try_join_all(share.map(|socket| datagram::read_socket(socket, each))).await).map(drop)
    }

    /// The same for what is passed on to this worker.
    pub async fn read_inbox(self: &Rc<Self>, arrived: &impl Fn(Arrival)) -> io::Result<()> {
        let inbox = self.group.inbox(self.worker());
        datagram::read_inbox(inbox, |datagram| self.take(datagram, arrived)).await
    }

    fn worker(&self) -> usize {
        self.ids.own.worker.into()
    }

    /// Tasks contain their own panics. This covers what runs before a connection has one.
    fn take(self: &Rc<Self>, datagram: Datagram, arrived: &impl Fn(Arrival)) {
        let Datagram {
            peer,
            local,
            ecn,
            payload,
        } = datagram;
        let take = || {
            let (now, mut reply) = (clock::instant(clock::now()).into_std(), Vec::new());
            let event =
                (self.inner.borrow_mut()).handle(now, peer, local, ecn, payload.into(), &mut reply);
            match event? {
                DatagramEvent::ConnectionEvent(handle, event) => {
                    (self.connections.borrow().get(&handle)?).queue(event, payload.len());
                }
                DatagramEvent::NewConnection(incoming) => arrived(Arrival::Attempt(Attempt {
                    endpoint: self.clone(),
                    peer: SocketAddr::new(peer.ip().to_canonical(), peer.port()),
                    incoming: Some(Box::new(incoming)),
                })),
                DatagramEvent::Response(transmit) => drop(self.send(&transmit, &reply)),
            }
            Some(())
        };
        catch_unwind(AssertUnwindSafe(take)).ok();
    }

    /// How many datagrams of this size one [`Endpoint::send`] takes.
    pub(super) fn segments(&self, size: u16) -> usize {
        (self.socket.max_gso_segments()).min(LARGEST_BATCH / usize::from(size))
    }

    /// False if the socket has no room now. Any other trouble is as a loss on the way.
    pub(super) fn send(&self, transmit: &Transmit, contents: &[u8]) -> bool {
        let transmit = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: (transmit.ecn).and_then(|ecn| quinn_udp::EcnCodepoint::from_bits(ecn as u8)),
            contents: &contents[..transmit.size],
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        let socket = &self.group.sockets.sockets[self.worker()];
        let sent = self.socket.try_send(socket.into(), &transmit);
        !sent.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

/// A client's first packet. If this is dropped, the client hears nothing and sends it again.
pub struct Attempt {
    endpoint: Rc<Endpoint>,
    pub peer: SocketAddr,
    /// Taken by the answer.
    incoming: Option<Box<Incoming>>,
}

impl Attempt {
    /// Whether the client has shown that it receives at its address.
    pub fn is_validated(&self) -> bool {
        (self.incoming.as_ref()).is_some_and(|it| it.remote_address_validated())
    }

    pub fn local(&self) -> SocketAddr {
        let bound = self.endpoint.group.sockets.address;
        let ip = self.incoming.as_ref().and_then(|it| it.local_ip());
        SocketAddr::new(ip.unwrap_or(bound.ip()), bound.port())
    }

    /// Has the client come back with proof of its address. Nothing is kept meanwhile.
    pub fn retry(self) {
        self.answer(
            |inner, incoming, reply| match inner.retry(incoming, reply) {
                Ok(transmit) => transmit,
                Err(validated) => inner.refuse(validated.into_incoming(), reply),
            },
        );
    }

    pub fn refuse(self) {
        self.answer(quinn_proto::Endpoint::refuse);
    }

    fn answer(
        mut self,
        answer: impl FnOnce(&mut quinn_proto::Endpoint, Incoming, &mut Vec<u8>) -> Transmit,
    ) {
        if let Some(incoming) = self.incoming.take() {
            let mut reply = Vec::new();
            let transmit = answer(&mut self.endpoint.inner.borrow_mut(), *incoming, &mut reply);
            self.endpoint.send(&transmit, &reply);
        }
    }

    /// Begins the handshake. No data is taken before it is complete, so there is no 0-RTT.
    pub fn accept(
        mut self,
        mut tls: rustls::ServerConfig,
        limits: Limits,
        meter: Meter,
    ) -> Result<Driver, ConnectionError> {
        batch::send();
        tls.max_early_data_size = 0;
        let (Ok(crypto), Some(incoming)) = (QuicServerConfig::try_from(tls), self.incoming.take())
        else {
            return Err(ConnectionError::LocallyClosed);
        };
        let mut transport = TransportConfig::default();
        transport
            .max_concurrent_bidi_streams(limits.streams.into())
            .max_concurrent_uni_streams(limits.one_way_streams.into())
            .stream_receive_window(limits.stream_window.into())
            .receive_window(limits.connection_window.into())
            .max_idle_timeout(limits.silence.try_into().ok())
            .mtu_discovery_config(Some(mtu::discovery(self.peer)))
            // Each `Sender` keeps to a share of its own.
            .send_window(VarInt::MAX.into())
            .datagram_receive_buffer_size(None);
        let mut config = ServerConfig::clone(&self.endpoint.config);
        (config.crypto, config.transport) = (Arc::new(crypto), transport.into());

        let (now, mut reply) = (clock::instant(clock::now()).into_std(), Vec::new());
        let mut inner = self.endpoint.inner.borrow_mut();
        match inner.accept(*incoming, now, &mut reply, Some(config.into())) {
            Ok((handle, connection)) => {
                let connection = Connection::new(connection, limits, meter);
                Ok(Driver::new(self.endpoint.clone(), handle, connection))
            }
            Err(error) => {
                (error.response).map(|transmit| self.endpoint.send(&transmit, &reply));
                Err(error.cause)
            }
        }
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(incoming) = self.incoming.take() {
            self.endpoint.inner.borrow_mut().ignore(*incoming);
        }
    }
}

//! An HTTP/2 connection to a backend, and which requests may share it.
//!
//! Invariant: no request can fail or stall another client's by sharing its connection. A backend
//! may close a whole connection over one large head, and one unread body can use up its whole
//! window. So only requests that can do neither go with anybody's.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use h2::SendStream;
use h2::client::{Builder, ResponseFuture, SendRequest};
use http::uri::Scheme;
use tokio::task::AbortHandle;

use super::liveness::Liveness;
use super::outgoing::{Chunk, Unsent};
use super::{BackendStream, Corked, STREAM_WINDOW, library_head_limit};
use crate::message::Request;
use crate::net::Stream;
use crate::net::budget::Charge;
use crate::time::Time;
use crate::wire::TransportError;

/// Past this many streams, or the backend's own limit, another connection is opened.
const MOST_STREAMS: usize = 100;
/// Room for every stream's window: one client that stops reading can't hold up another.
const CONNECTION_WINDOW: u32 = 2 * MOST_STREAMS as u32 * STREAM_WINDOW;
/// The bodies of a connection's shared streams, together. It is half of the window that every
/// backend starts with, as one may give window back only when half is used.
const SHARED_BODIES: usize = 32 * 1024;
/// Half of the limits of a stock nginx, which closes the connection at a larger field or head.
const SHARED_FIELD: usize = 4 * 1024;
const SHARED_HEAD: usize = 16 * 1024;
const SHARED_FIELDS: usize = 100;

/// How much of each response a backend may send ahead of its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Window {
    Large,
    /// For when a large one for every request would cost too much.
    Small,
}

impl Window {
    pub fn bytes(self) -> usize {
        match self {
            Window::Large => STREAM_WINDOW as usize,
            Window::Small => 12 * 1024,
        }
    }
}

/// Whose streams a request may share a connection with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sharing {
    /// It has a usual head, and a whole body of this many bytes.
    Anyone(usize),
    /// Those of the client with this number.
    Client(u64),
    Nobody,
}

impl Sharing {
    /// `body` is its length, if all of it is at hand. `client` gives a number to a client whose
    /// long streams may go together, as they would with no proxy between.
    pub fn of(
        request: &Request,
        body: Option<usize>,
        client: impl FnOnce() -> Option<u64>,
    ) -> Sharing {
        match body {
            _ if has_large_head(request) => Sharing::Nobody,
            Some(length @ ..=SHARED_BODIES) => Sharing::Anyone(length),
            _ => client().map_or(Sharing::Nobody, Sharing::Client),
        }
    }

    pub(super) fn body(self) -> usize {
        match self {
            Sharing::Anyone(length) => length,
            _ => 0,
        }
    }
}

fn has_large_head(request: &Request) -> bool {
    // HPACK's code takes up to 8 bits for the usual characters, and up to 30 for the others.
    const WORST_GROWTH: usize = 4;
    let coded = |text: &[u8]| {
        let usual = |byte: &&u8| byte.is_ascii_alphanumeric() || b" %&*,-./:;=_".contains(byte);
        WORST_GROWTH * text.len() - (WORST_GROWTH - 1) * text.iter().filter(usual).count()
    };
    let texts = || {
        let fields = request
            .fields
            .iter()
            .flat_map(|(name, value)| [name, value]);
        fields.chain([request.target(), request.method.as_str().as_bytes()])
    };
    let whole = request.fields.lines().map(<[u8]>::len).sum::<usize>()
        + request.target().len()
        + request.method.as_str().len();
    request.fields.iter().len() > SHARED_FIELDS
        || (whole * WORST_GROWTH > SHARED_FIELD
            && (whole > SHARED_HEAD || texts().any(|text| coded(text) > SHARED_FIELD)))
}

/// Each of its streams holds one reference, and the list that it is kept in another.
pub struct SharedConnection {
    sender: SendRequest<Chunk>,
    scheme: Scheme,
    window: Window,
    task: AbortHandle,
    retired: Cell<bool>,
    /// That of its streams, while it has any, with all their bodies together.
    sharing: Cell<Sharing>,
    pub(super) unsent: Rc<Unsent>,
    pub(super) liveness: Liveness,
}

impl SharedConnection {
    /// About what `h2` keeps for a connection: two buffers, two header tables and a few streams.
    pub const COST: usize = 32 * 1024;

    /// The connection runs in a task of its own until its last reference and stream are gone.
    pub async fn start(
        stream: Stream,
        window: Window,
        max_head: usize,
    ) -> Result<Rc<SharedConnection>, TransportError> {
        let charge = Charge::new(SharedConnection::COST);
        let scheme = if stream.tls().is_some() {
            Scheme::HTTPS
        } else {
            Scheme::HTTP
        };
        let stream = Corked::new(stream);
        let (sender, mut connection) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(0)
            .initial_window_size(window.bytes() as u32)
            .initial_connection_window_size(CONNECTION_WINDOW)
            // The windows are the bound. A guard that tripped would cut every client's stream.
            .data_frame_budget(usize::MAX)
            .max_local_error_reset_streams(None)
            .max_header_list_size(library_head_limit(max_head))
            .handshake(stream.clone())
            .await?;
        let liveness = Liveness::new(connection.ping_pong().ok_or(TransportError::Closed)?);
        let mut poll = move |cx: &mut Context<'_>| -> Poll<Result<(), TransportError>> {
            let ended = Pin::new(&mut connection).poll(cx)?;
            if ended.is_pending() {
                stream.send(cx)?;
            }
            ended.map(Ok)
        };
        // Until the backend's settings say how many streams it takes, any number is a guess.
        poll_fn(|cx| match poll(cx) {
            Poll::Ready(ended) => Poll::Ready(ended.and(Err(TransportError::Closed))),
            Poll::Pending if sender.current_max_send_streams() == 0 => Poll::Pending,
            Poll::Pending => Poll::Ready(Ok(())),
        })
        .await?;
        let task = tokio::task::spawn_local(async move { drop((poll_fn(poll).await, charge)) });
        Ok(Rc::new(SharedConnection {
            sender,
            scheme,
            window,
            task: task.abort_handle(),
            retired: Cell::new(false),
            sharing: Cell::new(Sharing::Nobody),
            unsent: Rc::default(),
            liveness,
        }))
    }

    /// Whether it may still take new streams.
    pub fn is_open(&self) -> bool {
        let ready = || (self.sender.clone()).poll_ready(&mut Context::from_waker(Waker::noop()));
        !self.retired.get() && matches!(ready(), Poll::Ready(Ok(())))
    }

    /// Sends later requests over another connection.
    pub fn retire(&self) {
        self.retired.set(true);
    }

    /// Closes it now, which fails its streams.
    pub fn abort(&self) {
        self.retire();
        self.task.abort();
    }

    /// Pings it if it is silent under its streams, and aborts it if that goes unanswered.
    /// Call it about twice a second.
    pub fn check_liveness(self: &Rc<Self>, now: Time) {
        if !self.liveness.check(self.has_streams(), now) {
            self.abort();
        }
    }

    pub fn has_streams(self: &Rc<Self>) -> bool {
        Rc::strong_count(self) > 1
    }

    /// Whether a request may go on it now.
    pub fn admits(self: &Rc<Self>, sharing: Sharing) -> bool {
        let streams = Rc::strong_count(self) - 1;
        let fits = match (self.sharing.get(), sharing) {
            _ if streams == 0 => true,
            (Sharing::Anyone(bodies), Sharing::Anyone(body)) => bodies + body <= SHARED_BODIES,
            // Unsent data may mean that the backend's window is used up.
            (Sharing::Client(one), Sharing::Client(other)) => {
                one == other && self.unsent.bytes() <= SHARED_BODIES
            }
            _ => false,
        };
        fits && self.liveness.is_trusted()
            && streams < self.sender.current_max_send_streams().min(MOST_STREAMS)
            && self.is_open()
    }

    /// A stream for a request that it [admits](SharedConnection::admits), or for its first.
    pub fn stream(self: &Rc<Self>, sharing: Sharing) -> Box<BackendStream> {
        self.sharing.update(|present| match (present, sharing) {
            (Sharing::Anyone(bodies), Sharing::Anyone(body)) => Sharing::Anyone(bodies + body),
            _ => sharing,
        });
        Box::new(BackendStream::new(self.clone(), sharing.body()))
    }

    /// Notes the end of a stream that had `body` shared bytes.
    pub(super) fn release(&self, body: usize) {
        if let Sharing::Anyone(bodies) = self.sharing.get() {
            self.sharing.set(Sharing::Anyone(bodies - body));
        }
    }

    pub(super) fn window(&self) -> Window {
        self.window
    }

    pub(super) fn send(
        &self,
        request: &Request,
    ) -> Result<(ResponseFuture, SendStream<Chunk>), TransportError> {
        let head = super::head::write_request(request, self.scheme.clone())?;
        self.liveness.asked();
        let sent = (self.sender.clone()).send_request(head, request.body.is_empty());
        sent.map_err(|_| {
            self.retire();
            TransportError::Refused
        })
    }
}

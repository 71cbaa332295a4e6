//! The tasks that serve HTTP/2 and HTTP/3 streams. Each takes one stream after another, from any
//! connection, so a stream pays for no new task and no new timer.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use h2::RecvStream;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Method};

use super::exchange::{exchange, refuse_unread};
use super::{discard, http3};
use crate::failure::Failure;
use crate::message::{self, Body, Name, Request, Response};
use crate::net::{Timer, clock};
use crate::policy::Reply;
use crate::proxy::client::ClientConnection;
use crate::proxy::overload::{Activity, Kind, Resource, Usage, Verdict};
use crate::proxy::record::RequestRecord;
use crate::proxy::tasks::TaskHandle;
use crate::proxy::{FrontendSnapshot, blame};
use crate::time::Time;
use crate::wire::http2::{self, MOST_CLIENT_STREAMS, Responder, Unsent};
use crate::wire::{self, StreamCodec};

const MOST_IDLE: usize = 1024;
/// While the budget is full, only so many of a connection's streams wait for room.
const MOST_WAITING: usize = 8;

thread_local! {
    static IDLE: RefCell<Vec<(Inbox, Waker)>> = const { RefCell::new(Vec::new()) };
}

type Inbox = Rc<Cell<Option<Job>>>;

/// What the streams of one connection share. Each holds one reference, and so does the connection.
pub struct Multiplexed {
    pub conn: ClientConnection,
    /// Of the connection's own task.
    waker: Waker,
    stream_kind: Kind,
}

/// What becomes of a new stream.
pub enum Admission {
    Serve,
    /// It is reset, so that the client may send it again.
    Reject,
    /// The budget has no room, and this head is the answer.
    Refuse(Response),
}

impl Multiplexed {
    /// Call it in the connection's own task.
    pub async fn new(conn: ClientConnection, task: &TaskHandle) -> Rc<Multiplexed> {
        Rc::new(Multiplexed {
            conn,
            waker: poll_fn(|cx| Poll::Ready(cx.waker().clone())).await,
            stream_kind: task.stream_kind(),
        })
    }

    pub fn exchanges(self: &Rc<Self>) -> usize {
        Rc::strong_count(self) - 1
    }

    /// Asked here, and not only in its task: a flood of streams is accepted before any task runs.
    pub fn admit(self: &Rc<Self>, is_grpc: impl FnOnce() -> bool) -> Admission {
        // A stream that its client resets stops counting at once, but its task has yet to end.
        if self.exchanges() >= 2 * MOST_CLIENT_STREAMS as usize {
            return Admission::Reject;
        }
        let (frontend, peer) = (&self.conn.frontend, self.conn.client.peer);
        let verdict = frontend.verdict_on_peer(Resource::Memory, peer);
        if verdict == Verdict::Admit
            || (verdict == Verdict::Wait && self.exchanges() < MOST_WAITING)
        {
            return Admission::Serve;
        }
        let mut reply = Reply::failure(Resource::Memory.failure(verdict), is_grpc());
        reply.response.fields.remove(Name::ContentLength);
        let mut record = RequestRecord::open(peer, clock::now());
        record.status = Some(reply.response.status);
        record.close(frontend, &frontend.snapshot(), None, reply.failure.as_ref());
        Admission::Refuse(reply.response)
    }

    /// `awaits_client` says that a first request is due, or that responses have yet to be taken.
    pub fn is_evicted(self: &Rc<Self>, task: &TaskHandle, awaits_client: bool) -> bool {
        let since = self.conn.active_at.get();
        match (self.exchanges() > 0, awaits_client) {
            (true, _) => task.is_evicted_while(Activity::Busy, Time::NEVER),
            (false, true) => task.is_evicted_while(Activity::Stalled, since),
            (false, false) => task.is_evicted_while(Activity::Idle, since),
        }
    }
}

#[expect(
    clippy::large_enum_variant,
    reason = "a box would cost HTTP/2 an allocation"
)]
pub enum Opened {
    Http2(http::Request<RecvStream>, Responder, Rc<Unsent>),
    /// Boxed, as a job is moved several times, and HTTP/2's should not pay for its size.
    Http3(Box<wire::http3::ClientStream>),
}

struct Job {
    client: Rc<Multiplexed>,
    /// How many other streams were open when this one was accepted.
    siblings: usize,
    task: TaskHandle,
    opened: Opened,
}

/// What the form of a refusal depends on.
#[derive(Default)]
pub struct Asked {
    is_head: bool,
    is_grpc: bool,
}

impl Asked {
    pub fn new(method: &Method, headers: &HeaderMap) -> Asked {
        Asked {
            is_head: method == Method::HEAD,
            is_grpc: is_grpc(headers),
        }
    }
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    (headers.get(CONTENT_TYPE)).is_some_and(|value| message::is_grpc(value.as_bytes()))
}

/// `client` is one reference more than those of the connection and of its other streams.
pub fn serve(client: Rc<Multiplexed>, opened: Opened) {
    let job = Some(Job {
        task: (client.conn.frontend).register(
            client.stream_kind,
            client.conn.client.peer,
            Usage::NEW_REQUEST,
        ),
        siblings: Rc::strong_count(&client) - 2,
        client,
        opened,
    });
    match IDLE.with_borrow_mut(Vec::pop) {
        Some((inbox, waker)) => {
            inbox.set(job);
            waker.wake();
        }
        None => drop(tokio::task::spawn_local(work(Rc::new(Cell::new(job))))),
    }
}

/// Ends this thread's tasks that have no stream.
pub fn end_idle_tasks() {
    IDLE.take().into_iter().for_each(|(_, waker)| waker.wake());
}

async fn work(inbox: Inbox) {
    let mut timer = Timer::default();
    loop {
        let next = poll_fn(|_| match inbox.take() {
            None if Rc::strong_count(&inbox) > 1 => Poll::Pending,
            job => Poll::Ready(job),
        });
        let Some(job) = next.await else { return };
        job.run(&mut timer).await;
        if IDLE.with_borrow(Vec::len) >= MOST_IDLE {
            return;
        }
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        IDLE.with_borrow_mut(|idle| idle.push((inbox.clone(), waker)));
    }
}

impl Job {
    async fn run(self, timer: &mut Timer) {
        let (conn, task) = (&self.client.conn, &self.task);
        task.attach().await;
        let snapshot = conn.frontend.snapshot();
        match self.opened {
            Opened::Http2(request, responder, unsent) => {
                let asked = Asked::new(request.method(), request.headers());
                let max_head = snapshot.plan.settings.max_header_size;
                let (mut stream, request) =
                    http2::ClientStream::new(request, responder, unsent, self.siblings, max_head);
                let request = &mut request.map_err(blame::client);
                answer(conn, &snapshot, &mut stream, (timer, task), request, asked).await;
            }
            Opened::Http3(mut stream) => {
                stream.siblings = self.siblings;
                let read = http3::read_request(&mut stream, &snapshot, (timer, task));
                match read.await {
                    Some((ref mut request, asked)) => {
                        answer(conn, &snapshot, &mut *stream, (timer, task), request, asked).await
                    }
                    None => conn.active_at.set(clock::now()),
                }
            }
        }
        // The connection is idle from now on, which its own task has to note.
        if Rc::strong_count(&self.client) == 2 {
            self.client.waker.wake_by_ref();
        }
    }
}

async fn answer(
    conn: &ClientConnection,
    snapshot: &Rc<FrontendSnapshot>,
    stream: &mut impl StreamCodec,
    (timer, task): (&mut Timer, &TaskHandle),
    request: &mut Result<Request, Failure>,
    asked: Asked,
) {
    match request {
        Ok(request) => exchange(conn, snapshot, stream, (timer, task), request).await,
        Err(failure) => {
            let mut reply = Reply::failure(failure.clone(), asked.is_grpc);
            if asked.is_head {
                reply.response.body = Body::None;
            }
            Box::pin(refuse_unread(conn, stream, (timer, task), reply)).await
        }
    }
    // A gRPC client goes on sending until it is reset, and expects that.
    if stream.is_still_sending() && !asked.is_grpc {
        task.hold(Usage::default());
        Box::pin(discard::linger(stream, (timer, task))).await;
    }
}

//! The tasks that serve HTTP/2 streams. Each takes one stream after another, from any connection,
//! so a stream pays for no new task and no new timer.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use h2::RecvStream;
use http::Method;
use http::header::CONTENT_TYPE;

use super::discard;
use super::exchange::{exchange, refuse_unread};
use crate::message::{self, Body};
use crate::net::Timer;
use crate::policy::Reply;
use crate::proxy::blame;
use crate::proxy::client::ClientConnection;
use crate::proxy::overload::{Kind, Usage};
use crate::proxy::tasks::TaskHandle;
use crate::wire::http2::{ClientStream, Responder, Unsent};

const MOST_IDLE: usize = 1024;

thread_local! {
    static IDLE: RefCell<Vec<(Inbox, Waker)>> = const { RefCell::new(Vec::new()) };
}

type Inbox = Rc<Cell<Option<Job>>>;

/// What the streams of one connection share.
pub struct Http2Client {
    pub conn: ClientConnection,
    pub unsent: Rc<Unsent>,
    /// Of the connection's own task.
    waker: Waker,
    stream_kind: Kind,
}

impl Http2Client {
    pub fn new(conn: ClientConnection, task: &TaskHandle, waker: Waker) -> Http2Client {
        Http2Client {
            conn,
            unsent: Rc::default(),
            waker,
            stream_kind: task.stream_kind(),
        }
    }
}

struct Job {
    client: Rc<Http2Client>,
    /// How many other streams were open when this one was accepted.
    siblings: usize,
    task: TaskHandle,
    request: http::Request<RecvStream>,
    responder: Responder,
}

pub fn is_grpc<B>(request: &http::Request<B>) -> bool {
    let content_type = request.headers().get(CONTENT_TYPE);
    content_type.is_some_and(|value| message::is_grpc(value.as_bytes()))
}

/// `client` is one reference more than those of the connection and of its other streams.
pub fn serve(client: Rc<Http2Client>, request: http::Request<RecvStream>, responder: Responder) {
    let job = Some(Job {
        task: (client.conn.frontend).register(
            client.stream_kind,
            client.conn.client.peer,
            Usage::NEW_REQUEST,
        ),
        siblings: Rc::strong_count(&client) - 2,
        client,
        request,
        responder,
    });
    match IDLE.with_borrow_mut(Vec::pop) {
        Some((inbox, waker)) => {
            inbox.set(job);
            waker.wake();
        }
        None => drop(tokio::task::spawn_local(work(Rc::new(Cell::new(job))))),
    }
}

async fn work(inbox: Inbox) {
    let mut timer = Timer::default();
    loop {
        let job = poll_fn(|_| inbox.take().map_or(Poll::Pending, Poll::Ready)).await;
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
        let (is_head, is_grpc) = (
            self.request.method() == Method::HEAD,
            is_grpc(&self.request),
        );
        let (snapshot, unsent) = (conn.frontend.snapshot(), self.client.unsent.clone());
        let max_head = snapshot.plan.settings.max_header_size;
        let (mut stream, request) = ClientStream::new(
            self.request,
            self.responder,
            unsent,
            self.siblings,
            max_head,
        );
        match request.map_err(blame::client) {
            Ok(ref mut request) => {
                exchange(conn, &snapshot, &mut stream, (timer, task), request).await
            }
            Err(failure) => {
                let mut reply = Reply::failure(failure, is_grpc);
                if is_head {
                    reply.response.body = Body::None;
                }
                Box::pin(refuse_unread(conn, &mut stream, (timer, task), reply)).await
            }
        }
        // A gRPC client goes on sending until it is reset, and expects that.
        if stream.is_still_sending() && !is_grpc {
            task.hold(Usage::default());
            Box::pin(discard::linger(&mut stream, (timer, task))).await;
        }
        // The connection is idle from now on, which its own task has to note.
        if Rc::strong_count(&self.client) == 2 {
            self.client.waker.wake_by_ref();
        }
    }
}

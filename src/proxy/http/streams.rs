//! The tasks that serve HTTP/2 streams. Each takes one stream after another, from any connection,
//! so a stream pays for no new task and no new timer.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::Method;
use http::header::CONTENT_TYPE;

use super::exchange::exchange;
use super::{discard, reply};
use crate::message::{self, Body};
use crate::net::Timer;
use crate::policy::Reply;
use crate::proxy::blame;
use crate::proxy::client::ClientConnection;
use crate::proxy::tasks::TaskHandle;
use crate::wire::http2::ClientStream;

const MOST_IDLE: usize = 1024;

thread_local! {
    static IDLE: RefCell<Vec<(Inbox, Waker)>> = const { RefCell::new(Vec::new()) };
}

type Inbox = Rc<Cell<Option<Job>>>;

struct Job {
    conn: Rc<ClientConnection>,
    task: TaskHandle,
    request: http::Request<RecvStream>,
    responder: SendResponse<Bytes>,
}

pub fn serve(
    conn: Rc<ClientConnection>,
    request: http::Request<RecvStream>,
    responder: SendResponse<Bytes>,
) {
    let job = Some(Job {
        task: conn.frontend.register(),
        conn,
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
        let (conn, snapshot) = (&*self.conn, self.conn.frontend.snapshot());
        self.task.take().await;
        let is_head = self.request.method() == Method::HEAD;
        let content_type = self.request.headers().get(CONTENT_TYPE);
        let is_grpc = content_type.is_some_and(|value| message::is_grpc(value.as_bytes()));
        let (mut client, request) = ClientStream::new(
            self.request,
            self.responder,
            snapshot.plan.settings.max_header_size,
        );
        match request.map_err(blame::client) {
            Ok(ref mut request) => exchange(conn, &snapshot, &mut client, timer, request).await,
            Err(failure) => {
                let mut reply = Reply::failure(&failure, is_grpc);
                if is_head {
                    reply.response.body = Body::None;
                }
                Box::pin(reply::refuse(
                    conn,
                    Some(&mut client),
                    timer,
                    &failure,
                    reply,
                ))
                .await
            }
        }
        // A gRPC client goes on sending until it is reset, and expects that.
        if client.is_still_sending() && !is_grpc {
            Box::pin(discard::linger(&mut client, timer)).await;
        }
    }
}

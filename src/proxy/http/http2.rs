//! A client's HTTP/2 connection: each stream is an exchange, in a task of its own.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;

use super::{discard, streams};
use crate::net::{Alarm, Broken, Stream, clock};
use crate::proxy::account::Account;
use crate::proxy::blame;
use crate::proxy::visitor::Visitor;
use crate::wire::http2::{self, ClientConnection, MOST_CLIENT_STREAMS};

/// How long a client with no streams has to acknowledge a `GOAWAY`.
const GOODBYE: Duration = Duration::from_secs(2);

struct Session<'a> {
    /// Each exchange under way holds one reference.
    visitor: &'a Rc<Visitor>,
    connection: ClientConnection<'a>,
    alarm: &'a mut Alarm,
    /// No stream has been opened yet.
    fresh: bool,
    going_away: bool,
}

pub async fn serve(mut visitor: Visitor, stream: &mut Stream, alarm: &mut Alarm) {
    visitor.learn_local_address(stream);
    let visitor = Rc::new(visitor);
    // A connection that merely breaks is a failure only of the exchanges on it, which say so.
    if let Err(broken @ Broken::Malformed(_)) = converse(&visitor, stream, alarm).await {
        let Visitor { site, client, .. } = &*visitor;
        let account = Account::open(client.peer, clock::now());
        account.close(site, &site.view(), None, Some(&blame::client(broken)));
    }
    // A client acknowledges what it reads, and the kernel may still hold the end of a response.
    discard::close(stream, alarm).await;
}

async fn converse(
    visitor: &Rc<Visitor>,
    stream: &mut Stream,
    alarm: &mut Alarm,
) -> Result<(), Broken> {
    let settings = visitor.site.view().plan.settings.clone();
    let deadline = visitor.active_at.get().deadline(settings.timeouts.header);
    let accepting = http2::accept(stream, settings.max_header_size);
    drop(settings);
    let Some(Ok(connection)) = Box::pin(alarm.limit(deadline, accepting)).await else {
        return Ok(());
    };
    let mut session = Session {
        visitor,
        connection,
        alarm,
        fresh: true,
        going_away: false,
    };
    poll_fn(|cx| session.poll(cx)).await
}

impl Session<'_> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        loop {
            if self.visitor.site.is_closing() {
                self.go_away();
            }
            while let Poll::Ready(stream) = self.connection.poll_accept(cx) {
                let Some((request, responder)) = stream.transpose()? else {
                    return Poll::Ready(Ok(()));
                };
                self.accept(request, responder);
            }
            let timeouts = self.visitor.site.view().plan.settings.timeouts;
            let exchanges = Rc::strong_count(self.visitor) > 1;
            let timeout = match (self.going_away, self.fresh) {
                // What is left of finished exchanges is waiting for the client to take it.
                (true, _) if !exchanges && self.connection.has_streams() => timeouts.stall,
                (true, _) => Some(GOODBYE),
                (false, true) => timeouts.header,
                (false, false) => timeouts.idle,
            };
            std::task::ready!(
                self.alarm
                    .poll(cx, self.visitor.active_at.get().deadline(timeout))
            );
            match (exchanges, self.going_away) {
                (true, _) => self.visitor.active_at.set(clock::now()),
                (false, false) => self.go_away(),
                (false, true) => return Poll::Ready(Ok(())),
            }
        }
    }

    /// `h2` sends `GOAWAY` in two steps, a round trip apart, so that no stream on its way is lost.
    fn go_away(&mut self) {
        if !std::mem::replace(&mut self.going_away, true) {
            self.connection.graceful_shutdown();
            self.visitor.active_at.set(clock::now());
        }
    }

    fn accept(&mut self, request: http::Request<RecvStream>, mut responder: SendResponse<Bytes>) {
        self.fresh = false;
        // A stream that its client resets stops counting at once, but its task has yet to end.
        if Rc::strong_count(self.visitor) > 2 * MOST_CLIENT_STREAMS as usize {
            return responder.send_reset(h2::Reason::REFUSED_STREAM);
        }
        streams::serve(self.visitor.clone(), request, responder);
    }
}

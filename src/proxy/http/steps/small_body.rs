//! The step that reads a small body before a backend is taken, so that a client that stalls it
//! holds no backend's slot.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::task::Poll;

use crate::message::{Fields, Name};
use crate::net::clock;
use crate::policy::{Origin, Reply};
use crate::proxy::blame;
use crate::proxy::direction::Timeout;
use crate::proxy::http::exchange::Exchange;
use crate::proxy::http::upload::MOST_HELD;
use crate::wire::ClientCodec;

pub async fn run(exchange: &mut Exchange<'_, impl ClientCodec>) -> ControlFlow<Reply> {
    let (Some(length), Origin::Pool(forward)) =
        (small_length(&exchange.request.fields), exchange.origin())
    else {
        return ControlFlow::Continue(());
    };
    let (end, now) = (&mut exchange.end, &mut exchange.now);
    let pool = &exchange.snapshot.pool(forward.pool).plan.settings;
    end.limit(exchange.request, &forward, pool);
    if end.awaits_continue() || end.timeouts.grpc_call {
        return ControlFlow::Continue(());
    }
    end.upload.reserve(length);
    let (mut waited, mut last_progress) = (false, *now);
    let read = poll_fn(|cx| {
        let before = end.upload.taken();
        let read = end.upload.poll_read_ahead(cx, end.client);
        if std::mem::replace(&mut waited, true) {
            *now = clock::now();
        }
        if let Poll::Ready(read) = read {
            return Poll::Ready(read.map_err(blame::client));
        }
        if end.upload.taken() > before {
            last_progress = *now;
        }
        let stalls = (
            [(last_progress, Timeout::ClientSendsNothing)],
            end.timeouts.stall,
        );
        let deadline = (end.timeouts.deadline, Timeout::Deadline);
        Timeout::poll_first(cx, (end.timer, end.task), stalls, [deadline]).map(Err)
    });
    let read = read.await;
    exchange.end.task.set_busy();
    read.map_or_else(|failure| exchange.refuse(failure), ControlFlow::Continue)
}

/// The stated length, if a body of that length can be held whole.
fn small_length(fields: &Fields) -> Option<usize> {
    let length = str::from_utf8(fields.get(Name::ContentLength)?)
        .ok()?
        .parse()
        .ok()?;
    (length <= MOST_HELD).then_some(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_body_has_a_stated_length_of_up_to_64_kib() {
        let with = |length: &str| {
            let mut fields = Fields::new();
            fields.add(Name::ContentLength, length.as_bytes());
            small_length(&fields)
        };
        assert_eq!([with("65536"), with("65537")], [Some(65536), None]);
        assert_eq!(small_length(&Fields::new()), None);
    }
}

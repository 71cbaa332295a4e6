//! Dropping what a client sends once nobody wants it.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::net::{Stream, Timer, clock};
use crate::proxy::tasks::TaskHandle;
use crate::wire::{Piece, Source};

/// How much of a body that has already arrived is dropped to keep its connection.
const MOST_AT_ONCE: usize = 256 * 1024;
const LONGEST_LINGER: Duration = Duration::from_secs(30);
const LONGEST_SILENCE: Duration = Duration::from_secs(2);

/// Drops what has arrived, and tells whether that reached the end.
pub fn arrived(source: &mut impl Source) -> bool {
    let cx = &mut Context::from_waker(Waker::noop());
    poll_discard(cx, source, &mut 0, MOST_AT_ONCE) == Poll::Ready(true)
}

/// Drops what comes until the client stops. Cutting it off instead takes a reset, and many clients
/// then lose the response that they have yet to read (RFC 9112 section 9.6).
pub async fn linger(source: &mut impl Source, (timer, task): (&mut Timer, &TaskHandle)) {
    let began = clock::now();
    let (mut heard_at, limit) = (began, began + LONGEST_LINGER);
    poll_fn(|cx| {
        let mut dropped = 0;
        if poll_discard(cx, source, &mut dropped, usize::MAX).is_ready()
            || task.is_evicted_if_stalled(began)
        {
            return Poll::Ready(());
        }
        if dropped > 0 {
            heard_at = clock::now();
        }
        timer.poll(cx, limit.min(heard_at + LONGEST_SILENCE))
    })
    .await
}

/// Closes the sending half, and lingers.
pub async fn close(stream: &mut Stream, task: (&mut Timer, &TaskHandle)) {
    // What doesn't go at once is the rest of a response that has already failed.
    if let Poll::Ready(Ok(())) = poll_fn(|cx| Poll::Ready(stream.poll_shut_down(cx))).await {
        linger(stream, task).await;
    }
}

/// True at the source's end, and false at an error or once `dropped` reaches `most`.
fn poll_discard(
    cx: &mut Context<'_>,
    source: &mut impl Source,
    dropped: &mut usize,
    most: usize,
) -> Poll<bool> {
    while *dropped < most {
        let count = match source.poll_piece(cx) {
            Poll::Ready(Ok(Piece::Data(data))) => data.len(),
            other => return other.map(|piece| piece.is_ok()),
        };
        source.consume(count);
        *dropped += count;
    }
    Poll::Ready(false)
}

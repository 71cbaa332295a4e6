//! The stream under an HTTP/2 connection.
//!
//! `h2` flushes after each frame of data, which would cost every one a TLS record and a system call.
//! So its flushes do nothing, and whoever polls the connection calls [`Corked::send`] afterwards.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Stream;

#[derive(Clone)]
pub struct Corked(Rc<RefCell<Stream>>);

impl Corked {
    pub fn new(stream: Stream) -> Corked {
        Corked(Rc::new(RefCell::new(stream)))
    }

    /// Sends what has been written. False if some of it has to wait, and the task is then woken.
    pub fn send(&self, cx: &mut Context<'_>) -> io::Result<bool> {
        Ok(self.0.borrow_mut().poll_flush(cx)?.is_ready())
    }

    /// As [`Stream::stop_batching`].
    pub fn stop_batching(&self) {
        self.0.borrow_mut().stop_batching();
    }

    /// `None` while the connection has it too.
    pub fn into_stream(self) -> Option<Stream> {
        Rc::into_inner(self.0).map(RefCell::into_inner)
    }
}

impl AsyncRead for Corked {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.borrow_mut()).poll_read(cx, into)
    }
}

impl AsyncWrite for Corked {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut *self.0.borrow_mut()).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.borrow_mut().poll_shut_down(cx)
    }
}

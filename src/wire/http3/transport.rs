//! What `h3` takes for QUIC. Its writes only queue, so none of its futures ever waits.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{BufMut, Bytes};
use h3::error::Code;
use h3::proto::frame::{Frame as H3Frame, SettingId};
use h3::proto::stream::StreamType;
use h3::proto::varint::{BufMutExt, VarInt};
use h3::quic::{self, ConnectionErrorIncoming, StreamErrorIncoming, StreamId, WriteBuf};

use super::frames::{self, Frame, Frames};
use crate::net::quic::{Connection, Sender};
use crate::wire::TransportError;

/// The most that a client may say on its control stream, without frames of unknown kinds.
const CONTROL_BYTES: usize = 16 * 1024;
/// `h3` passes any code on, and ends the connection if that of a control stream is its own.
const ENDED: StreamErrorIncoming = StreamErrorIncoming::StreamTerminated { error_code: 0 };

type Polled<T> = Poll<Result<T, StreamErrorIncoming>>;

type SharedFrames = Rc<RefCell<Frames>>;

pub fn stream_id(id: u64) -> StreamId {
    VarInt::from_u64(id).unwrap_or(VarInt::MAX).into()
}

#[derive(Clone)]
pub struct Transport {
    pub connection: Rc<Connection>,
    /// The one-way streams that `h3` has opened.
    pub opened: Rc<RefCell<Vec<Pipe>>>,
    /// The client's QPACK streams, which `h3` keeps and never reads.
    pub qpack: Rc<RefCell<Vec<SharedFrames>>>,
    /// From the client's settings. `h3` does not tell.
    pub client_head_limit: Rc<Cell<u64>>,
}

impl quic::Connection<Bytes> for Transport {
    type RecvStream = OneWay;
    type OpenStreams = Transport;

    fn poll_accept_recv(
        &mut self,
        _: &mut Context<'_>,
    ) -> Poll<Result<OneWay, ConnectionErrorIncoming>> {
        let stream = self.connection.accept_one_way().map(|receiver| OneWay {
            frames: Rc::new(Frames::new(receiver).into()),
            transport: self.clone(),
            kind: None,
            room: CONTROL_BYTES,
        });
        stream.map_or(Poll::Pending, |stream| Poll::Ready(Ok(stream)))
    }

    /// `ServerConnection` accepts these.
    fn poll_accept_bidi(
        &mut self,
        _: &mut Context<'_>,
    ) -> Poll<Result<Pipe, ConnectionErrorIncoming>> {
        Poll::Pending
    }

    fn opener(&self) -> Transport {
        self.clone()
    }
}

impl quic::OpenStreams<Bytes> for Transport {
    type BidiStream = Pipe;
    type SendStream = Pipe;

    fn poll_open_bidi(&mut self, _: &mut Context<'_>) -> Polled<Pipe> {
        Poll::Ready(Err(ENDED))
    }

    fn poll_open_send(&mut self, _: &mut Context<'_>) -> Polled<Pipe> {
        let pipe = Pipe(Rc::new(self.connection.open_one_way().ok_or(ENDED)?.into()));
        self.opened.borrow_mut().push(pipe.clone());
        Poll::Ready(Ok(pipe))
    }

    fn close(&mut self, code: Code, _: &[u8]) {
        self.connection.close(code.value());
    }
}

/// A stream that `h3` writes to. Whoever has a clone flushes it.
#[derive(Clone)]
pub struct Pipe(pub Rc<RefCell<Sender>>);

impl quic::SendStream<Bytes> for Pipe {
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Polled<()> {
        Poll::Ready(Ok(()))
    }

    fn send_data<T: Into<WriteBuf<Bytes>>>(&mut self, data: T) -> Result<(), StreamErrorIncoming> {
        self.0.borrow_mut().queued.put(data.into());
        Ok(())
    }

    fn poll_finish(&mut self, _: &mut Context<'_>) -> Polled<()> {
        Poll::Ready(Ok(()))
    }

    fn reset(&mut self, _: u64) {}

    fn send_id(&self) -> StreamId {
        stream_id(self.0.borrow().id())
    }
}

/// `h3` asks for a type of two-way stream, though it is given none.
impl quic::RecvStream for Pipe {
    type Buf = Bytes;

    fn poll_data(&mut self, _: &mut Context<'_>) -> Polled<Option<Bytes>> {
        Poll::Ready(Ok(None))
    }

    fn stop_sending(&mut self, _: u64) {}

    fn recv_id(&self) -> StreamId {
        quic::SendStream::send_id(self)
    }
}

/// One of the client's one-way streams. `h3` gets its kind, and the frames of a control stream.
pub struct OneWay {
    frames: SharedFrames,
    transport: Transport,
    kind: Option<u64>,
    room: usize,
}

impl OneWay {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Vec<u8>>, TransportError>> {
        let (frames, mut out) = (&mut *self.frames.borrow_mut(), Vec::new());
        match self.kind {
            None => {
                self.kind = ready!(frames.poll_number(cx))?;
                self.kind.inspect(|&kind| out.write_var(kind));
                if let Some(StreamType::ENCODER | StreamType::DECODER) =
                    self.kind.map(StreamType::from_value)
                {
                    self.transport.qpack.borrow_mut().push(self.frames.clone());
                }
            }
            Some(kind) if kind == StreamType::CONTROL.value() => {
                match ready!(frames.poll_next(cx, self.room))? {
                    Frame::Whole(kind, payload) => frames::write(&mut out, kind, &payload),
                    Frame::Data => return Poll::Ready(Err(frames.unexpected())),
                    Frame::End => {}
                }
                if let Ok(H3Frame::Settings(settings)) = H3Frame::decode(&mut &out[..])
                    && let Some(limit) = settings.get(SettingId::MAX_HEADER_LIST_SIZE)
                {
                    self.transport.client_head_limit.set(limit);
                }
            }
            Some(_) => {}
        }
        self.room = (self.room.checked_sub(out.len())).ok_or(super::BROKEN)?;
        Poll::Ready(Ok((!out.is_empty()).then_some(out)))
    }
}

impl quic::RecvStream for OneWay {
    type Buf = Bytes;

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Polled<Option<Bytes>> {
        let next = ready!(self.poll_next(cx)).map_err(|_| ENDED)?;
        Poll::Ready(Ok(next.map(Bytes::from)))
    }

    fn stop_sending(&mut self, code: u64) {
        self.frames.borrow_mut().receiver.stop(code);
    }

    fn recv_id(&self) -> StreamId {
        stream_id(self.frames.borrow().receiver.id())
    }
}

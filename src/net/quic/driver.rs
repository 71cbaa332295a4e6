//! Runs one connection, in its own task.
//!
//! The task calls [`Driver::receive`], does its own work, and calls [`Driver::transmit`] before it
//! waits. Streams only wake it, so all that they write in one turn of the worker leaves together.

use std::future::poll_fn;
use std::mem;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use quinn_proto::{ConnectionError, ConnectionHandle, EndpointEvent, Event, StreamEvent, Transmit};

use super::connection::State;
use super::mtu;
use super::{Connection, Endpoint};
use crate::net::{Timer, batch, clock};
use crate::time::Time;

/// After so many system calls, other connections get their turn.
const MOST_SENDS: usize = 8;
/// How long a connection waits when the socket's buffer is full.
const FULL_SOCKET_PAUSE: Duration = Duration::from_millis(1);
/// The longest that a closed connection is remembered, whatever its round trip.
const LONGEST_CLOSING: Duration = Duration::from_secs(3);

pub struct Driver {
    pub connection: Rc<Connection>,
    endpoint: Rc<Endpoint>,
    handle: ConnectionHandle,
    phase: Phase,
    was_established: bool,
    /// The only address that may get jumbo datagrams. Another could be forged, and quinn probes it at once.
    first_address: IpAddr,
    timer: Timer,
    /// What the socket had no room for.
    unsent: Option<Box<(Transmit, Vec<u8>)>>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Handshake,
    Established,
    Closed,
    /// The endpoint may have given its handle to another.
    Forgotten,
}

impl Driver {
    pub(super) fn new(endpoint: Rc<Endpoint>, handle: ConnectionHandle, it: Connection) -> Driver {
        let connection = Rc::new(it);
        let first_address = connection.state.borrow().inner.remote_address().ip();
        (endpoint.connections.borrow_mut()).insert(handle, connection.clone());
        endpoint.handshakes.update(|count| count + 1);
        endpoint.group.connections.fetch_add(1, Relaxed);
        Driver {
            connection,
            endpoint,
            handle,
            phase: Phase::Handshake,
            was_established: false,
            first_address,
            timer: Timer::default(),
            unsent: None,
        }
    }

    pub fn poll_handshake(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), ConnectionError>> {
        batch::send();
        let received = self.receive(clock::now());
        if self.phase == Phase::Established {
            return Poll::Ready(Ok(()));
        }
        received?;
        self.transmit(cx);
        Poll::Pending
    }

    /// Works through what has arrived or fallen due, and wakes the streams that it concerns.
    pub fn receive(&mut self, now: Time) -> Result<(), ConnectionError> {
        let (connection, now) = (self.connection.clone(), clock::instant(now).into_std());
        let state = &mut *connection.state.borrow_mut();
        state.driver = None;
        for datagram in mem::take(&mut state.arrived) {
            state.inner.handle_event(datagram);
        }
        if state.inner.poll_timeout().is_some_and(|due| due <= now) {
            state.inner.handle_timeout(now);
        }
        while let Some(event) = state.inner.poll_endpoint_events() {
            if let Some(answer) = self.tell_endpoint(event) {
                state.inner.handle_event(answer);
            }
        }
        while let Some(event) = state.inner.poll() {
            match event {
                Event::Connected => self.enter(Phase::Established),
                Event::Stream(event) => dispatch(state, event),
                Event::ConnectionLost { reason } => {
                    state.wake_streams();
                    return Err(reason);
                }
                _ => {}
            }
        }
        match state.inner.is_closed() {
            true => Err(ConnectionError::LocallyClosed),
            false => Ok(()),
        }
    }

    /// Sends what may be sent, and has the task woken when there is more to do.
    pub fn transmit(&mut self, cx: &mut Context<'_>) {
        let (connection, now) = (self.connection.clone(), clock::now());
        let state = &mut *connection.state.borrow_mut();
        let has_more = self.send(state, now);
        let mut due = state.inner.poll_timeout().map_or(Time::NEVER, clock::time);
        if self.unsent.is_some() {
            due = due.min(now + FULL_SOCKET_PAUSE);
        }
        if has_more || self.timer.poll(cx, due).is_ready() {
            cx.waker().wake_by_ref();
        } else {
            state.driver = Some(cx.waker().clone());
        }
    }

    /// True if it has stopped only to let others run.
    fn send(&mut self, state: &mut State, now: Time) -> bool {
        let (endpoint, now) = (&self.endpoint, clock::instant(now).into_std());
        self.unsent.take_if(|it| endpoint.send(&it.0, &it.1));
        let output = &mut *endpoint.output.borrow_mut();
        let segments = endpoint.segments(state.inner.current_mtu());
        for sent in 0..MOST_SENDS {
            output.clear();
            if self.unsent.is_some() {
                return false;
            }
            let Some(transmit) = state.inner.poll_transmit(now, segments, output) else {
                return false;
            };
            if transmit.segment_size.unwrap_or(transmit.size) > mtu::LARGEST_USUAL
                && transmit.destination.ip() != self.first_address
            {
                continue;
            }
            if sent == 1 {
                // A burst takes a while.
                batch::send();
            }
            self.connection.meter.sent(transmit.size as u64);
            if !endpoint.send(&transmit, output) {
                self.unsent = Some(Box::new((transmit, output.clone())));
            }
        }
        true
    }

    /// Closes with `code`, unless the connection has ended already, and tells the client.
    pub fn close(&mut self, code: u64) {
        self.connection.close(code);
        self.unsent = None;
        let connection = self.connection.clone();
        self.send(&mut connection.state.borrow_mut(), clock::now());
        self.enter(Phase::Closed);
    }

    /// After [`Driver::close`], answers packets that are still on their way (RFC 9000, 10.2).
    pub async fn linger(&mut self, timer: &mut Timer) {
        let closing = poll_fn(|cx| {
            self.receive(clock::now()).ok();
            if self.phase == Phase::Forgotten {
                return Poll::Ready(());
            }
            self.transmit(cx);
            Poll::Pending
        });
        timer.limit(clock::now() + LONGEST_CLOSING, closing).await;
    }

    fn tell_endpoint(&mut self, event: EndpointEvent) -> Option<quinn_proto::ConnectionEvent> {
        if self.phase == Phase::Forgotten {
            return None;
        }
        if event.is_drained() {
            self.enter(Phase::Forgotten);
            self.endpoint.connections.borrow_mut().remove(&self.handle);
        }
        (self.endpoint.inner.borrow_mut()).handle_event(self.handle, event)
    }

    /// Phases only go forward.
    fn enter(&mut self, phase: Phase) {
        if phase <= self.phase {
            return;
        }
        // One that fails counts until it is forgotten, or failing would be a way past the count.
        if phase == Phase::Established || (phase == Phase::Forgotten && !self.was_established) {
            self.was_established = phase == Phase::Established;
            self.endpoint.handshakes.update(|count| count - 1);
        }
        if self.phase < Phase::Closed && phase >= Phase::Closed {
            self.endpoint.group.connections.fetch_sub(1, Relaxed);
        }
        self.phase = phase;
    }
}

fn dispatch(state: &mut State, event: StreamEvent) {
    let woken = match event {
        StreamEvent::Readable { id } => [state.readers.remove(&id), None],
        StreamEvent::Writable { id } => [state.writers.remove(&id), None],
        StreamEvent::Stopped { id, error_code } => {
            // Here, as the stream's own task may have finished it and left.
            state.inner.send_stream(id).reset(error_code).ok();
            [state.readers.remove(&id), state.writers.remove(&id)]
        }
        _ => return,
    };
    woken.into_iter().flatten().for_each(Waker::wake);
}

impl Drop for Driver {
    /// There is no kernel to tell the client that the process has cut its connection.
    fn drop(&mut self) {
        if self.phase < Phase::Closed && !std::thread::panicking() {
            self.close(0);
        }
        self.tell_endpoint(EndpointEvent::drained());
        if let Ok(mut state) = self.connection.state.try_borrow_mut() {
            state.wake_streams();
        }
    }
}

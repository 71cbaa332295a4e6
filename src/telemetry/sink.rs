//! A thread that writes log lines, so that no worker ever waits for a disk or a pipe.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

/// Lines beyond this many unwritten bytes are dropped.
const MAX_BACKLOG: usize = 16 << 20;

/// The longest write that Linux keeps in one piece on a pipe with several writers.
const PIPE_BUF: usize = 4096;

enum SinkMessage {
    Lines(Vec<u8>),
    Redirect(Option<File>),
    Flush(Sender<()>),
}

#[derive(Default)]
struct Gauges {
    backlog: AtomicUsize,
    dropped: AtomicU64,
}

impl Gauges {
    fn count_dropped(&self, lines: &[u8]) {
        let count = memchr::memchr_iter(b'\n', lines).count();
        self.dropped.fetch_add(count as u64, Relaxed);
    }
}

#[derive(Clone)]
pub struct Sink {
    messages: Sender<SinkMessage>,
    gauges: Arc<Gauges>,
}

impl Sink {
    /// Starts the thread, which ends with the last clone. It has nowhere to write until
    /// [`Sink::redirect`].
    pub fn spawn(name: &'static str) -> io::Result<Sink> {
        let (messages, inbox) = mpsc::channel();
        let gauges = Arc::<Gauges>::default();
        let shared = gauges.clone();
        let writer = thread::Builder::new().name(name.to_owned());
        writer.spawn(move || write_out(name, inbox, &shared))?;
        Ok(Sink { messages, gauges })
    }

    /// Queues whole lines, or drops and counts them.
    pub fn send(&self, lines: &[u8]) {
        if self.gauges.backlog.load(Relaxed) + lines.len() > MAX_BACKLOG {
            return self.gauges.count_dropped(lines);
        }
        self.gauges.backlog.fetch_add(lines.len(), Relaxed);
        self.post(SinkMessage::Lines(lines.to_vec()));
    }

    /// Lines that are already queued still go to the old file.
    pub fn redirect(&self, file: Option<File>) {
        self.post(SinkMessage::Redirect(file));
    }

    /// Waits until what is queued has been written, or for `limit`.
    pub fn flush(&self, limit: Duration) {
        let (done, wait) = mpsc::channel();
        self.post(SinkMessage::Flush(done));
        wait.recv_timeout(limit).ok();
    }

    pub fn dropped(&self) -> u64 {
        self.gauges.dropped.load(Relaxed)
    }

    fn post(&self, message: SinkMessage) {
        // The thread outlives every sender.
        self.messages.send(message).ok();
    }
}

/// For `tracing`, which writes each event in one call.
impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.send(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_out(name: &str, inbox: Receiver<SinkMessage>, gauges: &Gauges) {
    let mut target = None::<OpenLog>;
    let mut failing = false;
    for message in inbox {
        match message {
            SinkMessage::Lines(lines) => {
                if let Some(target) = &mut target {
                    let mut rest = &lines[..];
                    let result = target.write(&mut rest);
                    gauges.count_dropped(rest);
                    if let (Err(error), false) = (&result, failing) {
                        tracing::error!("cannot write the {name}, so lines are dropped: {error}");
                    }
                    failing = result.is_err();
                }
                gauges.backlog.fetch_sub(lines.len(), Relaxed);
            }
            SinkMessage::Redirect(file) => target = file.map(OpenLog::new),
            SinkMessage::Flush(done) => drop(done),
        }
    }
}

/// An open log, in which each record starts a line even after a write that was cut short.
struct OpenLog {
    file: File,
    is_regular: bool,
    /// The last write here ended within a line.
    torn: bool,
    /// Nothing has been written since the file was opened, or since a failure.
    resuming: bool,
}

impl OpenLog {
    fn new(file: File) -> OpenLog {
        OpenLog {
            is_regular: file.metadata().is_ok_and(|it| it.is_file()),
            file,
            torn: false,
            resuming: true,
        }
    }

    /// Leaves in `rest` what could not be written.
    fn write(&mut self, rest: &mut &[u8]) -> io::Result<()> {
        let piece = match self.is_regular {
            true => usize::MAX,
            false => PIPE_BUF,
        };
        if self.resuming && self.ends_within_a_line().unwrap_or(self.torn) {
            write_lines(&mut self.file, piece, &mut &b"\n"[..])?;
        }
        let lines = *rest;
        let result = write_lines(&mut self.file, piece, rest);
        let written = &lines[..lines.len() - rest.len()];
        self.torn = written.last().is_some_and(|&byte| byte != b'\n');
        self.resuming = result.is_err();
        result
    }

    /// The file knows best: another process may have torn a line, or a rotation emptied it.
    fn ends_within_a_line(&self) -> Option<bool> {
        // The log's own descriptor is for writing only.
        let readable = || File::open(format!("/dev/fd/{}", self.file.as_raw_fd()));
        let file = self.is_regular.then(readable)?.ok()?;
        let mut last = [b'\n'];
        let end = file.metadata().ok()?.len().saturating_sub(1);
        file.read_at(&mut last, end).ok()?;
        Some(last != [b'\n'])
    }
}

/// Writes whole lines, about `piece` bytes at a time, so that another writer's lines fall only
/// between them. Leaves in `rest` what could not be written.
fn write_lines(file: &mut impl Write, piece: usize, rest: &mut &[u8]) -> io::Result<()> {
    while !rest.is_empty() {
        let last_line_end = memchr::memrchr(b'\n', &rest[..piece.min(rest.len())])
            .or_else(|| memchr::memchr(b'\n', rest));
        match file.write(last_line_end.map_or(rest, |end| &rest[..=end])) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => *rest = &rest[written..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // A parent process may hand down a pipe that it has made non-blocking.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(10));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn a_stalled_reader_costs_lines_and_each_is_counted() {
        let (mut reader, writer) = io::pipe().unwrap();
        let sink = Sink::spawn("test log").unwrap();
        sink.redirect(Some(OwnedFd::from(writer).into()));
        let line = [&[b'x'; 1023][..], b"\n"].concat();
        let (batch, batches) = (line.repeat(64), 400);
        (0..batches).for_each(|_| sink.send(&batch));
        let dropped = sink.dropped() as usize;
        assert!(dropped > 0);

        sink.redirect(None);
        let mut written = Vec::new();
        reader.read_to_end(&mut written).unwrap();
        assert!(written == line.repeat(64 * batches - dropped));
    }

    #[test]
    fn writes_to_a_pipe_end_at_line_ends() {
        struct Writes(Vec<Vec<u8>>);
        impl Write for Writes {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.0.push(bytes.to_vec());
                Ok(bytes.len())
            }
            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
        let mut writes = Writes(Vec::new());
        write_lines(&mut writes, 8, &mut &b"ab\ncd\nef\nmuch too long\ng\n"[..]).unwrap();
        assert_eq!(
            writes.0,
            [&b"ab\ncd\n"[..], b"ef\n", b"much too long\n", b"g\n"]
        );
    }
}

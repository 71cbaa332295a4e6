//! A part of a file, as the source of a body.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::file::DiskFile;
use super::{Job, job};
use crate::net::{Buffer, Turn, largest_read};
use crate::wire::{Piece, Source, TransportError};

/// Where another thread has to make the reads, each is as large as this many pieces.
const PIECES_AT_ONCE: usize = 4;

pub struct FileReader {
    file: Arc<DiskFile>,
    /// What has yet to be consumed.
    range: Range<u64>,
    /// The start of that.
    buffer: Buffer,
    largest_piece: usize,
    fetching: Option<Job<Option<Vec<u8>>>>,
    turn: Turn<{ 1024 * 1024 }>,
}

impl FileReader {
    pub fn new(file: Arc<DiskFile>, range: Range<u64>) -> FileReader {
        FileReader {
            file,
            range,
            buffer: Buffer::default(),
            largest_piece: usize::MAX,
            fetching: None,
            turn: Turn::default(),
        }
    }

    pub fn is_spent(&self) -> bool {
        self.range.is_empty()
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.turn.poll(cx));
        let (offset, piece) = (self.range.start, self.largest_piece.min(largest_read()));
        let at_most = |range: &Range<u64>, most| (range.end - offset).min(most as u64) as usize;
        loop {
            if let Some(cached) = self.file.cached(&self.range) {
                let most = at_most(&cached, piece);
                let room = &mut self.buffer.room(most)[..most];
                let count = self.file.file().read_at(room, offset)?;
                self.buffer.commit(count);
                break;
            }
            let fetching = self.fetching.get_or_insert_with(|| {
                let most = at_most(&self.range, PIECES_AT_ONCE * piece);
                let file = self.file.clone();
                job(file.threads, move || file.fetch(offset, most))
            });
            let fetched = ready!(fetching.as_mut().poll(cx));
            self.fetching = None;
            if let Some(data) = fetched? {
                self.buffer.extend(&data);
                break;
            }
        }
        Poll::Ready(match self.buffer.is_empty() {
            true => Err(io::Error::other("it has become shorter")),
            false => Ok(()),
        })
    }
}

impl Source for FileReader {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        if self.is_spent() {
            return Poll::Ready(Ok(Piece::End(None)));
        }
        if self.buffer.is_empty() {
            ready!(self.poll_fill(cx)).map_err(|error| {
                TransportError::Local(io::Error::other(format!("cannot read the file: {error}")))
            })?;
        }
        let count = (self.buffer.len().min(self.largest_piece)).min(largest_read());
        Poll::Ready(Ok(Piece::Data(&self.buffer.bytes()[..count])))
    }

    fn consume(&mut self, count: usize) {
        self.range.start += count as u64;
        self.buffer.consume(count);
        self.turn.spend(count);
        // The window may have been seen in the cache before its job was seen to end.
        self.fetching = None;
    }

    fn limit_reads(&mut self, bytes: usize) {
        self.largest_piece = bytes;
    }

    fn file(&self) -> Option<(&File, Range<u64>)> {
        let may_go_on = self.buffer.is_empty() && !self.is_spent() && !self.turn.is_over();
        let cached = may_go_on.then(|| self.file.cached(&self.range))??;
        Some((self.file.file(), cached))
    }
}

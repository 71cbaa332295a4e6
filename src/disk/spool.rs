//! A body that is kept: in memory first, and then in a temporary file that has no name.
//!
//! Invariants: a byte's offset in the file is its offset in the body, and a byte leaves memory only
//! once it has been written or consumed. So a write that fails loses nothing.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice};
use std::mem;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use parking_lot::Mutex;

use super::file::{DiskFile, is_local};
use super::{FileReader, Job, Purpose, SPOOL_THREADS, Space, job, space};
use crate::config;
use crate::net::budget::{self, Charge};
use crate::net::largest_read;
use crate::wire::{Piece, Source, TransportError};

/// What a body may keep in memory while there is plenty, and otherwise. While that much is being
/// written, it may take as much again.
const LARGE_ALLOWANCE: u64 = 1024 * 1024;
const SMALL_ALLOWANCE: u64 = 32 * 1024;
/// Smaller pieces are joined.
const SMALLEST_CHUNK: usize = 32 * 1024;

static FOLDER: Mutex<PathBuf> = Mutex::new(PathBuf::new());
static FILES: AtomicU64 = AtomicU64::new(0);
static FAILURES: AtomicU64 = AtomicU64::new(0);

/// Applies to the whole process. Files that are open stay where they are.
pub fn configure(settings: &config::Spool) {
    FOLDER.lock().clone_from(&settings.dir.path);
    space::set_limit(settings.max_size);
}

pub struct Totals {
    pub used: u64,
    pub limit: u64,
    pub files: u64,
    /// Bodies for which there was no room, or whose write failed.
    pub failures: u64,
}

pub fn totals() -> Totals {
    let (used, limit) = space::gauge();
    let [files, failures] = [&FILES, &FAILURES].map(|it| it.load(Relaxed));
    Totals {
        used,
        limit,
        files,
        failures,
    }
}

/// Fails if a body of this length could not be kept now.
pub fn check_room(space: &Space, length: u64) -> io::Result<()> {
    match length.saturating_sub(allowance()) {
        0 => Ok(()),
        on_disk => space.check(on_disk).map_err(counted),
    }
}

pub(super) fn create(folder: &Path) -> io::Result<File> {
    tempfile::tempfile_in(folder).map_err(|error| unwritable(folder, error))
}

fn unwritable(folder: &Path, error: io::Error) -> io::Error {
    // The kind leaves out the random name that `tempfile` may have tried.
    let (folder, cause) = (folder.display(), error.kind());
    io::Error::other(format!("cannot write to the spool in {folder}: {cause}"))
}

fn counted(error: io::Error) -> io::Error {
    FAILURES.fetch_add(1, Relaxed);
    error
}

fn allowance() -> u64 {
    match budget::has_memory_to_spare() {
        true => LARGE_ALLOWANCE,
        false => SMALL_ALLOWANCE,
    }
}

/// As a source, it ends whenever all that it has been given so far has been consumed.
pub struct Spool {
    space: Space,
    /// The offsets of what is in memory: `chunks`, and then `tail`.
    in_memory: Range<u64>,
    chunks: VecDeque<Bytes>,
    tail: Vec<u8>,
    charge: Charge,
    /// The offset of the next byte to read.
    position: u64,
    largest_piece: usize,
    file: Option<Arc<DiskFile>>,
    /// Set just while `position` is in the file.
    reader: Option<FileReader>,
    /// Gives the file, and the offset up to which it has been written.
    writing: Option<Job<(Arc<DiskFile>, u64)>>,
}

impl Spool {
    pub fn new(space: Space) -> Spool {
        Spool {
            space,
            in_memory: 0..0,
            chunks: VecDeque::new(),
            tail: Vec::new(),
            charge: Charge::default(),
            position: 0,
            largest_piece: usize::MAX,
            file: None,
            reader: None,
            writing: None,
        }
    }

    /// Ready once it can take another piece. After an error it must be given no more, but all that
    /// it has can still be read.
    pub fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            let written = self.poll_written(cx)?;
            match (written, allowance()) {
                (Poll::Pending, most) if self.held() >= 2 * most => return Poll::Pending,
                (Poll::Ready(()), most) if self.held() > most => self.write().map_err(counted)?,
                _ => return Poll::Ready(Ok(())),
            }
        }
    }

    pub fn push(&mut self, data: &[u8]) {
        self.tail.extend_from_slice(data);
        self.in_memory.end += data.len() as u64;
        if self.tail.len() >= SMALLEST_CHUNK {
            self.close_tail();
        }
        self.charge.set(self.held() as usize);
    }

    pub fn is_drained(&self) -> bool {
        self.position == self.in_memory.end
    }

    /// Reads a request's body from its start again.
    pub fn rewind(&mut self) {
        (self.position, self.reader) = (0, None);
        self.find_position();
    }

    fn held(&self) -> u64 {
        self.in_memory.end - self.in_memory.start
    }

    fn close_tail(&mut self) {
        if !self.tail.is_empty() {
            let chunk = mem::take(&mut self.tail).into_boxed_slice();
            self.chunks.push_back(chunk.into());
        }
    }

    /// Begins to write all that is in memory.
    fn write(&mut self) -> io::Result<()> {
        self.space.grow(self.held())?;
        self.close_tail();
        let (chunks, file) = (self.chunks.clone(), self.file.clone());
        let offset = self.in_memory.start;
        self.writing = Some(job(&SPOOL_THREADS, move || {
            let folder = FOLDER.lock().clone();
            let file = match file {
                Some(file) => file,
                None => {
                    let file = create(&folder)?;
                    FILES.fetch_add(1, Relaxed);
                    let is_local = is_local(&file);
                    Arc::new(DiskFile::new(file, is_local, &SPOOL_THREADS))
                }
            };
            let mut chunks = Vec::from_iter(chunks.iter().map(|chunk| IoSlice::new(chunk)));
            let end =
                (file.append(offset, &mut chunks)).map_err(|error| unwritable(&folder, error))?;
            Ok((file, end))
        }));
        Ok(())
    }

    /// Ready once no write is under way, and the memory of the last one is free.
    pub fn poll_written(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(writing) = &mut self.writing {
            let written = ready!(writing.as_mut().poll(cx));
            self.writing = None;
            let (file, end) = written.map_err(counted)?;
            self.file = Some(file);
            self.release(end);
            self.find_position();
        }
        Poll::Ready(Ok(()))
    }

    /// Frees the memory that lies wholly before `offset`.
    fn release(&mut self, offset: u64) {
        while let Some(chunk) = self.chunks.front()
            && self.in_memory.start + chunk.len() as u64 <= offset
        {
            self.in_memory.start += chunk.len() as u64;
            self.chunks.pop_front();
        }
        if offset == self.in_memory.end {
            (self.in_memory.start, self.tail) = (offset, Vec::new());
        }
        self.charge.set(self.held() as usize);
    }

    fn find_position(&mut self) {
        if self.reader.as_ref().is_none_or(FileReader::is_spent) {
            let unread = self.position..self.in_memory.start;
            let file = self.file.as_ref().filter(|_| !unread.is_empty());
            self.reader = file.map(|file| FileReader::new(file.clone(), unread));
        }
    }
}

impl Source for Spool {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece<'_>, TransportError>> {
        // What could not be written is still in memory.
        let _ = self.poll_written(cx);
        if let Some(reader) = &mut self.reader {
            reader.limit_reads(self.largest_piece);
            return reader.poll_piece(cx);
        }
        let mut skipped = (self.position - self.in_memory.start) as usize;
        for chunk in (self.chunks.iter().map(|it| &it[..])).chain([&self.tail[..]]) {
            if let Some(rest @ [_, ..]) = chunk.get(skipped..) {
                let count = rest.len().min(self.largest_piece).min(largest_read());
                return Poll::Ready(Ok(Piece::Data(&rest[..count])));
            }
            skipped -= chunk.len();
        }
        Poll::Ready(Ok(Piece::End(None)))
    }

    fn consume(&mut self, count: usize) {
        self.position += count as u64;
        match &mut self.reader {
            Some(reader) => reader.consume(count),
            None if self.space.purpose == Purpose::Response => self.release(self.position),
            None => {}
        }
        self.find_position();
    }

    fn limit_reads(&mut self, bytes: usize) {
        self.largest_piece = bytes;
    }

    fn file(&self) -> Option<(&File, Range<u64>)> {
        self.reader.as_ref()?.file()
    }
}

/// A second reader of the same bytes, from their start.
impl Clone for Spool {
    fn clone(&self) -> Spool {
        let mut copy = Spool::new(self.space.twin());
        (copy.in_memory, copy.file) = (self.in_memory.clone(), self.file.clone());
        (copy.chunks, copy.tail) = (self.chunks.clone(), self.tail.clone());
        copy.rewind();
        copy
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use rand::rngs::SmallRng;
    use rand::{Rng, RngExt, SeedableRng};

    use super::*;

    /// Adds the next piece to `read`, if there is one.
    async fn read_piece(spool: &mut Spool, read: &mut Vec<u8>) -> bool {
        poll_fn(|cx| {
            let Piece::Data(data) = ready!(spool.poll_piece(cx)).unwrap() else {
                return Poll::Ready(false);
            };
            read.extend_from_slice(data);
            let count = data.len();
            spool.consume(count);
            Poll::Ready(true)
        })
        .await
    }

    #[tokio::test]
    async fn bytes_keep_their_order_however_writes_and_reads_interleave() {
        configure(&config::Spool::default());
        let mut rng = SmallRng::seed_from_u64(1);
        let mut body = vec![0; 12 << 20];
        rng.fill_bytes(&mut body);
        for purpose in [Purpose::Request, Purpose::Response] {
            let (mut spool, mut read, mut rest) =
                (Spool::new(Space::new(purpose, 0)), Vec::new(), &body[..]);
            while !rest.is_empty() {
                for _ in 0..rng.random_range(0..300) {
                    let size = 1 << rng.random_range(0..18);
                    poll_fn(|cx| spool.poll_room(cx)).await.unwrap();
                    spool.push(rest.split_off(..size.min(rest.len())).unwrap());
                    assert!(spool.held() <= 2 * LARGE_ALLOWANCE + (1 << 17));
                }
                for _ in 0..rng.random_range(0..200) {
                    spool.limit_reads(1 << rng.random_range(12..18));
                    read_piece(&mut spool, &mut read).await;
                }
            }
            while read_piece(&mut spool, &mut read).await {}
            assert!(read == body && spool.file.is_some());
            if purpose == Purpose::Request {
                let mut again = spool.clone();
                read.clear();
                while read_piece(&mut again, &mut read).await {}
                assert!(read == body);
            }
        }
        assert_eq!(totals().used, 0);
    }
}

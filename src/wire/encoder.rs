//! zstd, brotli and gzip behind one interface, each at a level that costs little CPU.

use std::cell::RefCell;
use std::{io, mem};

use brotli::enc::StandardAlloc;
use brotli::enc::encode::{BrotliEncoderOperation, BrotliEncoderStateStruct};
use flate2::{Compression, FlushCompress, Status};
use libdeflater::CompressionLvl;
use zstd::zstd_safe::zstd_sys::ZSTD_EndDirective;
use zstd::zstd_safe::{self, CCtx, CParameter, InBuffer, OutBuffer, ResetDirective};

use crate::config::Encoding;
use crate::net::budget::Charge;
use crate::net::{Buffer, batch};

const ZSTD_LEVEL: i32 = 1;
/// In this library, the lower qualities are no faster.
const BROTLI_QUALITY: i32 = 2;
/// In zlib-rs, level 1 has only fixed codes, and its output is a third larger.
const GZIP_LEVEL: u32 = 2;
const WHOLE_GZIP_LEVEL: i32 = 1;
/// A window of 128 KiB, for zstd and brotli. A slow client keeps it for as long as it reads.
const WINDOW_BITS: u32 = 17;
/// A body that ends within this much, with no pause, is encoded in one call, which costs least.
const MOST_GATHERED: usize = 256 * 1024;
/// Other clients' writes do not wait behind a step of more input than this.
const QUICK_STEP: usize = 4 * 1024;
const MOST_SPARE: usize = 8;
/// The least room that an encoder is given to write in.
const ROOM: usize = 4 * 1024;

thread_local! {
    /// A used state costs far less than a new one.
    static SPARE: RefCell<Vec<State>> = const { RefCell::new(Vec::new()) };
}

/// What must have come out once some input has gone in.
#[derive(Clone, Copy, PartialEq)]
pub enum Flush {
    /// Nothing yet.
    No,
    /// Enough to decode all input so far.
    Sync,
    /// The end.
    Finish,
}

/// Encodes one body. It counts against the budget from the start, but takes its state only once
/// it has to give output, so that bodies that come whole all use the same.
pub struct Encoder {
    encoding: Encoding,
    /// Input that has yet to be encoded.
    queue: Buffer,
    /// Input is only queued for now, in the hope that its end follows.
    gathers: bool,
    state: Option<State>,
    _charge: Charge,
}

enum State {
    Zstd(CCtx<'static>),
    Brotli(Box<BrotliEncoderStateStruct<StandardAlloc>>),
    Gzip(flate2::Compress),
    /// libdeflate cannot stream, but takes half of the time.
    WholeGzip(libdeflater::Compressor),
}

impl Encoder {
    /// `length` is the body's, if that is known.
    pub fn new(encoding: Encoding, length: Option<u64>) -> Encoder {
        let kibibytes = match encoding {
            Encoding::Zstd | Encoding::Brotli => 1024,
            Encoding::Gzip => 384,
        };
        Encoder {
            encoding,
            queue: Buffer::default(),
            gathers: length.is_none_or(|length| length <= MOST_GATHERED as u64),
            state: None,
            _charge: Charge::new(kibibytes * 1024),
        }
    }

    /// Queues `input`, and tells whether to [`encode`](Self::encode) before there is more.
    pub fn push(&mut self, input: &[u8]) -> bool {
        self.queue.extend(input);
        self.gathers &= self.queue.len() <= MOST_GATHERED;
        !self.gathers
    }

    /// Adds to `output` what comes of a short step's worth of the queue, or of a body that has been
    /// gathered whole. True if that has emptied the queue, and so `flush` is done.
    pub fn encode(&mut self, flush: Flush, output: &mut Buffer) -> io::Result<bool> {
        let is_whole = mem::take(&mut self.gathers) && flush == Flush::Finish;
        let step = match self.encoding {
            // Many such bodies in turns would push each other's states out of the CPU's cache.
            _ if is_whole => usize::MAX,
            Encoding::Gzip | Encoding::Brotli => 16 * 1024,
            Encoding::Zstd => 64 * 1024,
        };
        let state = match &mut self.state {
            Some(state) => state,
            none => none.insert(State::begin(self.encoding, is_whole)?),
        };
        let (count, is_all) = (step.min(self.queue.len()), step >= self.queue.len());
        let flush = if is_all { flush } else { Flush::No };
        if count > QUICK_STEP {
            batch::send();
        }
        state.encode(&self.queue.bytes()[..count], flush, output)?;
        self.queue.consume(count);
        Ok(is_all)
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        // Brotli's state cannot be reset.
        if let Some(state) = (self.state).take_if(|it| !matches!(it, State::Brotli(_))) {
            // The spares are already gone if the thread is exiting.
            let _ = SPARE.try_with(|spare| {
                let mut spare = spare.borrow_mut();
                if spare.len() == MOST_SPARE {
                    spare.remove(0);
                }
                spare.push(state);
            });
        }
    }
}

/// Frees this thread's unused encoders.
pub fn free_spare_encoders() {
    SPARE.take();
}

impl State {
    /// With `is_whole`, its first input will be its last.
    fn begin(encoding: Encoding, is_whole: bool) -> io::Result<State> {
        let suits = |state: &State| match state {
            State::Zstd(_) => encoding == Encoding::Zstd,
            State::Brotli(_) => false,
            State::Gzip(_) => encoding == Encoding::Gzip && !is_whole,
            State::WholeGzip(_) => encoding == Encoding::Gzip && is_whole,
        };
        let spare =
            SPARE.with_borrow_mut(|spare| Some(spare.remove(spare.iter().rposition(suits)?)));
        let mut state = spare.unwrap_or_else(|| match encoding {
            Encoding::Zstd => State::Zstd(CCtx::create()),
            Encoding::Brotli => State::Brotli(Box::new(BrotliEncoderStateStruct::new(
                StandardAlloc::default(),
            ))),
            Encoding::Gzip if is_whole => State::WholeGzip(libdeflater::Compressor::new(
                CompressionLvl::new(WHOLE_GZIP_LEVEL).unwrap_or_default(),
            )),
            Encoding::Gzip => {
                State::Gzip(flate2::Compress::new_gzip(Compression::new(GZIP_LEVEL), 15))
            }
        });
        match &mut state {
            State::Zstd(zstd) => {
                (zstd.reset(ResetDirective::SessionOnly))
                    .and(zstd.set_parameter(CParameter::CompressionLevel(ZSTD_LEVEL)))
                    .and(zstd.set_parameter(CParameter::WindowLog(WINDOW_BITS)))
                    .map_err(zstd_error)?;
            }
            State::Brotli(brotli) => {
                brotli.params.quality = BROTLI_QUALITY;
                brotli.params.lgwin = WINDOW_BITS as i32;
            }
            State::Gzip(gzip) => gzip.reset(),
            State::WholeGzip(_) => {}
        }
        Ok(state)
    }

    fn encode(&mut self, mut input: &[u8], flush: Flush, output: &mut Buffer) -> io::Result<()> {
        let room = match self {
            State::WholeGzip(gzip) => gzip.gzip_compress_bound(input.len()),
            _ => ROOM,
        };
        loop {
            let (read, written, flushed) = self.step(input, flush, output.room(room))?;
            output.commit(written);
            input = &input[read..];
            if input.is_empty() && (flushed || flush == Flush::No) {
                return Ok(());
            }
        }
    }

    /// Gives the bytes read and written, and whether `flush` is complete.
    fn step(
        &mut self,
        input: &[u8],
        flush: Flush,
        room: &mut [u8],
    ) -> io::Result<(usize, usize, bool)> {
        match self {
            State::Zstd(zstd) => {
                let directive = match flush {
                    Flush::No => ZSTD_EndDirective::ZSTD_e_continue,
                    Flush::Sync => ZSTD_EndDirective::ZSTD_e_flush,
                    Flush::Finish => ZSTD_EndDirective::ZSTD_e_end,
                };
                let (mut input, mut room) = (InBuffer::around(input), OutBuffer::around(room));
                let left = zstd.compress_stream2(&mut room, &mut input, directive);
                Ok((input.pos(), room.pos(), left.map_err(zstd_error)? == 0))
            }
            State::Brotli(brotli) => {
                let operation = match flush {
                    Flush::No => BrotliEncoderOperation::BROTLI_OPERATION_PROCESS,
                    Flush::Sync => BrotliEncoderOperation::BROTLI_OPERATION_FLUSH,
                    Flush::Finish => BrotliEncoderOperation::BROTLI_OPERATION_FINISH,
                };
                let (mut read, mut written) = (0, 0);
                if !brotli.compress_stream(
                    operation,
                    &mut input.len(),
                    input,
                    &mut read,
                    &mut room.len(),
                    room,
                    &mut written,
                    &mut None,
                    &mut |_, _, _, _| {},
                ) {
                    return Err(io::Error::other("brotli could not compress the body"));
                }
                let ended = flush != Flush::Finish || brotli.is_finished();
                Ok((read, written, ended && !brotli.has_more_output()))
            }
            State::Gzip(gzip) => {
                let mode = match flush {
                    Flush::No => FlushCompress::None,
                    Flush::Sync => FlushCompress::Sync,
                    Flush::Finish => FlushCompress::Finish,
                };
                let before = (gzip.total_in(), gzip.total_out());
                let status = gzip.compress(input, room, mode)?;
                let read = (gzip.total_in() - before.0) as usize;
                let written = (gzip.total_out() - before.1) as usize;
                let flushed = match flush {
                    Flush::Finish => status == Status::StreamEnd,
                    _ => written < room.len(),
                };
                Ok((read, written, flushed))
            }
            State::WholeGzip(gzip) => {
                let written = gzip.gzip_compress(input, room).map_err(io::Error::other)?;
                Ok((input.len(), written, true))
            }
        }
    }
}

fn zstd_error(code: usize) -> io::Error {
    let cause = zstd_safe::get_error_name(code);
    io::Error::other(format!("zstd could not compress the body: {cause}"))
}

//! A byte queue that holds memory only while it holds bytes.
//!
//! Blocks come from the thread's spares and go back the moment they empty, so a worker with any
//! number of connections cycles through the same few, which stay in its cache. A block
//! counts against the budget while a buffer has it.

use std::cell::RefCell;
use std::io;

use super::budget;

/// The most that one read takes, and the size of every recycled block.
pub const BLOCK: usize = 64 * 1024;
const SPARE_BLOCKS: usize = 64;
/// A read is given at least this much room, unless its limit is lower.
const SMALLEST_READ: usize = 16 * 1024;

thread_local! {
    #[expect(clippy::vec_box, reason = "the box is what a buffer holds, and is recycled too")]
    static SPARE: RefCell<Vec<Box<Block>>> = const { RefCell::new(Vec::new()) };
}

struct Block {
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
}

impl Block {
    fn with_size(size: usize) -> Box<Block> {
        budget::add_memory(size.cast_signed());
        let spare = || SPARE.with_borrow_mut(Vec::pop);
        (size == BLOCK).then(spare).flatten().unwrap_or_else(|| {
            let bytes = vec![0; size].into();
            Box::new(Block {
                bytes,
                start: 0,
                end: 0,
            })
        })
    }

    fn recycle(mut self: Box<Block>) {
        budget::add_memory(-self.bytes.len().cast_signed());
        (self.start, self.end) = (0, 0);
        // The spares are already gone if the thread is exiting.
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if self.bytes.len() == BLOCK && spare.len() < SPARE_BLOCKS {
                spare.push(self);
            }
        });
    }
}

/// Frees this thread's unused blocks.
pub fn free_spare_buffers() {
    SPARE.take();
}

#[derive(Default)]
pub struct Buffer(Option<Box<Block>>);

impl Buffer {
    pub fn bytes(&self) -> &[u8] {
        self.0
            .as_ref()
            .map_or(&[], |block| &block.bytes[block.start..block.end])
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Some(block) => &mut block.bytes[block.start..block.end],
            None => &mut [],
        }
    }

    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |block| block.end - block.start)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Drops bytes from the front.
    pub fn consume(&mut self, count: usize) {
        match &mut self.0 {
            Some(block) if count < block.end - block.start => block.start += count,
            _ => self.clear(),
        }
    }

    pub fn clear(&mut self) {
        if let Some(block) = self.0.take() {
            block.recycle();
        }
    }

    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.room(bytes.len())[..bytes.len()].copy_from_slice(bytes);
            self.commit(bytes.len());
        }
    }

    /// As [`extend`](Self::extend) with each of `parts`, but cheaper.
    #[inline(always)]
    pub fn extend_all<const PARTS: usize>(&mut self, parts: [&[u8]; PARTS]) {
        let whole = parts.iter().map(|part| part.len()).sum();
        let mut room = self.room(whole);
        for part in parts {
            let place;
            (place, room) = room.split_at_mut(part.len());
            place.copy_from_slice(part);
        }
        self.commit(whole);
    }

    /// At least `wanted` bytes of space at the back, to write into and then [`commit`](Self::commit).
    #[inline]
    pub fn room(&mut self, wanted: usize) -> &mut [u8] {
        if self.free() < wanted {
            self.move_to((self.len() + wanted).next_power_of_two().max(BLOCK));
        }
        match &mut self.0 {
            Some(block) => &mut block.bytes[block.end..],
            None => &mut [],
        }
    }

    #[inline]
    pub fn commit(&mut self, count: usize) {
        if let Some(block) = &mut self.0 {
            block.end += count;
        }
    }

    #[inline]
    fn free(&self) -> usize {
        (self.0.as_ref()).map_or(0, |block| block.bytes.len() - block.end)
    }

    /// Lets `read` add up to `limit` bytes. Gives the count, and whether `read` left room unused.
    #[inline]
    pub fn fill(
        &mut self,
        limit: usize,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<(usize, bool)> {
        let read = |room: &mut [u8]| {
            let limit = room.len().min(limit);
            read(&mut room[..limit]).map(|count| (count, count < limit))
        };
        let (len, wanted) = (self.len(), limit.min(SMALLEST_READ));
        if len == 0 || self.free() >= wanted || len + wanted > BLOCK {
            let (count, short) = read(self.room(wanted))?;
            self.commit(count);
            return Ok((count, short));
        }
        // A parked buffer. What is read lands behind a gap for it, and the lesser copy is made:
        // else each byte of a trickle would move all that came before it, twice.
        let mut joined = Buffer::default();
        let (gap, room) = joined.room(BLOCK).split_at_mut(len);
        let (count, short) = read(room)?;
        if count <= self.free() {
            self.extend(&room[..count]);
        } else {
            gap.copy_from_slice(self.bytes());
            joined.commit(len + count);
            *self = joined;
        }
        Ok((count, short))
    }

    /// Gives up spare room before a wait, so that a slow peer costs at most twice its bytes.
    #[inline]
    pub fn park(&mut self) {
        match (self.len(), &self.0) {
            (0, _) => self.clear(),
            (len, Some(block)) if block.bytes.len() > 2 * len => self.move_to(len + len / 2),
            _ => {}
        }
    }

    fn move_to(&mut self, size: usize) {
        let mut block = Block::with_size(size);
        if let Some(old) = self.0.take() {
            block.end = old.end - old.start;
            block.bytes[..block.end].copy_from_slice(&old.bytes[old.start..old.end]);
            old.recycle();
        }
        self.0 = Some(block);
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_bytes_in_order_through_growing_and_parking() {
        let bytes: Vec<u8> = (0..3 * BLOCK).map(|index| (index % 251) as u8).collect();
        let mut buffer = Buffer::default();
        bytes.chunks(1000).for_each(|piece| buffer.extend(piece));
        buffer.consume(bytes.len() - 10);
        buffer.park();
        buffer.extend(b"more");
        assert_eq!(
            buffer.bytes(),
            [&bytes[bytes.len() - 10..], b"more"].concat()
        );
    }

    #[test]
    fn a_trickle_costs_twice_its_bytes_at_most_and_is_seldom_moved() {
        let (mut buffer, mut sizes) = (Buffer::default(), Vec::new());
        let bytes: Vec<u8> = (0..2 * BLOCK).map(|index| (index % 251) as u8).collect();
        for &byte in &bytes {
            let read = |room: &mut [u8]| Ok(room.first_mut().map(|it| *it = byte).iter().count());
            assert_eq!(buffer.fill(BLOCK, read).unwrap(), (1, true));
            buffer.park();
            sizes.extend(buffer.0.as_ref().map(|block| block.bytes.len()));
            assert!(sizes.last() <= Some(&(2 * buffer.len())));
        }
        sizes.dedup();
        assert!(sizes.len() < 40, "{sizes:?}");
        assert_eq!(buffer.bytes(), bytes);
        buffer.consume(bytes.len());
        assert!(buffer.0.is_none());
    }
}

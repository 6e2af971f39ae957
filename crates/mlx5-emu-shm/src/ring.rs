//! A one-way queue of packets between two processes.
//!
//! Each ring has one writer and one reader, and each side publishes with a single store. A process
//! that is killed at any instruction therefore leaves the ring consistent.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use memmap2::{MmapOptions, MmapRaw};

/// The bytes that one ring takes in the file: a multiple of every page size.
pub(crate) const RING_BYTES: usize = 256 << 10;
/// The longest record. It holds a packet of the largest MTU with all its headers.
pub const MAX_RECORD: usize = 8 << 10;

/// The start of a ring. Positions count bytes since the ring was made, and never wrap.
#[repr(C)]
struct Positions {
    written: CachePadded<AtomicU64>,
    read: CachePadded<AtomicU64>,
}

const DATA_AT: usize = size_of::<Positions>();
const CAPACITY: u64 = (RING_BYTES - DATA_AT) as u64;
const LENGTH_BYTES: u64 = 8;
/// In place of a length: the next record is at the start of the ring.
const SKIP: u64 = u64::MAX;

struct Memory(MmapRaw);

impl Memory {
    fn map(file: &File, offset: u64) -> io::Result<Memory> {
        MmapOptions::new()
            .offset(offset)
            .len(RING_BYTES)
            .map_raw(file)
            .map(Memory)
    }

    fn positions(&self) -> &Positions {
        // SAFETY: the mapping is page-aligned, larger than this and lives as long as `self`.
        // `Positions` holds only atomics, for which any bytes are valid.
        unsafe { &*self.0.as_ptr().cast() }
    }

    fn word(&self, at: usize) -> &AtomicU64 {
        assert!(at.is_multiple_of(8) && at < RING_BYTES);
        // SAFETY: the word is aligned and inside the mapping, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().add(at).cast()) }
    }

    fn length_at(&self, position: u64) -> &AtomicU64 {
        self.word(DATA_AT + (position % CAPACITY) as usize)
    }

    /// The body of the record at `position`, unless it would leave the ring.
    fn body_at(&self, position: u64, len: u64) -> Option<*mut [u8]> {
        let start = position % CAPACITY + LENGTH_BYTES;
        (len <= CAPACITY - start).then(|| {
            let first = self.0.as_mut_ptr().wrapping_add(DATA_AT + start as usize);
            std::ptr::slice_from_raw_parts_mut(first, len as usize)
        })
    }
}

fn footprint(len: u64) -> u64 {
    LENGTH_BYTES + len.next_multiple_of(8)
}

fn room_before_end(position: u64) -> u64 {
    CAPACITY - position % CAPACITY
}

/// The writing end. Records become visible at [`publish`](Self::publish).
pub(crate) struct Writer {
    memory: Memory,
    written: u64,
    /// The reader's position when last looked at.
    read: u64,
}

impl Writer {
    pub fn open(file: &File, offset: u64) -> io::Result<Writer> {
        let memory = Memory::map(file, offset)?;
        let written = memory.positions().written.load(Ordering::Acquire);
        let read = memory.positions().read.load(Ordering::Acquire);
        Ok(Writer {
            memory,
            written,
            read,
        })
    }

    /// Appends `record`, or returns false if the ring has no room for it.
    pub fn push(&mut self, record: &[u8]) -> bool {
        let len = record.len() as u64;
        let room = room_before_end(self.written);
        let start = self.written + if footprint(len) > room { room } else { 0 };
        let end = start + footprint(len);
        if end - self.read > CAPACITY && end - self.reader_position() > CAPACITY {
            return false;
        }
        let Some(body) = self.memory.body_at(start, len) else {
            return false;
        };
        self.memory
            .length_at(self.written)
            .store(SKIP, Ordering::Relaxed);
        self.memory.length_at(start).store(len, Ordering::Relaxed);
        // SAFETY: `body` is inside the mapping. The reader has released these bytes and does not
        // look at them again before `publish`.
        unsafe { &mut *body }.copy_from_slice(record);
        self.written = end;
        true
    }

    pub fn publish(&mut self) {
        self.memory
            .positions()
            .written
            .store(self.written, Ordering::Release);
    }

    /// How far the reader has got. It changes whenever the reader releases something.
    pub fn reader_position(&mut self) -> u64 {
        self.read = self.memory.positions().read.load(Ordering::Acquire);
        self.read
    }

    pub fn is_drained(&mut self) -> bool {
        self.reader_position() == self.written
    }
}

/// The reading end. The writer gets the room back at [`release`](Self::release).
pub(crate) struct Reader {
    memory: Memory,
    read: u64,
}

impl Reader {
    pub fn open(file: &File, offset: u64) -> io::Result<Reader> {
        let memory = Memory::map(file, offset)?;
        let read = memory.positions().read.load(Ordering::Acquire);
        Ok(Reader { memory, read })
    }

    /// Hands over every published record, oldest first.
    pub fn drain(&mut self, mut each: impl FnMut(&[u8])) {
        let written = self.memory.positions().written.load(Ordering::Acquire);
        while self.read < written {
            let len = self.memory.length_at(self.read).load(Ordering::Relaxed);
            if len == SKIP {
                self.read += room_before_end(self.read);
            } else if let Some(body) = self.memory.body_at(self.read, len) {
                // SAFETY: `body` is inside the mapping. The writer has published these bytes and
                // does not touch them again before `release`.
                each(unsafe { &*body });
                self.read += footprint(len);
            } else {
                // A stray store in the peer damaged the ring: what is in it counts as lost.
                self.read = written;
            }
        }
    }

    pub fn release(&mut self) {
        self.memory
            .positions()
            .read
            .store(self.read, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    fn ring() -> (Writer, Reader) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(RING_BYTES as u64).unwrap();
        (
            Writer::open(&file, 0).unwrap(),
            Reader::open(&file, 0).unwrap(),
        )
    }

    #[test]
    fn records_of_any_size_arrive_whole_and_in_order_across_many_wraps() {
        let (mut writer, mut reader) = ring();
        let mut random = fastrand::Rng::with_seed(1);
        let mut model = VecDeque::new();
        let mut refusals = 0;
        for _ in 0..200 {
            for _ in 0..random.usize(..100) {
                let record = vec![random.u8(..); random.usize(..=MAX_RECORD)];
                if writer.push(&record) {
                    model.push_back(record);
                } else {
                    refusals += 1;
                }
            }
            writer.publish();
            reader.drain(|record| assert_eq!(Some(record), model.pop_front().as_deref()));
            reader.release();
            assert!(model.is_empty() && writer.is_drained());
        }
        assert!(refusals > 0, "the ring was never full");
    }

    #[test]
    fn an_unpublished_record_is_invisible() {
        let (mut writer, mut reader) = ring();
        assert!(writer.push(b"half written"));
        reader.drain(|_| panic!("read before it was published"));
    }

    #[test]
    fn a_damaged_length_loses_the_records_and_the_ring_carries_on() {
        let (mut writer, mut reader) = ring();
        writer.push(b"lost");
        writer.publish();
        writer.memory.length_at(0).store(1 << 40, Ordering::Relaxed);
        reader.drain(|_| panic!("read a damaged record"));
        writer.push(b"next");
        writer.publish();
        let mut seen = Vec::new();
        reader.drain(|record| seen.push(record.to_vec()));
        assert_eq!(seen, [b"next"]);
    }
}

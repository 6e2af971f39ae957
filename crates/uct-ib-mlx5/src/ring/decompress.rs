//! Reading a CQ that compresses.
//!
//! Its completions are restored into a second, plain ring with the same indices, which is the one
//! that gets polled. So a CQ that does not compress pays nothing.

use std::ptr::NonNull;

use mlx5_abi::cqe::op_own;
use mlx5_abi::{Cqe64, MiniCqeBlock};

use super::mmio;
use crate::{Cq, CqMemory};

const FIELDS: usize = size_of::<Cqe64>();

/// Restores the completions of a CQ in the enhanced layout of compression.
pub struct Decompressor {
    memory: CqMemory,
    compressed: NonNull<u8>,
    restored: u32,
    previous: Cqe64,
    _cq: Cq,
}

// SAFETY: the rings belong to no thread; this is the only reader of one and writer of the other.
unsafe impl Send for Decompressor {}

impl Decompressor {
    /// `None` if `cq` does not compress.
    ///
    /// # Safety
    /// No queue may have completed to `cq` yet, nothing else may decompress it, and its
    /// [`CompletionRing`](super::CompletionRing) must not be in use during [`Decompressor::run`].
    pub unsafe fn new(cq: &Cq) -> Option<Decompressor> {
        let memory = cq.memory();
        let decompressor = Decompressor {
            memory,
            compressed: memory.compressed?,
            restored: 0,
            previous: Cqe64::default(),
            _cq: cq.clone(),
        };
        for index in 0..memory.entries {
            // SAFETY: the adapter is not writing yet.
            unsafe { decompressor.lap_of(index).write(u8::MAX) };
        }
        Some(decompressor)
    }

    fn fields(&self, ring: NonNull<u8>, index: u32) -> NonNull<Cqe64> {
        let entry = (index & (self.memory.entries - 1)) as usize;
        // SAFETY: the mask keeps the entry inside either ring, which `_cq` keeps mapped.
        unsafe {
            ring.add((entry + 1) * self.memory.cqe_size as usize - FIELDS)
                .cast()
        }
    }

    /// The byte by which the adapter hands an entry over.
    fn lap_of(&self, index: u32) -> *mut u8 {
        // SAFETY: the place is in the ring, and is not read here.
        unsafe { &raw mut (*self.fields(self.compressed, index).as_ptr()).signature }
    }

    fn lap(&self) -> u8 {
        (self.restored >> self.memory.entries.trailing_zeros()) as u8
    }

    /// Restores the new completions, which are at most a ringful, and returns whether there were any.
    pub fn run(&mut self) -> bool {
        let first = self.restored;
        // SAFETY: the byte is in the ring.
        while unsafe { self.lap_of(self.restored).read_volatile() } == self.lap() {
            mmio::order_loads();
            let from = self.fields(self.compressed, self.restored);
            // SAFETY: the entry is ours until the consumer index passes it.
            let cqe = unsafe { from.read() };
            if cqe.op_own & op_own::FORMAT_MASK == op_own::FORMAT_MASK {
                self.decompress(zerocopy::transmute!(cqe));
                continue;
            }
            if cqe.op_own & op_own::INLINE_SCATTER_64 != 0 && self.memory.cqe_size as usize > FIELDS
            {
                let to = self.fields(self.memory.ring, self.restored);
                // SAFETY: in both rings the entry has another half before its fields; see `emit`.
                unsafe { to.sub(1).copy_from_nonoverlapping(from.sub(1), 1) };
            }
            self.emit(cqe);
        }
        self.restored != first
    }

    fn decompress(&mut self, block: MiniCqeBlock) {
        for mini in block.minis.iter().take(usize::from(block.op_own >> 4) + 1) {
            // The adapter skips these entries, so an old lap in one could come round again.
            // SAFETY: the block makes them ours.
            unsafe { self.lap_of(self.restored).write_volatile(self.lap()) };
            self.emit(mini.restore(&self.previous));
        }
    }

    fn emit(&mut self, mut cqe: Cqe64) {
        self.previous = cqe;
        cqe.op_own = cqe.op_own & !op_own::OWNER | self.lap() & op_own::OWNER;
        // SAFETY: the adapter stays within a lap of the consumer index, so this entry of the plain
        // ring has been consumed.
        unsafe { self.fields(self.memory.ring, self.restored).write(cqe) };
        self.restored = self.restored.wrapping_add(1);
    }
}

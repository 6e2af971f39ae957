//! A shared receive queue, as a linked list.

use std::ptr::NonNull;

use mlx5_abi::{Be16, DataSeg, SrqNextSeg};
use uct_api::transport::Arena;

use super::Record;
use crate::Srq;

#[repr(C)]
struct Entry {
    next: SrqNextSeg,
    data: DataSeg,
}

/// Keeps a shared receive queue full. Entries complete in any order, and each joins the end of the
/// list again with the buffer that it had. The adapter never takes the last one.
pub struct SharedReceiveRing {
    base: NonNull<Entry>,
    stride: usize,
    mask: usize,
    tail: NonNull<Entry>,
    posted: u16,
    record: Record,
    _srq: Srq,
}

// SAFETY: the ring belongs to no thread, and this is its only writer.
unsafe impl Send for SharedReceiveRing {}

impl SharedReceiveRing {
    /// Gives entry `n` buffer `n` of `arena`, and posts `depth` entries, or all but one if fewer.
    ///
    /// # Safety
    /// Nothing else may post to `srq`. `arena` must have a buffer of `size` bytes for each entry,
    /// which the adapter may write from now on.
    pub unsafe fn new(srq: Srq, arena: &Arena, size: u32, depth: usize) -> SharedReceiveRing {
        let memory = srq.memory();
        let (base, stride) = (memory.ring.cast::<Entry>(), memory.stride as usize);
        let mask = (memory.entries - 1) as u16;
        let posted = depth.min(mask.into()) as u16;
        // SAFETY: these all lie in the memory that `srq` keeps mapped, and none is posted yet.
        let (tail, mut record) = unsafe {
            for n in 0..=posted {
                let buffer = arena.buffer(n.into()).as_ptr().expose_provenance() as u64;
                let data = DataSeg::new(buffer, size, arena.local_key());
                let entry = base.byte_add(usize::from(n) * stride);
                entry.write(Entry {
                    next: SrqNextSeg::new(n.wrapping_add(1) & mask),
                    data,
                });
                if stride > size_of::<Entry>() {
                    entry.add(1).cast().write(DataSeg::TERMINATOR);
                }
            }
            (
                base.byte_add(usize::from(posted) * stride),
                Record::new(memory.record),
            )
        };
        record.publish(posted.into());
        SharedReceiveRing {
            base,
            stride,
            mask: mask.into(),
            tail,
            posted,
            record,
            _srq: srq,
        }
    }

    /// Links the entry that a CQE named to the end of the list, and returns the big-endian address
    /// of its buffer. Both stay ours until another entry follows it and that is published.
    ///
    /// # Safety
    /// `index` must come from a CQE of this queue, once.
    #[inline(always)]
    pub unsafe fn recycle(&mut self, index: Be16) -> &mut [u8; 8] {
        // SAFETY: the mask keeps the entry inside the ring, and the adapter owns neither it nor the
        // old tail.
        unsafe {
            (*self.tail.as_ptr()).next.next_wqe_index = index;
            self.tail = self
                .base
                .byte_add((usize::from(index.get()) & self.mask) * self.stride);
            &mut *(&raw mut (*self.tail.as_ptr()).data.addr).cast()
        }
    }

    /// Posts the `count` entries recycled since the last call. Call it once for each burst.
    #[inline(always)]
    pub fn publish(&mut self, count: u16) {
        self.posted = self.posted.wrapping_add(count);
        self.record.release(self.posted.into());
    }
}

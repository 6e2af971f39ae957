//! How an interface tells the adapter about new WQEs.

use mlx5_abi::wqe::BLOCK_SIZE;

use super::{MAX_WQE_SIZE, SendRing, mmio};
use crate::SqMemory;

/// How doorbells are rung.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DoorbellMode {
    /// BlueFlame, which writes the whole WQE to the adapter and saves it a fetch, if the interface
    /// has a register of its own. Otherwise plain.
    #[default]
    Auto,
    /// Always eight bytes, which is safe on a register that other threads use.
    Plain,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    BlueFlame,
    Plain,
    Deferred,
}

/// The doorbell that all the send rings of an interface share.
pub struct Doorbell {
    mode: Mode,
    outside_batch: Mode,
    /// The buffer to write next, in our own register. The two buffers alternate per register, not
    /// per QP. Null until a ring is adopted.
    buffer: *mut u8,
    buffer_size: usize,
    /// The tags of rings with WQEs that the adapter has not been told about.
    deferred: Vec<u32>,
}

// SAFETY: every write to the register is flushed before the call returns, so another thread finds
// none pending.
unsafe impl Send for Doorbell {}

impl Doorbell {
    /// A doorbell with no ring yet.
    pub fn new(mode: DoorbellMode) -> Doorbell {
        let mode = if mode == DoorbellMode::Auto {
            Mode::BlueFlame
        } else {
            Mode::Plain
        };
        Doorbell {
            mode,
            outside_batch: mode,
            buffer: std::ptr::null_mut(),
            buffer_size: 0,
            deferred: Vec::new(),
        }
    }

    /// Keeps BlueFlame only while every ring is on the one register of our thread domain: libmlx5
    /// guards the others with a lock that we do not take.
    pub(super) fn adopt(&mut self, memory: &SqMemory) {
        let (register, size) = (memory.register.as_ptr(), memory.blueflame_size as usize);
        if self.buffer.is_null() {
            (self.buffer, self.buffer_size) = (register, size);
        }
        let usable = memory.dedicated
            && size >= MAX_WQE_SIZE
            && size.is_power_of_two()
            && self.buffer.addr() & !size == register.addr();
        if !usable {
            self.outside_batch = Mode::Plain;
            if self.mode == Mode::BlueFlame {
                self.mode = Mode::Plain;
            }
        }
    }

    /// Starts a batch. Returns whether this is the outermost one, which is to call `end_batch`.
    #[inline]
    pub fn begin_batch(&mut self) -> bool {
        std::mem::replace(&mut self.mode, Mode::Deferred) != Mode::Deferred
    }

    /// Goes back to ringing for each WQE. The deferred rings are still to be rung.
    #[inline]
    pub fn end_batch(&mut self) {
        self.mode = self.outside_batch;
    }

    /// Whether a batch is open.
    #[inline]
    pub fn in_batch(&self) -> bool {
        self.mode == Mode::Deferred
    }

    /// The tag of a ring to pass to [`Doorbell::ring_deferred`].
    #[inline]
    pub fn next_deferred(&mut self) -> Option<u32> {
        self.deferred.pop()
    }

    /// Tells the adapter about the WQEs that a batch left in `ring`.
    #[inline]
    pub fn ring_deferred(&mut self, ring: &mut SendRing) {
        let Some(last) = ring.unrung.take() else {
            return;
        };
        ring.publish();
        let register = match self.outside_batch {
            Mode::BlueFlame => self.take_buffer(),
            _ => ring.register,
        };
        // SAFETY: `SendRing::new` ties the ring, and so its register, to this doorbell.
        unsafe { mmio::write_doorbell(register, ring.block(last).cast::<u64>().read()) };
        mmio::flush_stores();
    }

    /// Announces the WQE of `blocks` blocks just written at `index`, which starts at `first`.
    #[inline(always)]
    pub(super) fn ring(&mut self, ring: &mut SendRing, index: u16, first: *const u8, blocks: u16) {
        if self.mode == Mode::BlueFlame {
            ring.publish();
            let buffer = self.take_buffer();
            // SAFETY: `adopt` checked that the buffer is ours alone and holds the largest WQE.
            unsafe { mmio::write_block(buffer, first) };
            for n in 1..blocks {
                let from = ring.block(index.wrapping_add(n));
                // SAFETY: as above.
                unsafe { mmio::write_block(buffer.add(usize::from(n) * BLOCK_SIZE), from) };
            }
        } else if self.mode == Mode::Deferred {
            if ring.unrung.replace(index).is_none() {
                self.deferred.push(ring.tag);
            }
            return;
        } else {
            ring.publish();
            // SAFETY: the register is the ring's own, and `first` is an aligned block of it.
            unsafe { mmio::write_doorbell(ring.register, first.cast::<u64>().read()) };
        }
        // Otherwise the write could wait in this core's buffers while the interface moves on to
        // another thread, and arrive after that thread's.
        mmio::flush_stores();
    }

    #[inline(always)]
    fn take_buffer(&mut self) -> *mut u8 {
        let other = self.buffer.map_addr(|addr| addr ^ self.buffer_size);
        std::mem::replace(&mut self.buffer, other)
    }
}

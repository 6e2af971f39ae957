//! The send queue that all endpoints share.

use mlx5_abi::wqe::{BLOCK_SIZE, SEG_SIZE, flags};
use mlx5_abi::{AddressVector, BaseAv, GrhAv, Opcode};
use uct_api::transport::likely;
use uct_ib_mlx5::Qp;
use uct_ib_mlx5::ring::{Doorbell, MAX_WQE_SIZE, SendRing, Wqe};

use crate::UdConfig;
use crate::packets::{MAX_SEGMENTS, Segments};
use crate::routes::Destination;

const MAX_BLOCKS: u16 = Wqe::blocks_for(MAX_WQE_SIZE);
/// The data segments that fit in one block beside a compact address vector.
pub(crate) const ONE_BLOCK: usize = BLOCK_SIZE - SEG_SIZE - size_of::<BaseAv>();

/// Counts every block that was ever posted.
pub(crate) type Position = u64;

/// The right to make the next post a plain one.
pub(crate) struct Plain(());

pub(crate) struct SendQueue {
    ring: SendRing,
    doorbell: Doorbell,
    /// Plain posts may start before this index: they need no signal, and have room.
    gate: u16,
    /// The end of the last signalled WQE.
    signaled: u16,
    completed: Position,
    blocks: u16,
    signal_interval: u16,
    /// A WQE has failed, and the QP will not send until it is resumed.
    stalled: bool,
    qp: Qp,
}

impl SendQueue {
    /// # Safety
    /// Nothing else may post sends to `qp`, or have done so.
    pub(crate) unsafe fn new(qp: Qp, config: &UdConfig) -> SendQueue {
        let (memory, mut doorbell) = (qp.send_memory(), Doorbell::new(config.doorbell));
        let blocks = (memory.blocks as usize).min(config.send_queue_len) as u16;
        SendQueue {
            // SAFETY: the caller's promise; `qp` and `doorbell` stay with the ring.
            ring: unsafe { SendRing::new(&memory, qp.number(), 0, &mut doorbell) },
            doorbell,
            gate: 0,
            signaled: 0,
            completed: 0,
            blocks,
            signal_interval: config.signal_interval.min(usize::from(blocks / 4)) as u16,
            stalled: false,
            qp,
        }
    }

    pub(crate) fn qp(&self) -> &Qp {
        &self.qp
    }

    #[inline]
    fn in_flight(&self) -> u16 {
        self.ring.produced().wrapping_sub(self.completed as u16)
    }

    /// Where the next WQE will start.
    #[inline]
    pub(crate) fn position(&self) -> Position {
        self.completed + Position::from(self.in_flight())
    }

    /// Whether the adapter has finished with every WQE before `position`.
    #[inline]
    pub(crate) fn has_passed(&self, position: Position) -> bool {
        self.completed >= position
    }

    #[inline]
    fn room(&self) -> u16 {
        match self.stalled {
            true => 0,
            false => self.blocks - self.in_flight(),
        }
    }

    /// Whether a control packet or a resend fits.
    #[inline]
    pub(crate) fn has_control_room(&self) -> bool {
        self.room() >= MAX_BLOCKS
    }

    /// Whether a new packet fits. It leaves room for control packets, which must never wait for data.
    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.room() >= 2 * MAX_BLOCKS
    }

    /// Whether the next post is a plain one.
    #[inline(always)]
    fn is_open(&self) -> bool {
        self.ring.produced().wrapping_sub(self.gate).cast_signed() < 0
    }

    #[inline(always)]
    pub(crate) fn plain(&self) -> Option<Plain> {
        likely(self.is_open()).then_some(Plain(()))
    }

    /// Allows up to `most` plain posts.
    #[inline]
    pub(crate) fn open(&mut self, most: usize) {
        let unsignaled = self.ring.produced().wrapping_sub(self.signaled);
        let blocks = (self.signal_interval.saturating_sub(unsignaled + 1))
            .min(self.room().saturating_sub(2 * MAX_BLOCKS))
            .min(most.min(u16::MAX.into()) as u16);
        self.gate = self.ring.produced().wrapping_add(blocks);
    }

    #[inline]
    pub(crate) fn close(&mut self) {
        self.gate = self.ring.produced();
    }

    /// Posts a plain WQE of `BLOCKS` blocks that does not wrap. Its data segments are the first
    /// `size` bytes of `segments`, all of which are copied.
    #[inline(always)]
    fn post_shape<const BLOCKS: u16>(
        &mut self,
        to: Destination,
        grh: Option<&GrhAv>,
        segments: &[u8],
        size: usize,
    ) {
        let address = size_of::<BaseAv>() + grh.map_or(0, size_of_val);
        assert!(SEG_SIZE + address + segments.len() <= usize::from(BLOCKS) * BLOCK_SIZE);
        assert!(size <= segments.len());
        debug_assert!(self.is_open() && self.ring.is_contiguous(BLOCKS));
        let mut wqe = self.ring.begin();
        // SAFETY: this module calls it only with an open gate, which stands for free blocks, and
        // where the WQE does not wrap. The assertions keep the segments inside those blocks.
        unsafe {
            wqe.assume_contiguous();
            wqe.push(&to.base());
            if let Some(grh) = grh {
                wqe.push(grh);
            }
            wqe.push_padded(segments, size);
            let control = wqe.control(Opcode::SEND, 0);
            wqe.post(control, BLOCKS, &mut self.doorbell);
        }
    }

    /// Posts a plain WQE of one block, with a compact address vector.
    #[inline(always)]
    pub(crate) fn post_block(&mut self, _: Plain, to: Destination, segments: &[u8], size: usize) {
        self.post_shape::<1>(to, None, segments, size);
    }

    /// Posts a plain WQE whose data segments have `size` bytes. Each shape has code of its own, which
    /// copies whole blocks.
    #[inline(always)]
    pub(crate) fn post_plain<'a>(
        &mut self,
        _: Plain,
        to: Destination,
        grh: impl Fn() -> &'a GrhAv,
        segments: &Segments,
        size: usize,
    ) {
        macro_rules! shapes {
            ($grh:expr, $address:ty: $($blocks:literal)*) => {$(
                let room = $blocks * BLOCK_SIZE - SEG_SIZE - size_of::<$address>();
                if size <= room && self.ring.is_contiguous($blocks) {
                    let blocks = &segments.0[..room.min(MAX_SEGMENTS)];
                    return self.post_shape::<$blocks>(to, $grh, blocks, size);
                }
            )*};
        }
        if to.is_extended() {
            shapes!(Some(grh()), AddressVector: 2 3 4);
        } else {
            shapes!(None, BaseAv: 1 2 3 4);
        }
        self.post(to, grh(), &segments.0[..size], 0);
    }

    /// Posts a datagram, with a signal if one is due. `segments` must be at most [`MAX_SEGMENTS`]
    /// bytes, and there must be room.
    ///
    /// Whatever they point at, the adapter only reads it, and only under a valid key.
    #[inline(never)]
    pub(crate) fn post(&mut self, to: Destination, grh: &GrhAv, segments: &[u8], mut flags: u8) {
        let open = self.is_open();
        assert!(segments.len() <= MAX_SEGMENTS && (open || self.has_control_room()));
        let start = self.ring.produced();
        if !open && start.wrapping_sub(self.signaled) + 1 >= self.signal_interval {
            flags |= flags::CQ_UPDATE;
        }
        let mut wqe = self.ring.begin();
        // SAFETY: the assertion shows that the largest WQE has room, and that this is no larger.
        unsafe {
            wqe.push(&to.base());
            if to.is_extended() {
                wqe.push(grh);
            }
            wqe.push_segments(segments);
            let control = wqe.control(Opcode::SEND, flags);
            wqe.post(control, control.blocks(), &mut self.doorbell);
        }
        if flags & flags::CQ_UPDATE != 0 {
            self.signaled = self.ring.produced();
        }
        if !open {
            self.close();
        }
    }

    /// Whether only a further signal would show the adapter to have passed `position`.
    pub(crate) fn needs_signal(&self, position: Position) -> bool {
        let unsignaled = self.ring.produced().wrapping_sub(self.signaled);
        !self.has_passed(position) && self.position() - position < unsignaled.into()
    }

    /// Posts a signalled NOP, if there is room.
    pub(crate) fn signal(&mut self) {
        if !self.has_control_room() {
            return;
        }
        let wqe = self.ring.begin();
        let control = wqe.control(Opcode::NOP, flags::CQ_UPDATE);
        // SAFETY: a block is free, and a NOP does nothing.
        unsafe { wqe.post(control, 1, &mut self.doorbell) };
        self.signaled = self.ring.produced();
        self.close();
    }

    /// The WQE at `index` has a CQE. Returns where it started.
    #[inline]
    pub(crate) fn complete(&mut self, index: u16) -> Position {
        let before = index.wrapping_sub(self.completed as u16);
        let start = self.completed + Position::from(before);
        if before < self.in_flight() {
            self.completed = start + Position::from(self.ring.control(index).blocks());
        }
        start
    }

    /// Posts nothing more until [`SendQueue::resume`]. Every WQE that was posted will have a CQE.
    pub(crate) fn stall(&mut self) {
        self.stalled = true;
        self.close();
        self.ring_deferred();
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.stalled
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.in_flight() == 0
    }

    pub(crate) fn resume(&mut self) {
        self.stalled = false;
        self.signaled = self.ring.produced();
    }

    /// Stops the QP for good, after which the adapter reads no buffer.
    pub(crate) fn shut_down(&mut self) {
        self.stall();
        if let Err(error) = self.qp.to_error() {
            uct_support::log::debug!(%error, "the device has stopped the QP already");
        }
        self.completed = self.position();
    }

    #[inline(always)]
    pub(crate) fn in_batch(&self) -> bool {
        self.doorbell.in_batch()
    }

    #[inline(always)]
    pub(crate) fn begin_batch(&mut self) -> bool {
        self.doorbell.begin_batch()
    }

    #[inline]
    pub(crate) fn end_batch(&mut self) {
        self.doorbell.end_batch();
        self.ring_deferred();
    }

    #[inline]
    pub(crate) fn ring_deferred(&mut self) {
        if self.doorbell.next_deferred().is_some() {
            self.doorbell.ring_deferred(&mut self.ring);
        }
    }
}

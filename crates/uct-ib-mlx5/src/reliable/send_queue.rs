//! The bookkeeping of one RC QP or DCI: room, signalling, and the operations in flight.

use mlx5_abi::wqe::{SEG_SIZE, flags};
use mlx5_abi::{BaseAv, DataSeg, GrhAv, Opcode};
use uct_api::transport::{Blocked, likely, passes};
use uct_api::{Cause, EpId, SetupError};

use super::atomics::Atomics;
use super::ops::{Ending, Op};
use super::pool::List;
use super::psn::PsnCounter;
use super::{Destination, Need, Post, QueueConfig, Resources};
use crate::ring::{Cqe, CqeRun, SendRing, Wqe};
use crate::{Qp, QpKind, QpSpec};

/// Room for one WQE in a send queue and in the CQ, and the bits that policy adds to it.
#[derive(Clone, Copy, Debug)]
// Too large for a register, or its fields would be shifted into one and out again.
#[repr(align(16))]
pub struct Permit {
    pub(super) blocks: u16,
    pub(super) flags: u8,
    /// Flow-control bits for the header of an active message.
    pub am_bits: u8,
    pub(super) strict_key: bool,
    /// Whether the WQE is known to end before the ring does.
    pub(super) contiguous: bool,
}

impl Permit {
    #[inline(always)]
    fn new(blocks: u16, signaled: bool) -> Permit {
        Permit {
            blocks,
            flags: if signaled { flags::CQ_UPDATE } else { 0 },
            am_bits: 0,
            strict_key: false,
            contiguous: false,
        }
    }

    pub(super) fn fence(&mut self, mode: u8, strict_key: bool) {
        self.flags |= mode;
        self.strict_key = strict_key;
    }
}

/// A QP with its send ring. Positions count blocks, and wrap.
pub struct SendQueue {
    pub(super) ring: SendRing,
    /// WQEs up to here need neither a signal nor a second look at the room.
    limit: u16,
    completed: u16,
    /// The end of the last signalled WQE.
    signaled: u16,
    size: u16,
    interval: u16,
    /// Credits of the CQ that this queue leaves to others.
    headroom: u16,
    /// Where an interface flush waits for this queue to get to.
    flush_mark: Option<u16>,
    has_address: bool,
    ops: List,
    /// The bounce buffers that its WQEs read.
    bounces: List,
    psn: Option<Box<PsnCounter>>,
    qp: Qp,
}

impl SendQueue {
    /// Creates an RC QP or a DCI, which the transport knows as `tag`.
    pub fn create(
        kind: QpKind,
        tag: u32,
        config: &QueueConfig,
        resources: &mut Resources,
    ) -> Result<SendQueue, SetupError> {
        let has_address = !matches!(kind, QpKind::Rc);
        let qp = resources.queues.create_qp(&QpSpec {
            kind,
            send_cq: &resources.send_cq,
            recv_cq: &resources.recv_cq,
            srq: Some(&resources.srq),
            send_blocks: config.send_queue_len,
            inline_recv: config.inline_recv != 0,
            inline_reply: config.inline_reply != 0,
        })?;
        let memory = qp.send_memory();
        // SAFETY: `qp` is new and ours, so nothing else posts to it, and it outlives the ring. Every
        // post goes through the doorbell of `resources`.
        let ring = unsafe { SendRing::new(&memory, qp.number(), tag, &mut resources.doorbell) };
        let size = config.send_queue_len.min(memory.blocks as usize);
        Ok(SendQueue {
            ring,
            limit: 0,
            completed: 0,
            signaled: 0,
            size: size as u16,
            interval: config.signal_interval.min(size / 4) as u16,
            headroom: 0,
            flush_mark: None,
            has_address,
            ops: List::default(),
            bounces: List::default(),
            psn: None,
            qp,
        })
    }

    /// Never takes the last `credits` of the CQ, which must be at most 4.
    pub fn leave_credits(&mut self, credits: u16) {
        self.headroom = credits;
    }

    /// Starts counting the packets of an RC QP that has just been connected.
    pub fn track_psn(&mut self, first: u32, mtu: usize) {
        self.psn = Some(Box::new(PsnCounter::new(&self.ring, first, mtu)));
    }

    /// The sequence number of the next WQE's first packet, if they are counted.
    #[inline(always)]
    pub fn next_psn(&mut self) -> Option<u32> {
        Some(self.psn.as_mut()?.catch_up(&self.ring))
    }

    /// The QP.
    pub fn qp(&self) -> &Qp {
        &self.qp
    }

    /// The position of the next WQE.
    #[inline(always)]
    pub fn produced(&self) -> u16 {
        self.ring.produced()
    }

    /// The position of the first WQE that is not known to be complete.
    #[inline(always)]
    pub fn completed(&self) -> u16 {
        self.completed
    }

    /// Blocks that are not known to be complete.
    #[inline(always)]
    pub fn in_flight(&self) -> u16 {
        self.produced().wrapping_sub(self.completed)
    }

    /// Blocks that are free.
    #[inline(always)]
    pub fn room(&self) -> u16 {
        self.size - self.in_flight()
    }

    /// Whether the block at `position` is in flight.
    #[inline(always)]
    pub fn holds(&self, position: u16) -> bool {
        position.wrapping_sub(self.completed) < self.in_flight()
    }

    /// Whether the last WQEs would complete without a word.
    #[inline(always)]
    pub fn has_unsignaled_tail(&self) -> bool {
        self.signaled != self.produced()
    }

    /// Whether its WQEs hold any bounce buffer.
    pub fn holds_bounces(&self) -> bool {
        !self.bounces.is_empty()
    }

    /// Whether a completion is on its way.
    #[inline(always)]
    pub fn expects_completion(&self) -> bool {
        self.signaled != self.completed
    }

    /// Sends the next WQE through [`reserve`](SendQueue::reserve), so that policy gets a look at it.
    #[inline(always)]
    pub fn close_gate(&mut self) {
        self.limit = self.produced();
    }

    /// Whether the gate is open and there is plainly room, short of the ring's end.
    #[inline(always)]
    pub fn is_clear(&self, resources: &Resources, need: Need) -> bool {
        passes(self.limit.wrapping_sub(self.produced()) >= need.blocks)
            && passes(resources.spare_credits > 0)
            && likely(self.ring.is_contiguous(need.blocks))
    }

    /// [`reserve`](SendQueue::reserve) for a WQE that [`is_clear`](SendQueue::is_clear).
    #[inline(always)]
    pub fn reserve_clear(&mut self, need: Need) -> Permit {
        if need.signaled {
            self.signaled = self.produced().wrapping_add(need.blocks);
        }
        Permit {
            contiguous: true,
            ..Permit::new(need.blocks, need.signaled)
        }
    }

    /// [`is_clear`](SendQueue::is_clear) for an empty queue, whatever its gate.
    #[inline(always)]
    pub fn can_start(&self, resources: &Resources, need: Need) -> bool {
        passes(resources.spare_credits > 0) && likely(self.ring.is_contiguous(need.blocks))
    }

    /// Takes room for a signalled WQE that [`can_start`](SendQueue::can_start), and opens the gate.
    #[inline(always)]
    pub fn reserve_first(&mut self, need: Need) -> Permit {
        debug_assert_eq!(self.in_flight(), 0);
        let permit = self.reserve_clear(Need {
            signaled: true,
            ..need
        });
        // A WQE takes at most half of the queue, and the interval a quarter.
        self.limit = self.signaled.wrapping_add(self.interval - 1);
        permit
    }

    /// Whether `blocks` fit, in this queue and in the CQ.
    #[inline(always)]
    pub fn check_room(&self, resources: &Resources, blocks: u16) -> Result<(), Blocked> {
        if self.room() < blocks {
            Err(Blocked::Own)
        } else if resources.credits() < i32::from(blocks + self.headroom) {
            Err(Blocked::Shared)
        } else {
            Ok(())
        }
    }

    /// Takes room for a WQE, which must be posted next, and decides whether to signal it. After it
    /// the gate is `open` or closed.
    ///
    /// A queue without room always has a signalled WQE in flight: one in every quarter of the queue
    /// is signalled, and so is each that takes the last credits of the CQ.
    #[inline(always)]
    pub fn reserve(
        &mut self,
        resources: &mut Resources,
        blocks: u16,
        signaled: bool,
        open: bool,
    ) -> Result<Permit, Blocked> {
        self.check_room(resources, blocks)?;
        // Before any WQE that is not counted yet can be overwritten.
        self.next_psn();
        let end = self.produced().wrapping_add(blocks);
        let low = resources.spare_credits <= 0;
        if low && !self.has_unsignaled_tail() {
            resources.note_fruitless_signal();
        }
        let signaled = signaled || low || end.wrapping_sub(self.signaled) >= self.interval;
        if signaled {
            self.signaled = end;
        }
        let until_signal = self.interval - 1 - end.wrapping_sub(self.signaled);
        let room = self.size - end.wrapping_sub(self.completed);
        self.limit = end.wrapping_add(if open { room.min(until_signal) } else { 0 });
        Ok(Permit::new(blocks, signaled))
    }

    /// Follows an unsignalled tail with a signalled NOP. Returns false if there is no room for it yet.
    pub fn signal_tail(&mut self, resources: &mut Resources, last: u16) -> bool {
        if !self.has_unsignaled_tail() {
            return true;
        }
        // A DCI reads an address vector from every WQE: keep to the peer and stream of the last.
        let base = self
            .has_address
            .then(|| self.ring.segment::<BaseAv>(last, 1));
        let grh: Option<GrhAv> = base.filter(BaseAv::is_extended).map(|_| {
            zerocopy::transmute!([2, 3].map(|n| self.ring.segment::<[u8; SEG_SIZE]>(last, n)))
        });
        let stream = base.map_or(0, |_| self.ring.control(last).dci_stream_channel_id.get());
        let Ok(permit) = self.reserve(resources, 1, true, false) else {
            return false;
        };
        let destination = Destination {
            base: base.map(|base| zerocopy::transmute!(base)),
            grh: grh.as_ref(),
            stream,
            atomic_offset: 0,
        };
        let mut post = Post {
            queue: self,
            resources,
            permit,
            destination,
        };
        // SAFETY: a control segment and an address vector fit one block, and name no memory.
        unsafe { post.write(Opcode::NOP, flags::SMALL_AND_FENCE, 0, |_| {}) };
        true
    }

    /// Completes `token` after what is in flight now, whose tail the transport must get signalled.
    /// [`Resources::admit_flush`] or [`Resources::admit_cancel`] comes first.
    pub fn flush(&mut self, resources: &mut Resources, ep: EpId, token: u64, canceled: bool) {
        if self.in_flight() == 0 {
            return resources.complete_idle(ep, token);
        }
        self.track(resources, ep, Op::flush(token, canceled));
    }

    /// [`flush`](SendQueue::flush) of no more than the signalled WQE in flight at `last`, and
    /// those before it.
    pub fn flush_through(
        &mut self,
        last: u16,
        resources: &mut Resources,
        ep: EpId,
        token: u64,
        canceled: bool,
    ) {
        let mut op = Op::flush(token, canceled);
        (op.end, op.ep) = (last.wrapping_add(self.blocks_at(last)), Some(ep));
        let distance = |op: &Op| op.end.wrapping_sub(self.completed);
        let (ops, mut rest) = (&mut resources.ops, std::mem::take(&mut self.ops));
        ops.move_while(&mut rest, &mut self.ops, |other| {
            distance(other) <= distance(&op)
        });
        ops.add(&mut self.ops, op);
        ops.move_while(&mut rest, &mut self.ops, |_| true);
    }

    /// Ends the keepalive checks of `ep` now. Their WQEs name no memory, so they may run on.
    pub fn withdraw_probes(&mut self, resources: &mut Resources, ep: EpId, cause: Cause) {
        let mut rest = std::mem::take(&mut self.ops);
        while let Some(op) = resources.ops.first(&rest) {
            if op.ending == Ending::Probe && op.ep == Some(ep) {
                op.failure = Some(cause);
                resources.ops.move_first(&mut rest, &mut resources.done);
                resources.attend();
            } else {
                resources.ops.move_first(&mut rest, &mut self.ops);
            }
        }
    }

    /// Records an operation that ends with the last WQE.
    #[inline(always)]
    pub(super) fn track(&mut self, resources: &mut Resources, ep: EpId, op: Op) {
        let (end, ep) = (self.produced(), Some(ep));
        resources.ops.add(&mut self.ops, Op { end, ep, ..op });
    }

    /// Keeps the next bounce buffer until the last WQE is over.
    #[inline(always)]
    pub(super) fn hold_bounce(&mut self, resources: &mut Resources) {
        let end = self.produced();
        resources.bounce_ends.add(&mut self.bounces, end);
    }

    /// Makes the current interface flush wait for what is in flight. Returns whether anything is.
    pub(super) fn mark_for_flush(&mut self, resources: &mut Resources) -> bool {
        self.flush_mark = (self.in_flight() != 0).then_some(self.produced());
        resources.marked_queues += usize::from(self.flush_mark.is_some());
        self.flush_mark.is_some()
    }

    /// The size in blocks of the WQE in flight at `position`.
    #[inline(always)]
    pub fn blocks_at(&self, position: u16) -> u16 {
        Wqe::blocks_for(usize::from(self.ring.control(position).ds()) * SEG_SIZE)
    }

    /// Whether `cqe` names a WQE in flight. One from before [`abandon`](SendQueue::abandon) does not.
    #[inline(always)]
    pub fn owns(&self, cqe: Cqe<'_>) -> bool {
        self.holds(cqe.wqe_counter.get())
    }

    /// Ends, as successes, the unsignalled WQEs before the failed one that `cqe` names.
    pub fn complete_before(&mut self, resources: &mut Resources, cqe: Cqe<'_>) {
        if self.owns(cqe) {
            let count = cqe.wqe_counter.get().wrapping_sub(self.completed);
            self.advance(resources, count, |_| None);
        }
    }

    /// Ends the WQEs that `run` names, and the unsignalled ones before them. `failure` gives the
    /// outcome of each operation, by its endpoint.
    #[inline(always)]
    pub fn complete(
        &mut self,
        resources: &mut Resources,
        run: CqeRun<'_>,
        failure: impl FnMut(EpId) -> Option<Cause>,
    ) {
        if !self.owns(*run) {
            return;
        }
        if run.scattered().is_some() && !run.is_error() {
            self.scatter(run, resources.sizes.atomics);
        }
        let index = run.wqe_counter.get();
        let count = index.wrapping_sub(self.completed) + self.blocks_at(index);
        self.advance(resources, count.min(self.in_flight()), failure);
    }

    /// [`complete`](SendQueue::complete) for a success, if it leaves the queue empty and there is
    /// nothing to give back or to report. The queue must not be empty yet.
    #[inline(always)]
    pub fn complete_plainly(&mut self, resources: &mut Resources, cqe: Cqe<'_>) -> bool {
        let is_plain = passes(cqe.wqe_counter.get().wrapping_add(1) == self.produced())
            && passes(self.ops.is_empty())
            && passes(self.bounces.is_empty())
            && passes(self.flush_mark.is_none());
        if is_plain {
            resources.spare_credits += i32::from(self.in_flight());
            self.completed = self.produced();
        }
        is_plain
    }

    /// Copies the replies that arrived in the CQEs to where their WQEs asked for them.
    #[inline(never)]
    fn scatter(&self, run: CqeRun<'_>, atomics: Atomics) {
        match run.wqe_opcode() {
            Opcode::RDMA_READ => self.each_reply(run, |index, reply| {
                let address = match self.has_address {
                    true => self.ring.segment::<BaseAv>(index, 1).wqe_size(),
                    false => 0,
                };
                // SAFETY: the WQE is in flight, so its operation still holds its buffers; and gets
                // this short into device memory are refused.
                unsafe {
                    self.ring
                        .scatter_reply(index, 2 + address / SEG_SIZE, reply)
                }
            }),
            Opcode::ATOMIC_FA | Opcode::ATOMIC_CS => self.each_reply(run, |index, reply| {
                self.store_old_value(index, reply, |word, _| atomics.as_in_memory(word, 0));
            }),
            Opcode::ATOMIC_MASKED_FA | Opcode::ATOMIC_MASKED_CS => {
                self.each_reply(run, |index, reply| {
                    self.store_old_value(index, reply, |word, opmod| {
                        atomics.as_in_memory(word, opmod)
                    });
                });
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn each_reply(&self, run: CqeRun<'_>, mut copy: impl FnMut(u16, &[u8])) {
        for (cqe, reply) in run.replies() {
            let index = cqe.wqe_counter.get();
            if self.holds(index) && self.ring.control(index).opcode() == run.wqe_opcode() {
                copy(index, reply);
            }
        }
    }

    /// The WQE at `index` must be an atomic in flight.
    #[inline(always)]
    fn store_old_value(&self, index: u16, reply: &[u8], convert: impl Fn([u8; 8], u8) -> [u8; 8]) {
        let control = self.ring.control(index);
        let data: DataSeg = self.ring.segment(index, usize::from(control.ds()) - 1);
        let slot = std::ptr::with_exposed_provenance_mut::<[u8; 8]>(data.addr.get() as usize);
        if let Some(&word) = reply.first_chunk() {
            // SAFETY: an atomic's last segment names a reply slot, which has eight bytes whatever
            // the operand's size.
            unsafe { slot.write(convert(word, control.opmod())) };
        }
    }

    /// Resets the QP and ends all that was in flight, which the adapter must have let go of: the QP
    /// is halted, or the device is gone. Returns whether the reset worked.
    pub fn abandon(
        &mut self,
        resources: &mut Resources,
        failure: impl FnMut(EpId) -> Option<Cause>,
    ) -> bool {
        let reset = self
            .qp
            .halt()
            .and_then(|_| self.qp.restart())
            .inspect_err(|error| uct_support::log::debug!(%error, "QP reset failed"));
        self.advance(resources, self.in_flight(), failure);
        if reset.is_ok() {
            self.ring.rewind();
        }
        self.psn = None;
        let start = self.produced();
        (self.limit, self.completed, self.signaled) = (start, start, start);
        resources.arbiter.release();
        resources.attend();
        reset.is_ok()
    }

    #[inline(always)]
    fn advance(
        &mut self,
        resources: &mut Resources,
        count: u16,
        mut failure: impl FnMut(EpId) -> Option<Cause>,
    ) {
        let from = self.completed;
        let is_reached = |position: u16| position.wrapping_sub(from) <= count;
        self.completed = from.wrapping_add(count);
        // A failed queue completes unsignalled WQEs too.
        if is_reached(self.signaled) {
            self.signaled = self.completed;
        }
        resources.spare_credits += i32::from(count);
        let (bounces, ops) = (&mut resources.bounce_ends, &mut resources.ops);
        bounces.free_while(&mut self.bounces, |end| is_reached(*end));
        ops.move_while(&mut self.ops, &mut resources.done, |op| {
            let is_over = is_reached(op.end);
            if is_over && let Some(cause) = op.ep.and_then(&mut failure) {
                op.failure = Some(cause);
            }
            is_over
        });
        if self.flush_mark.take_if(|mark| is_reached(*mark)).is_some() {
            resources.marked_queues -= 1;
            resources.attend();
        }
    }
}

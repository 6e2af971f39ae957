//! What all the endpoints of an interface draw on.

use std::collections::VecDeque;

use uct_api::transport::{Arbiter, Arena, Blocked, DomainId, Waiters};
use uct_api::{Cause, Counters, EpId, Error, Failure, Gauge, SetupError};

use super::dma::Copies;
use super::limits::SizeLimits;
use super::ops::{Ending, Op};
use super::pool::{List, Pool};
use super::tags::{Ended, Tags};
use super::{Fence, QueueConfig};
use crate::ring::{DeviceSlots, Doorbell, MAX_WQE_SIZE, Wqe};
use crate::{Cq, Port, Queues, Srq, TagSpec};

const MAX_BLOCKS: i32 = Wqe::blocks_for(MAX_WQE_SIZE) as i32;
/// Records beyond one for each CQ credit: flushes take a record and no credit.
const FLUSH_RECORDS: usize = 1024;

/// An event for the handler that no operation record stands for.
pub(super) enum Notice {
    Failed(EpId, Box<Failure>),
    TurnLost(EpId, u64, Cause),
    Tag(Ended),
}

/// The send-side state that the endpoints of an RC or DC interface share.
pub struct Resources {
    pub(super) doorbell: Doorbell,
    /// CQ credits above the low-water mark. A block takes one, since a failed queue completes every
    /// WQE, signalled or not.
    pub(super) spare_credits: i32,
    low_water: i32,
    cq_len: usize,
    /// Totals since the interface was opened.
    pub counters: Counters,
    /// Something other than a CQE needs `progress` to look.
    pub(super) attention: bool,
    fence_epoch: u32,
    pub(super) domain: DomainId,
    pub(super) sizes: SizeLimits,
    pub(super) ops: Pool<Op>,
    /// Operations that are over, in the order to tell the handler.
    pub(super) done: List,
    /// For each bounce buffer, where in its queue the WQE that reads it ends.
    pub(super) bounce_ends: Pool<u16>,
    /// With no more than this many free, each WQE that takes one is signalled.
    pub(super) few_bounces: usize,
    pub(super) bounce: Arena,
    /// A word for each operation record, and a last one for replies that nobody wants.
    pub(super) replies: Arena,
    pub(super) reading: usize,
    pub(super) max_reading: usize,
    /// Credits or bounce buffers ran low, perhaps held by WQEs that nothing will complete.
    pub(super) shortage: bool,
    /// WQEs that were signalled for want of credits, and had no tail of their own to win back.
    fruitless_signals: usize,
    /// The pending queue.
    pub arbiter: Arbiter,
    max_waiters: usize,
    pub(super) notices: VecDeque<Notice>,
    /// Interface flushes that wait for the marked queues, and those that came since.
    pub(super) flushing: List,
    pub(super) flush_next: List,
    pub(super) marked_queues: usize,
    pub(super) slots: Option<DeviceSlots>,
    pub(super) tags: Option<Box<Tags>>,
    pub(super) copies: Option<Box<Copies>>,
    /// The port.
    pub port: Port,
    /// Creates this interface's QPs.
    pub queues: Queues,
    /// Where they complete sends.
    pub send_cq: Cq,
    /// Where they complete receives.
    pub recv_cq: Cq,
    /// Where they receive.
    pub srq: Srq,
}

impl Resources {
    pub(super) fn new(
        port: Port,
        config: &QueueConfig,
        is_dc: bool,
    ) -> Result<Resources, SetupError> {
        use super::config::cqe_size;
        let domain = port.device().domain();
        let queues = Queues::with_options(
            &port,
            crate::QueueOptions {
                thread_domain: config.thread_domain,
                devx: config.needs_devx(&port)?,
                dma_engine: config.dma_engine,
                cyclic_srq: config.cyclic_srq,
            },
        )?;
        let ops = Pool::with_reserve(config.send_cq_len + FLUSH_RECORDS);
        let bounce = Arena::new(domain, config.bounce_buffers as u32, config.segment_size)?;
        // Verbs promises one entry fewer than the ring has.
        let send_cq = queues.create_cq_with(
            config.send_cq_len.max(17),
            cqe_size(config.inline_reply),
            config.compress_sends,
        )?;
        let cq_len = (config.send_cq_len).min(send_cq.memory().entries as usize - 1);
        let low_water = (config.send_cq_len as i32 / 8).max(2 * MAX_BLOCKS);
        let slots = DeviceSlots::new(&queues, config.device_memory_slots);
        let (receives, limits) = (config.recv_queue_len + 1, port.limits());
        // A cyclic queue is posted whole.
        let posted = if config.cyclic_srq {
            receives.next_power_of_two()
        } else {
            receives
        };
        let recv_cq = queues.create_cq_with(
            posted * config.buffers_per_receive() + config.tag_cqes(limits),
            cqe_size(config.inline_recv),
            config.compress_receives,
        )?;
        let tags = config.tag_matching.then(|| TagSpec {
            cq: &recv_cq,
            receives: config.tag_receives(limits),
            is_dc,
            multi_packet: config.multi_packet,
        });
        let srq = queues.create_srq_with(receives, config.cyclic_srq, tags)?;
        let copies = config
            .dma_engine
            .then(|| Copies::new(domain, ops.capacity()));
        Ok(Resources {
            copies: copies.transpose()?,
            doorbell: Doorbell::new(config.doorbell),
            spare_credits: cq_len as i32 - low_water,
            low_water,
            cq_len,
            counters: Counters::default(),
            attention: false,
            fence_epoch: Fence::first_epoch(limits.offloads.out_of_order || config.dma_engine),
            domain: DomainId::of(domain),
            sizes: SizeLimits::new(&port, config, slots.is_some()),
            slots,
            done: List::default(),
            bounce_ends: Pool::new(config.bounce_buffers),
            few_bounces: config.bounce_buffers / 8 + 1,
            bounce,
            replies: Arena::new(domain, 1, (ops.capacity() + 1) * size_of::<u64>())?,
            ops,
            reading: 0,
            max_reading: config.max_get_bytes,
            shortage: false,
            fruitless_signals: 0,
            arbiter: Arbiter::new(config.max_waiters),
            max_waiters: config.max_waiters,
            notices: VecDeque::new(),
            flushing: List::default(),
            flush_next: List::default(),
            marked_queues: 0,
            tags: None,
            send_cq,
            recv_cq,
            srq,
            queues,
            port,
        })
    }

    /// Makes the next `progress` call [`Transport::maintain`](super::Transport::maintain).
    #[inline(always)]
    pub fn attend(&mut self) {
        self.attention = true;
    }

    /// Inside a batch `progress` rings the doorbells, or a caller could wait for what was never sent.
    #[inline(always)]
    pub(super) fn needs_attention(&self) -> bool {
        self.attention | self.doorbell.in_batch()
    }

    /// [`Batching::begin_batch`](uct_api::transport::Batching::begin_batch).
    #[inline(always)]
    pub fn begin_batch(&mut self) -> bool {
        self.doorbell.begin_batch()
    }

    /// Counts the fences on the whole interface.
    #[inline(always)]
    pub fn fence_epoch(&self) -> u32 {
        self.fence_epoch
    }

    /// Fences every endpoint, as its [`Fence`] finds out.
    pub fn fence_all(&mut self) {
        self.fence_epoch = self.fence_epoch.wrapping_add(Fence::EPOCH);
    }

    /// Whether credits or bounce buffers have run low since the last call. The transport should
    /// then signal the tails of idle queues, which hold them.
    pub fn take_shortage(&mut self) -> bool {
        std::mem::take(&mut self.shortage)
    }

    /// Refuses an operation of `ep`.
    #[inline]
    pub fn refuse_on(&mut self, ep: EpId, blocked: Blocked) -> Error {
        self.refuse_any(Some(ep.index()), blocked)
    }

    #[inline]
    pub(super) fn refuse(&mut self, blocked: Blocked) -> Error {
        self.refuse_any(None, blocked)
    }

    #[inline]
    fn refuse_any(&mut self, ep: Option<u32>, blocked: Blocked) -> Error {
        self.counters.no_resource += 1;
        if blocked == Blocked::Shared && self.spare_credits <= 0 {
            self.note_shortage();
        }
        self.arbiter.note_refusal(ep, blocked);
        Error::NoResource
    }

    /// Refuses an operation that would overtake the endpoint's waiters.
    #[inline]
    pub fn check_order(&mut self, ep: EpId, waiters: &Waiters) -> Result<(), Error> {
        if waiters.is_empty() || self.is_turn_of(ep) {
            return Ok(());
        }
        Err(self.refuse(Blocked::Unknown))
    }

    /// Whether the handler is in a turn of `ep`.
    #[inline]
    pub fn is_turn_of(&self, ep: EpId) -> bool {
        self.arbiter.is_turn_of(ep.index())
    }

    /// Adds a waiter.
    pub fn wait_turn(&mut self, ep: EpId, waiters: &mut Waiters, token: u64) -> Result<(), Error> {
        // Lost waiters that the handler has not heard of yet count too, so that they stay bounded.
        if self.notices.len() >= self.max_waiters {
            return Err(Error::TooManyWaiters {
                max: self.max_waiters,
            });
        }
        self.arbiter.push(ep.index(), waiters, token)?;
        self.attend();
        Ok(())
    }

    /// Gives an endpoint's waiters a turn, now that it has got resources of its own back.
    #[inline(always)]
    pub fn wake(&mut self, ep: u32, waiters: &mut Waiters) {
        if !waiters.is_empty() {
            self.arbiter.schedule(ep, waiters);
            self.attend();
        }
    }

    /// Ends an endpoint's waiters without a turn, and its rendezvous.
    pub fn lose_waiters(&mut self, ep: EpId, waiters: &mut Waiters, cause: Cause) {
        self.lose_offers(ep, cause);
        while let Some(token) = self.arbiter.pop(waiters) {
            self.notices.push_back(Notice::TurnLost(ep, token, cause));
            self.attend();
        }
    }

    /// Tells the handler that `ep` has failed, unless it is closed by then.
    pub fn report(&mut self, ep: EpId, failure: Failure) {
        uct_support::log::debug!(%ep, %failure, "endpoint failed");
        self.counters.failures += 1;
        self.notices
            .push_back(Notice::Failed(ep, Box::new(failure)));
        self.attend();
    }

    /// Completes a flush, or a cancel, of an endpoint that has nothing in flight.
    pub fn complete_idle(&mut self, ep: EpId, token: u64) {
        let mut op = Op::new(Ending::Notify, token);
        op.ep = Some(ep);
        self.ops.add(&mut self.done, op);
        self.attend();
    }

    /// Checks that a flush can be recorded.
    pub fn admit_flush(&mut self) -> Result<(), Error> {
        if !self.ops.has_room() {
            return Err(self.refuse(Blocked::Shared));
        }
        self.counters.flushes += 1;
        Ok(())
    }

    /// Checks that a cancel can be recorded.
    pub fn admit_cancel(&mut self) -> Result<(), Error> {
        if self.ops.available() > 0 {
            Ok(())
        } else {
            Err(self.refuse(Blocked::Shared))
        }
    }

    #[inline]
    pub(super) fn note_shortage(&mut self) {
        self.shortage = true;
        self.attend();
    }

    /// Busy queues win credits back by signalling their own WQEs. Where that keeps failing, idle
    /// ones hold them. Waiting this long makes their NOPs at most one for each such signal.
    #[inline]
    pub(super) fn note_fruitless_signal(&mut self) {
        self.fruitless_signals += 1;
        if self.fruitless_signals >= self.cq_len {
            self.fruitless_signals = 0;
            self.note_shortage();
        }
    }

    /// The room in the send CQ, in blocks.
    #[inline]
    pub fn credits(&self) -> i32 {
        self.spare_credits + self.low_water
    }

    #[inline(always)]
    pub(super) fn is_bounce_low(&self) -> bool {
        self.bounce_ends.available() <= self.few_bounces
    }

    /// The last sixteenth is for queues that hold none, so that stalled peers cannot take all.
    pub(super) fn is_bounce_reserved(&self) -> bool {
        self.bounce_ends.available() <= self.bounce_ends.capacity() / 16
    }

    /// The bounce buffer that is taken next, if there is one.
    #[inline(always)]
    pub(super) fn next_bounce(&self) -> *mut u8 {
        self.bounce.buffer(self.bounce_ends.next_index())
    }

    #[inline(always)]
    pub(super) fn reply_slot(&self, record: usize) -> *mut u64 {
        self.replies.buffer(0).cast::<u64>().wrapping_add(record)
    }

    pub(super) fn gauges(&self) -> Vec<Gauge> {
        let (slots_used, slots) = self.slots.as_ref().map_or((0, 0), DeviceSlots::usage);
        vec![
            Gauge::new(
                "cq_credits",
                self.cq_len - self.credits() as usize,
                self.cq_len,
            ),
            Gauge::new(
                "bounce_buffers",
                self.bounce_ends.capacity() - self.bounce_ends.available(),
                self.bounce_ends.capacity(),
            ),
            Gauge::new("get_bytes", self.reading, self.max_reading),
            Gauge::new("device_memory_slots", slots_used, slots),
            self.ops.gauge(),
            self.arbiter.gauge(),
        ]
    }
}

//! The receive half of an interface.

use std::ptr::{NonNull, with_exposed_provenance};

use mlx5_abi::cqe::op_own;
use mlx5_abi::{Cqe64, CqeOpcode};
use uct_api::transport::{Finally, Origin, RecvPool, likely};
use uct_api::{AmId, Handler, SetupError};

use super::engine::BURST;
use super::{AM_HEADER, PURE_GRANT, QueueConfig, Resources, Transport};
use crate::ring::{CompletionRing, Cqe, SharedReceiveRing};

/// A message with flow-control bits.
pub struct Packet<'a> {
    /// Its completion.
    pub cqe: &'a Cqe64,
    /// The bits, without the message's id.
    pub bits: u8,
    /// What follows the header.
    pub payload: &'a [u8],
}

/// Where a message lies: its header at `start`, and then `len` bytes.
pub(super) struct Data<'a> {
    start: *const u8,
    len: usize,
    origin: Origin<'a>,
}

impl<'a> Data<'a> {
    /// `None` unless the length fits `room`. A peer can also send fewer bytes than the header.
    #[inline(always)]
    fn within(cqe: &Cqe64, start: *const u8, room: usize, origin: Origin<'a>) -> Option<Data<'a>> {
        let len = (cqe.byte_cnt.get() as usize).wrapping_sub(AM_HEADER);
        likely(len <= room).then_some(Data { start, len, origin })
    }

    #[inline(always)]
    fn posted(cqe: &Cqe64, address: &'a mut [u8; 8], room: usize) -> Option<Data<'a>> {
        let start = with_exposed_provenance(u64::from_be_bytes(*address) as usize);
        Data::within(cqe, start, room, Origin::Posted(address))
    }

    /// `None` also for a failure, and for a write with an immediate.
    #[inline(always)]
    pub(super) fn of_any(cqe: Cqe<'_>, address: &'a mut [u8; 8], room: usize) -> Option<Data<'a>> {
        let form = cqe.op_own & !(op_own::OWNER | op_own::SOLICITED);
        if likely(form == CqeOpcode::RESP_SEND.0 << 4) {
            return Data::posted(&cqe, address, room);
        }
        if !matches!(
            cqe.opcode(),
            CqeOpcode::RESP_SEND | CqeOpcode::RESP_SEND_IMM
        ) {
            return None;
        }
        match cqe.scattered() {
            Some(bytes) => Data::within(
                &cqe,
                bytes.as_ptr(),
                bytes.len() - AM_HEADER,
                Origin::Elsewhere,
            ),
            None => Data::posted(&cqe, address, room),
        }
    }

    /// The `len` bytes of a packet that took the buffer at `address`, which has room for them.
    pub(super) fn of_packet(
        cqe: Cqe<'_>,
        address: &'a mut [u8; 8],
        len: usize,
    ) -> Option<Data<'a>> {
        let (start, origin) = match cqe.scattered() {
            Some(bytes) => (bytes.get(..len)?.as_ptr(), Origin::Elsewhere),
            None => (
                with_exposed_provenance(u64::from_be_bytes(*address) as usize),
                Origin::Posted(address),
            ),
        };
        let len = len.wrapping_sub(AM_HEADER);
        Some(Data { start, len, origin })
    }

    /// All of it, with the header.
    pub(super) fn bytes(&self) -> *const [u8] {
        std::ptr::slice_from_raw_parts(self.start, self.len.wrapping_add(AM_HEADER))
    }

    /// Gives the handler an active message, or counts the CQE as withheld.
    ///
    /// # Safety
    /// The data must lie in `cqe` or in a buffer of `pool`, which the adapter does not own.
    #[inline(always)]
    pub(super) unsafe fn deliver<T: Transport>(
        data: Option<Data<'_>>,
        cqe: &Cqe64,
        (pool, withheld): (&mut RecvPool, &mut u64),
        tx: &mut T,
        handler: &mut impl Handler,
    ) {
        let Some(Data { start, len, origin }) = data else {
            *withheld += 1;
            drop_packet(tx.resources(), cqe);
            return;
        };
        // SAFETY: the header and `len` more bytes lie in the CQE or in the entry's buffer, which
        // are ours until this burst is published.
        let (header, payload) = unsafe {
            let payload = NonNull::new_unchecked(start.add(AM_HEADER).cast_mut());
            (
                start.cast::<u16>().read_unaligned(),
                NonNull::slice_from_raw_parts(payload, len),
            )
        };
        let (tag, id) = (header as u8, (header >> 8) as u8);
        if !likely(header & u16::from_le_bytes([!0, PURE_GRANT]) == 0) {
            // SAFETY: as above.
            let payload = unsafe { payload.as_ref() };
            let packet = Packet {
                cqe,
                bits: id & PURE_GRANT,
                payload,
            };
            if !is_message_too(tx, tag, packet) {
                *withheld += 1;
                return;
            }
        }
        // SAFETY: as above; and `len` is at most a buffer's.
        handler.on_am(tx, unsafe {
            pool.message(AmId::from_low_bits(id), payload, origin)
        });
    }
}

pub(super) struct Receiver {
    pub(super) cq: CompletionRing,
    pub(super) srq: SharedReceiveRing,
    pub(super) max_payload: usize,
    /// CQEs so far, and those among them that were no message for the handler.
    pub(super) taken: u64,
    pub(super) withheld: u64,
    pub(super) pool: RecvPool,
    matches_tags: bool,
    /// With multi-packet receive, how many buffers of each entry the adapter has used.
    pub(super) packets: Option<Box<[u8]>>,
}

impl Receiver {
    /// # Safety
    /// The receive queues of `resources` must be new, and have no other receiver.
    pub(super) unsafe fn new(
        resources: &Resources,
        config: &QueueConfig,
    ) -> Result<Receiver, SetupError> {
        let (ring, size) = (resources.srq.memory(), config.segment_size);
        let depth = if ring.cyclic {
            ring.entries as usize - 1
        } else {
            config.recv_queue_len
        };
        let domain = resources.port.device().domain();
        let buffers = config.buffers_per_receive();
        let pool = RecvPool::new(
            domain,
            ((depth + 1) * buffers) as u32,
            config.max_kept as u32,
            size,
        )?;
        // SAFETY: the caller's promise, and the pool has a buffer for each entry in use.
        let (cq, srq) = unsafe {
            let srq = SharedReceiveRing::new(
                resources.srq.clone(),
                pool.arena(),
                (buffers, size as u32),
                depth,
            );
            (CompletionRing::new(resources.recv_cq.clone()), srq)
        };
        Ok(Receiver {
            cq,
            srq,
            max_payload: size - AM_HEADER,
            taken: 0,
            withheld: 0,
            pool,
            matches_tags: config.tag_matching,
            packets: config
                .multi_packet
                .then(|| vec![0; ring.entries as usize].into()),
        })
    }

    /// Delivers a burst of messages, and returns how many CQEs that took.
    #[inline(always)]
    pub(super) fn poll<T: Transport>(&mut self, tx: &mut T, handler: &mut impl Handler) -> usize {
        if !likely(!self.matches_tags) {
            return self.poll_tagged(tx, handler);
        }
        let before = self.taken;
        self.deliver(tx, handler);
        (self.taken - before) as usize
    }

    /// Active messages given to the handler.
    pub(super) fn delivered(&self) -> u64 {
        self.taken - self.withheld
    }

    #[inline(always)]
    fn deliver<T: Transport>(&mut self, tx: &mut T, handler: &mut impl Handler) {
        let receiver = Finally(
            self,
            #[inline(always)]
            |receiver: &mut Receiver| {
                // In this order, or a message could find the CQ full.
                let taken = receiver.cq.end_burst();
                receiver.srq.publish(taken as u16);
                receiver.taken += taken as u64;
            },
        );
        let Receiver {
            cq,
            srq,
            pool,
            max_payload,
            withheld,
            ..
        } = &mut *receiver.0;
        let (short_format, short_room, before_fields) = match T::SCATTERS_32 {
            true => (op_own::INLINE_SCATTER_32, 32, 0),
            false => (op_own::INLINE_SCATTER_64, 64, 64),
        };
        // SAFETY: the guard ends the burst, and no callback can reach the ring before that.
        let mut burst = unsafe { cq.burst(BURST) };
        loop {
            let (cqe, data);
            // A small message takes one test.
            if let Some(small) = burst.pop_if(CqeOpcode::RESP_SEND, short_format) {
                cqe = small;
                let start = cqe.as_ptr().wrapping_sub(before_fields);
                // SAFETY: every CQE here names an entry of this SRQ, even a failed one.
                unsafe { srq.recycle(cqe.wqe_counter) };
                data = Data::within(&cqe, start, short_room - AM_HEADER, Origin::Elsewhere);
            } else if let Some(other) = burst.pop() {
                cqe = other;
                // SAFETY: as above.
                let address = unsafe { srq.recycle(cqe.wqe_counter) };
                data = Data::of_any(cqe, address, *max_payload);
            } else {
                return;
            }
            // SAFETY: the data is of this pool, and ours until the guard publishes.
            unsafe { Data::deliver(data, &cqe, (pool, withheld), tx, handler) };
        }
    }
}

#[cold]
fn is_message_too<T: Transport>(tx: &mut T, tag: u8, packet: Packet<'_>) -> bool {
    if tag != 0 {
        drop_packet(tx.resources(), packet.cqe);
        return false;
    }
    tx.on_flow_control(packet)
}

#[cold]
pub(super) fn drop_packet(resources: &mut Resources, cqe: &Cqe64) {
    resources.counters.dropped += 1;
    let (qpn, len) = (cqe.qpn(), cqe.byte_cnt.get());
    uct_support::log::debug!(qpn, opcode = %cqe.opcode(), len, "dropped a failed or malformed receive");
}

//! The receive half of an interface.

use std::ptr::NonNull;

use mlx5_abi::{Cqe64, CqeOpcode};
use uct_api::transport::{Finally, Origin, RecvPool};
use uct_api::{AmId, Handler, SetupError};

use super::engine::BURST;
use super::{AM_HEADER, PURE_GRANT, QueueConfig, Resources, Transport};
use crate::ring::{CompletionRing, SharedReceiveRing};

/// A message with flow-control bits.
pub struct Packet<'a> {
    /// Its completion.
    pub cqe: &'a Cqe64,
    /// The bits, without the message's id.
    pub bits: u8,
    /// What follows the header.
    pub payload: &'a [u8],
}

pub(super) struct Receiver {
    pub(super) cq: CompletionRing,
    srq: SharedReceiveRing,
    max_payload: usize,
    pub(super) pool: RecvPool,
}

impl Receiver {
    /// # Safety
    /// The receive queues of `resources` must be new, and have no other receiver.
    pub(super) unsafe fn new(
        resources: &Resources,
        config: &QueueConfig,
    ) -> Result<Receiver, SetupError> {
        let (depth, size) = (config.recv_queue_len, config.segment_size);
        let domain = resources.port.device().domain();
        let pool = RecvPool::new(domain, depth as u32 + 1, config.max_kept as u32, size)?;
        // SAFETY: the caller's promise, and the pool has a buffer for each entry in use.
        let (cq, srq) = unsafe {
            let srq =
                SharedReceiveRing::new(resources.srq.clone(), pool.arena(), size as u32, depth);
            (CompletionRing::new(resources.recv_cq.clone()), srq)
        };
        Ok(Receiver {
            cq,
            srq,
            max_payload: size - AM_HEADER,
            pool,
        })
    }

    /// Delivers a burst of messages, and returns how many CQEs that took.
    #[inline(always)]
    pub(super) fn poll<T: Transport>(&mut self, tx: &mut T, handler: &mut impl Handler) -> usize {
        let receiver = Finally(self, |receiver: &mut Receiver| {
            // In this order, or a message could find the CQ full.
            receiver.cq.publish();
            receiver.srq.publish();
        });
        let Receiver {
            cq,
            srq,
            pool,
            max_payload,
        } = &mut *receiver.0;
        let mut count = 0;
        while count < BURST
            && let Some(cqe) = cq.pop()
        {
            count += 1;
            // SAFETY: every CQE here names an entry of this SRQ, even a failed one.
            let address = unsafe { srq.recycle(cqe.wqe_counter) };
            let len = (cqe.byte_cnt.get() as usize).wrapping_sub(AM_HEADER);
            let (start, room, origin) = match cqe.scattered() {
                Some(bytes) => (bytes.as_ptr(), bytes.len() - AM_HEADER, Origin::Elsewhere),
                None => {
                    let start =
                        std::ptr::with_exposed_provenance(u64::from_be_bytes(*address) as usize);
                    (start, *max_payload, Origin::Posted(address))
                }
            };
            // A peer can also send fewer bytes than the header, or a write with an immediate.
            let is_send = matches!(
                cqe.opcode(),
                CqeOpcode::RESP_SEND | CqeOpcode::RESP_SEND_IMM
            );
            if !is_send || len > room {
                drop_packet(tx.resources(), &cqe);
                continue;
            }
            // SAFETY: the header and `len` more bytes lie in the CQE or in the entry's buffer, which
            // are ours until this burst is published.
            let ([tag, id], payload) = unsafe {
                let payload = NonNull::new_unchecked(start.add(AM_HEADER).cast_mut());
                (
                    start.cast::<[u8; AM_HEADER]>().read(),
                    NonNull::slice_from_raw_parts(payload, len),
                )
            };
            if u16::from_le_bytes([tag, id]) & u16::from_le_bytes([!0, PURE_GRANT]) != 0 {
                // SAFETY: as above.
                let payload = unsafe { payload.as_ref() };
                let packet = Packet {
                    cqe: &cqe,
                    bits: id & PURE_GRANT,
                    payload,
                };
                if !is_message_too(tx, tag, packet) {
                    continue;
                }
            }
            tx.resources().counters.am_received += 1;
            // SAFETY: as above; and `len` is at most a buffer's.
            handler.on_am(tx, unsafe {
                pool.message(AmId::from_low_bits(id), payload, origin)
            });
        }
        count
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
fn drop_packet(resources: &mut Resources, cqe: &Cqe64) {
    resources.counters.dropped += 1;
    let (qpn, len) = (cqe.qpn(), cqe.byte_cnt.get());
    tracing::debug!(qpn, opcode = %cqe.opcode(), len, "dropped a failed or malformed receive");
}

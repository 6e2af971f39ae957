//! Polling and arming a completion queue.

use std::ptr::NonNull;

use mlx5_abi::cqe::op_own;
use mlx5_abi::doorbell::{CQ_ARM_WORD, CQ_CONSUMER_WORD, UAR_CQ_DOORBELL};
use mlx5_abi::{CqArm, Cqe64, CqeOpcode, ErrorCqe, MASK_24, Syndrome};
use uct_api::Cause;

use super::{Record, TRACE, mmio};
use crate::Cq;

const FIELDS: usize = size_of::<Cqe64>();

/// Reads the CQEs of a completion queue, of 64 or 128 bytes each.
pub struct CompletionRing {
    /// The fields of the next CQE, which are its last 64 bytes.
    next: NonNull<Cqe64>,
    /// The owner bit that the adapter writes on this lap.
    phase: u8,
    consumed: u32,
    stride: usize,
    first: NonNull<Cqe64>,
    last: NonNull<Cqe64>,
    consumer_record: Record,
    arm_record: Record,
    cq: Cq,
}

// SAFETY: the ring belongs to no thread, and this is its only reader.
unsafe impl Send for CompletionRing {}

impl CompletionRing {
    /// # Safety
    /// No queue may have completed to `cq` yet, and nothing else may poll it.
    pub unsafe fn new(cq: Cq) -> CompletionRing {
        let memory = cq.memory();
        let stride = memory.cqe_size as usize;
        // SAFETY: these all lie in the memory that `cq` keeps mapped, which the adapter is not
        // writing yet.
        unsafe {
            let fields = |n: u32| {
                memory
                    .ring
                    .add((n as usize + 1) * stride - FIELDS)
                    .cast::<Cqe64>()
            };
            // With the other lap's owner bit in each, that bit alone tells a new CQE.
            for n in 0..memory.entries {
                (*fields(n).as_ptr()).op_own = CqeOpcode::INVALID.0 << 4 | op_own::OWNER;
            }
            CompletionRing {
                next: fields(0),
                phase: 0,
                consumed: 0,
                stride,
                first: fields(0),
                last: fields(memory.entries - 1),
                consumer_record: Record::new(memory.record.add(CQ_CONSUMER_WORD)),
                arm_record: Record::new(memory.record.add(CQ_ARM_WORD)),
                cq,
            }
        }
    }

    /// Whether there is a CQE to [`pop`](CompletionRing::pop).
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        // SAFETY: `next` is always a CQE of the ring. The adapter writes this byte last.
        let op_own = unsafe { (&raw const (*self.next.as_ptr()).op_own).read_volatile() };
        (op_own ^ self.phase) & op_own::OWNER == 0
    }

    /// Takes the next CQE. The adapter will not reuse it before [`publish`](CompletionRing::publish).
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Cqe<'_>> {
        if !self.is_ready() {
            return None;
        }
        mmio::order_loads();
        let cqe = Cqe {
            fields: self.next,
            _ring: std::marker::PhantomData,
        };
        if self.next == self.last {
            self.wrap();
        } else {
            // SAFETY: `next` is not the last CQE.
            self.next = unsafe { self.next.byte_add(self.stride) };
        }
        self.consumed = self.consumed.wrapping_add(1);
        if TRACE {
            let (qpn, index, len) = (cqe.qpn(), cqe.wqe_counter.get(), cqe.byte_cnt.get());
            tracing::trace!(qpn, index, opcode = %cqe.opcode(), len, "CQE");
        }
        Some(cqe)
    }

    #[cold]
    #[inline(always)]
    fn wrap(&mut self) {
        self.next = self.first;
        self.phase ^= op_own::OWNER;
    }

    /// Gives the CQEs taken so far back to the adapter. Call it once for each burst.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.consumer_record.release(self.consumed & MASK_24);
    }

    /// How many CQEs have been taken, wrapping.
    #[inline]
    pub fn consumed(&self) -> u32 {
        self.consumed
    }

    /// How many CQEs the ring holds.
    pub fn entries(&self) -> u32 {
        self.cq.memory().entries
    }

    /// Asks for an event at the next CQE, or at once if one came after the last taken. libmlx5 would
    /// arm with its own consumer index, which never moves. Drain the channel first: the adapter
    /// ignores a request that repeats the sequence number of its last event.
    pub fn arm(&mut self, solicited_only: bool) {
        let memory = self.cq.memory();
        let request = CqArm::new(self.cq.events(), self.consumed, solicited_only);
        self.arm_record.publish(request.0);
        mmio::flush_stores();
        // SAFETY: `cq` keeps its UAR page mapped, and the CQ doorbell lies in it.
        unsafe {
            let register = memory.uar.as_ptr().add(UAR_CQ_DOORBELL);
            mmio::write_doorbell(register, request.doorbell(memory.number).to_be());
        }
        mmio::flush_stores();
    }
}

/// A CQE that software owns. It dereferences to its fields.
#[derive(Clone, Copy)]
pub struct Cqe<'a> {
    // A pointer, since scattered data may lie in front of the fields.
    fields: NonNull<Cqe64>,
    _ring: std::marker::PhantomData<&'a Cqe64>,
}

impl<'a> Cqe<'a> {
    /// The 32 or 64 bytes that start with the payload, if the adapter put that in the CQE.
    #[inline(always)]
    pub fn scattered(self) -> Option<&'a [u8]> {
        let start = self.fields.as_ptr().cast::<u8>();
        // SAFETY: both lie in this CQE: the adapter scatters 64 bytes only to a CQE of 128.
        unsafe {
            if self.op_own & op_own::INLINE_SCATTER_32 != 0 {
                Some(std::slice::from_raw_parts(start, 32))
            } else if self.op_own & op_own::INLINE_SCATTER_64 != 0 {
                Some(std::slice::from_raw_parts(start.sub(FIELDS), FIELDS))
            } else {
                None
            }
        }
    }
}

impl std::ops::Deref for Cqe<'_> {
    type Target = Cqe64;

    #[inline(always)]
    fn deref(&self) -> &Cqe64 {
        // SAFETY: the CQE is ours until it is published, which the borrow of its ring prevents.
        unsafe { self.fields.as_ref() }
    }
}

/// What an error CQE of a send queue means, and its details in words. There is no cause for a
/// flush, which only follows from an earlier error.
#[cold]
pub fn describe_error(error: &ErrorCqe) -> (Option<Cause>, String) {
    let cause = match error.syndrome {
        Syndrome::FLUSHED => None,
        Syndrome::RETRY_EXCEEDED => Some(Cause::PeerUnreachable),
        Syndrome::RNR_RETRY_EXCEEDED => Some(Cause::ReceiverNotReady),
        Syndrome::REMOTE_ACCESS => Some(Cause::RemoteAccess),
        Syndrome::REMOTE_INVALID_REQUEST | Syndrome::REMOTE_OP | Syndrome::REMOTE_ABORTED => {
            Some(Cause::RemoteRejected)
        }
        Syndrome::LOCAL_PROTECTION | Syndrome::LOCAL_ACCESS => Some(Cause::LocalAccess),
        _ => Some(Cause::Adapter),
    };
    let detail = format!(
        "{} on QP {:#x}: {}, syndrome {:#04x}, vendor syndrome {:#04x}",
        error.wqe_opcode(),
        error.qpn(),
        error.syndrome,
        error.syndrome.0,
        error.vendor_syndrome,
    );
    (cause, detail)
}

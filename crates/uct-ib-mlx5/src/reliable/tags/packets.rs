//! Multi-packet receive: each packet of a message that matched nothing takes a buffer of its own.

use mlx5_abi::cqe::packet_flags::{FILLER, FIRST, LAST, LEN_MASK};
use mlx5_abi::{Cqe64, CqeOpcode, MASK_24};
use uct_api::transport::Parts;
use uct_api::{End, Part, SenderId, SetupError};

use super::MIN_RECEIVES;
use crate::reliable::receiver::Data;
use crate::reliable::{AM_HEADER, QueueConfig, Resources};
use crate::ring::{Cqe, PACKETS_PER_WQE, SharedReceiveRing};
use crate::{Path, Port};

impl QueueConfig {
    pub(in crate::reliable) fn buffers_per_receive(&self) -> usize {
        if self.multi_packet {
            PACKETS_PER_WQE
        } else {
            1
        }
    }

    /// With multi-packet receive, a buffer is a packet, and `recv_queue_len` counts their entries.
    pub(in crate::reliable) fn fitted_to_packets(
        &self,
        port: &Port,
        is_dc: bool,
    ) -> Result<QueueConfig, SetupError> {
        let mut fitted = self.clone();
        if !self.multi_packet {
            return Ok(fitted);
        }
        let conflict = if !self.tag_matching {
            Some("false, or tag_matching as well")
        } else if self.compress_receives {
            Some("false with compress_receives, since a compressed CQE names no buffer")
        } else if is_dc && (port.is_roce() || port.is_global()) {
            Some(
                "false for DC on RoCE or with global routing, where a CQE does not name its sender",
            )
        } else {
            None
        };
        if let Some(accepted) = conflict {
            return Err(SetupError::invalid_setting("multi_packet", true, accepted));
        }
        fitted.segment_size = port.mtu();
        fitted.recv_queue_len = (self.recv_queue_len / PACKETS_PER_WQE).max(MIN_RECEIVES);
        Ok(fitted)
    }
}

impl Resources {
    /// Refuses a path that would cut an active message into several packets.
    pub fn check_packets(&self, path: &Path) -> Result<(), SetupError> {
        let (ours, theirs) = (self.port.mtu(), path.mtu());
        if theirs == ours || !self.tags.as_ref().is_some_and(|tags| tags.multi_packet) {
            return Ok(());
        }
        Err(SetupError::Unreachable(format!(
            "{path}: its MTU is {theirs} and ours {ours}, and multi-packet receive needs one MTU; \
             set path_mtu to {theirs}"
        )))
    }
}

/// What took a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Piece {
    Whole,
    First,
    Later { is_last: bool },
    Filler,
}

impl Piece {
    pub(super) fn of(cqe: &Cqe64) -> Piece {
        let bits = cqe.byte_cnt.get();
        match (bits & FIRST != 0, bits & LAST != 0) {
            _ if cqe.is_error() => Piece::Whole,
            _ if bits & FILLER != 0 => Piece::Filler,
            (true, true) => Piece::Whole,
            (true, false) => Piece::First,
            (false, is_last) => Piece::Later { is_last },
        }
    }
}

/// Counts the buffer that `cqe` took, and recycles its entry with the last. Returns the packet,
/// which has a header unless it is a later one.
///
/// # Safety
/// The CQE must name a buffer of `srq`, which is multi-packet with `room` bytes in each.
pub(super) unsafe fn take<'a>(
    cqe: Cqe<'_>,
    (srq, room): (&'a mut SharedReceiveRing, usize),
    used: &mut [u8],
    recycled: &mut u16,
) -> Option<Data<'a>> {
    let count = &mut used[usize::from(cqe.wqe_counter.get()) % used.len()];
    *count = (*count + 1) % PACKETS_PER_WQE as u8;
    if *count == 0 {
        *recycled += 1;
        // SAFETY: the adapter has finished with every buffer of the entry.
        unsafe { srq.recycle(cqe.wqe_counter) };
    }
    let shortest = match Piece::of(&cqe) {
        Piece::Later { .. } => 0,
        _ => AM_HEADER,
    };
    let len = (cqe.byte_cnt.get() & LEN_MASK) as usize;
    if cqe.is_error() || !(shortest..=room).contains(&len) {
        return None;
    }
    // SAFETY: the caller's promise. Data inside the CQE overwrites the index, but then the buffer is
    // not used.
    let address = unsafe { srq.packet_buffer(cqe.wqe_counter, cqe.stride_index) };
    Data::of_packet(cqe, address, len)
}

/// On RC a QP has one sender. A DCT has many, which a LID and a DCI's number tell apart.
pub(super) fn source(cqe: &Cqe64, is_dc: bool) -> SenderId {
    SenderId::from_parts(match is_dc {
        true => u64::from(cqe.slid.get()) << 32 | u64::from(cqe.flags_rqpn.get() & MASK_24),
        false => cqe.qpn().into(),
    })
}

pub(super) fn part<'a>(cqe: &Cqe64, data: &'a [u8], is_dc: bool, is_last: bool) -> Part<'a> {
    let has_immediate = cqe.opcode() == CqeOpcode::RESP_SEND_IMM;
    let low_half = u32::from_ne_bytes(cqe.imm_inval_pkey.to_bytes());
    let end = is_last.then_some(End::from_parts(has_immediate.then_some(low_half)));
    Part::from_parts((source(cqe, is_dc), data, end))
}

//! Multi-packet receive: each packet takes one data segment of a WQE, and has its own CQE.
//!
//! It follows `uct_rc_mlx5_iface_tm_common_data` and `uct_rc_mlx5_iface_release_srq_seg` in UCX.

use mlx5_abi::cqe::packet_flags::{FILLER, FIRST, LAST};
use mlx5_abi::tag::{APP, Outcome};
use mlx5_abi::{CqeOpcode, Opcode, Syndrome};

use crate::Packet;
use crate::nic::cq::Completion;
use crate::nic::engine::Engine;
use crate::nic::recv::RecvWqe;
use crate::nic::target::{Nak, Target, arrival, count_unexpected, format_for};

/// The next stride, and the bytes that it holds.
fn take_stride(target: &mut Target, engine: &mut Engine) -> Option<(RecvWqe, u16, u32)> {
    loop {
        let (wqe, index) = match engine.strides(&target.source)?.next {
            Some(next) => next,
            None => (engine.take_receive(&mut target.source)?, 0),
        };
        let strides = engine.strides(&target.source)?;
        let (is_last, size) = (index + 1 == strides.count, strides.size);
        strides.next = (!is_last).then_some((wqe, index + 1));
        if !(is_last && engine.config.filler_cqes) {
            return Some((wqe, index, size));
        }
        let mut filler =
            Completion::new(target.owner, CqeOpcode::RESP_SEND, Opcode::NOP, wqe.counter);
        (filler.cqe.app, filler.cqe.byte_cnt) = (APP, FILLER.into());
        engine.report.stats.filler_cqes += 1;
        engine.complete(target.owner.cq, &mut filler);
    }
}

/// Places one packet of a message that no entry of the tag list has taken.
#[inline(never)]
pub(in crate::nic) fn take_packet(
    packet: Packet<'_>,
    outcome: Outcome,
    target: &mut Target,
    engine: &mut Engine,
) -> Result<(), Nak> {
    let (header, data) = (packet.header(), packet.payload());
    let (wqe, index, size) = take_stride(target, engine).ok_or(Nak::NotReady)?;
    let format = format_for(header, target, data.len());
    let segment = wqe.segments().nth(index.into()).into_iter();
    let placed = match format {
        _ if data.len() > size as usize => Err(Syndrome::LOCAL_LENGTH),
        Some(_) => Ok(()),
        None => engine.scatter(target.owner.qpn, wqe.pd, segment, 0, data),
    };
    if let Err(syndrome) = placed {
        engine.fail_receive(target.owner, wqe, syndrome, 0);
        return Err(Nak::Receive(syndrome));
    }
    let (is_first, is_last) = (header.op.is_first(), header.op.is_last());
    let flags = (u32::from(is_first) * FIRST) | (u32::from(is_last) * LAST);
    let count = flags | data.len() as u32;
    let mut completion = arrival(header, target, wqe.counter, count, engine);
    let cqe = &mut completion.cqe;
    (cqe.app, cqe.app_op, cqe.stride_index) = (APP, outcome.0, index.into());
    if is_first {
        count_unexpected(Some(outcome), 1, target, engine);
        engine.report.stats.tags_unexpected += u64::from(outcome == Outcome::UNEXPECTED);
    }
    engine.report.stats.later_strides += u64::from(!is_first);
    if let Some(format) = format {
        completion.scatter(format, data);
    }
    engine.complete(target.owner.cq, &mut completion);
    Ok(())
}

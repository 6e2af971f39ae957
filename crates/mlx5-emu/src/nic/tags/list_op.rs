//! The WQEs that append to a tag list, remove from it or synchronise it.

use mlx5_abi::tag::{APP, ListCqe, ListOp, ListSeg, Outcome};
use mlx5_abi::wqe::INVALID_LKEY;
use mlx5_abi::{CqeOpcode, Opcode};
use zerocopy::IntoBytes;

use crate::nic::cq::{Completion, Owner};
use crate::nic::engine::Engine;
use crate::nic::recv::RecvSource;
use crate::nic::wqe::{WqeError, list_segments};
use crate::{QpAttr, Receives};

/// Carries out a decoded operation on the list.
#[cold]
pub(in crate::nic) fn run(
    owner: Owner,
    attr: &QpAttr,
    (index, bytes): (u16, &[u8]),
    engine: &mut Engine,
) -> Result<(), WqeError> {
    let list = match attr.receives {
        Receives::Shared(srqn) => engine.tag_list(&RecvSource::Shared(srqn)),
        _ => None,
    };
    let (list, (seg, data)) = (list.zip(list_segments(bytes)))
        .ok_or(WqeError::Malformed("its QP is on no tag-matching SRQ"))?;
    let buffer = Some(data).filter(|data| data.lkey != INVALID_LKEY);
    let done = list.apply(&seg, buffer).map_err(WqeError::Malformed)?;
    let (cq, is_held) = (list.attr.cq, list.is_out_of_sync());
    let result = ListCqe {
        success: if done { ListCqe::SUCCESS } else { 0 }.into(),
        unexpected: list.unexpected().into(),
    };
    let stats = &mut engine.report.stats;
    let outcome = match seg.op {
        ListOp::APPEND => {
            stats.tags_held += u64::from(is_held);
            Outcome::APPEND
        }
        ListOp::REMOVE => {
            stats.tags_removed += u64::from(done);
            Outcome::REMOVE
        }
        _ => Outcome::SYNC,
    };
    if seg.flags & ListSeg::WANTS_CQE != 0 {
        let mut completion =
            Completion::new(owner, CqeOpcode::NO_PACKET, Opcode::TAG_MATCHING, index);
        (completion.cqe.app, completion.cqe.app_op) = (APP, outcome.0);
        _ = result.write_to_prefix(completion.cqe.as_mut_bytes());
        engine.complete(cq, &mut completion);
    }
    Ok(())
}

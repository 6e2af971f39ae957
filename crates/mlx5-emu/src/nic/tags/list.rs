//! The list, and the WQEs that change it.

use mlx5_abi::tag::{APP, ListCqe, ListOp, ListSeg, Outcome};
use mlx5_abi::wqe::{INVALID_LKEY, SEG_SIZE};
use mlx5_abi::{CqeOpcode, CtrlSeg, DataSeg, Opcode};
use zerocopy::{FromBytes, IntoBytes};

use super::{DcReads, TagListAttr};
use crate::nic::cq::{Completion, Owner};
use crate::nic::engine::Engine;
use crate::nic::recv::Source;
use crate::nic::wqe::Flaw;
use crate::{QpAttr, Receives};

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub index: u16,
    tag: u64,
    mask: u64,
    pub buffer: Option<DataSeg>,
}

pub(in crate::nic) struct TagList {
    pub attr: TagListAttr,
    pub dc_reads: Option<DcReads>,
    entries: Vec<Entry>,
    /// How many entries may match. Software added the rest without knowing of every unexpected
    /// message, one of which may be theirs.
    active: usize,
    /// The index of the next entry.
    tail: u16,
    unexpected: u16,
    seen_by_software: u16,
}

impl TagList {
    pub fn new(attr: TagListAttr) -> Self {
        Self {
            attr,
            dc_reads: None,
            entries: Vec::new(),
            active: 0,
            tail: 0,
            unexpected: 0,
            seen_by_software: 0,
        }
    }

    /// Takes the oldest entry that matches.
    pub(super) fn take(&mut self, tag: [u8; 8]) -> Option<Entry> {
        let matches = |entry: &Entry| (entry.tag ^ u64::from_ne_bytes(tag)) & entry.mask == 0;
        let position = self.entries[..self.active].iter().position(matches)?;
        self.active -= 1;
        Some(self.entries.remove(position))
    }

    /// Counts a message when it starts to arrive, and takes that back if it never completes.
    pub fn count_unexpected(&mut self, change: i16) {
        self.unexpected = self.unexpected.wrapping_add_signed(change);
    }

    fn position(&self, index: u16) -> Option<usize> {
        self.entries.iter().position(|entry| entry.index == index)
    }

    /// Returns whether the operation had its effect.
    fn apply(&mut self, seg: &ListSeg, buffer: Option<DataSeg>) -> Result<bool, &'static str> {
        let index = seg.index.get();
        if seg.op != ListOp::SYNC && u32::from(index) >> self.attr.log_size != 0 {
            return Err("its index is outside the tag list");
        }
        let mut done = true;
        if seg.op == ListOp::APPEND {
            if index == self.tail || self.position(index).is_some() {
                return Err("the entry that it names as the next is in use");
            }
            self.entries.push(Entry {
                index: std::mem::replace(&mut self.tail, index),
                tag: u64::from_ne_bytes(seg.tag),
                mask: u64::from_ne_bytes(seg.mask),
                buffer,
            });
        } else if seg.op == ListOp::REMOVE {
            let position = self.position(index);
            if let Some(position) = position {
                self.entries.remove(position);
                self.active -= usize::from(position < self.active);
            }
            done = position.is_some();
        }
        if seg.flags & ListSeg::HAS_COUNT != 0 {
            self.seen_by_software = seg.unexpected.get();
        }
        if self.seen_by_software == self.unexpected {
            self.active = self.entries.len();
        }
        Ok(done)
    }
}

fn segments(bytes: &[u8]) -> Option<(ListSeg, DataSeg)> {
    let (seg, rest) = ListSeg::read_from_prefix(bytes.get(SEG_SIZE..)?).ok()?;
    Some((seg, DataSeg::read_from_prefix(rest).ok()?.0))
}

pub(in crate::nic) fn check(ctrl: &CtrlSeg, bytes: &[u8]) -> Result<(), Flaw> {
    match segments(bytes).map(|(seg, data)| (seg.op, ctrl.ds(), data)) {
        Some((ListOp::APPEND, 4, data)) if data.byte_count == 0 && data.lkey != INVALID_LKEY => {
            Err(Flaw::ZeroByteCount)
        }
        Some((ListOp::APPEND, 4, _) | (ListOp::REMOVE | ListOp::SYNC, 3, _)) => Ok(()),
        _ => Err(Flaw::Malformed(
            "it must append one buffer to a tag list, remove one, or do nothing",
        )),
    }
}

/// Carries out a WQE that has passed [`check`].
#[cold]
pub(in crate::nic) fn run(
    owner: Owner,
    attr: &QpAttr,
    (index, bytes): (u16, &[u8]),
    engine: &mut Engine,
) -> Result<(), Flaw> {
    let list = match attr.receives {
        Receives::Shared(srqn) => engine.tag_list(&Source::Shared(srqn)),
        _ => None,
    };
    let (list, (seg, data)) =
        (list.zip(segments(bytes))).ok_or(Flaw::Malformed("its QP is on no tag-matching SRQ"))?;
    let buffer = Some(data).filter(|data| data.lkey != INVALID_LKEY);
    let done = list.apply(&seg, buffer).map_err(Flaw::Malformed)?;
    let (cq, is_held) = (list.attr.cq, list.active < list.entries.len());
    let result = ListCqe {
        success: if done { ListCqe::SUCCESS } else { 0 }.into(),
        unexpected: list.unexpected.into(),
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

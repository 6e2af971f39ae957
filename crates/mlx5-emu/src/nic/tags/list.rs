//! The list of tagged buffers.
//!
//! Software may post a tag while a message for it is already on its way up as unexpected. So the
//! adapter counts unexpected messages, software reports how many it has seen, and new entries cannot
//! match until the two counts agree.

use mlx5_abi::DataSeg;
use mlx5_abi::tag::{ListOp, ListSeg};

use crate::{DcReads, TagListAttr};

#[derive(Clone, Copy)]
pub(super) struct TagEntry {
    pub index: u16,
    tag: u64,
    mask: u64,
    pub buffer: Option<DataSeg>,
}

pub(in crate::nic) struct TagList {
    pub attr: TagListAttr,
    pub dc_reads: Option<DcReads>,
    entries: Vec<TagEntry>,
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
    pub(super) fn take(&mut self, tag: [u8; 8]) -> Option<TagEntry> {
        let matches = |entry: &TagEntry| (entry.tag ^ u64::from_ne_bytes(tag)) & entry.mask == 0;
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
    pub(super) fn apply(
        &mut self,
        seg: &ListSeg,
        buffer: Option<DataSeg>,
    ) -> Result<bool, &'static str> {
        let index = seg.index.get();
        if seg.op != ListOp::SYNC && u32::from(index) >> self.attr.log_size != 0 {
            return Err("its index is outside the tag list");
        }
        let mut done = true;
        if seg.op == ListOp::APPEND {
            if index == self.tail || self.position(index).is_some() {
                return Err("the entry that it names as the next is in use");
            }
            self.entries.push(TagEntry {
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

    /// The unexpected messages so far, modulo 2^16.
    pub(super) fn unexpected(&self) -> u16 {
        self.unexpected
    }

    /// Whether some entries cannot match until software has seen every unexpected message.
    pub(super) fn is_out_of_sync(&self) -> bool {
        self.active < self.entries.len()
    }
}

//! An entry of a tag list, from its match until its last CQE.

use mlx5_abi::cqe::op_own;
use mlx5_abi::tag::{APP, Outcome, TagHeader};
use mlx5_abi::{CqeOpcode, DataSeg, Opcode, Syndrome};
use zerocopy::IntoBytes;

use super::list::TagEntry;
use crate::nic::cq::{Completion, Owner};
use crate::nic::engine::Engine;

/// An entry that a message has taken.
#[derive(Clone, Copy)]
pub(in crate::nic) struct Match {
    owner: Owner,
    index: u16,
    pub(super) header: TagHeader,
    pub(super) buffer: Option<DataSeg>,
    received: u32,
}

impl Match {
    pub(super) fn new(owner: Owner, entry: TagEntry, header: TagHeader) -> Self {
        Self {
            owner,
            index: entry.index,
            header,
            buffer: entry.buffer,
            received: 0,
        }
    }

    /// The bytes placed so far.
    pub(super) fn received(&self) -> u32 {
        self.received
    }

    pub(super) fn room(&self) -> usize {
        self.buffer.map_or(0, |seg| seg.effective_len() as usize)
    }

    pub(super) fn place(
        &mut self,
        data: &[u8],
        pd: u32,
        engine: &mut Engine,
    ) -> Result<(), Syndrome> {
        let (list, offset) = (self.buffer.into_iter(), self.received.into());
        self.received += data.len() as u32;
        engine.scatter(self.owner.qpn, pd, list, offset, data)
    }

    /// Writes the CQE that says that the entry is consumed, ahead of its data.
    pub(super) fn announce(&self, engine: &mut Engine) {
        let mut completion = Completion::new(self.owner, CqeOpcode::NO_PACKET, Opcode::NOP, 0);
        _ = self.header.write_to_prefix(completion.cqe.as_mut_bytes());
        self.report(Outcome::CONSUMED, completion, engine);
    }

    /// Writes the CQE that says that `len` bytes were read, or that the data will not come.
    pub fn end(&self, len: Option<u32>, engine: &mut Engine) {
        let mut completion = Completion::new(self.owner, CqeOpcode::RESP_SEND, Opcode::NOP, 0);
        completion.cqe.byte_cnt = len.unwrap_or(0).into();
        completion.cqe.op_own |= op_own::SOLICITED;
        let outcome = len.map_or(Outcome::CANCELED, |_| Outcome::EXPECTED);
        self.report(outcome, completion, engine);
    }

    pub(super) fn report(&self, outcome: Outcome, mut completion: Completion, engine: &mut Engine) {
        let cqe = &mut completion.cqe;
        (cqe.app, cqe.app_op, cqe.app_info) = (APP, outcome.0, self.index.into());
        engine.complete(self.owner.cq, &mut completion);
    }
}

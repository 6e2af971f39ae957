//! What becomes of a message that comes to a tag-matching queue.

use mlx5_abi::cqe::op_own;
use mlx5_abi::tag::{APP, Outcome, Protocol, TagHeader};
use mlx5_abi::{CqeOpcode, DataSeg, Opcode, Syndrome};
use zerocopy::{FromBytes, IntoBytes};

use super::Pull;
use crate::nic::cq::{Completion, Owner};
use crate::nic::engine::Engine;
use crate::nic::responder::{Refusal, Target, arrival};
use crate::{Packet, Scatter};

pub(in crate::nic) enum Sorted {
    /// It needs a receive WQE, whose CQE has this outcome.
    Plain(Outcome),
    /// It took an entry, which waits for more packets if there are any.
    Matched(Option<Match>),
}

/// An entry that a message has taken.
#[derive(Clone, Copy)]
pub(in crate::nic) struct Match {
    owner: Owner,
    index: u16,
    pub(super) header: TagHeader,
    pub(super) buffer: Option<DataSeg>,
    received: u32,
}

/// Takes the first packet of a send.
#[inline(never)]
pub(in crate::nic) fn sort(
    packet: Packet<'_>,
    target: &mut Target,
    engine: &mut Engine,
) -> Result<Sorted, Refusal> {
    let tagged = TagHeader::read_from_prefix(packet.payload()).ok();
    let Some((header, data)) = tagged
        .filter(|(header, _)| matches!(header.protocol, Protocol::EAGER | Protocol::RENDEZVOUS))
    else {
        return Ok(Sorted::Plain(Outcome::NO_TAG));
    };
    let list = engine.tag_list(&target.source);
    let Some(entry) = list.and_then(|list| list.take(header.tag)) else {
        return Ok(Sorted::Plain(Outcome::UNEXPECTED));
    };
    engine.report.stats.tags_matched += 1;
    let taken = Match {
        owner: target.owner,
        index: entry.index,
        header,
        buffer: entry.buffer,
        received: 0,
    };
    let is_whole = packet.header().op.is_last();
    if header.protocol == Protocol::RENDEZVOUS && is_whole {
        taken.rendezvous(packet, target, engine)?;
    } else if is_whole && data.len() <= taken.room() {
        taken.deliver_whole(Outcome::CONSUMED_WHOLE, packet, data, target, engine)?;
    } else {
        taken.announce(engine);
        return taken
            .fill(packet, data, target, engine)
            .map(Sorted::Matched);
    }
    Ok(Sorted::Matched(None))
}

impl Match {
    pub(super) fn room(&self) -> usize {
        self.buffer.map_or(0, |seg| seg.effective_len() as usize)
    }

    fn rendezvous(
        self,
        packet: Packet<'_>,
        target: &mut Target,
        engine: &mut Engine,
    ) -> Result<(), Refusal> {
        if let Some(pull) = Pull::new(self, packet, target, engine) {
            self.announce(engine);
            target.pulls.push(pull);
            return Ok(());
        }
        let request = packet.payload();
        let headers = &request[..request.len().min(self.room())];
        self.deliver_whole(
            Outcome::CONSUMED_WHOLE_NOT_READ,
            packet,
            headers,
            target,
            engine,
        )
    }

    fn deliver_whole(
        mut self,
        outcome: Outcome,
        packet: Packet<'_>,
        data: &[u8],
        target: &Target,
        engine: &mut Engine,
    ) -> Result<(), Refusal> {
        let mut completion = arrival(packet.header(), target, 0, data.len() as u32, engine);
        // The 32-byte format would overwrite the header.
        if target.scatter == Scatter::UpTo64 && (1..=64).contains(&data.len()) {
            completion.scatter(op_own::INLINE_SCATTER_64, data);
        } else if let Err(syndrome) = self.place(data, target, engine) {
            self.announce(engine);
            self.end(None, engine);
            return Err(Refusal::Receive(syndrome));
        }
        _ = self.header.write_to_prefix(completion.cqe.as_mut_bytes());
        self.report(outcome, completion, engine);
        Ok(())
    }

    /// Takes the part of an eager message that `packet` has; returns the entry if more is to come.
    pub fn fill(
        mut self,
        packet: Packet<'_>,
        data: &[u8],
        target: &Target,
        engine: &mut Engine,
    ) -> Result<Option<Self>, Refusal> {
        if let Err(syndrome) = self.place(data, target, engine) {
            self.end(None, engine);
            return Err(Refusal::Receive(syndrome));
        }
        if !packet.header().op.is_last() {
            return Ok(Some(self));
        }
        let completion = arrival(packet.header(), target, 0, self.received, engine);
        self.report(Outcome::EXPECTED, completion, engine);
        Ok(None)
    }

    fn place(&mut self, data: &[u8], target: &Target, engine: &mut Engine) -> Result<(), Syndrome> {
        let (list, offset) = (self.buffer.into_iter(), self.received.into());
        self.received += data.len() as u32;
        engine.scatter(self.owner.qpn, target.pd, list, offset, data)
    }

    fn announce(&self, engine: &mut Engine) {
        let mut completion = Completion::new(self.owner, CqeOpcode::NO_PACKET, Opcode::NOP, 0);
        _ = self.header.write_to_prefix(completion.cqe.as_mut_bytes());
        self.report(Outcome::CONSUMED, completion, engine);
    }

    /// Says that `len` bytes were read into the buffer, or that the data will not come.
    pub fn end(&self, len: Option<u32>, engine: &mut Engine) {
        let mut completion = Completion::new(self.owner, CqeOpcode::RESP_SEND, Opcode::NOP, 0);
        completion.cqe.byte_cnt = len.unwrap_or(0).into();
        completion.cqe.op_own |= op_own::SOLICITED;
        let outcome = len.map_or(Outcome::CANCELED, |_| Outcome::EXPECTED);
        self.report(outcome, completion, engine);
    }

    fn report(&self, outcome: Outcome, mut completion: Completion, engine: &mut Engine) {
        let cqe = &mut completion.cqe;
        (cqe.app, cqe.app_op, cqe.app_info) = (APP, outcome.0, self.index.into());
        engine.complete(self.owner.cq, &mut completion);
    }
}

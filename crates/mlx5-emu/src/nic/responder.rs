//! The receiving half of a connection: executes each request once and in order, and answers.
//!
//! A request's PSN, compared with the expected one, decides what happens:
//!
//! ```text
//! equal    execute it, then ACK, reply with data, or NAK
//! ahead    a packet was lost: send one sequence NAK and drop the rest
//! behind   a duplicate: ACK again, read again, or repeat an atomic's saved result
//! ```
//!
//! Between the packets of one message the responder holds its receive WQE, its tag entry or the rest
//! of its RDMA range. Whoever ends the connection must [`abandon`](Responder::abandon) that.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use mlx5_abi::tag::{APP, Outcome};
use mlx5_abi::{MASK_24, Syndrome};
use zerocopy::FromBytes;

use super::engine::Engine;
use super::keys::Span;
use super::out_of_order::OutOfOrderSend;
use super::recv::RecvWqe;
use super::tags::{self, Lookup, Match};
use super::target::{Nak, Target, arrival, count_unexpected, format_for};
use crate::packet::{AtomicOperands, Header, Op, Transport, aeth, flags};
use crate::{Access, DropReason, Packet, Path};

/// A message of which only a part has arrived.
enum Partial {
    Send {
        wqe: RecvWqe,
        received: u32,
        outcome: Option<Outcome>,
    },
    Tagged(Match),
    /// A send to a multi-packet receive queue, which holds no WQE between packets.
    Strided(Outcome),
    Write {
        rest: Span,
        total: u32,
    },
}

#[derive(Default)]
pub(super) struct Responder {
    expected: u32,
    /// What every response has in common.
    template: Header,
    messages: u32,
    /// Whether the current gap has had its NAK. Later packets past the gap get no answer.
    nak_sent: bool,
    partial: Option<Partial>,
    out_of_order: OutOfOrderSend,
    /// The PSN and result of the latest atomics, which must not run twice.
    atomics: VecDeque<(u32, u64)>,
}

impl Responder {
    /// Starts a new connection. Any message in progress must have been abandoned.
    pub fn restart(&mut self, expected: u32, template: Header) {
        (self.expected, self.template, self.messages, self.nak_sent) =
            (expected, template, 0, false);
        self.atomics.clear();
    }

    /// The PSN of the next request.
    pub fn expected(&self) -> u32 {
        self.expected
    }

    /// The number of the DC connection that it serves.
    pub fn session(&self) -> u64 {
        self.template.session.get()
    }

    /// Answers with what the port's tables now hold in these rows.
    pub fn follow_port(&mut self, pkey_index: u16, path: Option<&Path>, engine: &Engine) {
        engine.stamp_source(&mut self.template, pkey_index, path);
    }

    pub fn holds_receive(&self) -> bool {
        matches!(
            self.partial,
            Some(Partial::Send { .. } | Partial::Tagged(_))
        ) || self.out_of_order.holds_receive()
    }

    /// Gives up the messages in progress, and returns their receive WQEs.
    pub fn abandon(&mut self, target: &Target, engine: &mut Engine) -> [Option<RecvWqe>; 2] {
        [
            self.end_partial(target, engine),
            self.out_of_order.give_up(target, engine),
        ]
    }

    fn end_partial(&mut self, target: &Target, engine: &mut Engine) -> Option<RecvWqe> {
        match self.partial.take()? {
            Partial::Send { wqe, outcome, .. } => {
                engine.set_filling(&target.source, wqe, false);
                count_unexpected(outcome, -1, target, engine);
                return Some(wqe);
            }
            Partial::Tagged(taken) => taken.end(None, engine),
            Partial::Strided(_) | Partial::Write { .. } => {}
        }
        None
    }

    /// Takes a request packet. An error means that a NAK was sent and the connection must end.
    #[inline]
    pub fn on_request(
        &mut self,
        packet: Packet<'_>,
        target: &mut Target,
        engine: &mut Engine,
    ) -> Result<(), Nak> {
        let header = packet.header();
        match header.psn.get().wrapping_sub(self.expected) & MASK_24 {
            0 => return self.on_expected(packet, target, engine),
            1..0x80_0000 => self.on_out_of_order(packet, target, engine),
            _ => self.on_duplicate(header, target, engine),
        }
        Ok(())
    }

    #[inline]
    fn on_expected(
        &mut self,
        packet: Packet<'_>,
        target: &mut Target,
        engine: &mut Engine,
    ) -> Result<(), Nak> {
        let header = packet.header();
        match self.execute(packet, target, engine) {
            Ok(packets) => {
                self.expected = (self.expected + packets) & MASK_24;
                self.messages += u32::from(header.op.is_last());
                self.messages &= MASK_24;
                self.nak_sent = false;
                self.acknowledge(header, engine);
                Ok(())
            }
            Err(mut nak) => {
                if nak == Nak::NotReady && engine.srq_has_failed(&target.source) {
                    nak = Nak::SrqFailed;
                }
                self.refuse(nak, target, engine);
                if nak == Nak::NotReady {
                    Ok(())
                } else {
                    Err(nak)
                }
            }
        }
    }

    /// Answers the expected request with a NAK.
    pub fn refuse(&mut self, nak: Nak, target: &Target, engine: &mut Engine) {
        engine.report.stats.rnr_naks += u64::from(nak == Nak::NotReady);
        self.nak_sent = true;
        engine.send(
            &self.response(Op::Ack, self.expected, nak.syndrome(target)),
            &[],
        );
    }

    #[inline]
    fn response(&self, op: Op, psn: u32, syndrome: u8) -> Header {
        Header {
            op,
            psn: (psn & MASK_24).into(),
            syndrome,
            sequence: self.messages.into(),
            ..self.template
        }
    }

    #[inline]
    fn acknowledge(&self, request: &Header, engine: &mut Engine) {
        if request.flags & flags::ACK_REQUEST != 0
            && (request.op.is_send() || request.op.is_write())
        {
            engine.send(
                &self.response(Op::Ack, self.expected.wrapping_sub(1), aeth::ACK),
                &[],
            );
        }
    }

    fn on_out_of_order(&mut self, packet: Packet<'_>, target: &mut Target, engine: &mut Engine) {
        let header = packet.header();
        let op = header.op;
        if target.options.out_of_order_sends && matches!(op, Op::SendOnly | Op::SendOnlyImm) {
            self.out_of_order.place(packet, target, engine);
        }
        if target
            .options
            .out_of_order
            .unwrap_or(engine.config.out_of_order_writes)
            && header.op == Op::WriteOnly
            && target.access.contains(Access::REMOTE_WRITE)
            && engine.keys.admits(header.rkey.get(), target.owner.qpn)
        {
            engine.report.stats.out_of_order_writes += 1;
            // If the key is wrong, the request is refused when it comes again in order.
            _ = engine.keys.write(
                target.pd,
                header.rkey.get(),
                header.addr.get(),
                Access::REMOTE_WRITE,
                packet.payload(),
            );
        }
        if !std::mem::replace(&mut self.nak_sent, true) {
            engine.report.stats.sequence_naks += 1;
            engine.send(
                &self.response(Op::Ack, self.expected, aeth::NAK_SEQUENCE),
                &[],
            );
        }
    }

    fn on_duplicate(&mut self, header: &Header, target: &Target, engine: &mut Engine) {
        engine.report.stats.duplicates += 1;
        if header.op.is_send() || header.op.is_write() {
            self.acknowledge(header, engine);
        } else if header.op == Op::ReadRequest {
            // The key may be gone since the original was answered, which is no error of the peer's.
            _ = self.read(header, target, engine);
        } else if let Some(&(psn, old)) = self.atomics.iter().find(|(psn, _)| header.psn == *psn) {
            self.answer_atomic(psn, old, engine);
        } else {
            engine.report.stats.count_drop(DropReason::Stale);
        }
    }

    /// Returns how many PSNs the request takes.
    #[inline]
    fn execute(
        &mut self,
        packet: Packet<'_>,
        target: &mut Target,
        engine: &mut Engine,
    ) -> Result<u32, Nak> {
        let header = packet.header();
        let (op, len) = (header.op, packet.payload().len() as u32);
        let in_sequence = match self.partial {
            None => op.is_first(),
            Some(Partial::Write { .. }) => !op.is_first() && op.is_write(),
            Some(_) => !op.is_first() && op.is_send(),
        };
        if !in_sequence || len > target.mtu || !op.is_last() && len != path_mtu(header, target) {
            return Err(Nak::Invalid);
        }
        if op.invalidates() {
            check_invalidation(header, target, engine)?;
        }
        if op.is_send() {
            self.send(packet, target, engine).map(|()| 1)
        } else if op.is_write() {
            self.write(packet, target, engine).map(|()| 1)
        } else if header.reads_in_flight.get() > target.max_reads.into() {
            Err(Nak::Invalid)
        } else if op == Op::ReadRequest {
            self.read(header, target, engine)
        } else {
            self.atomic(packet, target, engine).map(|()| 1)
        }
    }

    #[inline]
    fn send(
        &mut self,
        packet: Packet<'_>,
        target: &mut Target,
        engine: &mut Engine,
    ) -> Result<(), Nak> {
        let (header, data) = (packet.header(), packet.payload());
        let (wqe, offset, outcome) = match self.partial {
            Some(Partial::Send {
                wqe,
                received,
                outcome,
            }) => (wqe, received, outcome),
            Some(Partial::Tagged(taken)) => {
                self.partial = None;
                self.partial =
                    tags::fill(taken, packet, data, target, engine)?.map(Partial::Tagged);
                return Ok(());
            }
            Some(Partial::Strided(outcome)) => return self.stride(packet, outcome, target, engine),
            _ => {
                let lookup = target
                    .matches_tags
                    .then(|| tags::look_up(packet, target, engine));
                let outcome = match lookup.transpose()? {
                    Some(Lookup::Matched(rest)) => {
                        self.partial = rest.map(Partial::Tagged);
                        return Ok(());
                    }
                    Some(Lookup::Unmatched(outcome))
                        if engine.strides(&target.source).is_some() =>
                    {
                        return self.stride(packet, outcome, target, engine);
                    }
                    Some(Lookup::Unmatched(outcome)) => Some(outcome),
                    None => None,
                };
                let wqe = self.out_of_order.receive(self.expected, target, engine);
                (wqe.ok_or(Nak::NotReady)?, 0, outcome)
            }
        };
        let received = offset.saturating_add(data.len() as u32);
        let format = format_for(header, target, received as usize);
        let placed = match format {
            Some(_)
                if wqe
                    .segments()
                    .map(|seg| u64::from(seg.effective_len()))
                    .sum::<u64>()
                    >= received.into() =>
            {
                Ok(())
            }
            Some(_) => Err(Syndrome::LOCAL_LENGTH),
            None => engine.scatter(
                target.owner.qpn,
                wqe.pd,
                wqe.segments(),
                offset.into(),
                data,
            ),
        };
        if placed.is_ok() && !header.op.is_last() {
            if offset == 0 {
                engine.set_filling(&target.source, wqe, true);
                count_unexpected(outcome, 1, target, engine);
            }
            self.partial = Some(Partial::Send {
                wqe,
                received,
                outcome,
            });
            return Ok(());
        }
        self.end_partial(target, engine);
        if let Err(syndrome) = placed {
            engine.fail_receive(target.owner, wqe, syndrome, 0);
            return Err(Nak::Receive(syndrome));
        }
        if header.op.invalidates() {
            engine.flush_relaxed_write();
            engine.keys.invalidate(u32::from_be_bytes(header.imm));
        }
        let mut completion = arrival(header, target, wqe.counter, received, engine);
        if let Some(Outcome(code)) = outcome {
            (completion.cqe.app, completion.cqe.app_op) = (APP, code);
            count_unexpected(outcome, 1, target, engine);
            engine.report.stats.tags_unexpected += u64::from(outcome == Some(Outcome::UNEXPECTED));
        }
        if let Some(format) = format {
            completion.scatter(format, data);
        }
        engine.complete(target.owner.cq, &mut completion);
        Ok(())
    }

    fn stride(
        &mut self,
        packet: Packet<'_>,
        outcome: Outcome,
        target: &mut Target,
        engine: &mut Engine,
    ) -> Result<(), Nak> {
        tags::take_packet(packet, outcome, target, engine)?;
        self.partial = (!packet.header().op.is_last()).then_some(Partial::Strided(outcome));
        Ok(())
    }

    fn write(
        &mut self,
        packet: Packet<'_>,
        target: &mut Target,
        engine: &mut Engine,
    ) -> Result<(), Nak> {
        let (header, data) = (packet.header(), packet.payload());
        let (span, total) = match self.partial {
            Some(Partial::Write { rest, total }) => (rest, total),
            _ => (
                authorize(header, Access::REMOTE_WRITE, target, engine)?,
                header.dma_len.get(),
            ),
        };
        let left = span
            .len
            .checked_sub(data.len() as u64)
            .filter(|&left| (left == 0) == header.op.is_last());
        let left = left.ok_or(Nak::Invalid)?;
        let wqe = match header.op.has_imm() {
            true if engine.strides(&target.source).is_some() => return Err(Nak::Invalid),
            true => {
                let wqe = self.out_of_order.receive(self.expected, target, engine);
                Some(wqe.ok_or(Nak::NotReady)?)
            }
            false => None,
        };
        if engine.write_for_peer(target.pd, span, data).is_err() {
            wqe.inspect(|&wqe| engine.fail_receive(target.owner, wqe, Syndrome::LOCAL_ACCESS, 0));
            return Err(Nak::Access);
        }
        let rest = Span {
            addr: span.addr.wrapping_add(data.len() as u64),
            len: left,
            ..span
        };
        self.partial = (left > 0).then_some(Partial::Write { rest, total });
        if let Some(wqe) = wqe {
            let mut completion = arrival(header, target, wqe.counter, total, engine);
            if target.matches_tags {
                (completion.cqe.app, completion.cqe.app_op) = (APP, Outcome::NO_TAG.0);
            }
            engine.complete(target.owner.cq, &mut completion);
        }
        Ok(())
    }

    fn read(&self, header: &Header, target: &Target, engine: &mut Engine) -> Result<u32, Nak> {
        let span = authorize(header, Access::REMOTE_READ, target, engine)?;
        let (len, mtu) = (header.dma_len.get(), path_mtu(header, target));
        let packets = len.div_ceil(mtu).max(1);
        for number in 0..packets {
            let op = match (number == 0, number + 1 == packets) {
                (true, true) => Op::ReadResponseOnly,
                (true, false) => Op::ReadResponseFirst,
                (false, false) => Op::ReadResponseMiddle,
                (false, true) => Op::ReadResponseLast,
            };
            let response = self.response(op, header.psn.get().wrapping_add(number), aeth::ACK);
            let (addr, size) = (
                span.addr.wrapping_add((number * mtu).into()),
                mtu.min(len - number * mtu),
            );
            engine
                .send_with(&response, size as usize, |keys, into| {
                    keys.read(target.pd, span.key, addr, Access::REMOTE_READ, into)
                })
                .map_err(|_| Nak::Access)?;
        }
        Ok(packets)
    }

    fn atomic(
        &mut self,
        packet: Packet<'_>,
        target: &Target,
        engine: &mut Engine,
    ) -> Result<(), Nak> {
        let header = packet.header();
        let operands =
            AtomicOperands::read_from_bytes(packet.payload()).map_err(|_| Nak::Invalid)?;
        let size = header.dma_len.get() as usize;
        if !matches!(size, 4 | 8) || !header.addr.get().is_multiple_of(size as u64) {
            return Err(Nak::Invalid);
        }
        let span = authorize(header, Access::REMOTE_ATOMIC, target, engine)?;
        let mut word = None;
        _ = engine
            .keys
            .resolve(target.pd, span, Access::REMOTE_ATOMIC, |_, region| {
                word = Some(region)
            });
        let word = word
            .filter(|word| word.len() == size && word.is_aligned(size))
            .ok_or(Nak::Invalid)?;
        let update = |old| apply(header.op, &operands, old);
        let (Ok(old) | Err(old)) = match size {
            4 => word
                .word32(0)
                .fetch_update(SeqCst, SeqCst, |old| {
                    update(old.into()).map(|new| new as u32)
                })
                .map(u64::from)
                .map_err(u64::from),
            _ => word.word64(0).fetch_update(SeqCst, SeqCst, update),
        };
        if self.atomics.len() >= target.max_reads.into() {
            self.atomics.pop_front();
        }
        self.atomics.push_back((self.expected, old));
        self.answer_atomic(self.expected, old, engine);
        Ok(())
    }

    fn answer_atomic(&self, psn: u32, old: u64, engine: &mut Engine) {
        engine.send(
            &Header {
                addr: old.into(),
                ..self.response(Op::AtomicAck, psn, aeth::ACK)
            },
            &[],
        );
    }
}

/// A DCT follows each initiator's MTU.
fn path_mtu(header: &Header, target: &Target) -> u32 {
    match header.transport {
        Transport::Dc => u32::from(header.mtu.get()).clamp(256, 4096),
        _ => target.mtu,
    }
}

/// Checks the key that the last packet of a send names.
#[cold]
fn check_invalidation(header: &Header, target: &Target, engine: &Engine) -> Result<(), Nak> {
    let (key, qpn) = (u32::from_be_bytes(header.imm), target.owner.qpn);
    if target.matches_tags {
        return Err(Nak::Invalid);
    }
    let allowed = engine.keys.peer_may_invalidate(target.pd, qpn, key);
    allowed.then_some(()).ok_or(Nak::Access)
}

/// Checks the whole of a request's range, so that a refused one touches nothing.
fn authorize(
    header: &Header,
    need: Access,
    target: &Target,
    engine: &mut Engine,
) -> Result<Span, Nak> {
    let span = Span {
        key: header.rkey.get(),
        addr: header.addr.get(),
        len: header.dma_len.get().into(),
    };
    if header.dma_len.get() > engine.config.limits.message_size {
        return Err(Nak::Invalid);
    }
    let allowed = target.access.contains(need)
        && (span.len == 0 || engine.keys.admits(span.key, target.owner.qpn))
        && engine
            .keys
            .resolve(target.pd, span, need, |_, _| {})
            .is_ok();
    if !allowed {
        return Err(Nak::Access);
    }
    if need != Access::REMOTE_WRITE {
        engine.flush_relaxed_write();
    }
    let ((is_indirect, traits), stats) = (engine.keys.traits(span.key), &mut engine.report.stats);
    stats.indirect_requests += u64::from(is_indirect);
    stats.relaxed_requests += u64::from(traits.contains(Access::RELAXED_ORDERING));
    stats.on_demand_requests += u64::from(traits.contains(Access::ON_DEMAND));
    Ok(span)
}

/// The new value of an atomic's target, if it changes.
fn apply(op: Op, operands: &AtomicOperands, old: u64) -> Option<u64> {
    let (value, compare) = (operands.swap_add.get(), operands.compare.get());
    if matches!(op, Op::FetchAdd | Op::MaskedFetchAdd) {
        // With the boundary bits cleared no carry gets past one; they are then added by themselves.
        let boundary = compare;
        return Some(
            (old & !boundary).wrapping_add(value & !boundary) ^ ((old ^ value) & boundary),
        );
    }
    let mask = operands.swap_mask.get();
    ((old ^ compare) & operands.compare_mask.get() == 0).then_some(old & !mask | value & mask)
}

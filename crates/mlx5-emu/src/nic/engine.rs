//! What all of an adapter's QPs share.

#![forbid(unsafe_code)]

use mlx5_abi::cqe::op_own;
use mlx5_abi::{CqeOpcode, DataSeg, Opcode, Syndrome};

use super::cq::{Completion, Cq, Owner};
use super::keys::{Keys, Span};
use super::recv::{RecvQueue, RecvWqe, Source};
use super::relaxed::LingeringWrite;
use super::report::Report;
use super::table::Table;
use crate::packet::{Header, PacketQueue};
use crate::trace::Record;
use crate::{Access, KeyFault, NicConfig, Violation};

/// No new request is sent while this many bytes wait in the outbox.
const OUTBOX_LIMIT: usize = 256 << 10;

pub(super) struct Engine {
    pub config: NicConfig,
    pub keys: Keys,
    pub cqs: Table<Cq>,
    pub srqs: Table<RecvQueue>,
    pub outbox: PacketQueue,
    pub report: Report,
    /// In nanoseconds, like every time inside the adapter.
    pub now: u64,
    /// Counts steps. Software may run between two.
    pub turn: u64,
    pub last_session: u64,
    pub lingering: Option<LingeringWrite>,
    /// Bytes of it in use.
    pub device_memory: u64,
    /// CQs that may have compressed completions to write.
    pub zipping: Vec<u32>,
}

impl Engine {
    /// Whether software holds still while the adapter runs.
    pub fn is_synchronous(&self) -> bool {
        self.config.doorbell_grace.is_zero()
    }

    pub fn is_congested(&self) -> bool {
        self.outbox.byte_len() >= OUTBOX_LIMIT
    }

    pub fn pkey(&self, index: u16) -> u16 {
        self.config
            .port
            .pkeys
            .get(usize::from(index))
            .copied()
            .unwrap_or(0)
    }

    /// Whether a packet of partition `theirs` may reach a QP with this P_Key index.
    pub fn admits(&self, index: u16, theirs: u16) -> bool {
        const FULL_MEMBER: u16 = 0x8000;
        let ours = self.pkey(index);
        (ours ^ theirs) & !FULL_MEMBER == 0
            && ours & !FULL_MEMBER != 0
            && (ours | theirs) & FULL_MEMBER != 0
    }

    /// Sends a packet whose payload `fill` provides, unless that fails.
    #[inline]
    pub fn send_with<E>(
        &mut self,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&Keys, &mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let filled = fill(&self.keys, self.outbox.begin(header, len));
        match filled {
            Ok(()) => self
                .report
                .stats
                .count_packet(header.transport, header.op, len),
            Err(_) => self.outbox.abandon(len),
        }
        filled
    }

    pub fn send(&mut self, header: &Header, payload: &[u8]) {
        self.outbox
            .begin(header, payload.len())
            .copy_from_slice(payload);
        self.report
            .stats
            .count_packet(header.transport, header.op, payload.len());
    }

    #[inline]
    pub fn complete(&mut self, cqn: u32, completion: &mut Completion) {
        self.settle_writes();
        // An error CQE has its syndromes in this place.
        if !completion.cqe.is_error() {
            completion.cqe.timestamp = self.now.into();
        }
        let stats = &mut self.report.stats;
        stats.cqes += 1;
        stats.error_cqes += u64::from(completion.cqe.is_error());
        stats.scattered_cqes += u64::from(completion.cqe.op_own & op_own::FORMAT_MASK != 0);
        self.report.trace(|| Record::Cqe {
            cqn,
            cqe: completion.cqe,
        });
        let turn = self.is_synchronous().then_some(self.turn);
        if let Some(cq) = self.cqs.get_mut(cqn) {
            cq.push(completion, turn, &mut self.report);
            if cq.attr.compress && !self.zipping.contains(&cqn) {
                self.zipping.push(cqn);
            }
        }
    }

    /// Writes the compressed completions that wait for more; returns whether any may have.
    #[inline]
    pub fn write_blocks(&mut self) -> bool {
        let any = !self.zipping.is_empty();
        while let Some(cqn) = self.zipping.pop() {
            if let Some(cq) = self.cqs.get_mut(cqn) {
                cq.write_block(&mut self.report);
            }
        }
        any
    }

    pub fn fail_receive(&mut self, owner: Owner, wqe: RecvWqe, syndrome: Syndrome, vendor: u8) {
        let completion = Completion::new(owner, CqeOpcode::RESP_ERR, Opcode::NOP, wqe.counter);
        self.complete(owner.cq, &mut completion.failed(syndrome, vendor));
    }

    #[inline]
    pub fn take_receive(&mut self, source: &mut Source) -> Option<RecvWqe> {
        match source {
            Source::None => None,
            Source::Own(queue) => queue.take(&mut self.report),
            Source::Shared(srqn) => self.srqs.get_mut(*srqn)?.take(&mut self.report),
        }
    }

    pub fn srq_has_failed(&self, source: &Source) -> bool {
        matches!(source, Source::Shared(srqn) if self.srqs.get(*srqn).is_some_and(RecvQueue::has_failed))
    }

    pub fn set_filling(&mut self, source: &Source, wqe: RecvWqe, filling: bool) {
        if let Source::Shared(srqn) = source
            && let Some(srq) = self.srqs.get_mut(*srqn)
        {
            srq.set_filling(wqe.counter, filling);
        }
    }

    /// Writes `bytes` into a scatter list, `offset` bytes in.
    pub fn scatter(
        &mut self,
        qpn: u32,
        pd: u32,
        list: impl Iterator<Item = DataSeg>,
        mut offset: u64,
        mut bytes: &[u8],
    ) -> Result<(), Syndrome> {
        for seg in list {
            if bytes.is_empty() {
                break;
            }
            let room = u64::from(seg.effective_len());
            if offset >= room {
                offset -= room;
                continue;
            }
            let (piece, rest) = bytes.split_at(bytes.len().min((room - offset) as usize));
            let (key, addr) = (seg.lkey.get(), seg.addr.get().wrapping_add(offset));
            if let Err(fault) = self.keys.write(pd, key, addr, Access::LOCAL_WRITE, piece) {
                return Err(self.key_violation(
                    qpn,
                    Span {
                        key,
                        addr,
                        len: piece.len() as u64,
                    },
                    fault,
                ));
            }
            (offset, bytes) = (0, rest);
        }
        if bytes.is_empty() {
            Ok(())
        } else {
            Err(Syndrome::LOCAL_LENGTH)
        }
    }

    pub fn key_violation(&mut self, qpn: u32, span: Span, fault: KeyFault) -> Syndrome {
        let Span { key, addr, len } = span;
        self.report.violation(Violation::DmaOutsideKey {
            qpn,
            key,
            addr,
            len,
            fault,
        });
        Syndrome::LOCAL_PROTECTION
    }
}

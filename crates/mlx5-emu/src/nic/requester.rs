//! The sending half of a QP: numbers WQEs and turns them into packets.
//!
//! What comes back is in [`super::acks`].

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use mlx5_abi::wqe::flags as wqe_flags;
use mlx5_abi::{AddressVector, MASK_24, Opcode, Syndrome};
use zerocopy::IntoBytes;

use super::engine::Engine;
use super::send_queue::{SendQueue, Wqe};
use super::tags::{self, Errand};
use super::wqe::{Flaw, Verb, address_vector};
use crate::packet::{Header, Op, Route, Transport, flags};
use crate::{LinkLayer, Path, PathOptions, QpAttr, QpKind};

/// Request packets that may be unacknowledged.
const WINDOW: u64 = 256;
/// A long message asks for an acknowledgement this often, so that the window keeps moving.
const ACK_INTERVAL: u64 = 32;
/// A long read is requested in parts of this many packets, which bounds one answer.
const READ_CHUNK: u64 = 32;
/// A Q_Key with this bit in a WQE stands for the QP's own.
const CONTROLLED_QKEY: u32 = 1 << 31;

/// What transitions set.
#[derive(Clone, Copy, Default)]
pub(super) struct Tuning {
    pub mtu: u32,
    pub pkey_index: u16,
    pub qkey: u32,
    pub ack_timeout: Option<u64>,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub max_reads: u8,
}

/// A connection, or on UD just the last destination.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Peer {
    av: AddressVector,
    stream: u16,
}

/// PSNs are counted here without wrapping; packets carry their low 24 bits.
pub(super) struct Requester {
    pub queue: SendQueue,
    pub attr: QpAttr,
    pub tuning: Tuning,
    pub options: PathOptions,
    /// What every request to the current peer has in common.
    pub template: Header,
    pub peer: Option<Peer>,
    /// The first PSN that is not acknowledged.
    pub acked: u64,
    /// The next PSN to send, which belongs to the WQE at `cursor`.
    pub next: u64,
    pub cursor: usize,
    /// The first PSN that has never been sent.
    pub sent: u64,
    /// The first PSN that no WQE has.
    pub assigned: u64,
    /// Where the reply to each read or atomic request in flight ends.
    pub reads: VecDeque<u64>,
    pub retries: u8,
    pub rnr_retries: u8,
    /// Whether it has gone back to `acked`, so that further signs of the same gap are old news.
    pub rewound: bool,
    pub ack_deadline: Option<u64>,
    pub resume_at: Option<u64>,
    pub errored_streams: Vec<u16>,
}

impl From<QpKind> for Transport {
    fn from(kind: QpKind) -> Self {
        match kind {
            QpKind::Rc => Self::Rc,
            QpKind::Ud => Self::Ud,
            QpKind::Dci => Self::Dc,
        }
    }
}

impl Requester {
    pub fn new(queue: SendQueue, attr: QpAttr) -> Self {
        let template = Header {
            transport: attr.kind.into(),
            src_qpn: queue.owner.qpn.into(),
            ..Header::default()
        };
        Self {
            queue,
            attr,
            tuning: Tuning::default(),
            options: PathOptions::default(),
            template,
            peer: None,
            acked: 0,
            next: 0,
            cursor: 0,
            sent: 0,
            assigned: 0,
            reads: VecDeque::new(),
            retries: 0,
            rnr_retries: 0,
            rewound: false,
            ack_deadline: None,
            resume_at: None,
            errored_streams: Vec::new(),
        }
    }

    /// Forgets all that is in flight, and goes on from `psn`.
    pub fn restart(&mut self, psn: u64) {
        (self.acked, self.next, self.sent, self.cursor) = (psn, psn, psn, 0);
        (self.retries, self.rnr_retries, self.rewound) = (0, 0, false);
        (self.ack_deadline, self.resume_at, self.peer) = (None, None, None);
        self.reads.clear();
    }

    /// Takes the WQEs up to the block counter `posted`.
    pub fn fetch(&mut self, posted: u16, flushing: bool, engine: &mut Engine) {
        while self.queue.fetched != posted {
            let mut wqe = self.queue.fetch(posted, &self.attr, flushing, engine);
            if self.errored_streams.contains(&self.stream(&wqe)) {
                wqe.fault = Some(Syndrome::FLUSHED);
            }
            self.enqueue(wqe);
        }
    }

    /// Takes a WQE of the adapter's own.
    pub fn run_errand(&mut self, bytes: &[u8], errand: Errand, engine: &Engine) {
        let wqe = self.queue.adopt(bytes, errand, &self.attr, engine);
        self.enqueue(wqe);
    }

    #[inline]
    fn enqueue(&mut self, mut wqe: Wqe) {
        wqe.first_psn = self.assigned;
        if wqe.layout.verb != Verb::Nop {
            let (len, mtu) = (wqe.layout.len, self.tuning.mtu.max(1));
            self.assigned += if len <= mtu {
                1
            } else {
                u64::from(len.div_ceil(mtu))
            };
        }
        wqe.end_psn = self.assigned;
        self.queue.wqes.push_back(wqe);
    }

    pub fn stream(&self, wqe: &Wqe) -> u16 {
        if self.attr.streams.log_concurrent > 0 {
            wqe.layout.ctrl.dci_stream_channel_id.get()
        } else {
            0
        }
    }

    /// The path in the latest WQE's address vector.
    pub fn peer_path(&self, link: LinkLayer) -> Option<Path> {
        self.peer.map(|peer| Path::from_av(&peer.av, link))
    }

    pub fn has_unsent(&self) -> bool {
        self.cursor < self.queue.wqes.len()
    }

    /// Sends what the window, the fences and the outbox allow. An error is the oldest WQE's.
    pub fn transmit(&mut self, engine: &mut Engine) -> Result<(), Syndrome> {
        self.retire(engine)?;
        self.template.pkey = engine.pkey(self.tuning.pkey_index).into();
        self.template.mtu = (self.tuning.mtu as u16).into();
        let mut last_packet = None;
        while let Some(&wqe) = self.queue.wqes.get(self.cursor) {
            if wqe.fault.is_some() || engine.is_congested() || !self.may_send(&wqe) {
                break;
            }
            if wqe.layout.verb != Verb::Nop {
                let position = engine.outbox.byte_len();
                match self.send_next(&wqe, engine) {
                    Ok(true) => last_packet = Some(position),
                    Ok(false) => break,
                    Err(syndrome) => self.queue.wqes[self.cursor].fault = Some(syndrome),
                }
            } else if wqe.must_run {
                let fault = self.run_locally(&wqe, engine).err();
                let ran = &mut self.queue.wqes[self.cursor];
                (ran.fault, ran.must_run) = (fault, false);
                continue;
            }
            self.cursor += usize::from(self.next == wqe.end_psn);
        }
        if let (Some(_), ports @ 2..) = (last_packet, engine.config.bonded_ports) {
            let spread = self.options.avoids_first_port(&self.template.route, ports);
            engine.report.stats.lag_spread_bursts += u64::from(spread);
        }
        if self.attr.kind == QpKind::Ud {
            self.acked = self.next;
        } else if let Some(position) = last_packet {
            engine.outbox.request_ack(position);
            self.ack_deadline = self.ack_deadline.or_else(|| self.fresh_deadline(engine));
        }
        self.retire(engine)
    }

    fn run_locally(&self, wqe: &Wqe, engine: &mut Engine) -> Result<(), Syndrome> {
        let (owner, bytes) = (self.queue.owner, self.queue.bytes(wqe));
        if wqe.layout.ctrl.opcode() == Opcode::MMO {
            if engine.config.exported_keys && !self.options.dma_engine {
                let flaw = Flaw::Malformed("its QP is not set up for the DMA engine");
                return Err(self.queue.refuse(wqe.index, flaw, engine));
            }
            return super::copy::run(owner.qpn, self.attr.pd, bytes, engine);
        }
        tags::run(owner, &self.attr, (wqe.index, bytes), engine)
            .map_err(|flaw| self.queue.refuse(wqe.index, flaw, engine))
    }

    pub fn fresh_deadline(&self, engine: &Engine) -> Option<u64> {
        self.tuning
            .ack_timeout
            .map(|timeout| engine.now.saturating_add(timeout))
    }

    #[inline]
    fn may_send(&self, wqe: &Wqe) -> bool {
        let passes_fence = match wqe.layout.ctrl.fm_ce_se & wqe_flags::FENCE_MASK {
            _ if self.next != wqe.first_psn => true,
            wqe_flags::FENCE | wqe_flags::SMALL_AND_FENCE => self.reads.is_empty(),
            wqe_flags::STRONG_ORDER => self.acked == self.next || self.attr.kind == QpKind::Ud,
            _ => true,
        };
        self.resume_at.is_none()
            && (self.next - self.acked < WINDOW || self.attr.kind == QpKind::Ud)
            && passes_fence
            && (!wqe.layout.expects_reply() || self.reads.len() < self.tuning.max_reads.into())
    }

    /// Points the template at the WQE's destination. A DCI first finishes with its last one.
    fn connect(&mut self, wqe: &Wqe, engine: &mut Engine) -> Result<bool, Syndrome> {
        let port = &engine.config.port;
        let peer = Peer {
            av: address_vector(self.queue.bytes(wqe), port.link),
            stream: self.stream(wqe),
        };
        let is_dci = self.attr.kind == QpKind::Dci;
        if is_dci && self.peer == Some(peer) {
            if self.acked == self.next {
                // An idle connection must not bar a new DCT that has its predecessor's number.
                self.template.sequence = (self.next as u32 & MASK_24).into();
            }
            return Ok(true);
        }
        if is_dci && self.acked < self.next {
            return Ok(false);
        }
        let known = self
            .queue
            .errands
            .get(self.cursor)
            .and_then(|errand| errand.route);
        let Some(route) = known.or_else(|| Route::new(port, &Path::from_av(&peer.av, port.link)))
        else {
            return Err(self.queue.refuse(
                wqe.index,
                Flaw::Malformed("its source GID does not exist"),
                engine,
            ));
        };
        let base = peer.av.base;
        (self.template.route, self.template.dest_qpn) = (route, base.dest_qpn().into());
        if is_dci {
            // Taken from the clock, so that a new owner of this QP number starts higher still.
            engine.last_session = engine.now.max(engine.last_session + 1);
            engine.report.stats.dc_connects += 1;
            engine.report.stats.dc_full_handshakes += u64::from(self.options.full_handshake);
            (self.template.session, self.template.key) =
                (engine.last_session.into(), base.key.get().into());
            self.template.sequence = (self.next as u32 & MASK_24).into();
        } else {
            let qkey = if base.qkey() & CONTROLLED_QKEY != 0 {
                self.tuning.qkey
            } else {
                base.qkey()
            };
            self.template.key = u64::from(qkey).into();
        }
        self.peer = Some(peer);
        Ok(true)
    }

    /// Sends the WQE's packet `self.next`; false if it must wait.
    #[inline]
    fn send_next(&mut self, wqe: &Wqe, engine: &mut Engine) -> Result<bool, Syndrome> {
        if self.attr.kind != QpKind::Rc
            && self.next == wqe.first_psn
            && !self.connect(wqe, engine)?
        {
            return Ok(false);
        }
        let (layout, bytes) = (&wqe.layout, self.queue.bytes(wqe));
        let (number, mtu) = (self.next - wqe.first_psn, u64::from(self.tuning.mtu));
        let offset = number * mtu;
        let rest = u64::from(layout.len) - offset;
        let mut header = self.template;
        header.psn = (self.next as u32 & MASK_24).into();
        if layout.verb != Verb::Send {
            let remote = match layout.ctrl.opcode() {
                Opcode::MMO => {
                    let diverted = super::copy::divert(self.attr.pd, bytes, &engine.keys);
                    diverted.ok_or(Syndrome::LOCAL_PROTECTION)?.1
                }
                _ => layout.remote(bytes),
            };
            header.addr = remote.addr.get().wrapping_add(offset).into();
            (header.rkey, header.dma_len) = (remote.rkey.get().into(), layout.len.into());
        }
        let mut end = self.next + 1;
        if layout.expects_reply() {
            header.reads_in_flight = (self.reads.len() as u16 + 1).into();
            header.op = request_op(layout.opcode(), true, true);
            if layout.verb == Verb::Read {
                // A repeated request must not reach past the one that it repeats.
                end = wqe
                    .end_psn
                    .min(self.next + READ_CHUNK - number % READ_CHUNK);
                header.dma_len = (rest.min((end - self.next) * mtu) as u32).into();
                engine.send(&header, &[]);
            } else {
                engine.send(&header, layout.operands(bytes).as_bytes());
            }
            self.reads.push_back(end);
        } else {
            let last = end == wqe.end_psn;
            header.op = request_op(layout.opcode(), number == 0, last);
            header.imm = layout.ctrl.imm.to_bytes();
            header.flags = self.packet_flags(wqe, last);
            let pd = self.attr.pd;
            engine
                .send_with(&header, rest.min(mtu) as usize, |keys, into| {
                    layout.gather(bytes, keys, pd, offset as usize, into)
                })
                .map_err(|(span, fault)| engine.key_violation(self.queue.owner.qpn, span, fault))?;
        }
        engine.report.stats.retransmits += u64::from(self.next < self.sent);
        (self.next, self.sent) = (end, self.sent.max(end));
        Ok(true)
    }

    #[inline]
    fn packet_flags(&self, wqe: &Wqe, last: bool) -> u8 {
        let ctrl = &wqe.layout.ctrl;
        let wants_ack = last && ctrl.is_signaled() || self.next % ACK_INTERVAL == ACK_INTERVAL - 1;
        let flag = |condition: bool, bit: u8| if condition { bit } else { 0 };
        flag(
            wants_ack && self.attr.kind != QpKind::Ud,
            flags::ACK_REQUEST,
        ) | flag(
            last && ctrl.fm_ce_se & wqe_flags::SOLICITED != 0,
            flags::SOLICITED,
        )
    }
}

#[inline]
fn request_op(opcode: Opcode, first: bool, last: bool) -> Op {
    use Op::*;
    let [start, middle, end, only] = match opcode {
        Opcode::SEND => [SendFirst, SendMiddle, SendLast, SendOnly],
        Opcode::SEND_IMM => [SendFirst, SendMiddle, SendLastImm, SendOnlyImm],
        Opcode::RDMA_WRITE => [WriteFirst, WriteMiddle, WriteLast, WriteOnly],
        Opcode::RDMA_WRITE_IMM => [WriteFirst, WriteMiddle, WriteLastImm, WriteOnlyImm],
        Opcode::RDMA_READ => [ReadRequest; 4],
        Opcode::ATOMIC_CS => [CompareSwap; 4],
        Opcode::ATOMIC_FA => [FetchAdd; 4],
        Opcode::ATOMIC_MASKED_CS => [MaskedCompareSwap; 4],
        _ => [MaskedFetchAdd; 4],
    };
    match (first, last) {
        (true, false) => start,
        (false, false) => middle,
        (false, true) => end,
        (true, true) => only,
    }
}

//! A QP: its state, and its two halves.

#![forbid(unsafe_code)]

use mlx5_abi::cqe::GRH_SIZE;
use mlx5_abi::doorbell::QP_SEND_WORD;
use mlx5_abi::{MASK_24, Syndrome};

use super::cq::Owner;
use super::engine::Engine;
use super::nanos;
use super::recv::Source;
use super::requester::{Requester, Tuning};
use super::responder::{Refusal, Responder, Target, arrival};
use super::send_queue::SendQueue;
use crate::dma::Region;
use crate::packet::{Header, Network, Op, Route};
use crate::trace::Record;
use crate::{
    Access, DropReason, Event, Mtu, Packet, QpAttr, QpChange, QpInfo, QpKind, QpState, Violation,
    wire,
};

/// The BTH, the DETH and the ICRC.
const UD_OVERHEAD: usize = 12 + 8 + 4;

pub(super) struct Qp {
    pub attr: QpAttr,
    pub state: QpState,
    pub settings: QpChange,
    pub requester: Requester,
    responder: Responder,
    pub target: Target,
    record: Region,
    /// The send counter as of the last doorbell.
    posted: u16,
    established: bool,
}

impl Qp {
    pub fn new(qpn: u32, attr: QpAttr, send_ring: Region, source: Source, record: Region) -> Self {
        let owner = |cq| Owner {
            qpn,
            user_index: attr.user_index,
            cq,
        };
        let target = Target {
            owner: owner(attr.recv_cq),
            pd: attr.pd,
            source,
            scatter: attr.recv_scatter,
            access: Access::empty(),
            pkey_index: 0,
            mtu: 0,
            min_rnr_timer: 0,
            max_reads: 0,
            options: Default::default(),
            matches_tags: false,
            pulls_data: false,
            pulls: Vec::new(),
        };
        Self {
            attr,
            state: QpState::Reset,
            settings: QpChange::default(),
            requester: Requester::new(SendQueue::new(owner(attr.send_cq), send_ring), attr),
            responder: Responder::default(),
            target,
            record,
            posted: 0,
            established: false,
        }
    }

    pub fn number(&self) -> u32 {
        self.target.owner.qpn
    }

    pub fn info(&self) -> QpInfo {
        QpInfo {
            state: self.state,
            attr: self.attr,
            settings: self.settings,
            posted_blocks: self.posted,
            completed_blocks: self.requester.queue.completed,
            next_send_psn: self.requester.sent as u32 & MASK_24,
            next_recv_psn: self.responder.expected,
        }
    }

    /// Makes a transition that has been checked.
    pub fn modify(&mut self, to: QpState, change: &QpChange, engine: &mut Engine) {
        let from = self.set_state(to, change, engine);
        match to {
            QpState::Reset => return self.reset(engine),
            QpState::Error if from == QpState::Error => return,
            QpState::Error => return self.flush_all(engine),
            _ => self.settings.merge(change),
        }
        self.configure(engine);
        if to == QpState::Rtr && self.attr.kind == QpKind::Rc {
            let route = self
                .settings
                .path
                .and_then(|path| Route::new(&engine.config.port, &path));
            let template = &mut self.requester.template;
            template.route = route.unwrap_or_default();
            template.dest_qpn = (self.settings.dest_qpn.unwrap_or(0) & MASK_24).into();
            template.pkey = engine.pkey(self.target.pkey_index).into();
            self.responder
                .restart(self.settings.rq_psn.unwrap_or(0) & MASK_24, *template);
        }
        if (from, to) == (QpState::Rtr, QpState::Rts) {
            self.requester.assigned = (self.settings.sq_psn.unwrap_or(0) & MASK_24).into();
            self.requester.restart(self.requester.assigned);
            self.fetch(engine);
        }
    }

    fn set_state(&mut self, to: QpState, change: &QpChange, engine: &mut Engine) -> QpState {
        let (qpn, kind, from) = (self.number(), self.attr.kind, self.state);
        engine.report.trace(|| Record::QpModified {
            qpn,
            kind,
            from,
            to,
            change: *change,
        });
        std::mem::replace(&mut self.state, to)
    }

    pub fn configure(&mut self, engine: &Engine) {
        let (settings, config) = (&self.settings, &engine.config);
        let mtu = if self.attr.kind == QpKind::Ud {
            config.port.mtu
        } else {
            settings.mtu.unwrap_or(Mtu::B256)
        };
        // The adapter holds these two as logarithms.
        let depth = |count: Option<u8>| {
            count
                .unwrap_or(0)
                .checked_next_power_of_two()
                .unwrap_or(u8::MAX)
        };
        let timeout = settings.timeout.filter(|&log| log != 0);
        let pkey_index = settings.pkey_index.unwrap_or(0);
        self.requester.tuning = Tuning {
            mtu: mtu.bytes(),
            pkey_index,
            qkey: settings.qkey.unwrap_or(0),
            ack_timeout: timeout.map(|log| (4096 << log).max(nanos(config.min_ack_timeout))),
            retry_count: settings.retry_count.unwrap_or(0),
            rnr_retry: settings.rnr_retry.unwrap_or(0),
            max_reads: depth(settings.max_rd_atomic),
        };
        let target = &mut self.target;
        (target.mtu, target.pkey_index) = (mtu.bytes(), pkey_index);
        target.min_rnr_timer = settings.min_rnr_timer.unwrap_or(0);
        target.max_reads = depth(settings.max_dest_rd_atomic);
        target.access = settings.access.unwrap_or_default();
        if settings.max_dest_rd_atomic == Some(0) {
            target.access &= Access::REMOTE_WRITE;
        }
    }

    /// Drops everything in flight without a CQE. An SRQ WQE that was being filled is lost.
    pub fn reset(&mut self, engine: &mut Engine) {
        self.responder.abandon(&self.target, engine);
        self.target.pulls.clear();
        self.requester = Requester::new(self.requester.queue.emptied(), self.attr);
        self.requester.options = self.target.options;
        if let Source::Own(queue) = &mut self.target.source {
            queue.reset();
        }
        (self.settings, self.posted, self.established) = (QpChange::default(), 0, false);
    }

    /// Hardware reads the record only when rung, so a stale one is harmless there.
    pub fn clear_record(&self) {
        self.record.set_record(QP_SEND_WORD, 0);
    }

    /// Takes a doorbell that announces the send counter `posted`.
    pub fn ring(&mut self, posted: u16, engine: &mut Engine) {
        if !self.requester.queue.admits(posted, engine) {
            return;
        }
        self.posted = posted;
        match self.state {
            QpState::Reset | QpState::Init | QpState::Rtr => {
                engine
                    .report
                    .violation(Violation::PostedTooEarly { qpn: self.number() });
            }
            _ => self.fetch(engine),
        }
    }

    fn fetch(&mut self, engine: &mut Engine) {
        let flushing = self.state != QpState::Rts;
        self.requester.fetch(self.posted, flushing, engine);
        for pull in self.target.pulls.drain(..) {
            pull.post(&mut self.requester, engine);
        }
        if flushing {
            self.requester.flush(engine);
        }
    }

    pub fn wants_to_transmit(&self) -> bool {
        self.state == QpState::Rts && self.requester.has_unsent()
    }

    pub fn transmit(&mut self, engine: &mut Engine) {
        while self.state == QpState::Rts
            && let Err(syndrome) = self.requester.transmit(engine)
        {
            self.fail_send(syndrome, engine);
        }
    }

    pub fn on_deadline(&mut self, engine: &mut Engine) {
        if let Err(syndrome) = self.requester.on_deadline(engine) {
            self.fail_send(syndrome, engine);
        }
    }

    fn fail_send(&mut self, syndrome: Syndrome, engine: &mut Engine) {
        if self.requester.fail(syndrome, engine) {
            return;
        }
        if self.attr.kind == QpKind::Ud {
            self.set_state(QpState::SendError, &QpChange::default(), engine);
            self.requester.flush(engine);
        } else {
            self.modify(QpState::Error, &QpChange::default(), engine);
        }
    }

    /// Fails the QP because its CQ is in error, unless it has stopped already.
    pub fn fail_fatally(&mut self, engine: &mut Engine) {
        if !matches!(self.state, QpState::Reset | QpState::Error) {
            engine.report.raise(Event::QpFatal(self.number()));
            self.modify(QpState::Error, &QpChange::default(), engine);
        }
    }

    /// A context holds indices into the port's tables, so a connection goes on with whatever a
    /// change has left in those rows. A DCI's GID index is that of its latest address vector.
    pub fn follow_port(&mut self, engine: &Engine) {
        let port = &engine.config.port;
        let path = match self.attr.kind {
            QpKind::Rc => self.settings.path,
            _ => self.requester.peer_path(port.link),
        };
        for template in [&mut self.requester.template, &mut self.responder.template] {
            template.pkey = engine.pkey(self.target.pkey_index).into();
            path.inspect(|path| template.route.take_source_gid(port, path));
        }
    }

    fn flush_all(&mut self, engine: &mut Engine) {
        self.fetch(engine);
        for wqe in self
            .responder
            .abandon(&self.target, engine)
            .into_iter()
            .flatten()
        {
            engine.fail_receive(self.target.owner, wqe, Syndrome::FLUSHED, 0);
        }
        self.flush_receives(engine);
        let source = &self.target.source;
        if matches!(source, Source::Shared(_)) && !engine.srq_has_failed(source) {
            engine.report.raise(Event::LastWqeReached(self.number()));
        }
    }

    /// Whether receive WQEs posted from now on must be flushed.
    pub fn flushes_receives(&self) -> bool {
        self.state == QpState::Error && matches!(self.target.source, Source::Own(_))
    }

    pub fn flush_receives(&mut self, engine: &mut Engine) {
        while self.flushes_receives()
            && let Some(wqe) = engine.take_receive(&mut self.target.source)
        {
            engine.fail_receive(self.target.owner, wqe, Syndrome::FLUSHED, 0);
        }
    }

    #[inline]
    pub fn receive(&mut self, packet: Packet<'_>, engine: &mut Engine) -> Result<(), DropReason> {
        let (header, kind) = (packet.header(), self.attr.kind);
        let ready = match self.state {
            QpState::Rts if header.op.is_response() => kind != QpKind::Ud,
            QpState::Rtr | QpState::Rts | QpState::SendError => {
                !header.op.is_response() && kind != QpKind::Dci
            }
            _ => false,
        };
        if !ready || header.transport != kind.into() {
            return Err(DropReason::NoQp);
        }
        if !engine.admits(self.target.pkey_index, header.pkey.get()) {
            return Err(DropReason::Pkey);
        }
        if kind == QpKind::Ud {
            return self.receive_datagram(packet, engine);
        }
        if !self.is_from_peer(header, engine) {
            return Err(DropReason::WrongAddress);
        }
        if header.op.is_response() {
            if let Err(syndrome) = self.requester.on_response(packet, engine) {
                self.fail_send(syndrome, engine);
            }
            return Ok(());
        }
        if self.state == QpState::Rtr && !std::mem::replace(&mut self.established, true) {
            engine
                .report
                .raise(Event::CommunicationEstablished(self.number()));
        }
        if let Err(refusal) = self.responder.on_request(packet, &mut self.target, engine) {
            match refusal {
                Refusal::Access => engine.report.raise(Event::QpAccessError(self.number())),
                Refusal::Invalid => engine.report.raise(Event::QpRequestError(self.number())),
                Refusal::SrqFailed => engine.report.raise(Event::QpFatal(self.number())),
                Refusal::Receive(_) | Refusal::NotReady => {}
            }
            self.modify(QpState::Error, &QpChange::default(), engine);
        } else if !self.target.pulls.is_empty() && self.state == QpState::Rts {
            self.fetch(engine);
        }
        Ok(())
    }

    #[inline]
    fn is_from_peer(&self, header: &Header, engine: &Engine) -> bool {
        let (theirs, ours, port) = (
            &header.route,
            &self.requester.template.route,
            &engine.config.port,
        );
        match theirs.is_roce() {
            true => theirs.sgid == ours.dgid,
            false => port.base_lid(theirs.slid.get()) == port.base_lid(ours.dlid.get()),
        }
    }

    fn receive_datagram(
        &mut self,
        packet: Packet<'_>,
        engine: &mut Engine,
    ) -> Result<(), DropReason> {
        let (header, data, qpn) = (packet.header(), packet.payload(), self.number());
        if !matches!(header.op, Op::SendOnly | Op::SendOnlyImm) {
            return Err(DropReason::NoQp);
        }
        if header.key != u64::from(self.requester.tuning.qkey) {
            return Err(DropReason::Qkey);
        }
        let wqe = engine
            .take_receive(&mut self.target.source)
            .ok_or(DropReason::NoReceiveWqe)?;
        let mut placed = engine.scatter(qpn, wqe.pd, wqe.segments(), GRH_SIZE as u64, data);
        if header.route.network != Network::Local {
            let len =
                UD_OVERHEAD + 4 * usize::from(header.op.has_imm()) + data.len().next_multiple_of(4);
            let grh = wire::network_header(&header.route, len);
            placed = placed.and_then(|()| engine.scatter(qpn, wqe.pd, wqe.segments(), 0, &grh));
        }
        if let Err(syndrome) = placed {
            engine.fail_receive(self.target.owner, wqe, syndrome, 0);
            self.modify(QpState::Error, &QpChange::default(), engine);
        } else {
            let mut completion = arrival(
                header,
                &self.target,
                wqe.counter,
                (GRH_SIZE + data.len()) as u32,
                engine,
            );
            engine.complete(self.target.owner.cq, &mut completion);
        }
        Ok(())
    }
}

//! DC targets: one responder for each initiator's latest connection.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;

use mlx5_abi::cqe::VENDOR_SYNDROME_PSN;
use mlx5_abi::{MASK_24, Syndrome};

use super::cq::Owner;
use super::engine::Engine;
use super::nanos;
use super::qp::Qp;
use super::recv::Source;
use super::responder::{Refusal, Responder, Target};
use crate::packet::{Header, Transport};
use crate::{DctAttr, DropReason, Packet};

/// A DCI: its port's GID or base LID, and its number.
type Initiator = (u128, u32);

#[derive(Default)]
struct Connection {
    responder: Responder,
    /// Once refused, a connection gives that answer to everything.
    refusal: Option<Refusal>,
    /// When its half-filled receive WQE is given up.
    deadline: Option<u64>,
}

impl Connection {
    fn abort(&mut self, target: &Target, engine: &mut Engine) {
        self.deadline = None;
        for wqe in self.responder.abandon(target, engine).into_iter().flatten() {
            engine.fail_receive(
                target.owner,
                wqe,
                Syndrome::REMOTE_ABORTED,
                VENDOR_SYNDROME_PSN,
            );
        }
    }
}

pub(super) struct Dct {
    pub attr: DctAttr,
    pub target: Target,
    /// Reads the data of rendezvous, once there has been one.
    pub initiator: Option<Box<Qp>>,
    connections: BTreeMap<Initiator, Connection>,
    /// Connections with a deadline, and a time no later than the first of them.
    filling: usize,
    earliest: u64,
}

impl Dct {
    pub fn new(dctn: u32, attr: DctAttr, max_reads: u8) -> Self {
        let target = Target {
            owner: Owner {
                qpn: dctn,
                user_index: attr.user_index,
                cq: attr.cq,
            },
            pd: attr.pd,
            source: Source::Shared(attr.srq),
            scatter: attr.scatter,
            access: attr.access,
            pkey_index: attr.pkey_index,
            mtu: attr.mtu.bytes(),
            min_rnr_timer: attr.min_rnr_timer,
            max_reads,
            options: Default::default(),
            matches_tags: false,
            pulls_data: false,
            pulls: Vec::new(),
        };
        Self {
            attr,
            target,
            initiator: None,
            connections: BTreeMap::new(),
            filling: 0,
            earliest: 0,
        }
    }

    pub fn receive(&mut self, packet: Packet<'_>, engine: &mut Engine) -> Result<(), DropReason> {
        let header = packet.header();
        if let Some(initiator) = &mut self.initiator
            && header.op.is_response()
        {
            return initiator.receive(packet, engine);
        }
        if header.transport != Transport::Dc || header.op.is_response() {
            return Err(DropReason::NoQp);
        }
        if !engine.admits(self.attr.pkey_index, header.pkey.get()) {
            return Err(DropReason::Pkey);
        }
        let route = &header.route;
        let port = match route.is_roce() {
            true => u128::from_be_bytes(route.sgid),
            false => engine.config.port.base_lid(route.slid.get()).into(),
        };
        let connection = self
            .connections
            .entry((port, header.src_qpn.get()))
            .or_default();
        let was_filling = connection.deadline.is_some();
        if header.session < connection.responder.template.session {
            return Err(DropReason::Stale);
        }
        if header.session > connection.responder.template.session {
            connection.abort(&self.target, engine);
            engine.report.stats.dc_full_handshakes += u64::from(self.target.options.full_handshake);
            connection.refusal = (header.key != self.attr.dc_key).then_some(Refusal::Access);
            let mut back = route.reversed();
            back.take_source_gid(&engine.config.port, &self.attr.path);
            let template = Header {
                route: back,
                transport: Transport::Dc,
                session: header.session,
                dest_qpn: header.src_qpn,
                src_qpn: header.dest_qpn,
                pkey: engine.pkey(self.attr.pkey_index).into(),
                ..Header::default()
            };
            connection
                .responder
                .restart(header.sequence.get() & MASK_24, template);
        }
        if let Some(refusal) = connection.refusal {
            connection.responder.refuse(refusal, &self.target, engine);
        } else if let Err(refusal) =
            connection
                .responder
                .on_request(packet, &mut self.target, engine)
        {
            connection.refusal = Some(refusal);
            connection.abort(&self.target, engine);
        }
        let deadline = || {
            engine
                .now
                .saturating_add(nanos(engine.config.dc_abort_timeout))
        };
        connection.deadline = connection.responder.holds_receive().then(deadline);
        if let (Some(deadline), 0) = (connection.deadline, self.filling) {
            self.earliest = deadline;
        }
        self.filling =
            self.filling + usize::from(connection.deadline.is_some()) - usize::from(was_filling);
        if let Some(pull) = self.target.pulls.pop()
            && let Some(reads) = engine
                .tag_list(&self.target.source)
                .and_then(|list| list.dc_reads)
        {
            let make = || Box::new(reads.initiator(&self.target, engine));
            pull.post(
                &mut self.initiator.get_or_insert_with(make).requester,
                engine,
            );
        }
        Ok(())
    }

    /// As [`Qp::follow_port`].
    pub fn follow_port(&mut self, engine: &Engine) {
        for connection in self.connections.values_mut() {
            let template = &mut connection.responder.template;
            template.pkey = engine.pkey(self.attr.pkey_index).into();
            template
                .route
                .take_source_gid(&engine.config.port, &self.attr.path);
        }
    }

    pub fn deadline(&self) -> Option<u64> {
        let reading = self
            .initiator
            .as_ref()
            .and_then(|qp| qp.requester.deadline());
        (self.filling > 0)
            .then_some(self.earliest)
            .into_iter()
            .chain(reading)
            .min()
    }

    pub fn on_deadline(&mut self, engine: &mut Engine) {
        self.expire(engine.now, engine);
        if let Some(qp) = &mut self.initiator
            && qp.requester.deadline().is_some_and(|due| due <= engine.now)
        {
            qp.on_deadline(engine);
        }
    }

    /// Gives up the messages whose senders have been silent until `time`.
    pub fn expire(&mut self, time: u64, engine: &mut Engine) {
        self.earliest = u64::MAX;
        for connection in self.connections.values_mut() {
            match connection.deadline {
                Some(deadline) if deadline <= time => {
                    connection.abort(&self.target, engine);
                    connection.refusal = Some(Refusal::Receive(Syndrome::REMOTE_ABORTED));
                    self.filling -= 1;
                }
                Some(deadline) => self.earliest = self.earliest.min(deadline),
                None => {}
            }
        }
    }
}

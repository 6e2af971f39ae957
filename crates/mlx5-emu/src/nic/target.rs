//! The receiving side of a QP or a DCT: its rights, its receive queue and the CQEs of its messages.
//!
//! An RC QP has one responder on its [`Target`]. A DCT has one for each initiator, and UD has none.

#![forbid(unsafe_code)]

use mlx5_abi::cqe::{op_own, rqpn_flags};
use mlx5_abi::tag::Outcome;
use mlx5_abi::{CqeOpcode, MASK_24, Opcode, Syndrome};

use super::cq::{Completion, Owner, scatter_format};
use super::engine::Engine;
use super::recv::RecvSource;
use super::tags::Rendezvous;
use crate::packet::{Header, Network, Transport, aeth, flags};
use crate::{Access, PathOptions, Scatter, wire};

/// The QP or DCT that a request is for.
pub(super) struct Target {
    pub owner: Owner,
    pub pd: u32,
    pub source: RecvSource,
    pub scatter: Scatter,
    pub access: Access,
    pub pkey_index: u16,
    pub mtu: u32,
    pub min_rnr_timer: u8,
    pub max_reads: u8,
    pub options: PathOptions,
    /// Whether its SRQ has a tag list.
    pub matches_tags: bool,
    /// Whether the adapter reads the data of a rendezvous that matches.
    pub offloads_rendezvous: bool,
    /// The matched rendezvous whose reads are not posted yet.
    pub rendezvous: Vec<Rendezvous>,
}

impl Target {
    /// A target that allows nothing yet.
    pub fn new(
        owner: Owner,
        pd: u32,
        source: RecvSource,
        scatter: Scatter,
        engine: &mut Engine,
    ) -> Self {
        Self {
            owner,
            pd,
            matches_tags: engine.tag_list(&source).is_some(),
            source,
            scatter,
            access: Access::empty(),
            pkey_index: 0,
            mtu: 0,
            min_rnr_timer: 0,
            max_reads: 0,
            options: PathOptions::default(),
            offloads_rendezvous: false,
            rendezvous: Vec::new(),
        }
    }
}

/// Why a request was not executed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Nak {
    NotReady,
    Invalid,
    Access,
    /// A receive WQE failed, and has its CQE.
    Receive(Syndrome),
    /// It needs a receive WQE from an SRQ that is in error.
    SrqFailed,
}

impl Nak {
    /// The syndrome in the AETH of the answer.
    pub fn syndrome(self, target: &Target) -> u8 {
        match self {
            Self::NotReady => aeth::RNR | target.min_rnr_timer,
            Self::Invalid | Self::Receive(Syndrome::LOCAL_LENGTH) => aeth::NAK_INVALID_REQUEST,
            Self::Access => aeth::NAK_ACCESS,
            Self::Receive(_) | Self::SrqFailed => aeth::NAK_OPERATION,
        }
    }
}

/// The form in which a message of `len` bytes goes into its CQE, if it does.
#[inline]
pub(super) fn format_for(header: &Header, target: &Target, len: usize) -> Option<u8> {
    let format = scatter_format(target.scatter, len)?;
    if header.transport != Transport::Dc {
        return Some(format);
    }
    // The 32-byte format would overwrite the sender's address.
    (target.scatter == Scatter::UpTo64).then_some(op_own::INLINE_SCATTER_64)
}

pub(super) fn count_unexpected(
    outcome: Option<Outcome>,
    change: i16,
    target: &Target,
    engine: &mut Engine,
) {
    if outcome == Some(Outcome::UNEXPECTED)
        && let Some(list) = engine.tag_list(&target.source)
    {
        list.count_unexpected(change);
    }
}

/// The CQE of a message of `len` bytes whose last packet has `header`.
#[inline]
pub(super) fn arrival(
    header: &Header,
    target: &Target,
    counter: u16,
    len: u32,
    engine: &Engine,
) -> Completion {
    let opcode = match (header.op.is_write(), header.op.has_imm()) {
        (true, _) => CqeOpcode::RESP_WR_IMM,
        (false, true) => CqeOpcode::RESP_SEND_IMM,
        (false, false) if header.op.invalidates() => CqeOpcode::RESP_SEND_INV,
        (false, false) => CqeOpcode::RESP_SEND,
    };
    let mut completion = Completion::new(target.owner, opcode, Opcode::NOP, counter);
    let (cqe, route) = (&mut completion.cqe, &header.route);
    cqe.byte_cnt = len.into();
    cqe.imm_inval_pkey = if header.op.has_imm() || header.op.invalidates() {
        u32::from_be_bytes(header.imm)
    } else {
        target.pkey_index.into()
    }
    .into();
    if header.flags & flags::SOLICITED != 0 {
        cqe.op_own |= op_own::SOLICITED;
    }
    let mut source = header.src_qpn.get() & MASK_24;
    source |= match route.network {
        Network::Local | Network::Global => {
            cqe.slid = route.slid.get().into();
            cqe.ml_path = (route.dlid.get() ^ engine.config.port.lid) as u8;
            u32::from(route.sl & 0xf) << 24
        }
        Network::RoceV1 => 0,
        Network::RoceV2 if wire::ipv4_addresses(route).is_some() => {
            rqpn_flags::ROCE_UDP | rqpn_flags::ROCE_IPV4
        }
        Network::RoceV2 => rqpn_flags::ROCE_UDP | rqpn_flags::ROCE_IPV6,
    };
    if header.transport == Transport::Ud && route.network != Network::Local {
        source |= rqpn_flags::L3_IN_DATA;
    }
    cqe.flags_rqpn = source.into();
    completion
}

//! The read and the answer of a rendezvous, as WQEs that the adapter posts to itself.

use mlx5_abi::tag::{Protocol, RendezvousHeader, ReturnHeader, TagHeader};
use mlx5_abi::wqe::{SEG_SIZE, flags};
use mlx5_abi::{
    AddressVector, BaseAv, CtrlSeg, DataSeg, InlineSeg, MASK_24, Opcode, RemoteAddrSeg,
};
use zerocopy::{FromBytes, IntoBytes};

use super::{DcReads, Match};
use crate::dma::Region;
use crate::nic::engine::Engine;
use crate::nic::qp::Qp;
use crate::nic::recv::Source;
use crate::nic::requester::Requester;
use crate::nic::responder::Target;
use crate::packet::{Route, Transport};
use crate::{DciStreams, Packet, QpAttr, QpChange, QpKind, QpState, Receives, Scatter};

/// A rendezvous that has matched.
pub(in crate::nic) struct Pull {
    taken: Match,
    data: RendezvousHeader,
    /// On DC, the way back to the sender.
    back: Option<(AddressVector, Route)>,
}

/// What a send queue keeps with each WQE of the adapter's own.
#[derive(Clone, Copy)]
pub(in crate::nic) struct Errand {
    /// The entry that a read fills.
    pub fills: Option<Match>,
    pub route: Option<Route>,
}

impl Pull {
    /// `None` if the rendezvous is left to software.
    pub(super) fn new(
        taken: Match,
        packet: Packet<'_>,
        target: &Target,
        engine: &mut Engine,
    ) -> Option<Self> {
        let request = packet.payload().get(size_of::<TagHeader>()..)?;
        let (data, rest) = RendezvousHeader::read_from_prefix(request).ok()?;
        let mut back = None;
        if packet.header().transport == Transport::Dc {
            engine.tag_list(&target.source)?.dc_reads?;
            let (sender, _) = ReturnHeader::read_from_prefix(rest).ok()?;
            let mut av = AddressVector::default();
            av.base.key = sender.dc_key;
            av.base.dqp_dct = (BaseAv::EXTENDED | sender.sl_dct.get() & MASK_24).into();
            // These only tell one sender from another.
            let route = packet.header().route.reversed();
            (av.base.rlid, av.grh.rgid) = (route.dlid.get().into(), route.dgid);
            back = Some((av, route));
        }
        let fits = data.len.get() as usize <= taken.room();
        (fits && target.pulls_data).then_some(Self { taken, data, back })
    }

    pub fn post(&self, requester: &mut Requester, engine: &mut Engine) {
        let (data, route) = (&self.data, self.back.map(|(_, route)| route));
        let remote = RemoteAddrSeg::new(data.addr.get(), data.rkey.get());
        let buffer = self.taken.buffer.filter(|_| data.len != 0);
        let buffer = buffer.map(|seg| DataSeg::new(seg.addr.get(), data.len.get(), seg.lkey.get()));
        let read = [remote.as_bytes(), buffer.as_slice().as_bytes()];
        let fills = Some(self.taken);
        requester.run_errand(
            &self.wqe(Opcode::RDMA_READ, 0, read),
            Errand { fills, route },
            engine,
        );

        let finished = TagHeader {
            protocol: Protocol::FINISHED,
            ..self.taken.header
        };
        let inline = InlineSeg::new(size_of::<TagHeader>() as u32);
        let answer = [inline.as_bytes(), finished.as_bytes()];
        let answer = self.wqe(Opcode::SEND, flags::FENCE | flags::SOLICITED, answer);
        requester.run_errand(&answer, Errand { fills: None, route }, engine);
    }

    fn wqe(&self, opcode: Opcode, flags: u8, body: [&[u8]; 2]) -> Vec<u8> {
        let av = self.back.as_ref().map_or(&[][..], |(av, _)| av.as_bytes());
        let mut rest = [av, body[0], body[1]].concat();
        rest.resize(rest.len().next_multiple_of(SEG_SIZE), 0);
        let ctrl = CtrlSeg::new(opcode, 0, 0, 1 + (rest.len() / SEG_SIZE) as u8, flags);
        [ctrl.as_bytes(), &rest].concat()
    }
}

impl DcReads {
    /// The DCI with which a DCT reads. It shares the DCT's number.
    pub(in crate::nic) fn initiator(self, target: &Target, engine: &mut Engine) -> Qp {
        let attr = QpAttr {
            kind: QpKind::Dci,
            pd: target.pd,
            send_ring: None,
            receives: Receives::None,
            record: 0,
            uar: None,
            send_cq: target.owner.cq,
            recv_cq: target.owner.cq,
            user_index: 0,
            send_scatter: Scatter::Off,
            recv_scatter: Scatter::Off,
            streams: DciStreams::default(),
        };
        let mut qp = Qp::new(
            target.owner.qpn,
            attr,
            Region::EMPTY,
            Source::None,
            Region::EMPTY,
        );
        qp.state = QpState::Rts;
        qp.settings = QpChange {
            mtu: Some(self.mtu),
            pkey_index: Some(self.pkey_index),
            timeout: Some(self.timeout),
            retry_count: Some(7),
            rnr_retry: Some(7),
            max_rd_atomic: Some(1),
            ..QpChange::default()
        };
        qp.configure(engine);
        qp
    }
}

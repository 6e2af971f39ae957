//! The read and the answer of a rendezvous, as internal WQEs that the adapter posts to itself.
//!
//! On RC they go to the QP that received the request. On DC they go to a hidden DCI of the DCT, which
//! presents the DCT number and the access key that the request's RAVH names.

use mlx5_abi::tag::{Protocol, RendezvousHeader, ReturnHeader, TagHeader};
use mlx5_abi::wqe::{SEG_SIZE, flags};
use mlx5_abi::{
    AddressVector, BaseAv, CtrlSeg, DataSeg, InlineSeg, MASK_24, Opcode, RemoteAddrSeg,
};
use zerocopy::{FromBytes, IntoBytes};

use super::Match;
use crate::Packet;
use crate::nic::engine::Engine;
use crate::nic::recv::RecvSource;
use crate::packet::{Route, Transport};

/// A rendezvous that has matched.
pub(in crate::nic) struct Rendezvous {
    taken: Match,
    data: RendezvousHeader,
    /// On DC, the way back to the sender.
    back: Option<(AddressVector, Route)>,
}

/// What a send queue keeps with each WQE of the adapter's own.
#[derive(Clone, Copy)]
pub(in crate::nic) struct InternalWqe {
    /// The entry that a read fills.
    pub fills: Option<Match>,
    /// On DC, the way to the sender.
    pub route: Option<Route>,
}

impl Rendezvous {
    /// `None` if the rendezvous is left to software.
    pub(super) fn new(
        taken: Match,
        packet: Packet<'_>,
        source: &RecvSource,
        engine: &mut Engine,
    ) -> Option<Self> {
        let request = packet.payload().get(size_of::<TagHeader>()..)?;
        let (data, rest) = RendezvousHeader::read_from_prefix(request).ok()?;
        let mut back = None;
        if packet.header().transport == Transport::Dc {
            engine.tag_list(source)?.dc_reads?;
            let (sender, _) = ReturnHeader::read_from_prefix(rest).ok()?;
            let mut av = AddressVector::default();
            av.base.key = sender.dc_key;
            av.base.dqp_dct = (BaseAv::EXTENDED | sender.sl_dct.get() & MASK_24).into();
            // The route is used for sending. These fields only make the DCI reconnect for a new sender.
            let route = packet.header().route.reversed();
            (av.base.rlid, av.grh.rgid) = (route.dlid.get().into(), route.dgid);
            back = Some((av, route));
        }
        let fits = data.len.get() as usize <= taken.room();
        fits.then_some(Self { taken, data, back })
    }

    /// The read, and the fenced send that tells the sender that it has finished.
    pub fn wqes(&self) -> [(Vec<u8>, InternalWqe); 2] {
        let (data, route) = (&self.data, self.back.map(|(_, route)| route));
        let remote = RemoteAddrSeg::new(data.addr.get(), data.rkey.get());
        let buffer = self.taken.buffer.filter(|_| data.len != 0);
        let buffer = buffer.map(|seg| DataSeg::new(seg.addr.get(), data.len.get(), seg.lkey.get()));
        let read = [remote.as_bytes(), buffer.as_slice().as_bytes()];
        let fills = Some(self.taken);
        let read = self.wqe(Opcode::RDMA_READ, 0, read);

        let finished = TagHeader {
            protocol: Protocol::FINISHED,
            ..self.taken.header
        };
        let inline = InlineSeg::new(size_of::<TagHeader>() as u32);
        let answer = [inline.as_bytes(), finished.as_bytes()];
        let answer = self.wqe(Opcode::SEND, flags::FENCE | flags::SOLICITED, answer);
        [
            (read, InternalWqe { fills, route }),
            (answer, InternalWqe { fills: None, route }),
        ]
    }

    fn wqe(&self, opcode: Opcode, flags: u8, body: [&[u8]; 2]) -> Vec<u8> {
        let av = self.back.as_ref().map_or(&[][..], |(av, _)| av.as_bytes());
        let mut rest = [av, body[0], body[1]].concat();
        rest.resize(rest.len().next_multiple_of(SEG_SIZE), 0);
        let ctrl = CtrlSeg::new(opcode, 0, 0, 1 + (rest.len() / SEG_SIZE) as u8, flags);
        [ctrl.as_bytes(), &rest].concat()
    }
}

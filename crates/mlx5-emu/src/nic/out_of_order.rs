//! Sends that are placed before earlier packets have come (DDP). Their CQEs stay in order.

#![forbid(unsafe_code)]

use super::engine::Engine;
use super::recv::RecvWqe;
use super::target::Target;
use crate::Packet;

/// The receive WQE that a connection's out-of-order send has taken, by that send's PSN.
#[derive(Default)]
pub(super) struct OutOfOrderSend(Option<(u32, RecvWqe)>);

impl OutOfOrderSend {
    pub fn holds_receive(&self) -> bool {
        self.0.is_some()
    }

    /// Places a send of one packet, unless another waits already.
    pub fn place(&mut self, packet: Packet<'_>, target: &mut Target, engine: &mut Engine) {
        if self.0.is_none()
            && !target.matches_tags
            && let Some(wqe) = engine.take_receive(&mut target.source)
        {
            engine.report.stats.out_of_order_sends += 1;
            engine.set_filling(&target.source, wqe, true);
            // What does not fit is refused when it comes again in order.
            let (qpn, bytes) = (target.owner.qpn, packet.payload());
            _ = engine.scatter(qpn, wqe.pd, wqe.segments(), 0, bytes);
            self.0 = Some((packet.header().psn.get(), wqe));
        }
    }

    /// The WQE for the send that starts at `psn`. If the queue is empty, that send takes
    /// the WQE of the out-of-order one, which will come again.
    #[inline]
    pub fn receive(
        &mut self,
        psn: u32,
        target: &mut Target,
        engine: &mut Engine,
    ) -> Option<RecvWqe> {
        if self.0.is_none_or(|(placed, _)| placed != psn)
            && let Some(wqe) = engine.take_receive(&mut target.source)
        {
            return Some(wqe);
        }
        self.give_up(target, engine)
    }

    pub fn give_up(&mut self, target: &Target, engine: &mut Engine) -> Option<RecvWqe> {
        let (_, wqe) = self.0.take()?;
        engine.set_filling(&target.source, wqe, false);
        Some(wqe)
    }
}

//! The state of tag matching in the adapter.
//!
//! The interface's SRQ has a list of tagged buffers in front of it, which [`list`] keeps. [`rndv`]
//! has the rendezvous that this side has sent. `post/tag.rs` posts tagged messages, and
//! `rx/tagged.rs` takes their CQEs.

mod list;
mod rndv;

use std::collections::VecDeque;

use mlx5_abi::tag::ReturnHeader;
use uct_api::{Cause, EpId, Error, Gauge, RendezvousId, SetupError};
use uct_ib_mlx5::ring::Doorbell;
use uct_ib_mlx5::{Cq, Queues, Srq, Stopped};

use self::list::TagList;
use self::rndv::RendezvousTable;
use crate::config::QueueConfig;

/// A rendezvous or a receive, by its index, that has ended with no CQE.
pub(crate) enum Ended {
    Rendezvous(u16, Error),
    Receive(u16, Error),
}

pub(crate) struct TagMatching {
    list: TagList,
    rendezvous: RendezvousTable,
    /// What the handler has yet to hear of. Each keeps its entry or slot until then.
    ended: VecDeque<Ended>,
    /// On DC, what tells a peer's adapter where to read.
    return_header: Option<ReturnHeader>,
}

impl TagMatching {
    pub(crate) fn new(
        queues: &Queues,
        receive_queues: (&Cq, &Srq),
        config: &QueueConfig,
        doorbell: &mut Doorbell,
    ) -> Result<TagMatching, SetupError> {
        let port = queues.port();
        let receives = config.tag_receives(port.limits());
        Ok(TagMatching {
            list: TagList::new(queues, receive_queues, receives, doorbell)?,
            rendezvous: RendezvousTable::new(config.send_cq_len, port.device().nonce() as u16),
            ended: VecDeque::new(),
            return_header: None,
        })
    }

    pub(crate) fn list(&mut self) -> &mut TagList {
        &mut self.list
    }

    pub(crate) fn rendezvous(&mut self) -> &mut RendezvousTable {
        &mut self.rendezvous
    }

    pub(crate) fn set_return_dct(&mut self, dct: u32, key: u64) {
        self.return_header = Some(ReturnHeader {
            sl_dct: dct.into(),
            reserved: [0; 4],
            dc_key: key.into(),
        });
    }

    pub(crate) fn return_header(&self) -> Option<ReturnHeader> {
        self.return_header
    }

    pub(crate) fn cancel_rendezvous(&mut self, id: RendezvousId) {
        let stopped = self.rendezvous.stop(id);
        (self.ended).extend(stopped.map(|index| Ended::Rendezvous(index, Error::Canceled)));
    }

    /// Ends the rendezvous of an endpoint, and returns whether it had any.
    pub(crate) fn fail_rendezvous(&mut self, ep: EpId, cause: Cause) -> bool {
        let before = self.ended.len();
        self.rendezvous.stop_all_of(ep, |index| {
            self.ended
                .push_back(Ended::Rendezvous(index, Error::Failed(cause)));
        });
        self.ended.len() != before
    }

    /// Ends every receive, now that no QP or DCT can fill one.
    pub(crate) fn fail_receives(&mut self, stopped: Stopped, cause: Cause) {
        let failed = |index| Ended::Receive(index, Error::Failed(cause));
        self.ended.extend(self.list.abandon(stopped).map(failed));
    }

    pub(crate) fn push_ended(&mut self, ended: Ended) {
        self.ended.push_back(ended);
    }

    pub(crate) fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    pub(crate) fn pop_ended(&mut self) -> Option<Ended> {
        self.ended.pop_front()
    }

    pub(crate) fn gauges(&self) -> [Gauge; 2] {
        [self.list.gauge(), self.rendezvous.gauge()]
    }
}

//! The lanes of one endpoint, and sending a packet on one.

use std::sync::Arc;

use uct::{AnyIface, Ep, EpId, Sender};

use crate::plan::Plan;
use crate::wire::{Class, Head, Offer, Packet};

/// The token of a lane operation whose completion means nothing.
pub(crate) const IGNORED: u64 = u64::MAX;

/// Why an endpoint can send no more for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    /// A lane is full, and is to be tried again.
    Resources,
    /// It waits for something that will schedule it: credit, a fence, or a lane's failure report.
    Waiting,
    /// A lane refuses for good.
    Broken(uct::Error),
    /// The region that a peer is reading has been dropped.
    RegionGone,
}

impl From<uct::Error> for Stop {
    fn from(error: uct::Error) -> Stop {
        match error {
            uct::Error::NoResource => Stop::Resources,
            uct::Error::Failed(_) => Stop::Waiting,
            other => Stop::Broken(other),
        }
    }
}

pub(crate) struct Link {
    pub(crate) plan: Arc<Plan>,
    /// The transport's endpoint for each lane of the plan, until the lanes are discarded.
    pub(crate) eps: Vec<EpId>,
    /// The peer's id for its endpoint, or 0 until that is known.
    pub(crate) peer_id: u64,
    /// Operations that the lanes have taken, other than by the shortest way.
    pub(crate) posts: u64,
    /// A bit for each lane with a put since its last flush.
    pub(crate) unflushed_puts: u8,
    /// Whether the peer's CPU has ever been asked for a put, a get or an atomic.
    pub(crate) uses_peer_cpu: bool,
}

impl Link {
    pub(crate) fn new(plan: Arc<Plan>) -> Link {
        Link {
            plan,
            eps: Vec::new(),
            peer_id: 0,
            posts: 0,
            unflushed_puts: 0,
            uses_peer_cpu: false,
        }
    }

    #[inline]
    pub(crate) fn lane<'a>(
        &self,
        ifaces: &'a mut [AnyIface],
        lane: usize,
    ) -> (&'a mut AnyIface, EpId) {
        (&mut ifaces[self.plan.lanes[lane].iface], self.eps[lane])
    }

    /// Sends a packet without a payload on lane 0.
    pub(crate) fn tell(&mut self, ifaces: &mut [AnyIface], packet: Packet) -> Result<(), Stop> {
        self.send(ifaces, 0, &packet.head(self.peer_id), &[])
    }

    /// Sends a copy of a message that fits one packet.
    pub(crate) fn send_whole(
        &mut self,
        ifaces: &mut [AnyIface],
        class: Class,
        tag: u64,
        data: &[u8],
    ) -> Result<(), Stop> {
        if self.plan.is_on_tag_lane(class) {
            return self.pack_tagged(ifaces, tag, data.len(), |to| to.copy_from_slice(data));
        }
        self.send(
            ifaces,
            0,
            &Packet::Whole { class, tag }.head(self.peer_id),
            data,
        )
    }

    /// Announces a message that waits for its receive.
    pub(crate) fn offer(
        &mut self,
        ifaces: &mut [AnyIface],
        class: Class,
        tag: u64,
        offer: Offer,
    ) -> Result<(), Stop> {
        let head = Packet::Offer { class, tag, offer }.head(self.peer_id);
        if !self.plan.is_on_tag_lane(class) {
            return self.send(ifaces, 0, &head, &[]);
        }
        let (iface, ep) = self.lane(ifaces, 0);
        iface.ep(ep)?.tag_rendezvous_request(tag, head.bytes())?;
        self.posts += 1;
        Ok(())
    }

    /// Sends `len` bytes that `fill` writes, for the peer's adapter to match.
    pub(crate) fn pack_tagged(
        &mut self,
        ifaces: &mut [AnyIface],
        tag: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Stop> {
        let (iface, ep) = self.lane(ifaces, 0);
        iface.ep(ep)?.tag_eager_bcopy(tag, self.peer_id, |to| {
            fill(&mut to[..len]);
            len
        })?;
        self.posts += 1;
        Ok(())
    }

    /// Sends a copy of `payload`, which fits the lane.
    pub(crate) fn send(
        &mut self,
        ifaces: &mut [AnyIface],
        lane: usize,
        head: &Head,
        payload: &[u8],
    ) -> Result<(), Stop> {
        let (iface, ep) = self.lane(ifaces, lane);
        if payload.len() > self.plan.thresholds.short
            || head.bytes().len() + payload.len() > iface.capabilities().max_am_short
        {
            return self.pack(ifaces, lane, head, payload.len(), |to| {
                to.copy_from_slice(payload)
            });
        }
        iface
            .ep(ep)?
            .am_short_iov(head.id, &[head.bytes(), payload])?;
        self.posts += 1;
        Ok(())
    }

    /// Sends `len` bytes that `fill` writes into the lane's own buffer.
    pub(crate) fn pack(
        &mut self,
        ifaces: &mut [AnyIface],
        lane: usize,
        head: &Head,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), Stop> {
        self.pack_up_to(ifaces, lane, head, |to| {
            fill(&mut to[..len]);
            len
        })
    }

    /// The same, with as many bytes as `fill` returns.
    pub(crate) fn pack_up_to(
        &mut self,
        ifaces: &mut [AnyIface],
        lane: usize,
        head: &Head,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), Stop> {
        let (iface, ep) = self.lane(ifaces, lane);
        iface.ep(ep)?.am_bcopy(head.id, |to| {
            let (start, rest) = to.split_at_mut(head.bytes().len());
            start.copy_from_slice(head.bytes());
            start.len() + fill(rest)
        })?;
        self.posts += 1;
        Ok(())
    }
}

/// Gives up a transport's endpoint without waiting for its peer. Its operations still complete.
pub(crate) fn discard(iface: &mut AnyIface, ep: EpId) {
    if let Ok(mut lane) = iface.ep(ep)
        && lane.cancel(IGNORED).is_err()
    {
        lane.invalidate();
    }
    iface.close(ep);
}

//! One DC initiator, and whose work is on it.

use std::time::Duration;

use uct_api::{Cause, EpId};
use uct_ib_mlx5::reliable::SendQueue;

use crate::line::Line;
use crate::pool::Seat;

/// The DCI that carries only grants, so that none waits behind data.
pub(crate) const GRANTS: u16 = 0;
/// The DCI that carries only keepalive probes.
pub(crate) const KEEPALIVE: u16 = 1;
/// No endpoint has this index.
pub(crate) const NOBODY: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Ready,
    /// It is to be stopped, but the adapter has refused so far.
    Doomed,
    /// We have stopped it, and no error has been read yet.
    Stopping,
    /// An error has been read, and every later WQE is being flushed.
    Draining,
    /// It could be neither reconnected nor replaced. Its index is free for another.
    Broken,
}

/// What a WQE carries, which decides what its loss means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Load {
    Data,
    Probe,
    Request,
}

/// An endpoint whose work on a DCI is to end with `cause`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Casualty {
    pub(crate) ep: EpId,
    pub(crate) cause: Cause,
    /// When to stop a working DCI for it.
    pub(crate) deadline: Duration,
}

pub(crate) struct Dci {
    pub(crate) queue: SendQueue,
    /// The index of `holder` while the DCI is ready, and otherwise [`NOBODY`].
    pub(crate) holder_index: u32,
    /// The endpoint that an exclusive DCI was lent to last. It holds it while work is in flight.
    pub(crate) holder: Option<EpId>,
    /// The last WQE that went through policy.
    pub(crate) last: u16,
    /// Blocks that the holder posted before `last`.
    pub(crate) used: u32,
    /// On a shared DCI, whose WQE is in each block of the ring. Every one is signalled.
    owners: Box<[Option<(EpId, Load)>]>,
    pub(crate) pool: u8,
    /// `None` for [`GRANTS`] and [`KEEPALIVE`].
    pub(crate) seat: Option<Seat>,
    pub(crate) next_stream: u8,
    pub(crate) health: Health,
    pub(crate) casualties: Vec<Casualty>,
    /// Endpoints that wait for room.
    pub(crate) line: Line<EpId>,
    pub(crate) in_chores: bool,
}

impl Dci {
    pub(crate) fn new(queue: SendQueue, pool: u8, seat: Option<Seat>) -> Dci {
        let owners = match seat {
            Some(Seat::Exclusive) => 0,
            _ => usize::from(queue.room()).next_power_of_two(),
        };
        Dci {
            queue,
            holder_index: NOBODY,
            holder: None,
            last: 0,
            used: 0,
            owners: vec![None; owners].into(),
            pool,
            seat,
            next_stream: 0,
            health: Health::Ready,
            casualties: Vec::new(),
            line: Line::default(),
            in_chores: false,
        }
    }

    #[inline(always)]
    pub(crate) fn is_exclusive(&self) -> bool {
        self.owners.is_empty()
    }

    /// Lends an idle DCI. Its first WQE must be signalled, or it might never come back.
    #[inline(always)]
    pub(crate) fn lend_to(&mut self, ep: EpId) {
        (self.holder, self.holder_index) = (Some(ep), ep.index());
        (self.last, self.used) = (self.queue.produced(), 0);
    }

    /// Blocks that the holder has posted since it got the DCI.
    pub(crate) fn usage(&self) -> u32 {
        let recent = self.queue.produced().wrapping_sub(self.last);
        self.used.saturating_add(recent.into())
    }

    /// Records the WQE that is posted next.
    pub(crate) fn note_next(&mut self, ep: EpId, load: Load, blocks: u16) {
        (self.used, self.last) = (self.usage(), self.queue.produced());
        let len = self.owners.len();
        for block in (0..usize::from(blocks)).take(len) {
            self.owners[(usize::from(self.last) + block) & (len - 1)] = Some((ep, load));
        }
    }

    /// Whose block is in flight at `position`.
    pub(crate) fn owner(&self, position: u16) -> Option<(EpId, Load)> {
        if !self.queue.holds(position) {
            None
        } else if self.is_exclusive() {
            self.holder.map(|ep| (ep, Load::Data))
        } else {
            self.owners[usize::from(position) & (self.owners.len() - 1)]
        }
    }

    /// The owner of each block in flight, oldest first.
    pub(crate) fn owners(&self) -> impl Iterator<Item = (EpId, Load)> {
        let first = self.queue.completed();
        (0..self.queue.in_flight()).filter_map(move |n| self.owner(first.wrapping_add(n)))
    }

    /// Whether `ep`, whose last WQE on a shared DCI was at `last`, has work in flight here.
    #[inline(always)]
    pub(crate) fn carries(&self, ep: EpId, last: u16) -> bool {
        if self.is_exclusive() {
            self.holder == Some(ep) && self.queue.in_flight() != 0
        } else {
            self.owner(last).is_some_and(|(owner, _)| owner == ep)
        }
    }

    /// Refuses further WQEs.
    pub(crate) fn sicken(&mut self, health: Health) {
        uct_support::log::debug!(qpn = self.queue.qp().number(), ?health, "DCI state");
        (self.health, self.holder_index) = (health, NOBODY);
    }

    /// Has the adapter flush all that is in flight.
    pub(crate) fn stop(&mut self) {
        match self.queue.qp().to_error() {
            Ok(()) => self.sicken(Health::Stopping),
            Err(_) => self.sicken(Health::Doomed),
        }
    }
}

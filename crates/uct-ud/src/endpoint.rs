//! The state of one connection.

#![forbid(unsafe_code)]

use uct_api::transport::Waiters;
use uct_api::{Cause, EpState};

use crate::packets::PacketList;
use crate::protocol::wire::{self, Awaited, Header};
use crate::protocol::{HeldList, Psn, ReceiveWindow, Retry, SendWindow};
use crate::routes::Destination;
use crate::timers::Timer;

/// An endpoint's id on the wire is its index, and above that a count of the index's uses, so that
/// a late packet for one endpoint does not reach the next in its place.
pub(crate) const INDEX_BITS: u32 = 20;
pub(crate) const INDEX_MASK: u32 = (1 << INDEX_BITS) - 1;
/// The last index is left out, since it could make the id that means none.
pub(crate) const MAX_ENDPOINTS: usize = INDEX_MASK as usize;

const NO_ROUTE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    /// It waits for `connect_ep`.
    Unconnected,
    /// Its request waits to be sent.
    Queued,
    /// Its request has been sent once, and counts against the limit on those.
    Requesting,
    /// Its request has timed out at least once.
    Insisting,
    /// It knows the peer's id, and its reply waits to be sent.
    Replying,
    Connected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// An id names it.
    Open,
    /// It was closed with packets in flight.
    Draining,
    /// It was made by a peer's request, or lingers after it was closed.
    Passive,
}

pub(crate) struct Endpoint {
    pub(crate) window: SendWindow,
    /// Packets before this PSN are plain: they have room, ask nothing, and overtake nothing.
    pub(crate) gate: Psn,
    pub(crate) inbox: ReceiveWindow,
    /// The header of an active message that needs only to be delivered.
    pub(crate) awaited: Awaited,
    /// Its id on the wire, and its peer's.
    pub(crate) id: u32,
    pub(crate) peer_id: u32,
    pub(crate) to: Destination,
    pub(crate) route: u32,
    pub(crate) packets: PacketList,
    /// How many of those are not of the kind [`Inline`](crate::packets::Kind::Inline).
    pub(crate) special: u32,
    /// The bytes that fit in a packet on its path, after the header.
    pub(crate) max_payload: u16,
    pub(crate) waiters: Waiters,
    pub(crate) held: HeldList,
    pub(crate) timer: Timer,
    pub(crate) retry: Retry,
    /// The serial that pairs it with the peer's, if it is connected to an interface.
    pub(crate) serial: u32,
    pub(crate) to_iface: bool,
    pub(crate) path: u8,
    pub(crate) link: Link,
    pub(crate) role: Role,
    /// Why it can send nothing more.
    pub(crate) failure: Option<Cause>,
    /// It accepts no more packets.
    pub(crate) deaf: bool,
    /// It has stopped repeating its reply, which the peer never acknowledged.
    pub(crate) dormant: bool,
    pub(crate) owes_ack: bool,
    pub(crate) owes_probe: bool,
    pub(crate) in_chores: bool,
    /// The interface's flush waits for the packet `flush_mark`.
    pub(crate) marked: bool,
    pub(crate) flush_mark: Psn,
    /// While it is passive: a second of the clock, and what had been received by then.
    pub(crate) quiet_since: u32,
    pub(crate) quiet_mark: Psn,
}

impl Endpoint {
    pub(crate) fn new(id: u32, path: u8, max_window: u16) -> Endpoint {
        Endpoint {
            window: SendWindow::new(max_window),
            gate: Psn::FIRST,
            inbox: ReceiveWindow::new(),
            awaited: Awaited::NOTHING,
            id,
            peer_id: wire::NO_ENDPOINT,
            to: Destination::default(),
            route: NO_ROUTE,
            packets: PacketList::default(),
            special: 0,
            max_payload: 0,
            waiters: Waiters::default(),
            held: HeldList::default(),
            timer: Timer::default(),
            retry: Retry::default(),
            serial: 0,
            to_iface: false,
            path,
            link: Link::Unconnected,
            role: Role::Open,
            failure: None,
            deaf: false,
            dormant: false,
            owes_ack: false,
            owes_probe: false,
            in_chores: false,
            marked: false,
            flush_mark: Psn::FIRST,
            quiet_since: 0,
            quiet_mark: Psn::FIRST,
        }
    }

    #[inline(always)]
    pub(crate) fn index(&self) -> u32 {
        self.id & INDEX_MASK
    }

    pub(crate) fn state(&self) -> EpState {
        match (self.failure, self.link) {
            (Some(cause), _) => EpState::Failed(cause),
            (None, Link::Unconnected) => EpState::Unconnected,
            (None, _) => EpState::Connected,
        }
    }

    #[inline]
    pub(crate) fn knows_peer(&self) -> bool {
        self.peer_id != wire::NO_ENDPOINT
    }

    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.window.next() != self.gate
    }

    #[inline]
    pub(crate) fn close_gate(&mut self) {
        self.gate = self.window.next();
    }

    /// The header of the next packet, which uses up its PSN.
    #[inline(always)]
    pub(crate) fn take_header(&mut self, flags: u32) -> Header {
        Header {
            kind: self.peer_id | flags,
            psn: self.window.take(),
            ack: self.inbox.received(),
        }
    }

    /// Lets active messages take the short way in, unless there is more to do for them.
    #[inline]
    pub(crate) fn update_awaited(&mut self) {
        let plain = self.link == Link::Connected && !self.deaf && !self.inbox.has_gap();
        self.awaited = match plain {
            true => Awaited::message(self.id, self.inbox.expected(), self.window.acked()),
            false => Awaited::NOTHING,
        };
    }
}

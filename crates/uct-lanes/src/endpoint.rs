//! The state of an endpoint, and the table of them.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::sync::Arc;

use slab::Slab;

use crate::inbound::Assembly;
use crate::link::Link;
use crate::wire::{Greeting, Packet, Port, Request};
use crate::{Close, Error, ErrorHandler, Failure};

/// Names an endpoint of one worker. It stops working when the endpoint ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EndpointId(NonZeroU64);

impl EndpointId {
    /// The high half is random, so that a stale or forged id on the wire names nothing.
    pub(crate) fn new(index: usize, check: u32) -> EndpointId {
        EndpointId(
            NonZeroU64::new(u64::from(check) << 32 | index as u64).unwrap_or(NonZeroU64::MAX),
        )
    }

    /// A small number that no other endpoint of the worker has, to index a table of your own.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.bits() as u32 as usize
    }

    #[inline(always)]
    pub(crate) fn bits(self) -> u64 {
        self.0.get()
    }
}

impl fmt::Display for EndpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:x}", self.index(), self.bits() >> 32)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// A socket's client, before the server has chosen lanes.
    Dialing,
    /// It has proposed lanes.
    Requesting,
    /// It has connected the lanes that the peer proposed, and waits for the peer to do so.
    Replied,
    Open,
    /// It has failed or finished closing, and still has its lanes.
    Ending,
    /// The lanes are discarded, and some still hold buffers.
    Discarded,
    /// Only the event of its end is left to take.
    Ended,
}

/// How far a close by flush has come. Each step waits until the endpoint has no requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Farewell {
    #[default]
    NotBegun,
    Draining,
    Flushing,
    Said,
}

/// What a short message needs, while nothing is ahead of it.
#[derive(Clone, Copy)]
pub(crate) struct Gate {
    pub(crate) ep: uct::EpId,
    pub(crate) iface: usize,
    /// One more than the longest payload that may pass.
    pub(crate) limit: usize,
}

/// The receiving side of flow control, in bytes as [`charge`](crate::wire::charge) counts them.
pub(crate) struct Window {
    pub(crate) size: usize,
    /// Of messages that wait here.
    pub(crate) held: usize,
    /// Of those that are gone, of which the peer has not been told.
    pub(crate) owed: usize,
}

impl Window {
    /// A quarter of what is not held is owed. Less leaves the peer room enough to go on.
    #[inline(always)]
    pub(crate) fn is_due(&self) -> bool {
        4 * self.owed + self.held >= self.size && self.owed != 0
    }
}

pub(crate) struct Endpoint {
    pub(crate) id: EndpointId,
    /// Its id while packets may name it, and otherwise one that leads elsewhere.
    pub(crate) heard_as: u64,
    pub(crate) gate: Option<Gate>,
    /// What is left of the peer's window.
    pub(crate) credit: usize,
    pub(crate) window: Window,
    pub(crate) link: Link,
    pub(crate) state: State,
    pub(crate) farewell: Farewell,
    /// Whether it is on the worker's list of those with something to send.
    pub(crate) scheduled: bool,
    /// Whether `queue` waits for a fence to complete.
    pub(crate) fenced: bool,
    /// Short answers and notices, which go before all else.
    pub(crate) notes: VecDeque<Packet>,
    /// Requests that move data for the peer's sake. They never wait for `queue`.
    pub(crate) service: VecDeque<usize>,
    /// The user's requests, in order.
    pub(crate) queue: VecDeque<usize>,
    /// All its requests, queued or not.
    pub(crate) requests: Vec<usize>,
    pub(crate) assembly: Option<Assembly>,
    /// Its offers among the unexpected messages.
    pub(crate) offers: usize,
    pub(crate) about: Box<About>,
}

/// What the data path seldom needs.
#[derive(Default)]
pub(crate) struct About {
    pub(crate) name: Option<String>,
    pub(crate) user_data: u64,
    pub(crate) keepalive: bool,
    /// Whether it is on the list of those to probe.
    pub(crate) probed: bool,
    /// A probe is due, and its lane has not taken it yet.
    pub(crate) owes_probe: bool,
    pub(crate) serial: u64,
    /// Whether the user has its id.
    pub(crate) known: bool,
    pub(crate) peer: Peer,
    /// A request of the peer's that crossed ours, and lost.
    pub(crate) crossed: Option<(usize, Request)>,
    pub(crate) socket: Option<usize>,
    /// Ours and the peer's.
    pub(crate) socket_addresses: Option<(SocketAddr, SocketAddr)>,
    pub(crate) closes: Vec<(Close, u64)>,
    /// Why an operation without a token was not sent, for the next flush to report.
    pub(crate) unreported: Option<Error>,
    /// Whether a message was given up because the peer closed.
    pub(crate) lost_messages: bool,
    pub(crate) told_of_backlog: bool,
    pub(crate) failure: Option<Arc<Failure>>,
    pub(crate) handler: Option<ErrorHandler>,
}

#[derive(Default)]
pub(crate) struct Peer {
    pub(crate) uid: u64,
    pub(crate) name: String,
    pub(crate) cpu_atomics: bool,
    /// Its end of each lane.
    pub(crate) ports: Vec<Port>,
    /// Our interface and its address, for letters.
    pub(crate) letterbox: Option<(usize, Vec<u8>)>,
    pub(crate) serial: u64,
    pub(crate) window: usize,
    pub(crate) closing: bool,
    pub(crate) has_backlog: bool,
    pub(crate) said_bye: bool,
}

impl Endpoint {
    pub(crate) fn new(
        id: EndpointId,
        state: State,
        window: usize,
        link: Link,
        about: About,
    ) -> Endpoint {
        Endpoint {
            id,
            heard_as: !id.bits(),
            gate: None,
            credit: 0,
            window: Window {
                size: window,
                held: 0,
                owed: 0,
            },
            link,
            state,
            farewell: Farewell::NotBegun,
            scheduled: false,
            fenced: false,
            notes: VecDeque::new(),
            service: VecDeque::new(),
            queue: VecDeque::new(),
            requests: Vec::new(),
            assembly: None,
            offers: 0,
            about: Box::new(about),
        }
    }

    pub(crate) fn name(&self) -> &str {
        self.about.name.as_ref().unwrap_or(&self.about.peer.name)
    }

    pub(crate) fn is_wiring_up(&self) -> bool {
        matches!(
            self.state,
            State::Dialing | State::Requesting | State::Replied
        )
    }

    pub(crate) fn is_over(&self) -> bool {
        matches!(self.state, State::Ending | State::Discarded | State::Ended)
    }

    pub(crate) fn greeting(&self) -> Greeting {
        Greeting {
            endpoint: self.id.bits(),
            serial: self.about.serial,
            window: self.window.size,
            keepalive: self.about.keepalive,
        }
    }

    /// Why its operations end, once it is over.
    pub(crate) fn error(&self) -> Error {
        self.about
            .failure
            .clone()
            .map_or(Error::Closing, Error::Failed)
    }

    /// Opens the gate if nothing is ahead of a new operation, and otherwise closes it.
    pub(crate) fn set_gate(&mut self) {
        let clear = self.state == State::Open
            && self.farewell == Farewell::NotBegun
            && !self.fenced
            && self.queue.is_empty()
            && self.notes.is_empty();
        let plan = &self.link.plan;
        self.gate = clear.then(|| Gate {
            ep: self.link.eps[0],
            iface: plan.lanes[0].iface,
            limit: match plan.max_tag {
                0 => plan.thresholds.rendezvous.min(plan.thresholds.short + 1),
                _ => 0,
            },
        });
    }
}

#[derive(Default)]
pub(crate) struct Endpoints {
    pub(crate) all: Slab<Endpoint>,
    /// Those with something to send or to tear down, by index.
    pub(crate) scheduled: VecDeque<usize>,
}

impl Endpoints {
    pub(crate) fn get(&self, id: EndpointId) -> Result<&Endpoint, Error> {
        let ep = self.all.get(id.index()).filter(|ep| ep.id == id);
        ep.ok_or(Error::UnknownEndpoint(id))
    }

    #[inline(always)]
    pub(crate) fn find(&mut self, bits: u64) -> Option<&mut Endpoint> {
        self.all
            .get_mut(bits as u32 as usize)
            .filter(|ep| ep.id.bits() == bits)
    }

    pub(crate) fn get_mut(&mut self, id: EndpointId) -> Result<&mut Endpoint, Error> {
        self.find(id.bits()).ok_or(Error::UnknownEndpoint(id))
    }

    /// The endpoint that a packet names, if it takes packets.
    #[inline(always)]
    pub(crate) fn addressee(&mut self, bits: u64) -> Option<&mut Endpoint> {
        self.all
            .get_mut(bits as u32 as usize)
            .filter(|ep| ep.heard_as == bits)
    }

    pub(crate) fn schedule(&mut self, index: usize) {
        if !std::mem::replace(&mut self.all[index].scheduled, true) {
            self.scheduled.push_back(index);
        }
    }

    /// Has a short packet sent, unless the endpoint is over.
    pub(crate) fn note(&mut self, id: EndpointId, packet: Packet) {
        if let Some(ep) = self.find(id.bits()).filter(|ep| !ep.is_over()) {
            ep.notes.push_back(packet);
            self.schedule(id.index());
        }
    }
}

//! What all the endpoints of an interface draw on, and the sending of new packets.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use uct_api::transport::{Arbiter, Blocked, DomainId};
use uct_api::{Cause, Counters, Error, SetupError};
use uct_ib_mlx5::Port;

use crate::endpoint::{Endpoint, Link};
use crate::events::Events;
use crate::packets::{Kind, Packets};
use crate::protocol::wire::ACK_REQUEST;
use crate::protocol::{Held, Nanos, Timing};
use crate::routes::Routes;
use crate::send_queue::{Position, SendQueue};
use crate::timers::{Stopwatch, Timers};
use crate::{UdConfig, UdStats};

/// Completions that may wait for the handler beyond one for each packet record.
const SPARE_EVENTS: usize = 1024;

/// All of the send half but its endpoints. The lists hold endpoints by index.
pub(crate) struct Shared {
    // First, so that the QP stops before the buffers of its operations are freed.
    pub(crate) queue: SendQueue,
    pub(crate) packets: Packets,
    pub(crate) routes: Routes,
    pub(crate) timers: Timers,
    pub(crate) timing: Timing,
    pub(crate) held: Held,
    pub(crate) events: Events,
    /// Something other than a CQE needs `progress` to look.
    pub(crate) attention: bool,
    /// Those with a control packet or a resend to post, or that are closed and have drained.
    pub(crate) chores: VecDeque<u32>,
    /// Those with a connection request to send, and those with a reply.
    pub(crate) requests: VecDeque<u32>,
    pub(crate) replies: VecDeque<u32>,
    /// How many are [`Link::Requesting`].
    pub(crate) requesting: usize,
    /// How many the interface's flush waits for.
    pub(crate) marked: usize,
    /// A send found no record or buffer, and packets that asked nothing may be holding them.
    pub(crate) shortage: bool,
    /// Those have been asked about since there last was plenty.
    pub(crate) swept: bool,
    /// Who posted each WQE that points at a caller's memory, and may not have run yet.
    pub(crate) borrowers: VecDeque<(Position, u32)>,
    pub(crate) arbiter: Arbiter,
    /// Why the QP has stopped for good.
    pub(crate) dead: Option<Cause>,
    pub(crate) counters: Counters,
    pub(crate) stats: UdStats,
    pub(crate) max_window: u16,
    pub(crate) max_payload: usize,
    pub(crate) put: bool,
    pub(crate) domain: DomainId,
    pub(crate) port: Port,
}

/// What a new packet takes besides a record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Nothing,
    Buffer,
    Completion,
}

impl Shared {
    pub(crate) fn new(
        port: Port,
        queue: SendQueue,
        config: &UdConfig,
    ) -> Result<Shared, SetupError> {
        let domain = port.device().domain();
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let seed = hasher.hash_one((port.address(), queue.qp().number()));
        Ok(Shared {
            queue,
            packets: Packets::new(
                domain,
                config.max_in_flight,
                config.bounce_buffers,
                port.mtu(),
            )?,
            routes: Routes::default(),
            timers: Timers::new(port.now().as_nanos() as Nanos),
            timing: Timing::new(config.min_timeout, config.peer_timeout, seed),
            held: Held::new(config.max_held),
            events: Events::default(),
            attention: false,
            chores: VecDeque::new(),
            requests: VecDeque::new(),
            replies: VecDeque::new(),
            requesting: 0,
            marked: 0,
            shortage: false,
            swept: false,
            borrowers: VecDeque::new(),
            arbiter: Arbiter::new(config.max_waiters),
            dead: None,
            counters: Counters::default(),
            stats: UdStats::default(),
            max_window: config.window as u16,
            max_payload: port.mtu() - crate::protocol::wire::HEADER,
            put: config.put,
            domain: DomainId::of(domain),
            port,
        })
    }

    /// Inside a batch `progress` rings the doorbell, or a caller could wait for what was never sent.
    #[inline(always)]
    pub(crate) fn wants_attention(&self) -> bool {
        self.attention || self.queue.in_batch()
    }

    pub(crate) fn now(&self) -> Nanos {
        self.port.now().as_nanos() as Nanos
    }

    /// Counts a refusal, and remembers the reason in case it happened in a turn.
    pub(crate) fn refuse(&mut self, ep: Option<u32>, blocked: Blocked) -> Error {
        self.arbiter.note_refusal(ep, blocked);
        self.counters.no_resource += 1;
        Error::NoResource
    }

    /// Whether another completion can wait for the handler. `extra` is for those that must get
    /// through when flushes have used up the rest.
    #[inline]
    pub(crate) fn has_event_room(&self, extra: usize) -> bool {
        self.events.len() < self.packets.limit() + SPARE_EVENTS + extra
    }

    /// Notes that records or buffers came back.
    #[inline]
    pub(crate) fn release(&mut self) {
        self.swept =
            self.swept && !(self.packets.plenty() > 1 && self.packets.has_plenty_of_buffers());
        self.arbiter.release();
        self.attention |= self.arbiter.runnable() != 0;
    }

    fn run_short(&mut self) -> Blocked {
        if !std::mem::replace(&mut self.swept, true) {
            (self.shortage, self.attention) = (true, true);
        }
        Blocked::Shared
    }
}

impl Endpoint {
    /// Checks that it can take operations, and that none would overtake its waiters.
    #[inline]
    pub(crate) fn check_usable(&self, shared: &mut Shared) -> Result<(), Error> {
        if let Some(cause) = self.failure {
            return Err(Error::Failed(cause));
        }
        if self.waiters.is_empty() || shared.arbiter.is_turn_of(self.index()) {
            return Ok(());
        }
        Err(shared.refuse(None, Blocked::Unknown))
    }

    /// Checks that a new packet can be sent.
    #[inline]
    pub(crate) fn admit(&mut self, shared: &mut Shared, need: Need) -> Result<(), Error> {
        self.check_usable(shared)?;
        if self.link == Link::Unconnected {
            return Err(Error::NotConnected);
        }
        self.check_resources(shared, need)
            .map_err(|blocked| shared.refuse(Some(self.index()), blocked))
    }

    #[inline]
    fn check_resources(&mut self, shared: &mut Shared, need: Need) -> Result<(), Blocked> {
        if self.link != Link::Connected {
            return Err(Blocked::Own);
        }
        // A hole goes ahead of new packets, which the peer could only hold or drop.
        if self.window.due().is_some() && !self.resend(shared) {
            return Err(Blocked::Shared);
        }
        let packets = &mut shared.packets;
        let (spare, plenty) = match need {
            Need::Buffer if !packets.has_plenty_of_buffers() => {
                (packets.spare().min(packets.spare_buffers()), false)
            }
            _ => (packets.spare(), packets.plenty() != 0),
        };
        // In a shortage an endpoint gets no more than it leaves, so a silent peer cannot take all.
        let over_share = !plenty && usize::from(self.window.in_flight()) >= spare.max(1);
        if self.window.room() == 0 || over_share {
            if !self.window.awaits_answer() {
                self.ask(shared);
            }
            if over_share {
                shared.run_short();
            }
            return Err(Blocked::Own);
        }
        if spare == 0 || !packets.prepare() {
            return Err(shared.run_short());
        }
        if !shared.queue.has_room() || need == Need::Completion && !shared.has_event_room(0) {
            return Err(Blocked::Shared);
        }
        Ok(())
    }

    /// The flag for the header of an admitted packet, if it should ask for an acknowledgement.
    #[inline]
    pub(crate) fn ask_flag(&self, shared: &Shared, need: Need) -> u32 {
        let ask = match need {
            Need::Nothing => false,
            Need::Buffer => !shared.packets.has_plenty_of_buffers(),
            Need::Completion => true,
        };
        let due = self.owes_probe || self.window.until_ask() == 0;
        match ask || due || shared.packets.plenty() <= 1 {
            true => ACK_REQUEST,
            false => 0,
        }
    }

    /// A packet has been posted with these `flags`, and plain ones may follow.
    #[inline]
    pub(crate) fn note_sent(&mut self, shared: &mut Shared, flags: u32) {
        // It carried the acknowledgement, but only a bare header can carry a NACK.
        self.owes_ack &= self.inbox.has_gap();
        if flags & ACK_REQUEST != 0 {
            self.note_asked(shared);
        } else if !self.timer.is_set() {
            shared.timers.start(self.index(), &mut self.timer);
        }
        let plain = match self.waiters.is_empty() && !shared.arbiter.is_turn_of(self.index()) {
            true => self.window.room().min(self.window.until_ask()),
            false => 0,
        };
        self.gate = self.window.next().plus(plain);
        shared.queue.open(shared.packets.plenty());
    }

    /// The peer has been asked to acknowledge everything.
    pub(crate) fn note_asked(&mut self, shared: &mut Shared) {
        let unambiguous = self.window.has_unasked() && !self.window.is_repairing();
        self.owes_probe = false;
        self.window.note_asked();
        // Or steady sending would put off the timeout of a silent peer.
        if self.retry.tries() == 0 || !self.timer.is_set() {
            shared.timers.start(self.index(), &mut self.timer);
        }
        let timers = &shared.timers;
        if unambiguous && timers.may_measure && timers.stopwatch.is_none() {
            shared.timers.may_measure = false;
            shared.timers.stopwatch = Some(Stopwatch {
                ep: self.index(),
                psn: self.window.next().previous(),
                started: shared.now(),
            });
        }
    }

    /// Sees to it that the peer is asked about every packet in flight.
    pub(crate) fn ask(&mut self, shared: &mut Shared) {
        if self.window.has_unasked() && self.link == Link::Connected {
            self.owes_probe = true;
            self.schedule_chores(shared);
        }
    }

    #[inline]
    pub(crate) fn schedule_chores(&mut self, shared: &mut Shared) {
        self.close_gate();
        if !std::mem::replace(&mut self.in_chores, true) {
            shared.chores.push_back(self.index());
            shared.attention = true;
        }
    }

    /// Checks that a marker can be added. In a shortage, markers may not follow each other.
    pub(crate) fn admit_marker(&mut self, shared: &mut Shared) -> Result<(), Error> {
        let packets = &mut shared.packets;
        let repeated = || self.packets.last().map(|last| packets.kind(last)) == Some(Kind::Marker);
        let blocked = if packets.plenty() == 0 && repeated() {
            Blocked::Shared
        } else if packets.spare() > 1 && packets.prepare() {
            return Ok(());
        } else {
            shared.run_short()
        };
        Err(shared.refuse(Some(self.index()), blocked))
    }
}

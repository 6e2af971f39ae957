//! Tagged receives that an adapter holds and matches.
//!
//! One interface holds them, and each is older than any receive in software that could take the
//! same message. A message that reaches software, and belongs to a receive in the adapter, has them
//! all recalled. It waits for that, with every tagged message behind it.

use std::collections::VecDeque;

use slab::Slab;
use uct::{Content, MatchResult, ReceiveId, Sender};

use crate::event::Body;
use crate::mail::Mail;
use crate::matching::{Pattern, Ranked};
use crate::messages::{Arrival, Receive};
use crate::wire::{MAX_HEAD, Offer, Packet, charge};
use crate::worker::Core;
use crate::{Cause, EndpointId, Error, Worker};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// It is to go on waiting in software.
    Recalled,
    /// A message has taken it.
    Taken,
    Canceled,
}

struct Held {
    id: ReceiveId,
    stage: Stage,
    /// Its buffer must stay, pinned and untouched, until the interface ends the receive.
    entry: Ranked<Receive>,
}

impl Held {
    fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Open | Stage::Recalled)
    }
}

#[derive(Default)]
pub(crate) struct Offload {
    /// The interface, once an endpoint has had a tag lane.
    pub(crate) iface: Option<usize>,
    held: Slab<Held>,
    /// How many of those a message could still take.
    waiting: usize,
    /// Messages that wait for the end of a recall, with their tags. The windows bound them.
    deferred: VecDeque<(u64, Arrival)>,
    /// The endpoint that caused the last recall. Receives stay in software while it lives.
    spoiler: Option<EndpointId>,
    /// Messages that the adapter has matched.
    pub(crate) matches: u64,
}

impl Offload {
    #[inline(always)]
    pub(crate) fn waiting(&self) -> usize {
        self.waiting
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// Whether software cannot tell yet which receive a message with `tag` belongs to.
    pub(crate) fn obstructs(&self, tag: u64) -> bool {
        let takes = |(_, held): (_, &Held)| held.is_waiting() && held.entry.pattern.takes(tag);
        self.waiting != 0 && (!self.deferred.is_empty() || self.held.iter().any(takes))
    }

    /// An endpoint has a tag lane on `iface`.
    pub(crate) fn propose(&mut self, iface: usize) {
        if self.held.is_empty() {
            self.iface = Some(iface);
        }
    }

    fn retire(&mut self, key: usize, stage: Stage) {
        if let Some(held) = self.held.get_mut(key).filter(|held| held.is_waiting()) {
            held.stage = stage;
            self.waiting -= 1;
        }
    }

    fn remove(&mut self, token: u64) -> Option<Held> {
        let held = self.held.try_remove(token as usize)?;
        self.waiting -= usize::from(held.is_waiting());
        Some(held)
    }
}

impl Worker {
    /// Gives a receive to the adapter, or gives it back.
    pub(crate) fn offload(&mut self, pattern: Pattern, receive: Receive) -> Option<Receive> {
        let (core, buffer) = (&mut self.core, &receive.buffer);
        let offload = &mut core.offload;
        let Some(at) = offload.iface else {
            return Some(receive);
        };
        let (iface, port) = (&mut self.ifaces[at], &core.card.ports[at]);
        // An eager message that did not fit would fail its sender, and the CPU reads an offer.
        let suits = buffer.capacity() >= port.max_tag as usize
            && buffer.is_pinned(&core.domains)
            && !buffer.is_on_device();
        let is_spoiled = |id: EndpointId| core.endpoints.get(id).is_ok();
        if !suits
            || !offload.deferred.is_empty()
            || offload.spoiler.is_some_and(is_spoiled)
            || core.posted.may_overlap(pattern)
        {
            return Some(receive);
        }
        let slot = offload.held.vacant_entry();
        let span = buffer.registration(port.device).span(0, buffer.capacity());
        let posted = span.and_then(|span| {
            // SAFETY: `held` keeps the buffer, pinned and untouched, until the interface ends the
            // receive, and the worker drops its interfaces first.
            unsafe { iface.tag_recv_raw(pattern.tag, pattern.mask, span, slot.key() as u64) }
        });
        let Ok(id) = posted else {
            return Some(receive);
        };
        slot.insert(Held {
            id,
            stage: Stage::Open,
            entry: core.posted.rank(pattern, receive),
        });
        offload.waiting += 1;
        None
    }

    /// Asks the adapter to end the receive with this token, if it has one that is waiting.
    pub(crate) fn cancel_offloaded(&mut self, token: u64) -> bool {
        let offload = &mut self.core.offload;
        let is_it = |(_, held): &(_, &Held)| held.is_waiting() && held.entry.receive.token == token;
        let Some(((key, held), iface)) = offload.held.iter().find(is_it).zip(offload.iface) else {
            return false;
        };
        self.ifaces[iface].cancel_tag_recv(held.id);
        offload.retire(key, Stage::Canceled);
        self.core.resume();
        true
    }

    /// Asks for the receives back, newest first, so that no message passes over an older one.
    #[cold]
    pub(crate) fn recall(&mut self) {
        let offload = &mut self.core.offload;
        let Some(iface) = offload.iface.filter(|_| !offload.deferred.is_empty()) else {
            return;
        };
        let all = offload.held.iter_mut().map(|(_, held)| held);
        let mut open: Vec<_> = all.filter(|held| held.stage == Stage::Open).collect();
        open.sort_unstable_by_key(|held| !held.entry.turn);
        for held in open {
            held.stage = Stage::Recalled;
            self.ifaces[iface].cancel_tag_recv(held.id);
        }
    }
}

impl Core {
    /// Keeps a message that [`Offload::obstructs`].
    pub(crate) fn defer(&mut self, tag: u64, arrival: Arrival) {
        if self.offload.deferred.is_empty() {
            self.offload.spoiler = Some(arrival.endpoint);
            self.mail.push_back(Mail::Recall);
        }
        self.offload.deferred.push_back((tag, arrival));
    }

    fn resume(&mut self) {
        while self.offload.waiting == 0
            && let Some((tag, arrival)) = self.offload.deferred.pop_front()
        {
            self.match_tagged(tag, arrival);
        }
    }

    pub(crate) fn on_tag_consumed(&mut self, token: u64) {
        self.offload.retire(token as usize, Stage::Taken);
        self.resume();
    }

    pub(crate) fn on_tag_recv(&mut self, token: u64, result: MatchResult) {
        let Some(held) = self.offload.remove(token) else {
            return;
        };
        match result {
            Ok(matched) => self.on_matched(held.entry.receive, matched),
            Err(_) if held.is_waiting() => self.posted.restore(held.entry),
            Err(uct::Error::Canceled) => self.give_up(held.entry.receive, Error::Canceled),
            Err(_) => self.give_up(held.entry.receive, Error::Lost),
        }
        self.resume();
    }

    fn on_matched(&mut self, mut receive: Receive, matched: uct::Matched) {
        self.offload.matches += 1;
        if matched.is_request {
            let header = &mut [0; MAX_HEAD][..matched.len.min(MAX_HEAD)];
            receive.buffer.read(0, header);
            return self.on_offered(matched.tag, header, Some(receive));
        }
        let Some(from) = self.pass(matched.immediate, matched.len) else {
            return self.give_up(receive, Error::Lost);
        };
        let result = receive.buffer.fit(matched.len);
        self.events
            .push_back(receive.end(result, Some(from), matched.tag));
    }

    /// A message of a tag lane that the adapter has matched with nothing.
    pub(crate) fn on_unexpected(&mut self, message: uct::Unexpected<'_>) {
        let late = message.late.and_then(|it| self.offload.remove(it.token));
        let (tag, late) = (message.tag, late.map(|held| held.entry.receive));
        match message.content {
            Content::Eager { data, immediate } => self.on_eager(tag, immediate, data, late),
            Content::Request { header } => self.on_offered(tag, header, late),
            // No worker uses the adapter's rendezvous, or multi-packet receive.
            _ => self.on_stray(late),
        }
        self.resume();
    }

    fn on_eager(&mut self, tag: u64, to: u64, data: &[u8], receive: Option<Receive>) {
        let Some(id) = self.endpoints.addressee(to).map(|ep| ep.id) else {
            return self.on_stray(receive);
        };
        if let Some(receive) = receive.or_else(|| self.claim(tag)) {
            self.pass(to, data.len());
            return self.fill(receive, id, tag, data);
        }
        let payload = self.copy_payload(data);
        self.keep_tagged(id, tag, Body::Here(payload));
    }

    fn on_offered(&mut self, tag: u64, header: &[u8], receive: Option<Receive>) {
        let parsed = Packet::parse_offer(header);
        let addressed = |(to, offer): (u64, Offer)| Some((self.endpoints.addressee(to)?.id, offer));
        let Some((id, offer)) = parsed.and_then(addressed) else {
            return self.on_stray(receive);
        };
        match receive {
            Some(receive) => {
                self.pass(id.bits(), 0);
                self.take_in(receive, id, tag, &Body::Offered(offer));
            }
            None => self.keep_tagged(id, tag, Body::Offered(offer)),
        }
    }

    /// A message for no endpoint, which may have taken a receive.
    fn on_stray(&mut self, receive: Option<Receive>) {
        if let Some(receive) = receive {
            self.give_up(receive, Error::Lost);
        }
    }

    /// Owes the peer the charge for a message that was never held, if its endpoint is there.
    fn pass(&mut self, to: u64, len: usize) -> Option<EndpointId> {
        let ep = self.endpoints.addressee(to)?;
        let id = ep.id;
        ep.window.owed += charge(len);
        if ep.window.is_due() {
            self.endpoints.schedule(id.index());
        }
        Some(id)
    }

    fn keep_tagged(&mut self, endpoint: EndpointId, tag: u64, body: Body) {
        match self.hold(endpoint, body.charge()) {
            Ok(()) => self.match_tagged(tag, Arrival { endpoint, body }),
            Err(detail) => self.fail(endpoint.index(), Cause::Protocol, detail),
        }
    }
}

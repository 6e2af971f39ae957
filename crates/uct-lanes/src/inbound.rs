//! What an interface delivers: packets, completions and failures.

use uct::{Output, Sender};

use crate::config::MAX_REQUESTS;
use crate::endpoint::State;
use crate::event::{Body, Payload};
use crate::link::IGNORED;
use crate::mail::Mail;
use crate::messages::{Arrival, Receive};
use crate::request::{Awaits, Line, Request, Work};
use crate::transfer::{Transfer, Verb};
use crate::wire::{Class, LETTER, Letter, Offer, Packet, WHOLE_HEAD, charge, charge_of};
use crate::worker::Core;
use crate::{Cause, EndpointId, Error, Event, Message};

/// A message whose packets are still coming.
pub(crate) struct Assembly {
    pub(crate) tag: u64,
    pub(crate) len: usize,
    filled: usize,
    pub(crate) sink: Sink,
}

pub(crate) enum Sink {
    Matched(Receive),
    Unmatched(Class, Vec<u8>),
}

/// Why a packet ends its endpoint.
enum Fault {
    Protocol(&'static str),
    Access,
}

pub(crate) struct Inbound<'a> {
    pub(crate) core: &'a mut Core,
    pub(crate) iface: usize,
}

impl uct::Handler for Inbound<'_> {
    #[inline(always)]
    fn on_am(&mut self, _: &mut impl Sender, packet: uct::Message<'_>) {
        if packet.id() == Class::Tag.id()
            && let Some((to, tag, data)) = Packet::parse_whole(packet.data())
            && let Some(ep) = self.core.endpoints.addressee(to)
            && self.core.offload.waiting() == 0
            && let Some(receive) = self.core.posted.take(tag)
        {
            let id = ep.id;
            ep.window.owed += charge_of(data);
            if ep.window.is_due() {
                self.core.endpoints.schedule(id.index());
            }
            return self.core.fill(receive, id, tag, data);
        }
        // As a new value, so that `packet` need not be in memory on the way above.
        self.core.on_packet((self.iface, packet));
    }

    fn on_complete(&mut self, _: &mut impl Sender, done: uct::Completion<'_>) {
        if done.token != IGNORED {
            self.core.on_lane_complete(done);
        }
    }

    fn on_tag_consumed(&mut self, _: &mut impl Sender, token: u64) {
        self.core.on_tag_consumed(token);
    }

    fn on_tag_recv(
        &mut self,
        _: &mut impl Sender,
        receive: uct::Receive,
        result: uct::MatchResult,
    ) {
        self.core.on_tag_recv(receive.token, result);
    }

    fn on_unexpected(&mut self, _: &mut impl Sender, message: uct::Unexpected<'_>) {
        self.core.on_unexpected(message);
    }

    fn on_error(&mut self, _: &mut impl Sender, ep: uct::EpId, failure: uct::Failure) {
        let owner = self.core.owners[self.iface].get(ep.index() as usize);
        if let Some(&Some((lane, id))) = owner
            && lane == ep
            && self.core.endpoints.get(id).is_ok()
        {
            let detail = format!("{}: {}", failure.path, failure.detail);
            self.core
                .fail(id.index(), Cause::Lane(failure.cause), detail);
        }
    }
}

impl Core {
    fn on_lane_complete(&mut self, done: uct::Completion<'_>) {
        let key = done.token as usize;
        let request = &mut self.requests[key];
        request.in_flight -= 1;
        match (done.output, &mut request.buffer) {
            (Output::Bytes(bytes), Some(buffer)) => {
                buffer.write(request.filled, bytes);
                request.filled += bytes.len();
            }
            (Output::Value(value), _) => request.value = value,
            _ => {}
        }
        // The lane's report follows, and says more than this completion does.
        if done.result.is_err()
            && self.endpoints.all[request.endpoint.index()].state != State::Discarded
        {
            request.broken = true;
        }
        self.settle(key);
    }

    #[inline(never)]
    fn on_packet(&mut self, (iface, whole): (usize, uct::Message<'_>)) {
        if whole.id() == LETTER {
            match Letter::open(whole.data()) {
                Ok(letter) => self.mail.push_back(Mail::Received(iface, letter)),
                Err(problem) => uct_support::log::debug!(problem, "a wire-up message was dropped"),
            }
            return;
        }
        let Some((to, rest)) = Packet::addressee(whole.data()) else {
            return;
        };
        let parsed = Packet::parse(whole.id(), rest);
        let Some(id) = self.endpoints.addressee(to).map(|ep| ep.id) else {
            if let Some((Packet::Ping { from }, address)) = parsed {
                let letter =
                    Letter::reset(from, "it answered a probe that it has no such endpoint");
                self.mail
                    .push_back(Mail::Answer(iface, address.to_vec(), letter));
            }
            return;
        };
        let outcome = match parsed {
            None => Err(Fault::Protocol(
                "it sent a packet that is cut short, or of no known kind",
            )),
            Some((Packet::Whole { class, tag }, data)) => {
                let held = self.hold(id, charge(data.len())).map_err(Fault::Protocol);
                held.map(|()| {
                    let payload = match whole.keep() {
                        Ok(kept) => Payload::Kept(kept),
                        Err(packet) => self.copy_payload(&packet.data()[WHOLE_HEAD..]),
                    };
                    self.deliver(id, class, tag, Body::Here(payload));
                })
            }
            Some((packet, data)) => self.act_on(id, packet, data),
        };
        match outcome {
            Ok(()) => {}
            Err(Fault::Protocol(detail)) => self.fail(id.index(), Cause::Protocol, detail),
            Err(Fault::Access) => self.refuse_access(id.index()),
        }
    }

    pub(crate) fn refuse_access(&mut self, index: usize) {
        let detail = "its region is gone, or does not allow the operation";
        self.fail(index, Cause::Lane(uct::Cause::PeerAccess), detail);
    }

    fn act_on(&mut self, id: EndpointId, packet: Packet, data: &[u8]) -> Result<(), Fault> {
        let ep = &mut self.endpoints.all[id.index()];
        if ep.notes.len() + ep.service.len() > 3 * MAX_REQUESTS {
            return Err(Fault::Protocol(
                "it has asked for more answers than it can be waiting for",
            ));
        }
        match packet {
            Packet::Whole { .. } | Packet::Ping { .. } => {}
            Packet::First { class, tag, len } => self.on_first(id, class, tag, len, data)?,
            Packet::More => self.on_more(id, data)?,
            Packet::Offer { class, tag, offer } => self.on_offer(id, class, tag, offer)?,
            Packet::Pull {
                request,
                reply_to,
                len,
            } => self.on_pull(id, request, reply_to, len)?,
            Packet::Data { request, offset } => self.on_data(id, request, offset, data)?,
            Packet::Done { request, value } => {
                let request = self.waiting(id, request, [Awaits::Verdict, Awaits::Done])?;
                (request.awaits, request.value) = (Awaits::Nothing, value);
                let key = request.key() as usize;
                self.settle(key);
            }
            Packet::Decline { request } => {
                let request = self.waiting(id, request, [Awaits::Verdict])?;
                (request.awaits, request.result) = (Awaits::Nothing, Err(Error::Declined));
                let (key, unheard) = (request.key() as usize, request.token.is_none());
                let about = &mut self.endpoints.all[id.index()].about;
                about.lost_messages |= unheard && about.peer.closing;
                self.settle(key);
            }
            Packet::Credit(bytes) => {
                ep.credit = ep.credit.saturating_add(bytes).min(ep.about.peer.window);
                if !ep.queue.is_empty() {
                    self.endpoints.schedule(id.index());
                }
            }
            Packet::Put { region, offset } => {
                let region = self.regions.get(region);
                region
                    .and_then(|region| region.write(offset, data))
                    .ok_or(Fault::Access)?;
            }
            Packet::Get {
                request,
                region,
                offset,
                len,
            } => {
                let region = self
                    .regions
                    .get(region)
                    .filter(|region| region.covers(offset, len));
                let region = region.ok_or(Fault::Access)?.clone();
                let answer = self.enqueue(id, Line::Service, Work::Fence, None, None);
                answer.region = Some((region, offset));
                let key = answer.key() as usize;
                self.stream(id, key, request, len);
            }
            Packet::Atomic {
                request,
                region,
                offset,
                op,
            } => {
                let region = self.regions.get(region).filter(|_| self.card.cpu_atomics);
                let value = region
                    .and_then(|region| region.apply(offset, op))
                    .ok_or(Fault::Access)?;
                if request != 0 {
                    self.endpoints.note(id, Packet::Done { request, value });
                }
            }
            Packet::Sync { request } => {
                self.enqueue(id, Line::Service, Work::Acknowledge(request), None, None);
                self.endpoints.schedule(id.index());
            }
            Packet::Ready if ep.state == State::Replied => self.open(id),
            Packet::Ready => return Err(Fault::Protocol("it finished wire-up twice")),
            Packet::Closing => {
                ep.about.peer.closing = true;
                self.begin_farewell(id);
            }
            Packet::Backlog => {
                ep.about.peer.has_backlog = true;
                self.endpoints.schedule(id.index());
            }
            Packet::Bye => {
                ep.about.peer.said_bye = true;
                self.begin_farewell(id);
            }
        }
        Ok(())
    }

    /// The request of this endpoint that the peer names, if it waits for such an answer.
    fn waiting<const N: usize>(
        &mut self,
        endpoint: EndpointId,
        id: u64,
        expected: [Awaits; N],
    ) -> Result<&mut Request, Fault> {
        let request = self.requests.get_mut(id as u32 as usize);
        match request.filter(|request| request.id == id && request.endpoint == endpoint) {
            Some(request) if expected.contains(&request.awaits) => Ok(request),
            _ => Err(Fault::Protocol(
                "it answered a request that does not wait for that",
            )),
        }
    }

    /// Counts a message that has to wait here against the endpoint's window.
    pub(crate) fn hold(&mut self, id: EndpointId, charge: usize) -> Result<(), &'static str> {
        let window = &mut self.endpoints.all[id.index()].window;
        if charge > window.size - window.held {
            return Err("it sent more than its window allows");
        }
        window.held += charge;
        if window.is_due() {
            self.endpoints.schedule(id.index());
        }
        Ok(())
    }

    pub(crate) fn copy_payload(&mut self, data: &[u8]) -> Payload {
        let mut bytes = self.scrap(data.len());
        bytes.extend_from_slice(data);
        Payload::Copied(bytes)
    }

    /// Passes on a message that is held.
    fn deliver(&mut self, endpoint: EndpointId, class: Class, tag: u64, body: Body) {
        if class == Class::Tag {
            return self.match_tagged(tag, Arrival { endpoint, body });
        }
        let unclaimed = matches!(body, Body::Offered(_)).then(|| self.signal.clone());
        self.events.push_back(Event::Message(Message {
            endpoint,
            header: tag,
            body,
            unclaimed,
        }));
    }

    fn on_offer(
        &mut self,
        id: EndpointId,
        class: Class,
        tag: u64,
        offer: Offer,
    ) -> Result<(), Fault> {
        self.hold(id, charge(0)).map_err(Fault::Protocol)?;
        self.deliver(id, class, tag, Body::Offered(offer));
        Ok(())
    }

    fn on_first(
        &mut self,
        id: EndpointId,
        class: Class,
        tag: u64,
        len: usize,
        data: &[u8],
    ) -> Result<(), Fault> {
        if self.endpoints.all[id.index()].assembly.is_some() {
            return Err(Fault::Protocol("it began a message inside another"));
        }
        self.hold(id, charge(len)).map_err(Fault::Protocol)?;
        let receive = (class == Class::Tag).then(|| self.claim(tag)).flatten();
        let sink = receive.map_or_else(|| Sink::Unmatched(class, self.scrap(len)), Sink::Matched);
        self.endpoints.all[id.index()].assembly = Some(Assembly {
            tag,
            len,
            filled: 0,
            sink,
        });
        self.on_more(id, data)
    }

    fn on_more(&mut self, id: EndpointId, data: &[u8]) -> Result<(), Fault> {
        let slot = &mut self.endpoints.all[id.index()].assembly;
        let assembly = slot
            .as_mut()
            .filter(|so_far| data.len() <= so_far.len - so_far.filled);
        let assembly =
            assembly.ok_or(Fault::Protocol("it sent bytes past the end of a message"))?;
        match &mut assembly.sink {
            Sink::Matched(receive) => receive.buffer.write(assembly.filled, data),
            Sink::Unmatched(_, bytes) => bytes.extend_from_slice(data),
        }
        assembly.filled += data.len();
        let Some(Assembly { tag, len, sink, .. }) = slot.take_if(|all| all.filled == all.len)
        else {
            return Ok(());
        };
        match sink {
            Sink::Matched(mut receive) => {
                self.release(id, charge(len));
                let result = receive.buffer.fit(len);
                self.events.push_back(receive.end(result, Some(id), tag));
            }
            Sink::Unmatched(class, bytes) => {
                self.deliver(id, class, tag, Body::Here(Payload::Copied(bytes)))
            }
        }
        Ok(())
    }

    fn on_pull(
        &mut self,
        id: EndpointId,
        request: u64,
        reply_to: u64,
        len: usize,
    ) -> Result<(), Fault> {
        let request = self.waiting(id, request, [Awaits::Verdict])?;
        if len > request.len() {
            return Err(Fault::Protocol("it asked for more than was offered"));
        }
        (request.awaits, request.queued) = (Awaits::Done, true);
        let key = request.key() as usize;
        self.endpoints.all[id.index()].service.push_back(key);
        self.stream(id, key, reply_to, len);
        Ok(())
    }

    /// Has a request in the service queue send `len` bytes to the peer's request `to`.
    fn stream(&mut self, id: EndpointId, key: usize, to: u64, len: usize) {
        let (request, plan) = (
            &mut self.requests[key],
            &self.endpoints.all[id.index()].link.plan,
        );
        let transfer = Transfer::new(
            Verb::Data { request: to },
            len,
            request,
            plan,
            &self.domains,
        );
        request.work = Work::Transfer(transfer);
        self.endpoints.schedule(id.index());
    }

    fn on_data(
        &mut self,
        id: EndpointId,
        request: u64,
        offset: usize,
        data: &[u8],
    ) -> Result<(), Fault> {
        let request = self.waiting(id, request, [Awaits::Data])?;
        let len = request.len();
        let fits = offset.max(request.filled) <= len.wrapping_sub(data.len()) && data.len() <= len;
        let Some(buffer) = request.buffer.as_mut().filter(|_| fits) else {
            return Err(Fault::Protocol("it sent bytes that were not asked for"));
        };
        buffer.write(offset, data);
        request.filled += data.len();
        if request.filled == len {
            request.awaits = Awaits::Nothing;
            let key = request.key() as usize;
            self.settle(key);
        }
        Ok(())
    }
}

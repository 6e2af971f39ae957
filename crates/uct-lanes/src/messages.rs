//! Sending and receiving tagged and active messages.

use uct::{AmId, AnyIface, Ep, EpId, Sender};
use zerocopy::IntoBytes;

use crate::event::{Body, Payload, Received};
use crate::matching::Pattern;
use crate::request::{Line, Work};
use crate::wire::{Class, Offer, Packet, WHOLE_HEAD, charge, charge_of};
use crate::worker::Core;
use crate::{Buffer, Completion, EndpointId, Error, Event, Message, Refused, Worker};

/// The storage of unexpected messages is used again, up to this size and this count.
const SCRAP_SIZE: usize = 16 << 10;
const SCRAPS: usize = 256;
const SCRAP_SLACK: usize = 32;

/// A receive that no message has matched.
pub(crate) struct Receive {
    pub(crate) token: u64,
    pub(crate) buffer: Buffer,
}

/// A tagged message that waits for a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probed {
    /// Its tag.
    pub tag: u64,
    /// Its length.
    pub len: usize,
    /// The endpoint that it came by.
    pub endpoint: EndpointId,
}

impl Receive {
    #[inline(always)]
    pub(crate) fn end(
        self,
        result: Result<(), Error>,
        endpoint: Option<EndpointId>,
        tag: u64,
    ) -> Event {
        let (token, buffer) = (self.token, Some(self.buffer));
        Event::Done(Completion {
            token,
            result,
            buffer,
            endpoint,
            value: tag,
        })
    }
}

/// A tagged message that no receive has matched.
pub(crate) struct Arrival {
    pub(crate) endpoint: EndpointId,
    pub(crate) body: Body,
}

#[inline(always)]
fn am_short(iface: &mut impl Sender, ep: EpId, id: AmId, head: [u64; 2], data: &[u8]) -> bool {
    match iface.ep(ep) {
        Ok(mut lane) => lane.am_short_iov(id, &[head.as_bytes(), data]).is_ok(),
        Err(_) => false,
    }
}

impl Worker {
    /// Sends a copy of `data`, of any length, to the first receive of the peer's that matches `tag`.
    /// There is no completion: if the message is lost, the endpoint fails.
    #[inline]
    pub fn send_tag(&mut self, to: EndpointId, tag: u64, data: &[u8]) -> Result<(), Error> {
        self.send_copy(to, Class::Tag, tag, data)
    }

    /// [`send_tag`](Worker::send_tag) without the copy. The completion gives `buffer` back; for a
    /// long message, only once the peer has received it.
    pub fn send_tag_buffer(
        &mut self,
        to: EndpointId,
        tag: u64,
        buffer: Buffer,
        token: u64,
    ) -> Result<(), Refused> {
        self.send_buffer(to, Class::Tag, tag, buffer, token)
    }

    /// Sends a copy of `data`, of any length, which the peer gets as [`Event::Message`] with `header`.
    #[inline]
    pub fn send_am(&mut self, to: EndpointId, header: u64, data: &[u8]) -> Result<(), Error> {
        self.send_copy(to, Class::Am, header, data)
    }

    /// [`send_am`](Worker::send_am) without the copy. The completion gives `buffer` back.
    pub fn send_am_buffer(
        &mut self,
        to: EndpointId,
        header: u64,
        buffer: Buffer,
        token: u64,
    ) -> Result<(), Refused> {
        self.send_buffer(to, Class::Am, header, buffer, token)
    }

    /// Receives the first message, from any peer, whose tag equals `tag` in the bits of `mask`. The
    /// completion has the message's tag as its `value`. Bytes of the buffer past the message's end
    /// may change.
    #[inline(always)]
    pub fn recv_tag(
        &mut self,
        tag: u64,
        mask: u64,
        buffer: Buffer,
        token: u64,
    ) -> Result<(), Refused> {
        let (core, receive) = (&mut self.core, Receive { token, buffer });
        if core.unexpected.len() != 0
            || core.offload.iface.is_some()
            || core.posted.len() >= core.config.max_requests
        {
            return self.recv_slowly(tag, mask, receive);
        }
        core.posted.push(Pattern { tag, mask }, receive);
        Ok(())
    }

    /// The message that such a receive would take now.
    pub fn probe_tag(&self, tag: u64, mask: u64) -> Option<Probed> {
        let (tag, arrival) = self.core.unexpected.peek(tag, mask)?;
        let (len, endpoint) = (arrival.body.len(), arrival.endpoint);
        Some(Probed { tag, len, endpoint })
    }

    /// Ends a receive that has this token with [`Error::Canceled`]. Returns false if there is none
    /// that no message has matched. One that an adapter holds may still get a message instead.
    pub fn cancel_recv(&mut self, token: u64) -> bool {
        let Some(receive) = self.core.posted.remove(|receive| receive.token == token) else {
            return self.cancel_offloaded(token);
        };
        self.core.give_up(receive, Error::Canceled);
        true
    }

    /// Moves an active message's bytes into `buffer`, from its sender if they did not come with it.
    pub fn receive(&mut self, mut message: Message, buffer: Buffer, token: u64) {
        message.unclaimed = None;
        let (endpoint, receive) = (message.endpoint, Receive { token, buffer });
        self.core
            .take_in(receive, endpoint, message.header, &message.body);
        self.start_fetch(endpoint, &message.body);
    }

    #[inline(never)]
    fn recv_slowly(&mut self, tag: u64, mask: u64, receive: Receive) -> Result<(), Refused> {
        let core = &mut self.core;
        // Messages that match are bounded by the windows, and taking them is how room is made.
        if let Some((tag, Arrival { endpoint, body })) = core.unexpected.take(tag, mask) {
            if let (Body::Offered(_), Some(ep)) = (&body, core.endpoints.find(endpoint.bits())) {
                ep.offers -= 1;
            }
            core.release(endpoint, body.charge());
            core.take_in(receive, endpoint, tag, &body);
            self.start_fetch(endpoint, &body);
            self.core.recycle(body);
        } else if core.posted.len() + core.offload.waiting() < core.config.max_requests {
            let pattern = Pattern { tag, mask };
            if let Some(receive) = self.offload(pattern, receive) {
                self.core.posted.push(pattern, receive);
            }
        } else {
            let error = Error::NoResource("max_requests");
            return Err(Refused {
                error,
                buffer: receive.buffer,
            });
        }
        Ok(())
    }

    fn start_fetch(&mut self, endpoint: EndpointId, body: &Body) {
        if matches!(body, Body::Offered(_)) && self.core.endpoints.get(endpoint).is_ok() {
            self.pump(endpoint.index());
        }
    }

    /// Sends a short message, if nothing stands in its way.
    #[inline(never)]
    fn send_short(&mut self, to: EndpointId, id: AmId, tag: u64, data: &[u8]) -> bool {
        if let Some(ep) = self.core.endpoints.find(to.bits())
            && let Some(gate) = ep.gate
            && data.len() < gate.limit
            && let Some(credit) = ep.credit.checked_sub(charge_of(data))
            && let head = [ep.link.peer_id, tag]
            // One dispatch, where `AnyIface` has one for the endpoint and one for the call.
            && match self.ifaces.get_mut(gate.iface) {
                Some(AnyIface::Rc(iface)) => am_short(iface, gate.ep, id, head, data),
                Some(AnyIface::Dc(iface)) => am_short(iface, gate.ep, id, head, data),
                Some(AnyIface::Ud(iface)) => am_short(iface, gate.ep, id, head, data),
                _ => false,
            }
        {
            ep.credit = credit;
            return true;
        }
        false
    }

    /// Sends a message that is one packet, if nothing stands in its way.
    fn send_whole(&mut self, to: EndpointId, class: Class, tag: u64, data: &[u8]) -> bool {
        if let Some(ep) = self.core.endpoints.find(to.bits())
            && ep.gate.is_some()
            && data.len() < ep.link.plan.thresholds.rendezvous
            && let Some(credit) = ep.credit.checked_sub(charge(data.len()))
            && (ep.link.plan.is_on_tag_lane(class)
                || WHOLE_HEAD + data.len() <= ep.link.plan.lanes[0].max_am)
            && ep
                .link
                .send_whole(&mut self.ifaces, class, tag, data)
                .is_ok()
        {
            ep.credit = credit;
            return true;
        }
        false
    }

    #[inline(always)]
    fn send_copy(
        &mut self,
        to: EndpointId,
        class: Class,
        tag: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        match self.send_short(to, class.id(), tag, data) {
            true => Ok(()),
            false => self.send_copy_slowly(to, class, tag, data),
        }
    }

    #[inline(never)]
    fn send_copy_slowly(
        &mut self,
        to: EndpointId,
        class: Class,
        tag: u64,
        data: &[u8],
    ) -> Result<(), Error> {
        if !self.send_whole(to, class, tag, data) {
            self.core.admit(to)?;
            let copy = self.core.copy(data)?;
            self.submit(to, Work::Send { class, tag }, Some(copy), None);
        }
        Ok(())
    }

    fn send_buffer(
        &mut self,
        to: EndpointId,
        class: Class,
        tag: u64,
        buffer: Buffer,
        token: u64,
    ) -> Result<(), Refused> {
        if let Err(error) = self.core.admit(to) {
            return Err(Refused { error, buffer });
        }
        let zcopy = self.core.endpoints.all[to.index()]
            .link
            .plan
            .thresholds
            .zcopy;
        if buffer.len() < zcopy
            && !buffer.is_on_device()
            && self.send_whole(to, class, tag, &buffer)
        {
            let (buffer, endpoint) = (Some(buffer), Some(to));
            let done = Completion {
                token,
                result: Ok(()),
                buffer,
                endpoint,
                value: 0,
            };
            self.core.events.push_back(Event::Done(done));
        } else {
            self.submit(to, Work::Send { class, tag }, Some(buffer), Some(token));
        }
        Ok(())
    }
}

impl Core {
    /// Completes a receive with a message whose bytes are here.
    #[inline(always)]
    pub(crate) fn fill(&mut self, mut receive: Receive, from: EndpointId, tag: u64, data: &[u8]) {
        if !receive.buffer.assign(data) {
            return self.fill_slowly(receive, from, tag, data);
        }
        self.events.push_received(Received {
            token: receive.token,
            buffer: receive.buffer,
            endpoint: from,
            tag,
        });
    }

    #[cold]
    fn fill_slowly(&mut self, mut receive: Receive, from: EndpointId, tag: u64, data: &[u8]) {
        receive.buffer.write(0, data);
        let result = receive.buffer.fit(data.len());
        self.events.push_back(receive.end(result, Some(from), tag));
    }

    /// Empty storage for a message that has to wait, of no more than it is charged.
    pub(crate) fn scrap(&mut self, len: usize) -> Vec<u8> {
        let scrap = self.scraps.pop();
        let suitable = scrap.filter(|it| (len..=len + SCRAP_SLACK).contains(&it.capacity()));
        suitable.unwrap_or_else(|| Vec::with_capacity(len))
    }

    fn recycle(&mut self, body: Body) {
        if let Body::Here(Payload::Copied(mut bytes)) = body
            && bytes.capacity() <= SCRAP_SIZE
            && self.scraps.len() < SCRAPS
        {
            bytes.clear();
            self.scraps.push(bytes);
        }
    }

    /// Ends a receive without a message.
    pub(crate) fn give_up(&mut self, mut receive: Receive, error: Error) {
        let result = receive.buffer.fit(0).and(Err(error));
        self.events.push_back(receive.end(result, None, 0));
    }

    /// The receive of a message that has just reached software, if that can be told now.
    pub(crate) fn claim(&mut self, tag: u64) -> Option<Receive> {
        match self.offload.obstructs(tag) {
            true => None,
            false => self.posted.take(tag),
        }
    }

    /// Gives a tagged message that is held to its receive, or has it wait for one.
    pub(crate) fn match_tagged(&mut self, tag: u64, arrival: Arrival) {
        let id = arrival.endpoint;
        if self.offload.obstructs(tag) {
            return self.defer(tag, arrival);
        }
        if let Some(receive) = self.posted.take(tag) {
            self.release(id, arrival.body.charge());
            self.take_in(receive, id, tag, &arrival.body);
            return self.recycle(arrival.body);
        }
        if let Body::Offered(offer) = &arrival.body {
            let ep = self.endpoints.find(id.bits());
            match ep.filter(|ep| !ep.is_over() && ep.about.closes.is_empty()) {
                Some(ep) => ep.offers += 1,
                None => return self.decline(id, offer),
            }
        }
        self.report_backlog(id);
        self.unexpected.push(tag, arrival);
    }

    /// Gives a receive its message, or sets about fetching that.
    pub(crate) fn take_in(
        &mut self,
        mut receive: Receive,
        from: EndpointId,
        tag: u64,
        body: &Body,
    ) {
        let offer = match body {
            Body::Here(payload) => return self.fill(receive, from, tag, payload.bytes()),
            Body::Offered(offer) => *offer,
        };
        let alive = self.endpoints.get(from).and_then(|ep| match ep.is_over() {
            true => Err(ep.error()),
            false => Ok(()),
        });
        if alive.is_err() {
            let result = receive.buffer.fit(0).and(alive);
            return self.events.push_back(receive.end(result, Some(from), tag));
        }
        let result = receive.buffer.fit(offer.len);
        let (buffer, token) = (Some(receive.buffer), Some(receive.token));
        let request = self.enqueue(from, Line::Service, Work::Fetch(offer), buffer, token);
        (request.result, request.value, request.answers) = (result, tag, Some(offer.request));
        self.endpoints.schedule(from.index());
    }

    /// A message that was held has left.
    pub(crate) fn release(&mut self, id: EndpointId, charge: usize) {
        let Some(ep) = self.endpoints.find(id.bits()) else {
            self.orphaned -= charge;
            return;
        };
        ep.window.held -= charge;
        ep.window.owed += charge;
        if ep.window.is_due() {
            self.endpoints.schedule(id.index());
        }
    }

    /// Turns down an offer that is held.
    pub(crate) fn decline(&mut self, id: EndpointId, offer: &Offer) {
        self.release(id, charge(0));
        self.endpoints.note(
            id,
            Packet::Decline {
                request: offer.request,
            },
        );
    }

    /// Turns down the endpoint's offers that no receive has matched.
    pub(crate) fn decline_unexpected(&mut self, id: EndpointId) {
        if std::mem::take(&mut self.endpoints.all[id.index()].offers) == 0 {
            return;
        }
        let is_offer =
            |each: &Arrival| each.endpoint == id && matches!(each.body, Body::Offered(_));
        for arrival in self.unexpected.take_all(is_offer) {
            if let Body::Offered(offer) = arrival.body {
                self.decline(id, &offer);
            }
        }
    }
}

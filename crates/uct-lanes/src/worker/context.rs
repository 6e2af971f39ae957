//! All of a worker that the callbacks of an interface may touch, and the steps that span its parts.
//! Nothing here sends.

use std::collections::VecDeque;
use std::mem;

use uct::Device;

use super::requests::Requests;
use crate::config::Config;
use crate::ep::credit::CreditPool;
use crate::ep::endpoint::State;
use crate::ep::keepalive::{Keepalive, Probe};
use crate::ep::lanes::LaneOwners;
use crate::ep::liveness::LivenessWords;
use crate::ep::table::Endpoints;
use crate::error::{Cause, Error};
use crate::event::{Completion, Event, Events, Receive};
use crate::id::EndpointId;
use crate::memory::buffer::Buffer;
use crate::memory::raw::Domains;
use crate::memory::region::Regions;
use crate::memory::spares::Spares;
use crate::memory::transfer_key::Binders;
use crate::message::{Arrival, Body, Message, Payload};
use crate::proto::request::{Origin, Proto, Request};
use crate::proto::rndv::RndvRecv;
use crate::proto::stream::Streams;
use crate::signal::Signal;
use crate::tag::expected::Expected;
use crate::tag::offload::Offload;
use crate::tag::unexpected::Unexpected;
use crate::token::Token;
use crate::wire::address::WorkerAddress;
use crate::wire::packet::{Class, Packet, Rts, Violation};
use crate::wire::wireup::WireupMessage;
use crate::wireup::ud::{UdChannels, Via};

/// Work that came up where the interfaces were not at hand.
pub(crate) enum Deferred {
    Wireup(Via, WireupMessage),
    Opened(EndpointId),
    /// Lane 0 of this offer has failed.
    Unproven(EndpointId, u32, Box<uct::Failure>),
    /// The endpoint is in [`State::Ending`].
    End(EndpointId),
    /// A message needs the receives that the adapter holds.
    Recall,
}

pub(crate) struct Tags {
    pub(crate) expected: Expected,
    pub(crate) unexpected: Unexpected,
    pub(crate) offload: Offload,
    /// Under an async worker, receives with the messages that they matched, which are still whole.
    pub(crate) claims: Option<VecDeque<(Receive, Arrival)>>,
    /// The serial of the last message that had to wait.
    serial: u64,
}

/// The parts of a worker. Each keeps its own invariant.
pub(crate) struct Context {
    pub(crate) endpoints: Endpoints,
    pub(crate) tags: Tags,
    pub(crate) events: Events,
    pub(crate) credits: CreditPool,
    pub(crate) requests: Requests,
    pub(crate) streams: Streams,
    pub(crate) spares: Spares,
    pub(crate) deferred: VecDeque<Deferred>,
    pub(crate) owners: LaneOwners,
    pub(crate) ud: UdChannels,
    pub(crate) keepalive: Keepalive,
    pub(crate) liveness: LivenessWords,
    pub(crate) regions: Regions,
    pub(crate) domains: Domains,
    pub(crate) binders: Binders,
    pub(crate) signal: Signal,
    pub(crate) config: Config,
    /// Whether this worker's CPU carries out atomics.
    pub(crate) cpu_atomics: bool,
    pub(crate) clock: Device,
}

impl Context {
    pub(crate) fn new(
        devices: &[Device],
        config: &Config,
        address: &WorkerAddress,
        signal: Signal,
        mut random: fastrand::Rng,
    ) -> Context {
        Context {
            endpoints: Endpoints::new(random.u32(..)),
            tags: Tags {
                expected: Expected::new(config.max_requests),
                unexpected: Unexpected::default(),
                offload: Offload::default(),
                claims: None,
                serial: 0,
            },
            events: Events::default(),
            credits: CreditPool::new(config.max_unexpected),
            requests: Requests::new(config),
            streams: Streams::default(),
            spares: Spares::default(),
            deferred: VecDeque::new(),
            owners: LaneOwners::new(address.entries.len()),
            ud: UdChannels::new(address, random.u64(..)),
            keepalive: Keepalive::new(config.keepalive_interval, address.entries.len()),
            liveness: LivenessWords::default(),
            regions: Regions::new(address.uid, random),
            domains: Domains::new(devices),
            binders: Binders::new(devices, &config.interfaces.ud.port),
            signal,
            config: config.clone(),
            cpu_atomics: address.cpu_atomics,
            clock: devices[0].clone(),
        }
    }

    /// Wire-up is over.
    pub(crate) fn open(&mut self, id: EndpointId) {
        let ep = &mut self.endpoints[id];
        ep.set_state(State::Open);
        uct_support::log::debug!(endpoint = %id, peer = ep.name(), "endpoint connected");
        if ep.lanes.config().max_tag != 0 && self.tags.claims.is_none() {
            self.tags.offload.propose(&ep.lanes.config().lanes[0]);
            self.tags.expected.leave_fast_path();
        }
        if !mem::replace(&mut ep.info.known, true) {
            self.events.push(Event::Accepted(id));
        }
        self.start_keepalive(id);
        self.deferred.push_back(Deferred::Opened(id));
        self.endpoints.schedule(id);
    }

    /// Has an open endpoint probed from now on, if it is to be and is not yet.
    pub(crate) fn start_keepalive(&mut self, id: EndpointId) {
        let ep = &mut self.endpoints[id];
        if (ep.info.keepalive || ep.closing.has_begun())
            && ep.state() == State::Open
            && ep.probe == Probe::Off
        {
            ep.probe = Probe::Idle;
            self.keepalive.add(id, self.clock.now());
        }
    }

    /// One side has begun to close the endpoint by flush.
    pub(crate) fn on_closing(&mut self, id: EndpointId) {
        self.endpoints[id].close_fast_path();
        self.start_keepalive(id);
        self.endpoints.schedule(id);
    }

    /// Marks an endpoint as failed, unless it is over already. [`Deferred::End`] does the rest.
    pub(crate) fn fail(&mut self, id: EndpointId, cause: Cause, detail: impl ToString) {
        let ep = &mut self.endpoints[id];
        if ep.is_over() {
            return;
        }
        ep.set_failure(cause, detail.to_string());
        self.end(id);
    }

    /// Fails an endpoint that is not even to take the packets that have arrived.
    pub(crate) fn abort(&mut self, id: EndpointId, cause: Cause, detail: &str) {
        self.fail(id, cause, detail);
        self.endpoints[id].stop_hearing();
    }

    pub(crate) fn fail_lane_0(&mut self, id: EndpointId, failure: &uct::Failure) {
        self.fail(
            id,
            Cause::Lane(failure.cause),
            format_args!("{}: {}", failure.path, failure.detail),
        );
    }

    pub(crate) fn on_violation(&mut self, id: EndpointId, Violation(detail): Violation) {
        self.abort(id, Cause::Protocol, detail);
    }

    /// The peer has asked this worker's CPU for memory that it may not have.
    pub(crate) fn refuse_access(&mut self, id: EndpointId) {
        self.abort(
            id,
            Cause::Lane(uct::Cause::PeerAccess),
            "its region is gone, or does not allow the operation",
        );
    }

    pub(crate) fn end(&mut self, id: EndpointId) {
        self.endpoints[id].set_state(State::Ending);
        self.clear_liveness(id);
        self.deferred.push_back(Deferred::End(id));
    }

    pub(crate) fn clear_liveness(&self, id: EndpointId) {
        if let Some(lane) = self.endpoints[id].lanes.config().lanes.first() {
            self.liveness.clear(lane.device, id);
        }
    }

    /// Forgets an endpoint whose end has been reported.
    pub(crate) fn free(&mut self, id: EndpointId) {
        if let Some(ep) = self.endpoints.remove(id) {
            let released = self.streams.remove_user(id, ep.closing.is_by_user());
            self.release(id, released);
        }
    }

    /// Makes sure that the endpoint's incoming stream is kept, if the endpoint is there.
    pub(crate) fn open_stream(&mut self, id: EndpointId) -> Result<(), Error> {
        if !self.streams.contains(id) {
            let ep = self.endpoints.get(id)?;
            let has_ended = matches!(ep.state(), State::Discarded | State::Ended);
            self.streams.open(id, has_ended.then(|| ep.end_of_stream()));
        }
        Ok(())
    }

    /// Checks that the user may begin an operation on the endpoint.
    #[inline]
    pub(crate) fn admit(&self, id: EndpointId) -> Result<(), Error> {
        let ep = self.endpoints.get(id)?;
        if ep.is_over() || ep.closing.has_begun() {
            return Err(ep.error());
        }
        self.requests
            .check_room(ep, self.events.completions(), self.endpoints.len() == 1)
    }

    /// The worker's own copy of `parts`, for a request without a token.
    pub(crate) fn copy(
        &mut self,
        id: EndpointId,
        parts: &[&[u8]],
        len: usize,
    ) -> Result<Buffer, Error> {
        self.requests
            .check_room_for_copy(&self.endpoints[id], len, self.endpoints.len() == 1)?;
        self.spares.copy(parts, len)
    }

    /// Queues a request on an endpoint that has not been discarded. The caller gives that its turn.
    #[inline]
    pub(crate) fn enqueue(
        &mut self,
        id: EndpointId,
        origin: Origin,
        proto: Proto,
        buffer: Option<Buffer>,
        token: Option<u64>,
    ) -> &mut Request {
        let is_alone = self.endpoints.len() == 1;
        self.requests.insert(
            &mut self.endpoints[id],
            origin,
            proto,
            (buffer, token),
            is_alone,
        )
    }

    /// Something has happened to a request. It may have more to post, or have ended.
    pub(crate) fn on_request_event(&mut self, key: usize) {
        let request = &mut self.requests[key];
        let id = request.endpoint;
        if !request.queued && request.wants_to_post() {
            request.queued = true;
            self.endpoints[id].queues.service.push_back(key);
        }
        match request.queued {
            true => self.endpoints.schedule(id),
            false => self.settle(key),
        }
    }

    /// Takes the completions of binds and revocations, and returns how many there were.
    pub(crate) fn poll_binders(&mut self) -> usize {
        let mut count = 0;
        while self.binders.pending() != 0
            && let Some((token, result)) = self.binders.poll()
            && let token @ (Token::Bind(key) | Token::Revoke(key)) = Token::from_bits(token)
        {
            let request = &mut self.requests[key];
            request.common.in_flight -= 1;
            match (token, &mut request.proto, &mut request.common.buffer) {
                (Token::Revoke(_), _, Some(buffer)) => buffer.on_window_revoked(result),
                (_, Proto::RndvSend(send), _) if result.is_err() => send.on_bind_failure(),
                _ => {}
            }
            self.on_request_event(key);
            count += 1;
        }
        count
    }

    /// Ends a request, if it has nothing left to post or to wait for.
    pub(crate) fn settle(&mut self, key: usize) {
        let request = &mut self.requests[key];
        if !request.is_done() {
            return;
        }
        if let Some(buffer) = &mut request.common.buffer {
            request.common.in_flight =
                buffer.revoke_windows(&mut self.binders, Token::Revoke(key).bits());
            if request.common.in_flight != 0 {
                return;
            }
        }
        let (id, origin) = (request.endpoint, request.origin);
        if let Proto::RndvRecv(_, Some(request)) = request.proto {
            self.endpoints.send_control(id, Packet::Ats { request });
        }
        let ep = &mut self.endpoints[id];
        let common = self.requests.remove(ep, key);
        let was_awaited = (common.off_lane || common.asked) && !ep.queues.user.is_empty();
        let is_last = ep.requests.is_empty() && (ep.closing.has_begun() || ep.is_over());
        if let Some(token) = common.token {
            let done = Completion::new(token, common.result, common.buffer, Some(id));
            self.events.complete(Completion {
                value: common.value,
                ..done
            });
        } else {
            match common.result {
                // To drop a long active message is the peer's right, unless it is closing.
                Err(Error::Declined) if !ep.send_credit.has_given_up() => {
                    ep.info.lost_message |= ep.closing.is_by_peer()
                }
                Err(error) if origin == Origin::User && !ep.is_over() => {
                    _ = ep.outstanding.unreported.get_or_insert(error)
                }
                _ => {}
            }
            common
                .buffer
                .into_iter()
                .for_each(|copy| self.spares.keep_copy(copy));
        }
        if was_awaited || is_last {
            self.endpoints.schedule(id);
        }
    }

    /// Spends the peer's credit on a message that went straight to its receive.
    #[inline(always)]
    pub(crate) fn pass(&mut self, id: EndpointId, charge: usize) {
        if self.endpoints[id].recv_credit.pass(charge) {
            self.endpoints.schedule(id);
        }
    }

    /// Spends it on a message that has to wait.
    pub(crate) fn hold(&mut self, id: EndpointId, charge: usize) -> Result<(), Violation> {
        let credit = &mut self.endpoints[id].recv_credit;
        self.credits.hold(credit, charge)?;
        if credit.is_due() {
            self.endpoints.schedule(id);
        }
        Ok(())
    }

    /// A message that was held has left. Its endpoint may have ended.
    pub(crate) fn release(&mut self, id: EndpointId, charge: usize) {
        if charge != 0 {
            self.credits.release(
                self.endpoints.find(id).map(|ep| &mut ep.recv_credit),
                charge,
            );
        }
    }

    pub(crate) fn copy_payload(&mut self, data: &[u8]) -> Payload {
        let mut bytes = self.spares.storage(data.len());
        bytes.extend_from_slice(data);
        Payload::Copied(bytes)
    }

    /// The receive of a tagged message that has just reached software, if its bytes can go there now.
    #[inline]
    pub(crate) fn take_receive(&mut self, tag: u64) -> Option<Receive> {
        match self.tags.claims.is_some() || self.tags.offload.obstructs(tag) {
            true => None,
            false => self.tags.expected.take(tag),
        }
    }

    /// Passes on a message for which `charge` is held.
    pub(crate) fn deliver(
        &mut self,
        endpoint: EndpointId,
        class: Class,
        tag: u64,
        body: Body,
        charge: usize,
    ) {
        self.tags.serial += 1;
        let arrival = Arrival {
            endpoint,
            tag,
            body,
            charge,
            serial: self.tags.serial,
        };
        match (class, arrival) {
            (Class::Tag, arrival) => {
                if let Body::Eager(_) = arrival.body {
                    self.endpoints[endpoint].last_eager = arrival.serial;
                }
                self.match_tagged(arrival);
            }
            (
                Class::Stream,
                Arrival {
                    body: Body::Eager(payload),
                    ..
                },
            ) => {
                let released = self
                    .streams
                    .on_packet(endpoint, tag, payload, &mut self.events);
                self.release(endpoint, released);
            }
            (_, arrival) => self
                .events
                .push(Event::Message(Message::new(arrival, &self.signal))),
        }
    }

    /// Gives a tagged message to its receive, or has it wait for one.
    pub(crate) fn match_tagged(&mut self, mut arrival: Arrival) {
        if self.tags.offload.obstructs(arrival.tag) {
            if self.tags.offload.defer(arrival) {
                self.deferred.push_back(Deferred::Recall);
            }
            return;
        }
        if let Some(receive) = self.tags.expected.take(arrival.tag) {
            return self.on_match(receive, arrival);
        }
        if let Body::Rts(Rts { len, request, .. }) = arrival.body
            && self
                .endpoints
                .find(arrival.endpoint)
                .is_some_and(|ep| ep.closing.is_by_user())
        {
            self.endpoints
                .send_control(arrival.endpoint, Packet::Decline { request });
            arrival.body = Body::Declined { len };
        }
        self.tags.unexpected.insert(arrival);
    }

    /// Matches the messages that waited for a recall of the adapter's receives, if that is over.
    pub(crate) fn match_deferred(&mut self) {
        while let Some(arrival) = self.tags.offload.take_deferred() {
            self.match_tagged(arrival);
        }
    }

    pub(crate) fn on_match(&mut self, receive: Receive, arrival: Arrival) {
        match &mut self.tags.claims {
            Some(claims) => claims.push_back((receive, arrival)),
            None => self.receive(receive, arrival),
        }
    }

    /// Gives a receive its message, or sets about fetching that.
    pub(crate) fn receive(&mut self, receive: Receive, arrival: Arrival) {
        let Arrival {
            endpoint,
            tag,
            body,
            charge,
            ..
        } = arrival;
        self.release(endpoint, charge);
        match body {
            Body::Eager(payload) => {
                self.events.fill(receive, endpoint, tag, payload.bytes());
                self.recycle(payload);
            }
            Body::Rts(rts) => self.fetch(receive, endpoint, tag, rts, true),
            Body::Fetch { .. } | Body::Declined { .. } => self
                .events
                .complete(receive.fail(Error::Lost, Some((endpoint, tag)))),
        }
    }

    pub(crate) fn recycle(&mut self, payload: Payload) {
        if let Payload::Copied(bytes) = payload {
            self.spares.keep_storage(bytes);
        }
    }

    /// Fetches a long message. Unless this `acknowledges` it, the sender keeps it for another fetch.
    pub(crate) fn fetch(
        &mut self,
        mut receive: Receive,
        from: EndpointId,
        tag: u64,
        rts: Rts,
        acknowledges: bool,
    ) {
        let error = match self.endpoints.get(from) {
            Ok(ep) if !ep.is_over() => {
                let (result, token) = (receive.buffer.fit(rts.len), Some(receive.token));
                let proto =
                    Proto::RndvRecv(RndvRecv::Start(rts), acknowledges.then_some(rts.request));
                let request =
                    self.enqueue(from, Origin::Worker, proto, Some(receive.buffer), token);
                (request.common.result, request.common.value) = (result, tag);
                return self.endpoints.schedule(from);
            }
            Ok(ep) => ep.info.failure.clone().map_or(Error::Lost, Error::Failed),
            Err(_) => Error::Lost,
        };
        self.events.complete(receive.fail(error, Some((from, tag))));
    }
}

impl Drop for Context {
    /// Without the proof, the buffers of sends that are under way are leaked.
    fn drop(&mut self) {
        if let Some(proof) = self.binders.close() {
            self.requests
                .buffers_mut()
                .for_each(|buffer| buffer.on_all_revoked(&proof));
        }
    }
}

//! Connecting. One side chooses the lanes and sends a request; the other connects its ends and
//! replies; the first connects its own, and says so on lane 0.
//!
//! Two workers share one endpoint. If their requests cross, that of the lower uid stands.

use std::mem;

use uct::{AnyIface, EpId, Sender, SetupError, Transport};

use crate::endpoint::{About, Endpoint, Farewell, State};
use crate::link::Link;
use crate::mail::Mail;
use crate::plan::{Ends, Plan};
use crate::selection::Choice;
use crate::wire::{
    Card, Greeting, Letter, MAX_WINDOW, MIN_WINDOW, Packet, Port, Proposal, Reply, Request,
};
use crate::worker::Core;
use crate::{Address, Cause, EndpointId, Error, ErrorMode, Event, Options, Worker};

impl Worker {
    /// The endpoint to the worker at `peer`. If there is one already, whichever side made it, this
    /// is that one, with these options. Operations are queued, in order, until wire-up is over.
    pub fn connect(&mut self, peer: &Address, options: &Options) -> Result<EndpointId, Error> {
        let (peer, core) = (&peer.0, &mut self.core);
        let myself = peer.uid == core.card.uid;
        let separate = myself && !options.loopback;
        if let Some(&id) = core.by_peer.get(&peer.uid).filter(|_| !separate)
            && core.endpoints.all[id.index()].farewell == Farewell::NotBegun
        {
            core.adopt(id, options);
            return Ok(id);
        }
        let id = core.add_endpoint(State::Requesting, Some(options))?;
        let begun = self.propose(id, peer, separate).and_then(|request| {
            if !myself || separate {
                return self.write_to_peer(id, &Letter::Request(request));
            }
            let ends = self.lane_addresses(id)?;
            self.join(id, request.greeting, &ends)?;
            self.core.open(id);
            Ok(())
        });
        if let Err(error) = begun {
            self.abandon(id);
            return Err(error.into());
        }
        if !separate {
            self.core.by_peer.insert(peer.uid, id);
        }
        Ok(id)
    }

    /// Forgets an endpoint that nobody has heard of.
    pub(crate) fn abandon(&mut self, id: EndpointId) {
        self.close_lanes(id);
        self.core.unshare(id);
        self.core.free(id);
    }

    fn close_lanes(&mut self, id: EndpointId) {
        let link = &mut self.core.endpoints.all[id.index()].link;
        for (lane, ep) in link.plan.lanes.iter().zip(link.eps.drain(..)) {
            self.ifaces[lane.iface].close(ep);
        }
    }

    /// Chooses and opens lanes to `peer`. A transport with no room left makes way for the next best.
    pub(crate) fn propose(
        &mut self,
        id: EndpointId,
        peer: &Card,
        separate: bool,
    ) -> Result<Request, SetupError> {
        let (mut excluded, mut first_error) = (Vec::<Transport>::new(), None);
        let pairs = loop {
            let core = &self.core;
            let expected = core.card.expected_peers.max(peer.expected_peers) as usize;
            let choice = Choice {
                ifaces: &self.ifaces,
                ours: &core.card,
                theirs: peer,
                peers: expected.max(core.endpoints.all.len()),
                max_rails: core.config.max_rails,
                excluded: &excluded,
            };
            let pairs = choice
                .lanes()
                .map_err(|error| first_error.take().unwrap_or(error))?;
            let lanes: Vec<_> = pairs
                .iter()
                .map(|pair| (pair.ours, &peer.ports[pair.theirs]))
                .collect();
            let letterbox = peer.letterbox(lanes[0].1.device).map(|at| &peer.ports[at]);
            match self.configure(id, peer, &lanes, letterbox) {
                Ok(()) => break pairs,
                Err(error) => first_error = first_error.or(Some(error)),
            }
            excluded.push(lanes[0].1.transport());
        };
        let (card, ep) = (&self.core.card, &self.core.endpoints.all[id.index()]);
        let letterbox = ep.about.peer.letterbox.iter().map(|(iface, _)| *iface);
        let ports = pairs.iter().map(|pair| pair.ours).chain(letterbox);
        let ends = self.lane_addresses(id)?.into_iter().zip(&pairs);
        Ok(Request {
            worker: peer.uid,
            from: Card {
                ports: ports.map(|at| card.ports[at].clone()).collect(),
                ..card.clone()
            },
            greeting: ep.greeting(),
            separate,
            succeeds: self.core.leaving_for(peer.uid).next().is_some(),
            lanes: ends
                .map(|(endpoint, pair)| Proposal {
                    yours: pair.theirs,
                    endpoint,
                })
                .collect(),
        })
    }

    /// Gives an endpoint these lanes, by our interface and the peer's. It keeps those that it has.
    fn configure(
        &mut self,
        id: EndpointId,
        peer: &Card,
        lanes: &[(usize, &Port)],
        letterbox: Option<&Port>,
    ) -> Result<(), SetupError> {
        let core = &mut self.core;
        let ep = &mut core.endpoints.all[id.index()];
        let mut old: Vec<_> = ep
            .link
            .plan
            .lanes
            .clone()
            .into_iter()
            .zip(ep.link.eps.drain(..))
            .collect();
        let ours = core.card.letterbox(core.card.ports[lanes[0].0].device);
        let known = &mut ep.about.peer;
        (known.uid, known.name, known.cpu_atomics) =
            (peer.uid, peer.name.clone(), peer.cpu_atomics);
        known.ports = lanes.iter().map(|&(_, port)| port.clone()).collect();
        known.letterbox = ours.zip(letterbox.map(|port| port.packed_address().to_vec()));
        core.plan(
            id,
            &self.ifaces,
            lanes.iter().map(|&(iface, _)| iface),
            MAX_WINDOW,
        );

        let link = &mut core.endpoints.all[id.index()].link;
        let opened = link
            .plan
            .lanes
            .iter()
            .zip(lanes)
            .try_for_each(|(lane, (_, port))| {
                let same = |(old, _): &(crate::plan::Lane, _)| {
                    (old.iface, old.remote_device) == (lane.iface, lane.remote_device)
                };
                let ep = match old.iter().position(same) {
                    Some(at) => old.swap_remove(at).1,
                    None if lane.is_paired() => self.ifaces[lane.iface].create_ep()?,
                    None => self.ifaces[lane.iface].connect(&port.address()?)?,
                };
                link.eps.push(ep);
                own(&mut core.owners[lane.iface], ep, Some(id));
                Ok(())
            });
        for (lane, ep) in old {
            self.ifaces[lane.iface].close(ep);
        }
        opened.inspect_err(|_| self.close_lanes(id))
    }

    fn lane_addresses(&self, id: EndpointId) -> Result<Vec<Vec<u8>>, SetupError> {
        let link = &self.core.endpoints.all[id.index()].link;
        let lanes = link.plan.lanes.iter().zip(&link.eps);
        lanes
            .map(|(lane, &ep)| match lane.is_paired() {
                true => self.ifaces[lane.iface].ep_address(ep),
                false => Ok(Vec::new()),
            })
            .collect()
    }

    /// Connects the lanes to the peer's ends of them, and takes packets from then on.
    fn join(&mut self, id: EndpointId, peer: Greeting, ends: &[Vec<u8>]) -> Result<(), SetupError> {
        let ep = &mut self.core.endpoints.all[id.index()];
        ep.link.peer_id = peer.endpoint;
        let plan = ep.link.plan.clone();
        if ends.len() != plan.lanes.len() {
            return Err(SetupError::malformed(
                "wire-up reply",
                "it has other lanes than were proposed",
            ));
        }
        for (n, lane) in plan
            .lanes
            .iter()
            .enumerate()
            .filter(|(_, lane)| lane.is_paired())
        {
            let address = ep.about.peer.ports[n].address()?;
            self.ifaces[lane.iface].connect_ep(ep.link.eps[n], &address, &ends[n])?;
        }
        (ep.heard_as, ep.credit) = (id.bits(), peer.window);
        (ep.about.peer.serial, ep.about.peer.window) = (peer.serial, peer.window);
        ep.about.keepalive |= peer.keepalive;
        self.core.plan(
            id,
            &self.ifaces,
            plan.lanes.iter().map(|lane| lane.iface),
            peer.window,
        );
        Ok(())
    }

    /// Takes the lanes that the peer has chosen.
    pub(crate) fn answer(
        &mut self,
        id: EndpointId,
        request: &Request,
    ) -> Result<Reply, SetupError> {
        let (ours, theirs) = (&self.core.card.ports, &request.from.ports);
        let lanes: Vec<_> = request
            .lanes
            .iter()
            .map(|lane| lane.yours)
            .zip(theirs)
            .collect();
        let suits = |&(iface, port): &(usize, &Port)| {
            let mine = ours.get(iface).filter(|mine| mine.carries_data);
            mine.is_some_and(|mine| mine.transport() == port.transport())
        };
        if !lanes.iter().all(suits) {
            return Err(SetupError::malformed(
                "wire-up request",
                "it names an interface that is not here",
            ));
        }
        self.configure(id, &request.from, &lanes, theirs.last())?;
        let ends: Vec<_> = request
            .lanes
            .iter()
            .map(|lane| lane.endpoint.clone())
            .collect();
        self.join(id, request.greeting, &ends)?;
        let endpoints = self.lane_addresses(id)?;
        let ep = &mut self.core.endpoints.all[id.index()];
        ep.state = State::Replied;
        let letterbox = ep.about.peer.letterbox.as_ref();
        let letterbox = letterbox.map(|(iface, _)| self.core.card.ports[*iface].packed_address());
        Ok(Reply {
            to: request.greeting.endpoint,
            greeting: ep.greeting(),
            endpoints,
            letterbox: letterbox.unwrap_or_default().to_vec(),
        })
    }

    /// The peer has taken the lanes that this endpoint proposed.
    pub(crate) fn on_reply(&mut self, id: EndpointId, reply: &Reply) {
        if let Err(error) = self.join(id, reply.greeting, &reply.endpoints) {
            return self.core.fail(id.index(), Cause::Unreachable, error);
        }
        let ep = &mut self.core.endpoints.all[id.index()];
        ep.notes.push_front(Packet::Ready);
        if let Some((iface, request)) = ep.about.crossed.take()
            && request.greeting.serial > reply.greeting.serial
        {
            self.core
                .mail
                .push_back(Mail::Received(iface, Letter::Request(request)));
        }
        self.core.open(id);
    }

    pub(crate) fn on_request(&mut self, iface: usize, request: Request) {
        let (core, uid, greeting) = (&mut self.core, request.from.uid, request.greeting);
        let address = request
            .from
            .ports
            .last()
            .map(|port| port.packed_address().to_vec());
        let refusal = |reason: String| {
            Mail::Answer(
                iface,
                address.unwrap_or_default(),
                Letter::reset(greeting.endpoint, reason),
            )
        };
        if request.worker != core.card.uid {
            let reason = "another worker is at that address now; get the peer's address again";
            return core.mail.push_back(refusal(reason.into()));
        }
        let mut shared = core.counterpart(uid).filter(|_| !request.separate);
        if let Some(id) = shared {
            let ep = &mut core.endpoints.all[id.index()];
            if ep.state != State::Requesting {
                if greeting.serial <= ep.about.peer.serial {
                    return;
                }
                match request.succeeds {
                    // The request has overtaken the news of that close.
                    true => core.begin_succession(id),
                    false => self.fail_after_arrivals(id, Cause::Reset, "it has connected anew"),
                }
                shared = None;
            } else if core.card.uid < uid {
                let kept = ep.about.crossed.as_ref();
                if kept.is_none_or(|(_, kept)| kept.greeting.serial < greeting.serial) {
                    ep.about.crossed = Some((iface, request));
                }
                return;
            }
        }
        let core = &mut self.core;
        let id = match shared.map_or_else(|| core.add_endpoint(State::Replied, None), Ok) {
            Ok(id) => id,
            Err(error) => return core.mail.push_back(refusal(error.to_string())),
        };
        let reply = self.answer(id, &request);
        match reply.and_then(|reply| self.write_to_peer(id, &Letter::Reply(reply))) {
            Ok(()) if request.separate || shared.is_some() => {}
            Ok(()) => _ = self.core.by_peer.insert(uid, id),
            Err(error) => {
                self.core.mail.push_back(refusal(error.to_string()));
                self.core.endpoints.all[id.index()].link.peer_id = 0;
                self.core.fail(id.index(), Cause::Unreachable, error);
            }
        }
    }
}

/// Notes which endpoint fails with a transport's.
pub(crate) fn own(
    owners: &mut Vec<Option<(EpId, EndpointId)>>,
    ep: EpId,
    owner: Option<EndpointId>,
) {
    let index = ep.index() as usize;
    owners.resize(owners.len().max(index + 1), None);
    owners[index] = owner.map(|owner| (ep, owner));
}

impl Core {
    /// Without `options` it is one that a peer asks for.
    pub(crate) fn add_endpoint(
        &mut self,
        state: State,
        options: Option<&Options>,
    ) -> Result<EndpointId, Error> {
        let config = &self.config;
        if self.endpoints.all.len() >= config.max_endpoints {
            return Err(SetupError::TooManyEndpoints(config.max_endpoints).into());
        }
        if self.orphaned > config.max_unexpected {
            return Err(Error::NoResource(
                "max_unexpected, with messages of endpoints that have ended",
            ));
        }
        // Each takes a part of what is left, so that all together stay inside the bound.
        let left = config
            .max_unexpected
            .saturating_sub(self.granted + self.orphaned);
        let window = 1
            << (left / config.expected_peers.max(16))
                .clamp(MIN_WINDOW, MAX_WINDOW)
                .ilog2();
        self.granted += window;
        self.endpoint_count += 1;
        let slot = self.endpoints.all.vacant_entry();
        let id = EndpointId::new(slot.key(), self.random.u32(1..));
        let about = About {
            serial: self.endpoint_count,
            ..About::default()
        };
        slot.insert(Endpoint::new(
            id,
            state,
            window,
            Link::new(self.no_plan.clone()),
            about,
        ));
        self.wiring
            .push_back((self.clock.now() + config.connect_timeout, id));
        if let Some(options) = options {
            self.adopt(id, options);
        }
        Ok(id)
    }

    /// The endpoints to a peer that are closing by flush.
    fn leaving_for(&self, uid: u64) -> impl Iterator<Item = &Endpoint> {
        let leaving = self.leaving.range((uid, 0)..=(uid, usize::MAX));
        leaving.map(|&(_, index)| &self.endpoints.all[index])
    }

    /// The endpoint that a peer's request concerns. Requests are answered in order, so a closing one
    /// that still waits for its answer comes before its successor.
    fn counterpart(&self, uid: u64) -> Option<EndpointId> {
        let leaving = self.leaving_for(uid);
        let unanswered = leaving.filter(|ep| ep.state == State::Requesting);
        let oldest = unanswered.min_by_key(|ep| ep.about.serial).map(|ep| ep.id);
        oldest.or(self.by_peer.get(&uid).copied())
    }

    /// Whether a closing endpoint to the same peer is still wiring up. If this endpoint's request came
    /// first, the peer would take that one's letter for a stale one.
    pub(crate) fn would_overtake(&self, id: EndpointId) -> bool {
        self.endpoints.get(id).is_ok_and(|ep| {
            let is_ahead =
                |other: &Endpoint| other.is_wiring_up() && other.about.serial < ep.about.serial;
            ep.state == State::Requesting && self.leaving_for(ep.about.peer.uid).any(is_ahead)
        })
    }

    /// Lets the peer finish closing an endpoint beside its new one, and finds out if it cannot.
    fn begin_succession(&mut self, id: EndpointId) {
        self.endpoints.all[id.index()].about.keepalive = true;
        self.unshare(id);
        self.keep_alive(id);
    }

    fn adopt(&mut self, id: EndpointId, options: &Options) {
        let about = &mut self.endpoints.all[id.index()].about;
        (about.name, about.user_data, about.known) =
            (options.name.clone(), options.user_data, true);
        about.keepalive |= options.error_mode == ErrorMode::Peer;
        self.keep_alive(id);
    }

    fn plan(
        &mut self,
        id: EndpointId,
        ifaces: &[AnyIface],
        lanes: impl Iterator<Item = usize>,
        window: usize,
    ) {
        let ep = &mut self.endpoints.all[id.index()];
        let ends = lanes.zip(&ep.about.peer.ports).map(|(iface, theirs)| Ends {
            iface,
            offer: ifaces[iface].capabilities(),
            ours: &self.card.ports[iface],
            theirs,
        });
        let ends: Vec<_> = ends.collect();
        let plan = Plan::new(&ends, ep.about.peer.cpu_atomics, window, &self.config);
        ep.link.plan = self.plans.share(plan);
    }

    /// Wire-up is over.
    pub(crate) fn open(&mut self, id: EndpointId) {
        let ep = &mut self.endpoints.all[id.index()];
        ep.state = State::Open;
        ep.about.peer.ports = Vec::new();
        if ep.link.plan.max_tag != 0 {
            self.offload.propose(ep.link.plan.lanes[0].iface);
        }
        uct_support::log::debug!(endpoint = %id, peer = ep.name(), "endpoint connected");
        if !mem::replace(&mut ep.about.known, true) {
            self.events.push_back(Event::Accepted(id));
        }
        if ep.farewell != Farewell::NotBegun {
            self.unshare(id);
        }
        self.keep_alive(id);
        self.endpoints.schedule(id.index());
    }
}

//! Posting what endpoints have queued. Callbacks of the interfaces only schedule an endpoint, and
//! all sending is done from here, where every lane is at hand.

use std::mem;

use uct::{AnyIface, Atomic, Ep, Sender};

use crate::endpoint::{Endpoint, State};
use crate::link::Stop;
use crate::memory::Domains;
use crate::plan::Atomics;
use crate::request::{Awaits, Line, Request, Work};
use crate::transfer::{Transfer, Verb, goes_in_place};
use crate::wire::{Amo, Class, Offer, Packet, Source, charge};
use crate::{Buffer, Cause, EndpointId, Error, RegionKey, Worker};

impl Worker {
    /// Queues an operation that has been admitted, and posts what it can of it.
    pub(crate) fn submit(
        &mut self,
        id: EndpointId,
        work: Work,
        buffer: Option<Buffer>,
        token: Option<u64>,
    ) {
        self.core.enqueue(id, Line::User, work, buffer, token);
        if self.core.endpoints.all[id.index()].queue.len() == 1 {
            self.pump(id.index());
        }
    }

    /// Gives up to `most` scheduled endpoints a turn, and returns how many got anywhere.
    #[inline(never)]
    pub(crate) fn pump_scheduled(&mut self, most: usize) -> usize {
        let mut count = 0;
        let mut served = mem::take(&mut self.served);
        for _ in 0..most.min(self.core.endpoints.scheduled.len()) {
            let Some(index) = self.core.endpoints.scheduled.pop_front() else {
                break;
            };
            let ep = self.core.endpoints.all.get_mut(index);
            if !ep.is_some_and(|ep| mem::take(&mut ep.scheduled)) || !self.pump(index) {
                continue;
            }
            count += 1;
            // Those that got nothing go first next time.
            served.extend(
                self.core
                    .endpoints
                    .scheduled
                    .pop_back_if(|last| *last == index),
            );
        }
        self.core.endpoints.scheduled.extend(served.drain(..));
        self.served = served;
        count
    }

    /// Does all that an endpoint can do now, and returns whether that was anything.
    pub(crate) fn pump(&mut self, index: usize) -> bool {
        let ep = &mut self.core.endpoints.all[index];
        match ep.state {
            State::Open => {}
            State::Ending | State::Discarded => return self.tear_down(index),
            _ => return false,
        }
        let probed = ep.about.owes_probe && self.probe(index);
        let ep = &mut self.core.endpoints.all[index];
        let before = (ep.link.posts, ep.requests.len());
        let outcomes = match send_notes(ep, &mut self.ifaces) {
            Ok(()) => [
                self.work_off(index, Line::Service),
                self.work_off(index, Line::User),
            ],
            stopped => [stopped; 2],
        };
        let ep = &mut self.core.endpoints.all[index];
        ep.set_gate();
        let moved = before != (ep.link.posts, ep.requests.len());
        for stop in outcomes.into_iter().filter_map(Result::err) {
            match stop {
                Stop::Resources => self.core.endpoints.schedule(index),
                Stop::Waiting => {}
                Stop::Broken(error) => self.core.fail(index, Cause::Unreachable, error),
                Stop::RegionGone => self.core.refuse_access(index),
            }
        }
        self.core.advance_farewell(index) || moved || probed
    }

    fn work_off(&mut self, index: usize, line: Line) -> Result<(), Stop> {
        let core = &mut self.core;
        loop {
            let ep = &mut core.endpoints.all[index];
            let first = match line {
                Line::User if ep.fenced => None,
                Line::User => ep.queue.front(),
                Line::Service => ep.service.front(),
            };
            let Some(&key) = first else {
                return Ok(());
            };
            let request = &mut core.requests[key];
            let (ifaces, domains) = (&mut self.ifaces[..], &core.domains);
            Step {
                ep,
                request,
                ifaces,
                domains,
            }
            .run()?;
            match line {
                Line::User => ep.queue.pop_front(),
                Line::Service => ep.service.pop_front(),
            };
            request.queued = false;
            core.settle(key);
        }
    }
}

fn send_notes(ep: &mut Endpoint, ifaces: &mut [AnyIface]) -> Result<(), Stop> {
    while let Some(&note) = ep.notes.front() {
        ep.link.tell(ifaces, note)?;
        ep.notes.pop_front();
    }
    if ep.window.is_due() {
        if !ep.about.peer.said_bye {
            ep.link.tell(ifaces, Packet::Credit(ep.window.owed))?;
        }
        ep.window.owed = 0;
    }
    Ok(())
}

/// The request at the head of a queue.
struct Step<'a> {
    ep: &'a mut Endpoint,
    request: &'a mut Request,
    ifaces: &'a mut [AnyIface],
    domains: &'a Domains,
}

impl Step<'_> {
    /// Succeeds when the request has nothing more to post.
    fn run(&mut self) -> Result<(), Stop> {
        let mut work = mem::replace(&mut self.request.work, Work::Fence);
        let outcome = loop {
            let next = match &mut work {
                Work::Send { class, tag } => self.send(*class, *tag),
                Work::Fetch(offer) => self.fetch(offer),
                Work::Put(key, offset) => Ok(self.put(key, *offset)),
                Work::Get(key, offset) => self.get(key, *offset),
                Work::Atomic(key, offset, op) => self.atomic(key, *offset, *op),
                Work::Flush(lane) => self.flush(lane),
                Work::Fence => self.fence(),
                Work::Acknowledge(request) => self.tell(Packet::Done {
                    request: *request,
                    value: 0,
                }),
                Work::Transfer(transfer) => transfer
                    .advance(self.request, &mut self.ep.link, self.ifaces)
                    .map(|()| None),
            };
            match next {
                Ok(Some(next)) => work = next,
                other => break other.map(drop),
            }
        };
        self.request.work = work;
        outcome
    }

    fn tell(&mut self, packet: Packet) -> Result<Option<Work>, Stop> {
        self.ep.link.tell(self.ifaces, packet).map(|()| None)
    }

    fn ask(&mut self, packet: Packet, answer: Awaits) -> Result<Option<Work>, Stop> {
        self.tell(packet)?;
        self.request.awaits = answer;
        Ok(None)
    }

    fn refuse(&mut self, error: Error) -> Option<Work> {
        if self.request.token.is_none() {
            // Nobody waits for this one, so the next flush says so.
            self.ep.about.unreported.get_or_insert(error.clone());
        }
        self.request.result = Err(error);
        None
    }

    fn transfer(&mut self, verb: Verb) -> Option<Work> {
        let (len, plan) = (self.request.len(), &self.ep.link.plan);
        Some(Work::Transfer(Transfer::new(
            verb,
            len,
            self.request,
            plan,
            self.domains,
        )))
    }

    fn send(&mut self, class: Class, tag: u64) -> Result<Option<Work>, Stop> {
        let len = self.request.len();
        let eager = len < self.ep.link.plan.thresholds.rendezvous;
        let about = &mut self.ep.about;
        let credit = self
            .ep
            .credit
            .checked_sub(charge(if eager { len } else { 0 }));
        let Some(credit) = credit.filter(|_| !about.lost_messages) else {
            if !about.peer.has_backlog && !about.lost_messages {
                return Err(Stop::Waiting);
            }
            // The peer may never make room. None after this one is sent either, so there is no gap.
            about.lost_messages = true;
            return Ok(self.refuse(Error::Declined));
        };
        let next = if !eager {
            let offer = Offer {
                len,
                request: self.request.id,
                source: self.expose(),
            };
            self.ep.link.offer(self.ifaces, class, tag, offer)?;
            self.request.awaits = Awaits::Verdict;
            None
        } else if len == 0 {
            self.ep.link.send_whole(self.ifaces, class, tag, &[])?;
            None
        } else {
            self.transfer(Verb::Eager { class, tag })
        };
        self.ep.credit = credit;
        Ok(next)
    }

    /// The keys by which the peer can get the buffer, if it is to.
    fn expose(&mut self) -> Source {
        let (mut source, plan) = (
            Source {
                addr: 0,
                keys: [0; _],
            },
            &self.ep.link.plan,
        );
        if let Some(buffer) = &mut self.request.buffer
            && plan.rma
            && goes_in_place(buffer, plan, self.domains)
        {
            for (key, lane) in source.keys.iter_mut().zip(&plan.lanes) {
                let remote = buffer.registration(lane.device).remote();
                (source.addr, *key) = (remote.addr(), u64::from_le_bytes(remote.key().pack()));
            }
            self.request.offered = true;
        }
        source
    }

    fn fetch(&mut self, offer: &Offer) -> Result<Option<Work>, Stop> {
        let len = self.request.len();
        if len == 0 || offer.source.addr != 0 && self.ep.link.plan.rma {
            return Ok(self.transfer(Verb::Get(offer.source)));
        }
        let (request, reply_to) = (offer.request, self.request.id);
        self.ask(
            Packet::Pull {
                request,
                reply_to,
                len,
            },
            Awaits::Data,
        )
    }

    fn source(&self, key: &RegionKey, offset: usize) -> Option<Source> {
        let source = key.source(offset, &self.ep.link.plan.lanes);
        source.filter(|_| key.worker() == self.ep.about.peer.uid)
    }

    fn put(&mut self, key: &RegionKey, offset: usize) -> Option<Work> {
        match self.source(key, offset) {
            None => self.refuse(Error::ForeignKey),
            Some(source) if self.ep.link.plan.rma => self.transfer(Verb::Put(source)),
            Some(_) => {
                self.ep.link.uses_peer_cpu = true;
                self.transfer(Verb::CpuPut {
                    region: key.region(),
                    offset,
                })
            }
        }
    }

    fn get(&mut self, key: &RegionKey, offset: usize) -> Result<Option<Work>, Stop> {
        let (request, region, len) = (self.request.id, key.region(), self.request.len());
        match self.source(key, offset) {
            None => Ok(self.refuse(Error::ForeignKey)),
            Some(source) if self.ep.link.plan.rma || len == 0 => {
                Ok(self.transfer(Verb::Get(source)))
            }
            Some(_) => {
                self.ep.link.uses_peer_cpu = true;
                self.ask(
                    Packet::Get {
                        request,
                        region,
                        offset,
                        len,
                    },
                    Awaits::Data,
                )
            }
        }
    }

    fn atomic(&mut self, key: &RegionKey, offset: usize, op: Atomic) -> Result<Option<Work>, Stop> {
        let Some(source) = self.source(key, offset) else {
            return Ok(self.refuse(Error::ForeignKey));
        };
        let (link, fetches) = (&mut self.ep.link, self.request.token.is_some());
        match (link.plan.atomics, Amo::new(op)) {
            (Atomics::Lane(lane), _) if link.plan.has_atomic(op) => {
                let at = source.remote(lane).ok_or(Stop::RegionGone)?;
                let (iface, ep) = link.lane(self.ifaces, lane);
                match fetches {
                    true => iface.ep(ep)?.fetch_atomic(op, at, self.request.key())?,
                    false => iface.ep(ep)?.atomic(op, at)?,
                }
                self.request.in_flight += usize::from(fetches);
                link.posts += 1;
                Ok(None)
            }
            (Atomics::Cpu, Some(op)) => {
                link.uses_peer_cpu = true;
                let (request, answer) = match fetches {
                    true => (self.request.id, Awaits::Done),
                    false => (0, Awaits::Nothing),
                };
                self.ask(
                    Packet::Atomic {
                        request,
                        region: key.region(),
                        offset,
                        op,
                    },
                    answer,
                )
            }
            _ => Ok(self.refuse(Error::NoAtomics)),
        }
    }

    fn flush(&mut self, next: &mut usize) -> Result<Option<Work>, Stop> {
        let link = &mut self.ep.link;
        while let Some(lane) = link.plan.lanes.get(*next) {
            // An acknowledged put may not be in memory yet, and what follows may go another way.
            let remotely = lane.remote_flush && link.unflushed_puts & 1 << *next != 0;
            let (iface, ep) = link.lane(self.ifaces, *next);
            match remotely {
                true => iface.ep(ep)?.flush_remote(self.request.key())?,
                false => iface.ep(ep)?.flush(self.request.key())?,
            }
            link.unflushed_puts &= !(1 << *next);
            link.posts += 1;
            self.request.in_flight += 1;
            *next += 1;
        }
        if link.uses_peer_cpu {
            self.ask(
                Packet::Sync {
                    request: self.request.id,
                },
                Awaits::Done,
            )?;
        }
        if self.request.token.is_some()
            && let Some(error) = self.ep.about.unreported.take()
        {
            self.request.result = Err(error);
        }
        self.ep.fenced = self.request.is_fence;
        Ok(None)
    }

    /// One adapter orders its own work. Anything else has to finish first.
    fn fence(&mut self) -> Result<Option<Work>, Stop> {
        let link = &self.ep.link;
        if link.plan.lanes.len() > 1 || link.uses_peer_cpu {
            self.request.is_fence = true;
            return Ok(Some(Work::Flush(0)));
        }
        let (iface, ep) = link.lane(self.ifaces, 0);
        iface.ep(ep)?.fence();
        Ok(None)
    }
}

//! Sending and taking the requests and grants of flow control.

use std::collections::VecDeque;
use std::time::Duration;

use mlx5_abi::{CqeOpcode, MASK_24};
use uct_api::{EpId, Error};
use uct_ib_mlx5::reliable::{
    Alarm, Destination, HARD_REQUEST, Kind, Need, PURE_GRANT, Packet, Post,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::admission::Precedence;
use crate::dci::{GRANTS, Health, Load};
use crate::endpoint::Endpoint;
use crate::grants::{Grant, Grants, Origin};
use crate::sender::{DcSender, Shared};
use crate::window::Next;
use crate::wire::{Request, Ticket};

/// Overdue requests that one `progress` call tries to send again.
const RESEND_STEP: usize = 16;

/// An endpoint with an empty window.
struct Watch {
    ep: EpId,
    /// The request that is being timed, and when it is overdue.
    timer: Option<(u64, Duration)>,
}

pub(crate) struct Flow {
    timeout: Duration,
    watched: Vec<Watch>,
    overdue: VecDeque<EpId>,
    pub(crate) grants: Grants,
    /// The position of the first grant in flight, and when to give up on it.
    grant_timer: Option<(u16, Duration)>,
}

impl Flow {
    pub(crate) fn new(timeout: Duration) -> Flow {
        Flow {
            timeout,
            watched: Vec::new(),
            overdue: VecDeque::new(),
            grants: Grants::default(),
            grant_timer: None,
        }
    }

    pub(crate) fn awaits_sends(&self) -> bool {
        !self.overdue.is_empty() || self.grants.next_unsent().is_some()
    }
}

pub(crate) fn request_blocks(ep: &Endpoint) -> u16 {
    Post::control_blocks(ep.vector.size(), size_of::<Request>())
}

impl Shared {
    /// Asks again later, unless a grant comes. That also finds a peer that died owing one.
    pub(crate) fn watch(&mut self, id: EpId, ep: &mut Endpoint) {
        if !std::mem::replace(&mut ep.watched, true) {
            self.flow.watched.push(Watch {
                ep: id,
                timer: None,
            });
        }
    }

    /// Posts a request on the DCI at `index`, which has room for it.
    pub(crate) fn post_request(
        &mut self,
        id: EpId,
        ep: &mut Endpoint,
        index: u16,
        sequence: u64,
    ) -> Result<(), Error> {
        let need = Need {
            kind: Kind::Am,
            blocks: request_blocks(ep),
            signaled: false,
        };
        let permit = self.reserve(id, ep, index, need, Load::Request)?;
        let request = Request {
            ticket: Ticket {
                cookie: id.to_bits().into(),
                sequence: sequence.into(),
            },
            is_global: u32::from(ep.vector.has_grh()).into(),
            gid: self.resources.port.gid().gid.0,
        };
        let destination = ep.destination(&self.vectors, ep.vector.is_extended(), ep.stream);
        let post = Post {
            queue: &mut self.initiators.dci(index).queue,
            resources: &mut self.resources,
            permit,
            destination,
        };
        // UCX leaves the immediate in host order.
        let immediate = Some(self.own.dct.swap_bytes());
        post.send_control(HARD_REQUEST, request.as_bytes(), immediate, true);
        Ok(())
    }

    /// Returns false if the request is malformed, or there is no room to remember it.
    fn on_request(&mut self, packet: &Packet<'_>) -> bool {
        let dct = packet.cqe.imm_inval_pkey.get().swap_bytes();
        let has_dct =
            packet.cqe.opcode() == CqeOpcode::RESP_SEND_IMM && (2..=MASK_24).contains(&dct);
        let (Ok(request), true) = (Request::read_from_bytes(packet.payload), has_dct) else {
            return false;
        };
        let is_roce = self.resources.port.is_roce();
        let origin = Origin {
            lid: if is_roce { 0 } else { packet.cqe.slid.get() },
            gid: request.reply_gid(),
        };
        let ticket = request.ticket;
        let owed = self.flow.grants.owe(Grant {
            origin,
            dct,
            ticket,
        });
        self.post_grants();
        if self.flow.awaits_sends() {
            self.resources.attend();
        }
        owed
    }

    /// Posts as many grants as there is room for.
    pub(crate) fn post_grants(&mut self) {
        while let Some(grant) = self.flow.grants.next_unsent() {
            let av = self.revive(GRANTS).and_then(|()| {
                let port = &self.resources.port;
                self.vectors.reply(port, grant.origin, grant.dct)
            });
            let av = match av {
                Ok(av) => av,
                Err(error) => {
                    uct_support::log::debug!(%error, "dropped a grant");
                    self.resources.counters.dropped += 1;
                    self.flow.grants.drop_next_unsent();
                    continue;
                }
            };
            let (dci, resources) = (self.initiators.dci(GRANTS), &mut self.resources);
            let destination = Destination {
                base: Some(zerocopy::transmute!(av.base)),
                grh: av.base.is_extended().then_some(&av.grh),
                ..Destination::default()
            };
            let blocks = Post::control_blocks(destination.size(), size_of::<Ticket>());
            if dci.health != Health::Ready {
                return;
            }
            let Ok(permit) = dci.queue.reserve(resources, blocks, true, false) else {
                return;
            };
            resources.counters.grants_sent += 1;
            let post = Post {
                queue: &mut dci.queue,
                resources,
                permit,
                destination,
            };
            post.send_control(PURE_GRANT, grant.ticket.as_bytes(), None, false);
            self.flow.grants.note_sent();
        }
    }

    /// A peer without receive buffers would hold up the grants of all others for ever.
    fn time_grants(&mut self, now: Duration, alarm: &mut Alarm) {
        let (dci, flow) = (self.initiators.dci(GRANTS), &mut self.flow);
        let first = dci.queue.completed();
        let is_timed =
            flow.grants.len() > 1 && dci.health == Health::Ready && dci.queue.in_flight() != 0;
        flow.grant_timer
            .take_if(|(timed, _)| !is_timed || *timed != first);
        if is_timed {
            let started = (first, now.saturating_add(flow.timeout));
            let (_, deadline) = *flow.grant_timer.get_or_insert(started);
            if alarm.is_due(deadline) {
                flow.grant_timer = None;
                dci.stop();
            }
        }
    }
}

impl DcSender {
    /// Returns whether the packet is also a message for the handler.
    pub(crate) fn on_control(&mut self, packet: &Packet<'_>) -> bool {
        let taken = match packet.bits {
            HARD_REQUEST => self.shared.on_request(packet),
            PURE_GRANT => self.on_grant(packet.payload).is_some(),
            // RC's other bits mean nothing here.
            _ => false,
        };
        self.shared.resources.counters.dropped += u64::from(!taken);
        false
    }

    fn on_grant(&mut self, payload: &[u8]) -> Option<()> {
        let ticket = Ticket::read_from_bytes(payload).ok()?;
        let cookie = ticket.cookie.get();
        let id = self.endpoints.id_at(cookie as u32)?;
        let ep = self.endpoints.at(id.index())?;
        if id.to_bits() != cookie || !ep.window.grant(ticket.sequence.get(), self.shared.window) {
            return None;
        }
        let resources = &mut self.shared.resources;
        resources.counters.grants_received += 1;
        resources.wake(id.index(), &mut ep.waiters);
        Some(())
    }

    pub(crate) fn time_flow(&mut self, now: Duration, alarm: &mut Alarm) {
        self.shared.time_grants(now, alarm);
        let (flow, size) = (&mut self.shared.flow, self.shared.window);
        flow.watched.retain_mut(|watch| {
            let Ok(ep) = self.endpoints.get_mut(watch.ep) else {
                return false;
            };
            ep.watched = ep.cause.is_none() && ep.window.next(size) == Next::Wait;
            let Some(request) = ep.window.request().filter(|_| ep.watched) else {
                return false;
            };
            watch.timer.take_if(|(timed, _)| *timed != request);
            let started = (request, now.saturating_add(flow.timeout));
            let is_overdue = alarm.is_due(watch.timer.get_or_insert(started).1);
            flow.overdue.extend(is_overdue.then_some(watch.ep));
            !is_overdue
        });
    }

    /// Sends overdue requests again under their old numbers, so that a grant that was only slow
    /// still counts, and counts once. Returns whether to call again at once.
    pub(crate) fn resend_requests(&mut self) -> bool {
        let shared = &mut self.shared;
        let before = shared.flow.overdue.len();
        for _ in 0..before.min(RESEND_STEP) {
            let Some(id) = shared.flow.overdue.pop_front() else {
                break;
            };
            let Ok(ep) = self.endpoints.get_mut(id) else {
                continue;
            };
            if let Some(sequence) = ep.window.request().filter(|_| ep.cause.is_none()) {
                let place = shared.find_place(id, ep, request_blocks(ep), Precedence::First);
                if !place.is_ok_and(|index| shared.post_request(id, ep, index, sequence).is_ok()) {
                    shared.flow.overdue.push_back(id);
                    continue;
                }
            }
            shared.flow.watched.push(Watch {
                ep: id,
                timer: None,
            });
        }
        (1..before).contains(&shared.flow.overdue.len())
    }
}

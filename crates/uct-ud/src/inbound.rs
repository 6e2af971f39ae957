//! Packets that need more than delivering.

#![forbid(unsafe_code)]

use mlx5_abi::Be32;
use uct_api::Cause;

use crate::endpoint::{Endpoint, INDEX_MASK, Link};
use crate::protocol::wire::{self, Body, Header};
use crate::protocol::{Arrival, Payload, Psn, ReceiveWindow};
use crate::sender::UdSender;
use crate::shared::Shared;

/// Who takes the messages that arrive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Taker {
    Handler,
    /// The application is away, so they wait in the backlog.
    Backlog,
}

/// What became of a packet.
#[derive(Clone, Copy)]
enum Fate {
    /// It is a message for the handler, ahead of any in the backlog.
    Deliver,
    Handled,
    Dropped(&'static str),
    /// A put to this address was refused.
    BadPut(u64),
}

impl UdSender {
    /// Takes in a packet from the QP in the low bits of `source`. Returns whether it is a message to
    /// give to the handler now.
    #[inline(never)]
    pub(crate) fn on_packet(&mut self, packet: &[u8], source: Be32, taker: Taker) -> bool {
        // A reply is the next message, but for the acknowledgement that it carries.
        if let Some(&bytes) = packet.first_chunk()
            && let header = Header::from_bytes(bytes)
            && let Some(ep) = self.endpoints.at(header.kind & INDEX_MASK)
            && ep.awaited.matches_with_any_ack(bytes)
            && ep.to.has_qpn(source)
            && ep.window.is_plausible(header.ack)
            && taker == Taker::Handler
        {
            ep.awaited.advance();
            ep.inbox.advance_plainly();
            ep.on_ack(&mut self.shared, header.ack, false);
            return true;
        }
        self.on_any_packet(packet, source, taker)
    }

    #[inline(never)]
    fn on_any_packet(&mut self, packet: &[u8], source: Be32, taker: Taker) -> bool {
        let Some((header, body)) = wire::parse(packet) else {
            self.drop_packet("it is truncated, or of no known kind");
            return false;
        };
        if let Body::Request(request) = body {
            if let Err(reason) = self.on_request(request, source) {
                self.drop_packet(reason);
            }
            return false;
        }
        let index = header.kind & INDEX_MASK;
        if self.shared.held.is_full() {
            self.evict_early_packets(Some(index));
        }
        let fate = match self.endpoints.at(index) {
            Some(ep) if ep.id == header.destination() && ep.to.has_qpn(source) => {
                ep.on_packet(&mut self.shared, header, body, taker)
            }
            _ => Fate::Dropped("no endpoint with its id is connected to its sender"),
        };
        match fate {
            Fate::Deliver => return true,
            Fate::Handled => {}
            Fate::Dropped(reason) => self.drop_packet(reason),
            Fate::BadPut(address) => {
                self.refuse_put(index, address);
                // A message may have been accepted ahead of a held put.
                return matches!(body, Body::Am(..)) && taker == Taker::Handler;
            }
        }
        false
    }

    #[cold]
    pub(crate) fn drop_packet(&mut self, reason: &'static str) {
        self.shared.counters.dropped += 1;
        uct_support::log::debug!(reason, "dropped a packet");
    }

    /// Makes room at the expense of another endpoint, whose peer may never fill its gap.
    #[cold]
    pub(crate) fn evict_early_packets(&mut self, sparing: Option<u32>) {
        let held = &mut self.shared.held;
        if let Some(victim) = held.victim().filter(|&victim| Some(victim) != sparing)
            && let Some(ep) = self.endpoints.at(victim)
        {
            held.clear(&mut ep.held);
        }
    }

    /// No packet can say that a put was refused. So that the peer does not take it for done, it is
    /// never acknowledged, and the connection fails at both ends.
    #[cold]
    fn refuse_put(&mut self, index: u32, address: u64) {
        self.drop_packet("it is a put to memory that peers may not write");
        let id = self.endpoints.id_at(index);
        if let Some(ep) = self.endpoints.at(index) {
            let detail = match self.shared.put {
                true => format!("a put to {address:#x}"),
                false => format!("a put to {address:#x}, while the `put` setting is off"),
            };
            ep.deafen(&mut self.shared);
            ep.fail(&mut self.shared, id, Cause::PeerAccess, detail);
        }
    }
}

impl Shared {
    fn apply_put(&self, address: u64, data: &[u8]) -> bool {
        let domain = self.port.device().domain();
        data.is_empty() || self.put && uct_api::transport::write_for_peer(domain, address, data)
    }
}

impl Endpoint {
    #[inline(always)]
    fn on_packet(
        &mut self,
        shared: &mut Shared,
        header: Header,
        body: Body<'_>,
        taker: Taker,
    ) -> Fate {
        if let Body::Reply(from) = body
            && let Err(reason) = self.on_reply(shared, header, from)
        {
            return Fate::Dropped(reason);
        }
        let arrival = self.inbox.classify(header.psn);
        if arrival == Arrival::Stale {
            return Fate::Dropped("its PSN is far outside the window");
        }
        let mut ack = header.ack;
        if !self.window.is_plausible(ack) {
            if self.failure.is_none() {
                return Fate::Dropped("it acknowledges a packet that was never sent");
            }
            // It covers packets that were given up.
            ack = self.window.next().previous();
        }
        // Only the reply tells the peer's id, so the request is repeated until that has come.
        if self.knows_peer() {
            let advanced = self.on_ack(shared, ack, matches!(body, Body::Bare { nack: true }));
            if !advanced && matches!(body, Body::Bare { nack: false }) && !header.asks() {
                self.retry.on_busy();
            }
        }
        let (payload, data) = match body {
            Body::Am(id, data) => (Payload::Am(id), data),
            Body::Put { address, data } => (Payload::Put(address), data),
            Body::Reply(_) | Body::Request(_) => (Payload::Nothing, &[][..]),
            Body::Bare { .. } => {
                self.on_bare_header(shared, header, arrival);
                return Fate::Handled;
            }
        };
        let mut answer = header.asks();
        let fate = match arrival {
            Arrival::Duplicate | Arrival::Stale => {
                shared.stats.duplicates += 1;
                Fate::Handled
            }
            _ if self.deaf => return Fate::Dropped("its endpoint is closed or has failed"),
            Arrival::Early => {
                answer |= self.inbox.note_sent(header.psn);
                self.hold(shared, header.psn, payload, data);
                Fate::Handled
            }
            Arrival::Next => {
                let had_gap = self.inbox.has_gap();
                let mut fate = self.accept(shared, payload, data, taker);
                if !self.held.is_empty() && !matches!(fate, Fate::BadPut(_)) {
                    let received = self.inbox.received();
                    fate = self.accept_held(shared).unwrap_or(fate);
                    answer |= self.inbox.received() != received;
                }
                answer |= had_gap && !self.inbox.has_gap();
                fate
            }
        };
        self.update_awaited();
        if answer {
            self.answer(shared);
        }
        fate
    }

    fn on_bare_header(&mut self, shared: &mut Shared, header: Header, arrival: Arrival) {
        let mut answer = header.asks();
        if arrival == Arrival::Early {
            // Any answer would keep the peer waiting for what will never be accepted.
            if self.deaf {
                return;
            }
            answer |= self.inbox.note_sent(header.psn.previous());
            self.update_awaited();
        }
        if answer {
            self.answer(shared);
        }
    }

    #[inline]
    pub(crate) fn answer(&mut self, shared: &mut Shared) {
        self.owes_ack = true;
        self.schedule_chores(shared);
    }

    /// Learns the peer's id from its reply.
    #[cold]
    fn on_reply(
        &mut self,
        shared: &mut Shared,
        header: Header,
        from: u32,
    ) -> Result<(), &'static str> {
        if self.to_iface && self.peer_id == from {
            return Ok(());
        }
        let awaited = matches!(self.link, Link::Requesting | Link::Insisting) && !self.deaf;
        if !awaited || header.ack != Psn::FIRST {
            return Err("it is a connection reply that answers no request");
        }
        self.peer_id = from;
        self.set_link(shared, Link::Connected);
        // A reply that is not the peer's first packet takes the place of its own request, which it
        // will not repeat. UCX may have sent messages between the two.
        let second = Psn::FIRST.plus(1);
        if self.inbox.expected() == Psn::FIRST && header.psn != Psn::FIRST {
            let between = header.psn != second && shared.held.first(&self.held) == Some(second);
            let skipped = if between { second } else { header.psn };
            self.skip_to(shared, skipped);
        }
        Ok(())
    }

    /// Expects `psn` next, whatever came before it.
    pub(crate) fn skip_to(&mut self, shared: &mut Shared, psn: Psn) {
        self.inbox = ReceiveWindow::after(psn.previous());
        // Only messages were held before there was a connection.
        self.accept_held(shared);
        if let Some(first) = shared.held.first(&self.held) {
            match self.inbox.classify(first) {
                Arrival::Early => drop(self.inbox.note_sent(first)),
                _ => shared.held.clear(&mut self.held),
            }
        }
        self.update_awaited();
    }

    #[inline]
    fn accept(&mut self, shared: &mut Shared, payload: Payload, data: &[u8], taker: Taker) -> Fate {
        let mut fate = Fate::Handled;
        match payload {
            Payload::Am(_) if taker == Taker::Handler => fate = Fate::Deliver,
            Payload::Am(_) => {
                if shared.held.is_full() {
                    shared.held.clear(&mut self.held);
                }
                let psn = self.inbox.expected();
                let Some(ticket) = shared.held.copy(psn, payload, data) else {
                    self.inbox.note_sent(psn);
                    return Fate::Handled;
                };
                shared.held.queue(ticket);
                shared.attention = true;
            }
            Payload::Put(address) if !shared.apply_put(address, data) => {
                return Fate::BadPut(address);
            }
            Payload::Put(_) | Payload::Nothing => {}
        }
        self.inbox.advance();
        fate
    }

    #[cold]
    fn hold(&mut self, shared: &mut Shared, psn: Psn, payload: Payload, data: &[u8]) {
        shared.stats.early += 1;
        if (self.knows_peer() || !matches!(payload, Payload::Put(_)))
            && let Some(ticket) = shared.held.copy(psn, payload, data)
            && !shared.held.insert(self.index(), &mut self.held, ticket)
        {
            shared.stats.duplicates += 1;
        }
    }

    /// Accepts the held packets that are now in order, up to a put that is refused.
    #[cold]
    fn accept_held(&mut self, shared: &mut Shared) -> Option<Fate> {
        while let Some(psn) = shared.held.first(&self.held)
            && !psn.is_after(self.inbox.expected())
            && let Some(ticket) = shared.held.pop(&mut self.held)
        {
            if psn != self.inbox.expected() {
                shared.held.free(ticket);
                continue;
            }
            match shared.held.get(&ticket) {
                (Payload::Am(_), _) => {
                    shared.held.queue(ticket);
                    shared.attention = true;
                }
                (Payload::Put(address), data) if !shared.apply_put(address, data) => {
                    shared.held.free(ticket);
                    return Some(Fate::BadPut(address));
                }
                _ => shared.held.free(ticket),
            }
            self.inbox.advance();
        }
        None
    }
}

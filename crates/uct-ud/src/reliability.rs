//! What an endpoint does about acknowledgements, silence and failure.

#![forbid(unsafe_code)]

use mlx5_abi::wqe::flags::{CQ_UPDATE, SOLICITED};
use uct_api::{Cause, EpId, Failure};

use crate::endpoint::{Endpoint, Link, Role};
use crate::events::Event;
use crate::packets::{Kind, Pending, Segments};
use crate::protocol::wire::{ACK_REQUEST, Header, NACK};
use crate::protocol::{Expiry, Nanos, Psn};
use crate::shared::Shared;
use crate::timers::Timers;

/// From this try on, a probe wakes a peer that sleeps until solicited.
const WAKING_TRY: u8 = 8;

impl Shared {
    #[inline]
    pub(crate) fn push_event(&mut self, event: Event) {
        self.events.push(event);
        self.attention = true;
    }

    /// Gives back what a freed record held.
    #[inline]
    fn settle(&mut self, kind: Kind, pending: Option<Pending>, failure: Option<Cause>) {
        if let Kind::Bounced(buffer, _) = kind {
            match self.queue.has_passed(self.events.fence) {
                true => self.packets.free_buffer(buffer),
                false => self.push_event(Event::Buffer(buffer)),
            }
        }
        if let Some(pending) = pending {
            self.push_event(Event::Done(pending, failure));
        }
    }
}

impl Endpoint {
    /// Takes in the acknowledgement that a packet carried. Returns whether it covered anything new.
    #[inline]
    pub(crate) fn on_ack(&mut self, shared: &mut Shared, ack: Psn, nack: bool) -> bool {
        let count = self.window.on_ack(ack, nack, shared.max_window);
        if self.window.is_repairing() {
            shared.timing.on_loss();
            self.take_stopwatch(shared);
            self.close_gate();
            if self.window.due().is_some() {
                self.schedule_chores(shared);
            }
        }
        if count == 0 {
            return false;
        }
        if let Some(watch) = shared.timers.stopwatch
            && !watch.psn.is_after(ack)
            && self.take_stopwatch(shared)
        {
            let elapsed = shared.now().saturating_sub(watch.started);
            shared.timing.on_round_trip(elapsed);
        }
        if self.retry.on_advance() {
            shared.timers.start(self.index(), &mut self.timer);
        }
        self.release(shared, count);
        self.update_awaited();
        if self.marked && !self.flush_mark.is_after(ack) {
            self.unmark(shared);
        }
        if self.role == Role::Draining && self.packets.is_empty() {
            self.schedule_chores(shared);
        }
        shared.arbiter.schedule(self.index(), &mut self.waiters);
        shared.release();
        true
    }

    /// Stops the timing of a round trip, if it is this endpoint's.
    #[inline]
    fn take_stopwatch(&self, shared: &mut Shared) -> bool {
        let stopwatch = &mut shared.timers.stopwatch;
        stopwatch
            .take_if(|watch| watch.ep == self.index())
            .is_some()
    }

    /// Frees the `count` oldest packets, and the markers that waited for them.
    #[inline]
    fn release(&mut self, shared: &mut Shared, mut count: u16) {
        if self.special == 0 {
            let all = self.window.in_flight() == 0;
            return shared.packets.pop_inline(&mut self.packets, count, all);
        }
        if shared.queue.has_passed(shared.events.fence) {
            let (records, buffers) = shared.packets.pop_untracked(&mut self.packets, count);
            count -= records;
            self.special -= buffers;
        }
        while let Some(first) = self.packets.first() {
            if shared.packets.kind(first) != Kind::Marker {
                let Some(left) = count.checked_sub(1) else {
                    break;
                };
                count = left;
            }
            if let Some((kind, pending)) = shared.packets.pop(&mut self.packets) {
                self.special -= u32::from(kind != Kind::Inline);
                shared.settle(kind, pending, None);
            }
        }
    }

    fn unmark(&mut self, shared: &mut Shared) {
        shared.marked -= usize::from(std::mem::take(&mut self.marked));
        shared.attention = true;
    }

    /// Posts the resends and the bare header that are due. Returns false if the send queue filled
    /// up first. With `busy`, the peer is told of no gap, since nothing more could be accepted.
    pub(crate) fn do_chores(&mut self, shared: &mut Shared, busy: bool) -> bool {
        if self.window.due().is_some() && !self.resend(shared) {
            return false;
        }
        if !(self.owes_ack || self.owes_probe) || self.link != Link::Connected {
            return true;
        }
        if !shared.queue.has_control_room() {
            return false;
        }
        let (mut kind, mut flags) = (self.peer_id, 0);
        if std::mem::take(&mut self.owes_ack) && self.inbox.has_gap() && !busy {
            kind |= NACK;
        }
        if std::mem::take(&mut self.owes_probe) && self.window.in_flight() != 0 {
            kind |= ACK_REQUEST;
            // As in UCX, which gets the send queue back this way when a sender falls idle.
            flags |= CQ_UPDATE;
            if self.retry.tries() >= WAKING_TRY {
                flags |= SOLICITED;
            }
            self.note_asked(shared);
        }
        let header = Header {
            kind,
            psn: self.window.next(),
            ack: self.inbox.received(),
        };
        let grh = shared.routes.grh(self.route);
        shared
            .queue
            .post(self.to, grh, &Segments::bare(header), flags);
        shared.stats.control_sent += 1;
        true
    }

    /// Posts the resends that are due. Returns false if the send queue filled up first.
    #[cold]
    pub(crate) fn resend(&mut self, shared: &mut Shared) -> bool {
        let Some((first, _)) = self.window.due() else {
            return true;
        };
        let older = first.since(self.window.acked()) - 1;
        for index in shared.packets.iter(&self.packets).skip(older.into()) {
            let Some((_, last)) = self.window.due() else {
                break;
            };
            if !shared.queue.has_control_room() {
                return false;
            }
            let (mut segments, size) = shared.packets.segments_for_resend(index);
            let mut header = segments.header();
            header.kind = header.kind & !ACK_REQUEST | if last { ACK_REQUEST } else { 0 };
            header.ack = self.inbox.received();
            segments.set_header(header);
            let kind = shared.packets.kind(index);
            if matches!(kind, Kind::Tracked(_)) {
                shared
                    .borrowers
                    .push_back((shared.queue.position(), self.id));
            }
            let grh = shared.routes.grh(self.route);
            shared
                .queue
                .post(self.to, grh, &segments.0[..size], CQ_UPDATE | SOLICITED);
            if kind != Kind::Inline {
                shared.events.fence = shared.queue.position();
            }
            self.window.note_resent();
            shared.stats.resent += 1;
        }
        shared.timers.start(self.index(), &mut self.timer);
        true
    }

    /// Runs the timer from `now` if packets are in flight, and otherwise stops it.
    pub(crate) fn set_timer(&mut self, shared: &mut Shared, now: Nanos) {
        if self.window.in_flight() == 0 {
            Timers::stop(&mut self.timer);
            // The next packet has to start it again.
            return self.close_gate();
        }
        let awaits_answer = self.window.awaits_answer() || self.owes_probe;
        let delay = self.retry.start(awaits_answer, &mut shared.timing);
        shared
            .timers
            .set(self.index(), &mut self.timer, now + delay);
    }

    /// Its timer has run out. Returns false if the peer has been silent for too long.
    pub(crate) fn on_timer(&mut self, shared: &mut Shared, now: Nanos) -> bool {
        Timers::stop(&mut self.timer);
        if self.window.in_flight() != 0 {
            match self.retry.on_expiry(now, &shared.timing) {
                Expiry::Wait => {}
                Expiry::TryAgain => self.try_again(shared),
                Expiry::GiveUp => return false,
            }
        }
        self.set_timer(shared, now);
        true
    }

    fn try_again(&mut self, shared: &mut Shared) {
        match self.window.awaits_answer() {
            true => shared.stats.timeouts += 1,
            false => shared.timing.on_tail_probe(),
        }
        if self.take_stopwatch(shared) {
            shared.timing.on_overrun();
        }
        if self.link == Link::Requesting {
            self.set_link(shared, Link::Insisting);
        }
        // A peer that lacks our request or reply cannot answer a probe.
        let oldest = shared.packets.iter(&self.packets).next();
        if self.window.is_repairing() || oldest.is_some_and(|at| shared.packets.is_control(at)) {
            self.window.resend_oldest();
        } else {
            self.owes_probe = true;
        }
        self.schedule_chores(shared);
    }

    pub(crate) fn set_link(&mut self, shared: &mut Shared, link: Link) {
        shared.requesting -= usize::from(self.link == Link::Requesting);
        shared.requesting += usize::from(link == Link::Requesting);
        self.link = link;
        self.update_awaited();
        shared.arbiter.schedule(self.index(), &mut self.waiters);
        shared.attention = true;
    }

    /// Ends its waiters without a turn.
    pub(crate) fn lose_waiters(&mut self, shared: &mut Shared, id: EpId, cause: Cause) {
        while let Some(token) = shared.arbiter.pop(&mut self.waiters) {
            shared.push_event(Event::TurnLost(id, token, cause));
        }
    }

    /// Accepts no more packets.
    pub(crate) fn deafen(&mut self, shared: &mut Shared) {
        self.deaf = true;
        self.update_awaited();
        shared.held.clear(&mut self.held);
    }

    /// Sends nothing more, and ends its operations and waiters. `id` is `None` if it is closed.
    pub(crate) fn stop(&mut self, shared: &mut Shared, id: Option<EpId>, cause: Cause) {
        if self.failure.is_some() {
            return;
        }
        self.failure = Some(cause);
        let oldest = shared.packets.iter(&self.packets).next();
        let in_handshake = oldest.is_some_and(|at| shared.packets.is_control(at));
        if self.special != 0 {
            shared.events.fence = shared.queue.position();
        }
        while let Some((kind, pending)) = shared.packets.pop(&mut self.packets) {
            shared.settle(kind, pending, Some(cause));
        }
        self.special = 0;
        self.window.abandon();
        self.close_gate();
        self.take_stopwatch(shared);
        self.unmark(shared);
        // The peer's endpoint on a connection to an interface has a life of its own, and may rely on
        // a handshake that has begun. That starts over, since its packet has just been forgotten.
        let hopeless = cause == Cause::PeerUnreachable && !self.knows_peer();
        if !self.to_iface || self.link == Link::Queued || hopeless {
            self.deafen(shared);
        }
        if self.link == Link::Requesting {
            self.set_link(shared, Link::Insisting);
        }
        if in_handshake && !self.deaf && cause != Cause::PeerUnreachable {
            self.retry.on_advance();
            self.queue_handshake(shared);
        }
        match id {
            Some(id) => self.lose_waiters(shared, id, cause),
            None => self.schedule_chores(shared),
        }
        shared.release();
    }

    /// Stops it, and tells the handler.
    pub(crate) fn fail(
        &mut self,
        shared: &mut Shared,
        id: Option<EpId>,
        cause: Cause,
        detail: String,
    ) {
        if self.failure.is_some() {
            return;
        }
        let path = match shared.routes.path(self.route) {
            Some(path) => format!("{path}, QP {:#x}", self.to.qpn()),
            None => shared.port.device().name().to_owned(),
        };
        let failure = Failure::new(cause, path, detail);
        uct_support::log::debug!(ep = self.id, %failure, "endpoint failed");
        self.stop(shared, id, cause);
        shared.counters.failures += 1;
        if let Some(id) = id {
            shared.push_event(Event::Failed(id, Box::new(failure)));
        }
    }
}

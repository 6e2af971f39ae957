//! The work of `progress` that needs no callback: chores, timers, flushes and errors of the QP.

#![forbid(unsafe_code)]

use mlx5_abi::Cqe64;
use uct_api::Cause;
use uct_api::transport::Held;
use uct_ib_mlx5::Events;
use uct_ib_mlx5::ring::describe_error;

use crate::endpoint::{Endpoint, INDEX_MASK, Link, Role};
use crate::events::Event;
use crate::inbound::Taker;
use crate::packets::Pending;
use crate::protocol::Nanos;
use crate::sender::UdSender;
use crate::shared::Shared;
use crate::timers::Timers;

impl UdSender {
    /// Posts what is due. Returns how many endpoints that served.
    #[inline]
    pub(crate) fn maintain(&mut self, taker: Taker) -> usize {
        let mut count = 0;
        if self.shared.shortage {
            self.sweep();
        }
        if !(self.shared.replies.is_empty() && self.shared.requests.is_empty()) {
            count += self.send_handshakes();
        }
        let busy = taker == Taker::Backlog && self.shared.held.is_backed_up();
        while let Some(index) = self.shared.chores.pop_front() {
            let Some(ep) = self.endpoints.at(index) else {
                continue;
            };
            if self.shared.dead.is_none() && !ep.do_chores(&mut self.shared, busy) {
                self.shared.chores.push_front(index);
                break;
            }
            count += 1;
            ep.in_chores = false;
            let unsent = matches!(ep.link, Link::Queued | Link::Replying) && !ep.deaf;
            if ep.role == Role::Draining && ep.packets.is_empty() && !unsent {
                self.retire(index);
            }
        }
        if !self.flushing.is_empty() {
            self.advance_flushes();
        }
        let Shared { queue, events, .. } = &mut self.shared;
        if queue.needs_signal(events.fence) {
            queue.signal();
        }
        queue.ring_deferred();
        count
    }

    /// Whether [`UdSender::maintain`] has work that waits for room.
    #[inline]
    pub(crate) fn is_behind(&self) -> bool {
        let shared = &self.shared;
        !(shared.chores.is_empty() && shared.replies.is_empty() && shared.requests.is_empty())
            || shared.queue.needs_signal(shared.events.fence)
    }

    fn each_with_packets(&mut self, mut visit: impl FnMut(&mut Endpoint, &mut Shared)) {
        self.scratch.extend(self.shared.timers.endpoints());
        for index in self.scratch.drain(..) {
            if let Some(ep) = self
                .endpoints
                .at(index)
                .filter(|ep| ep.window.in_flight() != 0)
            {
                visit(ep, &mut self.shared);
            }
        }
    }

    /// Asks about all packets that did not ask, to get their records and buffers back.
    #[cold]
    fn sweep(&mut self) {
        self.shared.shortage = false;
        self.each_with_packets(Endpoint::ask);
    }

    /// Interface flushes go in rounds. A round marks each endpoint with packets in flight, and ends
    /// when all the marks are acknowledged.
    pub(crate) fn advance_flushes(&mut self) {
        while self.shared.marked == 0 {
            for token in self.flushing.drain(..) {
                let pending = Pending {
                    ep: None,
                    token,
                    held: Held::Nothing,
                };
                self.shared.push_event(Event::Done(pending, None));
            }
            if self.flush_next.is_empty() {
                return;
            }
            std::mem::swap(&mut self.flushing, &mut self.flush_next);
            self.each_with_packets(|ep, shared| {
                if ep.role != Role::Passive
                    && ep.failure.is_none()
                    && !std::mem::replace(&mut ep.marked, true)
                {
                    ep.flush_mark = ep.window.next().previous();
                    shared.marked += 1;
                    ep.ask(shared);
                }
            });
            self.mark_unsent_handshakes();
        }
    }

    /// A flush or a check may wait for a request or a reply that has not been sent yet.
    fn mark_unsent_handshakes(&mut self) {
        let shared = &mut self.shared;
        for &index in shared.requests.iter().chain(&shared.replies) {
            if let Some(ep) = self.endpoints.at(index)
                && matches!(ep.link, Link::Queued | Link::Replying)
                && !ep.packets.is_empty()
                && !std::mem::replace(&mut ep.marked, true)
            {
                ep.flush_mark = ep.window.next();
                shared.marked += 1;
            }
        }
    }

    /// Starts and runs the timers. Returns whether a peer has been silent for several tries.
    pub(crate) fn run_timers(&mut self, now: Nanos) -> bool {
        self.start_timers(now);
        self.shared.timers.may_measure = true;
        let mut silence = false;
        while let Some((deadline, index)) = self.shared.timers.first()
            && deadline <= now
        {
            self.shared.timers.remove_first();
            let current = |ep: &&mut Endpoint| Timers::is_current(&ep.timer, deadline);
            if let Some(ep) = self.endpoints.at(index).filter(current) {
                silence |= ep.retry.tries() > 2;
                if !ep.on_timer(&mut self.shared, now) {
                    self.give_up(index);
                }
            }
        }
        self.end_lingering(now);
        while self.shared.held.expiry(now).is_some_and(|end| end <= now) {
            self.evict_early_packets(None);
        }
        silence
    }

    pub(crate) fn start_timers(&mut self, now: Nanos) {
        while let Some(index) = self.shared.timers.next_starting() {
            if let Some(ep) = self.endpoints.at(index) {
                ep.set_timer(&mut self.shared, now);
            }
        }
    }

    /// When the next timer that matters runs out.
    pub(crate) fn next_deadline(&mut self, now: Nanos) -> Option<Nanos> {
        let deadlines = [self.next_timer(now), self.shared.held.expiry(now)];
        deadlines.into_iter().flatten().min()
    }

    fn next_timer(&mut self, now: Nanos) -> Option<Nanos> {
        loop {
            let (deadline, index) = self.shared.timers.first()?;
            let current = |ep: &&mut Endpoint| Timers::is_current(&ep.timer, deadline);
            if let Some(ep) = self.endpoints.at(index).filter(current) {
                if ep.window.in_flight() != 0 {
                    return Some(deadline);
                }
                ep.set_timer(&mut self.shared, now);
            }
            self.shared.timers.remove_first();
        }
    }

    #[cold]
    fn give_up(&mut self, index: u32) {
        let id = self.endpoints.id_at(index);
        let (Some(ep), shared) = (self.endpoints.at(index), &mut self.shared) else {
            return;
        };
        shared.routes.doubt(ep.route);
        if ep.role == Role::Passive || ep.failure.is_some() {
            // Only a handshake is in flight. A peer that is alive and lacks our reply will ask again.
            if !ep.knows_peer() {
                ep.deafen(shared);
            }
            ep.on_ack(shared, ep.window.next().previous(), false);
            ep.dormant = true;
            return;
        }
        let what = match ep.knows_peer() {
            true => format!(
                "packet {} was not acknowledged",
                ep.window.acked().plus(1).0
            ),
            false => "the connection request was not answered".to_owned(),
        };
        let detail = format!(
            "{what} in {} tries over the peer_timeout of {:?}",
            ep.retry.tries(),
            shared.timing.peer_timeout()
        );
        ep.fail(shared, id, Cause::PeerUnreachable, detail);
    }

    #[inline]
    pub(crate) fn on_send_completion(&mut self, cqe: &Cqe64) {
        let start = self.shared.queue.complete(cqe.wqe_counter.get());
        let mut borrower = None;
        while let Some(entry) = self.shared.borrowers.pop_front_if(|(at, _)| *at <= start) {
            borrower = (entry.0 == start).then_some(entry.1);
        }
        if cqe.is_error() {
            self.on_send_error(cqe, borrower);
        }
    }

    /// A failed WQE stops the QP's sending, and flushes those behind it. To their endpoints that is
    /// only loss, left to their timers, so that a packet that always fails ends in a timeout. One
    /// whose memory the adapter refused fails at once.
    #[cold]
    fn on_send_error(&mut self, cqe: &Cqe64, borrower: Option<u32>) {
        if self.shared.dead.is_some() {
            return;
        }
        let (cause, detail) = describe_error(cqe.as_error());
        if !self.shared.queue.is_stalled() {
            let Some(cause) = cause else {
                return self.die(Cause::Adapter, &detail);
            };
            uct_support::log::debug!(detail, "a send failed");
            self.shared.queue.stall();
            if let Some(wire_id) = borrower {
                let id = self.endpoints.id_at(wire_id & INDEX_MASK);
                let ep = self.endpoints.at(wire_id & INDEX_MASK);
                if let Some(ep) = ep.filter(|ep| ep.id == wire_id) {
                    ep.fail(&mut self.shared, id, cause, detail);
                }
            }
        }
        if self.shared.queue.is_empty() {
            if let Err(error) = self.shared.queue.qp().resume_ud() {
                return self.die(Cause::Adapter, &error.to_string());
            }
            self.shared.queue.resume();
            self.shared.stats.recoveries += 1;
        }
    }

    pub(crate) fn on_device_events(&mut self, events: &Events) {
        if let Some(failure) = events.failure {
            self.die(failure.cause(), &failure.to_string());
        } else if !events.qp_errors.is_empty() {
            self.die(Cause::Adapter, "an error event of the QP");
        }
    }

    /// The QP has stopped for good, so each endpoint fails.
    #[cold]
    pub(crate) fn die(&mut self, cause: Cause, detail: &str) {
        if self.shared.dead.is_some() {
            return;
        }
        self.shared.dead = Some(cause);
        self.shared.queue.shut_down();
        self.shared.requests.clear();
        self.shared.replies.clear();
        for index in self.endpoints.indexes() {
            let id = self.endpoints.id_at(index);
            if let Some(ep) = self.endpoints.at(index) {
                ep.deafen(&mut self.shared);
                match ep.role {
                    Role::Open => ep.fail(&mut self.shared, id, cause, detail.to_owned()),
                    _ => ep.stop(&mut self.shared, id, cause),
                }
            }
        }
    }
}

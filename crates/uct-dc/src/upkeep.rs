//! How a DC interface reacts to completions, turns, device events and time.

use uct_api::transport::{Blocked, Waiters, passes};
use uct_api::{EpId, EpState};
use uct_ib_mlx5::Events;
use uct_ib_mlx5::reliable::{Alarm, Packet, Resources, SendQueue, Transport, Upkeep};
use uct_ib_mlx5::ring::{CompletionRing, Cqe, CqeRun};

use crate::dci::{Health, KEEPALIVE, NOBODY};
use crate::endpoint::Endpoint;
use crate::line::LineId;
use crate::pool::Seat;
use crate::sender::{DcSender, Shared};

/// The blocks of the largest WQE and of a request ahead of it.
const MOST_BLOCKS: u16 = 6;

impl Shared {
    /// Asks for a completion now. If there is no room for that, the next completion does.
    pub(crate) fn signal_tail(&mut self, index: u16) {
        let dci = self.initiators.dci(index);
        if dci.health == Health::Ready {
            dci.queue.signal_tail(&mut self.resources, dci.last);
        }
    }

    /// Returns whether the chores are done.
    fn do_chores(&mut self, index: u16) -> bool {
        let dci = self.initiators.dci(index);
        match dci.health {
            Health::Broken => {}
            Health::Doomed | Health::Stopping | Health::Draining if dci.queue.in_flight() == 0 => {
                self.recover(index);
            }
            // A failed DCI completes every later WQE unasked.
            Health::Draining => {}
            _ if dci.queue.expects_completion() => {}
            _ => return dci.queue.signal_tail(&mut self.resources, dci.last),
        }
        true
    }

    fn has_something_for(&mut self, line: LineId) -> bool {
        match line {
            _ if self.device_lost => true,
            LineId::Pool(pool) => !self.initiators.is_exhausted(pool),
            LineId::Dci(index) => {
                let dci = self.initiators.dci(index);
                matches!(dci.health, Health::Ready | Health::Broken)
                    && dci.queue.room() >= MOST_BLOCKS
            }
        }
    }
}

impl DcSender {
    /// Calls the first in line that still has a waiter, if there is something for it.
    fn serve(&mut self, id: LineId) {
        let shared = &mut self.shared;
        loop {
            let called = match shared.initiators.line(id).called() {
                None if shared.has_something_for(id) => shared.initiators.line(id).call(),
                called => called,
            };
            let Some(called) = called else {
                return;
            };
            if let Ok(ep) = self.endpoints.get_mut(called) {
                if !ep.waiters.is_empty() {
                    return shared.resources.wake(called.index(), &mut ep.waiters);
                }
                ep.line = None;
            }
            shared.initiators.line(id).end_call();
        }
    }

    /// Under `dcs_hybrid`, those who queued for the shared DCI need not stay once another is idle.
    fn leave_shared_line(&mut self, index: u16) {
        let all = &mut self.shared.initiators;
        let dci = &mut all.dcis[usize::from(index)];
        if !matches!(dci.seat, Some(Seat::Shared(_))) || all.idle.next(dci.pool).is_none() {
            return;
        }
        let (mut line, to) = (std::mem::take(&mut dci.line), LineId::Pool(dci.pool));
        line.release(|id| match self.endpoints.get_mut(id) {
            Ok(ep) if all.carrier(id, ep).is_none() => {
                ep.line = Some(to);
                all.line(to).join(id);
                true
            }
            _ => false,
        });
        all.dci(index).line = line;
        if !all.busy_lines.contains(&to) {
            all.busy_lines.push(to);
        }
    }

    fn serve_lines(&mut self) {
        for n in 0..self.shared.initiators.busy_lines.len() {
            if let LineId::Dci(index) = self.shared.initiators.busy_lines[n] {
                self.leave_shared_line(index);
            }
        }
        let mut lines = std::mem::take(&mut self.shared.initiators.busy_lines);
        lines.retain(|&line| {
            self.serve(line);
            !self.shared.initiators.line(line).is_empty()
        });
        self.shared.initiators.busy_lines = lines;
    }
}

impl Transport for DcSender {
    const SCATTERS_32: bool = false;
    const HAS_LONE_SENDS: bool = true;

    #[inline(always)]
    fn resources(&mut self) -> &mut Resources {
        &mut self.shared.resources
    }

    /// Grants are not the caller's operations, so no flush waits for them.
    fn queue_tags(&self) -> std::ops::Range<u32> {
        KEEPALIVE.into()..self.shared.initiators.dcis.len() as u32
    }

    #[inline]
    fn queue(&mut self, tag: u32) -> Option<(&mut SendQueue, &mut Resources)> {
        let dci = self.shared.initiators.dcis.get_mut(tag as usize)?;
        Some((&mut dci.queue, &mut self.shared.resources))
    }

    fn signal_tail(&mut self, tag: u32) {
        self.shared.signal_tail(tag as u16);
    }

    fn state(&self, ep: EpId) -> Option<EpState> {
        self.endpoints.get(ep).ok().map(Endpoint::state)
    }

    fn waiters(&mut self, index: u32) -> Option<(EpId, &mut Waiters, &mut Resources)> {
        let id = self.endpoints.id_at(index)?;
        let ep = self.endpoints.at(index)?;
        Some((id, &mut ep.waiters, &mut self.shared.resources))
    }

    /// A called endpoint keeps its place while it waits for something that all endpoints need.
    fn on_turn_end(&mut self, id: EpId, blocked: Option<Blocked>) {
        let Ok(ep) = self.endpoints.get_mut(id) else {
            return;
        };
        // Its only waiter was out of the queue during the turn, so the gate may have opened.
        if let Some(dci) = blocked.and(self.shared.initiators.carrier(id, ep)) {
            dci.queue.close_gate();
        }
        if let Some(line) = ep.line {
            let queue = self.shared.initiators.line(line);
            if queue.called() == Some(id) && blocked != Some(Blocked::Shared) {
                queue.end_call();
                ep.line = None;
            }
            self.serve(line);
        }
    }

    #[inline(always)]
    fn on_lone_send(&mut self, cqe: Cqe<'_>) -> bool {
        let (all, resources) = (&mut self.shared.initiators, &mut self.shared.resources);
        let index = all.by_qpn.get(cqe.qpn()).unwrap_or(u32::MAX);
        let Some(dci) = all.dcis.get_mut(index as usize) else {
            return false;
        };
        let is_done =
            passes(dci.holder_index != NOBODY) && dci.queue.complete_plainly(resources, cqe);
        if is_done {
            dci.holder_index = NOBODY;
            all.idle.take_back(dci.pool, index as u16);
        }
        is_done
    }

    #[inline(always)]
    fn on_send_completion(&mut self, cqe: CqeRun<'_>) {
        let Shared {
            initiators,
            resources,
            ..
        } = &mut self.shared;
        let Some(index) = initiators.by_qpn.get(cqe.qpn()) else {
            return;
        };
        let (index, dci) = (index as u16, initiators.dci(index as u16));
        if cqe.is_error() || dci.holder_index == NOBODY {
            return self.on_other_completion(index, cqe);
        }
        dci.queue.complete(resources, cqe, |_| None);
        if dci.queue.in_flight() == 0 {
            dci.holder_index = NOBODY;
            let pool = dci.pool;
            initiators.idle.take_back(pool, index);
        } else if !dci.queue.expects_completion() {
            initiators.schedule_chores(index, resources);
        }
    }

    fn on_flow_control(&mut self, packet: Packet<'_>) -> bool {
        self.on_control(&packet)
    }

    /// An error event on a DCI says no more than its CQEs, and one on the DCT concerns only the
    /// peer that caused it.
    fn on_device_events(&mut self, events: Events) {
        if events.port_changed {
            self.shared.vectors.forget_replies();
        }
        if events.failure.is_some() {
            self.on_device_lost();
        }
    }

    fn tick(&mut self, alarm: &mut Alarm) {
        self.time_flow(alarm.now(), alarm);
        self.shared.time_casualties(alarm.now(), alarm);
        for pool in &mut self.shared.initiators.pools {
            pool.pool.cap(false);
        }
    }

    fn describe(&self, snapshot: &mut uct_api::Snapshot) {
        self.describe_endpoints(snapshot);
    }

    fn maintain(&mut self, _received: &CompletionRing) -> Upkeep {
        let shared = &mut self.shared;
        for _ in 0..shared.initiators.chores.len() {
            let Some(index) = shared.initiators.chores.pop_front() else {
                break;
            };
            if shared.do_chores(index) {
                shared.initiators.dci(index).in_chores = false;
            } else {
                shared.initiators.chores.push_back(index);
            }
        }
        let mut runnable = false;
        if shared.flow.awaits_sends() {
            shared.post_grants();
            runnable = self.resend_requests();
        }
        if !self.shared.initiators.busy_lines.is_empty() {
            self.serve_lines();
        }
        let Shared {
            initiators, flow, ..
        } = &self.shared;
        Upkeep {
            runnable,
            awaits_sends: flow.awaits_sends()
                || !initiators.chores.is_empty()
                || !initiators.busy_lines.is_empty(),
            awaits_events: false,
        }
    }
}

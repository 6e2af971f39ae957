//! How an RC interface reacts to completions, control messages, device events and time.

use std::time::Duration;

use uct_api::transport::Waiters;
use uct_api::{Cause, EpId, EpState};
use uct_ib_mlx5::Events;
use uct_ib_mlx5::reliable::{
    Alarm, GRANT, HARD_REQUEST, PURE_GRANT, Packet, Resources, SOFT_REQUEST, SendQueue, Transport,
    Upkeep,
};
use uct_ib_mlx5::ring::{CompletionRing, Cqe, CqeRun, describe_error};

use crate::endpoint::{Endpoint, Life};
use crate::sender::RcSender;

/// How long an endpoint waits for a grant before it probes the peer. A peer that died owing one
/// would otherwise leave it waiting for ever, with nothing in flight to fail.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a closed endpoint waits for its last-WQE event.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// Endpoints that one `progress` call searches for unsignalled tails.
const SWEEP_STEP: usize = 256;

impl RcSender {
    fn by_number(&mut self, qpn: u32) -> Option<&mut Endpoint> {
        self.endpoints.at(self.by_qpn.get(qpn)?)
    }

    #[cold]
    fn on_send_error(&mut self, index: u32, run: CqeRun<'_>) {
        self.fail_for(index, *run);
        if let Some(ep) = self.endpoints.at(index) {
            ep.complete(&mut self.shared, run, ep.cause());
        }
    }

    fn fail_for(&mut self, index: u32, cqe: Cqe<'_>) {
        if self
            .endpoints
            .at(index)
            .is_none_or(|ep| ep.cause().is_some() || !ep.queue.owns(cqe))
        {
            return;
        }
        let (cause, detail) = describe_error(cqe.as_error());
        if cause.is_none() {
            // The QP stopped as a responder, and only an event says why.
            let events = self.shared.resources.queues.take_events();
            self.on_device_events(events);
        }
        if let Some(ep) = self.endpoints.at(index) {
            ep.fail(&mut self.shared, cause.unwrap_or(Cause::Adapter), detail);
        }
    }

    fn attempt_chores(&mut self, index: u32) {
        if self.do_chores(index) {
            return;
        }
        if self.shared.resources.credits() > 0 {
            self.shared.chores.push_back(index);
        } else if let Some(ep) = self.endpoints.at(index) {
            // It can be scheduled again meanwhile, since its chores may cease to need a credit.
            ep.in_chores = false;
            if !std::mem::replace(&mut ep.in_short_of_credits, true) {
                self.shared.short_of_credits.push_back(index);
            }
        }
    }

    fn resume_chores(&mut self) {
        while self.shared.resources.credits() > 0
            && let Some(index) = self.shared.short_of_credits.pop_front()
            && let Some(ep) = self.endpoints.at(index)
        {
            ep.in_short_of_credits = false;
            if !std::mem::replace(&mut ep.in_chores, true) {
                self.attempt_chores(index);
            }
        }
    }

    /// Returns whether the chores are done.
    fn do_chores(&mut self, index: u32) -> bool {
        let Some(ep) = self.endpoints.at(index).filter(|ep| ep.in_chores) else {
            return true;
        };
        if !ep.post_control(&mut self.shared.resources) {
            return false;
        }
        ep.in_chores = false;
        if ep.life == Life::Draining && ep.queue.in_flight() == 0 {
            ep.stop(&mut self.shared, Cause::Closed);
            ep.life = Life::Stopping {
                deadline: self.shared.resources.port.now() + STOP_TIMEOUT,
            };
            self.retiring.push(index);
        } else if ep.life == Life::Draining {
            // A grant may have left a new tail.
            ep.signal_tail(&mut self.shared);
        }
        true
    }

    /// Frees the closed endpoints whose CQEs have all been read: the adapter reuses QP numbers at
    /// once, and libmlx5 does not clean a CQ that we poll. Returns whether any awaits its event.
    fn retire(&mut self, received: &CompletionRing) -> bool {
        let mut awaits_events = false;
        let mut retiring = std::mem::take(&mut self.retiring);
        retiring.retain(|&index| {
            let Some(ep) = self.endpoints.at(index) else {
                return false;
            };
            if matches!(ep.life, Life::Stopping { .. }) && ep.saw_last_wqe {
                ep.life = Life::Cooling {
                    until: received.consumed().wrapping_add(received.entries()),
                };
            }
            match ep.life {
                Life::Cooling { until }
                    if !received.is_ready()
                        || received.consumed().wrapping_sub(until).cast_signed() >= 0 =>
                {
                    self.free(index);
                    return false;
                }
                Life::Stopping { .. } => awaits_events = true,
                _ => {}
            }
            true
        });
        self.retiring = retiring;
        awaits_events
    }
}

impl Transport for RcSender {
    #[inline(always)]
    fn resources(&mut self) -> &mut Resources {
        &mut self.shared.resources
    }

    fn queue_tags(&self) -> std::ops::Range<u32> {
        self.endpoints.indexes()
    }

    #[inline]
    fn queue(&mut self, tag: u32) -> Option<(&mut SendQueue, &mut Resources)> {
        Some((
            &mut self.endpoints.at(tag)?.queue,
            &mut self.shared.resources,
        ))
    }

    fn signal_tail(&mut self, tag: u32) {
        if let Some(ep) = self
            .endpoints
            .at(tag)
            .filter(|ep| ep.queue.has_unsignaled_tail())
        {
            ep.signal_tail(&mut self.shared);
        }
    }

    fn state(&self, ep: EpId) -> Option<EpState> {
        self.endpoints.get(ep).ok().map(|ep| ep.state)
    }

    fn waiters(&mut self, index: u32) -> Option<(EpId, &mut Waiters, &mut Resources)> {
        let ep = self
            .endpoints
            .at(index)
            .filter(|ep| ep.life == Life::Open)?;
        Some((ep.id, &mut ep.waiters, &mut self.shared.resources))
    }

    #[inline(always)]
    fn on_send_completion(&mut self, run: CqeRun<'_>) {
        let Some(index) = self.by_qpn.get(run.qpn()) else {
            return;
        };
        if run.is_error() {
            return self.on_send_error(index, run);
        }
        if let Some(ep) = self.endpoints.at(index) {
            ep.complete(&mut self.shared, run, None);
        }
    }

    fn on_flow_control(&mut self, Packet { cqe, bits, .. }: Packet<'_>) -> bool {
        let shared = &mut self.shared;
        let ep = self
            .by_qpn
            .get(cqe.qpn())
            .and_then(|index| self.endpoints.at(index));
        let Some(ep) = ep.filter(|ep| ep.state == EpState::Connected) else {
            return bits != PURE_GRANT;
        };
        if bits & GRANT != 0 {
            shared.resources.counters.grants_received += 1;
            ep.window.refill();
            ep.probe_at = None;
            shared.resources.wake(ep.id.index(), &mut ep.waiters);
        }
        match bits & !GRANT {
            SOFT_REQUEST => ep.window.owe_grant(),
            HARD_REQUEST => {
                ep.owes_pure_grant = true;
                if ep.send_pure_grant(&mut shared.resources).is_err() || ep.life != Life::Open {
                    ep.queue.close_gate();
                    ep.schedule_chores(shared);
                }
            }
            _ => {}
        }
        bits != PURE_GRANT
    }

    fn on_device_events(&mut self, events: Events) {
        for qpn in events.last_wqe {
            if let Some(ep) = self.by_number(qpn) {
                ep.saw_last_wqe |= ep.receiver().number() == qpn;
            }
        }
        for (qpn, cause) in events.qp_errors {
            if let Some(ep) = self
                .by_qpn
                .get(qpn)
                .and_then(|index| self.endpoints.at(index))
            {
                ep.fail(&mut self.shared, cause, format!("an event on QP {qpn:#x}"));
            }
        }
        for index in self
            .endpoints
            .indexes()
            .take_while(|_| events.failure.is_some())
        {
            let Some(ep) = self.endpoints.at(index) else {
                continue;
            };
            if ep.cause().is_none() || ep.queue.in_flight() != 0 || !ep.saw_last_wqe {
                ep.fail(
                    &mut self.shared,
                    Cause::DeviceLost,
                    "a fatal device event".to_owned(),
                );
                let cause = ep.cause();
                ep.queue.abandon(&mut self.shared.resources, |_| cause);
                ep.saw_last_wqe = true;
                ep.schedule_chores(&mut self.shared);
            }
        }
    }

    fn tick(&mut self, alarm: &mut Alarm) {
        for index in std::mem::take(&mut self.shared.doomed) {
            // The index may be another endpoint's by now.
            if let Some(ep) = self.endpoints.at(index).filter(|ep| ep.cause().is_some()) {
                ep.stop_qp(&mut self.shared);
                ep.schedule_chores(&mut self.shared);
            }
        }
        if !self.shared.doomed.is_empty() {
            alarm.is_due(alarm.now() + PROBE_INTERVAL);
        }
        let (now, resources) = (alarm.now(), &mut self.shared.resources);
        self.shared.starving.retain(|&index| {
            let Some(ep) = self.endpoints.at(index).filter(|ep| ep.in_starving) else {
                return false;
            };
            ep.in_starving =
                ep.window.credits() == 0 && ep.state == EpState::Connected && ep.life == Life::Open;
            if ep.in_starving {
                // A completion that is on its way tells as much as a probe.
                if ep.probe_at.take_if(|at| *at <= now).is_some()
                    && !ep.queue.expects_completion()
                    && let Ok(mut post) = ep.control(resources, true)
                {
                    post.send_probe();
                }
                alarm.is_due(*ep.probe_at.get_or_insert(now + PROBE_INTERVAL));
            }
            ep.in_starving
        });
        for &index in &self.retiring {
            if let Some(ep) = self.endpoints.at(index)
                && let Life::Stopping { deadline } = ep.life
            {
                ep.saw_last_wqe |= alarm.is_due(deadline);
            }
        }
    }

    fn describe(&self, snapshot: &mut uct_api::Snapshot) {
        self.describe_endpoints(snapshot);
    }

    fn maintain(&mut self, received: &CompletionRing) -> Upkeep {
        if self.sweep.is_empty() && self.shared.resources.take_shortage() {
            self.sweep = self.endpoints.indexes();
        }
        for _ in 0..SWEEP_STEP {
            let Some(index) = self.sweep.next() else {
                break;
            };
            Transport::signal_tail(self, index);
        }
        self.resume_chores();
        for _ in 0..self.shared.chores.len() {
            let Some(index) = self.shared.chores.pop_front() else {
                break;
            };
            self.attempt_chores(index);
        }
        let awaits_events = !self.retiring.is_empty() && self.retire(received);
        Upkeep {
            runnable: !self.sweep.is_empty() || !(self.retiring.is_empty() || awaits_events),
            awaits_sends: !(self.shared.chores.is_empty()
                && self.shared.short_of_credits.is_empty()),
            awaits_events,
        }
    }
}

//! Failed endpoints and failed DCIs: who is to blame, who is interrupted, and the way back.

use std::time::Duration;

use uct_api::{Cause, EpId, Failure, SetupError};
use uct_ib_mlx5::reliable::Alarm;
use uct_ib_mlx5::ring::{Cqe, CqeRun, describe_error};

use crate::admission::Obstacle;
use crate::dci::{Casualty, Dci, GRANTS, Health, KEEPALIVE, Load};
use crate::endpoint::Endpoint;
use crate::grants::Grants;
use crate::pool::Seat;
use crate::sender::{DcSender, Shared};

fn cause_of(casualties: &[Casualty], ep: EpId) -> Option<Cause> {
    let casualty = casualties.iter().find(|casualty| casualty.ep == ep);
    casualty.map(|casualty| casualty.cause)
}

impl Dci {
    /// The first cause for an endpoint stands.
    fn add_casualty(&mut self, ep: EpId, cause: Cause, deadline: Duration) {
        if cause_of(&self.casualties, ep).is_none() {
            self.casualties.push(Casualty {
                ep,
                cause,
                deadline,
            });
        }
    }

    /// Forgets the casualties whose work has ended by itself.
    fn prune_casualties(&mut self) {
        let mut casualties = std::mem::take(&mut self.casualties);
        casualties.retain(|casualty| self.owners().any(|(ep, _)| ep == casualty.ep));
        self.casualties = casualties;
    }
}

impl Shared {
    /// Refuses the endpoint's operations from now on, and ends those in flight. Returns false if it
    /// had stopped already.
    ///
    /// Stopping a DCI interrupts all who are on it, so with others there the endpoint's work first
    /// gets one retry timeout in which to end by itself.
    pub(crate) fn stop(&mut self, id: EpId, ep: &mut Endpoint, cause: Cause) -> bool {
        let is_first = ep.cause.is_none();
        let cause = *ep.cause.get_or_insert(cause);
        let resources = &mut self.resources;
        resources.lose_waiters(id, &mut ep.waiters, cause);
        let keepalive = self.initiators.dci(KEEPALIVE);
        keepalive.queue.withdraw_probes(resources, id, cause);
        let grace = self.initiators.retry.timeout;
        if let Some(dci) = self.initiators.carrier(id, ep) {
            if dci.health == Health::Ready {
                dci.prune_casualties();
            }
            dci.add_casualty(id, cause, resources.port.now().saturating_add(grace));
            let is_wanted = |(ep, _)| cause_of(&dci.casualties, ep).is_none();
            if dci.health == Health::Ready && !dci.owners().any(is_wanted) {
                dci.stop();
            }
        }
        is_first
    }

    /// Stops the endpoint and tells the handler, once.
    #[cold]
    pub(crate) fn fail(&mut self, id: EpId, ep: &mut Endpoint, cause: Cause, detail: String) {
        if self.stop(id, ep, cause) {
            let path = self.vectors.describe(&self.resources.port, &ep.vector);
            self.resources.report(id, Failure::new(cause, path, detail));
        }
    }

    #[cold]
    pub(crate) fn fail_for_want_of_dci(
        &mut self,
        id: EpId,
        ep: &mut Endpoint,
        error: &SetupError,
    ) -> Obstacle {
        let detail = format!("no DCI is left, and creating one failed: {error}");
        self.fail(id, ep, Cause::Adapter, detail);
        Obstacle::Failed(Cause::Adapter)
    }

    /// Replaces [`GRANTS`] or [`KEEPALIVE`] if it is broken.
    pub(crate) fn revive(&mut self, index: u16) -> Result<(), SetupError> {
        if self.initiators.dci(index).health != Health::Broken {
            return Ok(());
        }
        self.check_device()?;
        self.initiators.install(index, 0, None, &mut self.resources)
    }

    /// Brings back a failed DCI whose CQEs have all been read: before that, they could be taken
    /// for those of new WQEs.
    pub(crate) fn recover(&mut self, index: u16) {
        let (all, resources) = (&mut self.initiators, &mut self.resources);
        let dci = all.dci(index);
        let (pool, seat) = (dci.pool, dci.seat);
        dci.casualties.clear();
        let is_reset = dci.queue.abandon(resources, |_| None);
        let works = is_reset && all.connect(&all.dcis[usize::from(index)]).is_ok()
            || all.install(index, pool, seat, resources).is_ok();
        all.dci(index).health = if works { Health::Ready } else { Health::Broken };
        uct_support::log::debug!(index, works, "DCI recovery");
        match (works, seat) {
            (true, Some(Seat::Exclusive)) => all.idle.take_back(pool, index),
            (false, Some(seat)) => all.pool(pool).pool.remove(seat),
            _ => {}
        }
    }

    /// Stops the DCIs on which a stopped endpoint's work has outlived its grace.
    pub(crate) fn time_casualties(&mut self, now: Duration, alarm: &mut Alarm) {
        let grace = self.initiators.retry.timeout;
        for dci in &mut self.initiators.dcis {
            if dci.health == Health::Ready && !dci.casualties.is_empty() {
                dci.prune_casualties();
            }
            let is_due = match (dci.health, dci.casualties.first()) {
                (Health::Ready, Some(oldest)) => alarm.is_due(oldest.deadline),
                (health, _) => health == Health::Doomed,
            };
            if is_due {
                dci.stop();
            }
            if dci.health == Health::Doomed {
                alarm.is_due(now.saturating_add(grace));
            }
        }
    }
}

impl DcSender {
    /// Any completion but a success on a lent DCI that works.
    #[inline(never)]
    pub(crate) fn on_other_completion(&mut self, index: u16, run: CqeRun<'_>) {
        let cqe = *run;
        let dci = self.shared.initiators.dci(index);
        if !dci.queue.owns(cqe) {
            return;
        }
        let failed = cqe.is_error();
        if failed && dci.health != Health::Draining {
            self.on_first_error(index, cqe);
        } else if !failed && index == GRANTS {
            run.iter()
                .for_each(|_| self.shared.flow.grants.note_acknowledged());
        }
        let Shared {
            initiators,
            resources,
            ..
        } = &mut self.shared;
        let dci = initiators.dci(index);
        let casualties = if failed { &dci.casualties[..] } else { &[] };
        dci.queue
            .complete(resources, run, |ep| cause_of(casualties, ep));
        if dci.health != Health::Ready {
            initiators.schedule_chores(index, resources);
        }
    }

    /// Settles the fate of all that is in flight. A flushed WQE may have run, so none is sent again.
    #[cold]
    fn on_first_error(&mut self, index: u16, cqe: Cqe<'_>) {
        let (cause, detail) = describe_error(cqe.as_error());
        let shared = &mut self.shared;
        let dci = shared.initiators.dci(index);
        dci.sicken(Health::Draining);
        if index == GRANTS {
            uct_support::log::debug!(detail, "a grant failed");
            // Its next hop may have moved.
            shared.vectors.forget_replies();
            return shared.flow.grants.note_failed();
        }
        if cause.is_some() {
            dci.queue.complete_before(&mut shared.resources, cqe);
        }
        let guilty = cause.zip(dci.owner(cqe.wqe_counter.get()));
        let guilty = guilty.map(|(cause, (ep, _))| (ep, cause));
        let mut owners: Vec<_> = dci.owners().collect();
        owners.dedup();
        for (id, load) in owners {
            let blame = guilty.filter(|&(ep, _)| ep == id).map(|(_, cause)| cause);
            // A lost request is sent again in any case.
            if blame.is_none() && load == Load::Request {
                continue;
            }
            let cause = blame.unwrap_or(Cause::Interrupted);
            let dci = shared.initiators.dci(index);
            dci.add_casualty(id, cause, Duration::MAX);
            if let Ok(ep) = self.endpoints.get_mut(id)
                && (blame.is_some() || load == Load::Data)
            {
                let detail = match blame {
                    Some(_) => detail.clone(),
                    None => format!("on its DCI, {detail}"),
                };
                shared.fail(id, ep, cause, detail);
            }
        }
    }

    /// No completion will come any more.
    #[cold]
    pub(crate) fn on_device_lost(&mut self) {
        let shared = &mut self.shared;
        if std::mem::replace(&mut shared.device_lost, true) {
            return;
        }
        for dci in &mut shared.initiators.dcis {
            dci.sicken(Health::Broken);
            let casualties = std::mem::take(&mut dci.casualties);
            let cause = |ep| cause_of(&casualties, ep).or(Some(Cause::DeviceLost));
            dci.queue.abandon(&mut shared.resources, cause);
        }
        shared.flow.grants = Grants::default();
        for index in self.endpoints.indexes() {
            if let (Some(id), Some(ep)) = (self.endpoints.id_at(index), self.endpoints.at(index)) {
                shared.fail(id, ep, Cause::DeviceLost, "a fatal device event".to_owned());
            }
        }
    }
}

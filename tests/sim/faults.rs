//! The faults that strike a node, and their ends.

use std::time::Duration;

use mlx5_emu::{NicHandle, Teardown, Violation};
use uct::Cause;
use uct_tests::{Form, Needs};

use crate::actor::Actor;
use crate::causes::Harm;
use crate::model::{LifeState, Model, say};
use crate::stream::Stream;
use crate::tally::Event;
use crate::target::SLOT;
use crate::world::World;

/// So many calls are to fail that some are always left, from which those that did can be counted.
const REFUSALS: u32 = u32::MAX - 1;

/// A fault that lasts. A node has one at a time, and perhaps [`Event::FailedStop`] besides.
pub struct Affliction {
    pub node: usize,
    fault: Event,
    until: Duration,
}

impl World<'_> {
    /// Ends the faults whose time is up, and now and then starts one.
    pub fn afflict(&mut self) {
        let now = self.fabric.now();
        // Time stands nearly still while there is work, so a fault may also end by chance.
        let is_over = |it: &Affliction| it.until <= now;
        let by_chance = (!self.afflictions.is_empty() && self.model.one_in(100)).then_some(0);
        if let Some(index) = self.afflictions.iter().position(is_over).or(by_chance) {
            let affliction = self.afflictions.remove(index);
            self.relieve(&affliction);
        }
        if !self.model.one_in(self.scenario.blow_interval) {
            return;
        }
        let node = self.model.random.usize(..self.nodes.len());
        if let Some(&fault) = self.model.random.choice(&self.scenario.blows) {
            let excludes = |it: &Affliction| it.fault != Event::FailedStop || it.fault == fault;
            if !(self.afflictions.iter()).any(|it| it.node == node && excludes(it)) {
                self.strike(node, fault);
            }
        }
    }

    pub fn is_afflicted(&self, node: usize) -> bool {
        self.afflictions.iter().any(|it| it.node == node)
    }

    fn strike(&mut self, node: usize, fault: Event) {
        let now = self.fabric.now();
        say!(self.model, "{now:?}: {fault:?} on adapter {node}");
        // A successor that starts at once finds the old endpoints of its peers still open.
        let is_brief = self.model.one_in(4);
        let most = self.scenario.settings.patience() * if is_brief { 0 } else { 2 };
        let until = now + most.mul_f64(self.model.random.f64().powi(3));
        // These may find nothing to act on, and count once they have.
        let is_sure = !matches!(
            fault,
            Event::FailedAllocation | Event::FailedStop | Event::Flood | Event::CloseToStalled
        );
        self.model.tally.add(fault, is_sure.into());
        let (nic, life) = (self.fabric.nics()[node].clone(), self.life(node));
        let harm = match fault {
            // These only slow a transport whose adapter does the acknowledging.
            Event::Stall | Event::CloseToStalled | Event::HeldCqes | Event::HeldEvents
                if self.model.offers(Needs::RELIABLE) =>
            {
                Harm::SLOWED
            }
            Event::Stall | Event::CloseToStalled | Event::HeldCqes => Harm::CUT_OFF,
            Event::Partition | Event::PortFlap | Event::FlapMovesGid => Harm::CUT_OFF,
            Event::FailedAllocation => Harm::CUT_OFF,
            _ => Harm::empty(),
        };
        if !harm.is_empty() {
            self.model.set_harm(life, harm);
        }
        match fault {
            Event::Crash => self.crash(node),
            Event::PowerLoss => self.lose_power(node),
            Event::ExitAfterPost => self.exit_after_post(node),
            Event::ExitAfterFlush => self.exit_after_flush(node),
            Event::Shutdown => self.shut_down(node),
            Event::Flood => {
                self.flood(node);
                return;
            }
            _ => {}
        }
        self.afflictions.push(Affliction { node, fault, until });
        match fault {
            Event::Partition => self.partition(None),
            Event::Stall => self.set_stalled(node, true),
            Event::CloseToStalled => {
                self.set_stalled(node, true);
                self.close_towards(node);
            }
            Event::HeldCqes => nic.hold_cqes(true),
            Event::HeldEvents => nic.hold_events(true),
            Event::PortFlap => nic.set_port_up(false),
            Event::MovedGid => self.move_gid(node),
            Event::FlapMovesGid => {
                nic.set_port_up(false);
                self.move_gid(node);
            }
            Event::FailedAllocation => {
                nic.fail_call_after(Some(self.model.random.u32(..6)));
                // Few calls come by themselves, above all on UD.
                (0..self.model.random.u8(..3)).for_each(|_| self.try_connect(node, node));
            }
            Event::FailedStop => {
                self.refuse_teardown(node);
                self.stop_something(node);
            }
            Event::CqError | Event::SrqError => self.fail_queue(node, fault),
            Event::FatalDevice => {
                self.model.break_interface(life, Cause::DeviceLost);
                self.hosts[node].needs_reboot = true;
                nic.fail_fatally();
            }
            _ => {}
        }
    }

    fn relieve(&mut self, &Affliction { node, fault, .. }: &Affliction) {
        let now = self.fabric.now();
        say!(self.model, "{now:?}: {fault:?} ends on adapter {node}");
        let nic = self.fabric.nics()[node].clone();
        match fault {
            Event::Partition => self.partition(None),
            Event::Stall | Event::CloseToStalled => self.set_stalled(node, false),
            Event::HeldCqes => nic.hold_cqes(false),
            Event::HeldEvents => nic.hold_events(false),
            Event::PortFlap | Event::FlapMovesGid => nic.set_port_up(true),
            Event::FailedAllocation => {
                let happened = nic.fail_call_after(None).is_none();
                self.model.tally.add(fault, happened.into());
            }
            Event::FailedStop => return self.allow_teardown(node),
            _ => {}
        }
        if self.nodes[node].is_none() {
            return self.restart(node);
        }
        let life = self.life(node);
        self.model.set_harm(life, Harm::empty());
        // Once the workload is over, a broken interface stays, to show how it copes.
        if self.model.lives[life].broken.is_some() && self.model.lively {
            self.crash(node);
            self.restart(node);
        }
    }

    pub fn relieve_all(&mut self) {
        self.fabric.set_faults(Default::default());
        while let Some(affliction) = self.afflictions.pop() {
            self.relieve(&affliction);
        }
    }

    fn set_stalled(&mut self, node: usize, stalled: bool) {
        self.nodes[node].as_mut().unwrap().stalled = stalled;
    }

    /// Cuts off the nodes that a partition afflicts, and `also` that one.
    pub fn partition(&self, also: Option<usize>) {
        let afflicted = (self.afflictions.iter()).filter(|it| it.fault == Event::Partition);
        let cut_off: Vec<_> = afflicted.map(|it| it.node).chain(also).collect();
        self.fabric.partition(&cut_off);
    }

    /// Has a peer fill a node's receive queue before the node looks. Returns that peer.
    pub fn flood(&mut self, node: usize) -> Option<usize> {
        let Model { streams, lives, .. } = &self.model;
        let (life, is_well) = (self.life(node), |it: &LifeState| {
            !it.over && !self.is_afflicted(it.node)
        });
        let leads_there = |it: &Stream| it.to == life && it.from != life && it.is_sound();
        let index = (streams.iter()).position(|it| leads_there(it) && is_well(&lives[it.from]))?;
        let sender = lives[streams[index].from].node;
        self.on(node, |iface, actor| actor.post_receive(iface));
        let lively = std::mem::take(&mut self.model.lively);
        for _ in 0..self.scenario.settings.queues.recv_queue_len.min(63) + 4 {
            let op = Form::AmBcopy.of(8);
            let send = |iface: &mut _, actor: &mut Actor| actor.post(iface, index, op);
            if !self.model.streams[index].is_sound() || self.on(sender, send) != Some(Ok(())) {
                break;
            }
            self.fabric.run_until_idle();
            self.progress(sender);
        }
        self.model.lively = lively;
        self.model.tally.note(Event::Flood);
        Some(sender)
    }

    /// Moves every GID down the table, which leaves the old row empty or with another GID.
    fn move_gid(&mut self, node: usize) {
        let rows = 2 * self.model.random.usize(1..=2);
        self.fabric.nics()[node].change_port(|port| port.gids.rotate_right(rows));
        self.hosts[node].has_moved_gid = true;
        let life = self.life(node);
        if self.model.offers(Needs::DC) {
            self.model.break_interface(life, Cause::AddressChanged);
        } else if self.model.offers(Needs::RC) {
            self.model.harm_own_streams(life, Harm::GID_MOVED);
        }
    }

    pub fn fail_queue(&mut self, node: usize, fault: Event) {
        let life = self.life(node);
        self.model.break_interface(life, Cause::QueueError);
        let nic = &self.fabric.nics()[node];
        let (numbers, fail): (_, fn(&NicHandle, u32) -> _) = match fault {
            Event::CqError => (nic.cqs(), NicHandle::fail_cq),
            _ => (nic.srqs(), NicHandle::fail_srq),
        };
        fail(nic, self.model.random.choice(numbers).unwrap()).unwrap();
    }

    /// Has most kinds of calls that stop, destroy or deregister fail.
    pub fn refuse_teardown(&mut self, node: usize) {
        for &call in Teardown::ALL {
            if !self.model.one_in(4) {
                say!(self.model, "{call:?} fails on adapter {node}");
                self.fabric.nics()[node].fail_teardown(call, REFUSALS);
            }
        }
    }

    pub fn allow_teardown(&mut self, node: usize) {
        for &call in Teardown::ALL {
            let left = self.fabric.nics()[node].fail_teardown(call, 0);
            let refused = if left == 0 { 0 } else { REFUSALS - left };
            let event = match call {
                Teardown::QpToError | Teardown::QpToReset => Event::FailedStop,
                Teardown::DestroyKey | Teardown::DestroyUmem => Event::FailedDeregister,
                _ => Event::FailedDestroy,
            };
            self.model.tally.add(event, refused.into());
            self.hosts[node].has_refused_destroy |= refused != 0 && event != Event::FailedStop;
        }
    }

    /// Gives a node a reason to stop a queue that still has a buffer to fill.
    fn stop_something(&mut self, node: usize) {
        self.on(node, |iface, actor| {
            let Some(&index) = actor.model.random.choice(&actor.app.open) else {
                return;
            };
            if actor.model.offers(Needs::GET) {
                let from = actor.model.streams[index].target.remote;
                let _ = actor.post(iface, index, Form::GetZcopy.of(SLOT).at(from));
            }
            actor.end(iface, index, false);
        });
        self.progress(node);
        let is_free = self.afflictions.iter().filter(|it| it.node == node).count() == 1;
        if is_free && self.model.one_in(3) {
            self.strike(node, Event::CqError);
        }
    }

    /// Software cannot know in time that its GID has moved. All other violations are its fault.
    pub fn check_violations(&self, node: usize) {
        let mut violations = self.fabric.nics()[node].take_violations();
        let names_an_old_row = |it: &Violation| matches!(it, Violation::MalformedWqe { problem, .. } if problem.contains("source GID"));
        violations.retain(|it| !(self.hosts[node].has_moved_gid && names_an_old_row(it)));
        assert_eq!(violations, [], "on adapter {node}");
    }
}

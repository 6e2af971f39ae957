//! The faults that strike a node, and their ends.

use std::time::Duration;

use uct_tests::Needs;

use crate::model::say;
use crate::tally::Event;
use crate::world::World;

/// A fault that lasts.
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
        let is_afflicted = self.afflictions.iter().any(|it| it.node == node);
        if let Some(&fault) = self
            .model
            .random
            .choice(&self.scenario.blows)
            .filter(|_| !is_afflicted)
        {
            let most = self.scenario.settings.patience() * 2;
            let until = now + most.mul_f64(self.model.random.f64().powi(3));
            self.afflictions.push(Affliction { node, fault, until });
            self.strike(node, fault);
        }
    }

    fn strike(&mut self, node: usize, fault: Event) {
        say!(
            self.model,
            "{:?}: {fault:?} on adapter {node}",
            self.fabric.now()
        );
        let nic = self.fabric.nics()[node].clone();
        let victim = self.nodes[node].as_mut().unwrap();
        // These only slow a transport whose adapter does the acknowledging.
        let is_slowing = matches!(fault, Event::Stall | Event::HeldCqes | Event::HeldEvents);
        self.model.lives[victim.app.life].hurt |=
            !(is_slowing && self.model.offers(Needs::RELIABLE));
        self.model
            .tally
            .add(fault, (fault != Event::FailedAllocation).into());
        match fault {
            Event::Partition => self.partition(),
            Event::Stall => victim.stalled = true,
            Event::HeldCqes => nic.hold_cqes(true),
            Event::HeldEvents => nic.hold_events(true),
            Event::PortFlap => nic.set_port_up(false),
            Event::FailedAllocation => drop(nic.fail_call_after(Some(self.model.random.u32(..6)))),
            Event::Exit => self.exit(node),
            Event::PowerLoss => {
                nic.kill();
                self.exit(node);
            }
            Event::FatalDevice => {
                self.model.lives[victim.app.life].device_lost = true;
                nic.fail_fatally();
            }
            _ => unreachable!("{fault:?} is no fault of a node"),
        }
    }

    fn relieve(&mut self, &Affliction { node, fault, .. }: &Affliction) {
        say!(
            self.model,
            "{:?}: {fault:?} ends on adapter {node}",
            self.fabric.now()
        );
        let nic = self.fabric.nics()[node].clone();
        match fault {
            Event::Partition => self.partition(),
            Event::Stall => self.nodes[node].as_mut().unwrap().stalled = false,
            Event::HeldCqes => nic.hold_cqes(false),
            Event::HeldEvents => nic.hold_events(false),
            Event::PortFlap => nic.set_port_up(true),
            Event::FailedAllocation => {
                let happened = nic.fail_call_after(None).is_none();
                self.model.tally.add(fault, happened.into());
            }
            // A UD peer that comes back on the same QP number is taken for its predecessor.
            Event::Exit if !self.model.offers(Needs::UD) => self.restart(node),
            _ => self.reboot(node),
        }
    }

    /// Ends every fault. A node whose device is lost stays, to show how it copes.
    pub fn relieve_all(&mut self) {
        self.fabric.set_faults(Default::default());
        while let Some(affliction) = self.afflictions.pop() {
            if affliction.fault != Event::FatalDevice {
                self.relieve(&affliction);
            }
        }
    }

    fn partition(&self) {
        let cut_off = self
            .afflictions
            .iter()
            .filter(|it| it.fault == Event::Partition);
        self.fabric
            .partition(&cut_off.map(|it| it.node).collect::<Vec<_>>());
    }

    /// Ends the process on an adapter, with whatever it has in flight.
    pub fn exit(&mut self, node: usize) {
        if let Some(gone) = self.nodes[node].take() {
            self.model.lives[gone.app.life].over = true;
        }
    }

    fn restart(&mut self, node: usize) {
        self.start(node).unwrap();
        // What was meant for its predecessor may disturb it.
        self.model.lives.last_mut().unwrap().hurt = true;
        self.model.tally.note(Event::Restart);
    }

    /// Restarts a node on a new adapter, which shares no QP number or key with the old.
    pub fn reboot(&mut self, node: usize) {
        self.exit(node);
        for stream in &mut self.model.streams {
            stream
                .window
                .take_if(|_| self.model.lives[stream.to].node == node);
        }
        let nic = &self.fabric.nics()[node];
        assert_eq!(nic.take_violations(), []);
        self.model.tally.add(Event::Rnr, nic.stats().rnr_naks);
        let renumber = |config: &mut mlx5_emu::NicConfig| {
            config.qp_numbers.start += 0x1000;
            config.key_indices.start += 0x1000;
        };
        nic.replace(renumber).expect("the exit leaked objects");
        self.restart(node);
    }
}

//! After the faults: everything must end, come back, and work again.

use std::time::Duration;

use mlx5_emu::Usage;
use uct::{AnyIface, EpState, Iface};
use uct_tests::{Form, Needs, Op, is_readable};

use crate::model::{Model, say};
use crate::tally::{Event, Tally};
use crate::world::{PACKET_LIFETIME, World};

/// The virtual time, and the steps, in which each stage must end.
const MOST_TIME: Duration = Duration::from_secs(60);
const MOST_STEPS: u32 = 1_000_000;

impl World<'_> {
    /// Runs until `lacking` has no complaint. Unless the nodes are busy-polling, each makes progress
    /// only when its descriptor or its timer says so, so that a lost wake-up is a hang.
    #[track_caller]
    fn run_until(&mut self, mut lacking: impl FnMut(&mut World) -> Option<String>) {
        let start = self.fabric.now();
        let mut alarms = vec![start; self.nodes.len()];
        for _ in 0..MOST_STEPS {
            let mut busy = self.fabric.run_until_idle();
            for (node, alarm) in alarms.iter_mut().enumerate() {
                let now = self.fabric.now();
                let is_woken = |it: &crate::world::Node| is_readable(it.iface.event_fd());
                let woken =
                    !self.scenario.busy_polling && self.nodes[node].as_ref().is_some_and(is_woken);
                self.model.tally.add(Event::WakeUp, woken.into());
                if self.scenario.busy_polling && self.progress(node) {
                    (busy, *alarm) = (true, now);
                } else if woken || *alarm <= now {
                    while self.progress(node) {}
                    *alarm = now.saturating_add(self.doze(node));
                    busy = true;
                }
            }
            if busy {
                continue;
            }
            let Some(complaint) = lacking(self) else {
                return;
            };
            let now = self.fabric.now();
            assert!(now < start + MOST_TIME, "{complaint}\n{}", self.describe());
            let first = alarms.iter().min().unwrap().saturating_sub(now);
            self.pass(first.min(self.scenario.settings.patience().max(now - start)));
        }
        panic!("it never rests: {:?}\n{}", lacking(self), self.describe());
    }

    #[track_caller]
    fn finish_streams(&mut self) {
        self.run_until(|world| {
            let mut nodes = world.nodes.iter().flatten();
            let is_flushing = nodes.any(|node| !node.app.ledger.is_empty());
            world
                .model
                .unfinished()
                .or(is_flushing.then(|| "a flush has not ended".into()))
        });
    }

    fn wait(&mut self, time: Duration) {
        let end = self.fabric.now() + time;
        self.run_until(|world| (world.fabric.now() < end).then(String::new));
    }

    fn describe(&self) -> String {
        let mut text = format!("violations: {:?}\n", self.fabric.take_violations());
        for node in self.nodes.iter().flatten().filter(|_| self.model.verbose) {
            let mut snapshot = node.iface.snapshot();
            snapshot.gauges.retain(|gauge| gauge.used != 0);
            let (life, open) = (node.app.life, node.app.ledger.describe());
            text += &format!("life {life}: {open}\n  {snapshot:?}\n");
        }
        text
    }

    /// Gets `form` posted on each open stream that is sound, behind its waiters.
    fn post_everywhere(&mut self, form: Form) {
        let mut due: Vec<_> = (0..self.model.streams.len()).collect();
        for _ in 0..1000 {
            due.retain(|&index| !self.post_or_queue(index, form.into()));
            if due.is_empty() {
                return;
            }
            self.wait(PACKET_LIFETIME);
        }
        panic!("the pending queue stays full\n{}", self.describe());
    }

    /// Returns false if there is no room even to wait.
    fn post_or_queue(&mut self, index: usize, op: Op) -> bool {
        let stream = &self.model.streams[index];
        let life = &self.model.lives[stream.from];
        if life.over || !stream.is_sound() {
            return true;
        }
        let taken = self.on(life.node, |iface, actor| {
            actor.post(iface, index, op) != Err(uct::Error::NoResource)
                || actor.queue(iface, index, op)
        });
        taken.unwrap()
    }

    /// Sends once more to each peer that has exited. Its successor must neither get nor answer that.
    fn send_to_the_dead(&mut self) {
        for index in 0..self.model.streams.len() {
            if self.model.lives[self.model.streams[index].to].over {
                self.post_or_queue(index, Op::am(0));
            }
        }
    }

    /// Closes the RC endpoints whose twins have stopped, as an application with a keepalive would.
    /// Half of a message from a dead peer holds a receive buffer until then.
    fn close_the_dead(&mut self) {
        for index in 0..self.model.streams.len() {
            let Model { streams, lives, .. } = &self.model;
            let stream = &streams[index];
            let has_stopped = |twin: usize| lives[stream.to].over || !streams[twin].is_sound();
            if self.model.offers(Needs::RC)
                && stream.twin.is_some_and(has_stopped)
                && stream.is_sound()
                && !lives[stream.from].over
            {
                self.on(lives[stream.from].node, |iface, actor| {
                    actor.close(iface, index, false)
                });
            }
        }
    }

    /// Closes every endpoint, after which every resource of every interface must be back.
    #[track_caller]
    fn come_to_rest(&mut self) {
        for node in 0..self.nodes.len() {
            self.close_all(node);
            self.on(node, |iface, actor| {
                actor.app.kept.clear();
                actor.app.receives.cancel(iface, usize::MAX);
                actor.flush_all(iface);
            });
        }
        self.finish_streams();
        self.run_until(|world| {
            let snapshots = world
                .nodes
                .iter()
                .flatten()
                .map(|node| node.iface.snapshot());
            let mut gauges = snapshots.flat_map(|snapshot| snapshot.gauges);
            gauges
                .find(|gauge| gauge.used != 0)
                .map(|gauge| format!("{gauge:?} at rest"))
        });
        for node in self.nodes.iter().flatten() {
            assert!(node.app.receives.is_empty(), "a receive has not ended");
            node.app.check_buffers();
        }
    }

    /// An interface that cannot go on ends all its endpoints and receives by itself.
    fn check_broken_interfaces(&mut self) {
        self.run_until(|world| {
            world.nodes.iter().flatten().find_map(|node| {
                let cause = world.model.lives[node.app.life].broken?;
                let mut endpoints = node.iface.snapshot().endpoints.into_iter();
                let survivor = endpoints.find(|ep| !matches!(ep.state, EpState::Failed(_)));
                let has_receives = !node.app.receives.is_empty();
                (survivor.map(|ep| format!("{ep:?} outlives {cause:?}")))
                    .or(has_receives.then(|| format!("a receive outlives {cause:?}")))
            })
        });
    }

    /// Each node can connect to the next, and carry out every operation.
    fn work_again(&mut self) {
        let count = self.nodes.len();
        let first = self.model.streams.len();
        for a in 0..count {
            self.connect(a, (a + 1) % count).unwrap();
        }
        for index in first..self.model.streams.len() {
            assert!(self.post_or_queue(index, Op::am(0)));
            if self.model.offers(Needs::GET) {
                let get = Form::GetBcopy
                    .of(100)
                    .at(self.model.streams[index].target.remote);
                assert!(self.post_or_queue(index, get));
            }
        }
        self.post_everywhere(Form::Flush);
        self.finish_streams();
        for stream in &self.model.streams[first..] {
            assert!(
                stream.is_sound() || self.model.rnr_retries_end,
                "{} failed after the faults",
                stream.ep
            );
        }
    }

    /// With no endpoint open, UD must in the end keep nothing for any peer, living or gone.
    fn forget_peers(&mut self) {
        self.run_until(|world| {
            world.nodes.iter().flatten().find_map(|node| {
                let AnyIface::Ud(iface) = &node.iface else {
                    return None;
                };
                let (life, count) = (node.app.life, iface.stats().passive_endpoints);
                (count != 0).then(|| format!("life {life} keeps {count} passive endpoints"))
            })
        });
    }

    pub fn converge(mut self) -> Tally {
        say!(self.model, "{:?}: the faults stop", self.fabric.now());
        let patience = self.scenario.settings.patience();
        self.relieve_all();
        self.check_broken_interfaces();
        self.send_to_the_dead();
        self.wait(patience);
        self.close_the_dead();
        self.post_everywhere(Form::Flush);
        self.finish_streams();
        self.come_to_rest();
        say!(self.model, "{:?}: at rest", self.fabric.now());
        for node in 0..self.nodes.len() {
            if self.model.lives[self.life(node)].broken.is_some() {
                self.crash(node);
                self.restart(node);
            }
        }
        self.wait(3 * patience);
        self.work_again();
        self.come_to_rest();
        self.forget_peers();
        self.take_apart()
    }

    fn take_apart(mut self) -> Tally {
        let leaks = self.scenario.leaks;
        if leaks {
            self.leak(0, 1);
        }
        for node in usize::from(leaks)..self.nodes.len() {
            self.crash(node);
            let nic = &self.fabric.nics()[node];
            assert!(
                nic.usage() == Usage::default() || self.hosts[node].has_refused_destroy,
                "{nic:?} still holds {:?}",
                nic.usage()
            );
            self.model.tally.add(Event::Rnr, nic.stats().rnr_naks);
        }
        let (mut tally, fabric) = (self.model.tally, self.fabric);
        let faults = fabric.fault_stats();
        tally.add(Event::Loss, faults.lost);
        tally.add(Event::Duplicate, faults.duplicated);
        tally.add(Event::Reorder, faults.reordered);
        tally.add(Event::Delay, faults.delayed);
        tally
    }
}

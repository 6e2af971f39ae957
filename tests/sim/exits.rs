//! The ways in which a process or its connections end, what each promises, and the restart.
//!
//! | Exit | Promise |
//! |---|---|
//! | a crash, a power loss | None. |
//! | a drop just after a post | The message arrives, unless something else stops it. |
//! | a flush and a drop | That of the flush, and what was received has been acknowledged. |
//! | `shutdown` | The same, but for the endpoints that it lists, and every operation has ended. |
//! | a drop that the adapter refuses | No memory that the adapter can reach is freed. |
//!
//! A successor gets its predecessor's QP numbers, and after a reboot its keys too.

use std::time::Duration;

use mlx5_emu::DropReason;
use uct::{AnyIface, Iface};
use uct_tests::{Form, Needs, Op};

use crate::actor::Actor;
use crate::causes::{Harm, may_fail};
use crate::model::{Model, say};
use crate::stream::Stream;
use crate::tally::Event;
use crate::world::{Node, PACKET_LIFETIME, World};

/// A message whose fate is certain, if no other packet is lost, late or refused meanwhile.
struct LastMessage {
    stream: usize,
    /// [`World::mishaps`] before it was posted.
    mishaps: u64,
    /// The stream's transfers with it.
    transfers: u64,
}

impl World<'_> {
    /// Ends the process on an adapter with `end`, which gets its interface.
    fn exit(&mut self, node: usize, end: impl FnOnce(AnyIface, &mut Actor)) {
        let Node { iface, mut app, .. } = self.nodes[node].take().unwrap();
        let (model, scenario) = (&mut self.model, self.scenario);
        let lively = std::mem::take(&mut model.lively);
        let app = &mut app;
        end(
            iface,
            &mut Actor {
                app,
                model,
                scenario,
            },
        );
        model.lively = lively;
        self.fabric.run_until_idle();
        app.check_buffers();
        self.model.end_life(app.life);
        self.hosts[node].memory.reuse();
        self.check_violations(node);
    }

    /// Drops the interface, while the adapter lets go of all that it is asked to.
    fn drop_interface(&mut self, node: usize) {
        self.allow_teardown(node);
        self.exit(node, |iface, _| drop(iface));
    }

    /// A drop gives work in flight some time, so a node that is to crash is cut off first.
    pub fn crash(&mut self, node: usize) {
        self.partition(Some(node));
        self.drop_interface(node);
        self.partition(None);
    }

    pub fn lose_power(&mut self, node: usize) {
        self.fabric.nics()[node].kill();
        self.hosts[node].needs_reboot = true;
        self.drop_interface(node);
    }

    /// Drops a busy interface while its adapter refuses to let go, and has a peer go on sending to
    /// it. What is leaked keeps the adapter in use, so nothing can follow there.
    pub fn leak(&mut self, node: usize, peer: usize) {
        let life = self.life(node);
        self.model.set_harm(life, Harm::CUT_OFF);
        self.connect(node, peer).unwrap();
        self.connect(peer, node).unwrap();
        self.settle();
        self.refuse_teardown(node);
        self.on(node, |iface, actor| actor.post_receive(iface));
        (0..4).for_each(|_| self.work(node));
        if self.model.random.bool() {
            self.fail_queue(node, Event::CqError);
            self.doze(node);
            self.settle();
        }
        let Node { iface, app, .. } = self.nodes[node].take().unwrap();
        drop(iface);
        self.model.lives[life].over = true;
        (0..4).for_each(|_| self.work(peer));
        self.settle();
        app.check_buffers();
        drop(app);
        self.allow_teardown(node);
        self.check_violations(node);
        // The targets are the application's own memory, which the library cannot keep for it.
        self.fabric.nics()[node].kill();
        self.model.end_life(life);
        self.model.tally.note(Event::Leak);
    }

    pub fn exit_after_post(&mut self, node: usize) {
        let life = self.life(node);
        let lively = std::mem::take(&mut self.model.lively);
        let last = self.post_last_message(|stream| stream.from == life);
        self.drop_interface(node);
        if let Some(last) = last.filter(|it| it.mishaps == self.mishaps()) {
            self.check_delivered(&last);
        }
        self.model.lively = lively;
    }

    fn check_delivered(&mut self, last: &LastMessage) {
        let receiver = self.model.lives[self.model.streams[last.stream].to].node;
        while self.progress(receiver) {}
        let stream = &self.model.streams[last.stream];
        if !may_fail(&self.model, stream) {
            assert!(
                stream.is_delivered(),
                "{}: the message before the drop is lost",
                stream.ep
            );
            self.model.tally.note(Event::LastMessageSent);
        }
    }

    pub fn exit_after_flush(&mut self, node: usize) {
        self.leave(node, |world| {
            world.flush_and_wait(node);
            world.drop_interface(node);
        });
    }

    pub fn shut_down(&mut self, node: usize) {
        self.leave(node, |world| {
            // No other node runs during the call, so only this lets a UD interface drain.
            match world.model.random.bool() {
                true => world.flush_and_wait(node),
                false => world.work(node),
            }
            let timeout = world.scenario.settings.patience() / world.model.random.u32(1..20);
            world.allow_teardown(node);
            world.exit(node, |iface, actor| shut_down(iface, actor, timeout));
        });
    }

    /// Has a node get a last message and `exit` in good order. UD's sender must then get the
    /// acknowledgement, which on RC and DC the adapter has sent long before.
    fn leave(&mut self, node: usize, exit: impl FnOnce(&mut World)) {
        let life = self.life(node);
        let lively = std::mem::take(&mut self.model.lively);
        let last = self.post_last_message(|stream| stream.to == life);
        self.settle();
        let last = last.filter(|last| {
            let stream = &self.model.streams[last.stream];
            self.model.offers(Needs::UD) && stream.is_delivered() && !may_fail(&self.model, stream)
        });
        exit(self);
        if let Some(last) = last.filter(|it| it.mishaps == self.mishaps()) {
            self.check_answered(&last);
        }
        self.model.lively = lively;
    }

    fn check_answered(&mut self, last: &LastMessage) {
        let stream = &self.model.streams[last.stream];
        let sender = self.model.lives[stream.from].node;
        let is_idle = stream.waiters.is_empty() && !stream.is_checking() && stream.is_sound();
        let has_twin = stream
            .twin
            .is_none_or(|it| self.model.streams[it].is_sound());
        if !is_idle || !has_twin || stream.transfers() != last.transfers {
            return;
        }
        let flush = Form::Flush.into();
        if self.on(sender, |iface, actor| actor.post(iface, last.stream, flush)) != Some(Ok(())) {
            return;
        }
        for _ in 0..1000 {
            if self.model.streams[last.stream].is_running() {
                self.turn_over(PACKET_LIFETIME);
            }
        }
        let stream = &self.model.streams[last.stream];
        assert!(
            stream.failed.is_none() && !stream.is_running(),
            "{}: its peer got the last message, and left without acknowledging it",
            stream.ep
        );
        self.model.tally.note(Event::LastMessageAnswered);
    }

    /// Posts a message on a stream that `is_wanted`, if one has all its messages delivered and no
    /// fault at either end.
    fn post_last_message(&mut self, is_wanted: impl Fn(&Stream) -> bool) -> Option<LastMessage> {
        // Otherwise the exit finds much in flight, but seldom such a stream.
        if !self.model.one_in(3) {
            self.settle();
        }
        let Model { streams, lives, .. } = &self.model;
        let is_well = |life: usize| !lives[life].over && !self.is_afflicted(lives[life].node);
        let index = streams.iter().rposition(|it| {
            (is_wanted(it) && it.from != it.to && is_well(it.from) && is_well(it.to))
                && (it.is_sound() && it.is_delivered() && !it.is_checking())
        })?;
        let (sender, mishaps) = (lives[streams[index].from].node, self.mishaps());
        let posted = self.on(sender, |iface, actor| actor.post(iface, index, Op::am(0)))?;
        posted.ok().map(|()| LastMessage {
            stream: index,
            mishaps,
            transfers: self.model.streams[index].transfers(),
        })
    }

    /// Counts the packets that were lost, held up, or found no receive buffer.
    fn mishaps(&self) -> u64 {
        let faults = self.fabric.fault_stats();
        let stats = self.fabric.nics().iter().map(|nic| nic.stats());
        let refused = stats.map(|it| it.rnr_naks + it.dropped(DropReason::NoReceiveWqe));
        faults.lost + faults.delayed + faults.reordered + refused.sum::<u64>()
    }

    /// Flushes an interface, and waits for that a little while.
    fn flush_and_wait(&mut self, node: usize) {
        let life = self.life(node);
        let token = self.on(node, |iface, actor| actor.flush_all(iface));
        for _ in 0..100 {
            let flushes = &self.model.lives[life].flushes;
            if token.flatten().is_some_and(|it| flushes.is_running(it)) {
                self.turn_over(PACKET_LIFETIME);
            }
        }
    }

    /// Has a peer of a stalled node send it more than it takes, close all its endpoints and flush.
    /// That flush must end while the node is still stalled.
    pub fn close_towards(&mut self, stalled: usize) {
        let Some(sender) = self.flood(stalled) else {
            return;
        };
        let life = self.life(sender);
        let lively = std::mem::take(&mut self.model.lively);
        self.close_all(sender);
        let token = self.on(sender, |iface, actor| actor.flush_all(iface));
        let token = token.flatten().expect("no room for a flush");
        // Endpoints that share a DCI may be given up one after the other.
        let deadline = self.fabric.now() + 20 * self.model.close_timeout;
        while self.model.lives[life].flushes.is_running(token) {
            assert!(
                self.fabric.now() < deadline,
                "life {life} has closed its endpoints, and still waits for a stalled peer"
            );
            self.fabric.advance(self.scenario.settings.patience() / 16);
            (0..self.nodes.len()).for_each(|node| _ = self.doze(node));
            self.settle();
        }
        self.model.lively = lively;
        self.model.tally.note(Event::CloseToStalled);
    }

    pub fn close_all(&mut self, node: usize) {
        self.on(node, |iface, actor| {
            for index in actor.app.open.clone() {
                actor.close(iface, index, false);
            }
        });
    }

    /// Starts the next process on an adapter. Some of its predecessor's peers connect to it, or it
    /// to them, while their old endpoints are still open.
    pub fn restart(&mut self, node: usize) {
        self.allow_teardown(node);
        self.check_violations(node);
        let host = &mut self.hosts[node];
        // Queues that could not be destroyed would be taken for the successor's.
        if host.needs_reboot || host.has_refused_destroy || self.model.random.bool() {
            let nic = &self.fabric.nics()[node];
            let may_hold = std::mem::take(&mut host.has_refused_destroy);
            let usage = nic.usage();
            assert!(
                may_hold || usage == Default::default(),
                "the exit leaked {usage:?}"
            );
            self.model.tally.add(Event::Rnr, nic.stats().rnr_naks);
            nic.replace(|_| {}).expect("the exit leaked a handle");
            host.needs_reboot = false;
            self.model.tally.note(Event::Reboot);
        }
        self.start(node).unwrap();
        self.model.tally.note(Event::Restart);
        let Model { streams, lives, .. } = &self.model;
        let is_stale = |it: &&Stream| {
            (lives[it.to].over && lives[it.to].node == node)
                && (!lives[it.from].over && !it.is_closed())
        };
        let peers = streams.iter().filter(is_stale).take(3);
        for peer in Vec::from_iter(peers.map(|it| lives[it.from].node)) {
            match self.model.random.u8(..3) {
                0 if self.model.lively => self.try_connect(peer, node),
                1 if self.model.lively => self.try_connect(node, peer),
                _ => {}
            }
        }
    }
}

fn shut_down(iface: AnyIface, actor: &mut Actor, timeout: Duration) {
    let life = actor.app.life;
    actor.model.lives[life].is_shutting_down = true;
    let start = actor.model.fabric.now();
    let result = iface.shutdown(actor, timeout);
    let Actor { app, model, .. } = actor;
    say!(model, "life {life} has shut down: {result:?}");
    let took = model.fabric.now() - start;
    assert!(
        took <= timeout + PACKET_LIFETIME,
        "{took:?} to shut down, of {timeout:?}"
    );
    let own = || model.streams.iter().filter(|it| it.from == life);
    assert!(
        app.ledger.is_empty() && app.receives.is_empty() && own().all(|it| it.waiters.is_empty()),
        "life {life} has shut down, and not everything has ended: {}",
        app.ledger.describe()
    );
    let lost = result.err().map_or(Vec::new(), |error| error.endpoints);
    let lost: Vec<_> = lost.iter().map(|(ep, _)| model.by_ep[ep]).collect();
    model
        .tally
        .add(Event::IncompleteShutdown, (!lost.is_empty()).into());
    let everything = model.lives[life].flushes.cover(life, &model.streams, 0);
    everything.confirm(&mut model.streams, &lost);
}

//! The switch and the clock.
//!
//! Time moves in rounds. In each, every adapter steps, and then every packet that was sent passes the
//! fault injector and reaches the adapter that owns its destination. Answers leave in the next round.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::node::Node;
use crate::{FaultInjector, Faults, NicConfig, Packet, PacketBuf, PacketQueue};

pub(super) struct Subnet {
    pub nodes: Vec<Node>,
    pub faults: FaultInjector,
    /// Apart from the generator of faults, so that drawing a nonce changes no fault.
    pub nonces: fastrand::Rng,
    pub now: Duration,
    /// When the real clock started, if that is the one in use.
    pub started: Option<Instant>,
    /// Each adapter's packets during their hop.
    in_flight: Vec<PacketQueue>,
    switch: Switch,
}

/// Remembers where the last packet went and came from, since the next usually does the same.
#[derive(Default)]
struct Switch {
    last: [usize; 2],
}

impl Switch {
    #[inline]
    fn deliver(&mut self, nodes: &mut [Node], now: Duration, packet: Packet<'_>) {
        let destination = packet.destination();
        let owns = |&index: &usize| nodes[index].nic.port().owns(destination);
        let Some(to) = self.last.into_iter().chain(0..nodes.len()).find(owns) else {
            return;
        };
        if to != self.last[0] {
            self.last = [to, self.last[0]];
        }
        nodes[to].nic.receive(now, packet);
    }
}

fn crosses_partition(nodes: &[Node], packet: Packet<'_>) -> bool {
    let route = &packet.header().route;
    let is_isolated = |end| {
        nodes
            .iter()
            .any(|it| it.isolated && it.nic.port().owns(end))
    };
    is_isolated(route.source()) != is_isolated(route.destination())
}

impl Subnet {
    pub fn new(configs: impl Iterator<Item = NicConfig>, faults: Faults, seed: u64) -> Self {
        let nodes: Vec<_> = configs.map(Node::new).collect();
        Self {
            in_flight: vec![PacketQueue::default(); nodes.len()],
            nodes,
            faults: FaultInjector::new(faults, seed),
            nonces: fastrand::Rng::with_seed(seed).fork(),
            now: Duration::ZERO,
            started: None,
            switch: Switch::default(),
        }
    }

    /// Moves the virtual clock by `duration`, or reads the real one.
    pub fn pass_time(&mut self, duration: Duration) {
        self.now = match self.started {
            Some(started) => started.elapsed(),
            None => self.now.saturating_add(duration),
        };
    }

    /// Every adapter sends, and every packet makes one hop. Answers wait for the next round.
    pub fn round(&mut self) -> bool {
        let Self {
            nodes,
            faults,
            now,
            in_flight,
            switch,
            ..
        } = self;
        let (mut worked, mut partitioned) = (false, false);
        for (node, packets) in nodes.iter_mut().zip(in_flight.iter_mut()) {
            worked |= node.nic.step(*now);
            partitioned |= node.isolated;
            packets.clear();
            std::mem::swap(node.nic.outbox(), packets);
            worked |= !packets.is_empty();
        }
        let mut deliver = |packet: Packet<'_>| {
            worked = true;
            if !(partitioned && crosses_partition(nodes, packet)) {
                switch.deliver(nodes, *now, packet);
            }
        };
        faults.release(*now, &mut deliver);
        for packet in in_flight.iter().flat_map(PacketQueue::iter) {
            faults.process(*now, packet, &mut deliver);
        }
        nodes.iter_mut().for_each(Node::pass_on_events);
        worked
    }

    pub fn run_until_idle(&mut self) -> bool {
        std::iter::from_fn(|| self.round().then_some(())).count() > 0
    }

    pub fn advance(&mut self, duration: Duration) {
        let end = self.now.saturating_add(duration);
        self.run_until_idle();
        while self.now < end {
            let left = end - self.now;
            let wait = self.time_to_deadline().unwrap_or(left);
            self.pass_time(wait.clamp(Duration::from_nanos(1), left));
            self.run_until_idle();
        }
    }

    pub fn time_to_deadline(&mut self) -> Option<Duration> {
        let timers = self
            .nodes
            .iter_mut()
            .filter_map(|it| it.nic.next_deadline());
        let deadline = timers.chain(self.faults.next_deadline()).min()?;
        Some(deadline.saturating_sub(self.now))
    }

    pub fn inject(&mut self, packet: &PacketBuf) {
        let mut packets = PacketQueue::default();
        packets.push_buf(packet);
        for packet in packets.iter() {
            self.switch.deliver(&mut self.nodes, self.now, packet);
        }
        self.nodes.iter_mut().for_each(Node::pass_on_events);
    }
}

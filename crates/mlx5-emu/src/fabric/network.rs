//! The switch and the clock.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Station;
use crate::{FaultInjector, Faults, NicConfig, Packet, PacketBuf, PacketQueue};

pub(super) struct Network {
    pub stations: Vec<Station>,
    pub faults: FaultInjector,
    /// Apart from the generator of faults, so that drawing a nonce changes no fault.
    pub nonces: fastrand::Rng,
    pub now: Duration,
    /// When the real clock started, if that is the one in use.
    pub started: Option<Instant>,
    /// Each adapter's packets during their hop.
    cables: Vec<PacketQueue>,
    switch: Switch,
}

/// Remembers where the last packet went and came from, since the next usually does the same.
#[derive(Default)]
struct Switch {
    last: [usize; 2],
}

impl Switch {
    #[inline]
    fn deliver(&mut self, stations: &mut [Station], now: Duration, packet: Packet<'_>) {
        let destination = packet.destination();
        let owns = |&index: &usize| stations[index].nic.port().owns(destination);
        let Some(to) = self.last.into_iter().chain(0..stations.len()).find(owns) else {
            return;
        };
        if to != self.last[0] {
            self.last = [to, self.last[0]];
        }
        stations[to].nic.receive(now, packet);
    }
}

fn crosses_partition(stations: &[Station], packet: Packet<'_>) -> bool {
    let route = &packet.header().route;
    let is_cut_off = |end| {
        stations
            .iter()
            .any(|it| it.cut_off && it.nic.port().owns(end))
    };
    is_cut_off(route.source()) != is_cut_off(route.destination())
}

impl Network {
    pub fn new(configs: impl Iterator<Item = NicConfig>, faults: Faults, seed: u64) -> Self {
        let stations: Vec<_> = configs.map(Station::new).collect();
        Self {
            cables: vec![PacketQueue::default(); stations.len()],
            stations,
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
            stations,
            faults,
            now,
            cables,
            switch,
            ..
        } = self;
        let (mut worked, mut partitioned) = (false, false);
        for (station, cable) in stations.iter_mut().zip(cables.iter_mut()) {
            worked |= station.nic.step(*now);
            partitioned |= station.cut_off;
            cable.clear();
            std::mem::swap(station.nic.outbox(), cable);
            worked |= !cable.is_empty();
        }
        let mut deliver = |packet: Packet<'_>| {
            worked = true;
            if !(partitioned && crosses_partition(stations, packet)) {
                switch.deliver(stations, *now, packet);
            }
        };
        faults.release(*now, &mut deliver);
        for packet in cables.iter().flat_map(PacketQueue::iter) {
            faults.process(*now, packet, &mut deliver);
        }
        stations.iter_mut().for_each(Station::pass_on_events);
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
            .stations
            .iter_mut()
            .filter_map(|it| it.nic.next_deadline());
        let deadline = timers.chain(self.faults.next_deadline()).min()?;
        Some(deadline.saturating_sub(self.now))
    }

    pub fn inject(&mut self, packet: &PacketBuf) {
        let mut cable = PacketQueue::default();
        cable.push_buf(packet);
        for packet in cable.iter() {
            self.switch.deliver(&mut self.stations, self.now, packet);
        }
        self.stations.iter_mut().for_each(Station::pass_on_events);
    }
}

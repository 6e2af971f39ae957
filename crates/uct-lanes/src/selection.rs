//! Choosing the interfaces of an endpoint's lanes.

use uct::{AnyIface, Sender, SetupError, Transport};

use crate::wire::Card;

/// The message by whose time the first lane is chosen.
const SMALL: usize = 64;

/// One of our interfaces and one of the peer's, by index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pair {
    pub(crate) ours: usize,
    pub(crate) theirs: usize,
}

pub(crate) struct Choice<'a> {
    pub(crate) ifaces: &'a [AnyIface],
    pub(crate) ours: &'a Card,
    pub(crate) theirs: &'a Card,
    /// Endpoints that the busier side has, or expects.
    pub(crate) peers: usize,
    pub(crate) max_rails: usize,
    /// Transports that have no room for another endpoint.
    pub(crate) excluded: &'a [Transport],
}

impl Choice<'_> {
    /// The lane for short messages, and then a rail on each further pair of devices.
    pub(crate) fn lanes(&self) -> Result<Vec<Pair>, SetupError> {
        let mut candidates = self.candidates();
        candidates.sort_by_key(|&pair| {
            let last_resort = self.transport(pair) == Transport::Ud;
            (last_resort, self.picoseconds(pair), self.tie_break(pair))
        });
        let mut obstacle = None;
        let mut reaches = |pair: &Pair| {
            let address = self.theirs.ports[pair.theirs].address();
            let checked = address.and_then(|to| self.ifaces[pair.ours].check_reachable(&to));
            checked
                .map_err(|error| _ = obstacle.get_or_insert(error))
                .is_ok()
        };
        let Some(first) = candidates.iter().copied().find(&mut reaches) else {
            return Err(obstacle.unwrap_or_else(|| self.nothing_in_common()));
        };
        candidates.retain(|&pair| self.transport(pair) == self.transport(first));
        candidates.sort_by_key(|&pair| (!self.bandwidth(pair), self.tie_break(pair)));
        let mut lanes = vec![first];
        for pair in candidates {
            let is_apart = |lane: &Pair| lane.ours != pair.ours && lane.theirs != pair.theirs;
            let is_worth_it = |&lane: &Pair| {
                crate::plan::is_worth_a_share(self.bandwidth(pair), self.bandwidth(lane))
            };
            if lanes.len() < self.max_rails
                && lanes.iter().all(|lane| is_apart(lane) && is_worth_it(lane))
                && reaches(&pair)
            {
                lanes.push(pair);
            }
        }
        Ok(lanes)
    }

    fn candidates(&self) -> Vec<Pair> {
        let mut all = Vec::new();
        for (ours, mine) in self.ours.ports.iter().enumerate() {
            for (theirs, port) in self.theirs.ports.iter().enumerate() {
                if mine.carries_data
                    && port.carries_data
                    && mine.transport() == port.transport()
                    && !self.excluded.contains(&mine.transport())
                    && self.theirs.letterbox(port.device).is_some()
                {
                    all.push(Pair { ours, theirs });
                }
            }
        }
        all
    }

    fn transport(&self, pair: Pair) -> Transport {
        self.ours.ports[pair.ours].transport()
    }

    fn bandwidth(&self, pair: Pair) -> u64 {
        let theirs = self.theirs.ports[pair.theirs].bandwidth;
        self.ours.ports[pair.ours].bandwidth.min(theirs)
    }

    fn picoseconds(&self, pair: Pair) -> u64 {
        let mut performance = self.ifaces[pair.ours].capabilities().performance;
        performance.bandwidth = self.bandwidth(pair) as f64;
        (performance.estimate(SMALL, self.peers) * 1e12) as u64
    }

    /// Devices of equal rank are usually on one rail of the fabric, and the first has the atomics.
    fn tie_break(&self, pair: Pair) -> (bool, u8) {
        let theirs = self.theirs.ports[pair.theirs].device;
        (self.ours.ports[pair.ours].device != theirs, theirs)
    }

    fn nothing_in_common(&self) -> SetupError {
        let names = |card: &Card| {
            let ports = card.ports.iter().filter(|port| port.carries_data);
            let mut names: Vec<_> = ports.map(|port| port.transport().name()).collect();
            names.sort_unstable();
            names.dedup();
            names.join(", ")
        };
        let (ours, theirs) = (names(self.ours), names(self.theirs));
        SetupError::Unreachable(format!(
            "this worker has {ours} and the peer has {theirs}; allow one transport at both"
        ))
    }
}

//! What each lane of an endpoint is for, and at which sizes the protocols change.

use std::ops::Range;
use std::sync::Arc;

use uct::{Capabilities, Features, Transport};

use crate::Config;
use crate::config::MAX_LANES;
use crate::wire::{Class, Port, WHOLE_HEAD};

/// Bytes a second that the CPU copies: UCX's figure.
pub(crate) const COPY_BANDWIDTH: f64 = 5.8e9;
/// Seconds that a zero-copy operation costs more, for its completion.
pub(crate) const ZCOPY_OVERHEAD: f64 = 250e-9;
/// Seconds to register a buffer and deregister it.
const REGISTRATION: f64 = 32e-6;
/// Trips of a rendezvous before its data moves: the offer, and the request for the data.
pub(crate) const RENDEZVOUS_TRIPS: f64 = 2.0;
/// The least that is split among rails.
pub(crate) const MIN_STRIPED: usize = 32 << 10;
/// The longest head of a packet with a payload.
pub(crate) const DATA_HEAD: usize = 32;

/// A rail much slower than the best adds little, and delays the end of a transfer when it is busy.
pub(crate) fn is_worth_a_share(bandwidth: u64, best: u64) -> bool {
    bandwidth >= best / 4
}

/// The sizes at which an endpoint changes protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Thresholds {
    /// The longest message that travels inside a work request.
    pub short: usize,
    /// The shortest registered [`Buffer`](crate::Buffer) that the adapter reaches in place.
    pub zcopy: usize,
    /// The shortest buffer that is registered for that, if it is not yet.
    pub register: usize,
    /// The shortest message that waits for its receive.
    pub rendezvous: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lane {
    pub(crate) iface: usize,
    pub(crate) transport: Transport,
    pub(crate) device: u8,
    pub(crate) remote_device: u8,
    /// Those of both sides.
    pub(crate) features: Features,
    pub(crate) remote_flush: bool,
    pub(crate) bandwidth: u64,
    /// Its part of a large transfer, from 0 to 1.
    pub(crate) share: f64,
    pub(crate) max_am: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Atomics {
    /// The lane that reaches the peer's first device, where all its peers' atomics meet.
    Lane(usize),
    /// Messages to the peer's CPU.
    Cpu,
    #[default]
    Unreachable,
}

/// Lane 0 carries all that is ordered. The default is the plan of an endpoint without lanes.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Plan {
    pub(crate) lanes: Vec<Lane>,
    /// Whether the lanes put and get by themselves. Otherwise the peer's CPU does.
    pub(crate) rma: bool,
    pub(crate) atomics: Atomics,
    /// Whether a check of lane 0 shows that the peer's endpoint is there.
    pub(crate) checks: bool,
    /// The longest eager message if lane 0 is a tag lane, whose adapters match, and otherwise 0.
    pub(crate) max_tag: usize,
    pub(crate) thresholds: Thresholds,
    /// Seconds for an empty message.
    pub(crate) latency: f64,
}

/// One end of a lane here, and the other.
pub(crate) struct Ends<'a> {
    pub(crate) iface: usize,
    pub(crate) offer: &'a Capabilities,
    pub(crate) ours: &'a Port,
    pub(crate) theirs: &'a Port,
}

impl Lane {
    fn new(
        &Ends {
            iface,
            ours,
            theirs,
            ..
        }: &Ends<'_>,
    ) -> Lane {
        Lane {
            iface,
            transport: ours.transport(),
            device: ours.device,
            remote_device: theirs.device,
            features: ours.features() & theirs.features(),
            remote_flush: theirs.features().contains(Features::REMOTE_FLUSH),
            bandwidth: ours.bandwidth.min(theirs.bandwidth),
            share: 0.0,
            max_am: ours.max_am.min(theirs.max_am) as usize,
        }
    }

    /// Whether both sides make an endpoint, and connect it to the other's.
    pub(crate) fn is_paired(&self) -> bool {
        self.transport != Transport::Dc
    }
}

impl Plan {
    /// `ends` has at least one lane.
    pub(crate) fn new(
        ends: &[Ends<'_>],
        cpu_atomics: bool,
        peer_window: usize,
        config: &Config,
    ) -> Plan {
        let mut lanes: Vec<_> = ends.iter().map(Lane::new).collect();
        let best = lanes.iter().map(|lane| lane.bandwidth).max().unwrap_or(1);
        let weight = |lane: &Lane| match is_worth_a_share(lane.bandwidth, best) {
            true => lane.bandwidth as f64,
            false => 0.0,
        };
        let total: f64 = lanes.iter().map(weight).sum();
        for lane in &mut lanes {
            lane.share = weight(lane) / total;
        }
        let has_atomics =
            |lane: &Lane| lane.remote_device == 0 && lane.features.contains(Features::ATOMIC_64);
        let first = &lanes[0];
        let mut plan = Plan {
            rma: lanes
                .iter()
                .all(|lane| lane.features.contains(Features::PUT | Features::GET)),
            atomics: match lanes.iter().position(has_atomics) {
                _ if cpu_atomics => Atomics::Cpu,
                lane => lane.map_or(Atomics::Unreachable, Atomics::Lane),
            },
            // Only an RC queue pair ends with its endpoint.
            checks: first.transport == Transport::Rc && !config.keepalive_by_message,
            max_tag: ends[0].ours.max_tag.min(ends[0].theirs.max_tag) as usize,
            thresholds: Thresholds::default(),
            latency: ends[0].offer.performance.estimate(0, config.expected_peers),
            lanes,
        };
        plan.set_thresholds(ends[0].offer, peer_window, config);
        plan
    }

    fn set_thresholds(&mut self, offer: &Capabilities, peer_window: usize, config: &Config) {
        let inline = offer
            .max_am_short
            .min(self.lanes[0].max_am)
            .saturating_sub(WHOLE_HEAD);
        let extra = RENDEZVOUS_TRIPS * self.latency + ZCOPY_OVERHEAD;
        let saved_per_byte = self.eager_per_byte() - self.rendezvous_per_byte();
        let break_even = match saved_per_byte > 0.0 {
            true => (extra / saved_per_byte) as usize,
            false => usize::MAX,
        };
        // Two of the longest eager messages fit the peer's window.
        let mut most = peer_window / 2 - crate::wire::charge(0);
        if self.max_tag != 0 {
            most = most.min(self.max_tag + 1);
        }
        let zcopy = (ZCOPY_OVERHEAD * COPY_BANDWIDTH) as usize;
        let register = (REGISTRATION * COPY_BANDWIDTH) as usize;
        self.thresholds = Thresholds {
            short: config.short_threshold.unwrap_or(inline).min(inline),
            zcopy: config.zcopy_threshold.unwrap_or(zcopy).max(1),
            register: config.zcopy_threshold.unwrap_or(register).max(1),
            rendezvous: config.rendezvous_threshold.unwrap_or(break_even).min(most),
        };
    }

    pub(crate) fn is_on_tag_lane(&self, class: Class) -> bool {
        class == Class::Tag && self.max_tag != 0
    }

    pub(crate) fn has_atomic(&self, op: uct::Atomic) -> bool {
        match self.atomics {
            Atomics::Lane(lane) => self.lanes[lane].features.contains(op.feature()),
            Atomics::Cpu => true,
            Atomics::Unreachable => false,
        }
    }

    /// Seconds for a byte on lane 0, and for its copy out of the receive buffer.
    pub(crate) fn eager_per_byte(&self) -> f64 {
        1.0 / self.lanes[0].bandwidth as f64 + 1.0 / COPY_BANDWIDTH
    }

    /// Seconds for a byte on all rails, and for that copy if there is no get to avoid it.
    pub(crate) fn rendezvous_per_byte(&self) -> f64 {
        let rails = self.lanes.iter().filter(|lane| lane.share > 0.0);
        let wire = 1.0 / rails.map(|lane| lane.bandwidth as f64).sum::<f64>();
        wire + if self.rma { 0.0 } else { 1.0 / COPY_BANDWIDTH }
    }

    /// Each lane's range of a transfer of `len` bytes.
    pub(crate) fn stripes(&self, len: usize, spread: bool) -> [Range<usize>; MAX_LANES] {
        let mut stripes = [const { 0..0 }; MAX_LANES];
        if !spread || len < MIN_STRIPED {
            stripes[0] = 0..len;
            return stripes;
        }
        let last = self.lanes.iter().rposition(|lane| lane.share > 0.0);
        let mut start = 0;
        for (n, lane) in self.lanes.iter().enumerate() {
            let part = (len as f64 * lane.share) as usize & !63;
            let end = if Some(n) == last {
                len
            } else {
                len.min(start + part)
            };
            stripes[n] = start..end;
            start = end;
        }
        stripes
    }
}

/// The plans in use. Equal ones are shared.
#[derive(Default)]
pub(crate) struct Plans(Vec<Arc<Plan>>);

impl Plans {
    pub(crate) fn share(&mut self, plan: Plan) -> Arc<Plan> {
        if let Some(known) = self.0.iter().find(|known| ***known == plan) {
            return Arc::clone(known);
        }
        self.0.retain(|known| Arc::strong_count(known) > 1);
        let plan = Arc::new(plan);
        self.0.push(Arc::clone(&plan));
        plan
    }

    pub(crate) fn in_use(&self) -> usize {
        self.0
            .iter()
            .filter(|plan| Arc::strong_count(plan) > 1)
            .count()
    }
}

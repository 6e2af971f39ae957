//! Counters and queue state, for monitoring and for tests.

use crate::{Cause, EpId};

/// The state of an interface at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Totals since the interface was opened.
    pub counters: Counters,
    /// The bounded resources that endpoints share.
    pub gauges: Vec<Gauge>,
    /// Each open endpoint.
    pub endpoints: Vec<EpSnapshot>,
    /// On DC, each pool of DCIs.
    pub pools: Vec<PoolSnapshot>,
}

impl Snapshot {
    /// The gauge with this name, if the transport has one.
    pub fn gauge(&self, name: &str) -> Option<Gauge> {
        self.gauges.iter().copied().find(|gauge| gauge.name == name)
    }
}

/// Totals since an interface was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Active messages accepted.
    pub am_sent: u64,
    /// Active messages given to the handler.
    pub am_received: u64,
    /// Puts accepted.
    pub puts: u64,
    /// Gets accepted.
    pub gets: u64,
    /// Atomic operations accepted.
    pub atomics: u64,
    /// Endpoint and interface flushes accepted.
    pub flushes: u64,
    /// Operations refused with [`Error::NoResource`](crate::Error::NoResource).
    pub no_resource: u64,
    /// Flow-control grants sent, alone or on a message.
    pub grants_sent: u64,
    /// Flow-control grants received.
    pub grants_received: u64,
    /// Packets that were malformed, stale or received in error, and so dropped.
    pub dropped: u64,
    /// Packets that UD has sent again. On RC and DC the adapter does that, and does not tell.
    pub resent: u64,
    /// Endpoints that failed.
    pub failures: u64,
}

/// How much of a bounded resource is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gauge {
    /// The resource: `bounce_buffers`, `closing_endpoints`, `cq_credits`, `dcis`,
    /// `device_memory_slots`, `get_bytes`, `grants_owed`, `held_packets`, `kept_buffers`,
    /// `operations`, `packets`, `rendezvous`, `tag_receives` or `waiters`. More may come.
    pub name: &'static str,
    /// How much is taken. It is 0 once the interface is flushed and idle, and nothing is kept.
    pub used: usize,
    /// The bound.
    pub capacity: usize,
}

impl Gauge {
    /// A gauge from its parts.
    #[doc(hidden)]
    pub fn new(name: &'static str, used: usize, capacity: usize) -> Gauge {
        Gauge {
            name,
            used,
            capacity,
        }
    }
}

/// The state of one pool of DCIs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolSnapshot {
    /// The path that it serves.
    pub path: u8,
    /// The most DCIs that it may have.
    pub limit: usize,
    /// DCIs that exist.
    pub created: usize,
    /// Those with work in flight, or recovering.
    pub busy: usize,
    /// Those that have failed and are being drained.
    pub recovering: usize,
    /// Endpoints in line for a DCI, or for room on one.
    pub waiting: usize,
}

/// The state of one endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EpSnapshot {
    /// The endpoint.
    pub id: EpId,
    /// Whether it can send.
    pub state: EpState,
    /// What is not known to be complete: send-queue blocks on RC and DC, and packets on UD.
    pub in_flight: usize,
    /// Active messages that it may send before the peer has to grant more.
    pub window: usize,
    /// Its tokens in the pending queue.
    pub waiters: usize,
}

impl EpSnapshot {
    /// A snapshot with every count at zero.
    #[doc(hidden)]
    pub fn new(id: EpId, state: EpState) -> EpSnapshot {
        EpSnapshot {
            id,
            state,
            in_flight: 0,
            window: 0,
            waiters: 0,
        }
    }
}

/// Whether an endpoint can send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EpState {
    /// It has no peer yet.
    Unconnected,
    /// It accepts operations.
    Connected,
    /// It refuses every operation, and can only be closed.
    Failed(Cause),
}

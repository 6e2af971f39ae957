//! The send half of an RC interface: creating, connecting and closing endpoints.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use uct_api::transport::{Batching, EpTable};
use uct_api::{
    Address, Capabilities, Cause, Domain, Ep, EpId, EpSnapshot, EpState, Error, Features, Gauge,
    Sender, SetupError, Snapshot, View,
};
use uct_ib_mlx5::reliable::{self, Operations, QpnMap, QueueConfig, Resources, SendQueue};
use uct_ib_mlx5::{QpKind, RetryConfig};

use crate::RcConfig;
use crate::address::{self, EpAddress};
use crate::endpoint::{Endpoint, Life};
use crate::route::RcRoute;

/// All of the send half but its endpoints. The lists hold endpoints by index.
pub(crate) struct Shared {
    pub(crate) resources: Resources,
    pub(crate) window: Option<u16>,
    /// Those with a grant or a NOP to post, or that are closed and have drained.
    pub(crate) chores: VecDeque<u32>,
    /// Those whose chores wait for room in the CQ. They can be thousands, so `progress` tries no
    /// more of them than there is room for.
    pub(crate) short_of_credits: VecDeque<u32>,
    /// Those that may be on the fast path, which a fence on the interface must take them off.
    pub(crate) open_gates: Vec<u32>,
    /// Those that were refused for want of a grant.
    pub(crate) starving: Vec<u32>,
    /// Those whose QPs the adapter has refused to stop.
    pub(crate) doomed: Vec<u32>,
}

pub(crate) struct RcSender {
    // First, so that the QPs stop before the buffers of their operations are freed.
    pub(crate) endpoints: EpTable<Endpoint>,
    pub(crate) shared: Shared,
    pub(crate) by_qpn: QpnMap,
    /// Closed endpoints whose QPs are stopping.
    pub(crate) retiring: Vec<u32>,
    /// Endpoints still to visit in the search for unsignalled tails.
    pub(crate) sweep: Range<u32>,
    endpoints_created: u64,
    queues: QueueConfig,
    retry: RetryConfig,
    capabilities: Capabilities,
    address: Address,
}

impl RcSender {
    pub(crate) fn new(
        resources: Resources,
        mut capabilities: Capabilities,
        config: &RcConfig,
    ) -> Result<RcSender, SetupError> {
        capabilities.transport = "rc_mlx5";
        capabilities.features |= Features::CONNECT_TO_EP;
        capabilities.max_endpoints = capabilities
            .max_endpoints
            .min(resources.port.limits().max_qp);
        // UCX's figure for each further QP.
        capabilities.performance.latency_per_endpoint = 1e-9;
        Ok(RcSender {
            endpoints: EpTable::new(config.queues.max_endpoints),
            address: Address::new(resources.port.address(), &[resources.matches_tags().into()])?,
            shared: Shared {
                resources,
                window: config.flow_control.window_for(&config.queues)?,
                chores: VecDeque::new(),
                short_of_credits: VecDeque::new(),
                open_gates: Vec::new(),
                starving: Vec::new(),
                doomed: Vec::new(),
            },
            by_qpn: QpnMap::default(),
            retiring: Vec::new(),
            sweep: 0..0,
            endpoints_created: 0,
            queues: config.queues.clone(),
            retry: config.retry,
            capabilities,
        })
    }

    /// Destroys the QP of a closed endpoint.
    pub(crate) fn free(&mut self, index: u32) {
        let Some(ep) = self.endpoints.remove(index) else {
            return;
        };
        let qpn = ep.queue.qp().number();
        self.by_qpn.remove(qpn);
        if let Some(target) = &ep.target {
            self.by_qpn.remove(target.number());
        }
        if ep.in_short_of_credits {
            self.shared.short_of_credits.retain(|&other| other != index);
        }
        uct_support::log::debug!(ep = %ep.id, qpn, "endpoint freed");
        // Entries of freed endpoints are harmless, but must not pile up.
        if self.shared.open_gates.len() > 2 * self.endpoints.len() + 64 {
            self.close_gates();
        }
    }

    fn close_gates(&mut self) {
        for index in self.shared.open_gates.drain(..) {
            if let Some(ep) = self.endpoints.at(index) {
                ep.in_open_gates = false;
                ep.queue.close_gate();
            }
        }
    }

    pub(crate) fn describe_endpoints(&self, snapshot: &mut Snapshot) {
        snapshot
            .endpoints
            .extend(self.endpoints.iter().map(|(id, ep)| {
                let mut state = EpSnapshot::new(id, ep.state);
                state.in_flight = ep.queue.in_flight().into();
                state.window = ep.window.credits();
                state.waiters = self.shared.resources.arbiter.count(&ep.waiters);
                state
            }));
        let closing = self.endpoints.len() - snapshot.endpoints.len();
        snapshot.gauges.push(Gauge::new(
            "closing_endpoints",
            closing,
            self.queues.max_endpoints,
        ));
    }
}

/// Adapters reuse QP numbers. If every connection started alike, a late packet of an old one could
/// be taken for a new one's, whose own would then be dropped as a duplicate.
fn first_psn(now: Duration, endpoints_created: u64) -> u32 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let unique = (now.as_nanos() as u64).wrapping_add(endpoints_created);
    (unique.wrapping_mul(GOLDEN_RATIO) >> 40) as u32
}

impl Batching for RcSender {
    #[inline(always)]
    fn begin_batch(&mut self) -> bool {
        self.shared.resources.begin_batch()
    }

    #[inline(always)]
    fn end_batch(&mut self) {
        reliable::end_batch(self);
    }
}

impl uct_api::transport::Sealed for RcSender {}

impl Sender for RcSender {
    #[inline(always)]
    fn ep(&mut self, id: EpId) -> Result<View<impl Ep>, Error> {
        let ep = self.endpoints.get_mut(id)?;
        Ok(View::new(Operations(RcRoute {
            ep,
            shared: &mut self.shared,
        })))
    }

    fn create_ep_on(&mut self, path: u8) -> Result<EpId, SetupError> {
        let shared = &mut self.shared;
        SetupError::check_setting(
            "path",
            path.into(),
            0..=usize::from(self.capabilities.paths) - 1,
        )?;
        self.endpoints_created += 1;
        let psn = first_psn(shared.resources.port.now(), self.endpoints_created);
        self.endpoints.insert(|id| {
            let queue =
                SendQueue::create(QpKind::Rc, id.index(), &self.queues, &mut shared.resources)?;
            let target = shared.resources.create_tag_target(&self.queues)?;
            if let Some(target) = &target {
                self.by_qpn.insert(target.number(), id.index());
            }
            let qpn = queue.qp().number();
            self.by_qpn.insert(qpn, id.index());
            uct_support::log::debug!(ep = %id, qpn, "endpoint created");
            Ok(Endpoint {
                target,
                psn,
                ..Endpoint::new(id, queue, path, shared)
            })
        })
    }

    fn ep_address(&self, id: EpId) -> Result<Vec<u8>, SetupError> {
        let ep = self.endpoints.get(id)?;
        let address = EpAddress {
            qpn: ep.queue.qp().number(),
            target_qpn: ep.target.as_ref().map_or(0, |target| target.number()),
            keys: self.shared.resources.port.keys(),
            psn: Some(ep.psn),
        };
        Ok(address.pack())
    }

    fn connect_ep(&mut self, id: EpId, peer: &Address, peer_ep: &[u8]) -> Result<(), SetupError> {
        let ep = self.endpoints.get_mut(id)?;
        match ep.state {
            EpState::Unconnected => {}
            EpState::Failed(cause) => return Err(Error::Failed(cause).into()),
            _ => return Err(SetupError::AlreadyConnected),
        }
        address::check_iface(peer.iface(), self.queues.tag_matching)?;
        let remote = EpAddress::unpack(peer_ep)?;
        let path = self
            .shared
            .resources
            .port
            .path(peer.device(), ep.path_index)?;
        self.shared.resources.check_packets(&path)?;
        ep.connect(&path, &remote, &self.retry)?;
        uct_support::log::debug!(ep = %id, %path, remote_qpn = remote.qpn, "endpoint connected");
        (ep.state, ep.keys) = (EpState::Connected, remote.keys);
        if self.queues.track_psn {
            ep.queue.track_psn(remote.psn.unwrap_or(0), path.mtu());
        }
        ep.path = Some(Box::new(path));
        Ok(())
    }

    fn close(&mut self, id: EpId) {
        let Some(ep) = self.endpoints.close(id) else {
            return;
        };
        uct_support::log::debug!(ep = %id, "endpoint closed");
        if ep.path.is_none() {
            return self.free(id.index());
        }
        ep.life = Life::Draining;
        self.shared
            .resources
            .lose_waiters(id, &mut ep.waiters, Cause::Closed);
        ep.signal_tail(&mut self.shared);
        ep.schedule_chores(&mut self.shared);
    }

    #[inline]
    fn batch<R>(&mut self, post: impl FnOnce(&mut Self) -> R) -> R {
        uct_api::transport::batch(self, post)
    }

    fn fence_all(&mut self) {
        self.shared.resources.fence_all();
        self.close_gates();
    }

    reliable::tag_methods!(shared.resources);

    fn flush_all(&mut self, token: u64) -> Result<(), Error> {
        reliable::flush_all(self, token)
    }

    #[inline]
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn domain(&self) -> &Domain {
        self.shared.resources.port.device().domain()
    }

    fn address(&self) -> &Address {
        &self.address
    }

    fn check_reachable(&self, peer: &Address) -> Result<(), SetupError> {
        address::check_iface(peer.iface(), self.queues.tag_matching)?;
        self.shared.resources.port.check_reachable(peer.device())
    }
}

//! The send half of a DC interface: connecting and closing endpoints.

use uct_api::transport::{Batching, EpTable, Waiters};
use uct_api::{
    Address, Capabilities, Cause, Domain, Ep, EpId, EpSnapshot, Error, Features, Gauge, Sender,
    SetupError, Snapshot, View,
};
use uct_ib_mlx5::reliable::{self, Fence, Operations, Resources};
use uct_ib_mlx5::{Dct, DctSpec, Path};

use crate::DcConfig;
use crate::address::IfaceAddress;
use crate::endpoint::{Endpoint, NO_DCI};
use crate::flow::Flow;
use crate::grants::MAX_GRANTS;
use crate::initiators::Initiators;
use crate::route::DcRoute;
use crate::vectors::Vectors;
use crate::window::{Window, WindowSize};

/// UCX's figure for the connection that a DCI makes with each message, in seconds.
const CONNECT_LATENCY: f64 = 60e-9;

/// All of the send half but its endpoints.
pub(crate) struct Shared {
    // First, so that the DCIs stop before the buffers of their operations are freed.
    pub(crate) initiators: Initiators,
    pub(crate) resources: Resources,
    pub(crate) vectors: Vectors,
    pub(crate) window: WindowSize,
    pub(crate) flow: Flow,
    pub(crate) own: IfaceAddress,
    pub(crate) device_lost: bool,
}

impl Shared {
    /// A DCI has one MTU for all its peers, so it cannot go down to a peer's as an RC QP does.
    fn path_to(&self, peer: &Address, index: u8) -> Result<Path, SetupError> {
        let port = &self.resources.port;
        let path = port.path(peer.device(), index)?;
        let (ours, theirs) = (port.mtu(), path.mtu());
        if theirs < ours {
            return Err(SetupError::Unreachable(format!(
                "{path}: its MTU is {theirs} and ours {ours}, which DC cannot lower for one peer; \
                 set path_mtu to {theirs}"
            )));
        }
        Ok(path)
    }

    pub(crate) fn check_device(&self) -> Result<(), Error> {
        if self.device_lost {
            return Err(Error::Failed(Cause::DeviceLost));
        }
        Ok(())
    }
}

pub(crate) struct DcSender {
    _target: Dct,
    pub(crate) endpoints: EpTable<Endpoint>,
    pub(crate) shared: Shared,
    capabilities: Capabilities,
    address: Address,
}

impl DcSender {
    pub(crate) fn new(
        mut resources: Resources,
        mut capabilities: Capabilities,
        config: &DcConfig,
    ) -> Result<DcSender, SetupError> {
        capabilities.transport = "dc_mlx5";
        capabilities.features |= Features::CONNECT_TO_IFACE;
        capabilities.performance.latency += CONNECT_LATENCY;
        let window = config.flow_control.window_for(&config.queues)?;
        let spec = DctSpec {
            cq: &resources.recv_cq,
            srq: &resources.srq,
            inline_recv: config.queues.inline_recv != 0,
            key: uct_ib_mlx5::UCX_KEY.into(),
        };
        let target = resources.queues.create_dct(&spec, &config.retry)?;
        resources.rendezvous_through(&target, &config.retry)?;
        let limits = resources.port.limits();
        let own = IfaceAddress {
            dct: target.number(),
            version: limits.dc_version,
            max_reads: limits.max_rd_atomic_dc,
            keys: resources.port.keys(),
            matches_tags: resources.matches_tags(),
        };
        Ok(DcSender {
            _target: target,
            endpoints: EpTable::new(config.queues.max_endpoints),
            address: Address::new(resources.port.address(), &own.pack())?,
            shared: Shared {
                initiators: Initiators::new(config, &mut resources)?,
                resources,
                vectors: Vectors::new(config.port.service_level),
                window,
                flow: Flow::new(config.request_timeout),
                own,
                device_lost: false,
            },
            capabilities,
        })
    }

    pub(crate) fn describe_endpoints(&self, snapshot: &mut Snapshot) {
        let shared = &self.shared;
        let describe = |(id, ep): (EpId, &Endpoint)| {
            let mut state = EpSnapshot::new(id, ep.state());
            let dci = shared.initiators.dcis.get(usize::from(ep.dci));
            if let Some(dci) = dci.filter(|dci| dci.carries(id, ep.last)) {
                state.in_flight = dci.owners().filter(|(owner, _)| *owner == id).count();
            }
            state.window = ep.window.credits(shared.window);
            state.waiters = shared.resources.arbiter.count(&ep.waiters);
            state
        };
        snapshot.endpoints = self.endpoints.iter().map(describe).collect();
        snapshot.pools = shared.initiators.snapshot();
        let pools = snapshot.pools.iter();
        let (busy, limit) = pools.fold((0, 0), |sum, pool| (sum.0 + pool.busy, sum.1 + pool.limit));
        snapshot.gauges.extend([
            Gauge::new("dcis", busy, limit),
            Gauge::new("grants_owed", shared.flow.grants.len(), MAX_GRANTS),
        ]);
    }
}

impl Batching for DcSender {
    #[inline(always)]
    fn begin_batch(&mut self) -> bool {
        self.shared.resources.begin_batch()
    }

    #[inline(always)]
    fn end_batch(&mut self) {
        reliable::end_batch(self);
    }
}

impl uct_api::transport::Sealed for DcSender {}

impl Sender for DcSender {
    #[inline(always)]
    fn ep(&mut self, id: EpId) -> Result<View<impl Ep>, Error> {
        let ep = self.endpoints.get_mut(id)?;
        Ok(View::new(Operations(DcRoute::new(
            id,
            ep,
            &mut self.shared,
        ))))
    }

    fn connect_on(&mut self, path_index: u8, peer: &Address) -> Result<EpId, SetupError> {
        let shared = &mut self.shared;
        shared.check_device()?;
        let target = shared.own.unpack_peer(peer.iface())?;
        let path = shared.path_to(peer, path_index)?;
        self.endpoints.insert(|id| {
            let resources = &mut shared.resources;
            let av = resources.port.address_vector(&path)?;
            let max_reads = target.max_reads.min(shared.own.max_reads);
            let pool = shared
                .initiators
                .pool_for(path_index, max_reads, resources)?;
            uct_support::log::debug!(ep = %id, %path, dct = target.dct, "endpoint connected");
            Ok(Endpoint {
                vector: shared.vectors.insert(av, path.has_grh(), target.dct),
                window: Window::new(shared.window),
                fence: Fence::new(resources.fence_epoch()),
                waiters: Waiters::default(),
                dci: NO_DCI,
                last: 0,
                stream: 0,
                pool,
                line: None,
                keys: target.keys,
                cause: None,
                watched: false,
            })
        })
    }

    fn close(&mut self, id: EpId) {
        let closed = self.endpoints.close(id).is_some();
        let Some(mut ep) = closed.then(|| self.endpoints.remove(id.index())).flatten() else {
            return;
        };
        uct_support::log::debug!(ep = %id, "endpoint closed");
        let shared = &mut self.shared;
        shared
            .resources
            .lose_waiters(id, &mut ep.waiters, Cause::Closed);
        shared.vectors.remove(ep.vector);
        if let Some(line) = ep.line {
            let line = shared.initiators.line(line);
            line.note_gone(|&other| self.endpoints.get(other).is_ok());
        }
    }

    #[inline]
    fn batch<R>(&mut self, post: impl FnOnce(&mut Self) -> R) -> R {
        uct_api::transport::batch(self, post)
    }

    fn fence_all(&mut self) {
        self.shared.resources.fence_all();
        for dci in &mut self.shared.initiators.dcis {
            dci.queue.close_gate();
        }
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
        self.shared.own.unpack_peer(peer.iface())?;
        self.shared.path_to(peer, 0)?;
        self.shared.resources.port.check_reachable(peer.device())
    }
}

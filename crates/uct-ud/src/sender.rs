//! The send half of an interface: creating, connecting and closing endpoints.

#![forbid(unsafe_code)]

use std::sync::Arc;

use uct_api::transport::{Batching, Blocked, EpTable};
use uct_api::{
    Address, Capabilities, Cause, Domain, Ep, EpId, EpSnapshot, EpState, Error, Features, Gauge,
    Sender, SetupError, Snapshot, View,
};
use uct_ib_mlx5::Port;

use crate::connect::Directory;
use crate::endpoint::{Endpoint, Link, MAX_ENDPOINTS, Role};
use crate::operations::{MAX_AM_HEADER, MAX_PUT, MAX_SPANS, Operations};
use crate::packets::MAX_INLINE;
use crate::protocol::wire::{self, EpAddress};
use crate::shared::Shared;
use crate::{UdConfig, UdStats};

/// What never changes, and so needs no lock.
pub(crate) struct Identity {
    pub(crate) capabilities: Capabilities,
    pub(crate) address: Address,
    pub(crate) port: Port,
}

impl Identity {
    fn new(port: &Port, qpn: u32, config: &UdConfig) -> Result<Identity, SetupError> {
        let mut offer = Capabilities::default();
        offer.transport = "ud_mlx5";
        offer.device = port.device().name().to_owned();
        offer.emulated = port.device().is_emulated();
        offer.features =
            Features::AM | Features::CHECK | Features::CONNECT_TO_EP | Features::CONNECT_TO_IFACE;
        if config.put {
            offer.features |= Features::PUT_SHORT;
            offer.max_put_short = MAX_PUT;
        }
        offer.max_am_short = MAX_INLINE;
        offer.max_am_bcopy = port.mtu() - wire::HEADER;
        offer.max_am_zcopy = offer.max_am_bcopy;
        offer.max_am_header = MAX_AM_HEADER;
        offer.max_am_spans = MAX_SPANS;
        offer.max_endpoints = config.max_endpoints;
        offer.max_waiters = config.max_waiters;
        offer.max_kept = config.max_kept;
        offer.paths = port.paths();
        offer.performance = port.performance();
        // UCX's figures for UD; ours have not been timed on an adapter.
        offer.performance.latency += 30e-9;
        offer.performance.overhead = 80e-9;
        Ok(Identity {
            capabilities: offer,
            address: Address::new(port.address(), &wire::pack_24(qpn))?,
            port: port.clone(),
        })
    }

    pub(crate) fn check_reachable(&self, peer: &Address) -> Result<(), SetupError> {
        wire::unpack_iface(peer.iface())?;
        self.port.check_reachable(peer.device())
    }
}

pub(crate) struct UdSender {
    pub(crate) shared: Shared,
    pub(crate) endpoints: EpTable<Endpoint>,
    pub(crate) directory: Directory,
    /// Interface flushes that wait for the marked endpoints, and those that came since.
    pub(crate) flushing: Vec<u64>,
    pub(crate) flush_next: Vec<u64>,
    /// For lists of endpoints that are visited while the timers change.
    pub(crate) scratch: Vec<u32>,
    pub(crate) identity: Arc<Identity>,
}

impl UdSender {
    pub(crate) fn new(shared: Shared, config: &UdConfig) -> Result<UdSender, SetupError> {
        let qpn = shared.queue.qp().number();
        Ok(UdSender {
            identity: Arc::new(Identity::new(&shared.port, qpn, config)?),
            shared,
            endpoints: EpTable::new(MAX_ENDPOINTS),
            directory: Directory::new(config),
            flushing: Vec::new(),
            flush_next: Vec::new(),
            scratch: Vec::new(),
        })
    }

    #[inline(always)]
    pub(crate) fn operations(&mut self, id: EpId) -> Result<Operations<'_>, Error> {
        Ok(Operations {
            id,
            ep: self.endpoints.get_mut(id)?,
            shared: &mut self.shared,
        })
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let shared = &self.shared;
        let mut snapshot = Snapshot::default();
        snapshot.counters = shared.counters;
        snapshot.counters.resent = shared.stats.resent;
        let describe = |(id, ep): (EpId, &Endpoint)| {
            let mut state = EpSnapshot::new(id, ep.state());
            state.in_flight = ep.window.in_flight().into();
            if ep.link == Link::Connected && ep.failure.is_none() {
                state.window = ep.window.room().into();
            }
            state.waiters = shared.arbiter.count(&ep.waiters);
            state
        };
        snapshot.endpoints = self.endpoints.iter().map(describe).collect();
        let closing = self.endpoints.len() - self.directory.passive - snapshot.endpoints.len();
        let max_endpoints = self.identity.capabilities.max_endpoints;
        snapshot.gauges.extend(shared.packets.gauges());
        snapshot.gauges.extend([
            shared.held.gauge(),
            shared.arbiter.gauge(),
            Gauge::new("closing_endpoints", closing, max_endpoints),
        ]);
        snapshot
    }

    pub(crate) fn stats(&self) -> UdStats {
        UdStats {
            passive_endpoints: self.directory.passive,
            round_trip: self.shared.timing.round_trip(),
            ..self.shared.stats
        }
    }
}

impl Batching for UdSender {
    #[inline(always)]
    fn begin_batch(&mut self) -> bool {
        self.shared.queue.begin_batch()
    }

    #[inline(always)]
    fn end_batch(&mut self) {
        self.shared.queue.end_batch();
    }
}

impl uct_api::transport::Sealed for UdSender {}

impl Sender for UdSender {
    #[inline(always)]
    fn ep(&mut self, id: EpId) -> Result<View<impl Ep>, Error> {
        self.operations(id).map(View::new)
    }

    fn create_ep_on(&mut self, path: u8) -> Result<EpId, SetupError> {
        self.check_endpoint_room(path)?;
        // Nothing else here would notice a forked child, or a port that has gone.
        self.shared.port.path_to_sender(0, None, path)?;
        self.add_endpoint(path)
    }

    fn ep_address(&self, id: EpId) -> Result<Vec<u8>, SetupError> {
        let address = EpAddress {
            qpn: self.shared.queue.qp().number(),
            id: self.endpoints.get(id)?.id,
        };
        Ok(address.pack().into())
    }

    fn connect_ep(&mut self, id: EpId, peer: &Address, peer_ep: &[u8]) -> Result<(), SetupError> {
        let (ep, shared) = (self.endpoints.get_mut(id)?, &mut self.shared);
        match ep.state() {
            EpState::Unconnected => {}
            EpState::Failed(cause) => return Err(Error::Failed(cause).into()),
            _ => return Err(SetupError::AlreadyConnected),
        }
        wire::unpack_iface(peer.iface())?;
        let remote = EpAddress::unpack(peer_ep)?;
        let path = shared.port.path(peer.device(), ep.path)?;
        uct_support::log::debug!(ep = %id, %path, ?remote, "endpoint connected");
        let route = shared.routes.acquire(&shared.port, path)?;
        ep.attach(shared, route, remote.qpn);
        ep.peer_id = remote.id;
        ep.set_link(shared, Link::Connected);
        Ok(())
    }

    fn connect_on(&mut self, path: u8, peer: &Address) -> Result<EpId, SetupError> {
        self.connect_to_iface(path, peer)
    }

    fn close(&mut self, id: EpId) {
        let (Some(ep), shared) = (self.endpoints.close(id), &mut self.shared) else {
            return;
        };
        uct_support::log::debug!(ep = %id, "endpoint closed");
        ep.role = Role::Draining;
        ep.lose_waiters(shared, id, Cause::Closed);
        if !ep.to_iface {
            ep.deafen(shared);
        }
        if ep.link == Link::Unconnected {
            return self.free(id.index());
        }
        ep.ask(shared);
        ep.schedule_chores(shared);
    }

    #[inline]
    fn batch<R>(&mut self, post: impl FnOnce(&mut Self) -> R) -> R {
        uct_api::transport::batch(self, post)
    }

    /// Each peer acts on packets in order anyway.
    fn fence_all(&mut self) {}

    fn flush_all(&mut self, token: u64) -> Result<(), Error> {
        let waiting = self.flushing.len() + self.flush_next.len();
        if waiting >= self.shared.packets.limit() || !self.shared.has_event_room(0) {
            return Err(self.shared.refuse(None, Blocked::Shared));
        }
        self.shared.counters.flushes += 1;
        self.flush_next.push(token);
        self.advance_flushes();
        Ok(())
    }

    #[inline]
    fn capabilities(&self) -> &Capabilities {
        &self.identity.capabilities
    }

    fn domain(&self) -> &Domain {
        self.shared.port.device().domain()
    }

    fn address(&self) -> &Address {
        &self.identity.address
    }

    fn check_reachable(&self, peer: &Address) -> Result<(), SetupError> {
        self.identity.check_reachable(peer)
    }
}

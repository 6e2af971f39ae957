//! The endpoints of an interface, from their making to their freeing.
//!
//! ```text
//!  create_ep, connect ──> open ── close ──> draining ──> lingering ──> freed
//!  a peer's request ────> passive ───────────────────────────────────> freed
//! ```
//!
//! A closed endpoint *drains* until its packets are acknowledged. Then it tells a peer of this
//! library, which frees its end. It *lingers* only if the peer may still need an answer: a pair until
//! the peer confirms the close, and any endpoint of a UCX peer, which has no such packet.
//!
//! What no packet frees, the *sweep* does. It visits the passive and lingering endpoints in rounds
//! that are a linger time apart, and takes one that got no packet between two visits for idle. That needs
//! no clock and no timer in an endpoint. An idle one of ours is freed, since its peer can
//! [connect again](crate::protocol::connection). UCX cannot, but it answers from a thread of its
//! own, so its endpoint is freed only after several keepalives have gone unanswered.

#![forbid(unsafe_code)]

use std::collections::HashMap;

use uct_api::{Address, Cause, EpId, EpState, Error, SetupError};
use uct_engine::EpTable;
use uct_support::log;

use crate::config::UdConfig;
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::protocol::connection::{Connection, MAX_ENDPOINTS, Role, State};
use crate::protocol::key::Key;
use crate::protocol::psn::Psn;
use crate::protocol::retry::{MILLISECOND, Nanos};
use crate::protocol::wire::{CONTROL, Control, EpAddress, Header, IfaceAddress, Kind};
use crate::tx::routes::Av;

/// The endpoints that the sweep looks at in one step, and the time between steps. That also keeps
/// its packets from overflowing a peer's receive queue.
const SWEEP_STEP: u32 = 256;
const SWEEP_PAUSE: Nanos = MILLISECOND;
/// The keepalives that UCX may leave unanswered, and fewer once half of `max_passive` is in use.
const KEEPALIVES: u8 = 8;
const KEEPALIVES_IF_CROWDED: u8 = 2;

/// A request's route, and its sender's QP number, id and fingerprint.
type RequestId = [u32; 4];

pub(crate) struct Endpoints {
    table: EpTable<Endpoint>,
    /// Each passive endpoint, so that copies of its request find it.
    by_request: HashMap<RequestId, u32>,
    /// The endpoint that is connected to each of UCX's, by route, QP number and id.
    by_ucx_peer: HashMap<[u32; 3], u32>,
    /// The id that each draining endpoint had, for reporting what it loses.
    draining: HashMap<u32, EpId>,
    /// How many are passive or lingering.
    passive: usize,
    max_passive: usize,
    max_endpoints: usize,
    lingers: bool,
    /// When the sweep takes its next step, if any endpoint is passive, and from which index.
    sweep_due: Option<Nanos>,
    sweep_from: u32,
}

impl Endpoints {
    pub(crate) fn new(config: &UdConfig) -> Endpoints {
        Endpoints {
            table: EpTable::new(MAX_ENDPOINTS),
            by_request: HashMap::new(),
            by_ucx_peer: HashMap::new(),
            draining: HashMap::new(),
            passive: 0,
            max_passive: config.max_passive,
            max_endpoints: config.max_endpoints,
            lingers: !config.linger.is_zero(),
            sweep_due: None,
            sweep_from: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn table(&self) -> &EpTable<Endpoint> {
        &self.table
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: EpId) -> Result<&mut Endpoint, Error> {
        self.table.get_mut(id)
    }

    #[inline(always)]
    pub(crate) fn at(&mut self, index: u32) -> Option<&mut Endpoint> {
        self.table.at(index)
    }

    pub(crate) fn passive(&self) -> usize {
        self.passive
    }

    pub(crate) fn draining(&self) -> usize {
        self.draining.len()
    }

    /// Checks that the application may have another endpoint.
    fn check_room(&self, cx: &Context, path: u8) -> Result<(), SetupError> {
        let paths = usize::from(cx.local.port.paths());
        SetupError::check_setting("path", path.into(), 0..=paths - 1)?;
        match self.table.len() - self.passive < self.max_endpoints {
            true => Ok(()),
            false => Err(SetupError::TooManyEndpoints(self.max_endpoints)),
        }
    }

    /// Adds an endpoint that expects the packet after `received`. `make` gets its id and key. The
    /// limits on open and passive endpoints add up to no more than the table holds.
    fn insert(
        &mut self,
        cx: &mut Context,
        received: Psn,
        make: impl FnOnce(u32, Key) -> Connection,
    ) -> Result<EpId, SetupError> {
        self.table.insert(|id| {
            let connection = make(cx.ids.next(id.index()), cx.draw_key());
            Ok(Endpoint::new(cx, connection, received))
        })
    }

    pub(crate) fn create(&mut self, cx: &mut Context, path: u8) -> Result<EpId, SetupError> {
        self.check_room(cx, path)?;
        // Nothing else here would notice a forked child, or a port that has gone.
        cx.local.port.path_to_sender(0, None, path)?;
        self.insert(cx, Psn(0), |id, key| Connection::pair(id, path, key))
    }

    pub(crate) fn connect_pair(
        &mut self,
        cx: &mut Context,
        id: EpId,
        (peer, peer_ep): (&Address, &[u8]),
    ) -> Result<(), SetupError> {
        let ep = self.table.get_mut(id)?;
        match ep.state() {
            EpState::Unconnected => {}
            EpState::Failed(cause) => return Err(Error::Failed(cause).into()),
            _ => return Err(SetupError::AlreadyConnected),
        }
        IfaceAddress::unpack(peer.iface())?;
        let remote = EpAddress::unpack(peer_ep)?;
        let av = acquire(cx, peer.device(), ep.connection().path(), remote.qpn)?;
        ep.attach(cx, av);
        ep.connect_pair(remote);
        self.on_connected(cx, id.index());
        log::debug!(ep = %id, qpn = remote.qpn, peer = remote.id, "endpoint connected");
        Ok(())
    }

    pub(crate) fn connect(
        &mut self,
        cx: &mut Context,
        path: u8,
        peer: &Address,
    ) -> Result<EpId, SetupError> {
        self.check_room(cx, path)?;
        let IfaceAddress { qpn, incarnation } = IfaceAddress::unpack(peer.iface())?;
        let av = acquire(cx, peer.device(), path, qpn)?;
        let make = |id, key| Connection::active(id, path, key, incarnation);
        let id = self.insert(cx, Psn::FIRST, make)?;
        self.table.get_mut(id)?.attach(cx, av);
        cx.schedule.push_request(id.index());
        cx.base.request_progress();
        self.send_requests(cx);
        Ok(id)
    }

    /// Sends the first requests that there is room for, and returns how many.
    #[inline]
    pub(crate) fn send_requests(&mut self, cx: &mut Context) -> usize {
        let mut count = 0;
        while cx.tx.queue().has_room()
            && let Some(index) = cx.schedule.pop_request()
        {
            let ep = self.table.at(index);
            count += usize::from(ep.is_some_and(|ep| ep.send_first_request(cx)));
        }
        count
    }

    /// Takes in a connection request. An error is the reason to drop it.
    #[cold]
    pub(crate) fn on_request(
        &mut self,
        cx: &mut Context,
        header: Header,
        request: &Control<'_>,
    ) -> Result<(), &'static str> {
        const NO_ROOM: &str = "it is a connection request, and max_passive endpoints exist";
        if ![0, cx.local.address.incarnation].contains(&request.incarnation) {
            refuse(cx, header, request);
            return Err("it is a connection request to an earlier interface with this QP number");
        }
        let (from, path) = (request.from, request.path % cx.local.port.paths());
        let av = acquire(cx, request.device, path, from.qpn)
            .map_err(|_| "it is a connection request from an address that cannot be reached")?;
        let request_id = [av.route(), from.qpn, from.id, request.fingerprint()];
        if let Some(&index) = self.by_request.get(&request_id) {
            cx.stats.duplicates += 1;
            if self.table.at(index).is_some_and(|ep| ep.on_request(cx)) {
                cx.tx.routes().release(av);
                return Ok(());
            }
            self.free(cx, index);
        }
        if self.passive >= self.max_passive {
            cx.tx.routes().release(av);
            return Err(NO_ROOM);
        }
        let make = |id, key| Connection::passive(id, path, key, request);
        let id = self.insert(cx, header.psn, make).map_err(|_| NO_ROOM)?;
        let ep = self.table.close(id).ok_or(NO_ROOM)?;
        ep.attach(cx, av);
        ep.on_request(cx);
        self.by_request.insert(request_id, id.index());
        self.add_passive(cx);
        self.on_connected(cx, id.index());
        Ok(())
    }

    /// UCX gives the id of an endpoint that is gone to another, and checks no sender. So an older
    /// endpoint with the same peer would send into the connection at `index`, and must fail.
    #[cold]
    pub(crate) fn on_connected(&mut self, cx: &mut Context, index: u32) {
        if let Some(ep) = self
            .table
            .at(index)
            .filter(|ep| !ep.connection().is_keyed())
            && let Some(older) = self.by_ucx_peer.insert(peer_of(ep), index)
        {
            let detail = "the peer has given its endpoint's id to a new one; connect again";
            self.fail(cx, older, Cause::PeerRestarted, detail);
        }
    }

    fn add_passive(&mut self, cx: &mut Context) {
        self.passive += 1;
        if self.sweep_due.is_none() {
            self.sweep_due = Some(cx.now() + cx.local.linger);
        }
    }

    pub(crate) fn close(&mut self, cx: &mut Context, id: EpId) {
        let Some(ep) = self.table.close(id) else {
            return;
        };
        log::debug!(ep = %id, "endpoint closed");
        ep.close(cx, id);
        match ep.connection().state() {
            State::Unconnected => self.free(cx, id.index()),
            _ => _ = self.draining.insert(id.index(), id),
        }
    }

    /// Posts what the endpoint at `index` has due, and ends it if it has finished. Returns false if
    /// the send queue filled up first.
    #[inline]
    pub(crate) fn serve(&mut self, cx: &mut Context, index: u32, is_busy: bool) -> bool {
        let Some(ep) = self.table.at(index) else {
            return true;
        };
        let is_stopped = cx.tx.queue().is_closed();
        if !is_stopped && !ep.send_due(cx, is_busy) {
            return false;
        }
        if !ep.is_finished() {
            ep.unschedule();
            return true;
        }
        self.finish(cx, index, is_stopped)
    }

    #[cold]
    fn finish(&mut self, cx: &mut Context, index: u32, is_stopped: bool) -> bool {
        let Some(ep) = self.table.at(index) else {
            return true;
        };
        let (is_keyed, role) = (ep.connection().is_keyed(), ep.connection().role());
        let has_peer = ep.connection().state() == State::Connected && !is_stopped;
        if has_peer && is_keyed {
            if !cx.tx.queue().has_control_room() {
                return false;
            }
            ep.send_control(cx, Kind::Close);
        }
        // Half of the room is kept for peers' requests.
        let may_linger = self.lingers && 2 * self.passive < self.max_passive;
        if has_peer && may_linger && (role == Role::Pair || !is_keyed) {
            ep.unschedule();
            ep.linger();
            self.draining.remove(&index);
            self.add_passive(cx);
        } else {
            self.free(cx, index);
        }
        true
    }

    /// Forgets an endpoint that no id names, and that has no operation.
    fn free(&mut self, cx: &mut Context, index: u32) {
        let Some(ep) = self.table.remove(index) else {
            return;
        };
        let (connection, peer @ [route, qpn, id]) = (ep.connection(), peer_of(&ep));
        log::debug!(ep = connection.id(), "endpoint freed");
        if connection.role() == Role::Passive {
            self.by_request
                .remove(&[route, qpn, id, connection.cookie()]);
        }
        if self.by_ucx_peer.get(&peer) == Some(&index) {
            self.by_ucx_peer.remove(&peer);
        }
        self.draining.remove(&index);
        self.passive -= usize::from(ep.is_passive());
        if self.passive == 0 {
            (self.sweep_due, self.sweep_from) = (None, 0);
        }
        ep.free(cx);
    }

    /// Takes a step of the sweep if one is due, and returns when the next is.
    #[inline]
    pub(crate) fn sweep(&mut self, cx: &mut Context, now: Nanos) -> Option<Nanos> {
        if self.sweep_due? <= now {
            self.sweep_step(cx, now);
        }
        self.sweep_due
    }

    #[cold]
    fn sweep_step(&mut self, cx: &mut Context, now: Nanos) {
        self.sweep_due = Some(now + SWEEP_PAUSE);
        for _ in 0..SWEEP_STEP {
            let index = self.sweep_from;
            if !self.table.indexes().contains(&index) {
                (self.sweep_due, self.sweep_from) = (Some(now + cx.local.linger), 0);
                return;
            }
            if !cx.tx.queue().has_room() && !cx.tx.queue().is_closed() {
                return;
            }
            self.sweep_from += 1;
            self.visit(cx, index);
            if self.passive == 0 {
                return;
            }
        }
    }

    fn visit(&mut self, cx: &mut Context, index: u32) {
        let Some(ep) = self.table.at(index).filter(|ep| ep.is_passive()) else {
            return;
        };
        let Some(unanswered) = ep.count_idle().checked_sub(1) else {
            if ep.connection().is_keyed() {
                // In case the notice of its expiry is lost.
                ep.send_owed_ack(cx);
            }
            return;
        };
        let keepalives = match 2 * self.passive < self.max_passive {
            true => KEEPALIVES,
            false => KEEPALIVES_IF_CROWDED,
        };
        if ep.accepts_packets() && ep.connection().is_keyed() {
            ep.send_control(cx, Kind::Expired);
        } else if ep.accepts_packets() && unanswered < keepalives {
            return ep.send_keepalive(cx);
        }
        self.free(cx, index);
    }

    /// Fails the endpoint at `index`, whether it is open or not.
    pub(crate) fn fail(&mut self, cx: &mut Context, index: u32, cause: Cause, detail: &str) {
        let id = (self.table.id_at(index)).or_else(|| self.draining.get(&index).copied());
        if let Some(ep) = self.table.at(index) {
            ep.fail(cx, id, cause, detail);
        }
    }
}

fn peer_of(ep: &Endpoint) -> [u32; 3] {
    [ep.av().route(), ep.av().qpn(), ep.connection().peer_id()]
}

fn acquire(cx: &mut Context, device: &[u8], path: u8, qpn: u32) -> Result<Av, SetupError> {
    cx.tx.routes().acquire(&cx.local.port, (device, path), qpn)
}

/// Answers a control packet for a connection that this interface does not have, so that its sender
/// need not wait for a timeout. That takes no endpoint, and is left out if there is no room.
#[cold]
pub(crate) fn refuse(cx: &mut Context, header: Header, stray: &Control<'_>) {
    let (kind, psn) = match stray.kind {
        Kind::Reply => (Kind::Close, header.ack.plus(1)),
        Kind::Query if stray.incarnation == cx.local.address.incarnation => (Kind::Unknown, Psn(2)),
        Kind::Query | Kind::Request => (Kind::Restarted, Psn(2)),
        _ => return,
    };
    let (to, path) = (stray.from, stray.path % cx.local.port.paths());
    if to.key.is_drawn()
        && cx.tx.queue().has_room()
        && let Ok(av) = acquire(cx, stray.device, path, to.qpn)
    {
        let header = Header {
            kind: to.id | CONTROL,
            psn,
            ack: Psn(0),
        };
        let control = cx.local.control(kind, to, path);
        (cx.tx).send_control(&av, to.key.follow(psn), header, &control);
        cx.tx.routes().release(av);
    }
}

//! Connecting to an interface: requests, replies and passive endpoints.
//!
//! Each side numbers its connections to a peer from 0, and those with equal serials share one pair
//! of endpoints. A request that matches none makes a passive endpoint, for a later `connect` to adopt.

#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::time::Duration;

use mlx5_abi::wqe::flags::SOLICITED;
use mlx5_abi::{Be32, MASK_24};
use uct_api::{Address, EpId, Error, SetupError};
use zerocopy::IntoBytes;

use crate::UdConfig;
use crate::endpoint::{Endpoint, INDEX_BITS, INDEX_MASK, Link, Role};
use crate::protocol::wire::{self, Control, EpAddress, Request};
use crate::protocol::{Nanos, Psn, SendWindow};
use crate::sender::UdSender;
use crate::shared::Shared;

/// Requests sent and not yet overdue. More at once could overflow one peer's receive queue.
const MAX_REQUESTING: usize = 256;
/// Endpoints to look at for one that can give way, for each request that finds no room.
const EVICTION_REACH: u32 = 64;
/// Those to look at for any other request, so that it is known in time which are quiet.
const SURVEY_REACH: u32 = 4;
const SECOND: Nanos = 1_000_000_000;

/// A route, the peer's QP number and a serial.
type Key = [u32; 3];

/// Finds endpoints by what a request says, and bounds those that no id names.
pub(crate) struct Directory {
    paired: HashMap<Key, u32>,
    /// Those whose key went to a newer endpoint, with their peers' ids. A peer that restarts on the
    /// same QP number starts its serials again, and its old requests may still be on the way.
    displaced: HashMap<(Key, u32), u32>,
    /// How often each index has been used, from a start that differs between interfaces.
    uses: Vec<u8>,
    first_use: u8,
    /// Closed endpoints, by wire id, with the time to free each.
    lingering: VecDeque<(Nanos, u32)>,
    linger: Duration,
    pub(crate) passive: usize,
    max_passive: usize,
    max_endpoints: usize,
    hand: u32,
}

impl Directory {
    pub(crate) fn new(config: &UdConfig) -> Directory {
        use std::sync::atomic::{AtomicU8, Ordering};
        static OPENED: AtomicU8 = AtomicU8::new(0);
        // Not the process id, which a container gives again after a restart.
        static START: LazyLock<u8> = LazyLock::new(|| RandomState::new().hash_one(()) as u8);
        let opened = OPENED.fetch_add(1, Ordering::Relaxed);
        Directory {
            paired: HashMap::new(),
            displaced: HashMap::new(),
            uses: Vec::new(),
            first_use: opened.wrapping_mul(5).wrapping_add(*START),
            lingering: VecDeque::new(),
            linger: config.linger,
            passive: 0,
            max_passive: config.max_passive,
            max_endpoints: config.max_endpoints,
            hand: 0,
        }
    }

    fn next_wire_id(&mut self, index: u32) -> u32 {
        let len = self.uses.len().max(index as usize + 1);
        self.uses.resize(len, self.first_use);
        let uses = &mut self.uses[index as usize];
        *uses = uses.wrapping_add(1);
        (u32::from(*uses) << INDEX_BITS | index) & MASK_24
    }
}

impl Endpoint {
    fn key(&self) -> Key {
        [self.route, self.to.qpn(), self.serial]
    }

    pub(crate) fn attach(&mut self, shared: &Shared, route: u32, qpn: u32) {
        let mtu = shared.routes.path(route).map_or(0, |path| path.mtu());
        self.max_payload = mtu.saturating_sub(wire::HEADER) as u16;
        (self.route, self.to) = (route, shared.routes.destination(route, qpn));
    }

    /// Takes in the first request of the peer's endpoint `from`.
    fn accept_request(&mut self, shared: &mut Shared, from: u32) {
        self.peer_id = from;
        // Crossing requests: the peer's stands for the acknowledgement of ours.
        self.on_ack(shared, self.window.next().previous(), false);
        self.skip_to(shared, Psn::FIRST.plus(1));
        self.queue_handshake(shared);
    }

    /// Has its request sent, or its reply if it knows the peer's id.
    pub(crate) fn queue_handshake(&mut self, shared: &mut Shared) {
        if self.knows_peer() {
            self.set_link(shared, Link::Replying);
            shared.replies.push_back(self.index());
        } else {
            self.set_link(shared, Link::Queued);
            shared.requests.push_back(self.index());
        }
    }

    /// The peer repeats its request, so our reply may have been lost.
    fn on_repeated_request(&mut self, shared: &mut Shared) {
        shared.stats.duplicates += 1;
        if self.link != Link::Connected || self.deaf {
            return;
        }
        let second = Psn::FIRST.plus(1);
        let oldest = shared.packets.iter(&self.packets).next();
        match oldest {
            Some(oldest) if shared.packets.is_control(oldest) => {
                self.window.resend_oldest();
                self.schedule_chores(shared);
            }
            // We had given up on the reply, and nothing has been sent since.
            None if self.dormant && self.window.next() == second => {
                self.window = SendWindow::new(shared.max_window);
                self.close_gate();
                self.queue_handshake(shared);
            }
            _ => {}
        }
    }

    /// Sends its request or its reply. There must be room, and a record ready.
    fn send_handshake(&mut self, shared: &mut Shared) {
        let (control, device, flags, link) = if self.link == Link::Queued {
            let from = EpAddress {
                qpn: shared.queue.qp().number(),
                id: self.id,
            };
            let request = Control::request(from, self.serial, self.path);
            (request, shared.port.address(), 0, Link::Requesting)
        } else {
            let reply = Control::reply(self.id);
            (reply, &[][..], wire::ACK_REQUEST, Link::Connected)
        };
        let parts = [control.as_bytes(), device];
        let header = self.take_header(wire::CONTROL | flags);
        // Only markers can be on the list yet.
        let segments = &mut shared.packets.push_front(&mut self.packets).segments;
        let size = segments.write(header, &parts, size_of::<Control>() + device.len());
        let grh = shared.routes.grh(self.route);
        shared
            .queue
            .post(self.to, grh, &segments.0[..size], SOLICITED);
        shared.queue.close();
        self.dormant = false;
        self.close_gate();
        self.note_asked(shared);
        self.set_link(shared, link);
    }
}

impl UdSender {
    /// Checks that the application may have another endpoint.
    pub(crate) fn check_endpoint_room(&self, path: u8) -> Result<(), SetupError> {
        let paths = usize::from(self.shared.port.paths());
        SetupError::check_setting("path", path.into(), 0..=paths - 1)?;
        if let Some(cause) = self.shared.dead {
            return Err(Error::Failed(cause).into());
        }
        let max = self.directory.max_endpoints;
        match self.endpoints.len() - self.directory.passive < max {
            true => Ok(()),
            false => Err(SetupError::TooManyEndpoints(max)),
        }
    }

    pub(crate) fn add_endpoint(&mut self, path: u8) -> Result<EpId, SetupError> {
        self.endpoints.insert(|id| {
            let wire_id = self.directory.next_wire_id(id.index());
            Ok(Endpoint::new(wire_id, path, self.shared.max_window))
        })
    }

    /// Adds an endpoint for the connection `key`, which takes over one use of its route.
    fn add_paired(
        &mut self,
        key @ [route, qpn, serial]: Key,
        path: u8,
    ) -> Result<EpId, SetupError> {
        let id = self.add_endpoint(path);
        let id = id.inspect_err(|_| self.shared.routes.release(route))?;
        let ep = self.endpoints.get_mut(id)?;
        ep.attach(&self.shared, route, qpn);
        (ep.to_iface, ep.serial) = (true, serial);
        if let Some(index) = self.directory.paired.insert(key, id.index())
            && let Some(old) = self.endpoints.at(index)
        {
            self.directory.displaced.insert((key, old.peer_id), index);
        }
        Ok(id)
    }

    pub(crate) fn connect_to_iface(
        &mut self,
        path: u8,
        peer: &Address,
    ) -> Result<EpId, SetupError> {
        self.check_endpoint_room(path)?;
        let qpn = wire::unpack_iface(peer.iface())?;
        let Shared { routes, port, .. } = &mut self.shared;
        let route = routes.acquire(port, port.path(peer.device(), path)?)?;
        let key = loop {
            let key = [route, qpn, routes.next_serial(route, qpn)];
            // A peer that never acknowledged our reply may have given up its end.
            let passive = self.directory.paired.get(&key);
            if !passive
                .and_then(|&index| self.endpoints.at(index))
                .is_some_and(|ep| ep.dormant)
            {
                break key;
            }
        };
        if let Some(&index) = self.directory.paired.get(&key)
            && self
                .endpoints
                .at(index)
                .is_some_and(|ep| ep.failure.is_none())
            && let Some(id) = self.endpoints.reopen(index)
        {
            self.endpoints.get_mut(id)?.role = Role::Open;
            self.directory.passive -= 1;
            self.shared.routes.release(route);
            return Ok(id);
        }
        let id = self.add_paired(key, path)?;
        self.endpoints
            .get_mut(id)?
            .queue_handshake(&mut self.shared);
        self.send_handshakes();
        Ok(id)
    }

    #[cold]
    pub(crate) fn on_request(
        &mut self,
        request: Request<'_>,
        source: Be32,
    ) -> Result<(), &'static str> {
        const UNREACHABLE: &str =
            "it is a connection request from an address that cannot be reached";
        let Request { from, serial, .. } = request;
        if self.shared.dead.is_some() {
            return Err("it is a connection request, and the QP has stopped");
        }
        if source.get() & MASK_24 != from.qpn {
            return Err("it is a connection request that names another QP than its sender");
        }
        let port = &self.shared.port;
        let path_index = request.path % port.paths();
        let path = port
            .path(request.device, path_index)
            .map_err(|_| UNREACHABLE)?;
        if let Some(route) = self.shared.routes.find(&path) {
            let key = [route, from.qpn, serial];
            let displaced = self.directory.displaced.get(&(key, from.id));
            if let Some(&index) = displaced.or(self.directory.paired.get(&key))
                && let Some(ep) = self.endpoints.at(index)
            {
                if ep.peer_id == from.id {
                    ep.on_repeated_request(&mut self.shared);
                    return Ok(());
                } else if !ep.knows_peer() && !ep.deaf {
                    ep.accept_request(&mut self.shared, from.id);
                    return Ok(());
                }
            }
        }
        let now = self.shared.now();
        if !self.make_passive_room(now) {
            return Err("it is a connection request, and max_passive endpoints exist");
        }
        let route = self.shared.routes.acquire(&self.shared.port, path);
        let key = [route.map_err(|_| UNREACHABLE)?, from.qpn, serial];
        let id = self.add_paired(key, path_index).ok();
        let ep = id.and_then(|id| self.endpoints.close(id));
        let ep = ep.ok_or("it is a connection request, and the endpoint table is full")?;
        ep.accept_request(&mut self.shared, from.id);
        ep.become_passive(now);
        self.directory.passive += 1;
        Ok(())
    }

    /// Returns whether there can be another passive endpoint. If need be it frees one that has
    /// received nothing for the linger time, if one is near.
    fn make_passive_room(&mut self, now: Nanos) -> bool {
        let is_full = self.directory.passive >= self.directory.max_passive;
        let reach = if is_full {
            EVICTION_REACH
        } else {
            SURVEY_REACH
        };
        let slots = self.endpoints.indexes().end;
        let second = (now / SECOND) as u32;
        for _ in 0..slots.min(reach) {
            let index = (self.directory.hand + 1) % slots;
            self.directory.hand = index;
            let Some(ep) = self
                .endpoints
                .at(index)
                .filter(|ep| ep.role == Role::Passive)
            else {
                continue;
            };
            let quiet = Duration::from_secs(second.saturating_sub(ep.quiet_since + 1).into());
            if ep.inbox.received() != ep.quiet_mark && !ep.deaf {
                ep.become_passive(now);
            } else if is_full
                && (ep.deaf || quiet >= self.directory.linger && ep.packets.is_empty())
            {
                self.free(index);
                return true;
            }
        }
        !is_full
    }

    /// Sends the replies and requests that there is room for.
    pub(crate) fn send_handshakes(&mut self) -> usize {
        let mut count = 0;
        loop {
            let shared = &mut self.shared;
            // Requests leave records for replies, or two interfaces could wait for each other.
            let may_request = shared.requesting < MAX_REQUESTING && shared.packets.plenty() != 0;
            let (queue, awaited) = match shared.replies.is_empty() {
                false if shared.queue.has_control_room() => (&mut shared.replies, Link::Replying),
                true if may_request && shared.queue.has_room() => {
                    (&mut shared.requests, Link::Queued)
                }
                _ => return count,
            };
            let Some(index) = queue.pop_front_if(|_| shared.packets.prepare()) else {
                return count;
            };
            if let Some(ep) = self.endpoints.at(index)
                && ep.link == awaited
                && !ep.deaf
            {
                ep.send_handshake(shared);
                count += 1;
            }
        }
    }

    /// A closed endpoint has nothing more to send. It stays for its peer, if there is room.
    pub(crate) fn retire(&mut self, index: u32) {
        let now = self.shared.now();
        let room = self.make_passive_room(now);
        let directory = &mut self.directory;
        let Some(ep) = self.endpoints.at(index) else {
            return;
        };
        let room = room && directory.lingering.len() < directory.max_passive;
        if !room || !ep.knows_peer() || ep.deaf && directory.linger.is_zero() {
            return self.free(index);
        }
        ep.become_passive(now);
        directory.passive += 1;
        // One that still accepts packets may be, or become, the far end of the peer's connection.
        if ep.deaf {
            let end = now + directory.linger.as_nanos() as Nanos;
            directory.lingering.push_back((end, ep.id));
        }
    }

    /// Frees the closed endpoints that have lingered for long enough.
    pub(crate) fn end_lingering(&mut self, now: Nanos) {
        while let Some((_, id)) = self
            .directory
            .lingering
            .pop_front_if(|(end, _)| *end <= now)
        {
            let index = id & INDEX_MASK;
            let same = |ep: &mut Endpoint| ep.id == id && ep.role == Role::Passive && ep.deaf;
            if self.endpoints.at(index).is_some_and(same) {
                self.free(index);
            }
        }
    }

    /// Forgets an endpoint that no id names, and that has nothing in flight.
    pub(crate) fn free(&mut self, index: u32) {
        let Some(mut ep) = self.endpoints.remove(index) else {
            return;
        };
        uct_support::log::debug!(ep = ep.id, "endpoint freed");
        let directory = &mut self.directory;
        directory.passive -= usize::from(ep.role == Role::Passive);
        if ep.to_iface {
            if directory.paired.get(&ep.key()) == Some(&index) {
                directory.paired.remove(&ep.key());
            } else {
                directory.displaced.remove(&(ep.key(), ep.peer_id));
            }
        }
        self.shared.held.clear(&mut ep.held);
        self.shared.routes.release(ep.route);
    }
}

impl Endpoint {
    fn become_passive(&mut self, now: Nanos) {
        self.role = Role::Passive;
        (self.quiet_since, self.quiet_mark) = ((now / SECOND) as u32, self.inbox.received());
    }
}

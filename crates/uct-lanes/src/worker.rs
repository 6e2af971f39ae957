//! A worker: its interfaces, its progress and its timers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use uct::{AnyIface, Device, Features, Iface, Sender, SetupError, Transport};

use crate::endpoint::{Endpoints, State};
use crate::event::Events;
use crate::inbound::Inbound;
use crate::mail::{Mail, Outgoing};
use crate::matching::{Posted, Unexpected};
use crate::memory::{Domains, Regions};
use crate::messages::{Arrival, Receive};
use crate::offload::Offload;
use crate::plan::{Plan, Plans};
use crate::request::Request;
use crate::sleep::Poller;
use crate::socket::Sockets;
use crate::wire::{Card, Packet, Port};
use crate::{Address, Buffer, Cause, Config, EndpointId, Error, Event, Signal};

/// `progress` calls between looks at the clock and the listeners.
const POLLS_PER_TICK: u32 = 1024;
/// The same, while a socket is in mid-conversation.
const POLLS_PER_EAGER_TICK: u32 = 16;
/// A worker whose looks are further apart is polled seldom, and looks on every call.
const LATE_TICK: Duration = Duration::from_millis(100);
/// Endpoints, letters or timers that one `progress` call serves.
const TURNS: usize = 64;

/// Interfaces on one or more devices, and the endpoints over them. It is for one thread at a time,
/// and does its work only when it is polled or waited on.
///
/// A call that returns an error has sent nothing. An accepted call that takes a `token` ends in
/// exactly one [`Event::Done`]. Dropping the worker ends everything, without events.
pub struct Worker {
    // First, so that the queues stop before the buffers of their operations are freed.
    pub(crate) ifaces: Vec<AnyIface>,
    pub(crate) core: Core,
    pub(crate) outbox: VecDeque<Outgoing>,
    pub(crate) sockets: Sockets,
    pub(crate) poller: Poller,
    pub(crate) polls_until_tick: u32,
    polls_per_tick: u32,
    last_tick: Duration,
    /// Room for the endpoints that had their turn.
    pub(crate) served: Vec<usize>,
    surfaced: Option<Event>,
}

/// All that the callbacks of an interface may touch.
pub(crate) struct Core {
    pub(crate) endpoints: Endpoints,
    pub(crate) posted: Posted<Receive>,
    pub(crate) unexpected: Unexpected<Arrival>,
    pub(crate) offload: Offload,
    pub(crate) events: Events,
    pub(crate) requests: Slab<Request>,
    /// The setting, and room for those that peers have asked for, which must not crowd out the user's.
    pub(crate) max_requests: usize,
    pub(crate) request_count: u32,
    pub(crate) endpoint_count: u64,
    pub(crate) mail: VecDeque<Mail>,
    /// Bytes in the copies that requests hold, and buffers for more.
    pub(crate) copied: usize,
    pub(crate) spares: Vec<Buffer>,
    /// What unexpected messages were copied into, for the next ones.
    pub(crate) scraps: Vec<Vec<u8>>,
    /// The sum of the endpoints' windows, and what is still held of those that have ended.
    pub(crate) granted: usize,
    pub(crate) orphaned: usize,
    /// The endpoint that is shared with each worker.
    pub(crate) by_peer: BTreeMap<u64, EndpointId>,
    /// Endpoints that are being closed by flush, by their peer and index.
    pub(crate) leaving: BTreeSet<(u64, usize)>,
    /// For each interface, by the index of its endpoints, the one that each is a lane of.
    pub(crate) owners: Vec<Vec<Option<(uct::EpId, EndpointId)>>>,
    /// When wire-up times out and when probes are due, each in order of time.
    pub(crate) wiring: VecDeque<(Duration, EndpointId)>,
    pub(crate) probes: VecDeque<(Duration, EndpointId)>,
    pub(crate) plans: Plans,
    pub(crate) no_plan: Arc<Plan>,
    pub(crate) regions: Regions,
    pub(crate) domains: Domains,
    /// It has a port for each interface, in order.
    pub(crate) card: Card,
    pub(crate) config: Config,
    pub(crate) clock: Device,
    pub(crate) random: fastrand::Rng,
    pub(crate) signal: Signal,
}

fn open_interfaces(
    devices: &[Device],
    config: &Config,
) -> Result<(Vec<AnyIface>, Vec<Port>), SetupError> {
    let (mut ifaces, mut ports, mut missing) = (Vec::new(), Vec::new(), None);
    let mut settings = config.interfaces.clone();
    settings.rc.queues.multi_packet = false;
    settings.dc.queues.multi_packet = false;
    for (n, device) in devices.iter().enumerate() {
        for transport in Port::all_transports() {
            let carries_data = config.transports.contains(&transport);
            if !carries_data && transport != Transport::Ud {
                continue;
            }
            match AnyIface::open(device, transport, &settings) {
                Ok(iface) => {
                    ports.push(Port::new(
                        transport,
                        n,
                        carries_data,
                        iface.capabilities(),
                        iface.address(),
                    ));
                    ifaces.push(iface);
                }
                // Not every adapter has DC, and only trying tells.
                Err(
                    error @ (SetupError::Driver { .. }
                    | SetupError::Unusable { .. }
                    | SetupError::Operation(_)),
                ) if transport == Transport::Dc => {
                    uct_support::log::debug!(%error, device = device.name(), "DC is left out");
                    missing = Some(error);
                }
                Err(error) => return Err(error),
            }
        }
    }
    match missing.filter(|_| !ports.iter().any(|port| port.carries_data)) {
        Some(error) => Err(error),
        None => Ok((ifaces, ports)),
    }
}

fn random_seed() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    let drawn = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    drawn.map_err(|error| Error::io("draw the worker's identity", error))?;
    Ok(u64::from_ne_bytes(bytes))
}

impl Worker {
    /// Opens the configured transports on each of `devices`.
    pub fn open(devices: &[Device], config: &Config) -> Result<Worker, Error> {
        config.validate(devices.len())?;
        let (ifaces, ports) = open_interfaces(devices, config)?;
        let mut random = fastrand::Rng::with_seed(config.seed.map_or_else(random_seed, Ok)?);
        let has_atomics =
            |port: &Port| port.device == 0 && port.features().contains(Features::ATOMIC_64);
        let card = Card {
            uid: random.u64(1..),
            name: config.name.clone(),
            expected_peers: config.expected_peers as u32,
            cpu_atomics: config.cpu_atomics || !ports.iter().any(has_atomics),
            ports,
        };
        let no_descriptor = |error| Error::io("make the worker's descriptor", error);
        let signal = Signal::new().map_err(no_descriptor)?;
        Ok(Worker {
            poller: Poller::new(&ifaces, &signal).map_err(no_descriptor)?,
            core: Core {
                endpoints: Endpoints::default(),
                posted: Posted::new(),
                unexpected: Unexpected::new(),
                offload: Offload::default(),
                events: Events::new(),
                requests: Slab::new(),
                max_requests: config.max_requests,
                request_count: 0,
                endpoint_count: 0,
                mail: VecDeque::new(),
                copied: 0,
                spares: Vec::new(),
                scraps: Vec::new(),
                granted: 0,
                orphaned: 0,
                by_peer: BTreeMap::new(),
                leaving: BTreeSet::new(),
                owners: vec![Vec::new(); ifaces.len()],
                wiring: VecDeque::new(),
                probes: VecDeque::new(),
                plans: Plans::default(),
                no_plan: Arc::default(),
                regions: Regions::default(),
                domains: Domains::new(devices),
                card,
                config: config.clone(),
                clock: devices[0].clone(),
                random,
                signal,
            },
            ifaces,
            outbox: VecDeque::new(),
            sockets: Sockets::default(),
            polls_until_tick: 1,
            last_tick: Duration::ZERO,
            polls_per_tick: 1,
            served: Vec::new(),
            surfaced: None,
        })
    }

    /// How peers find this worker.
    pub fn address(&self) -> Address {
        Address(self.core.card.clone())
    }

    /// Does a bounded amount of work, and returns 0 if it found none. What comes of it waits for
    /// [`next_event`](Worker::next_event).
    pub fn progress(&mut self) -> usize {
        let mut count = 0;
        for (iface, each) in self.ifaces.iter_mut().enumerate() {
            count += each.progress(&mut Inbound {
                core: &mut self.core,
                iface,
            });
        }
        self.polls_until_tick -= 1;
        if self.polls_until_tick == 0 {
            count += self.tick();
        }
        if self.core.endpoints.scheduled.len() | self.core.mail.len() | self.outbox.len() != 0 {
            count += self.attend(TURNS);
        }
        count
    }

    /// The oldest event that has not been taken.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<Event> {
        if let Some(received) = self.core.events.pop_received() {
            return Some(received.into());
        }
        if self.core.events.is_empty() {
            return None;
        }
        self.surface_event();
        self.surfaced.take()
    }

    /// [`next_event`](Worker::next_event), after [`progress`](Worker::progress) if none is waiting.
    #[inline]
    pub fn poll(&mut self) -> Option<Event> {
        if self.core.events.is_empty() {
            self.progress();
        }
        self.next_event()
    }

    /// Leaves the next event in `surfaced`. If it were returned, the caller's would be in memory.
    fn surface_event(&mut self) {
        while let Some(event) = self.core.events.pop_front() {
            if let Some(event) = self.hand_over(event) {
                self.surfaced = Some(event);
                return;
            }
        }
    }

    /// Frees what an event held while it waited. There is none left if the user has been told.
    pub(crate) fn hand_over(&mut self, event: Event) -> Option<Event> {
        match &event {
            Event::Done(_) | Event::Accepted(_) => {}
            Event::Message(message) => self.core.release(message.endpoint, message.body.charge()),
            Event::Request(_) => self.sockets.requests -= 1,
            Event::Refused { .. } => self.sockets.refusals -= 1,
            &Event::Closed { endpoint, .. } => {
                self.core.endpoints.get(endpoint).ok()?;
                self.core.free(endpoint);
            }
            &Event::Failed {
                endpoint,
                ref failure,
                ..
            } => {
                let handler = self
                    .core
                    .endpoints
                    .get_mut(endpoint)
                    .ok()?
                    .about
                    .handler
                    .take();
                let told = handler.map(|handler| handler(self, endpoint, failure));
                self.core.free(endpoint);
                if told.is_some() {
                    return None;
                }
            }
        }
        Some(event)
    }

    /// Does what the callbacks of the interfaces have left to do.
    #[inline(never)]
    pub(crate) fn attend(&mut self, most: usize) -> usize {
        let mail = !self.core.mail.is_empty() || !self.outbox.is_empty();
        (if mail { self.handle_mail(most) } else { 0 }) + self.pump_scheduled(most)
    }

    /// Runs the timers, and looks at the sockets.
    #[cold]
    pub(crate) fn tick(&mut self) -> usize {
        let (now, mut count) = (self.core.clock.now(), 0);
        let core = &mut self.core;
        for (id, request) in core.signal.take_declined() {
            core.endpoints.note(id, Packet::Decline { request });
        }
        while let Some(&(at, id)) = core.wiring.front() {
            if core.endpoints.get(id).is_ok_and(|ep| ep.is_wiring_up()) {
                if at > now {
                    break;
                }
                core.fail(
                    id.index(),
                    Cause::TimedOut,
                    format!("after {:?}", core.config.connect_timeout),
                );
            }
            core.wiring.pop_front();
        }
        while count < TURNS
            && let Some(&(at, id)) = self.core.probes.front()
        {
            if self
                .core
                .endpoints
                .get(id)
                .is_ok_and(|ep| ep.state == State::Open)
            {
                if at > now {
                    break;
                }
                self.core.endpoints.all[id.index()].about.owes_probe = true;
                self.pump(id.index());
                self.core
                    .probes
                    .push_back((now + self.core.config.keepalive_interval, id));
                count += 1;
            }
            self.core.probes.pop_front();
        }
        if !self.sockets.is_empty() {
            count += self.serve_sockets(now);
        }
        let eager = count != 0 || self.sockets.streams() != 0;
        let late = now.saturating_sub(std::mem::replace(&mut self.last_tick, now)) > LATE_TICK;
        let most = match (late, eager) {
            (true, _) => 1,
            (false, true) => POLLS_PER_EAGER_TICK,
            (false, false) => POLLS_PER_TICK,
        };
        self.polls_per_tick = most.min(2 * self.polls_per_tick);
        self.polls_until_tick = self.polls_per_tick;
        count
    }

    /// When the next timer is due.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        let firsts =
            [&self.core.wiring, &self.core.probes].map(|timers| timers.front().map(|&(at, _)| at));
        let sockets = self.sockets.deadline().filter(|_| !self.sockets.is_empty());
        firsts.into_iter().chain([sockets]).flatten().min()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("name", &self.core.card.name)
            .field("interfaces", &self.ifaces)
            .finish_non_exhaustive()
    }
}

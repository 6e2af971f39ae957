//! One adapter.

mod acks;
mod alias;
mod control;
mod copy;
mod cq;
mod dct;
mod early;
mod engine;
mod injection;
mod keys;
mod path_options;
mod qp;
mod qp_control;
mod queues;
mod recv;
mod relaxed;
mod report;
mod requester;
mod responder;
mod send_queue;
mod table;
mod tags;
mod transition;
mod uar;
mod wqe;
mod zip;

use std::time::Duration;

use engine::Engine;
pub use injection::Teardown;
use mlx5_abi::MASK_24;
pub use path_options::PathOptions;
use queues::Queues;
use table::Table;
pub use tags::{DcReads, TagListAttr};
use uar::Uar;

use crate::packet::Network;
use crate::trace::Tracer;
use crate::{
    DropReason, Event, GidKind, Limits, NicConfig, Packet, PacketQueue, Port, Resource, Result,
    Stats, UarKind, Violation,
};

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// What an adapter holds, for finding leaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Usage {
    pub pds: u32,
    pub uars: u32,
    pub keys: u32,
    pub cqs: u32,
    pub srqs: u32,
    /// QPs and DCTs.
    pub qps: u32,
    /// Bytes that count against [`Limits::memlock`].
    pub pinned: u64,
    /// Bytes of device memory.
    pub device_memory: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Running,
    /// It does nothing, and software is not told.
    Killed,
    Fatal,
}

/// One adapter, as a state machine with no clock and no thread.
///
/// Its driver calls [`step`](Nic::step) again and again, carries the packets in the
/// [`outbox`](Nic::outbox) to the [`receive`](Nic::receive) of the adapter that they are for,
/// which may be this one, and passes on the [events](Nic::next_event). Adapters that exchange
/// packets should be given the same clock.
pub struct Nic {
    engine: Engine,
    queues: Queues,
    pds: Table<()>,
    uars: Table<Uar>,
    /// The queues that have no UAR page.
    pageless: Uar,
    health: Health,
    pinned: u64,
    keys_created: u8,
    calls_until_failure: Option<u32>,
    /// Whether every call that creates or modifies fails.
    pub(crate) refuses_calls: bool,
    /// How many more calls of each kind fail.
    teardown_failures: [u32; Teardown::ALL.len()],
    holding_events: bool,
}

impl Nic {
    /// An adapter that holds no objects.
    pub fn new(config: NicConfig) -> Self {
        let numbers = || 1..MASK_24;
        let (keys, qps) = (&config.key_indices, &config.qp_numbers);
        let keys = Table::new(Resource::Key, keys.start.max(2)..keys.end.min(MASK_24 + 1));
        let queues = Queues::new(qps.start.max(2)..qps.end.min(MASK_24));
        let engine = Engine {
            config,
            keys,
            cqs: Table::new(Resource::Cq, numbers()),
            srqs: Table::new(Resource::Srq, numbers()),
            outbox: PacketQueue::default(),
            report: report::Report::default(),
            now: 0,
            turn: 0,
            last_session: 0,
            lingering: None,
            device_memory: 0,
            zipping: Vec::new(),
        };
        Self {
            engine,
            queues,
            pds: Table::new(Resource::Pd, numbers()),
            uars: Table::new(Resource::Uar, numbers()),
            pageless: Uar::new(0, None, UarKind::DoorbellOnly),
            health: Health::Running,
            pinned: 0,
            keys_created: 0,
            calls_until_failure: None,
            refuses_calls: false,
            teardown_failures: Default::default(),
            holding_events: false,
        }
    }

    /// Takes doorbells, acts on timers and sends. Returns whether there was anything to do.
    ///
    /// Requests wait while 256 KiB are in the outbox, so the driver may leave packets there.
    pub fn step(&mut self, now: Duration) -> bool {
        if self.health != Health::Running {
            return false;
        }
        self.engine.now = self.engine.now.max(nanos(now));
        let rung = self.take_doorbells();
        let (queues, engine) = (&mut self.queues, &mut self.engine);
        if !rung {
            self.uars
                .values_mut()
                .for_each(|uar| uar.audit(false, engine));
        }
        let cqes = engine.report.stats.cqes;
        let rung = rung | engine.write_blocks();
        queues.flush_receives(engine);
        rung | engine.settle_due_writes()
            | queues.expire(engine)
            | queues.transmit(engine)
            | (cqes != engine.report.stats.cqes)
    }

    fn take_doorbells(&mut self) -> bool {
        self.engine.turn += 1;
        while self.health == Health::Running
            && let Some(qpn) = self.engine.report.lost_cqes.pop()
        {
            if self.queues.qp(qpn).is_some() {
                self.queues
                    .with_qp(qpn, |qp| qp.fail_fatally(&mut self.engine));
            }
        }
        let pages = self.uars.values_mut().chain([&mut self.pageless]);
        self.health == Health::Running
            && pages.fold(false, |rung, uar| {
                uar.poll(&mut self.queues, &mut self.engine) | rung
            })
    }

    /// Takes a packet from the wire. Any answer goes to the outbox.
    #[inline]
    pub fn receive(&mut self, now: Duration, packet: Packet<'_>) {
        self.engine.now = self.engine.now.max(nanos(now));
        self.engine.report.stats.packets_received += 1;
        if let Err(reason) = self
            .admit(packet)
            .and_then(|()| self.queues.receive(packet, &mut self.engine))
        {
            self.engine.report.stats.count_drop(reason);
        }
    }

    #[inline]
    fn admit(&self, packet: Packet<'_>) -> Result<(), DropReason> {
        let (port, route) = (self.port(), &packet.header().route);
        if !port.active || self.health != Health::Running {
            return Err(DropReason::PortDown);
        }
        let has_gid = |kind| {
            port.gids
                .iter()
                .flatten()
                .any(|row| row.kind == kind && row.gid.octets() == route.dgid)
        };
        let is_ours = match route.network {
            Network::Local => port.owns(route.destination()),
            Network::Global => port.owns(route.destination()) && has_gid(GidKind::InfiniBand),
            Network::RoceV1 => has_gid(GidKind::RoceV1),
            Network::RoceV2 => has_gid(GidKind::RoceV2),
        };
        if !is_ours {
            return Err(DropReason::WrongAddress);
        }
        if route.is_roce() && route.dmac != port.mac {
            Err(DropReason::WrongMac)
        } else {
            Ok(())
        }
    }

    /// The packets that are waiting to leave. The driver removes those that it has carried.
    #[inline]
    pub fn outbox(&mut self) -> &mut PacketQueue {
        if !self.port().active || self.health != Health::Running {
            self.engine.outbox.clear();
        }
        &mut self.engine.outbox
    }

    /// When a timer next needs a [`step`](Nic::step).
    pub fn next_deadline(&mut self) -> Option<Duration> {
        let write = self.engine.lingering.as_ref().map(|write| write.deadline);
        (self.queues.next_deadline().into_iter().chain(write))
            .min()
            .filter(|_| self.health == Health::Running)
            .map(Duration::from_nanos)
    }

    /// The oldest event. Destroying an object withdraws those about it.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        if self.engine.report.events.is_empty() {
            return None;
        }
        // An event follows the CQEs that came before it.
        if self.health == Health::Running {
            self.engine.write_blocks();
        }
        let events = &mut self.engine.report.events;
        let passes = |event: &Event| {
            !self.holding_events || matches!(event, Event::Completion(_) | Event::DeviceFatal)
        };
        events.remove(events.iter().position(passes)?)
    }

    /// Checks every record for a missing doorbell, and returns the violations since the last
    /// call, up to 1,024. [`Stats::violations`] says cheaply whether there are new ones.
    pub fn take_violations(&mut self) -> Vec<Violation> {
        if self.health == Health::Running {
            self.take_doorbells();
            self.uars
                .values_mut()
                .for_each(|uar| uar.audit(true, &mut self.engine));
        }
        std::mem::take(&mut self.engine.report.violations)
    }

    pub(crate) fn trace_command(&mut self, object: u32, input: &[u8]) {
        self.engine.report.trace(|| {
            let input = input.to_vec();
            crate::trace::Record::Command { object, input }
        });
    }

    /// The counters.
    pub fn stats(&self) -> &Stats {
        &self.engine.report.stats
    }

    /// What it holds.
    pub fn usage(&self) -> Usage {
        let Engine {
            keys, cqs, srqs, ..
        } = &self.engine;
        let (pds, uars, qps) = (self.pds.len(), self.uars.len(), self.queues.table.len());
        Usage {
            pds,
            uars,
            keys: keys.len(),
            cqs: cqs.len(),
            srqs: srqs.len(),
            qps,
            pinned: self.pinned,
            device_memory: self.engine.device_memory,
        }
    }

    /// Starts or stops tracing.
    pub fn set_tracer(&mut self, tracer: Option<Tracer>) {
        self.engine.report.tracer = tracer;
    }

    /// The configuration, with any changes since.
    pub fn config(&self) -> &NicConfig {
        &self.engine.config
    }

    /// The port.
    pub fn port(&self) -> &Port {
        &self.engine.config.port
    }

    /// Changes the port, and raises an event for each kind of change.
    pub fn change_port(&mut self, change: impl FnOnce(&mut Port)) {
        let Engine {
            config: NicConfig { port, .. },
            report,
            ..
        } = &mut self.engine;
        let old = port.clone();
        change(port);
        let events = [
            (old.active && !port.active, Event::PortError),
            ((old.lid, old.lmc) != (port.lid, port.lmc), Event::LidChange),
            (old.gids != port.gids, Event::GidChange),
            (old.pkeys != port.pkeys, Event::PkeyChange),
            (!old.active && port.active, Event::PortActive),
        ];
        events
            .into_iter()
            .filter(|&(happened, _)| happened)
            .for_each(|(_, event)| report.raise(event));
        for entry in self.queues.table.values_mut() {
            entry.queue.follow_port(&self.engine);
        }
    }

    /// The limits, to change. What already exceeds one stays.
    pub fn limits_mut(&mut self) -> &mut Limits {
        &mut self.engine.config.limits
    }

    /// Changes [`NicConfig::doorbell_grace`].
    pub fn set_doorbell_grace(&mut self, grace: Duration) {
        self.engine.config.doorbell_grace = grace;
    }

    /// Lets this many calls that create or modify something pass, and fails the next one with
    /// [`Error::Injected`](crate::Error::Injected). Returns what was left of the last such count:
    /// `None` if its failure has happened.
    pub fn fail_call_after(&mut self, successes: Option<u32>) -> Option<u32> {
        std::mem::replace(&mut self.calls_until_failure, successes)
    }

    /// Keeps new CQEs out of a CQ, or writes those kept. Resetting or destroying a QP also
    /// writes its own, and those before them.
    pub fn hold_cqes(&mut self, cqn: u32, hold: bool) -> Result<()> {
        self.engine
            .cqs
            .find(cqn)?
            .hold(hold, &mut self.engine.report);
        Ok(())
    }

    /// [`Nic::hold_cqes`] for every CQ that exists.
    pub fn hold_all_cqes(&mut self, hold: bool) {
        self.engine
            .cqs
            .values_mut()
            .for_each(|cq| cq.hold(hold, &mut self.engine.report));
    }

    /// Keeps back asynchronous events other than [`Event::DeviceFatal`], or lets them out.
    pub fn hold_events(&mut self, hold: bool) {
        self.holding_events = hold;
    }

    /// Raises an event without its cause.
    pub fn raise(&mut self, event: Event) {
        self.engine.report.raise(event);
    }

    /// Stops the adapter for good without telling its software, as when a host loses power.
    pub fn kill(&mut self) {
        self.health = Health::Killed;
    }

    /// Stops the adapter for good and raises [`Event::DeviceFatal`]. Nothing is flushed.
    pub fn fail_fatally(&mut self) {
        self.health = Health::Fatal;
        self.raise(Event::DeviceFatal);
    }
}

//! The nodes on their fabric, and the workload that runs while faults strike.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use mlx5_emu::Fabric;
use uct::{AnyIface, Armed, Device, EpId, Iface, Sender, SetupError, Wake, Window};
use uct_tests::{Form, Needs, Op};

use crate::actor::{Actor, Application, Tantrum};
use crate::faults::Affliction;
use crate::model::{COUNTER, LifeState, Model, SLOT, Stream, say};
use crate::scenario::Scenario;
use crate::tally::Event;

/// Longer than the fabric delays a packet.
pub const PACKET_LIFETIME: Duration = Duration::from_millis(2);
/// Enough calls of `progress` for an interface to look at its clock and its device's events.
const BUSY_POLLS: usize = 1 << 14;

pub struct Node {
    // First, so that it stops before the application's memory goes.
    pub iface: AnyIface,
    pub app: Application,
    pub stalled: bool,
}

pub struct World<'a> {
    pub scenario: &'a Scenario,
    /// By adapter. `None` between an exit and a restart.
    pub nodes: Vec<Option<Node>>,
    pub model: Model,
    pub fabric: Fabric,
    pub afflictions: Vec<Affliction>,
    /// Pairs of adapters whose old connections were all gone at this time.
    cleared: BTreeMap<[usize; 2], (usize, Duration)>,
}

impl<'a> World<'a> {
    pub fn new(scenario: &'a Scenario, verbose: bool) -> World<'a> {
        let (compact_av, patience) = (scenario.compact_av, scenario.settings.patience());
        let fabric = Fabric::builder(scenario.nodes)
            .link(scenario.link)
            .seed(scenario.seed)
            .blueflame(scenario.blueflame)
            .configure(move |_, nic| {
                (nic.compact_av, nic.dc_abort_timeout) = (compact_av, 2 * patience)
            });
        let mut world = World {
            scenario,
            nodes: (0..scenario.nodes).map(|_| None).collect(),
            model: Model::new(scenario.seed, scenario.ending_interval, verbose),
            fabric: fabric.build().unwrap(),
            afflictions: Vec::new(),
            cleared: BTreeMap::new(),
        };
        (0..scenario.nodes).for_each(|node| world.start(node).unwrap());
        world
    }

    /// Starts a process on an adapter.
    pub fn start(&mut self, node: usize) -> Result<(), SetupError> {
        let Scenario {
            variant,
            settings,
            quota,
            ..
        } = self.scenario;
        let device = Device::emulated(&self.fabric.nics()[node])?;
        let mut config = settings.config();
        (config.dc.quota, config.dc.seed) = (*quota, self.scenario.seed);
        let iface = (variant.open)(&device, config)?;
        let offer = variant.is | Needs::met_by(iface.capabilities());
        // A put without a key may land in any window, so only RC and DC have a model for it.
        let offer = if offer.contains(Needs::PUT) {
            offer
        } else {
            offer - Needs::PUT_SHORT
        };
        let forms = Form::transfers().filter(|form| offer.contains(form.needs()));
        let mut app = Application::new(self.model.lives.len(), forms.collect());
        for buf in device.domain().alloc_many(12, SLOT)? {
            app.ledger.donate(buf);
        }
        app.ledger.donate_window(device.domain().window(SLOT)?);
        say!(self.model, "life {} starts on adapter {node}", app.life);
        self.model.tally.offer = offer;
        let hurt = offer.contains(Needs::RELIABLE) && settings.retry.rnr_retries != 7
            || self.afflictions.iter().any(|it| it.node == node);
        self.model.lives.push(LifeState {
            node,
            hurt,
            ..LifeState::default()
        });
        self.nodes[node] = Some(Node {
            iface,
            app,
            stalled: false,
        });
        Ok(())
    }

    /// Runs `action` as the application of a node, if that is running.
    pub fn on<R>(
        &mut self,
        node: usize,
        action: impl FnOnce(&mut AnyIface, &mut Actor) -> R,
    ) -> Option<R> {
        let Node { iface, app, .. } = self.nodes[node].as_mut().filter(|it| !it.stalled)?;
        Some(action(
            iface,
            &mut Actor {
                app,
                model: &mut self.model,
            },
        ))
    }

    /// One call of `progress`, whose handler may panic. Returns whether it did anything.
    pub fn progress(&mut self, node: usize) -> bool {
        let call = AssertUnwindSafe(|| self.on(node, |iface, actor| iface.progress(actor) > 0));
        catch_unwind(call).map_or_else(
            |payload| payload.is::<Tantrum>() || resume_unwind(payload),
            |busy| busy == Some(true),
        )
    }

    /// Lets a node that has found nothing to do look at its timers, and returns for how long it
    /// then needs no attention.
    pub fn doze(&mut self, node: usize) -> Duration {
        let busy_polling = self.scenario.busy_polling;
        let interval = self.scenario.settings.patience() / 16;
        let lively = std::mem::take(&mut self.model.lively);
        let rest = self.on(node, |iface, actor| {
            if busy_polling {
                let busy = (0..BUSY_POLLS).any(|_| iface.progress(actor) > 0);
                return if busy { Duration::ZERO } else { interval };
            }
            match iface.arm(Wake::Any).unwrap() {
                Armed::Busy => Duration::ZERO,
                Armed::Sleep { timeout } => timeout.unwrap_or(Duration::MAX),
            }
        });
        self.model.lively = lively;
        rest.unwrap_or(Duration::MAX)
    }

    /// Lets `limit` pass, or less if an adapter has a timer.
    pub fn pass(&self, limit: Duration) {
        let time = self
            .fabric
            .next_timer()
            .map_or(limit, |timer| timer.min(limit));
        self.fabric.advance(time);
    }

    /// Whether two adapters may get a new pair of endpoints. Neither QP numbers nor PSNs tell a new
    /// connection from an old one, so the old one must be gone at both ends, with its packets.
    pub fn may_pair(&mut self, ends: [usize; 2]) -> bool {
        let Model { streams, lives, .. } = &self.model;
        let between = |stream: &&Stream| {
            let nodes = [stream.from, stream.to].map(|life| lives[life].node);
            nodes == ends || nodes == [ends[1], ends[0]]
        };
        let is_gone = |stream: &Stream| stream.closed || lives[stream.from].over;
        let (mut gone, mut half_gone) = (0, false);
        for pair in streams.iter().filter(between).collect::<Vec<_>>().chunks(2) {
            gone += usize::from(pair.iter().all(|it| is_gone(it)));
            half_gone |= is_gone(pair[0]) != is_gone(pair[1]);
        }
        let key = [ends[0].min(ends[1]), ends[0].max(ends[1])];
        let (known, since) = self.cleared.get(&key).copied().unwrap_or_default();
        if gone == known {
            return !half_gone && (gone == 0 || self.fabric.now() >= since + PACKET_LIFETIME);
        }
        let is_closing = |node: usize| {
            let snapshot = self.nodes[node].as_ref().map(|it| it.iface.snapshot());
            snapshot
                .and_then(|it| it.gauge("closing_endpoints"))
                .is_some_and(|it| it.used != 0)
        };
        if !ends.into_iter().any(is_closing) {
            self.cleared.insert(key, (gone, self.fabric.now()));
        }
        false
    }

    pub fn pairs_endpoints(&self) -> bool {
        let offers = |needs| self.model.offers(needs);
        offers(Needs::TO_EP) && (self.scenario.pairs || !offers(Needs::TO_IFACE))
    }

    fn iface(&mut self, node: usize) -> &mut AnyIface {
        &mut self.nodes[node].as_mut().unwrap().iface
    }

    /// Adds a stream from `a` to `b`, both running, and one back if endpoints come in pairs.
    pub fn connect(&mut self, a: usize, b: usize) -> Result<usize, SetupError> {
        let path = self
            .model
            .random
            .u8(..self.scenario.settings.port.paths.unwrap_or(1));
        let [at_a, at_b] = [a, b].map(|node| self.iface(node).address().clone());
        let in_b = self.iface(b).domain().window(COUNTER + 8)?;
        if !self.pairs_endpoints() {
            let ep = self.iface(a).connect_on(path, &at_b)?;
            return Ok(self.add_stream(a, b, ep, in_b));
        }
        let in_a = self.iface(a).domain().window(COUNTER + 8)?;
        let there = self.iface(a).create_ep_on(path)?;
        let back = self.iface(b).create_ep_on(path);
        let back = back.inspect_err(|_| self.iface(a).close(there))?;
        let mut join = || {
            let of_a = self.iface(a).ep_address(there)?;
            let of_b = self.iface(b).ep_address(back)?;
            self.iface(a).connect_ep(there, &at_b, &of_b)?;
            self.iface(b).connect_ep(back, &at_a, &of_a)
        };
        join().inspect_err(|_| {
            self.iface(a).close(there);
            self.iface(b).close(back);
        })?;
        let index = self.add_stream(a, b, there, in_b);
        self.add_stream(b, a, back, in_a);
        Ok(index)
    }

    fn add_stream(&mut self, from: usize, to: usize, ep: EpId, window: Window) -> usize {
        let [from_life, to_life] =
            [from, to].map(|node| self.nodes[node].as_ref().unwrap().app.life);
        say!(
            self.model,
            "{ep}: connected, from life {from_life} to {to_life}"
        );
        let index = self.model.streams.len();
        self.model
            .streams
            .push(Stream::new(from_life, to_life, ep, window));
        self.model.by_ep.insert(ep, index);
        self.model.tally.note(Event::Connect);
        self.nodes[from].as_mut().unwrap().app.open.push(index);
        index
    }

    /// Gives a node another endpoint, if it has few. Many lead to the first node.
    fn make_acquaintance(&mut self, a: usize) {
        let random = &mut self.model.random;
        let b = if random.u8(..3) == 0 {
            0
        } else {
            random.usize(..self.nodes.len())
        };
        let (Some(node), Some(_)) = (&self.nodes[a], &self.nodes[b]) else {
            return;
        };
        let count = node.app.open.len() as u32;
        if count >= 6
            || !self.model.one_in(1 + 4 * count * count)
            || self.pairs_endpoints() && !self.may_pair([a, b])
        {
            return;
        }
        if let Err(error) = self.connect(a, b) {
            say!(self.model, "no connection from adapter {a} to {b}: {error}");
            let is_hurt =
                |node: usize| self.model.lives[self.nodes[node].as_ref().unwrap().app.life].hurt;
            let is_full = matches!(error, SetupError::TooManyEndpoints(_));
            assert!(is_full || is_hurt(a) || is_hurt(b), "{error}");
        }
    }

    /// Steps everything once. If nothing happens, it lets up to `limit` pass.
    fn turn_over(&mut self, limit: Duration) {
        let mut busy = self.fabric.step();
        for node in 0..self.nodes.len() {
            busy |= self.progress(node);
        }
        if !busy {
            let rests = (0..self.nodes.len()).map(|node| self.doze(node));
            let limit = rests.fold(limit, Duration::min);
            // A timer may just have sent something.
            self.fabric.step();
            if !(0..self.nodes.len()).any(|node| self.progress(node)) {
                self.pass(limit);
            }
        }
    }

    fn wind_counters(&mut self) {
        let index = self.connect(1, 0).unwrap();
        // The handler may close the stream when it fails.
        while !self.model.streams[index].closed
            && self.model.streams[index].messages() < self.scenario.winding
        {
            let sent = self.on(1, |iface, actor| actor.post(iface, index, Op::am(0)));
            match sent.unwrap() {
                Ok(()) => {}
                Err(uct::Error::NoResource) => self.turn_over(PACKET_LIFETIME),
                Err(_) => break,
            }
        }
        self.model.tally.end_winding();
        // Its only stream is this one, which any operation now takes across the wrap.
        for _ in 0..200 {
            self.work(1);
            self.turn_over(PACKET_LIFETIME);
        }
    }

    /// Runs the workload under the scenario's faults.
    pub fn suffer(&mut self) {
        self.fabric.set_faults(self.scenario.packet_faults);
        if self.scenario.winding != 0 {
            self.wind_counters();
        }
        self.model.lively = true;
        for _ in 0..4 * self.scenario.operations {
            if self.model.tally.operations() >= self.scenario.operations {
                break;
            }
            self.afflict();
            let node = self.model.random.usize(..self.nodes.len());
            self.make_acquaintance(node);
            self.work(node);
            for _ in 0..[0, 1, 1, 2, 6][self.model.random.usize(..5)] {
                self.turn_over(Duration::from_millis(3));
            }
            if self.model.one_in(200) {
                self.check_bounds(node);
            }
        }
        self.model.lively = false;
        let wrapped = self
            .model
            .streams
            .first()
            .is_some_and(|it| it.messages() > 1 << 16);
        self.model.tally.add(Event::CounterWrap, wrapped.into());
    }

    fn work(&mut self, node: usize) {
        let count = [1, 1, 3, 12][self.model.random.usize(..4)];
        let batched = self.model.one_in(8);
        self.model.tally.add(Event::Batch, batched.into());
        self.on(node, |iface, actor| {
            let mut act = |iface: &mut AnyIface| (0..count).for_each(|_| actor.act(iface, false));
            if batched {
                iface.batch(act)
            } else {
                act(iface)
            }
        });
        // Adapters and nodes run at different speeds.
        match self.model.random.u8(..4) {
            0 => drop(self.fabric.step()),
            1 => drop(self.progress(node)),
            _ => {}
        }
    }

    fn check_bounds(&mut self, node: usize) {
        let gauges = self.on(node, |iface, _| iface.snapshot().gauges);
        for gauge in gauges.into_iter().flatten() {
            // The get that reaches this limit may pass it.
            let slack = if gauge.name == "get_bytes" { SLOT } else { 0 };
            assert!(
                gauge.used <= gauge.capacity.saturating_add(slack),
                "{gauge:?}"
            );
        }
    }
}

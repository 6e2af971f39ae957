//! The progress loop of an RC or DC interface.

use std::time::Duration;

use mlx5_abi::CqeOpcode;
use uct_api::transport::{Blocked, Finally, Turns, Waiters, passes};
use uct_api::{
    Armed, Capabilities, EpId, EpState, Error, Handler, Sender, SetupError, Snapshot, Wake,
};

use super::limits::WqeLimits;
use super::ops::{Ending, Op};
use super::receiver::Receiver;
use super::{Alarm, Packet, QueueConfig, Resources, SendQueue, delivery};
use crate::ring::{CompletionRing, Cqe, CqeRun, Inflater};
use crate::{Events, Port};

/// Messages, and runs of send completions, for one `progress` call.
pub(super) const BURST: usize = 64;
/// `progress` calls between looks at the clock. If all were idle, the device's events get a look
/// too: that takes a system call, but nothing else tells of a fatal error.
const POLLS_PER_TICK: u32 = 1 << 13;
const BUSY_EVENT_INTERVAL: Duration = Duration::from_secs(1);

/// The send half of an interface, with the policy of its transport.
pub trait Transport: Sender + Send {
    /// Whether the shortest messages come in the 32-byte form of a CQE. A DCT has only the other.
    const SCATTERS_32: bool = true;

    /// Whether a queue often has just one WQE in flight: see [`Transport::on_lone_send`].
    const HAS_LONE_SENDS: bool = false;

    /// What its endpoints share.
    fn resources(&mut self) -> &mut Resources;

    /// Every tag that may name a send queue.
    fn queue_tags(&self) -> std::ops::Range<u32>;

    /// The send queue with this tag.
    fn queue(&mut self, tag: u32) -> Option<(&mut SendQueue, &mut Resources)>;

    /// Sees to it that all that is in flight on a queue will be known to be complete.
    fn signal_tail(&mut self, tag: u32);

    /// The state of an open endpoint.
    fn state(&self, ep: EpId) -> Option<EpState>;

    /// The open endpoint at `index`, with its waiters.
    fn waiters(&mut self, index: u32) -> Option<(EpId, &mut Waiters, &mut Resources)>;

    /// A turn of a working endpoint is over, with the reason if its waiter goes again.
    fn on_turn_end(&mut self, _ep: EpId, _blocked: Option<Blocked>) {}

    /// Gets the first look at a successful send, and returns whether that was all there was to do.
    fn on_lone_send(&mut self, _cqe: Cqe<'_>) -> bool {
        false
    }

    /// Sends of one queue have completed, or one has failed. Nothing may be posted from here: the
    /// entries of the CQ are not free yet.
    fn on_send_completion(&mut self, run: CqeRun<'_>);

    /// A packet has flow-control bits. Returns whether it is also a message for the handler.
    fn on_flow_control(&mut self, packet: Packet<'_>) -> bool;

    /// The device has reported events.
    fn on_device_events(&mut self, events: Events);

    /// Runs the timers, now and then.
    fn tick(&mut self, alarm: &mut Alarm);

    /// Adds its endpoints, and what else only it knows.
    fn describe(&self, snapshot: &mut Snapshot);

    /// Does the work that needs no callback. It is called after [`Resources::attend`].
    fn maintain(&mut self, received: &CompletionRing) -> Upkeep;
}

/// What a transport has left to do after [`Transport::maintain`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Upkeep {
    /// Work that it could do at once.
    pub runnable: bool,
    /// Work that waits for a send completion.
    pub awaits_sends: bool,
    /// Work that waits for a device event.
    pub awaits_events: bool,
}

/// An interface: a transport's send half, and the queues that it is driven by.
// A pair of cache lines, which CPUs fetch together: a neighbour may be another thread's.
#[repr(align(128))]
pub struct Engine<T> {
    /// The send half. Its QPs are dropped before the buffers that they receive into.
    pub tx: T,
    rx: Receiver,
    send_cq: CompletionRing,
    /// One for each CQ that compresses. While there is any, every `progress` call attends.
    inflaters: Vec<Inflater>,
    polls_until_tick: u32,
    idle: bool,
    awaits_events: bool,
    /// When the device's events get a look, however busy the interface is.
    events_due: Duration,
}

impl<T: Transport> Engine<T> {
    /// Creates the shared queues, and from them the send half, whose WQEs have up to `max_address`
    /// bytes of address vector.
    ///
    /// # Safety
    /// This is the only source of [`Resources`], whose safe methods trust their caller. The
    /// transport and its [`Route`](super::Route) must keep each [`SendQueue`] with the resources
    /// that made it, give it only its own CQEs, use each [`Permit`](super::Permit) once and on the
    /// queue that had room for it, state the size of their address vectors truly, and drop their
    /// queues before the resources.
    pub unsafe fn new(
        port: Port,
        config: &QueueConfig,
        max_address: usize,
        make: impl FnOnce(Resources, Capabilities) -> Result<T, SetupError>,
    ) -> Result<Engine<T>, SetupError> {
        let is_dc = max_address != 0;
        config.validate(port.limits(), is_dc)?;
        let config = &config.fitted_to_packets(&port, is_dc)?;
        let mut resources = Resources::new(port, config, is_dc)?;
        // SAFETY: the queues are new, and only this engine polls them.
        let (rx, send_cq) = unsafe {
            (
                Receiver::new(&resources, config)?,
                CompletionRing::new(resources.send_cq.clone()),
            )
        };
        let cqs = [&resources.send_cq, &resources.recv_cq].into_iter();
        // SAFETY: as above; they run only between polls.
        let inflaters: Vec<_> = cqs.filter_map(|cq| unsafe { Inflater::new(cq) }).collect();
        resources.attention |= !inflaters.is_empty();
        let mut capabilities = resources
            .sizes
            .capabilities(&resources.port, config, max_address);
        if config.tag_matching {
            let max_inline = WqeLimits::new(max_address).am_short;
            resources.start_tags(config, is_dc, &mut capabilities, max_inline)?;
        }
        let tx = make(resources, capabilities)?;
        Ok(Engine {
            tx,
            rx,
            send_cq,
            inflaters,
            polls_until_tick: POLLS_PER_TICK,
            idle: true,
            awaits_events: false,
            events_due: Duration::ZERO,
        })
    }

    /// See [`Iface::progress`](uct_api::Iface::progress).
    #[inline(always)]
    pub fn progress(&mut self, handler: &mut impl Handler) -> usize {
        self.polls_until_tick -= 1;
        if passes(self.polls_until_tick != 0)
            && passes(!self.rx.cq.is_ready())
            && passes(!self.send_cq.is_ready())
            && passes(!self.tx.resources().needs_attention())
        {
            return 0;
        }
        self.work(handler)
    }

    #[inline(never)]
    fn work(&mut self, handler: &mut impl Handler) -> usize {
        if self.polls_until_tick == 0 {
            self.tick();
        }
        let mut count = 0;
        if self.rx.cq.is_ready() {
            self.idle = false;
            count += self.rx.poll(&mut self.tx, handler);
        }
        if self.send_cq.is_ready() {
            self.idle = false;
            count += self.poll_sends();
            let resources = self.tx.resources();
            if !resources.done.is_empty() && !resources.attention {
                delivery::completions(&mut self.tx, handler);
            }
        }
        if self.tx.resources().needs_attention() {
            count += self.attend(handler);
        }
        count
    }

    #[inline(always)]
    fn poll_sends(&mut self) -> usize {
        let mut count = 0;
        if T::HAS_LONE_SENDS {
            // SAFETY: the burst is ended just below, and nothing in between can panic.
            let mut burst = unsafe { self.send_cq.burst(BURST) };
            while burst.offer(CqeOpcode::REQ, 0, |cqe| self.tx.on_lone_send(cqe)) {}
            count = self.send_cq.end_burst();
        }
        while count < BURST
            && let Some(run) = self.send_cq.pop_run()
        {
            count += 1;
            self.tx.on_send_completion(run);
        }
        self.send_cq.publish();
        let resources = self.tx.resources();
        resources.arbiter.release();
        resources.attention |= resources.arbiter.runnable() != 0;
        count
    }

    #[cold]
    fn tick(&mut self) {
        self.polls_until_tick = POLLS_PER_TICK;
        self.awaits_events |= std::mem::replace(&mut self.idle, true);
        let resources = self.tx.resources();
        resources.attend();
        let now = resources.port.now();
        if now >= self.events_due {
            (self.awaits_events, self.events_due) = (true, now + BUSY_EVENT_INTERVAL);
        }
        self.tx.tick(&mut Alarm::new(now));
    }

    #[inline(never)]
    fn attend(&mut self, handler: &mut impl Handler) -> usize {
        let upkeep = self.maintain();
        let more = upkeep.runnable || upkeep.awaits_sends || upkeep.awaits_events;
        self.tx.resources().attention = more || !self.inflaters.is_empty();
        if !has_events(self.tx.resources()) {
            return usize::from(upkeep.runnable);
        }
        let tx = Finally(&mut self.tx, |tx: &mut T| {
            let resources = tx.resources();
            resources.attention |= has_events(resources);
        });
        let completed = match tx.0.resources().arbiter.has_starved() {
            true => delivery::completions_among_starved(tx.0, handler),
            false => delivery::completions(tx.0, handler),
        };
        completed
            + delivery::notices(tx.0, handler)
            + delivery::Pending::give_turns(tx.0, handler)
            + usize::from(upkeep.runnable)
    }

    fn maintain(&mut self) -> Upkeep {
        if self.awaits_events {
            let events = self.tx.resources().queues.take_events();
            if events.failure.is_some() {
                self.tx.resources().lose_tag_receives();
            }
            self.tx.on_device_events(events);
        }
        // After the events, so that the completions before a last WQE are all to be seen.
        let inflated = self
            .inflaters
            .iter_mut()
            .fold(false, |any, it| it.run() | any);
        advance_flushes(&mut self.tx);
        let upkeep = self.tx.maintain(&self.rx.cq);
        self.awaits_events = upkeep.awaits_events;
        ring_deferred(&mut self.tx);
        let resources = self.tx.resources();
        let flushed = resources.marked_queues == 0 && !resources.flushing.is_empty();
        Upkeep {
            runnable: upkeep.runnable || flushed || inflated,
            ..upkeep
        }
    }

    /// See [`Iface::arm`](uct_api::Iface::arm).
    pub fn arm(&mut self, wake: Wake) -> Result<Armed, SetupError> {
        self.tx.resources().queues.drain_cq_events()?;
        self.awaits_events = true;
        // Twice: timers can leave work to do, and that work can start timers.
        self.tick();
        let upkeep = self.maintain();
        let mut alarm = Alarm::new(self.tx.resources().port.now());
        self.tx.tick(&mut alarm);
        let timeout = alarm.timeout();
        let resources = self.tx.resources();
        if upkeep.runnable
            || has_events(resources)
            || self.rx.cq.is_ready()
            || self.send_cq.is_ready()
        {
            return Ok(Armed::Busy);
        }
        // Grants are not solicited, and neither waiters nor a peer may wait for ours to wake us.
        let solicited_only =
            wake == Wake::Solicited && !upkeep.awaits_sends && resources.arbiter.gauge().used == 0;
        self.rx.cq.arm(solicited_only);
        self.send_cq.arm(solicited_only);
        Ok(Armed::Sleep { timeout })
    }

    /// See [`Iface::snapshot`](uct_api::Iface::snapshot).
    pub fn snapshot(&self, resources: &Resources) -> Snapshot {
        let mut snapshot = Snapshot::default();
        snapshot.counters = resources.counters;
        snapshot.counters.am_received = self.rx.delivered();
        snapshot.gauges = resources.gauges();
        snapshot.gauges.push(self.rx.pool.gauge());
        snapshot.gauges.extend(resources.tag_gauges());
        self.tx.describe(&mut snapshot);
        snapshot
    }
}

fn has_events(resources: &Resources) -> bool {
    !resources.done.is_empty() || !resources.notices.is_empty() || resources.arbiter.runnable() != 0
}

#[inline]
fn ring_deferred<T: Transport>(tx: &mut T) {
    while let Some(tag) = tx.resources().doorbell.next_deferred() {
        if let Some((queue, resources)) = tx.queue(tag) {
            resources.doorbell.ring_deferred(&mut queue.ring);
        } else {
            tx.resources().ring_tag_commands(tag);
        }
    }
}

/// [`Batching::end_batch`](uct_api::transport::Batching::end_batch).
#[inline]
pub fn end_batch<T: Transport>(tx: &mut T) {
    tx.resources().doorbell.end_batch();
    ring_deferred(tx);
}

/// [`Sender::flush_all`].
pub fn flush_all<T: Transport>(tx: &mut T, token: u64) -> Result<(), Error> {
    let resources = tx.resources();
    resources.admit_flush()?;
    resources
        .ops
        .add(&mut resources.flush_next, Op::new(Ending::Notify, token));
    resources.attend();
    advance_flushes(tx);
    Ok(())
}

/// Interface flushes go in rounds. A round marks each busy queue, and ends when all marks are passed.
fn advance_flushes<T: Transport>(tx: &mut T) {
    while tx.resources().marked_queues == 0 {
        let resources = tx.resources();
        let Resources {
            ops,
            flushing,
            done,
            ..
        } = resources;
        ops.move_while(flushing, done, |_| true);
        if resources.flush_next.is_empty() {
            return;
        }
        resources.flushing = std::mem::take(&mut resources.flush_next);
        for tag in tx.queue_tags() {
            if tx
                .queue(tag)
                .is_some_and(|(queue, resources)| queue.mark_for_flush(resources))
            {
                tx.signal_tail(tag);
            }
        }
    }
}

/// Implements the traits of an interface for a tuple around an [`Engine`], whose transport has its
/// [`Resources`] at the given path of fields.
#[doc(hidden)]
#[macro_export]
macro_rules! reliable_iface {
    ($iface:ident, $($field:ident).+) => {
        uct_api::transport::forward_sender!($iface, 0.tx);

        impl uct_api::Iface for $iface {
            #[inline(always)]
            fn progress(&mut self, handler: &mut impl uct_api::Handler) -> usize {
                self.0.progress(handler)
            }

            fn event_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.0.tx.$($field).+.queues.event_fd()
            }

            fn arm(&mut self, wake: uct_api::Wake) -> Result<uct_api::Armed, uct_api::SetupError> {
                self.0.arm(wake)
            }

            fn snapshot(&self) -> uct_api::Snapshot {
                self.0.snapshot(&self.0.tx.$($field).+)
            }
        }

        impl std::fmt::Debug for $iface {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let device = &uct_api::Sender::capabilities(self).device;
                f.debug_tuple(stringify!($iface)).field(device).finish()
            }
        }
    };
}

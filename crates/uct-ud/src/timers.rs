//! The timers of the endpoints that have packets in flight. Idle endpoints have none.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::protocol::{Nanos, Psn};

/// `progress` calls between looks at the clock while no timer runs.
pub(crate) const IDLE_POLLS: i32 = 1 << 13;
/// The most calls between looks while one does.
const BUSY_POLLS: i32 = 64;
/// The time to aim for between looks, if that is fewer calls.
const LONGEST_GAP: Nanos = 8_000_000;

/// An endpoint's part of its timer.
#[derive(Debug, Default)]
pub(crate) struct Timer {
    /// The low bits of its deadline, which tell its heap entry from those it has outrun.
    deadline: u32,
    running: bool,
    starting: bool,
}

impl Timer {
    #[inline]
    pub(crate) fn is_set(&self) -> bool {
        self.running | self.starting
    }
}

/// A request for an acknowledgement that is being timed.
#[derive(Clone, Copy)]
pub(crate) struct Stopwatch {
    pub(crate) ep: u32,
    pub(crate) psn: Psn,
    pub(crate) started: Nanos,
}

/// Sending never reads the clock to start a timer: it starts at the next tick.
pub(crate) struct Timers {
    /// `progress` calls until the next tick.
    countdown: i32,
    /// Calls between the last tick and the next.
    period: i32,
    busy_period: i32,
    last_tick: Nanos,
    starting: Vec<u32>,
    heap: BinaryHeap<Reverse<(Nanos, u32)>>,
    pub(crate) stopwatch: Option<Stopwatch>,
    /// No round trip has been timed since the last tick.
    pub(crate) may_measure: bool,
}

/// Deadlines are compared in units of about a microsecond, which wrap after more than an hour.
fn short(time: Nanos) -> u32 {
    (time >> 10) as u32
}

impl Timers {
    pub(crate) fn new(now: Nanos) -> Timers {
        Timers {
            countdown: IDLE_POLLS,
            period: IDLE_POLLS,
            busy_period: 1,
            last_tick: now,
            starting: Vec::new(),
            heap: BinaryHeap::new(),
            stopwatch: None,
            may_measure: true,
        }
    }

    /// Counts a `progress` call, and returns whether a tick is due.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> bool {
        self.countdown = self.countdown.wrapping_sub(1);
        self.is_due()
    }

    #[inline(always)]
    pub(crate) fn is_due(&self) -> bool {
        self.countdown <= 0
    }

    /// Has the next tick start the timer of endpoint `ep`, or start it anew.
    #[inline]
    pub(crate) fn start(&mut self, ep: u32, timer: &mut Timer) {
        if !std::mem::replace(&mut timer.starting, true) {
            self.starting.push(ep);
            let skipped = (self.countdown - self.busy_period).max(0);
            self.countdown -= skipped;
            self.period -= skipped;
        }
    }

    /// Begins a tick. Returns how many `progress` calls there were since the last.
    pub(crate) fn begin_tick(&mut self, now: Nanos) -> i32 {
        let polls = self.period - self.countdown;
        if polls > 0 {
            let each = now.saturating_sub(self.last_tick) / polls as Nanos;
            let affordable = (LONGEST_GAP / each.max(1)).clamp(1, BUSY_POLLS as Nanos) as i32;
            self.busy_period = affordable.min(2 * self.busy_period);
        }
        self.last_tick = now;
        (self.countdown, self.period) = (self.busy_period, self.busy_period);
        polls
    }

    pub(crate) fn end_tick(&mut self) {
        if self.heap.is_empty() && self.starting.is_empty() {
            (self.countdown, self.period) = (IDLE_POLLS, IDLE_POLLS);
        }
    }

    /// An endpoint to pass to [`Timers::set`] or [`Timers::stop`].
    pub(crate) fn next_starting(&mut self) -> Option<u32> {
        self.starting.pop()
    }

    pub(crate) fn set(&mut self, ep: u32, timer: &mut Timer, deadline: Nanos) {
        (timer.running, timer.starting, timer.deadline) = (true, false, short(deadline));
        self.heap.push(Reverse((deadline, ep)));
    }

    pub(crate) fn stop(timer: &mut Timer) {
        (timer.running, timer.starting) = (false, false);
    }

    /// The earliest entry, which may be one that its endpoint has outrun.
    pub(crate) fn first(&self) -> Option<(Nanos, u32)> {
        self.heap.peek().map(|&Reverse(entry)| entry)
    }

    pub(crate) fn remove_first(&mut self) {
        self.heap.pop();
    }

    /// Whether an entry with `deadline` is the one that `timer` waits for.
    pub(crate) fn is_current(timer: &Timer, deadline: Nanos) -> bool {
        timer.running && timer.deadline == short(deadline)
    }

    /// Every endpoint with packets in flight, some more than once, and some others.
    pub(crate) fn endpoints(&self) -> impl Iterator<Item = u32> {
        let running = self.heap.iter().map(|&Reverse((_, ep))| ep);
        running.chain(self.starting.iter().copied())
    }
}

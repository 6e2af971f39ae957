//! When to ask a silent peer again, and when to give up.

use std::time::Duration;

use fastrand::Rng;

/// A time on the device's clock, or a length of time.
pub(crate) type Nanos = u64;

const MILLISECOND: Nanos = 1_000_000;
/// The timeout until a round trip has been measured.
const FIRST_TIMEOUT: Nanos = MILLISECOND;
/// The most that slow round trips make of it: UCX's fixed tick.
const LONGEST_TIMEOUT: Nanos = 10 * MILLISECOND;
const LONGEST_BACKOFF: Nanos = 1000 * MILLISECOND;
/// The range of the delay before asking about packets that did not ask themselves. Until then the
/// acknowledgement may come for free, on a reply or for a later packet.
const SHORTEST_TAIL: Nanos = MILLISECOND;
const LONGEST_TAIL: Nanos = 20 * MILLISECOND;
/// A peer gets this many tries however long our own application was away.
const FEWEST_TRIES: u8 = 3;

/// The timeouts of an interface, from its measured round trips (RFC 6298).
#[derive(Clone, Debug)]
pub(crate) struct Timing {
    /// The mean round trip and its mean deviation.
    measured: Option<(Nanos, Nanos)>,
    timeout: Nanos,
    tail: Nanos,
    shortest: Nanos,
    patience: Nanos,
    random: Rng,
}

impl Timing {
    /// `seed` should differ between interfaces.
    pub(crate) fn new(min_timeout: Duration, peer_timeout: Duration, seed: u64) -> Timing {
        let shortest = min_timeout.as_nanos() as Nanos;
        Timing {
            measured: None,
            timeout: FIRST_TIMEOUT.max(shortest),
            tail: SHORTEST_TAIL,
            shortest,
            patience: peer_timeout.as_nanos() as Nanos,
            random: Rng::with_seed(seed),
        }
    }

    pub(crate) fn round_trip(&self) -> Option<Duration> {
        self.measured.map(|(mean, _)| Duration::from_nanos(mean))
    }

    pub(crate) fn peer_timeout(&self) -> Duration {
        Duration::from_nanos(self.patience)
    }

    pub(crate) fn on_round_trip(&mut self, sample: Nanos) {
        let sample = sample.min(LONGEST_TIMEOUT);
        let (mean, deviation) = match self.measured {
            None => (sample, sample / 2),
            Some((mean, deviation)) => (
                (7 * mean + sample) / 8,
                (3 * deviation + mean.abs_diff(sample)) / 4,
            ),
        };
        self.measured = Some((mean, deviation));
        self.set_timeout(mean + 4 * deviation);
    }

    /// The round trip being measured outlasted the timeout. Its answer would be ambiguous, so wait
    /// longer until one is measured.
    pub(crate) fn on_overrun(&mut self) {
        self.set_timeout(2 * self.timeout);
    }

    /// Packets that did not ask are being asked about. On a sound fabric that is wasted.
    pub(crate) fn on_tail_probe(&mut self) {
        self.tail = (self.tail + self.tail / 16).min(LONGEST_TAIL);
    }

    pub(crate) fn on_loss(&mut self) {
        self.tail = SHORTEST_TAIL;
    }

    fn set_timeout(&mut self, timeout: Nanos) {
        self.timeout = timeout.min(LONGEST_TIMEOUT).max(self.shortest);
    }
}

/// What to do when an endpoint's timer runs out with packets in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expiry {
    /// The peer has acknowledged more meanwhile.
    Wait,
    TryAgain,
    GiveUp,
}

/// How long one peer has been silent.
#[derive(Clone, Debug, Default)]
pub(crate) struct Retry {
    /// When the silence was first noticed, in wrapping milliseconds.
    since: u32,
    tries: u8,
    advanced: bool,
    alive: bool,
    last_try: bool,
}

impl Retry {
    /// The peer has acknowledged more. Returns whether the timer had backed off, and so should be
    /// started again.
    #[inline]
    pub(crate) fn on_advance(&mut self) -> bool {
        (self.advanced, self.last_try) = (true, false);
        std::mem::take(&mut self.tries) > 1
    }

    /// The peer has answered that it can take nothing more for now.
    pub(crate) fn on_busy(&mut self) {
        (self.alive, self.last_try) = (true, false);
    }

    pub(crate) fn tries(&self) -> u8 {
        self.tries
    }

    /// The timer starts. Returns its delay.
    pub(crate) fn start(&mut self, awaits_answer: bool, timing: &mut Timing) -> Nanos {
        self.advanced = false;
        let delay = self.delay(awaits_answer, timing);
        // Senders that overflowed one receiver together would otherwise do so at every try.
        let spread = if self.tries > 1 { delay / 2 } else { 0 };
        delay + timing.random.u64(..=spread)
    }

    fn delay(&self, awaits_answer: bool, timing: &Timing) -> Nanos {
        let first = match awaits_answer {
            true => timing.timeout,
            false => timing.timeout.max(timing.tail),
        };
        let longest = LONGEST_BACKOFF.max(first).min(timing.patience / 16);
        let doublings = self.tries.saturating_sub(1).min(24);
        (first << doublings).min(longest)
    }

    pub(crate) fn on_expiry(&mut self, now: Nanos, timing: &Timing) -> Expiry {
        if self.advanced {
            return Expiry::Wait;
        }
        if self.last_try {
            return Expiry::GiveUp;
        }
        let now = (now / MILLISECOND) as u32;
        if std::mem::take(&mut self.alive) || self.tries == 0 {
            self.since = now;
        }
        self.tries = self.tries.saturating_add(1);
        // Less the millisecond that rounding may have added.
        let silence = Nanos::from(now.wrapping_sub(self.since).saturating_sub(1)) * MILLISECOND;
        self.last_try =
            self.tries >= FEWEST_TRIES && silence + self.delay(true, timing) >= timing.patience;
        Expiry::TryAgain
    }
}

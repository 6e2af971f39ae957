//! When `progress` looks at the clock, the sockets and the idle interfaces, which is too slow to do
//! on every call.

use std::time::Duration;

/// `progress` calls between ticks.
const POLLS_PER_TICK: u32 = 1024;
/// The same, while a connection is being made.
const POLLS_PER_BUSY_TICK: u32 = 16;
/// A worker whose ticks are further apart is polled seldom, and ticks on every call.
const LATE: Duration = Duration::from_millis(100);

pub(crate) struct Ticker {
    countdown: u32,
    period: u32,
    last: Duration,
}

impl Ticker {
    pub(crate) fn new() -> Ticker {
        Ticker {
            countdown: 1,
            period: 1,
            last: Duration::ZERO,
        }
    }

    /// Counts a call, and returns whether it is to tick.
    #[inline(always)]
    pub(crate) fn is_due(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown == 0
    }

    pub(crate) fn tick_next(&mut self) {
        self.countdown = 1;
    }

    pub(crate) fn restart(&mut self, now: Duration, is_busy: bool) {
        let is_late = now.saturating_sub(std::mem::replace(&mut self.last, now)) > LATE;
        let most = match (is_late, is_busy) {
            (true, _) => 1,
            (false, true) => POLLS_PER_BUSY_TICK,
            (false, false) => POLLS_PER_TICK,
        };
        self.period = most.min(2 * self.period);
        self.countdown = self.period;
    }
}

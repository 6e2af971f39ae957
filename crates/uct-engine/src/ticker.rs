//! When `progress` looks at the clock.
//!
//! Reading the clock costs more than an empty `progress` call does, so only one call in many is a
//! *tick*, which reads it. How many follows the pace of the calls: an application that spins gets
//! few ticks for its calls, and one that calls a few times a second gets a tick each time.

use std::time::Duration;

/// The most calls between ticks, and the time to aim for if that is fewer calls.
struct Spacing {
    calls: u32,
    time: Duration,
}

const WITH_TIMERS: Spacing = Spacing {
    calls: 64,
    time: Duration::from_millis(8),
};
/// Only device events are left to notice.
const WITHOUT_TIMERS: Spacing = Spacing {
    calls: 2048,
    time: Duration::from_millis(250),
};

/// Counts `progress` calls down to the next tick.
pub(crate) struct Ticker {
    /// The calls left before the next tick's. That makes it negative, which one instruction shows.
    countdown: i32,
    /// The calls from the last tick to the next.
    period: i32,
    /// The periods that suit the present pace, with timers running and without.
    periods: [i32; 2],
    has_timers: bool,
    last_tick: Duration,
}

impl Ticker {
    pub(crate) fn new(now: Duration) -> Ticker {
        Ticker {
            countdown: 0,
            period: 1,
            periods: [1; 2],
            has_timers: false,
            last_tick: now,
        }
    }

    /// Counts a call, and returns whether a tick is due.
    #[inline(always)]
    pub(crate) fn count(&mut self) -> bool {
        self.countdown = self.countdown.wrapping_sub(1);
        self.is_due()
    }

    #[inline(always)]
    pub(crate) fn is_due(&self) -> bool {
        self.countdown < 0
    }

    /// Brings the next tick forward to where it would be with timers running.
    #[inline]
    pub(crate) fn start_timer(&mut self) {
        let skipped = (self.countdown + 1 - self.periods[0]).max(0);
        self.countdown -= skipped;
        self.period -= skipped;
        self.has_timers = true;
    }

    /// Makes the next call a tick.
    pub(crate) fn expire(&mut self) {
        self.period -= std::mem::take(&mut self.countdown);
    }

    pub(crate) fn set_has_timers(&mut self, has_timers: bool) {
        self.has_timers = false;
        if has_timers {
            self.start_timer();
        }
    }

    /// Starts the count to the next tick, and returns the calls since the last.
    pub(crate) fn tick(&mut self, now: Duration) -> u32 {
        let calls = self.period.saturating_sub(self.countdown + 1).max(1) as u32;
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_tick, now));
        let each = (elapsed.as_nanos() as u64 / u64::from(calls)).max(1);
        for (period, spacing) in self.periods.iter_mut().zip([WITH_TIMERS, WITHOUT_TIMERS]) {
            let affordable = (spacing.time.as_nanos() as u64 / each).clamp(1, spacing.calls.into());
            // One quick run of calls says little about the next.
            *period = (affordable as i32).min(2 * *period);
        }
        self.period = self.periods[usize::from(!self.has_timers)];
        self.countdown = self.period - 1;
        calls
    }
}

/// Tests deadlines against one reading of the clock, and keeps the first of those to come.
pub struct Deadlines {
    now: Duration,
    next: Option<Duration>,
}

impl Deadlines {
    /// None so far.
    pub fn new(now: Duration) -> Deadlines {
        Deadlines { now, next: None }
    }

    /// The time of the tests.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// The time `delay` from now.
    pub fn after(&self, delay: Duration) -> Duration {
        self.now.saturating_add(delay)
    }

    /// Whether `deadline` has come. If not, a sleeping interface wakes for it.
    pub fn is_due(&mut self, deadline: Duration) -> bool {
        if deadline > self.now {
            self.next = Some(self.next.map_or(deadline, |next| next.min(deadline)));
        }
        deadline <= self.now
    }

    /// The first deadline that had not come.
    pub fn next(&self) -> Option<Duration> {
        self.next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes calls `gap` apart, and returns the most that there were between the last few ticks.
    fn settled_period(ticker: &mut Ticker, now: &mut Duration, gap: Duration) -> u32 {
        let mut periods = Vec::new();
        while periods.len() < 20 {
            *now += gap;
            periods.extend(ticker.count().then(|| ticker.tick(*now)));
        }
        periods[16..].iter().copied().fold(0, u32::max)
    }

    #[test]
    fn ticks_follow_the_pace_of_the_calls() {
        let (mut ticker, mut now) = (Ticker::new(Duration::ZERO), Duration::ZERO);
        let (spinning, rarely) = (Duration::from_nanos(20), Duration::from_millis(50));
        assert_eq!(settled_period(&mut ticker, &mut now, spinning), 2048);
        assert_eq!(settled_period(&mut ticker, &mut now, rarely), 5);
        ticker.start_timer();
        assert_eq!(settled_period(&mut ticker, &mut now, rarely), 1);
        assert_eq!(settled_period(&mut ticker, &mut now, spinning), 64);
    }

    #[test]
    fn a_new_timer_does_not_wait_for_the_end_of_a_long_period() {
        let (mut ticker, mut now) = (Ticker::new(Duration::ZERO), Duration::ZERO);
        settled_period(&mut ticker, &mut now, Duration::ZERO);
        ticker.start_timer();
        assert_eq!((1..).find(|_| ticker.count()), Some(64));
    }
}

//! When an idle NIC thread next looks for doorbells.
//!
//! A doorbell is a plain store, which wakes nobody. The thread often shares a CPU with the
//! application that will ring it, so it must get out of the way between looks.

use std::time::{Duration, Instant};

/// Long enough for an application that shares the CPU to answer what it was just given. In a virtual
/// machine, setting the timer and switching twice can use up half of it.
pub const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// A doorbell after a pause waits for at most this fraction of the pause.
const PAUSE_PER_NAP: u32 = 4;
/// For this long after work the thread yields, which needs no timer.
const YIELDING: Duration = Duration::from_micros(50);
/// A longer yield went to a program that polls without yielding. Only a timer gets the CPU back
/// from it promptly.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// How long to do without yields after a slow one, which may have cost a few milliseconds.
const WITHOUT_YIELDS: Duration = Duration::from_millis(200);

pub struct Pace {
    last_work: Instant,
    yields_from: Instant,
}

impl Pace {
    pub fn new(now: Instant) -> Pace {
        Pace {
            last_work: now,
            yields_from: now,
        }
    }

    pub fn worked(&mut self, now: Instant) {
        self.last_work = now;
    }

    pub fn should_yield(&self, now: Instant) -> bool {
        now >= self.yields_from && now - self.last_work < YIELDING
    }

    pub fn yielded(&mut self, from: Instant, until: Instant) {
        if until - from > SLOW_YIELD {
            self.yields_from = until + WITHOUT_YIELDS;
        }
    }

    pub fn nap(&self, now: Instant) -> Duration {
        ((now - self.last_work) / PAUSE_PER_NAP).clamp(SHORTEST_NAP, LONGEST_NAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_thread_stops_yielding_and_naps_for_longer() {
        let start = Instant::now();
        let pace = Pace::new(start);
        assert!(pace.should_yield(start));
        assert!(!pace.should_yield(start + YIELDING));
        assert_eq!(pace.nap(start + YIELDING), SHORTEST_NAP);
        assert_eq!(pace.nap(start + Duration::from_secs(1)), LONGEST_NAP);
    }

    #[test]
    fn only_a_slow_yield_suspends_yielding() {
        let start = Instant::now();
        let mut pace = Pace::new(start);
        let yields_after_work = |pace: &mut Pace, now| {
            pace.worked(now);
            pace.should_yield(now)
        };
        pace.yielded(start, start + SLOW_YIELD);
        assert!(yields_after_work(&mut pace, start + SLOW_YIELD));

        let late = start + 4 * SLOW_YIELD;
        pace.yielded(start + SLOW_YIELD, late);
        assert!(!yields_after_work(&mut pace, late + WITHOUT_YIELDS / 2));
        assert!(yields_after_work(&mut pace, late + WITHOUT_YIELDS));
    }
}

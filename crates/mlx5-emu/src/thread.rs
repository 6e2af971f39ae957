//! The parts of a thread that steps adapters on the real clock.
//!
//! A doorbell is a plain store, which wakes nobody, so the thread has to keep looking. It often shares
//! a CPU with the program that will ring, so it must get out of the way between looks ([`Pace`]), and
//! let that program's control calls in ([`ControlLock`]).

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, ptr};

/// Long enough for an application that shares the CPU to answer what it was just given. In a virtual
/// machine, setting the timer and switching twice can use up half of it.
pub const SHORTEST_NAP: Duration = Duration::from_micros(20);
/// A doorbell after a pause waits for at most this fraction of the pause.
const PAUSE_PER_NAP: u32 = 4;
/// A longer yield went to a program that polls without yielding. Only a timer gets the CPU back
/// from it promptly.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// How long to do without yields after a slow one, which may have cost a few milliseconds.
const WITHOUT_YIELDS: Duration = Duration::from_millis(200);

/// Decides whether an idle thread yields or naps, and for how long.
pub struct Pace {
    yielding: Duration,
    longest_nap: Duration,
    last_work: Instant,
    yields_from: Instant,
}

impl Pace {
    /// The thread yields for `yielding` after its last work, which needs no timer. Then it takes
    /// growing naps of up to `longest_nap`.
    pub fn new(now: Instant, yielding: Duration, longest_nap: Duration) -> Pace {
        Pace {
            yielding,
            longest_nap,
            last_work: now,
            yields_from: now,
        }
    }

    /// Notes that the thread found work.
    pub fn worked(&mut self, now: Instant) {
        self.last_work = now;
    }

    /// Whether to yield in place of a nap.
    pub fn should_yield(&self, now: Instant) -> bool {
        now >= self.yields_from && now - self.last_work < self.yielding
    }

    /// Notes how long a yield took. Only a thread whose naps end promptly should call this.
    pub fn yielded(&mut self, from: Instant, until: Instant) {
        if until - from > SLOW_YIELD {
            self.yields_from = until + WITHOUT_YIELDS;
        }
    }

    /// How long to nap.
    pub fn nap(&self, now: Instant) -> Duration {
        ((now - self.last_work) / PAUSE_PER_NAP)
            .min(self.longest_nap)
            .max(SHORTEST_NAP)
    }
}

/// A mutex that tells the thread when a control call is waiting. A busy thread would otherwise take
/// the lock again before the caller woke.
pub struct ControlLock<T> {
    value: Mutex<T>,
    waiting: AtomicUsize,
}

impl<T> ControlLock<T> {
    /// An unlocked mutex.
    pub fn new(value: T) -> Self {
        Self {
            value: Mutex::new(value),
            waiting: AtomicUsize::new(0),
        }
    }

    /// Locks it to step the adapter. Poison is ignored: after a panic, calls must still be able to
    /// report the failure and destroy objects.
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.value.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks it ahead of the thread.
    pub fn lock_for_call(&self) -> MutexGuard<'_, T> {
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let value = self.lock();
        self.waiting.fetch_sub(1, Ordering::Relaxed);
        value
    }

    /// Whether the thread should leave the lock to a control call.
    pub fn has_waiting_call(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }
}

/// Starts the thread with signals blocked, so that the program's own threads still get them all.
pub fn spawn(run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let (mut blocked, mut previous) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read, and outlives the calls.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // A fault in DMA belongs to the program: let its handler print the backtrace.
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGSEGV);
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), previous.as_mut_ptr());
    }
    let thread = Builder::new().name("mlx5-emu".into()).spawn(run);
    // SAFETY: the call above cannot fail with these arguments, so it filled `previous`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), ptr::null_mut()) };
    thread
}

#[cfg(test)]
mod tests {
    use super::*;

    const YIELDING: Duration = Duration::from_micros(50);
    const LONGEST_NAP: Duration = Duration::from_millis(2);

    #[test]
    fn an_idle_thread_stops_yielding_and_naps_for_longer() {
        let start = Instant::now();
        let pace = Pace::new(start, YIELDING, LONGEST_NAP);
        assert!(pace.should_yield(start));
        assert!(!pace.should_yield(start + YIELDING));
        assert_eq!(pace.nap(start + YIELDING), SHORTEST_NAP);
        assert_eq!(pace.nap(start + Duration::from_secs(1)), LONGEST_NAP);
    }

    #[test]
    fn only_a_slow_yield_suspends_yielding() {
        let start = Instant::now();
        let mut pace = Pace::new(start, YIELDING, LONGEST_NAP);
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

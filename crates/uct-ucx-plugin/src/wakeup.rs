//! The descriptor that UCX sleeps on.
//!
//! `uct_iface_event_arm` returns no timeout, but the library has timers. So the descriptor is an
//! epoll set of the library's descriptor and a timerfd.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

pub struct Wakeup {
    epoll: OwnedFd,
    timer: OwnedFd,
    timer_is_set: Cell<bool>,
    is_armed: Cell<bool>,
}

impl Wakeup {
    pub fn new(events: BorrowedFd) -> io::Result<Wakeup> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        Ok(Wakeup {
            epoll: uct_support::epoll_set([events, timer.as_fd()])?,
            timer,
            timer_is_set: false.into(),
            is_armed: false.into(),
        })
    }

    pub fn fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// The caller may now sleep, for at most `timeout`.
    pub fn arm(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.is_armed.set(true);
        self.wake_after(timeout)
    }

    /// Wakes a sleeper for work that no event will announce. UCP does not poll an interface that none of its
    /// protocols has chosen, yet it connects, flushes and closes endpoints there.
    pub fn signal(&self) {
        if self.is_armed.take() {
            // It cannot fail for a timer of ours and a valid time.
            let _ = self.wake_after(Some(Duration::ZERO));
        }
    }

    /// Replaces the timer, and forgets that it may have expired.
    fn wake_after(&self, delay: Option<Duration>) -> io::Result<()> {
        if self.timer_is_set.replace(delay.is_some()) || delay.is_some() {
            // Zero stops the timer.
            let delay = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1)));
            let once = Itimerspec {
                it_interval: Timespec::default(),
                it_value: delay.try_into().map_err(io::Error::other)?,
            };
            time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn an_event_or_the_timer_makes_it_readable() {
        let (events, mut writer) = io::pipe().unwrap();
        let wakeup = Wakeup::new(events.as_fd()).unwrap();
        let wakes_within = |tv_sec| {
            let mut watched = [PollFd::new(&wakeup.epoll, PollFlags::IN)];
            poll(&mut watched, Some(&Timespec { tv_sec, tv_nsec: 0 })) == Ok(1)
        };
        wakeup.wake_after(Some(Duration::ZERO)).unwrap();
        assert!(wakes_within(60));
        wakeup.wake_after(None).unwrap();
        assert!(!wakes_within(0));
        wakeup.arm(None).unwrap();
        wakeup.signal();
        assert!(wakes_within(60));
        wakeup.arm(None).unwrap();
        assert!(!wakes_within(0));
        writer.write_all(&[1]).unwrap();
        assert!(wakes_within(0));
    }
}

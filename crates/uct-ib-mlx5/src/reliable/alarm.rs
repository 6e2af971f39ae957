//! The first of a transport's deadlines.

#![forbid(unsafe_code)]

use std::time::Duration;

/// Tests deadlines, and keeps the first of those to come.
pub struct Alarm {
    now: Duration,
    next: Option<Duration>,
}

impl Alarm {
    pub(super) fn new(now: Duration) -> Alarm {
        Alarm { now, next: None }
    }

    /// The time of the tests.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// Whether `deadline` has come. If not, a sleeping interface wakes for it.
    pub fn is_due(&mut self, deadline: Duration) -> bool {
        if deadline > self.now {
            self.next = Some(self.next.map_or(deadline, |next| next.min(deadline)));
        }
        deadline <= self.now
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        self.next.map(|next| next - self.now)
    }
}

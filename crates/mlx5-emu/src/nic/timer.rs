//! Time inside the adapter, which is counted in nanoseconds.

#![forbid(unsafe_code)]

use std::time::Duration;

pub(super) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// How often the adapter must look at a record before its doorbell can be overdue, so that a process
/// that was stopped between its two stores gets to run again.
const MIN_LOOKS: u32 = 8;

/// Times the wait from a change of a doorbell record to the UAR write that must follow it.
#[derive(Clone, Copy, Default)]
pub(super) struct DoorbellTimer {
    since: u64,
    looks: u32,
    reported: bool,
}

impl DoorbellTimer {
    /// Returns true, once only, if the wait has outlasted `grace` or no doorbell can come (`is_final`).
    pub fn look(&mut self, is_final: bool, now: u64, grace: u64) -> bool {
        if self.looks == 0 {
            self.since = now;
        }
        self.looks = self.looks.saturating_add(1);
        let overdue = is_final || grace == 0 || self.looks > MIN_LOOKS && now - self.since > grace;
        overdue && !std::mem::replace(&mut self.reported, true)
    }
}

//! Noticing that a send queue has stopped moving.

#![forbid(unsafe_code)]

use std::time::Duration;

use uct_engine::Deadlines;

/// Times how long the oldest WQE of a queue has been the oldest. A peer without receive buffers
/// makes the adapter retry for ever, so nothing else ends such a wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StallTimer(Option<(u16, Duration)>);

impl StallTimer {
    /// Whether the queue has had this `completed` position at each call for `timeout`.
    pub fn is_due(&mut self, completed: u16, timeout: Duration, deadlines: &mut Deadlines) -> bool {
        self.0.take_if(|(position, _)| *position != completed);
        let (_, since) = *self.0.get_or_insert((completed, deadlines.now()));
        deadlines.is_due(since.saturating_add(timeout))
    }

    /// Forgets the time so far.
    pub fn stop(&mut self) {
        self.0 = None;
    }
}

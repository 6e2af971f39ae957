//! The retry budget of RC and DC.

use std::time::Duration;

use uct_api::SetupError;

use crate::addr::AckTimeout;
use crate::driver::QpChange;

/// How long the adapter keeps trying before it fails an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetryConfig {
    /// The wait for an acknowledgement, rounded to 4.096 µs times a power of two.
    pub timeout: Duration,
    /// Resends after such a wait, up to 7.
    pub retries: u8,
    /// The pause asked of a sender when there is no receive buffer, from 10 µs to 655 ms.
    pub rnr_timeout: Duration,
    /// Resends after such a pause, up to 7, which means for ever.
    pub rnr_retries: u8,
}

impl Default for RetryConfig {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(1),
            retries: 7,
            rnr_timeout: Duration::from_millis(1),
            rnr_retries: 7,
        }
    }
}

impl RetryConfig {
    /// Checks that the counts fit the adapter's three bits.
    pub(super) fn validate(&self) -> Result<(), SetupError> {
        SetupError::check_setting("retries", self.retries.into(), 0..=7)?;
        SetupError::check_setting("rnr_retries", self.rnr_retries.into(), 0..=7)
    }

    /// The attributes of the transition to RTS.
    pub(super) fn sender(&self, max_rd_atomic: u8) -> QpChange {
        QpChange {
            sq_psn: Some(0),
            timeout: Some(AckTimeout::nearest(self.timeout).code()),
            retry_count: Some(self.retries),
            rnr_retry: Some(self.rnr_retries),
            max_rd_atomic: Some(max_rd_atomic),
            ..QpChange::default()
        }
    }
}

//! Failures of control calls that a test asks for.

#![forbid(unsafe_code)]

use crate::{Error, Result};

/// A call by which software stops a queue or takes memory back from the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Teardown {
    DestroyQp,
    DestroyDct,
    DestroyCq,
    DestroySrq,
    DestroyKey,
    DestroyUmem,
    /// Moving a QP to the error state.
    QpToError,
    /// Moving a QP to the reset state.
    QpToReset,
}

impl Teardown {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::DestroyQp,
        Self::DestroyDct,
        Self::DestroyCq,
        Self::DestroySrq,
        Self::DestroyKey,
        Self::DestroyUmem,
        Self::QpToError,
        Self::QpToReset,
    ];
}

/// Decides which control calls fail.
#[derive(Default)]
pub(super) struct CallFaults {
    /// How many calls that create or modify pass before one fails.
    successes_left: Option<u32>,
    fail_all: bool,
    /// How many more teardown calls of each kind fail.
    teardown_failures: [u32; Teardown::ALL.len()],
}

impl CallFaults {
    pub fn fail_after(&mut self, successes: Option<u32>) -> Option<u32> {
        std::mem::replace(&mut self.successes_left, successes)
    }

    pub fn fail_all(&mut self, fail: bool) {
        self.fail_all = fail;
    }

    pub fn fail_teardown(&mut self, call: Teardown, times: u32) -> u32 {
        std::mem::replace(&mut self.teardown_failures[call as usize], times)
    }

    /// Counts a call that creates or modifies.
    pub fn check_call(&mut self) -> Result<()> {
        let fails = self.successes_left == Some(0) || self.fail_all;
        self.successes_left = self.successes_left.and_then(|calls| calls.checked_sub(1));
        if fails { Err(Error::Injected) } else { Ok(()) }
    }

    pub fn check_teardown(&mut self, call: Teardown) -> Result<()> {
        let left = &mut self.teardown_failures[call as usize];
        if *left == 0 {
            return Ok(());
        }
        *left -= u32::from(*left != u32::MAX);
        Err(Error::Injected)
    }
}

//! Failures of control calls and of queues that a test asks for.

#![forbid(unsafe_code)]

use super::{Health, Nic};
use crate::{Error, Result, Violation};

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

impl Nic {
    /// See [`NicHandle::fail_teardown`](crate::NicHandle::fail_teardown).
    pub fn fail_teardown(&mut self, call: Teardown, times: u32) -> u32 {
        std::mem::replace(&mut self.teardown_failures[call as usize], times)
    }

    /// The start of every such call. Linux lets them all pass once the adapter has stopped
    /// (`mlx5_internal_err_ret_value`).
    pub(crate) fn begin_teardown(&mut self, call: Teardown) -> Result<()> {
        let left = &mut self.teardown_failures[call as usize];
        if *left == 0 || self.health != Health::Running {
            return Ok(());
        }
        *left -= u32::from(*left != u32::MAX);
        Err(Error::Injected)
    }

    /// The numbers of its CQs.
    pub fn cqs(&self) -> Vec<u32> {
        self.engine.cqs.numbers().collect()
    }

    /// The numbers of its SRQs.
    pub fn srqs(&self) -> Vec<u32> {
        self.engine.srqs.numbers().collect()
    }

    /// See [`NicHandle::fail_cq`](crate::NicHandle::fail_cq).
    pub fn fail_cq(&mut self, cqn: u32) -> Result<()> {
        self.engine.cqs.find(cqn)?.fail(&mut self.engine.report);
        Ok(())
    }

    /// See [`NicHandle::fail_srq`](crate::NicHandle::fail_srq).
    pub fn fail_srq(&mut self, srqn: u32) -> Result<()> {
        self.engine.srqs.find(srqn)?.fail(&mut self.engine.report);
        Ok(())
    }

    /// Reports that software has freed memory that the adapter still uses. The model cannot go on
    /// without touching it, so it stops.
    pub(crate) fn lose_memory(&mut self, resource: crate::Resource, number: u32) {
        if self.health == Health::Running {
            let violation = Violation::FreedInUse { resource, number };
            self.engine.report.violation(violation);
            self.fail_fatally();
        }
    }
}

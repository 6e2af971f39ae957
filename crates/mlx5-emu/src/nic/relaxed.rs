//! PCIe relaxed ordering: a peer's write that is acknowledged, but not in memory yet.

#![forbid(unsafe_code)]

use super::engine::Engine;
use super::keys::Span;
use super::nanos;
use crate::{Access, KeyFault};

pub(super) struct LingeringWrite {
    pub deadline: u64,
    pd: u32,
    span: Span,
    bytes: Vec<u8>,
}

impl LingeringWrite {
    fn overlaps(&self, other: Span) -> bool {
        other.addr.wrapping_sub(self.span.addr) < self.span.len
            || self.span.addr.wrapping_sub(other.addr) < other.len
    }
}

impl Engine {
    /// Places one packet of a peer's write, now or later.
    #[inline]
    pub fn write_for_peer(&mut self, pd: u32, span: Span, bytes: &[u8]) -> Result<(), KeyFault> {
        let delay = self.config.relaxed_write_delay;
        if !delay.is_zero() {
            let len = bytes.len() as u64;
            let span = Span { len, ..span };
            let is_relaxed = self
                .keys
                .traits(span.key)
                .1
                .contains(Access::RELAXED_ORDERING);
            match &self.lingering {
                None if is_relaxed => {
                    self.keys
                        .resolve(pd, span, Access::REMOTE_WRITE, |_, _| {})?;
                    self.lingering = Some(LingeringWrite {
                        deadline: self.now.saturating_add(nanos(delay)),
                        pd,
                        span,
                        bytes: bytes.to_vec(),
                    });
                    return Ok(());
                }
                Some(earlier) if is_relaxed && !earlier.overlaps(span) => {}
                _ => self.settle_writes(),
            }
        }
        self.keys
            .write(pd, span.key, span.addr, Access::REMOTE_WRITE, bytes)
    }

    /// Comes before every strictly ordered access to memory.
    #[inline]
    pub fn settle_writes(&mut self) {
        if let Some(LingeringWrite {
            pd, span, bytes, ..
        }) = self.lingering.take()
        {
            // The key was checked, and destroying it comes here first.
            _ = self
                .keys
                .write(pd, span.key, span.addr, Access::REMOTE_WRITE, &bytes);
        }
    }

    /// Returns whether a write was due.
    pub fn settle_due_writes(&mut self) -> bool {
        let due = self
            .lingering
            .as_ref()
            .is_some_and(|write| write.deadline <= self.now);
        if due {
            self.settle_writes();
        }
        due
    }
}

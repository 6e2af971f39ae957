//! PCIe relaxed ordering: a peer's write that is acknowledged, but not in memory yet.
//!
//! One write is held back at a time. Later relaxed writes to other bytes pass it. Any other access,
//! any CQE and its own deadline flush it first.

#![forbid(unsafe_code)]

use super::keys::{Keys, Span};
use crate::{Access, KeyFault};

struct Write {
    deadline: u64,
    pd: u32,
    span: Span,
    bytes: Vec<u8>,
}

impl Write {
    fn overlaps(&self, other: Span) -> bool {
        other.addr.wrapping_sub(self.span.addr) < self.span.len
            || self.span.addr.wrapping_sub(other.addr) < other.len
    }
}

/// The one write that is held back, if any. Its key is valid, so it must be flushed before any key
/// is destroyed.
#[derive(Default)]
pub(super) struct RelaxedWrite(Option<Write>);

impl RelaxedWrite {
    /// Holds `bytes` back until `deadline` and returns true, or readies memory for the caller to
    /// write them now.
    pub fn defer(
        &mut self,
        keys: &Keys,
        pd: u32,
        span: Span,
        bytes: &[u8],
        deadline: u64,
    ) -> Result<bool, KeyFault> {
        let span = Span {
            len: bytes.len() as u64,
            ..span
        };
        let is_relaxed = keys.traits(span.key).1.contains(Access::RELAXED_ORDERING);
        match &self.0 {
            None if is_relaxed => {
                keys.resolve(pd, span, Access::REMOTE_WRITE, |_, _| {})?;
                self.0 = Some(Write {
                    deadline,
                    pd,
                    span,
                    bytes: bytes.to_vec(),
                });
                return Ok(true);
            }
            Some(earlier) if is_relaxed && !earlier.overlaps(span) => {}
            _ => self.flush(keys),
        }
        Ok(false)
    }

    #[inline]
    pub fn flush(&mut self, keys: &Keys) {
        if let Some(Write {
            pd, span, bytes, ..
        }) = self.0.take()
        {
            // This cannot fail: `defer` checked the key, which still exists.
            _ = keys.write(pd, span.key, span.addr, Access::REMOTE_WRITE, &bytes);
        }
    }

    pub fn deadline(&self) -> Option<u64> {
        self.0.as_ref().map(|write| write.deadline)
    }
}

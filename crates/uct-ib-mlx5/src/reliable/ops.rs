//! Records of the operations that something has to be done for when they end.

#![forbid(unsafe_code)]

use uct_api::transport::Held;
use uct_api::{Cause, EpId, Gauge};

use super::pool::Pool;

/// Records that only `cancel` may take, so that it works when everything else is stuck.
const RESERVED: usize = 64;

/// What the end of an operation calls for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Ending {
    /// A completion, with what is held.
    #[default]
    Notify,
    /// The same, for a keepalive check.
    Probe,
    /// The same, for a copy by the DMA engine, which holds an import too.
    Copy,
    /// A completion that lends the bounce buffer.
    LendBounce,
    /// A completion with the word in the record's reply slot.
    Fetch,
    /// The same, where that word is big-endian.
    FetchBig64,
    /// The same, where the slot starts with a big-endian word of 32 bits.
    FetchBig32,
    /// No completion; only the slot of device memory at `bounce` returns.
    FreeSlot,
    /// A completion that succeeds whatever became of the queue.
    Canceled,
}

#[derive(Debug, Default)]
pub(super) struct Op {
    /// It is over once its queue has completed this many blocks.
    pub(super) end: u16,
    pub(super) ending: Ending,
    pub(super) failure: Option<Cause>,
    pub(super) ep: Option<EpId>,
    pub(super) token: u64,
    pub(super) held: Held,
    pub(super) bounce: u32,
    /// Bytes that it reads, which count against the interface's limit.
    pub(super) read_len: u32,
}

impl Op {
    #[inline(always)]
    pub(super) fn new(ending: Ending, token: u64) -> Op {
        Op::holding(ending, token, Held::Nothing)
    }

    #[inline(always)]
    pub(super) fn holding(ending: Ending, token: u64, held: Held) -> Op {
        Op {
            end: 0,
            ending,
            failure: None,
            ep: None,
            token,
            held,
            bounce: 0,
            read_len: 0,
        }
    }

    pub(super) fn flush(token: u64, canceled: bool) -> Op {
        let ending = if canceled {
            Ending::Canceled
        } else {
            Ending::Notify
        };
        Op::new(ending, token)
    }
}

impl Pool<Op> {
    pub(super) fn with_reserve(count: usize) -> Pool<Op> {
        Pool::new(count + RESERVED)
    }

    pub(super) fn gauge(&self) -> Gauge {
        let used = self.capacity() - self.available();
        Gauge::new("operations", used, self.capacity() - RESERVED)
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.available() > RESERVED
    }
}

//! Records of the operations that something has to be done for when they end.

#![forbid(unsafe_code)]

use uct_api::transport::Held;
use uct_api::{Cause, EpId, Gauge};

const NONE: u32 = u32::MAX;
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
    /// No completion; only the bounce buffer returns.
    FreeBounce,
    /// A completion that lends the bounce buffer.
    LendBounce,
    /// A completion with the word in the record's reply slot.
    Fetch,
    /// The same, where that word is big-endian.
    FetchBig64,
    /// The same, where the slot starts with a big-endian word of 32 bits.
    FetchBig32,
    /// A completion that succeeds whatever became of the queue.
    Canceled,
}

#[derive(Debug, Default)]
pub(super) struct Op {
    next: u32,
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
        Op {
            ending,
            token,
            ..Op::default()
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

/// A first-in, first-out list of records.
#[derive(Debug)]
pub(super) struct OpList {
    first: u32,
    last: u32,
}

impl Default for OpList {
    fn default() -> OpList {
        OpList {
            first: NONE,
            last: NONE,
        }
    }
}

impl OpList {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.first == NONE
    }
}

/// A fixed number of records, each free or in one [`OpList`].
pub(super) struct Ops {
    records: Box<[Op]>,
    free: u32,
    available: usize,
}

impl Ops {
    pub(super) fn new(count: usize) -> Ops {
        let count = count + RESERVED;
        let records = (1..=count as u32)
            .map(|next| Op {
                next,
                ..Op::default()
            })
            .collect();
        Ops {
            records,
            free: 0,
            available: count,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.records.len()
    }

    pub(super) fn gauge(&self) -> Gauge {
        Gauge::new(
            "operations",
            self.capacity() - self.available,
            self.capacity() - RESERVED,
        )
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.available > RESERVED
    }

    pub(super) fn has_reserve(&self) -> bool {
        self.available > 0
    }

    /// The index that the next record will get.
    #[inline(always)]
    pub(super) fn next_index(&self) -> u32 {
        self.free
    }

    /// Stores `op` at the end of `list`. There must be room.
    #[inline(always)]
    pub(super) fn add(&mut self, list: &mut OpList, op: Op) {
        let index = self.free;
        let record = &mut self.records[index as usize];
        self.free = record.next;
        self.available -= 1;
        // A free record holds nothing, so this only spares the test for that.
        std::mem::forget(std::mem::replace(record, Op { next: NONE, ..op }));
        self.link(list, index);
    }

    #[inline(always)]
    pub(super) fn first(&mut self, list: &OpList) -> Option<&mut Op> {
        self.records.get_mut(list.first as usize)
    }

    /// Moves the first record of `from`, which must have one, to the end of `to`.
    #[inline(always)]
    pub(super) fn move_first(&mut self, from: &mut OpList, to: &mut OpList) {
        let index = from.first;
        from.first = std::mem::replace(&mut self.records[index as usize].next, NONE);
        self.link(to, index);
    }

    /// Frees the first record of `list`, and returns it with the index that it had.
    #[inline(always)]
    pub(super) fn take_first(&mut self, list: &mut OpList) -> Option<(u32, Op)> {
        let index = list.first;
        let record = self.records.get_mut(index as usize)?;
        list.first = std::mem::replace(&mut record.next, self.free);
        self.free = index;
        self.available += 1;
        Some((
            index,
            Op {
                held: std::mem::take(&mut record.held),
                ..*record
            },
        ))
    }

    #[inline(always)]
    fn link(&mut self, list: &mut OpList, index: u32) {
        if list.is_empty() {
            list.first = index;
        } else {
            self.records[list.last as usize].next = index;
        }
        list.last = index;
    }
}

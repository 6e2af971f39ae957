//! The registered buffers that `bcopy` operations copy through.

#![forbid(unsafe_code)]

use uct_api::transport::Arena;
use uct_api::{Domain, Gauge, SetupError};
use uct_engine::{List, Pool};

/// A buffer is free, or in the list of the send queue that reads it, or taken out for a get.
pub(crate) struct BouncePool {
    /// For each buffer in a list, the position in its queue where the WQE that reads it ends.
    ends: Pool<u16>,
    low_water: usize,
    buffers: Arena,
}

impl BouncePool {
    pub(crate) fn new(domain: &Domain, count: usize, size: usize) -> Result<Self, SetupError> {
        Ok(BouncePool {
            buffers: Arena::new(domain, count as u32, size)?,
            ends: Pool::new(count),
            low_water: count / 8 + 1,
        })
    }

    #[inline(always)]
    pub(crate) fn is_exhausted(&self) -> bool {
        self.ends.available() == 0
    }

    /// Whether so few are free that each WQE that takes one is to be signalled.
    #[inline(always)]
    pub(crate) fn is_low(&self) -> bool {
        self.ends.available() <= self.low_water
    }

    /// The last sixteenth is for queues that hold none, so that stalled peers cannot take all.
    pub(crate) fn is_down_to_reserve(&self) -> bool {
        self.ends.available() <= self.ends.limit() / 16
    }

    /// The buffer that is taken next, unless the pool is exhausted.
    #[inline(always)]
    pub(crate) fn next(&self) -> *mut u8 {
        self.buffer(self.ends.next_index())
    }

    #[inline(always)]
    pub(crate) fn buffer(&self, index: u32) -> *mut u8 {
        self.buffers.buffer(index)
    }

    #[inline(always)]
    pub(crate) fn local_key(&self) -> u32 {
        self.buffers.local_key()
    }

    /// Takes the next buffer for the WQE that ends at `end`, in the queue that owns `list`.
    #[inline(always)]
    pub(crate) fn take_for_send(&mut self, list: &mut List, end: u16) {
        self.ends.push_back(list, end);
    }

    /// Frees the buffers of the WQEs whose end `is_reached`.
    #[inline(always)]
    pub(crate) fn free_sent(&mut self, list: &mut List, is_reached: impl Fn(u16) -> bool) {
        self.ends.free_while(list, |end| is_reached(*end));
    }

    /// Takes the next buffer until [`give_back`](Self::give_back), and returns its index.
    #[inline(always)]
    pub(crate) fn take_for_get(&mut self) -> u32 {
        self.ends.take_out()
    }

    #[inline(always)]
    pub(crate) fn give_back(&mut self, index: u32) {
        self.ends.give_back(index);
    }

    pub(crate) fn gauge(&self) -> Gauge {
        Gauge::new("bounce_buffers", self.ends.used(), self.ends.limit())
    }
}

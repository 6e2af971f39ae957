//! Room in the send CQ.
//!
//! A failed queue completes every WQE, signalled or not. So each block in flight takes a credit,
//! and the CQ cannot overrun. Credits come back only with a completion, and a queue that has gone
//! idle after unsignalled WQEs holds its own for good. Two things win them back:
//!
//! - Below a low-water mark every WQE is signalled, which frees the credits of its own queue.
//! - If that keeps freeing nothing, or an operation is refused, the transport is told of a
//!   shortage, and follows the tails of idle queues with a signalled NOP.
//!
//! Queues to dead or stalled peers keep their credits for seconds. So the last credits are only for
//! queues that await no completion, and a few such peers cannot stop all the others.

#![forbid(unsafe_code)]

use uct_api::Gauge;
use uct_ib_mlx5::ring::{MAX_WQE_SIZE, Wqe};

pub(crate) struct CqCredits {
    /// The credits above the low-water mark, so that the fast path tests only a sign.
    spare: i32,
    low_water: i32,
    limit: usize,
    /// WQEs that were signalled for want of credits, and had no unsignalled ones before them.
    fruitless_signals: usize,
}

impl CqCredits {
    /// `limit` credits, for a CQ of which `wanted` entries were asked.
    pub(crate) fn new(limit: usize, wanted: usize) -> CqCredits {
        let low_water = (wanted as i32 / 8).max(2 * i32::from(Wqe::blocks_for(MAX_WQE_SIZE)));
        CqCredits {
            spare: limit as i32 - low_water,
            low_water,
            limit,
            fruitless_signals: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn available(&self) -> i32 {
        self.spare + self.low_water
    }

    #[inline(always)]
    pub(crate) fn is_low(&self) -> bool {
        self.spare <= 0
    }

    #[inline(always)]
    pub(crate) fn is_nearly_out(&self) -> bool {
        self.is_low() && 2 * self.available() < self.low_water
    }

    #[inline(always)]
    pub(crate) fn take(&mut self, blocks: u16) {
        self.spare -= i32::from(blocks);
    }

    #[inline(always)]
    pub(crate) fn give_back(&mut self, blocks: u16) {
        self.spare += i32::from(blocks);
    }

    /// Returns whether that makes a shortage. Waiting for a CQ's length of them keeps the NOPs to at
    /// most one for each such signal.
    #[inline]
    pub(crate) fn note_fruitless_signal(&mut self) -> bool {
        self.fruitless_signals += 1;
        let is_shortage = self.fruitless_signals >= self.limit;
        if is_shortage {
            self.fruitless_signals = 0;
        }
        is_shortage
    }

    pub(crate) fn gauge(&self) -> Gauge {
        Gauge::new(
            "cq_credits",
            self.limit - self.available() as usize,
            self.limit,
        )
    }
}

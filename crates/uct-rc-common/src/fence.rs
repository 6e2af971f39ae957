//! Fences, which post nothing themselves and ride on the next operations.
//!
//! The next WQE waits for earlier gets and atomics, which the transport alone does not order; or
//! for everything, where the adapter may place data out of order. The next put uses the peer's
//! strictly ordered key, since its memory may be relaxed.
//!
//! A fence on the whole interface visits no endpoint. It starts a new epoch, and an endpoint that
//! finds itself in an old one takes that for a fence of its own.

#![forbid(unsafe_code)]

use mlx5_abi::wqe::flags;

/// The next WQE has a fence to carry.
const WQE: u32 = 1;
/// The next put has one.
const PUT: u32 = 2;
/// Set in every epoch of an interface whose adapter may place data out of order.
const STRONG: u32 = 4;
const ONE_EPOCH: u32 = 8;

/// An interface's count of fences.
#[derive(Clone, Copy, Debug)]
pub struct FenceEpoch(u32);

impl FenceEpoch {
    pub(crate) fn first(is_out_of_order: bool) -> FenceEpoch {
        FenceEpoch(if is_out_of_order { STRONG } else { 0 })
    }

    pub(crate) fn advance(&mut self) {
        self.0 = self.0.wrapping_add(ONE_EPOCH);
    }
}

/// An endpoint's epoch, and in its low bits the fence that it has pending.
#[derive(Clone, Copy, Debug)]
pub struct Fence(u32);

impl Fence {
    /// No fence pending.
    pub fn new(epoch: FenceEpoch) -> Fence {
        Fence(epoch.0)
    }

    /// Fences this endpoint.
    #[inline]
    pub fn raise(&mut self) {
        self.0 |= WQE | PUT;
    }

    /// Whether the next operation, which is a put or not, has no fence to carry.
    #[inline(always)]
    pub fn is_clear(self, epoch: FenceEpoch, is_put: bool) -> bool {
        if is_put {
            self.0 == epoch.0
        } else {
            self.0 & !PUT == epoch.0
        }
    }

    /// Whether the next put still has a fence to carry.
    #[inline(always)]
    pub fn binds_put(self) -> bool {
        self.0 & PUT != 0
    }

    /// Takes the fence that an operation is to carry, if any: its flags for the control segment,
    /// and whether it must use the strictly ordered key.
    #[inline]
    pub(crate) fn take(
        &mut self,
        FenceEpoch(epoch): FenceEpoch,
        is_put: bool,
    ) -> Option<(u8, bool)> {
        if self.0 == epoch {
            return None;
        }
        if self.0 & !(WQE | PUT) != epoch {
            self.0 = epoch | WQE | PUT;
        }
        let carried = self.0 & if is_put { WQE | PUT } else { WQE };
        let mode = match (carried & WQE, epoch & STRONG) {
            (0, _) => 0,
            // The encoding that libmlx5 gives `IBV_SEND_FENCE`.
            (_, 0) => flags::SMALL_AND_FENCE,
            _ => flags::STRONG_ORDER,
        };
        self.0 &= !carried;
        Some((mode, carried & PUT != 0))
    }
}

//! An endpoint's pending fence.

#![forbid(unsafe_code)]

use mlx5_abi::wqe::flags;

use super::{Kind, Permit};

/// Remembers a fence until the operations that must carry it are posted.
///
/// The next WQE waits for earlier gets and atomics, which the transport alone does not order; or
/// for everything, where the adapter may place data out of order. The next put uses the peer's
/// strictly ordered key, since its memory may be relaxed.
#[derive(Clone, Copy, Debug)]
pub struct Fence(u32);

const WQE: u32 = 1;
const PUT: u32 = 2;
/// Set in every epoch of an interface whose adapter may place data out of order.
const STRONG: u32 = 4;

impl Fence {
    /// What an interface's count of fences goes up by.
    pub(super) const EPOCH: u32 = 8;

    /// An interface's count before its first fence.
    pub(super) fn first_epoch(out_of_order: bool) -> u32 {
        if out_of_order { STRONG } else { 0 }
    }

    /// No fence pending, at the interface's [`fence_epoch`](super::Resources::fence_epoch).
    pub fn new(epoch: u32) -> Fence {
        Fence(epoch)
    }

    /// Fences this endpoint.
    #[inline]
    pub fn raise(&mut self) {
        self.0 |= WQE | PUT;
    }

    /// Whether an operation of `kind` needs nothing from [`Fence::apply`].
    #[inline(always)]
    pub fn is_clear(self, epoch: u32, kind: Kind) -> bool {
        if kind == Kind::Put {
            self.0 == epoch
        } else {
            self.0 & !PUT == epoch
        }
    }

    /// Whether the next put still has a fence to carry.
    #[inline(always)]
    pub fn binds_put(self) -> bool {
        self.0 & PUT != 0
    }

    /// Puts a pending fence, the endpoint's or the interface's, on an operation about to be posted.
    #[inline]
    pub fn apply(&mut self, epoch: u32, kind: Kind, permit: &mut Permit) {
        if self.0 == epoch {
            return;
        }
        if self.0 & !(WQE | PUT) != epoch {
            self.0 = epoch | WQE | PUT;
        }
        let carried = self.0 & if kind == Kind::Put { WQE | PUT } else { WQE };
        let mode = match (carried & WQE, epoch & STRONG) {
            (0, _) => 0,
            // The encoding that libmlx5 gives `IBV_SEND_FENCE`.
            (_, 0) => flags::SMALL_AND_FENCE,
            _ => flags::STRONG_ORDER,
        };
        permit.fence(mode, carried & PUT != 0);
        self.0 &= !carried;
    }
}

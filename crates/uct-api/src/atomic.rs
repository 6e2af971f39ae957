//! Atomic operations.

use crate::Features;

/// An atomic operation on an aligned word of the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic {
    /// Adds to a 64-bit word, wrapping.
    Add64(u64),
    /// Adds to a 32-bit word, wrapping.
    Add32(u32),
    /// Clears the bits of a 64-bit word that are clear in the operand.
    And64(u64),
    /// Clears the bits of a 32-bit word that are clear in the operand.
    And32(u32),
    /// Sets the bits of a 64-bit word that are set in the operand.
    Or64(u64),
    /// Sets the bits of a 32-bit word that are set in the operand.
    Or32(u32),
    /// Flips the bits of a 64-bit word that are set in the operand.
    Xor64(u64),
    /// Flips the bits of a 32-bit word that are set in the operand.
    Xor32(u32),
    /// Replaces a 64-bit word.
    Swap64(u64),
    /// Replaces a 32-bit word.
    Swap32(u32),
    /// Replaces a 64-bit word if it has the expected value.
    CompareSwap64 {
        /// The value that the word must have.
        compare: u64,
        /// The value that it then gets.
        swap: u64,
    },
    /// Replaces a 32-bit word if it has the expected value.
    CompareSwap32 {
        /// The value that the word must have.
        compare: u32,
        /// The value that it then gets.
        swap: u32,
    },
}

impl Atomic {
    /// The bytes in its word, to which the address must be aligned.
    #[inline(always)]
    pub const fn size(self) -> usize {
        use Atomic::*;
        match self {
            Add32(_) | And32(_) | Or32(_) | Xor32(_) | Swap32(_) | CompareSwap32 { .. } => 4,
            Add64(_) | And64(_) | Or64(_) | Xor64(_) | Swap64(_) | CompareSwap64 { .. } => 8,
        }
    }

    /// The feature that an interface needs to post it.
    #[inline(always)]
    pub const fn feature(self) -> Features {
        match self {
            Atomic::Add64(_) | Atomic::CompareSwap64 { .. } => Features::ATOMIC_64,
            _ => Features::MASKED_ATOMICS,
        }
    }
}

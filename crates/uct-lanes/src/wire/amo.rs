//! An atomic operation for the peer's CPU.

use uct::Atomic;

const ADD: u64 = 0;
const AND: u64 = 1;
const OR: u64 = 2;
const XOR: u64 = 3;
const SWAP: u64 = 4;
const COMPARE_SWAP: u64 = 5;
/// Added to the code of an operation on 32 bits.
const NARROW: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Amo {
    code: u64,
    operand: u64,
    compare: u64,
}

impl Amo {
    pub(crate) fn new(op: Atomic) -> Option<Amo> {
        Amo::from_words(match op {
            Atomic::Add64(n) => [ADD, n, 0],
            Atomic::And64(n) => [AND, n, 0],
            Atomic::Or64(n) => [OR, n, 0],
            Atomic::Xor64(n) => [XOR, n, 0],
            Atomic::Swap64(n) => [SWAP, n, 0],
            Atomic::CompareSwap64 { compare, swap } => [COMPARE_SWAP, swap, compare],
            Atomic::Add32(n) => [NARROW + ADD, n.into(), 0],
            Atomic::And32(n) => [NARROW + AND, n.into(), 0],
            Atomic::Or32(n) => [NARROW + OR, n.into(), 0],
            Atomic::Xor32(n) => [NARROW + XOR, n.into(), 0],
            Atomic::Swap32(n) => [NARROW + SWAP, n.into(), 0],
            Atomic::CompareSwap32 { compare, swap } => {
                [NARROW + COMPARE_SWAP, swap.into(), compare.into()]
            }
            _ => return None,
        })
    }

    pub(super) fn from_words([code, operand, compare]: [u64; 3]) -> Option<Amo> {
        (code & !NARROW <= COMPARE_SWAP).then_some(Amo {
            code,
            operand,
            compare,
        })
    }

    pub(super) fn words(self) -> [u64; 3] {
        [self.code, self.operand, self.compare]
    }

    pub(crate) fn size(self) -> usize {
        if self.code & NARROW == 0 { 8 } else { 4 }
    }

    /// The word's new value, of which a narrow operation keeps the low half.
    pub(crate) fn apply(self, old: u64) -> u64 {
        match self.code & !NARROW {
            ADD => old.wrapping_add(self.operand),
            AND => old & self.operand,
            OR => old | self.operand,
            XOR => old ^ self.operand,
            COMPARE_SWAP if old != self.compare => old,
            _ => self.operand,
        }
    }
}

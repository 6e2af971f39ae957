//! Atomics. InfiniBand has add and compare-swap on 64 bits; mlx5's masked forms of those two make
//! all the others.

use mlx5_abi::wqe::{SEG_SIZE, masked_atomic_opmod};
use mlx5_abi::{
    AtomicSeg, MaskedCompareSwap32Seg, MaskedCompareSwap64Seg, MaskedFetchAdd32Seg,
    MaskedFetchAdd64Seg, Opcode,
};
use uct_api::{Atomic, Error, Features, Remote};
use zerocopy::{Immutable, IntoBytes};

use super::ops::{Ending, Op};
use super::{Kind, Operations, Route};
use crate::Limits;

/// What an adapter's atomics are like.
#[derive(Clone, Copy, Debug)]
pub(super) struct Atomics {
    plain: bool,
    masked: bool,
    /// How the reply to a 64-bit atomic is read. One of 32 bits is always big-endian.
    fetch_64: Ending,
}

impl Atomics {
    pub(super) fn new(limits: &Limits) -> Atomics {
        Atomics {
            plain: limits.atomics,
            masked: limits.offloads.masked_atomics,
            fetch_64: match limits.offloads.big_endian_replies {
                true => Ending::FetchBig64,
                false => Ending::Fetch,
            },
        }
    }

    pub(super) fn features(self) -> Features {
        let mut features = Features::empty();
        features.set(Features::ATOMIC_64, self.plain);
        features.set(Features::MASKED_ATOMICS, self.masked);
        features
    }

    /// A reply from a CQE, where it is always big-endian, as it would have reached memory.
    #[inline(always)]
    pub(super) fn as_in_memory(self, reply: [u8; 8], opmod: u8) -> [u8; 8] {
        if self.fetch_64 == Ending::Fetch && opmod != masked_atomic_opmod(4) {
            u64::from_be_bytes(reply).to_ne_bytes()
        } else {
            reply
        }
    }
}

/// The old value in the reply slot of an operation with a big-endian `ending`.
#[inline]
pub(super) fn big_endian_value(slot: u64, ending: Ending) -> u64 {
    u64::from_be(slot) >> if ending == Ending::FetchBig32 { 32 } else { 0 }
}

/// The operands of one of the adapter's atomics.
trait Operands: IntoBytes + Immutable {
    /// The bytes in the word.
    const SIZE: usize;
}

macro_rules! operands {
    ($($segment:ty: $size:literal),*) => {$(
        impl Operands for $segment {
            const SIZE: usize = $size;
        }
    )*};
}
operands!(
    AtomicSeg: 8,
    MaskedFetchAdd32Seg: 4,
    MaskedFetchAdd64Seg: 8,
    MaskedCompareSwap32Seg: 4,
    MaskedCompareSwap64Seg: 8
);

impl<R: Route> Operations<R> {
    #[inline(always)]
    pub(super) fn post_atomic(
        &mut self,
        atomic: Atomic,
        at: Remote,
        token: Option<u64>,
    ) -> Result<(), Error> {
        let (opcode, operands) = match atomic {
            _ if !self.0.resources().sizes.atomics.plain => {
                return Err(Error::Unsupported("atomics"));
            }
            Atomic::Add64(value) => (Opcode::ATOMIC_FA, AtomicSeg::new(value, 0)),
            Atomic::CompareSwap64 { compare, swap } => {
                (Opcode::ATOMIC_CS, AtomicSeg::new(swap, compare))
            }
            _ => return self.post_masked(atomic, at, token),
        };
        self.post_operands(opcode, 0, operands, at, token)
    }

    #[inline]
    fn post_masked(&mut self, atomic: Atomic, at: Remote, token: Option<u64>) -> Result<(), Error> {
        const ALL: u64 = u64::MAX;
        if !self.0.resources().sizes.atomics.masked {
            return Err(Error::Unsupported(
                "masked atomics, which need DEVX and an adapter that has them",
            ));
        }
        // An add that carries out of no bit is an exclusive or, and a swap that compares no bit
        // stores whichever bits its mask picks.
        let (is_add, [value, compare, swap_mask, compare_mask]) = match atomic {
            Atomic::Add32(value) => (true, [value.into(), 0, 0, 0]),
            Atomic::Xor32(value) => (true, [value.into(), ALL, 0, 0]),
            Atomic::Xor64(value) => (true, [value, ALL, 0, 0]),
            Atomic::And32(value) => (false, [value.into(), 0, (!value).into(), 0]),
            Atomic::And64(value) => (false, [value, 0, !value, 0]),
            Atomic::Or32(value) => (false, [value.into(), 0, value.into(), 0]),
            Atomic::Or64(value) => (false, [value, 0, value, 0]),
            Atomic::Swap32(value) => (false, [value.into(), 0, ALL, 0]),
            Atomic::Swap64(value) => (false, [value, 0, ALL, 0]),
            Atomic::CompareSwap32 { compare, swap } => {
                (false, [swap.into(), compare.into(), ALL, ALL])
            }
            _ => return Err(Error::Unsupported("this atomic operation")),
        };
        let opmod = masked_atomic_opmod(atomic.size());
        let half = |word: u64| (word as u32).into();
        match (is_add, atomic.size()) {
            (true, 4) => {
                let operands = MaskedFetchAdd32Seg {
                    add: half(value),
                    field_boundary: half(compare),
                    ..Default::default()
                };
                self.post_operands(Opcode::ATOMIC_MASKED_FA, opmod, operands, at, token)
            }
            (true, _) => {
                let operands = MaskedFetchAdd64Seg {
                    add: value.into(),
                    field_boundary: compare.into(),
                };
                self.post_operands(Opcode::ATOMIC_MASKED_FA, opmod, operands, at, token)
            }
            (false, 4) => {
                let operands = MaskedCompareSwap32Seg {
                    swap: half(value),
                    compare: half(compare),
                    swap_mask: half(swap_mask),
                    compare_mask: half(compare_mask),
                };
                self.post_operands(Opcode::ATOMIC_MASKED_CS, opmod, operands, at, token)
            }
            (false, _) => {
                let operands = MaskedCompareSwap64Seg {
                    swap: value.into(),
                    compare: compare.into(),
                    swap_mask: swap_mask.into(),
                    compare_mask: compare_mask.into(),
                };
                self.post_operands(Opcode::ATOMIC_MASKED_CS, opmod, operands, at, token)
            }
        }
    }

    /// Always signalled, since the reply may come in the CQE.
    #[inline(always)]
    fn post_operands<O: Operands>(
        &mut self,
        opcode: Opcode,
        opmod: u8,
        operands: O,
        at: Remote,
        token: Option<u64>,
    ) -> Result<(), Error> {
        if !at.addr().is_multiple_of(O::SIZE as u64) {
            return Err(Error::Misaligned {
                addr: at.addr(),
                size: O::SIZE,
            });
        }
        let need = self.need(Kind::Read, 2 * SEG_SIZE + size_of::<O>(), true);
        let ep = self.0.id();
        let has_room = token.is_none() || self.0.resources().ops.has_room();
        self.admit(
            need,
            has_room,
            #[inline(always)]
            move |post| {
                let mut post = post?;
                let ops = &post.resources.ops;
                let record = token.map_or(ops.capacity(), |_| ops.next_index() as usize);
                let reply = post.resources.reply_slot(record);
                let key = post.resources.replies.local_key();
                let target = post.strict_target(at);
                // SAFETY: the blocks were counted above. The reply goes to the slot of the record
                // made below, or to the one that nobody reads.
                unsafe {
                    post.write(
                        opcode,
                        0,
                        0,
                        #[inline(always)]
                        |wqe| {
                            wqe.set_opmod(opmod);
                            wqe.push_target(target);
                            wqe.push(&operands);
                            wqe.push_data(reply.cast(), O::SIZE, key);
                        },
                    );
                }
                post.resources.counters.atomics += 1;
                if let Some(token) = token {
                    let ending = match O::SIZE {
                        4 => Ending::FetchBig32,
                        _ => post.resources.sizes.atomics.fetch_64,
                    };
                    post.track(ep, Op::new(ending, token));
                }
                Ok(())
            },
        )
    }
}

//! Atomics. InfiniBand has add and compare-swap on 64 bits; mlx5's masked forms of those two make
//! all the others.

use mlx5_abi::wqe::{SEG_SIZE, masked_atomic_opmod};
use mlx5_abi::{
    AtomicSeg, MaskedCompareSwap32Seg, MaskedCompareSwap64Seg, MaskedFetchAdd32Seg,
    MaskedFetchAdd64Seg, Opcode,
};
use uct_api::transport::Held;
use uct_api::{Atomic, Error, Remote};
use zerocopy::{Immutable, IntoBytes};

use super::policy::{SendPolicy, has_record, need, with_post};
use super::reservation::Kind;
use crate::op::new_op;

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

#[inline(always)]
pub(crate) fn post(
    ep: &mut impl SendPolicy,
    atomic: Atomic,
    at: Remote,
    token: Option<u64>,
) -> Result<(), Error> {
    let (opcode, operands) = match atomic {
        _ if !ep.iface().limits().has_atomics => {
            return Err(Error::Unsupported("atomics"));
        }
        Atomic::Add64(value) => (Opcode::ATOMIC_FA, AtomicSeg::new(value, 0)),
        Atomic::CompareSwap64 { compare, swap } => {
            (Opcode::ATOMIC_CS, AtomicSeg::new(swap, compare))
        }
        _ => return post_masked(ep, atomic, at, token),
    };
    post_operands(ep, opcode, 0, operands, at, token)
}

#[inline]
fn post_masked(
    ep: &mut impl SendPolicy,
    atomic: Atomic,
    at: Remote,
    token: Option<u64>,
) -> Result<(), Error> {
    const ALL: u64 = u64::MAX;
    if !ep.iface().limits().has_masked_atomics {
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
        Atomic::CompareSwap32 { compare, swap } => (false, [swap.into(), compare.into(), ALL, ALL]),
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
            post_operands(ep, Opcode::ATOMIC_MASKED_FA, opmod, operands, at, token)
        }
        (true, _) => {
            let operands = MaskedFetchAdd64Seg {
                add: value.into(),
                field_boundary: compare.into(),
            };
            post_operands(ep, Opcode::ATOMIC_MASKED_FA, opmod, operands, at, token)
        }
        (false, 4) => {
            let operands = MaskedCompareSwap32Seg {
                swap: half(value),
                compare: half(compare),
                swap_mask: half(swap_mask),
                compare_mask: half(compare_mask),
            };
            post_operands(ep, Opcode::ATOMIC_MASKED_CS, opmod, operands, at, token)
        }
        (false, _) => {
            let operands = MaskedCompareSwap64Seg {
                swap: value.into(),
                compare: compare.into(),
                swap_mask: swap_mask.into(),
                compare_mask: compare_mask.into(),
            };
            post_operands(ep, Opcode::ATOMIC_MASKED_CS, opmod, operands, at, token)
        }
    }
}

/// Always signalled, since the reply may come in the CQE.
#[inline(always)]
fn post_operands<O: Operands>(
    ep: &mut impl SendPolicy,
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
    let need = need(ep, Kind::Read, 2 * SEG_SIZE + size_of::<O>(), true);
    let ep_id = ep.id();
    let has_record = token.is_none() || has_record(ep);
    with_post(
        ep,
        need,
        has_record,
        #[inline(always)]
        move |post| {
            let mut post = post?;
            let iface = post.iface();
            let record = token.map(|_| iface.base().ops().next_index());
            let (reply, key) = (iface.replies().slot(record), iface.replies().local_key());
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
            post.counters().atomics += 1;
            if let Some(token) = token {
                let kind = post.iface().replies().fetch_kind(O::SIZE);
                post.track(ep_id, new_op(kind, token, Held::Nothing));
            }
            Ok(())
        },
    )
}

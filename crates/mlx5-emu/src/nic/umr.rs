//! UMR WQEs, which change a key from the send queue.
//!
//! libmlx5 posts one to bind a memory window, to invalidate a key and to configure an indirect key.
//! Its mask selects the fields that change. The key is found by its index alone: after an
//! invalidation, which zeroes the tag, libmlx5 still names a window by its old value.
//!
//! The adapter looks at the keys below only when the key is used. So a piece that they do not cover
//! is a violation, but the WQE succeeds.

#![forbid(unsafe_code)]

use mlx5_abi::umr::{
    KlmSeg, MkeyContextSeg, RepeatBlockSeg, RepeatEntrySeg, UmrCtrlSeg, access, flags, mask,
};
use mlx5_abi::wqe::{BLOCK_SIZE, SEG_SIZE};
use mlx5_abi::{CtrlSeg, Syndrome};
use zerocopy::FromBytes;

use super::engine::Engine;
use super::keys::{KeyChange, Klm};
use crate::{Access, Violation};

const RIGHTS: [(u64, u8, Access); 4] = [
    (mask::LOCAL_WRITE, access::LOCAL_WRITE, Access::LOCAL_WRITE),
    (mask::REMOTE_READ, access::REMOTE_READ, Access::REMOTE_READ),
    (
        mask::REMOTE_WRITE,
        access::REMOTE_WRITE,
        Access::REMOTE_WRITE,
    ),
    (mask::ATOMIC, access::ATOMIC, Access::REMOTE_ATOMIC),
];
const KNOWN_FLAGS: u8 =
    flags::INLINE | flags::CHECK_FREE | flags::TRANSLATION_OFFSET | flags::CHECK_QPN;
const KNOWN_MASK: u64 =
    mask::LEN | mask::START_ADDR | mask::MKEY | mask::QPN | mask::ACCESS | mask::FREE;

/// A well-formed UMR WQE.
pub(super) struct Umr<'a> {
    ctrl: CtrlSeg,
    umr: UmrCtrlSeg,
    context: MkeyContextSeg,
    /// The translation, with its padding.
    segments: &'a [[u8; SEG_SIZE]],
    /// Its first segment, if that is a repeat block.
    repeat: Option<RepeatBlockSeg>,
}

impl<'a> Umr<'a> {
    /// `bytes` are the WQE's blocks. The error says what is wrong with it.
    pub fn decode(ctrl: CtrlSeg, bytes: &'a [u8]) -> Result<Self, &'static str> {
        const TRUNCATED: &str = "its segments do not fit its size";
        let body = bytes.get(SEG_SIZE..usize::from(ctrl.ds()) * SEG_SIZE);
        let (umr, rest) =
            UmrCtrlSeg::read_from_prefix(body.ok_or(TRUNCATED)?).or(Err(TRUNCATED))?;
        let (context, rest) = MkeyContextSeg::read_from_prefix(rest).or(Err(TRUNCATED))?;
        if umr.flags & !KNOWN_FLAGS != 0
            || umr.flags & flags::INLINE == 0
            || umr.mkey_mask.get() & !KNOWN_MASK != 0
            || umr.translation_offset != 0
        {
            return Err("only inline UMRs of a whole key, without a signature, are modelled");
        }
        let segments = rest.as_chunks().0;
        if segments.len() != usize::from(umr.klm_octowords.get())
            || !rest.len().is_multiple_of(BLOCK_SIZE)
        {
            return Err("its translation must be whole blocks, as many as klm_octowords says");
        }
        let first = segments.first().map(|&first| zerocopy::transmute!(first));
        let repeat = first.filter(|first: &RepeatBlockSeg| first.op == RepeatBlockSeg::OP);
        let decoded = Self {
            ctrl,
            umr,
            context,
            segments,
            repeat,
        };
        if let Some(repeat) = repeat
            && (usize::from(repeat.num_ent.get()) >= segments.len()
                || decoded.entries().map(|entry| entry.len).sum::<u32>() != repeat.byte_count.get())
        {
            return Err("its repeat block disagrees with the entries that follow");
        }
        Ok(decoded)
    }

    fn entries(&self) -> impl Iterator<Item = Klm> {
        let (skip, take) = match self.repeat {
            Some(repeat) => (1, repeat.num_ent.get().into()),
            None => (0, self.segments.len()),
        };
        let entry = |&segment: &[u8; SEG_SIZE]| match self.repeat {
            Some(_) => {
                let seg: RepeatEntrySeg = zerocopy::transmute!(segment);
                Klm {
                    key: seg.memkey.get(),
                    addr: seg.va.get(),
                    len: seg.byte_count.get().into(),
                    stride: seg.stride.get(),
                }
            }
            None => {
                let seg: KlmSeg = zerocopy::transmute!(segment);
                Klm {
                    key: seg.mkey.get(),
                    addr: seg.address.get(),
                    len: seg.byte_count.get(),
                    stride: 0,
                }
            }
        };
        let entries = self.segments.iter().skip(skip).take(take).map(entry);
        entries.filter(|entry| entry.len != 0)
    }

    fn change(&self) -> KeyChange {
        let (selected, context) = (self.umr.mkey_mask.get(), &self.context);
        let has = |field: u64| selected & field != 0;
        let mut change = KeyChange {
            must_be_free: self.umr.flags & flags::CHECK_FREE != 0,
            must_be_ours: self.umr.flags & flags::CHECK_QPN != 0,
            is_free: has(mask::FREE).then_some(context.free & MkeyContextSeg::FREE != 0),
            tag: has(mask::MKEY).then_some(context.qpn_mkey.get() as u8),
            qpn: has(mask::QPN).then_some(context.qpn_mkey.get() >> 8),
            iova: has(mask::START_ADDR).then_some(context.start_addr.get()),
            len: has(mask::LEN).then_some(context.len.get()),
            granted: Access::empty(),
            denied: Access::empty(),
            segments: self.segments.len() as u32,
            rounds: self.repeat.map_or(1, |repeat| repeat.repeat_count.get()),
        };
        for (_, bit, right) in RIGHTS.into_iter().filter(|&(field, ..)| has(field)) {
            change.granted.set(right, context.access_flags & bit != 0);
            change.denied.set(right, context.access_flags & bit == 0);
        }
        change
    }

    /// Carries it out for the QP `qpn` of the protection domain `pd`.
    #[cold]
    pub fn run(&self, qpn: u32, pd: u32, engine: &mut Engine) -> Result<(), Syndrome> {
        engine.flush_relaxed_write();
        let key = self.ctrl.imm.get();
        let changed = (engine.keys).change(pd, qpn, key, &self.change(), self.entries());
        if let Some(problem) = changed.err().or_else(|| engine.keys.flaw(key)) {
            let index = self.ctrl.index();
            engine.report.violation(Violation::BadUmr {
                qpn,
                index,
                key,
                problem,
            });
        }
        changed.or(Err(Syndrome::MW_BIND))
    }
}

//! The DMA engine, which copies between two local keys (`mlx5dv_wr_memcpy`).

#![forbid(unsafe_code)]

use mlx5_abi::wqe::{OPMOD_DMA, SEG_SIZE};
use mlx5_abi::{CtrlSeg, DataSeg, RemoteAddrSeg, Syndrome};
use zerocopy::FromBytes;

use super::engine::Engine;
use super::keys::{Backing, Keys, Span};
use super::wqe::{Flaw, Verb};
use crate::{Access, NicConfig, QpKind};

/// The engine's scratch memory, which the WQE's first segment names.
const OPAQUE_SIZE: u64 = 64;
const CHUNK: usize = 4096;

/// The scratch memory, the source and the destination.
fn spans(bytes: &[u8]) -> Option<[Span; 3]> {
    let (segments, _) = <[DataSeg; 3]>::read_from_prefix(bytes.get(SEG_SIZE..)?).ok()?;
    let [opaque, from, to] = segments.map(|seg| Span {
        key: seg.lkey.get(),
        addr: seg.addr.get(),
        len: seg.effective_len().into(),
    });
    Some([
        Span {
            len: OPAQUE_SIZE,
            ..opaque
        },
        from,
        to,
    ])
}

pub(super) fn check(
    ctrl: &CtrlSeg,
    bytes: &[u8],
    kind: QpKind,
    config: &NicConfig,
) -> Result<(), Flaw> {
    match spans(bytes).filter(|_| ctrl.ds() == 4 && ctrl.opmod() == OPMOD_DMA && kind != QpKind::Ud)
    {
        Some([_, from, to]) if from.len == to.len && from.len <= config.limits.copy_size.into() => {
            Ok(())
        }
        Some(_) => Err(Flaw::TooLong(
            "a copy's ends must have one length, within the engine's limit",
        )),
        None => Err(Flaw::Malformed(
            "an MMO must be a copy of four segments, on RC or DC",
        )),
    }
}

/// The write or the read that stands for a WQE that has passed [`check`], if it names another
/// process's memory.
#[cold]
pub(super) fn divert(pd: u32, bytes: &[u8], keys: &Keys) -> Option<(Verb, RemoteAddrSeg, u32)> {
    let [_, from, to] = spans(bytes)?;
    let mut ways = [(Verb::Write, to), (Verb::Read, from)].into_iter();
    ways.find_map(|(verb, other)| {
        let remote = RemoteAddrSeg::new(other.addr, keys.foreign(pd, other.key)?);
        Some((verb, remote, other.len as u32))
    })
}

pub(super) fn names_alias(bytes: &[u8], keys: &Keys) -> bool {
    let backing = |span: Span| keys.get(span.key >> 8).map(|key| &key.backing);
    let mut spans = spans(bytes).into_iter().flatten();
    spans.any(|span| matches!(backing(span), Some(Backing::Alias { .. })))
}

/// Carries out a WQE that has passed [`check`].
#[cold]
pub(super) fn run(qpn: u32, pd: u32, bytes: &[u8], engine: &mut Engine) -> Result<(), Syndrome> {
    let [opaque, from, to] = spans(bytes).ok_or(Syndrome::LOCAL_QP_OP)?;
    for (span, need) in [
        (opaque, Access::LOCAL_WRITE),
        (from, Access::empty()),
        (to, Access::LOCAL_WRITE),
    ] {
        let checked = engine.keys.resolve(pd, span, need, |_, _| {});
        checked.map_err(|fault| engine.key_violation(qpn, span, fault))?;
    }
    let mut chunk = [0; CHUNK];
    for offset in (0..from.len).step_by(CHUNK) {
        let chunk = &mut chunk[..CHUNK.min((from.len - offset) as usize)];
        let read = engine
            .keys
            .read(pd, from.key, from.addr + offset, Access::empty(), chunk);
        read.map_err(|fault| engine.key_violation(qpn, from, fault))?;
        let written = engine
            .keys
            .write(pd, to.key, to.addr + offset, Access::LOCAL_WRITE, chunk);
        written.map_err(|fault| engine.key_violation(qpn, to, fault))?;
    }
    Ok(())
}

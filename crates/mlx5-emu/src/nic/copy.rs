//! The DMA engine, which copies between two local keys (`mlx5dv_wr_memcpy`).

#![forbid(unsafe_code)]

use mlx5_abi::{RemoteAddrSeg, Syndrome};

use super::engine::Engine;
use super::keys::{Backing, Keys, Span};
use super::wqe::{Verb, copy_spans};
use crate::Access;

const CHUNK: usize = 4096;

/// The write or the read that stands for a decoded copy, if it names another
/// process's memory.
#[cold]
pub(super) fn as_rdma(pd: u32, bytes: &[u8], keys: &Keys) -> Option<(Verb, RemoteAddrSeg, u32)> {
    let [_, from, to] = copy_spans(bytes)?;
    let mut ways = [(Verb::Write, to), (Verb::Read, from)].into_iter();
    ways.find_map(|(verb, other)| {
        let remote = RemoteAddrSeg::new(other.addr, keys.foreign(pd, other.key)?);
        Some((verb, remote, other.len as u32))
    })
}

pub(super) fn names_alias(bytes: &[u8], keys: &Keys) -> bool {
    let backing = |span: Span| keys.get(span.key).map(|key| &key.backing);
    let mut spans = copy_spans(bytes).into_iter().flatten();
    spans.any(|span| matches!(backing(span), Some(Backing::Alias { .. })))
}

/// Carries out a decoded copy.
#[cold]
pub(super) fn run(qpn: u32, pd: u32, bytes: &[u8], engine: &mut Engine) -> Result<(), Syndrome> {
    let [opaque, from, to] = copy_spans(bytes).ok_or(Syndrome::LOCAL_QP_OP)?;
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

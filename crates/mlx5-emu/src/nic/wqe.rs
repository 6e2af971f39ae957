//! Decodes and checks send WQEs.

#![forbid(unsafe_code)]

use mlx5_abi::tag::{ListOp, ListSeg};
use mlx5_abi::wqe::{INVALID_LKEY, OPMOD_DMA, SEG_SIZE, masked_atomic_opmod};
use mlx5_abi::{
    AddressVector, AtomicSeg, BaseAv, CtrlSeg, DataSeg, InlineSeg, MaskedCompareSwap32Seg,
    MaskedCompareSwap64Seg, MaskedFetchAdd32Seg, MaskedFetchAdd64Seg, Opcode, RemoteAddrSeg,
};
use zerocopy::{FromBytes, IntoBytes};

use super::keys::{Keys, Span};
use super::umr::Umr;
use crate::packet::AtomicOperands;
use crate::trace::{self, Data};
use crate::{Access, KeyFault, LinkLayer, NicConfig, QpKind};

/// What is wrong with a WQE.
#[derive(Clone, Copy)]
pub(super) enum WqeError {
    Malformed(&'static str),
    ZeroByteCount,
    TooLong(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verb {
    Nop,
    Send,
    Write,
    Read,
    Atomic,
}

/// Where the parts of a WQE are in its bytes.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub ctrl: CtrlSeg,
    pub verb: Verb,
    remote_at: u16,
    data_at: u16,
    /// The length of the message.
    pub len: u32,
}

pub(super) enum Piece<'a> {
    Inline(&'a [u8]),
    Pointer(DataSeg),
}

const TRUNCATED: WqeError = WqeError::Malformed("its segments do not fit its size");

/// Splits off the first piece of a WQE's data segments.
#[inline]
fn next_piece<'a>(data: &mut &'a [u8]) -> Option<Piece<'a>> {
    let (header, body) = InlineSeg::read_from_prefix(data).ok()?;
    let (piece, size) = match header.inline_len() {
        Some(len) => (
            Piece::Inline(body.get(..len as usize)?),
            size_of::<InlineSeg>() + len as usize,
        ),
        None => (
            Piece::Pointer(DataSeg::read_from_prefix(data).ok()?.0),
            SEG_SIZE,
        ),
    };
    *data = data.get(size.next_multiple_of(SEG_SIZE)..)?;
    Some(piece)
}

fn read<T: FromBytes + Default>(bytes: &[u8], at: usize) -> T {
    bytes
        .get(at..)
        .and_then(|rest| T::read_from_prefix(rest).ok())
        .map(|(value, _)| value)
        .unwrap_or_default()
}

/// The address vector of a UD or DC WQE, with what it lacks or leaves unused set to zero.
pub(super) fn address_vector(bytes: &[u8], link: LinkLayer) -> AddressVector {
    let mut av = AddressVector {
        base: read(bytes, SEG_SIZE),
        ..AddressVector::default()
    };
    if av.base.is_extended() {
        let whole: AddressVector = read(bytes, SEG_SIZE);
        if link == LinkLayer::Roce || whole.grh.has_grh() {
            av.grh = mlx5_abi::GrhAv {
                reserved: [0; 4],
                ..whole.grh
            };
        }
    }
    av
}

impl Layout {
    /// The layout of a WQE that sends no packet.
    pub fn local(ctrl: CtrlSeg) -> Self {
        Self {
            ctrl,
            verb: Verb::Nop,
            remote_at: 0,
            data_at: size_of::<CtrlSeg>() as u16,
            len: 0,
        }
    }

    /// `bytes` are the WQE's blocks.
    #[inline]
    pub fn decode(
        ctrl: CtrlSeg,
        bytes: &[u8],
        kind: QpKind,
        config: &NicConfig,
    ) -> Result<Self, WqeError> {
        if ctrl.opcode() == Opcode::MMO && config.limits.copy_size != 0 {
            return check_copy(&ctrl, bytes, kind, config).map(|()| Self::local(ctrl));
        }
        if ctrl.opcode() == Opcode::TAG_MATCHING {
            return check_list_op(&ctrl, bytes).map(|()| Self::local(ctrl));
        }
        if ctrl.opcode() == Opcode::UMR && kind != QpKind::Ud {
            let decoded = Umr::decode(ctrl, bytes).map_err(WqeError::Malformed);
            return decoded.map(|_| Self::local(ctrl));
        }
        let (verb, operands) = classify(&ctrl, config)?;
        if verb == Verb::Nop {
            return Ok(Self::local(ctrl));
        }
        if kind == QpKind::Ud && (verb != Verb::Send || ctrl.opcode() == Opcode::SEND_INVAL) {
            return Err(WqeError::Malformed("UD has only sends"));
        }
        let mut remote_at = SEG_SIZE;
        if kind != QpKind::Rc {
            let av: BaseAv = read(bytes, SEG_SIZE);
            if !av.is_extended() && (!config.compact_av || config.port.link == LinkLayer::Roce) {
                return Err(WqeError::Malformed(
                    "this port needs the 48-byte address vector",
                ));
            }
            remote_at += av.wqe_size();
        }
        let data_at = remote_at
            + if verb == Verb::Send {
                0
            } else {
                SEG_SIZE + operands
            };
        let mut data = bytes
            .get(data_at..usize::from(ctrl.ds()) * SEG_SIZE)
            .ok_or(TRUNCATED)?;
        let mut len = 0;
        while !data.is_empty() {
            len += match next_piece(&mut data).ok_or(TRUNCATED)? {
                Piece::Inline(_) if matches!(verb, Verb::Read | Verb::Atomic) => {
                    return Err(WqeError::Malformed(
                        "a reply cannot go to an inline segment",
                    ));
                }
                Piece::Inline(bytes) => bytes.len() as u64,
                Piece::Pointer(seg) if seg.byte_count == 0 => return Err(WqeError::ZeroByteCount),
                Piece::Pointer(seg) => seg.effective_len().into(),
            };
        }
        if verb == Verb::Atomic && len != atomic_size(&ctrl) as u64 {
            return Err(WqeError::TooLong(
                "an atomic's buffer must have the size of its operand",
            ));
        }
        if kind == QpKind::Ud && len > config.port.mtu.bytes().into() {
            return Err(WqeError::TooLong(
                "the datagram is longer than the port's MTU",
            ));
        }
        if len > config.limits.message_size.into() {
            return Err(WqeError::TooLong("it is longer than the largest message"));
        }
        Ok(Self {
            ctrl,
            verb,
            remote_at: remote_at as u16,
            data_at: data_at as u16,
            len: len as u32,
        })
    }

    /// The layout of a copy that travels as an RDMA write or read, to another process.
    pub fn as_rdma(ctrl: CtrlSeg, verb: Verb, len: u32) -> Self {
        // The local end is the third segment of a write, and the fourth of a read.
        let own = if verb == Verb::Write { 2 } else { 3 };
        let (remote_at, data_at) = (0, own * SEG_SIZE as u16);
        Self {
            ctrl,
            verb,
            remote_at,
            data_at,
            len,
        }
    }

    /// What its packets ask for.
    #[inline]
    pub fn opcode(&self) -> Opcode {
        match (self.ctrl.opcode(), self.verb) {
            (Opcode::MMO, Verb::Read) => Opcode::RDMA_READ,
            (Opcode::MMO, _) => Opcode::RDMA_WRITE,
            (opcode, _) => opcode,
        }
    }

    pub fn expects_reply(&self) -> bool {
        matches!(self.verb, Verb::Read | Verb::Atomic)
    }

    pub fn remote(&self, bytes: &[u8]) -> RemoteAddrSeg {
        read(bytes, self.remote_at.into())
    }

    pub fn operands(&self, bytes: &[u8]) -> AtomicOperands {
        let at = usize::from(self.remote_at) + SEG_SIZE;
        let [swap_add, compare, swap_mask, compare_mask] = match (self.ctrl.opcode(), self.len) {
            (Opcode::ATOMIC_MASKED_CS, 4) => {
                let seg: MaskedCompareSwap32Seg = read(bytes, at);
                [seg.swap, seg.compare, seg.swap_mask, seg.compare_mask]
                    .map(|word| word.get().into())
            }
            (Opcode::ATOMIC_MASKED_CS, _) => {
                let seg: MaskedCompareSwap64Seg = read(bytes, at);
                [seg.swap, seg.compare, seg.swap_mask, seg.compare_mask].map(|word| word.get())
            }
            (Opcode::ATOMIC_MASKED_FA, 4) => {
                let seg: MaskedFetchAdd32Seg = read(bytes, at);
                [seg.add.get().into(), seg.field_boundary.get().into(), 0, 0]
            }
            (Opcode::ATOMIC_MASKED_FA, _) => {
                let seg: MaskedFetchAdd64Seg = read(bytes, at);
                [seg.add.get(), seg.field_boundary.get(), 0, 0]
            }
            (Opcode::ATOMIC_CS, _) => {
                let seg: AtomicSeg = read(bytes, at);
                [seg.swap_add.get(), seg.compare.get(), u64::MAX, u64::MAX]
            }
            _ => [read::<AtomicSeg>(bytes, at).swap_add.get(), 0, 0, 0],
        }
        .map(Into::into);
        AtomicOperands {
            swap_add,
            compare,
            swap_mask,
            compare_mask,
        }
    }

    #[inline]
    fn pieces<'a>(&self, bytes: &'a [u8]) -> impl Iterator<Item = Piece<'a>> + use<'a> {
        let end = if self.verb == Verb::Nop {
            0
        } else {
            usize::from(self.ctrl.ds()) * SEG_SIZE
        };
        let mut data = bytes.get(self.data_at.into()..end).unwrap_or_default();
        std::iter::from_fn(move || next_piece(&mut data))
    }

    /// Where a reply goes.
    pub fn scatter_list<'a>(&self, bytes: &'a [u8]) -> impl Iterator<Item = DataSeg> + use<'a> {
        self.pieces(bytes).filter_map(|piece| match piece {
            Piece::Pointer(seg) => Some(seg),
            Piece::Inline(_) => None,
        })
    }

    /// Fills `into` with the message's bytes from `offset` on.
    #[inline]
    pub fn gather(
        &self,
        bytes: &[u8],
        keys: &Keys,
        pd: u32,
        mut offset: usize,
        mut into: &mut [u8],
    ) -> Result<(), (Span, KeyFault)> {
        for piece in self.pieces(bytes) {
            let size = match piece {
                Piece::Inline(inline) => inline.len(),
                Piece::Pointer(seg) => seg.effective_len() as usize,
            };
            if offset >= size {
                offset -= size;
                continue;
            }
            let len = into.len().min(size - offset);
            let (part, rest) = into.split_at_mut(len);
            match piece {
                Piece::Inline(inline) => part.copy_from_slice(&inline[offset..][..len]),
                Piece::Pointer(seg) => {
                    let (key, addr) = (seg.lkey.get(), seg.addr.get().wrapping_add(offset as u64));
                    keys.read(pd, key, addr, Access::empty(), part)
                        .map_err(|fault| {
                            (
                                Span {
                                    key,
                                    addr,
                                    len: len as u64,
                                },
                                fault,
                            )
                        })?;
                }
            }
            (offset, into) = (0, rest);
        }
        Ok(())
    }

    pub fn describe(&self, bytes: &[u8], kind: QpKind, link: LinkLayer) -> trace::Wqe {
        let size = bytes.len().min(usize::from(self.ctrl.ds()) * SEG_SIZE);
        let data = self.pieces(bytes).map(|piece| match piece {
            Piece::Inline(inline) => Data::Inline(inline.to_vec()),
            Piece::Pointer(seg) => Data::Pointer(seg),
        });
        trace::Wqe {
            kind,
            link,
            ctrl: self.ctrl,
            av: (kind != QpKind::Rc && size > self.ctrl.as_bytes().len())
                .then(|| address_vector(bytes, link)),
            remote: (!matches!(self.verb, Verb::Nop | Verb::Send)).then(|| self.remote(bytes)),
            atomic: (self.verb == Verb::Atomic).then(|| self.operands(bytes)),
            data: data.collect(),
            bytes: bytes[..size].to_vec(),
        }
    }
}

fn atomic_size(ctrl: &CtrlSeg) -> usize {
    let masked = matches!(
        ctrl.opcode(),
        Opcode::ATOMIC_MASKED_CS | Opcode::ATOMIC_MASKED_FA
    );
    if masked && ctrl.opmod() == masked_atomic_opmod(4) {
        4
    } else {
        8
    }
}

/// The verb, and the bytes of its atomic operands.
#[inline]
fn classify(ctrl: &CtrlSeg, config: &NicConfig) -> Result<(Verb, usize), WqeError> {
    Ok(match ctrl.opcode() {
        Opcode::NOP => (Verb::Nop, 0),
        Opcode::SEND | Opcode::SEND_IMM | Opcode::SEND_INVAL => (Verb::Send, 0),
        Opcode::RDMA_WRITE | Opcode::RDMA_WRITE_IMM => (Verb::Write, 0),
        Opcode::RDMA_READ => (Verb::Read, 0),
        Opcode::ATOMIC_CS | Opcode::ATOMIC_FA => (Verb::Atomic, SEG_SIZE),
        opcode @ (Opcode::ATOMIC_MASKED_CS | Opcode::ATOMIC_MASKED_FA) if config.masked_atomics => {
            let size = atomic_size(ctrl);
            if ctrl.opmod() != masked_atomic_opmod(size) {
                return Err(WqeError::Malformed("masked atomics are of 4 or 8 bytes"));
            }
            (
                Verb::Atomic,
                if opcode == Opcode::ATOMIC_MASKED_CS {
                    4 * size
                } else {
                    SEG_SIZE
                },
            )
        }
        _ => return Err(WqeError::Malformed("this adapter lacks its opcode")),
    })
}

/// The DMA engine's scratch memory, which the WQE's first segment names.
const OPAQUE_SIZE: u64 = 64;

/// The scratch memory, the source and the destination of a copy by the DMA engine.
pub(super) fn copy_spans(bytes: &[u8]) -> Option<[Span; 3]> {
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

fn check_copy(
    ctrl: &CtrlSeg,
    bytes: &[u8],
    kind: QpKind,
    config: &NicConfig,
) -> Result<(), WqeError> {
    match copy_spans(bytes)
        .filter(|_| ctrl.ds() == 4 && ctrl.opmod() == OPMOD_DMA && kind != QpKind::Ud)
    {
        Some([_, from, to]) if from.len == to.len && from.len <= config.limits.copy_size.into() => {
            Ok(())
        }
        Some(_) => Err(WqeError::TooLong(
            "a copy's ends must have one length, within the engine's limit",
        )),
        None => Err(WqeError::Malformed(
            "an MMO must be a copy of four segments, on RC or DC",
        )),
    }
}

/// The segments of an operation on a tag list.
pub(super) fn list_segments(bytes: &[u8]) -> Option<(ListSeg, DataSeg)> {
    let (seg, rest) = ListSeg::read_from_prefix(bytes.get(SEG_SIZE..)?).ok()?;
    Some((seg, DataSeg::read_from_prefix(rest).ok()?.0))
}

fn check_list_op(ctrl: &CtrlSeg, bytes: &[u8]) -> Result<(), WqeError> {
    match list_segments(bytes).map(|(seg, data)| (seg.op, ctrl.ds(), data)) {
        Some((ListOp::APPEND, 4, data)) if data.byte_count == 0 && data.lkey != INVALID_LKEY => {
            Err(WqeError::ZeroByteCount)
        }
        Some((ListOp::APPEND, 4, _) | (ListOp::REMOVE | ListOp::SYNC, 3, _)) => Ok(()),
        _ => Err(WqeError::Malformed(
            "it must append one buffer to a tag list, remove one, or do nothing",
        )),
    }
}

//! Segments of work queue entries (WQEs).
//!
//! A send WQE is a [`CtrlSeg`], then an address vector (UD and DC), then a [`RemoteAddrSeg`]
//! (RDMA and atomics), then atomic operands, then inline or pointer data. It starts on a
//! [`BLOCK_SIZE`] boundary and may wrap the ring between any two blocks.

use crate::{Be16, Be32, Be64};

/// Bytes in a send ring's basic block (`MLX5_SEND_WQE_BB`), the unit of its counters.
pub const BLOCK_SIZE: usize = 64;
/// Bytes in a segment, the unit of a WQE's `ds` field.
pub const SEG_SIZE: usize = 16;
/// The modifier that makes an [`Opcode::MMO`] a copy.
pub const OPMOD_DMA: u8 = 1;
/// The largest `ds` that the field's six bits hold.
pub const MAX_DS: u8 = 0x3f;
/// The key that ends a receive WQE's scatter list early (`MLX5_INVALID_LKEY`).
pub const INVALID_LKEY: u32 = 0x100;

byte_code! {
    /// The operation of a send WQE (`MLX5_OPCODE_*`).
    Opcode {
        /// Sends nothing; completes in order.
        NOP = 0x00, "NOP";
        /// Send, invalidating a key at the peer.
        SEND_INVAL = 0x01, "SEND_INVAL";
        /// RDMA write.
        RDMA_WRITE = 0x08, "RDMA_WRITE";
        /// RDMA write that also consumes a receive WQE.
        RDMA_WRITE_IMM = 0x09, "RDMA_WRITE_IMM";
        /// Send.
        SEND = 0x0a, "SEND";
        /// Send with four immediate bytes.
        SEND_IMM = 0x0b, "SEND_IMM";
        /// RDMA read.
        RDMA_READ = 0x10, "RDMA_READ";
        /// 64-bit compare and swap.
        ATOMIC_CS = 0x11, "ATOMIC_CS";
        /// 64-bit fetch and add.
        ATOMIC_FA = 0x12, "ATOMIC_FA";
        /// Compare and swap under masks; see [`masked_atomic_opmod`].
        ATOMIC_MASKED_CS = 0x14, "ATOMIC_MASKED_CS";
        /// Fetch and add in independent fields; see [`masked_atomic_opmod`].
        ATOMIC_MASKED_FA = 0x15, "ATOMIC_MASKED_FA";
        /// Invalidates a local key.
        LOCAL_INVAL = 0x1b, "LOCAL_INVAL";
        /// Changes a key from the send queue.
        UMR = 0x25, "UMR";
        /// Changes a tag-matching list.
        TAG_MATCHING = 0x28, "TAG_MATCHING";
        /// Memory-to-memory offload.
        MMO = 0x2f, "MMO";
    }
}

/// The opcode modifier of a masked atomic on `bytes` (4 or 8) bytes.
#[inline]
pub const fn masked_atomic_opmod(bytes: usize) -> u8 {
    8 | (bytes.trailing_zeros() as u8).wrapping_sub(2)
}

/// Bits of [`CtrlSeg::fm_ce_se`].
pub mod flags {
    /// Asks the receiver for a solicited event.
    pub const SOLICITED: u8 = 1 << 1;
    /// Asks for a CQE on success. A failure always has one.
    pub const CQ_UPDATE: u8 = 2 << 2;
    /// The completion mode field.
    pub const COMPLETION_MASK: u8 = 3 << 2;
    /// Waits for earlier local operations, such as key changes.
    pub const INITIATOR_SMALL_FENCE: u8 = 1 << 5;
    /// Waits for earlier reads and atomics: UCX's `UCT_IB_MLX5_WQE_CTRL_FLAG_FENCE`.
    pub const FENCE: u8 = 2 << 5;
    /// Is placed at the target after all earlier operations, even where order is relaxed.
    pub const STRONG_ORDER: u8 = 3 << 5;
    /// Both fences: libmlx5's `MLX5_WQE_CTRL_FENCE`, used for `IBV_SEND_FENCE`.
    pub const SMALL_AND_FENCE: u8 = 4 << 5;
    /// The fence mode field.
    pub const FENCE_MASK: u8 = 7 << 5;
}

layouts! {
    /// First segment of every send WQE (`mlx5_wqe_ctrl_seg`). Its first 8 bytes are the doorbell.
    pub struct CtrlSeg {
        /// Opcode modifier (8 bits), index of the WQE's first block (16), opcode (8).
        pub opmod_idx_opcode: Be32,
        /// QP number (24 bits), size in segments (8).
        pub qpn_ds: Be32,
        /// Checksum, unused unless the QP asks for it.
        pub signature: u8,
        /// Stream channel of a DCI.
        pub dci_stream_channel_id: Be16,
        /// See [`flags`].
        pub fm_ce_se: u8,
        /// Immediate data, copied byte for byte into the receiver's CQE.
        pub imm: Be32,
    }

    /// Target of an RDMA or atomic WQE (`mlx5_wqe_raddr_seg`).
    pub struct RemoteAddrSeg {
        /// Address within the key.
        pub addr: Be64,
        /// The peer's key.
        pub rkey: Be32,
        /// Zero.
        pub reserved: [u8; 4],
    }

    /// Operands of a plain 64-bit atomic (`mlx5_wqe_atomic_seg`).
    pub struct AtomicSeg {
        /// The value to store or to add.
        pub swap_add: Be64,
        /// The value to compare with.
        pub compare: Be64,
    }

    /// Operands of a masked 32-bit compare and swap.
    pub struct MaskedCompareSwap32Seg {
        /// The value to store.
        pub swap: Be32,
        /// The value to compare with.
        pub compare: Be32,
        /// The bits that are stored.
        pub swap_mask: Be32,
        /// The bits that are compared.
        pub compare_mask: Be32,
    }

    /// Operands of a masked 64-bit compare and swap: two segments, so the ring may wrap inside.
    pub struct MaskedCompareSwap64Seg {
        /// The value to store.
        pub swap: Be64,
        /// The value to compare with.
        pub compare: Be64,
        /// The bits that are stored.
        pub swap_mask: Be64,
        /// The bits that are compared.
        pub compare_mask: Be64,
    }

    /// Operands of a masked 32-bit fetch and add.
    pub struct MaskedFetchAdd32Seg {
        /// The value to add.
        pub add: Be32,
        /// No carry leaves a set bit: zero is a plain add, all ones an exclusive or.
        pub field_boundary: Be32,
        /// Unused.
        pub reserved: [u8; 8],
    }

    /// Operands of a masked 64-bit fetch and add.
    pub struct MaskedFetchAdd64Seg {
        /// The value to add.
        pub add: Be64,
        /// No carry leaves a set bit: zero is a plain add, all ones an exclusive or.
        pub field_boundary: Be64,
    }

    /// A pointer to registered memory (`mlx5_wqe_data_seg`).
    pub struct DataSeg {
        /// Length. **Zero means 2 GiB**, so leave an empty segment out.
        pub byte_count: Be32,
        /// The local key.
        pub lkey: Be32,
        /// Address within the key.
        pub addr: Be64,
    }

    /// Header of data carried in the WQE (`mlx5_wqe_inl_data_seg`). The bytes follow at once,
    /// padded to a whole segment.
    pub struct InlineSeg {
        /// [`InlineSeg::FLAG`] and the length.
        pub byte_count: Be32,
    }

    /// First segment of every SRQ WQE (`mlx5_wqe_srq_next_seg`).
    pub struct SrqNextSeg {
        /// Ignored by the adapter.
        pub reserved0: [u8; 2],
        /// The WQE that follows this one in a linked-list SRQ.
        pub next_wqe_index: Be16,
        /// Checksum, unused unless the SRQ asks for it.
        pub signature: u8,
        /// Ignored by the adapter.
        pub reserved1: [u8; 11],
    }
}

assert_layout!(CtrlSeg, 16, qpn_ds @ 4, signature @ 8, dci_stream_channel_id @ 9, fm_ce_se @ 11, imm @ 12);
assert_layout!(RemoteAddrSeg, 16, rkey @ 8);
assert_layout!(AtomicSeg, 16, compare @ 8);
assert_layout!(MaskedCompareSwap32Seg, 16, compare @ 4, swap_mask @ 8, compare_mask @ 12);
assert_layout!(MaskedCompareSwap64Seg, 32, compare @ 8, swap_mask @ 16, compare_mask @ 24);
assert_layout!(MaskedFetchAdd32Seg, 16, field_boundary @ 4);
assert_layout!(MaskedFetchAdd64Seg, 16, field_boundary @ 8);
assert_layout!(DataSeg, 16, lkey @ 4, addr @ 8);
assert_layout!(InlineSeg, 4);
assert_layout!(SrqNextSeg, 16, next_wqe_index @ 2, signature @ 4);

impl CtrlSeg {
    /// A control segment for a WQE of `ds` segments whose first block has the counter `index`.
    #[inline]
    pub const fn new(opcode: Opcode, index: u16, qpn: u32, ds: u8, fm_ce_se: u8) -> Self {
        Self {
            opmod_idx_opcode: Be32::new((index as u32) << 8 | opcode.0 as u32),
            qpn_ds: Be32::new(qpn << 8 | ds as u32),
            signature: 0,
            dci_stream_channel_id: Be16::ZERO,
            fm_ce_se,
            imm: Be32::ZERO,
        }
    }

    /// Sets the opcode modifier.
    #[inline]
    #[must_use]
    pub const fn with_opmod(mut self, opmod: u8) -> Self {
        let rest = self.opmod_idx_opcode.get() & crate::MASK_24;
        self.opmod_idx_opcode = Be32::new((opmod as u32) << 24 | rest);
        self
    }

    /// Sets the immediate data.
    #[inline]
    #[must_use]
    pub const fn with_imm(mut self, imm: Be32) -> Self {
        self.imm = imm;
        self
    }

    /// Sets the DCI stream channel.
    #[inline]
    #[must_use]
    pub const fn with_stream(mut self, channel: u16) -> Self {
        self.dci_stream_channel_id = Be16::new(channel);
        self
    }

    /// The operation.
    #[inline]
    pub const fn opcode(&self) -> Opcode {
        Opcode(self.opmod_idx_opcode.get() as u8)
    }

    /// The opcode modifier.
    #[inline]
    pub const fn opmod(&self) -> u8 {
        (self.opmod_idx_opcode.get() >> 24) as u8
    }

    /// The block counter of the WQE's first block.
    #[inline]
    pub const fn index(&self) -> u16 {
        (self.opmod_idx_opcode.get() >> 8) as u16
    }

    /// The QP that the WQE is posted to.
    #[inline]
    pub const fn qpn(&self) -> u32 {
        self.qpn_ds.get() >> 8
    }

    /// The WQE's size in segments.
    #[inline]
    pub const fn ds(&self) -> u8 {
        self.qpn_ds.get() as u8 & MAX_DS
    }

    /// The WQE's size in blocks.
    #[inline]
    pub const fn blocks(&self) -> u16 {
        (self.ds() as u16).div_ceil((BLOCK_SIZE / SEG_SIZE) as u16)
    }

    /// Whether success produces a CQE.
    #[inline]
    pub const fn is_signaled(&self) -> bool {
        self.fm_ce_se & flags::CQ_UPDATE != 0
    }
}

impl RemoteAddrSeg {
    /// The segment for `addr` under `rkey`.
    #[inline]
    pub const fn new(addr: u64, rkey: u32) -> Self {
        Self {
            addr: Be64::new(addr),
            rkey: Be32::new(rkey),
            reserved: [0; 4],
        }
    }
}

impl AtomicSeg {
    /// The segment for these operands; fetch and add ignores `compare`.
    #[inline]
    pub const fn new(swap_add: u64, compare: u64) -> Self {
        Self {
            swap_add: Be64::new(swap_add),
            compare: Be64::new(compare),
        }
    }
}

impl DataSeg {
    /// Ends a scatter list that is shorter than its receive WQE.
    pub const TERMINATOR: Self = Self::new(0, 0, INVALID_LKEY);

    /// The segment for `len` bytes at `addr` under `lkey`.
    #[inline]
    pub const fn new(addr: u64, len: u32, lkey: u32) -> Self {
        Self {
            byte_count: Be32::new(len),
            lkey: Be32::new(lkey),
            addr: Be64::new(addr),
        }
    }

    /// The length as the adapter understands it.
    #[inline]
    pub const fn effective_len(&self) -> u32 {
        match self.byte_count.get() & !InlineSeg::FLAG {
            0 => 1 << 31,
            len => len,
        }
    }
}

impl InlineSeg {
    /// Tells an inline segment from a [`DataSeg`] (`MLX5_INLINE_SEG`).
    pub const FLAG: u32 = 1 << 31;

    /// The header for `len` inline bytes.
    #[inline]
    pub const fn new(len: u32) -> Self {
        Self {
            byte_count: Be32::new(Self::FLAG | len),
        }
    }

    /// The number of inline bytes, or `None` if this is the start of a [`DataSeg`].
    #[inline]
    pub const fn inline_len(&self) -> Option<u32> {
        match self.byte_count.get() {
            word if word & Self::FLAG != 0 => Some(word & !Self::FLAG),
            _ => None,
        }
    }
}

impl SrqNextSeg {
    /// The segment that links to WQE `next`.
    #[inline]
    pub const fn new(next: u16) -> Self {
        Self {
            reserved0: [0; 2],
            next_wqe_index: Be16::new(next),
            signature: 0,
            reserved1: [0; 11],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use zerocopy::IntoBytes;

    #[test]
    fn a_control_segment_has_the_bytes_of_mlx5dv_set_ctrl_seg() {
        let ctrl = CtrlSeg::new(
            Opcode::ATOMIC_MASKED_FA,
            0x1234,
            0xab_cdef,
            5,
            flags::CQ_UPDATE,
        )
        .with_opmod(masked_atomic_opmod(8))
        .with_stream(0x0102)
        .with_imm(Be32::new(0x0a0b_0c0d));
        let expected = [
            9, 0x12, 0x34, 0x15, 0xab, 0xcd, 0xef, 5, 0, 1, 2, 8, 10, 11, 12, 13,
        ];
        assert_eq!(ctrl.as_bytes(), expected);
        assert_eq!(
            (ctrl.index(), ctrl.qpn(), ctrl.blocks()),
            (0x1234, 0xab_cdef, 2)
        );
    }

    #[test]
    fn a_zero_byte_count_means_two_gibibytes() {
        assert_eq!(DataSeg::new(0, 0, 1).effective_len(), 2 << 30);
    }
}

//! Completion queue entries (CQEs).
//!
//! In a 128-byte CQE these layouts are the second half. The adapter writes `op_own` last, with
//! the owner bit `(index / entries) & 1`.

use crate::{Be16, Be32, Be64, MASK_24, Opcode};

/// Bits of the last byte of a CQE, below the opcode.
pub mod op_own {
    /// Flips with each lap of the ring.
    pub const OWNER: u8 = 1;
    /// The sender asked for a solicited event.
    pub const SOLICITED: u8 = 1 << 1;
    /// The data, up to 32 bytes, is at the start of the 64-byte fields.
    pub const INLINE_SCATTER_32: u8 = 1 << 2;
    /// The data, up to 64 bytes, is in the first half of a 128-byte CQE.
    pub const INLINE_SCATTER_64: u8 = 1 << 3;
    /// The format field. Both bits together mark a compressed CQE.
    pub const FORMAT_MASK: u8 = INLINE_SCATTER_32 | INLINE_SCATTER_64;
    /// Set in the error opcodes, and in [`CqeOpcode::INVALID`](super::CqeOpcode::INVALID).
    pub const ERROR: u8 = 1 << 7;
}

/// Bits of [`Cqe64::flags_rqpn`].
pub mod rqpn_flags {
    /// The GRH or IP header is in the receive buffer.
    pub const L3_IN_DATA: u32 = 1 << 28;
    /// The GRH or IP header is in the CQE.
    pub const L3_IN_CQE: u32 = 1 << 29;
    /// On RoCE, in place of the SL: an IPv6 packet.
    pub const ROCE_IPV6: u32 = 1 << 24;
    /// On RoCE, in place of the SL: an IPv4 packet.
    pub const ROCE_IPV4: u32 = 1 << 25;
    /// On RoCE, in place of the SL: the packet has a UDP header (RoCE v2).
    pub const ROCE_UDP: u32 = 1 << 27;
}

/// Bits of [`Cqe64::byte_cnt`] for a packet that took a stride of a multi-packet receive queue.
pub mod packet_flags {
    /// The bytes in the packet.
    pub const LEN_MASK: u32 = 0xffff;
    /// It starts a message.
    pub const FIRST: u32 = 1 << 29;
    /// It ends one.
    pub const LAST: u32 = 1 << 30;
    /// There was no packet: the adapter has passed the stride over.
    pub const FILLER: u32 = 1 << 31;
}

/// Bytes at the start of every UD receive buffer that are kept for the GRH.
pub const GRH_SIZE: usize = 40;

byte_code! {
    /// What a CQE reports (`MLX5_CQE_*`).
    CqeOpcode {
        /// A send WQE completed, and with it all earlier ones.
        REQ = 0, "REQ";
        /// An RDMA write with immediate data arrived.
        RESP_WR_IMM = 1, "RESP_WR_IMM";
        /// A send arrived.
        RESP_SEND = 2, "RESP_SEND";
        /// A send with immediate data arrived.
        RESP_SEND_IMM = 3, "RESP_SEND_IMM";
        /// A send that invalidated a key arrived.
        RESP_SEND_INV = 4, "RESP_SEND_INV";
        /// The CQ moved to a new ring.
        RESIZE_CQ = 5, "RESIZE_CQ";
        /// A tag-matching list operation completed.
        NO_PACKET = 6, "NO_PACKET";
        /// A signature check failed.
        SIG_ERR = 12, "SIG_ERR";
        /// A send WQE failed; read the entry as an [`ErrorCqe`].
        REQ_ERR = 13, "REQ_ERR";
        /// A receive WQE failed; read the entry as an [`ErrorCqe`].
        RESP_ERR = 14, "RESP_ERR";
        /// Never written by the adapter: what software fills a new ring with.
        INVALID = 15, "INVALID";
    }
}

byte_code! {
    /// Why a WQE failed (`MLX5_CQE_SYNDROME_*`).
    Syndrome {
        /// The message does not fit the buffer, the MTU or the largest message size.
        LOCAL_LENGTH = 0x01, "local length error";
        /// The WQE is malformed, or not allowed on this QP.
        LOCAL_QP_OP = 0x02, "local QP operation error";
        /// A data segment lies outside its key, or the key lacks a right.
        LOCAL_PROTECTION = 0x04, "local protection error";
        /// The QP was in the error state. The WQE may have run all the same.
        FLUSHED = 0x05, "work request flushed";
        /// A key could not be bound.
        MW_BIND = 0x06, "memory window bind error";
        /// The peer's reply did not match the request.
        BAD_RESPONSE = 0x10, "bad response";
        /// An arriving RDMA write with immediate data broke a key's rules.
        LOCAL_ACCESS = 0x11, "local access error";
        /// The peer refused the request's form, length or alignment.
        REMOTE_INVALID_REQUEST = 0x12, "remote invalid request";
        /// The remote key is wrong, too short or lacks a right.
        REMOTE_ACCESS = 0x13, "remote access error";
        /// The peer failed while it served the request.
        REMOTE_OP = 0x14, "remote operation error";
        /// The peer never answered.
        RETRY_EXCEEDED = 0x15, "transport retry count exceeded";
        /// The peer had no receive WQE, for too long.
        RNR_RETRY_EXCEEDED = 0x16, "RNR retry count exceeded";
        /// The sender gave up a message half way.
        REMOTE_ABORTED = 0x22, "remote aborted";
    }
}

/// [`ErrorCqe::vendor_syndrome`] of an on-demand paging fault.
pub const VENDOR_SYNDROME_ODP: u8 = 0x93;
/// [`ErrorCqe::vendor_syndrome`] of a DC message abandoned on a sequence error.
pub const VENDOR_SYNDROME_PSN: u8 = 0x99;

layouts! {
    /// A successful completion (`mlx5_cqe64`). Scattered data overwrites the first 32 bytes.
    pub struct Cqe64 {
        /// Unused here.
        pub reserved0: [u8; 2],
        /// The WQE of a multi-packet receive queue.
        pub wqe_id: Be16,
        /// Unused here.
        pub reserved4: [u8; 13],
        /// The path bits of the destination LID.
        pub ml_path: u8,
        /// Unused here.
        pub reserved18: [u8; 2],
        /// The data segment that the packet took, in a multi-packet receive queue.
        pub stride_index: Be16,
        /// The sender's LID.
        pub slid: Be16,
        /// [`rqpn_flags`], the SL (bits 24 to 27) and the sender's QP number.
        pub flags_rqpn: Be32,
        /// Ethernet checksum results.
        pub hds_ip_ext: u8,
        /// Ethernet header types.
        pub l4_hdr_type_etc: u8,
        /// Ethernet VLAN tag.
        pub vlan_info: Be16,
        /// The QP's user index (CQE version 1), or the SRQ number (version 0).
        pub srqn_uidx: Be32,
        /// Immediate data, an invalidated key, or the P_Key index.
        pub imm_inval_pkey: Be32,
        /// The offload that wrote this entry, such as tag matching.
        pub app: u8,
        /// The offload's operation.
        pub app_op: u8,
        /// The offload's detail.
        pub app_info: Be16,
        /// Bytes received or read. On UD it includes [`GRH_SIZE`].
        pub byte_cnt: Be32,
        /// The adapter's clock.
        pub timestamp: Be64,
        /// The send WQE's opcode (8 bits), then the QP or DCT number.
        pub sop_drop_qpn: Be32,
        /// Send: the counter of the WQE's first block. Receive: the WQE's index in a linked
        /// SRQ, and a running count otherwise.
        pub wqe_counter: Be16,
        /// Checksum.
        pub signature: u8,
        /// The [`CqeOpcode`] (4 bits), then [`op_own`].
        pub op_own: u8,
    }

    /// What sets a compressed completion apart from the one before it.
    pub struct MiniCqe {
        /// As in [`Cqe64`], for a send.
        pub wqe_counter: Be16,
        /// The opcode of a send's WQE.
        pub wqe_opcode: u8,
        /// Unused.
        pub reserved: u8,
        /// As in [`Cqe64`].
        pub byte_cnt: Be32,
    }

    /// Compressed completions, in the first of as many entries (the enhanced layout).
    pub struct MiniCqeBlock {
        /// The completions.
        pub minis: [MiniCqe; 7],
        /// Unused.
        pub reserved: [u8; 6],
        /// The lap of the ring. In a CQ that compresses, [`Cqe64::signature`] is that too, and
        /// takes the owner bit's place.
        pub lap: u8,
        /// Their number less one (4 bits), then [`op_own::FORMAT_MASK`].
        pub op_own: u8,
    }

    /// A failed completion (`mlx5_err_cqe`).
    pub struct ErrorCqe {
        /// Unused.
        pub reserved0: [u8; 32],
        /// As in [`Cqe64`].
        pub srqn_uidx: Be32,
        /// Unused.
        pub reserved36: [u8; 16],
        /// For the vendor's support.
        pub hw_syndrome: u8,
        /// For the vendor's support.
        pub hw_syndrome_type: u8,
        /// The vendor's refinement of `syndrome`.
        pub vendor_syndrome: u8,
        /// The cause.
        pub syndrome: Syndrome,
        /// The send WQE's opcode (8 bits), then the QP or DCT number.
        pub s_wqe_opcode_qpn: Be32,
        /// As in [`Cqe64`].
        pub wqe_counter: Be16,
        /// Checksum.
        pub signature: u8,
        /// As in [`Cqe64`].
        pub op_own: u8,
    }
}

assert_layout!(
    Cqe64, 64, wqe_id @ 2, ml_path @ 17, slid @ 22, flags_rqpn @ 24, srqn_uidx @ 32,
    imm_inval_pkey @ 36, app @ 40, byte_cnt @ 44, timestamp @ 48, sop_drop_qpn @ 56,
    wqe_counter @ 60, op_own @ 63,
);
assert_layout!(
    ErrorCqe, 64, srqn_uidx @ 32, hw_syndrome @ 52, vendor_syndrome @ 54, syndrome @ 55,
    s_wqe_opcode_qpn @ 56, wqe_counter @ 60, op_own @ 63,
);

assert_layout!(MiniCqe, 8, wqe_opcode @ 2, byte_cnt @ 4);
assert_layout!(MiniCqeBlock, 64, lap @ 62, op_own @ 63);

impl MiniCqe {
    /// What is kept of `cqe`.
    pub fn of(cqe: &Cqe64) -> Self {
        let mut mini = Self {
            byte_cnt: cqe.byte_cnt,
            ..Self::default()
        };
        if cqe.opcode() == CqeOpcode::REQ {
            (mini.wqe_counter, mini.wqe_opcode) = (cqe.wqe_counter, cqe.wqe_opcode().0);
        }
        mini
    }

    /// The completion that this stands for, after `previous`. Receives count up by one.
    #[inline]
    pub fn restore(&self, previous: &Cqe64) -> Cqe64 {
        let mut cqe = Cqe64 {
            byte_cnt: self.byte_cnt,
            ..*previous
        };
        if cqe.opcode() == CqeOpcode::REQ {
            cqe.wqe_counter = self.wqe_counter;
            cqe.sop_drop_qpn = (u32::from(self.wqe_opcode) << 24 | cqe.qpn()).into();
        } else {
            cqe.wqe_counter = cqe.wqe_counter.get().wrapping_add(1).into();
        }
        cqe
    }
}

impl Cqe64 {
    /// What the entry reports.
    #[inline]
    pub const fn opcode(&self) -> CqeOpcode {
        CqeOpcode(self.op_own >> 4)
    }

    /// Whether to read the entry with [`Cqe64::as_error`].
    #[inline]
    pub const fn is_error(&self) -> bool {
        matches!(self.opcode(), CqeOpcode::REQ_ERR | CqeOpcode::RESP_ERR)
    }

    /// The same bytes as a failed completion.
    #[inline]
    pub fn as_error(&self) -> &ErrorCqe {
        zerocopy::transmute_ref!(self)
    }

    /// The QP or DCT that the entry belongs to.
    #[inline]
    pub const fn qpn(&self) -> u32 {
        self.sop_drop_qpn.get() & MASK_24
    }

    /// The opcode of the completed send WQE.
    #[inline]
    pub const fn wqe_opcode(&self) -> Opcode {
        Opcode((self.sop_drop_qpn.get() >> 24) as u8)
    }

    /// The user index that the QP was created with.
    #[inline]
    pub const fn user_index(&self) -> u32 {
        self.srqn_uidx.get() & MASK_24
    }

    /// The sender's QP number. Not valid with [`op_own::INLINE_SCATTER_32`].
    #[inline]
    pub const fn source_qpn(&self) -> u32 {
        self.flags_rqpn.get() & MASK_24
    }

    /// Whether the packet had a GRH or IP header. Not valid with [`op_own::INLINE_SCATTER_32`].
    #[inline]
    pub const fn has_grh(&self) -> bool {
        self.flags_rqpn.get() & (rqpn_flags::L3_IN_DATA | rqpn_flags::L3_IN_CQE) != 0
    }
}

impl ErrorCqe {
    /// The QP or DCT that the entry belongs to.
    #[inline]
    pub const fn qpn(&self) -> u32 {
        self.s_wqe_opcode_qpn.get() & MASK_24
    }

    /// The opcode of the failed send WQE.
    #[inline]
    pub const fn wqe_opcode(&self) -> Opcode {
        Opcode((self.s_wqe_opcode_qpn.get() >> 24) as u8)
    }
}

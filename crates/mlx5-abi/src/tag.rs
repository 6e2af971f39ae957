//! Tag matching: the headers of its messages, its list operations, and its CQEs.
//!
//! The layouts are those of `tm_types.h` and `mlx5dv.h` (rdma-core). Tags, masks and contexts are
//! opaque bytes to the adapter, so only their users need agree on an order.

use crate::{Be16, Be32, Be64};

/// `Cqe64::app` of every CQE of a tag-matching queue.
pub const APP: u8 = 1;
/// The most that a rendezvous request may have, with its headers.
pub const MAX_RENDEZVOUS_REQUEST: usize = 64;

byte_code! {
    /// What a message is to the matching engine: its first byte.
    Protocol {
        /// It is not matched.
        NO_TAG = 0, "NO_TAG";
        /// A [`RendezvousHeader`] follows the [`TagHeader`].
        RENDEZVOUS = 1, "RNDV";
        /// The data of the rendezvous with this context has been read.
        FINISHED = 2, "FIN";
        /// The data follows the [`TagHeader`].
        EAGER = 3, "EAGER";
    }
}

byte_code! {
    /// [`ListSeg::op`].
    ListOp {
        /// Only reports the count of unexpected messages.
        SYNC = 0x00, "NOP";
        /// Adds an entry at the tail. One data segment follows.
        APPEND = 0x10, "APPEND";
        /// Removes an entry, unless a message has taken it.
        REMOVE = 0x20, "REMOVE";
    }
}

byte_code! {
    /// `Cqe64::app_op`. Those that concern an entry have its index in `Cqe64::app_info`.
    Outcome {
        /// A message took an entry, and its data is to come. The CQE starts with its [`TagHeader`].
        CONSUMED = 0x1, "CONSUMED";
        /// The data has come.
        EXPECTED = 0x2, "EXPECTED";
        /// A message matched nothing, and is in a receive WQE.
        UNEXPECTED = 0x3, "UNEXPECTED";
        /// A message that is not for matching is in a receive WQE.
        NO_TAG = 0x4, "NO_TAG";
        /// [`ListOp::APPEND`] ran. This and the next two start with a [`ListCqe`].
        APPEND = 0x5, "APPEND";
        /// [`ListOp::REMOVE`] ran.
        REMOVE = 0x6, "REMOVE";
        /// [`ListOp::SYNC`] ran.
        SYNC = 0x7, "NOOP";
        /// As `CONSUMED`, for a rendezvous that is left to software.
        CONSUMED_NOT_READ = 0x9, "CONSUMED_SW_RNDV";
        /// `CONSUMED` and `EXPECTED` in one.
        CONSUMED_WHOLE = 0xa, "CONSUMED_MSG";
        /// A rendezvous took an entry too small for its data. The entry's buffer has its headers.
        CONSUMED_WHOLE_NOT_READ = 0xb, "CONSUMED_MSG_SW_RNDV";
        /// The data will not come.
        CANCELED = 0xc, "MSG_COMPLETION_CANCELED";
    }
}

layouts! {
    /// Starts every tagged message (`ibv_tmh`).
    pub struct TagHeader {
        /// The kind of message.
        pub protocol: Protocol,
        /// Ignored by the adapter.
        pub spare: [u8; 3],
        /// For the receiver. The answer to a rendezvous repeats it.
        pub context: [u8; 4],
        /// What is matched.
        pub tag: [u8; 8],
    }

    /// Where the data of a rendezvous is (`ibv_rvh`).
    pub struct RendezvousHeader {
        /// Its address.
        pub addr: Be64,
        /// The key to read it with.
        pub rkey: Be32,
        /// Its length.
        pub len: Be32,
    }

    /// Follows the [`RendezvousHeader`] on DC, and names the sender's DCT (`ibv_ravh`).
    pub struct ReturnHeader {
        /// The SL (4 bits), 4 unused bits, and the DCT's number.
        pub sl_dct: Be32,
        /// Zero.
        pub reserved: [u8; 4],
        /// The DCT's access key.
        pub dc_key: Be64,
    }

    /// Follows the control segment of a `TAG_MATCHING` WQE (`mlx5_wqe_tm_seg`).
    pub struct ListSeg {
        /// What to do.
        pub op: ListOp,
        /// [`ListSeg::WANTS_CQE`] and [`ListSeg::HAS_COUNT`].
        pub flags: u8,
        /// The entry to remove, or the one that the next append will fill. The first fills 0.
        pub index: Be16,
        /// Zero.
        pub reserved4: [u8; 2],
        /// The unexpected messages that software has seen. While that differs from the adapter's
        /// count, new entries match nothing.
        pub unexpected: Be16,
        /// Zero.
        pub reserved8: [u8; 8],
        /// The tag to match.
        pub tag: [u8; 8],
        /// The bits that must be equal.
        pub mask: [u8; 8],
    }

    /// Starts the CQE of a list operation (`mlx5_tm_cqe`).
    pub struct ListCqe {
        /// [`ListCqe::SUCCESS`], or zero for a removal that came too late.
        pub success: Be32,
        /// The adapter's count of unexpected messages.
        pub unexpected: Be16,
    }
}

assert_layout!(TagHeader, 16, context @ 4, tag @ 8);
assert_layout!(RendezvousHeader, 16, rkey @ 8, len @ 12);
assert_layout!(ReturnHeader, 16, dc_key @ 8);
assert_layout!(ListSeg, 32, index @ 2, unexpected @ 6, tag @ 16, mask @ 24);

impl ListSeg {
    /// The operation has a CQE, whatever its control segment says.
    pub const WANTS_CQE: u8 = 0x80;
    /// [`ListSeg::unexpected`] is valid.
    pub const HAS_COUNT: u8 = 0x40;
}

impl ListCqe {
    /// `MLX5_TMC_SUCCESS`.
    pub const SUCCESS: u32 = 1 << 31;
}

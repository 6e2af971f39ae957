//! Segments of a UMR WQE, which changes a memory key from the send queue. Binding a memory window
//! and invalidating a key are UMRs.
//!
//! The WQE is a [`CtrlSeg`](crate::CtrlSeg) whose immediate is the key, a [`UmrCtrlSeg`], a
//! [`MkeyContextSeg`], and then the key's translation, padded to a block. That is a list of
//! [`KlmSeg`]s, or a [`RepeatBlockSeg`] and its [`RepeatEntrySeg`]s.

use crate::{Be16, Be32, Be64};

/// The most bytes that one [`KlmSeg`] covers.
pub const MAX_KLM_LEN: usize = 1 << 31;

/// Bits of [`UmrCtrlSeg::flags`].
pub mod flags {
    /// Fails if the key is tied to another QP.
    pub const CHECK_QPN: u8 = 1 << 3;
    /// The translation starts at [`translation_offset`](super::UmrCtrlSeg::translation_offset).
    pub const TRANSLATION_OFFSET: u8 = 1 << 4;
    /// Fails unless the key is free.
    pub const CHECK_FREE: u8 = 1 << 5;
    /// The translation is in the WQE.
    pub const INLINE: u8 = 1 << 7;
}

/// Bits of [`UmrCtrlSeg::mkey_mask`]: the fields of the key that change.
pub mod mask {
    /// The length.
    pub const LEN: u64 = 1 << 0;
    /// The address of the first byte.
    pub const START_ADDR: u64 = 1 << 6;
    /// The key's low byte.
    pub const MKEY: u64 = 1 << 13;
    /// The QP that the key is tied to.
    pub const QPN: u64 = 1 << 14;
    /// The right of local writes.
    pub const LOCAL_WRITE: u64 = 1 << 18;
    /// The right of remote reads.
    pub const REMOTE_READ: u64 = 1 << 19;
    /// The right of remote writes.
    pub const REMOTE_WRITE: u64 = 1 << 20;
    /// The right of atomics.
    pub const ATOMIC: u64 = 1 << 21;
    /// Whether the key is free.
    pub const FREE: u64 = 1 << 29;
    /// All four rights.
    pub const ACCESS: u64 = LOCAL_WRITE | REMOTE_READ | REMOTE_WRITE | ATOMIC;
}

/// Bits of [`MkeyContextSeg::access_flags`].
pub mod access {
    /// Local writes.
    pub const LOCAL_WRITE: u8 = 1 << 3;
    /// Remote reads.
    pub const REMOTE_READ: u8 = 1 << 4;
    /// Remote writes.
    pub const REMOTE_WRITE: u8 = 1 << 5;
    /// Atomics.
    pub const ATOMIC: u8 = 1 << 6;
}

layouts! {
    /// What a UMR changes (`mlx5_wqe_umr_ctrl_seg`).
    pub struct UmrCtrlSeg {
        /// See [`flags`].
        pub flags: u8,
        /// Zero.
        pub reserved0: [u8; 3],
        /// The segments of the translation, with its padding. Zero leaves the key's as it is.
        pub klm_octowords: Be16,
        /// Where the translation starts in the key, or else the size of a signature's format.
        pub translation_offset: Be16,
        /// See [`mask`].
        pub mkey_mask: Be64,
        /// Zero.
        pub reserved1: [u8; 32],
    }

    /// The new values of a key's fields (`mlx5_wqe_mkey_context_seg`).
    pub struct MkeyContextSeg {
        /// [`MkeyContextSeg::FREE`], or zero.
        pub free: u8,
        /// Ignored.
        pub reserved0: u8,
        /// See [`access`].
        pub access_flags: u8,
        /// Ignored.
        pub reserved1: u8,
        /// The only QP that may use the key, or all ones (24 bits), and the key's low byte (8).
        pub qpn_mkey: Be32,
        /// Fields that no [`mask`] bit here selects.
        pub reserved2: [u8; 8],
        /// The address by which WQEs name the first byte.
        pub start_addr: Be64,
        /// The length.
        pub len: Be64,
        /// Fields that no [`mask`] bit here selects.
        pub reserved3: [u8; 32],
    }

    /// A piece of another key (`mlx5_wqe_umr_klm_seg`).
    pub struct KlmSeg {
        /// Its length, up to [`MAX_KLM_LEN`].
        pub byte_count: Be32,
        /// That key.
        pub mkey: Be32,
        /// Address within that key.
        pub address: Be64,
    }

    /// Starts a translation that goes round its entries (`mlx5_wqe_umr_repeat_block_seg`).
    pub struct RepeatBlockSeg {
        /// The bytes of one round.
        pub byte_count: Be32,
        /// [`RepeatBlockSeg::OP`], where a [`KlmSeg`] has its key.
        pub op: Be32,
        /// The number of rounds.
        pub repeat_count: Be32,
        /// Zero.
        pub reserved: [u8; 2],
        /// The number of entries that follow.
        pub num_ent: Be16,
    }

    /// What each round takes from one key (`mlx5_wqe_umr_repeat_ent_seg`).
    pub struct RepeatEntrySeg {
        /// How far the address moves with each round.
        pub stride: Be16,
        /// The bytes that a round takes.
        pub byte_count: Be16,
        /// That key.
        pub memkey: Be32,
        /// The first round's address within that key.
        pub va: Be64,
    }
}

assert_layout!(UmrCtrlSeg, 48, klm_octowords @ 4, translation_offset @ 6, mkey_mask @ 8);
assert_layout!(MkeyContextSeg, 64, access_flags @ 2, qpn_mkey @ 4, start_addr @ 16, len @ 24);
assert_layout!(KlmSeg, 16, mkey @ 4, address @ 8);
assert_layout!(RepeatBlockSeg, 16, op @ 4, repeat_count @ 8, num_ent @ 14);
assert_layout!(RepeatEntrySeg, 16, byte_count @ 2, memkey @ 4, va @ 8);

impl MkeyContextSeg {
    /// A free key allows no access.
    pub const FREE: u8 = 1 << 6;
}

impl RepeatBlockSeg {
    /// Tells it from a [`KlmSeg`].
    pub const OP: u32 = 0x400;
}

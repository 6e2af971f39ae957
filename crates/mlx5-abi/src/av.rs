//! Address vectors: the destination of a UD or DC send WQE (`mlx5_wqe_av`).

use crate::{Be16, Be32, Be64, MASK_24};

layouts! {
    /// The first 16 bytes of an address vector: all of it, in the compact form.
    pub struct BaseAv {
        /// The DC key, or the Q_Key in the upper half.
        pub key: Be64,
        /// [`BaseAv::EXTENDED`], and the destination QP or DCT number.
        pub dqp_dct: Be32,
        /// Static rate (4 bits), then the SL (4); on RoCE the priority is in bits 1 to 3.
        pub stat_rate_sl: u8,
        /// Force loopback (1 bit), then the source LID's path bits (7).
        pub fl_mlid: u8,
        /// The destination LID; on RoCE v2 the UDP source port.
        pub rlid: Be16,
    }

    /// The routing part of an extended address vector.
    pub struct GrhAv {
        /// Unused.
        pub reserved: [u8; 4],
        /// The next hop's MAC address, on RoCE.
        pub rmac: [u8; 6],
        /// Traffic class.
        pub tclass: u8,
        /// Hop limit.
        pub hop_limit: u8,
        /// [`GrhAv::GRH_PRESENT`], the source GID index (bits 20 to 27), the flow label (0 to 19).
        pub grh_gid_fl: Be32,
        /// The destination GID.
        pub rgid: [u8; 16],
    }

    /// A full address vector, as `MLX5DV_OBJ_AH` gives it.
    pub struct AddressVector {
        /// The part that is always present.
        pub base: BaseAv,
        /// The part that a WQE has only with [`BaseAv::EXTENDED`].
        pub grh: GrhAv,
    }
}

assert_layout!(BaseAv, 16, dqp_dct @ 8, stat_rate_sl @ 12, fl_mlid @ 13, rlid @ 14);
assert_layout!(GrhAv, 32, rmac @ 4, tclass @ 10, hop_limit @ 11, grh_gid_fl @ 12, rgid @ 16);
assert_layout!(AddressVector, 48, grh @ 16);

impl BaseAv {
    /// Set in `dqp_dct` when a [`GrhAv`] follows (`MLX5_EXTENDED_UD_AV`).
    pub const EXTENDED: u32 = 1 << 31;

    /// The `key` field that carries `qkey`.
    #[inline]
    pub const fn key_from_qkey(qkey: u32) -> Be64 {
        Be64::new((qkey as u64) << 32)
    }

    /// The Q_Key of a UD destination.
    #[inline]
    pub const fn qkey(&self) -> u32 {
        (self.key.get() >> 32) as u32
    }

    /// The destination QP or DCT number.
    #[inline]
    pub const fn dest_qpn(&self) -> u32 {
        self.dqp_dct.get() & MASK_24
    }

    /// Whether a [`GrhAv`] follows in the WQE.
    #[inline]
    pub const fn is_extended(&self) -> bool {
        self.dqp_dct.get() & Self::EXTENDED != 0
    }

    /// The bytes that the vector takes in a WQE: 16 or 48.
    #[inline]
    pub const fn wqe_size(&self) -> usize {
        if self.is_extended() {
            size_of::<AddressVector>()
        } else {
            size_of::<Self>()
        }
    }
}

impl GrhAv {
    /// Set in `grh_gid_fl` to send a GRH on InfiniBand. On RoCE there always is one, and libmlx5
    /// leaves the bit clear.
    pub const GRH_PRESENT: u32 = 1 << 30;

    /// Whether [`GrhAv::GRH_PRESENT`] is set.
    #[inline]
    pub const fn has_grh(&self) -> bool {
        self.grh_gid_fl.get() & Self::GRH_PRESENT != 0
    }

    /// The index of the source GID in the port's table.
    #[inline]
    pub const fn sgid_index(&self) -> u8 {
        (self.grh_gid_fl.get() >> 20) as u8
    }

    /// The flow label.
    #[inline]
    pub const fn flow_label(&self) -> u32 {
        self.grh_gid_fl.get() & 0xf_ffff
    }
}

//! `CREATE_MKEY`: memory keys.

table! {
    /// `create_mkey_in`. The translation entries follow it.
    create_in[0x110] {
        /// The index to give the key, or 0 to let the firmware choose.
        INPUT_MKEY_INDEX: 0x48, 24;
        /// On-demand paging.
        PG_ACCESS: 0x60, 1;
        /// How many entries follow.
        TRANSLATIONS_OCTWORD_ACTUAL_SIZE: 0x300, 32;
        +
        /// An [`mkc`](super::mkc).
        MKC: 0x80, 0x200;
    }
}

table! {
    /// `mkc`, the context of a key.
    mkc[0x40] {
        /// The key awaits a UMR work request.
        FREE: 0x1, 1;
        /// The high bits of an [`access_mode`](super::access_mode).
        ACCESS_MODE_4_2: 0x3, 3;
        /// UMR work requests may change the key.
        UMR_EN: 0x10, 1;
        /// Remote atomics.
        A: 0x11, 1;
        /// Remote write.
        RW: 0x12, 1;
        /// Remote read.
        RR: 0x13, 1;
        /// Local write.
        LW: 0x14, 1;
        /// Local read.
        LR: 0x15, 1;
        /// The low bits of an [`access_mode`](super::access_mode).
        ACCESS_MODE_1_0: 0x16, 2;
        /// The only QP that may use the key, or all ones for any.
        QPN: 0x20, 24;
        /// The key's low byte.
        MKEY_7_0: 0x38, 8;
        /// The key spans the whole address space.
        LENGTH64: 0x60, 1;
        BSF_EN: 0x61, 1;
        /// A peer's send may invalidate the key.
        EN_RINVAL: 0x67, 1;
        PD: 0x68, 24;
        START_ADDR: 0x80, 64;
        LEN: 0xc0, 64;
        /// How many entries the key has room for.
        TRANSLATIONS_OCTWORD_SIZE: 0x1a0, 32;
        /// The bytes that each KSM entry covers.
        LOG_ENTITY_SIZE: 0x1db, 5;
    }
}

table! {
    /// `klm`, one translation entry of an indirect key.
    klm[0x10] {
        /// Unused by KSM, whose entries all have one size.
        BYTE_COUNT: 0x0, 32;
        MKEY: 0x20, 32;
        ADDRESS: 0x40, 64;
    }
}

values! {
    /// How a key translates addresses.
    access_mode: u8 {
        /// By a list of pages.
        MTT = 0x1;
        /// By a list of other keys, each with its own length.
        KLM = 0x2;
        /// By a list of other keys, all with one length.
        KSM = 0x3;
    }
}

//! `CREATE_XRQ` and `SET_XRQ_DC_PARAMS_ENTRY`: shared receive queues that match tags.

table! {
    /// `create_xrq_in`.
    create_in[0x150] {
        +
        /// An [`xrqc`](super::xrqc).
        XRQC: 0x80, 0xa00;
    }
}

table! {
    /// `xrqc`, the context of a queue.
    xrqc[0x140] {
        /// 1 for tag matching.
        TOPOLOGY: 0x14, 4;
        /// 1 if the adapter carries out rendezvous.
        OFFLOAD: 0x1c, 4;
        USER_INDEX: 0x28, 24;
        CQN: 0x48, 24;
        /// It serves a DCT.
        DC: 0x7f, 1;
        LOG_MATCHING_LIST_SZ: 0x100, 4;
        +
        /// A [`wq`](crate::cmd::rmp::wq).
        WQ: 0x400, 0x600;
    }
}

table! {
    /// `set_xrq_dc_params_entry_in`: how the adapter reads the data of a rendezvous on DC.
    dc_params_in[0x30] {
        ACK_TIMEOUT: 0x83, 5;
        MTU: 0x8d, 3;
        PKEY_TABLE_INDEX: 0x90, 16;
        CNAK_REVERSE_SL: 0xac, 4;
        REVERSE_SL: 0xb4, 4;
        SL: 0xbc, 4;
        DC_ACCESS_KEY: 0xc0, 64;
    }
}

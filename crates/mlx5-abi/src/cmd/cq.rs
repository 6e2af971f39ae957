//! `CREATE_CQ`: completion queues.

table! {
    /// `create_cq_in`.
    create_in[0x110] {
        CQ_UMEM_OFFSET: 0x280, 64;
        CQ_UMEM_ID: 0x2c0, 32;
        +
        /// A [`cqc`](super::cqc).
        CQC: 0x80, 0x200;
    }
}

table! {
    /// `cqc`, the context of a completion queue.
    cqc[0x40] {
        /// 0 for 64-byte entries, 1 for 128.
        CQE_SZ: 0x8, 3;
        /// Collapse all completions into the first entry.
        CC: 0xb, 1;
        /// Ignore overrun.
        OI: 0xe, 1;
        CQE_COMP_EN: 0x11, 1;
        /// 1 for enhanced compression.
        CQE_COMP_LAYOUT: 0x19, 7;
        DBR_UMEM_ID: 0x20, 32;
        LOG_CQ_SIZE: 0x63, 5;
        UAR_PAGE: 0x68, 24;
        /// The event queue for completion events.
        C_EQN: 0xb8, 8;
        /// An offset into the doorbell record's umem.
        DBR_ADDR: 0x1c0, 64;
    }
}

//! `CREATE_RMP`: receive memory pools, the firmware's shared receive queues.

table! {
    /// `create_rmp_in`.
    create_in[0x110] {
        +
        /// An [`rmpc`](super::rmpc).
        RMPC: 0x100, 0x780;
    }
}

table! {
    /// `rmpc`, the context of a pool.
    rmpc[0xf0] {
        /// One of [`state`](super::state).
        STATE: 0x8, 4;
        /// Cyclic WQEs have no next segment.
        BASIC_CYCLIC_RCV_WQE: 0x20, 1;
        +
        /// A [`wq`](super::wq).
        WQ: 0x180, 0x600;
    }
}

table! {
    /// `wq`, a ring of WQEs.
    wq[0xc0] {
        /// One of [`wq_type`](super::wq_type).
        WQ_TYPE: 0x0, 4;
        WQ_SIGNATURE: 0x4, 1;
        /// The low watermark, which arms the limit event.
        LWM: 0x30, 16;
        PD: 0x48, 24;
        /// An offset into the doorbell record's umem.
        DBR_ADDR: 0x80, 64;
        LOG_WQ_STRIDE: 0x10c, 4;
        LOG_WQ_SZ: 0x11b, 5;
        /// Less 9, in two's complement.
        LOG_WQE_NUM_OF_STRIDES: 0x134, 4;
        /// Less 6.
        LOG_WQE_STRIDE_SIZE: 0x13d, 3;
        DBR_UMEM_ID: 0x140, 32;
        WQ_UMEM_ID: 0x160, 32;
    }
}

values! {
    /// Values of [`rmpc::STATE`].
    state: u8 {
        RDY = 0x1;
    }
}

values! {
    /// Values of [`wq::WQ_TYPE`].
    wq_type: u8 {
        LINKED_LIST = 0x0;
        CYCLIC = 0x1;
        /// With either: each packet takes one data segment of a WQE, and has its own CQE.
        MULTI_PACKET = 0x2;
    }
}

//! `QUERY_LAG` and `QUERY_HCA_VPORT_CONTEXT`: how a port meets its fabric.

table! {
    /// `query_lag_out`.
    lag_out[0x10] {
        /// 0 if each QP's affinity picks its port; otherwise a hash of the headers does.
        PORT_SELECT_MODE: 0x55, 3;
        /// Not 0 if ports are bonded.
        LAG_STATE: 0x5d, 3;
        /// The port that stands in for port 2: itself, while its link is up.
        TX_REMAP_AFFINITY_2: 0x74, 4;
        TX_REMAP_AFFINITY_1: 0x7c, 4;
    }
}

table! {
    /// `query_hca_vport_context_in`.
    vport_in[0x10] {
        PORT_NUM: 0x4c, 4;
    }
}

table! {
    /// `query_hca_vport_context_out`.
    vport_out[0x20c] {
        /// A bit for each service level on which switches route adaptively.
        OOO_SL_MASK: 0x310, 16;
    }
}

//! Our attributes as rdma-core's structures.

use std::ffi::c_int;

use mlx5dv_sys::*;
use uct_api::Access;

use super::handle::Zeroed;
use crate::addr::PathAttr;
use crate::driver::{QpChange, QpState};

pub fn access_flags(access: Access) -> ibv_access_flags {
    let rights = [
        (Access::LOCAL_WRITE, IBV_ACCESS_LOCAL_WRITE),
        (Access::REMOTE_WRITE, IBV_ACCESS_REMOTE_WRITE),
        (Access::REMOTE_READ, IBV_ACCESS_REMOTE_READ),
        (Access::REMOTE_ATOMIC, IBV_ACCESS_REMOTE_ATOMIC),
        (Access::RELAXED_ORDERING, IBV_ACCESS_RELAXED_ORDERING),
        (Access::ON_DEMAND, IBV_ACCESS_ON_DEMAND),
    ];
    rights
        .into_iter()
        .filter(|&(ours, _)| access.contains(ours))
        .map(|(_, flag)| flag)
        .sum()
}

pub fn ah_attr(path: &PathAttr) -> ibv_ah_attr {
    let mut attr = ibv_ah_attr {
        dlid: path.dlid,
        sl: path.service_level,
        src_path_bits: path.src_path_bits,
        port_num: path.port,
        ..Zeroed::zeroed()
    };
    if let Some(route) = path.route {
        attr.is_global = 1;
        attr.grh = ibv_global_route {
            dgid: ibv_gid { raw: route.dgid.0 },
            flow_label: route.flow_label,
            sgid_index: route.sgid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
        };
    }
    attr
}

/// The arguments of `ibv_modify_qp`.
pub fn qp_attr(state: QpState, change: &QpChange) -> (ibv_qp_attr, c_int) {
    let mut attr = ibv_qp_attr::zeroed();
    let mut mask = IBV_QP_STATE;
    attr.qp_state = match state {
        QpState::Reset => IBV_QPS_RESET,
        QpState::Init => IBV_QPS_INIT,
        QpState::ReadyToReceive => IBV_QPS_RTR,
        QpState::ReadyToSend => IBV_QPS_RTS,
        QpState::Error => IBV_QPS_ERR,
    };
    macro_rules! set {
        ($($bit:ident: $field:ident = $value:expr;)*) => {$(
            if let Some(value) = $value {
                attr.$field = value;
                mask |= $bit;
            }
        )*};
    }
    set! {
        IBV_QP_CUR_STATE: cur_qp_state = change.after_send_error.then_some(IBV_QPS_SQE);
        IBV_QP_PORT: port_num = change.port;
        IBV_QP_PKEY_INDEX: pkey_index = change.pkey_index;
        IBV_QP_ACCESS_FLAGS: qp_access_flags = change.access.map(access_flags);
        IBV_QP_QKEY: qkey = change.qkey;
        IBV_QP_AV: ah_attr = change.path.as_ref().map(ah_attr);
        IBV_QP_PATH_MTU: path_mtu = change.path.map(|path| path.mtu as ibv_mtu);
        IBV_QP_DEST_QPN: dest_qp_num = change.dest_qpn;
        IBV_QP_RQ_PSN: rq_psn = change.rq_psn;
        IBV_QP_SQ_PSN: sq_psn = change.sq_psn;
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic = change.max_dest_rd_atomic;
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic = change.max_rd_atomic;
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer = change.min_rnr_timer;
        IBV_QP_TIMEOUT: timeout = change.timeout;
        IBV_QP_RETRY_CNT: retry_cnt = change.retry_count;
        IBV_QP_RNR_RETRY: rnr_retry = change.rnr_retry;
    }
    (attr, mask.cast_signed())
}

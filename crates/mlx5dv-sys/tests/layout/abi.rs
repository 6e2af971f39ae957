//! `mlx5-abi`'s layouts and codes, as far as `mlx5dv.h` has them.

use std::mem::offset_of;

use mlx5_abi::cqe::{self, op_own};
use mlx5_abi::wqe::{self, flags};
use mlx5_abi::*;

use crate::{Assertions, size_of_field};

#[test]
#[ignore = "needs a C compiler and rdma-core's headers"]
fn segments_and_cqes_match_the_headers() {
    let mut c = Assertions::default();
    macro_rules! layout {
        ($rust:ty = $c_name:ident: $($($field:ident).+ $(as $c_field:ident)?),*) => {{
            let c_type = concat!("struct ", stringify!($c_name));
            c.holds(format!("sizeof({c_type}) == {}", size_of::<$rust>()));
            $(
                let names = [$(stringify!($field),)+ $(stringify!($c_field))?];
                // SAFETY: the closure is never called; it only names the field's type.
                let size = size_of_field(|whole: *const $rust| unsafe { &raw const (*whole).$($field).+ });
                c.field(c_type, names[names.len() - 1], offset_of!($rust, $($field).+), size);
            )*
        }};
    }
    layout!(CtrlSeg = mlx5_wqe_ctrl_seg:
        opmod_idx_opcode, qpn_ds, signature, dci_stream_channel_id, fm_ce_se, imm);
    layout!(RemoteAddrSeg = mlx5_wqe_raddr_seg: addr as raddr, rkey);
    layout!(AtomicSeg = mlx5_wqe_atomic_seg: swap_add, compare);
    layout!(DataSeg = mlx5_wqe_data_seg: byte_count, lkey, addr);
    layout!(InlineSeg = mlx5_wqe_inl_data_seg: byte_count);
    layout!(SrqNextSeg = mlx5_wqe_srq_next_seg: next_wqe_index, signature);
    layout!(umr::UmrCtrlSeg = mlx5_wqe_umr_ctrl_seg:
        flags, klm_octowords, translation_offset, mkey_mask);
    layout!(umr::MkeyContextSeg = mlx5_wqe_mkey_context_seg:
        free, access_flags, qpn_mkey, start_addr, len);
    layout!(umr::KlmSeg = mlx5_wqe_umr_klm_seg: byte_count, mkey, address);
    layout!(umr::RepeatBlockSeg = mlx5_wqe_umr_repeat_block_seg:
        byte_count, op, repeat_count, num_ent);
    layout!(umr::RepeatEntrySeg = mlx5_wqe_umr_repeat_ent_seg: stride, byte_count, memkey, va);
    layout!(AddressVector = mlx5_wqe_av:
        base.key, base.dqp_dct, base.stat_rate_sl, base.fl_mlid, base.rlid,
        grh.rmac, grh.tclass, grh.hop_limit, grh.grh_gid_fl, grh.rgid);
    layout!(Cqe64 = mlx5_cqe64:
        wqe_id, ml_path, slid, flags_rqpn, hds_ip_ext, l4_hdr_type_etc, vlan_info, srqn_uidx,
        imm_inval_pkey, app, app_op, app_info, byte_cnt, timestamp, sop_drop_qpn, wqe_counter,
        signature, op_own);
    layout!(ErrorCqe = mlx5_err_cqe:
        srqn_uidx as srqn, vendor_syndrome as vendor_err_synd, syndrome, s_wqe_opcode_qpn,
        wqe_counter, signature, op_own);
    c.check();
}

#[test]
#[ignore = "needs a C compiler and rdma-core's headers"]
fn codes_match_the_headers() {
    let mut c = Assertions::default();
    macro_rules! codes {
        ($type:ident $prefix:literal: $($name:ident $(as $c_name:ident)?),*) => {$(
            let names = [stringify!($name), $(stringify!($c_name))?];
            c.holds(format!("{}{} == {}", $prefix, names[names.len() - 1], $type::$name.0));
        )*};
    }
    macro_rules! values {
        ($($c_name:literal = $value:expr,)*) => {$(
            c.holds(format!("(uint32_t)({}) == {}", $c_name, $value));
        )*};
    }
    codes!(Opcode "MLX5_OPCODE_":
        NOP, SEND_INVAL, RDMA_WRITE, RDMA_WRITE_IMM, SEND, SEND_IMM, RDMA_READ, ATOMIC_CS,
        ATOMIC_FA, ATOMIC_MASKED_CS, ATOMIC_MASKED_FA, LOCAL_INVAL, UMR, TAG_MATCHING, MMO);
    codes!(CqeOpcode "MLX5_CQE_":
        REQ, RESP_WR_IMM, RESP_SEND, RESP_SEND_IMM, RESP_SEND_INV, RESIZE_CQ, NO_PACKET, SIG_ERR,
        REQ_ERR, RESP_ERR, INVALID);
    codes!(Syndrome "MLX5_CQE_SYNDROME_":
        LOCAL_LENGTH as LOCAL_LENGTH_ERR, LOCAL_QP_OP as LOCAL_QP_OP_ERR,
        LOCAL_PROTECTION as LOCAL_PROT_ERR, FLUSHED as WR_FLUSH_ERR, MW_BIND as MW_BIND_ERR,
        BAD_RESPONSE as BAD_RESP_ERR, LOCAL_ACCESS as LOCAL_ACCESS_ERR,
        REMOTE_INVALID_REQUEST as REMOTE_INVAL_REQ_ERR, REMOTE_ACCESS as REMOTE_ACCESS_ERR,
        REMOTE_OP as REMOTE_OP_ERR, RETRY_EXCEEDED as TRANSPORT_RETRY_EXC_ERR,
        RNR_RETRY_EXCEEDED as RNR_RETRY_EXC_ERR, REMOTE_ABORTED as REMOTE_ABORTED_ERR);
    values! {
        "MLX5_SEND_WQE_BB" = wqe::BLOCK_SIZE,
        "MLX5_INVALID_LKEY" = wqe::INVALID_LKEY,
        "MLX5_INLINE_SEG" = InlineSeg::FLAG,
        "MLX5_EXTENDED_UD_AV" = BaseAv::EXTENDED,
        "MLX5_WQE_CTRL_SOLICITED" = flags::SOLICITED,
        "MLX5_WQE_CTRL_CQ_UPDATE" = flags::CQ_UPDATE,
        "MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE" = flags::INITIATOR_SMALL_FENCE,
        "MLX5_WQE_CTRL_FENCE" = flags::SMALL_AND_FENCE,
        "MLX5_WQE_UMR_CTRL_FLAG_INLINE" = umr::flags::INLINE,
        "MLX5_WQE_UMR_CTRL_FLAG_CHECK_FREE" = umr::flags::CHECK_FREE,
        "MLX5_WQE_UMR_CTRL_FLAG_CHECK_QPN" = umr::flags::CHECK_QPN,
        "MLX5_WQE_UMR_CTRL_FLAG_TRNSLATION_OFFSET" = umr::flags::TRANSLATION_OFFSET,
        "MLX5_WQE_UMR_CTRL_MKEY_MASK_LEN" = umr::mask::LEN,
        "MLX5_WQE_UMR_CTRL_MKEY_MASK_START_ADDR" = umr::mask::START_ADDR,
        "MLX5_WQE_UMR_CTRL_MKEY_MASK_MKEY" = umr::mask::MKEY,
        "MLX5_WQE_UMR_CTRL_MKEY_MASK_QPN" = umr::mask::QPN,
        "MLX5_WQE_UMR_CTRL_MKEY_MASK_FREE" = umr::mask::FREE,
        "MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_LOCAL_WRITE" = umr::mask::LOCAL_WRITE,
        "MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_READ" = umr::mask::REMOTE_READ,
        "MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_REMOTE_WRITE" = umr::mask::REMOTE_WRITE,
        "MLX5_WQE_UMR_CTRL_MKEY_MASK_ACCESS_ATOMIC" = umr::mask::ATOMIC,
        "MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_LOCAL_WRITE" = umr::access::LOCAL_WRITE,
        "MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_READ" = umr::access::REMOTE_READ,
        "MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_REMOTE_WRITE" = umr::access::REMOTE_WRITE,
        "MLX5_WQE_MKEY_CONTEXT_ACCESS_FLAGS_ATOMIC" = umr::access::ATOMIC,
        "MLX5_WQE_MKEY_CONTEXT_FREE" = umr::MkeyContextSeg::FREE,
        "MLX5_CQE_OWNER_MASK" = op_own::OWNER,
        "MLX5_INLINE_SCATTER_32" = op_own::INLINE_SCATTER_32,
        "MLX5_INLINE_SCATTER_64" = op_own::INLINE_SCATTER_64,
        "MLX5_CQE_VENDOR_SYNDROME_ODP_PFAULT" = cqe::VENDOR_SYNDROME_ODP,
        "sizeof(struct ibv_grh)" = cqe::GRH_SIZE,
        "MLX5_RCV_DBR" = doorbell::QP_RECV_WORD,
        "MLX5_SND_DBR" = doorbell::QP_SEND_WORD,
        "MLX5_CQ_DOORBELL" = doorbell::UAR_CQ_DOORBELL,
        "MLX5_CQ_DB_REQ_NOT" = CqArm::new(0, 0, false).0,
        "MLX5_CQ_DB_REQ_NOT_SOL" = CqArm::new(0, 0, true).0,
    }
    c.check();
}

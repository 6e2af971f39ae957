//! Doorbell records, which are big-endian 32-bit words in host memory, and the UAR page, which
//! is device memory.

use crate::MASK_24;

/// Word of a QP's record that counts posted receive WQEs, modulo 2^16.
pub const QP_RECV_WORD: usize = 0;
/// Word of a QP's record that counts posted send blocks, modulo 2^16.
pub const QP_SEND_WORD: usize = 1;
/// Word of an SRQ's record that counts posted WQEs, modulo 2^16.
pub const SRQ_WORD: usize = 0;
/// Word of a CQ's record that counts consumed CQEs, modulo 2^24.
pub const CQ_CONSUMER_WORD: usize = 0;
/// Word of a CQ's record that holds the last [`CqArm`].
pub const CQ_ARM_WORD: usize = 1;

/// Bytes in a UAR page.
pub const UAR_PAGE_SIZE: usize = 4096;
/// Where in a UAR page [`CqArm::doorbell`] goes (`MLX5_CQ_DOORBELL`).
pub const UAR_CQ_DOORBELL: usize = 0x20;
/// Where in a UAR page the first BlueFlame register is (`MLX5_BF_OFFSET`).
pub const UAR_BLUEFLAME: usize = 0x800;
/// Bytes in a BlueFlame register: two buffers that writers use in turn.
pub const BLUEFLAME_REGISTER_SIZE: usize = 512;
/// Bytes in one buffer of a BlueFlame register: `mlx5dv_qp.bf.size`.
pub const BLUEFLAME_BUFFER_SIZE: usize = BLUEFLAME_REGISTER_SIZE / 2;
/// BlueFlame registers in a UAR page. libmlx5 hands out the first two.
pub const BLUEFLAME_REGISTERS: usize = 4;

const _: () =
    assert!(UAR_BLUEFLAME + BLUEFLAME_REGISTERS * BLUEFLAME_REGISTER_SIZE == UAR_PAGE_SIZE);

/// A request for one completion event, in host byte order.
///
/// Store it big-endian in [`CQ_ARM_WORD`], then store [`CqArm::doorbell`] big-endian at
/// [`UAR_CQ_DOORBELL`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CqArm(pub u32);

impl CqArm {
    const SOLICITED_ONLY: u32 = 1 << 24;

    /// Asks for an event once there is a CQE at or after `consumer_index`. `sequence` is the
    /// number of events that the CQ has raised so far.
    #[inline]
    pub const fn new(sequence: u32, consumer_index: u32, solicited_only: bool) -> Self {
        let command = if solicited_only {
            Self::SOLICITED_ONLY
        } else {
            0
        };
        Self((sequence & 3) << 28 | command | consumer_index & MASK_24)
    }

    /// The 64-bit UAR doorbell for CQ number `cqn`.
    #[inline]
    pub const fn doorbell(self, cqn: u32) -> u64 {
        (self.0 as u64) << 32 | cqn as u64
    }

    /// The event count, modulo 4.
    #[inline]
    pub const fn sequence(self) -> u32 {
        self.0 >> 28 & 3
    }

    /// The first CQE that software has not seen.
    #[inline]
    pub const fn consumer_index(self) -> u32 {
        self.0 & MASK_24
    }

    /// Whether only solicited and failed completions raise the event.
    #[inline]
    pub const fn is_solicited_only(self) -> bool {
        self.0 & Self::SOLICITED_ONLY != 0
    }
}

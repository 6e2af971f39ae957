//! The packet sequence numbers that an RC QP's WQEs take.
//!
//! They are read back from the ring whenever a WQE takes the slow path, which one does long before
//! the ring wraps. So the fast path pays nothing.

#![forbid(unsafe_code)]

use mlx5_abi::wqe::SEG_SIZE;
use mlx5_abi::{DataSeg, InlineSeg, MASK_24, Opcode};
use uct_ib_mlx5::ring::{SendRing, Wqe};

pub(crate) struct PsnCounter {
    /// The position of the first WQE that is not counted yet, and its PSN.
    counted: u16,
    psn: u32,
    mtu: u32,
}

impl PsnCounter {
    /// For a QP that has just been connected.
    pub(crate) fn new(ring: &SendRing, psn: u32, mtu: usize) -> PsnCounter {
        PsnCounter {
            counted: ring.produced(),
            psn,
            mtu: mtu as u32,
        }
    }

    /// Returns the PSN of the next WQE.
    #[cold]
    pub(crate) fn catch_up(&mut self, ring: &SendRing) -> u32 {
        while self.counted != ring.produced() {
            let control = ring.control(self.counted);
            let segments = usize::from(control.ds());
            let packets = |data| payload(ring, self.counted, data..segments).div_ceil(self.mtu);
            let packets = match control.opcode() {
                Opcode::NOP | Opcode::MMO => 0,
                Opcode::SEND | Opcode::SEND_IMM => packets(1).max(1),
                Opcode::RDMA_WRITE | Opcode::RDMA_READ => packets(2).max(1),
                _ => 1,
            };
            self.psn = (self.psn + packets) & MASK_24;
            self.counted = (self.counted).wrapping_add(Wqe::blocks_for(segments * SEG_SIZE));
        }
        self.psn
    }
}

/// The bytes that these segments of the WQE at `position` carry or name.
fn payload(ring: &SendRing, position: u16, mut segments: std::ops::Range<usize>) -> u32 {
    let mut len = 0;
    while !segments.is_empty() {
        let data: DataSeg = ring.segment(position, segments.start);
        let inline: InlineSeg = zerocopy::transmute!(data.byte_count);
        let inline = inline.inline_len();
        len += inline.unwrap_or(data.byte_count.get());
        segments.start += inline.map_or(1, |len| Wqe::inline_size(len as usize) / SEG_SIZE);
    }
    len
}

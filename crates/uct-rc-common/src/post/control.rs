//! The WQEs that a transport posts for itself. They wait for no waiter and no flow-control credit,
//! name no memory, and leave the fast path.

use mlx5_abi::wqe::{SEG_SIZE, flags};
use mlx5_abi::{BaseAv, GrhAv, Opcode, RemoteAddrSeg};
use uct_engine::Blocked;
use uct_ib_mlx5::ring::{MAX_WQE_SIZE, Wqe};

use super::reservation::{Destination, Post};
use crate::iface::CommonIface;
use crate::txq::TxQueue;
use crate::wire::AM_HEADER;

/// A flow-control packet that is no active message.
pub struct FcMessage<'a, const N: usize> {
    /// The bits of its header.
    pub bits: u8,
    /// What follows the header.
    pub payload: [u8; N],
    /// Its immediate data.
    pub immediate: Option<u32>,
    /// Whether it wakes a peer that sleeps until a solicited message.
    pub solicited: bool,
    /// Whether it must have a CQE of its own.
    pub signaled: bool,
    /// Where it goes.
    pub destination: Destination<'a>,
}

/// The blocks of an [`FcMessage`] with `len` bytes of payload.
pub fn fc_blocks(av_size: usize, len: usize) -> u16 {
    Wqe::blocks_for(SEG_SIZE + av_size + Wqe::inline_size(AM_HEADER + len))
}

/// Posts a flow-control packet, if there is room.
pub fn send_fc<const N: usize>(
    queue: &mut TxQueue,
    iface: &mut CommonIface,
    message: FcMessage<'_, N>,
) -> Result<(), Blocked> {
    const { assert!(N <= MAX_WQE_SIZE / 2) };
    let blocks = fc_blocks(message.destination.size(), N);
    let mut post =
        Post::for_control(queue, iface, blocks, message.signaled)?.to(message.destination);
    let opcode = message.immediate.map_or(Opcode::SEND, |_| Opcode::SEND_IMM);
    let flags = if message.solicited {
        flags::SOLICITED
    } else {
        0
    };
    // SAFETY: the blocks were counted above, and inline data names no memory.
    unsafe {
        post.write(opcode, flags, message.immediate.unwrap_or(0), |wqe| {
            wqe.push_inline([0, message.bits], &[&message.payload], N);
        });
    }
    Ok(())
}

/// Posts a signalled empty write on an RC QP, if there is room. Any live peer acknowledges it.
pub fn send_probe(queue: &mut TxQueue, iface: &mut CommonIface) -> Result<(), Blocked> {
    let mut post = Post::for_control(queue, iface, 1, true)?;
    // SAFETY: two segments fit a block.
    unsafe { write_probe(&mut post) };
    Ok(())
}

/// # Safety
/// `post` must be unused, and for a WQE with one segment after its address vector.
pub(super) unsafe fn write_probe(post: &mut Post<'_>) {
    // SAFETY: the caller counted the blocks. An empty write names no memory, here or at the peer.
    unsafe {
        post.write(Opcode::RDMA_WRITE, 0, 0, |wqe| {
            wqe.push(&RemoteAddrSeg::new(0, 0))
        })
    };
}

/// Follows an unsignalled tail with a signalled NOP, and returns false if there is no room for it
/// yet. On a DCI, `last` is the position of a WQE for the peer of that tail.
pub fn signal_tail(queue: &mut TxQueue, iface: &mut CommonIface, last: u16) -> bool {
    // The work of a failed interface ends without CQEs, and its QPs may be halted already.
    if !queue.has_unsignaled_tail() || iface.failure().is_some() {
        return true;
    }
    // A DCI reads an address vector from every WQE: keep to the peer and stream of the last.
    let (is_dci, ring) = (queue.is_dci(), &*queue.ring());
    let base = is_dci.then(|| ring.segment::<BaseAv>(last, 1));
    let grh: Option<GrhAv> = base
        .filter(BaseAv::is_extended)
        .map(|_| zerocopy::transmute!([2, 3].map(|n| ring.segment::<[u8; SEG_SIZE]>(last, n))));
    let destination = Destination {
        base: base.map(|base| zerocopy::transmute!(base)),
        grh: grh.as_ref(),
        stream: base.map_or(0, |_| ring.control(last).dci_stream_channel_id.get()),
        atomic_offset: 0,
    };
    let Ok(post) = Post::for_control(queue, iface, 1, true) else {
        return false;
    };
    // SAFETY: a control segment and an address vector fit one block, and name no memory.
    unsafe { (post.to(destination)).write(Opcode::NOP, flags::SMALL_AND_FENCE, 0, |_| {}) };
    true
}

//! What a driver reports about an adapter and about the queues that it creates.

use std::fmt;
use std::ptr::NonNull;

use super::Offloads;

/// What an adapter can hold and do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Blocks in a send ring, and WQEs in a QP's receive ring.
    pub max_qp_wr: usize,
    /// Posted WQEs in an SRQ: one less than its largest ring.
    pub max_srq_wr: usize,
    /// One less than the entries of the largest CQ.
    pub max_cqe: usize,
    /// QPs and DCTs, for all processes together.
    pub max_qp: usize,
    /// CQs, for all processes together.
    pub max_cq: usize,
    /// SRQs, for all processes together.
    pub max_srq: usize,
    /// Memory keys, for all processes together.
    pub max_keys: usize,
    /// Reads and atomics in flight on one QP.
    pub max_rd_atomic: u8,
    /// Reads and atomics in flight on one DCI.
    pub max_rd_atomic_dc: u8,
    /// Log2 of the stream channels in one DCI. Zero means that there are none.
    pub max_log_dci_streams: u8,
    /// Bytes in one message.
    pub max_message: usize,
    /// Whether 64-bit add and compare-swap work.
    pub atomics: bool,
    /// Whether a WQE may have a 16-byte address vector.
    pub compact_av: bool,
    /// The DC protocol of this generation of adapters: 1 up to ConnectX-4, then 2.
    pub dc_version: u8,
    /// Its optional features.
    pub offloads: Offloads,
}

/// What `fork` does to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ForkState {
    /// The kernel copies pinned pages for the child, so the parent is safe.
    Safe,
    /// libibverbs keeps rings and registered memory out of children.
    Protected,
    /// The parent may lose pinned pages to a child. Only the library's own buffers are protected;
    /// see [`protect_from_fork`](crate::protect_from_fork).
    Unprotected,
}

impl fmt::Display for ForkState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Safe => "safe",
            Self::Protected => "protected by libibverbs",
            Self::Unprotected => "unprotected; set RDMAV_FORK_SAFE=1 if the program forks",
        })
    }
}

/// An adapter as a whole.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// Its name, such as `mlx5_0`.
    pub name: String,
    /// Its firmware's version.
    pub firmware: String,
    /// Its node GUID.
    pub guid: u64,
    /// Its PCI device id: 4119 on a ConnectX-5, for one.
    pub part_id: u32,
    /// How many ports it has.
    pub ports: u8,
    /// Whether it is the software ConnectX, called directly or below rdma-core.
    pub emulated: bool,
    /// What `fork` does to memory registered with it.
    pub fork: ForkState,
    /// What it can hold and do.
    pub limits: Limits,
}

/// Where a completion queue is. A new ring's CQEs have the invalid opcode and owner bit 0.
#[derive(Clone, Copy, Debug)]
pub struct CqMemory {
    /// The first CQE.
    pub ring: NonNull<u8>,
    /// If it compresses, the ring that the adapter writes. Only an
    /// [`Inflater`](crate::ring::Inflater) then writes `ring`.
    pub compressed: Option<NonNull<u8>>,
    /// CQEs in the ring: a power of two.
    pub entries: u32,
    /// 64 or 128.
    pub cqe_size: u32,
    /// The two words of the doorbell record.
    pub record: NonNull<u32>,
    /// The start of the UAR page that arms it.
    pub uar: NonNull<u8>,
    /// Its number on the adapter.
    pub number: u32,
}

/// Where a shared receive queue is.
#[derive(Clone, Copy, Debug)]
pub struct SrqMemory {
    /// WQE 0, which the adapter takes first.
    pub ring: NonNull<u8>,
    /// WQEs in the ring: a power of two.
    pub entries: u32,
    /// Bytes in a WQE: a next segment and one data segment.
    pub stride: u32,
    /// The doorbell record.
    pub record: NonNull<u32>,
    /// Whether the adapter takes WQEs in ring order, whatever their links say.
    pub cyclic: bool,
}

/// Where a QP's send queue is.
#[derive(Clone, Copy, Debug)]
pub struct SqMemory {
    /// The first block.
    pub ring: NonNull<u8>,
    /// 64-byte blocks in the ring: a power of two.
    pub blocks: u32,
    /// The send word of the doorbell record.
    pub record: NonNull<u32>,
    /// The doorbell register.
    pub register: NonNull<u8>,
    /// Bytes in each of the register's two BlueFlame buffers, or 0 if it takes only doorbells.
    pub blueflame_size: u32,
    /// Whether only QPs of the same [`Queues`](crate::Queues) use the register.
    pub dedicated: bool,
}

/// Where a QP's own receive queue is. Each WQE is one data segment.
#[derive(Clone, Copy, Debug)]
pub struct RqMemory {
    /// The first WQE.
    pub ring: NonNull<u8>,
    /// WQEs in the ring: a power of two.
    pub entries: u32,
    /// The receive word of the doorbell record.
    pub record: NonNull<u32>,
}

macro_rules! only_addresses {
    ($($type:ty),*) => {$(
        // SAFETY: the type only carries addresses; whoever dereferences one answers for that.
        unsafe impl Send for $type {}
        // SAFETY: as above.
        unsafe impl Sync for $type {}
    )*};
}
only_addresses!(
    super::OnDevice,
    super::Uar,
    CqMemory,
    SrqMemory,
    SqMemory,
    RqMemory
);

//! Where the rings, doorbell records and registers of a driver's objects are mapped.

use std::ptr::NonNull;

use super::object::Object;

/// Where a completion queue is. A new ring's CQEs have the invalid opcode and owner bit 0.
#[derive(Clone, Copy, Debug)]
pub struct CqMemory {
    /// The first CQE.
    pub ring: NonNull<u8>,
    /// If it compresses, the ring that the adapter writes. Only a
    /// [`Decompressor`](crate::ring::Decompressor) then writes `ring`.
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

/// Memory on the adapter. WQEs name its first byte as address 0 of `key`.
pub struct OnDevice {
    pub object: Object,
    /// Where the host writes it, in whole words.
    pub start: NonNull<u64>,
    pub key: u32,
}

/// A doorbell page.
pub struct Uar {
    pub _object: Object,
    pub id: u32,
    pub page: NonNull<u8>,
    pub register: NonNull<u8>,
    pub blueflame: bool,
}

macro_rules! only_addresses {
    ($($type:ty),*) => {$(
        // SAFETY: the type only carries addresses; whoever dereferences one answers for that.
        unsafe impl Send for $type {}
        // SAFETY: as above.
        unsafe impl Sync for $type {}
    )*};
}
only_addresses!(OnDevice, Uar, CqMemory, SrqMemory, SqMemory, RqMemory);

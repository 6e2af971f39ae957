//! Protection domains, memory regions, and the memory of queues.

use mlx5_emu::{Access, KeyAttr, Nic};

use super::Command;
use super::layout::RegisterMemory;
use crate::context::Context;
use crate::errno::{Errno, Result, require};
use crate::pin::{Pinned, page_size};

const MW_BIND: u32 = 1 << 4;
const ZERO_BASED: u32 = 1 << 5;
const HUGETLB: u32 = 1 << 7;
/// `IB_UVERBS_ACCESS_OPTIONAL_RANGE`: hints that a device may ignore.
const OPTIONAL: u32 = 0x3ff << 20;

pub struct Mr {
    pub key: u32,
    _memory: Pinned,
}

pub fn alloc_pd(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let number = nic.alloc_pd()?;
    command.respond(&context.pds.insert(number))?;
    command.respond_as_driver(&number)
}

pub fn dealloc_pd(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let handle = command.request()?;
    // The NIC knows of every other user. It hears of a DCT only once that is ready.
    let ah_users = context.ahs.values().map(|ah| ah.pd_handle);
    if ah_users
        .chain(context.qps.values().map(|qp| qp.pd_handle))
        .any(|user| user == handle)
    {
        return Err(Errno::BUSY);
    }
    nic.free_pd(*context.pds.get(handle)?)?;
    context.pds.remove(handle).map(drop)
}

pub fn register(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let request: RegisterMemory = command.request()?;
    let flags = request.access_flags & !(MW_BIND | ZERO_BASED | HUGETLB | OPTIONAL);
    let access = Access::from_bits(flags).ok_or(Errno::INVALID)?;
    let writable = access.contains(Access::LOCAL_WRITE);
    require(writable || !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC))?;
    require(request.start % page_size() == request.hca_va % page_size())?;
    if access.contains(Access::ON_DEMAND) {
        return Err(Errno::UNSUPPORTED);
    }
    let pd = *context.pds.get(request.pd_handle)?;
    let memory = Pinned::new(request.start, request.length, writable)?;
    let (addr, len) = (request.start as usize, request.length as usize);
    let attr = KeyAttr {
        pd,
        addr,
        len,
        iova: request.hca_va,
        access,
        tag: None,
    };
    // SAFETY: the memory is accessible now, and the application keeps it so while it is in use.
    let key = unsafe { nic.create_key(&attr) }?;
    command.respond(&[
        context.mrs.insert(Mr {
            key,
            _memory: memory,
        }),
        key,
        key,
    ])
}

pub fn deregister(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let handle = command.request()?;
    nic.destroy_key(context.mrs.get(handle)?.key)?;
    context.mrs.remove(handle).map(drop)
}

/// Pins a queue's buffer, which may be empty, and checks its doorbell record. Records share pages,
/// so they are not charged.
pub fn pin_queue(buffer: u64, len: usize, record: u64) -> Result<Option<Pinned>> {
    Pinned::new(record, size_of::<u64>() as u64, true)?;
    (len > 0)
        .then(|| Pinned::new(buffer, len as u64, true))
        .transpose()
}

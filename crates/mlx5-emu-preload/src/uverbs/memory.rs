//! Protection domains, memory regions, and the memory of queues.

use mlx5_emu::{Access, KeyAttr, Nic};

use super::command::Command;
use crate::context::Context;
use crate::errno::{Errno, Result, require};
use crate::layout::{RegisterMemory, ReregisterMemory};
use crate::objects::{Memory, Mr};
use crate::pin::{Pinned, page_size};

const MW_BIND: u32 = 1 << 4;
const ZERO_BASED: u32 = 1 << 5;
const HUGETLB: u32 = 1 << 7;
/// `IB_UVERBS_ACCESS_OPTIONAL_RANGE`: hints that a device may ignore.
const OPTIONAL: u32 = 0x3ff << 20;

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

/// The key that a request asks for, if the kernel would allow it.
pub(super) fn key_attr(
    context: &Context,
    request: &RegisterMemory,
    tag: Option<u8>,
) -> Result<KeyAttr> {
    let ignored = MW_BIND | ZERO_BASED | HUGETLB | OPTIONAL & !Access::RELAXED_ORDERING.bits();
    let flags = request.access_flags & !ignored;
    let access = Access::from_bits(flags).ok_or(Errno::INVALID)?;
    require(!access.contains(Access::DEVICE_MEMORY))?;
    let peers_write = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    require(!peers_write || access.contains(Access::LOCAL_WRITE))?;
    require(request.start % page_size() == request.hca_va % page_size())?;
    Ok(KeyAttr {
        pd: *context.pds.get(request.pd_handle)?,
        addr: request.start as usize,
        len: request.length as usize,
        iova: request.hca_va,
        access,
        tag,
    })
}

fn pin(attr: &KeyAttr) -> Result<Memory> {
    if attr.access.contains(Access::ON_DEMAND) {
        return require(attr.len > 0).map(|()| Memory::OnDemand);
    }
    let writable = attr.access.contains(Access::LOCAL_WRITE);
    let _pages = Pinned::new(attr.addr as u64, attr.len as u64, writable)?;
    Ok(Memory::Pinned { _pages })
}

pub fn register(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    let request = command.request()?;
    let attr = key_attr(context, &request, None)?;
    let memory = pin(&attr)?;
    // SAFETY: the memory is accessible now, and the application keeps it so while it is in use.
    let key = unsafe { nic.create_key(&attr) }?;
    let handle = context.mrs.insert(Mr {
        key,
        request,
        memory,
    });
    command.respond(&[handle, key, key])
}

/// The key keeps its number, as it does when the kernel changes it with a UMR.
pub fn reregister(context: &mut Context, nic: &mut Nic, command: &mut Command) -> Result {
    const RANGE: u32 = 1;
    const PD: u32 = 1 << 1;
    const ACCESS: u32 = 1 << 2;
    let ReregisterMemory {
        mr_handle,
        flags,
        wanted,
    } = command.request()?;
    require(flags != 0 && flags & !(RANGE | PD | ACCESS) == 0)?;
    let old = context.mrs.get(mr_handle)?;
    if matches!(old.memory, Memory::DmaBuf { .. } | Memory::Device(_)) {
        return Err(Errno::UNSUPPORTED);
    }
    let source = |flag| {
        if flags & flag != 0 {
            wanted
        } else {
            old.request
        }
    };
    let request = RegisterMemory {
        pd_handle: source(PD).pd_handle,
        access_flags: source(ACCESS).access_flags,
        ..source(RANGE)
    };
    let attr = key_attr(context, &request, Some(old.key as u8))?;
    let memory = pin(&attr)?;
    // The NIC gives out the index that was freed last.
    nic.destroy_key(old.key)?;
    // SAFETY: the memory is accessible now, and the application keeps it so while it is in use.
    let key = unsafe { nic.create_key(&attr) }?;
    *context.mrs.get_mut(mr_handle)? = Mr {
        key,
        request,
        memory,
    };
    command.respond(&[key, key])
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

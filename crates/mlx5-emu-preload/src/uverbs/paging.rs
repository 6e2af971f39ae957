//! Memory that is not pinned: paged on demand, or shared as a dma-buf.

use std::os::fd::BorrowedFd;

use mlx5_emu::host::map_dmabuf;
use mlx5_emu::{Access, Nic, fault_in};
use zerocopy::FromBytes;

use super::memory::key_attr;
use crate::context::Context;
use crate::errno::{Errno, Result, require};
use crate::ioctl::Ioctl;
use crate::layout::RegisterMemory;
use crate::objects::{Memory, Mr};

/// `ib_sge`.
#[derive(FromBytes)]
#[repr(C)]
struct Range {
    addr: u64,
    len: u32,
    key: u32,
}

/// `ibv_advise_mr`. The pages are always brought in before it returns.
pub fn advise(context: &Context, call: &Ioctl) -> Result {
    const PREFETCH_WRITE: u64 = 1;
    const PREFETCH_NO_FAULT: u64 = 2;
    const WAIT: u32 = 1;
    let [pd, advice, flags, ranges] = [0, 1, 2, 3];
    let (pd, advice, flags) = (
        call.handle(pd)?,
        call.value::<u64>(advice)?,
        call.value::<u32>(flags)?,
    );
    require(advice <= PREFETCH_NO_FAULT && flags & !WAIT == 0)?;
    for bytes in call.input(ranges)?.chunks(size_of::<Range>()) {
        let range = Range::read_from_bytes(bytes).map_err(|_| Errno::INVALID)?;
        let mr = context.mrs.values().find(|mr| mr.key == range.key);
        let Mr {
            request, memory, ..
        } = mr.ok_or(Errno(libc::ENOENT))?;
        require(matches!(memory, Memory::OnDemand))?;
        let writes = advice == PREFETCH_WRITE;
        if request.pd_handle != pd
            || writes && request.access_flags & Access::LOCAL_WRITE.bits() == 0
        {
            return Err(Errno(libc::EPERM));
        }
        let offset = range.addr.wrapping_sub(request.hca_va);
        let end = offset.checked_add(range.len.into());
        let is_inside = end.is_some_and(|end| end <= request.length);
        let start = request.start.wrapping_add(offset);
        let fetched = is_inside
            && (advice == PREFETCH_NO_FAULT
                || fault_in(start as usize, range.len as usize, writes));
        if !fetched && flags == WAIT {
            return Err(Errno::FAULT);
        }
    }
    Ok(())
}

/// `ibv_reg_dmabuf_mr`.
pub fn register_dmabuf(context: &mut Context, nic: &mut Nic, call: &mut Ioctl) -> Result {
    let [handle, pd, offset, len, iova, fd, access, lkey, rkey] = std::array::from_fn(|n| n as u16);
    let request = RegisterMemory {
        start: call.value(offset)?,
        length: call.value(len)?,
        hca_va: call.value(iova)?,
        pd_handle: call.handle(pd)?,
        access_flags: call.value(access)?,
    };
    let mut attr = key_attr(context, &request, None)?;
    require(!attr.access.contains(Access::ON_DEMAND))?;
    let fd: i32 = call.value(fd)?;
    if fd < 0 {
        return Err(Errno(libc::EBADF));
    }
    // SAFETY: the caller lends the descriptor for the call. If it is not open, duplicating it fails.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let _mapping = map_dmabuf(fd, request.start, attr.len, attr.iova)?;
    attr.addr = _mapping.as_mut_ptr() as usize;
    // SAFETY: the mapping is kept until the key is destroyed.
    let key = unsafe { nic.create_key(&attr) }?;
    let memory = Memory::DmaBuf { _mapping };
    call.set_handle(
        handle,
        context.mrs.insert(Mr {
            key,
            request,
            memory,
        }),
    )?;
    call.output(lkey, &key)?;
    call.output(rkey, &key)
}

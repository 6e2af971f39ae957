//! Registering memory through verbs.

use std::io;
use std::os::fd::AsRawFd;

use mlx5dv_sys::*;
use uct_api::Access;
use uct_api::transport::DmaBuf;

use super::handle::Zeroed;
use super::{Verbs, attr};
use crate::driver::{Key, Object, Refusal, Result};

impl Verbs {
    /// # Safety
    /// As for [`Driver::register`](crate::driver::Driver::register).
    pub(super) unsafe fn key(
        &self,
        addr: *mut u8,
        len: usize,
        access: Access,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Key> {
        let (lib, pd, iova) = (self.context.lib, self.pd.as_ptr(), addr.addr() as u64);
        let flags = attr::access_flags(access);
        let pinned = if access.contains(Access::ON_DEMAND) {
            0
        } else {
            len
        };
        // SAFETY: the caller answers for the memory, and each call is a pair with the last.
        unsafe {
            let mr = if let Some(DmaBuf { fd, offset }) = dmabuf {
                let call = "ibv_reg_dmabuf_mr";
                let missing = || Refusal::new(call, io::ErrorKind::Unsupported.into());
                let register = lib.ibv_reg_dmabuf_mr.ok_or_else(missing)?;
                let create =
                    || register(pd, offset, len, iova, fd.as_raw_fd(), flags.cast_signed());
                self.own(call, 0, create, lib.ibv_dereg_mr)
            } else {
                // Relaxed ordering is a hint, which only the newer call keeps from an old kernel.
                let strict = (flags & !IBV_ACCESS_RELAXED_ORDERING).cast_signed();
                let create = || match lib.ibv_reg_mr_iova2 {
                    Some(register) => register(pd, addr.cast(), len, iova, flags),
                    None => (lib.ibv_reg_mr)(pd, addr.cast(), len, strict),
                };
                self.own("ibv_reg_mr", pinned, create, lib.ibv_dereg_mr)
            }?;
            let ibv_mr { lkey, rkey, .. } = *mr.as_ptr();
            Ok(Key {
                object: Object::new(mr),
                local: lkey,
                remote: rkey,
            })
        }
    }

    pub(super) fn takes_dmabufs(&self) -> bool {
        // No capability says so, but a kernel that takes them complains of the descriptor.
        self.context.lib.ibv_reg_dmabuf_mr.is_some_and(|register| {
            // SAFETY: the protection domain is alive, and without a descriptor nothing is created.
            let mr = unsafe { register(self.pd.as_ptr(), 0, 4096, 0, -1, 0) };
            mr.is_null() && io::Error::last_os_error().raw_os_error() == Some(libc::EBADF)
        })
    }
}

/// Whether RC can use memory that is paged on demand.
///
/// # Safety
/// `context` is open.
pub(super) unsafe fn pages_on_demand(context: *mut ibv_context) -> bool {
    const NEEDED: u32 = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
    let mut attr = ibv_device_attr_ex::zeroed();
    // SAFETY: the caller's promise.
    let status = unsafe { ibv_query_device_ex(context, &mut attr) };
    status == 0
        && attr.odp_caps.general_caps & u64::from(IBV_ODP_SUPPORT) != 0
        && attr.odp_caps.per_transport_caps.rc_odp_caps & NEEDED == NEEDED
}

//! Memory on the adapter.

use mlx5dv_sys::*;

use super::Verbs;
use super::handle::{Handle, Zeroed};
use super::queues::mapped;
use crate::driver::{Object, OnDevice, Resource, Result};

struct Registered {
    // Dropped first. If that fails, the kernel refuses to free the memory too.
    mr: Handle<ibv_mr>,
    _memory: Handle<ibv_dm>,
}

impl Resource for Registered {
    fn destroy(&mut self) -> Result<()> {
        self.mr.destroy()
    }
}

impl Verbs {
    pub(super) fn device_memory(&self, length: usize) -> Result<OnDevice> {
        let mut attr = ibv_alloc_dm_attr {
            length,
            log_align_req: 0,
            comp_mask: 0,
        };
        // SAFETY: the context is open, the domain and the memory are of it, and each call is a
        // pair with the last.
        let (memory, mr, key) = unsafe {
            let create = || ibv_alloc_dm(self.context.as_ptr(), &mut attr);
            let memory = self.own("ibv_alloc_dm", 0, create, ibv_free_dm)?;
            let create = || {
                ibv_reg_dm_mr(
                    self.pd.as_ptr(),
                    memory.as_ptr(),
                    length,
                    IBV_ACCESS_ZERO_BASED,
                )
            };
            let mr = self.own("ibv_reg_dm_mr", 0, create, self.context.lib.ibv_dereg_mr)?;
            let key = (*mr.as_ptr()).lkey;
            (memory, mr, key)
        };
        let mut out = mlx5dv_dm::zeroed();
        self.init_obj(MLX5DV_OBJ_DM, |obj| {
            (obj.dm.in_, obj.dm.out) = (memory.as_ptr(), &mut out)
        })?;
        Ok(OnDevice {
            start: mapped(out.buf)?,
            key,
            object: Object::new(Registered {
                mr,
                _memory: memory,
            }),
        })
    }
}

/// # Safety
/// `context` is open.
pub(super) unsafe fn capacity(context: *mut ibv_context) -> u64 {
    let mut attr = ibv_device_attr_ex::zeroed();
    // SAFETY: the caller's promise. After a failure the size is still zero.
    unsafe { ibv_query_device_ex(context, &mut attr) };
    attr.max_dm_size
}

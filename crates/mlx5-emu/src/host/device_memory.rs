//! Memory on the adapter.

use std::ptr::NonNull;

use super::memory::{Pages, pointer};
use super::{Context, Object};
use crate::{Access, KeyAttr, Resource, Result};

/// Memory on the adapter, with a key by which WQEs name its first byte as address 0
/// (`ibv_alloc_dm` and `ibv_reg_dm_mr`).
pub struct DeviceMemory {
    key: Object,
    pages: Pages,
    _share: Share,
}

struct Share(Context, u64);

impl Drop for Share {
    fn drop(&mut self) {
        self.0
            .nic()
            .with(|station| station.nic.release_device_memory(self.1));
    }
}

impl Context {
    /// Allocates `len` bytes on the adapter, which only local WQEs can read.
    pub fn alloc_device_memory(&self, len: usize) -> Result<DeviceMemory> {
        self.nic()
            .with(|station| station.nic.reserve_device_memory(len as u64))?;
        let share = Share(self.clone(), len as u64);
        let pages = Pages::new(len)?;
        let (pd, access) = (self.0.pd.number, Access::DEVICE_MEMORY);
        let attr = KeyAttr {
            pd,
            addr: pages.addr(),
            len,
            iova: 0,
            access,
            tag: None,
        };
        // SAFETY: the pages live as long as the key.
        let key = Object::create(
            self.nic(),
            Resource::Key,
            Some(Box::new(pages.clone())),
            |nic| unsafe { nic.create_key(&attr) },
        )?;
        Ok(DeviceMemory {
            key,
            pages,
            _share: share,
        })
    }
}

impl DeviceMemory {
    /// Where the host writes it, for as long as this lives.
    pub fn start(&self) -> NonNull<u8> {
        pointer(self.pages.addr())
    }

    /// Its local key.
    pub fn key(&self) -> u32 {
        self.key.number
    }
}

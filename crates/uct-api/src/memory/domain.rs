//! The memory domain of a device.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::region::Region;
use super::writable::Writable;
use crate::{Buf, Registration, SetupError, Window};

bitflags::bitflags! {
    /// What the adapter may do to registered memory besides reading it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Local gets and receives may write it.
        const LOCAL_WRITE = 1 << 0;
        /// Peers may put to it. Implies `LOCAL_WRITE`.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may get from it.
        const REMOTE_READ = 1 << 2;
        /// Peers may apply atomics to it. Implies `LOCAL_WRITE`.
        const REMOTE_ATOMIC = 1 << 3;
        /// It is not host memory: a GPU's, for one. The library's CPU never touches it.
        const DEVICE_MEMORY = 1 << 4;
        /// Puts, gets and atomics from peers.
        const REMOTE = Self::REMOTE_WRITE.bits() | Self::REMOTE_READ.bits() | Self::REMOTE_ATOMIC.bits();
    }
}

/// Registers memory with a device.
pub trait Registrar: Send + Sync {
    /// Pins `len` bytes, at least one, and makes keys for them.
    ///
    /// # Safety
    /// The memory must stay mapped, and tolerate what `access` allows, until the result is dropped.
    unsafe fn register(
        &self,
        addr: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Pinned, SetupError>;

    /// Whether `fork` could move pinned pages, so that they must be kept out of children.
    fn fork_moves_pages(&self) -> bool;
}

/// What a [`Registrar`] returns.
pub struct Pinned {
    /// The key for local work requests.
    pub local_key: u32,
    /// The key for peers.
    pub remote_key: u32,
    /// Deregisters when dropped.
    pub guard: Box<dyn Send + Sync>,
}

/// Gives memory that a device can use. Clones share it, across interfaces and threads.
#[derive(Clone)]
pub struct Domain {
    pub(super) registrar: Arc<dyn Registrar>,
    pub(super) id: DomainId,
    pub(super) writable: Arc<Writable>,
}

/// Tells domains apart: a key of one means other memory in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DomainId(u32);

/// Creates the domain of a device.
pub fn new_domain(registrar: Arc<dyn Registrar>) -> Domain {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    Domain {
        registrar,
        id: DomainId(NEXT.fetch_add(1, Ordering::Relaxed)),
        writable: Arc::default(),
    }
}

impl DomainId {
    /// The identity of `domain`.
    pub fn of(domain: &Domain) -> DomainId {
        domain.id
    }
}

impl Domain {
    /// A zeroed, page-aligned buffer for zero-copy operations. Registering is slow: reuse it.
    pub fn alloc(&self, len: usize) -> Result<Buf, SetupError> {
        Ok(Buf::new(
            Arc::new(Region::new(self, len, Access::LOCAL_WRITE)?),
            0,
            len,
        ))
    }

    /// `count` zeroed buffers under one registration, each aligned to 64 bytes. The memory is
    /// freed with the last of them.
    pub fn alloc_many(&self, count: usize, len: usize) -> Result<Vec<Buf>, SetupError> {
        let stride = Region::stride(len);
        let region = Arc::new(Region::new(
            self,
            stride.saturating_mul(count),
            Access::LOCAL_WRITE,
        )?);
        Ok((0..count)
            .map(|n| Buf::new(Arc::clone(&region), n * stride, len))
            .collect())
    }

    /// Zeroed memory that peers may put to, get from and apply atomics to.
    pub fn window(&self, len: usize) -> Result<Window, SetupError> {
        self.window_with(len, Access::REMOTE)
    }

    /// A [`window`](Domain::window) that gives peers only some rights.
    pub fn window_with(&self, len: usize, access: Access) -> Result<Window, SetupError> {
        let access = (access & Access::REMOTE) | Access::LOCAL_WRITE;
        Ok(Window::new(Region::new(self, len, access)?))
    }

    /// Registers memory that the caller manages.
    ///
    /// # Safety
    /// The range must stay mapped until the registration is dropped. If `access` lets peers write,
    /// they may do so at any time until then, so no reference to those bytes may exist, other than
    /// to atomics. Unless `access` has [`Access::DEVICE_MEMORY`], it must be host memory.
    pub unsafe fn register(
        &self,
        addr: *mut u8,
        len: usize,
        mut access: Access,
    ) -> Result<Registration, SetupError> {
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            access |= Access::LOCAL_WRITE;
        }
        let pinned = match len {
            0 => None,
            // SAFETY: the caller promises the same.
            _ => Some(unsafe { self.registrar.register(addr, len, access) }?),
        };
        let cpu_writes =
            access & (Access::REMOTE_WRITE | Access::DEVICE_MEMORY) == Access::REMOTE_WRITE;
        let pinned = pinned.map(|mut pinned| {
            if cpu_writes {
                // SAFETY: the caller's promise, which lasts as long as the guard.
                pinned.guard = Box::new((unsafe { self.writable.grant(addr, len) }, pinned.guard));
            }
            pinned
        });
        Ok(Registration::new(addr, len, access, self.id, pinned))
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(&self.id.0).finish()
    }
}

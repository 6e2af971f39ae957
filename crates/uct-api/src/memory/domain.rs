//! The memory domain of a device.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::export::ExportedKey;
use super::region::Region;
use super::remote::exactly;
use super::writable::Writable;
use crate::{Buf, Import, Registration, SetupError, Window};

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
        /// Puts may reach the memory out of order, which some hosts need for full bandwidth.
        /// Atomics and the first put after each fence still follow all that came before.
        const RELAXED_ORDERING = 1 << 5;
        /// Nothing is pinned: the adapter faults pages in as it needs them. The range may have
        /// holes, and an operation that reaches one fails. `ud_mlx5`'s puts cannot reach it.
        const ON_DEMAND = 1 << 6;
        /// Puts, gets and atomics from peers.
        const REMOTE = Self::REMOTE_WRITE.bits() | Self::REMOTE_READ.bits() | Self::REMOTE_ATOMIC.bits();
    }
}

bitflags::bitflags! {
    /// The optional kinds of registration that a [`Domain`] offers.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct MemoryFeatures: u32 {
        /// [`Access::RELAXED_ORDERING`].
        const RELAXED_ORDERING = 1 << 0;
        /// [`Access::ON_DEMAND`].
        const ON_DEMAND = 1 << 1;
        /// [`Registration::lease`].
        const LEASES = 1 << 2;
        /// [`Domain::register_dmabuf`].
        const DMABUF = 1 << 3;
        /// [`Registration::export`] and [`Domain::import`].
        const EXPORTS = 1 << 4;
    }
}

/// Where a range starts in a dma-buf.
#[derive(Clone, Copy, Debug)]
pub struct DmaBuf<'a> {
    /// The buffer.
    pub fd: BorrowedFd<'a>,
    /// Bytes from its start.
    pub offset: u64,
}

/// Registers memory with a device.
pub trait Registrar: Send + Sync {
    /// Pins `len` bytes, at least one, and makes keys for them. With a `dmabuf`, `addr` is only
    /// their name.
    ///
    /// # Safety
    /// The memory must stay mapped, and tolerate what `access` allows, until the result is dropped.
    unsafe fn register(
        &self,
        addr: *mut u8,
        len: usize,
        access: Access,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Pinned, SetupError>;

    /// Makes a local key for another function's, and what keeps that key alive.
    fn import(&self, key: ExportedKey) -> Result<(u32, Arc<dyn Send + Sync>), SetupError>;

    /// What it offers.
    fn features(&self) -> MemoryFeatures;

    /// Whether `fork` could move pinned pages, so that they must be kept out of children.
    fn fork_moves_pages(&self) -> bool;
}

/// What a [`Registrar`] returns.
pub struct Pinned {
    /// The key for local work requests.
    pub local_key: u32,
    /// The key for peers' puts and gets.
    pub remote_key: u32,
    /// The strictly ordered key, if the other is relaxed.
    pub atomic_key: Option<u32>,
    /// Deregisters when dropped.
    pub guard: Box<dyn Guard>,
}

/// Keeps keys alive.
pub trait Guard: Send + Sync {
    /// Makes more remote keys for the same memory. They must be dropped before this is.
    fn lease(&self) -> Result<Pinned, SetupError>;

    /// A lease that other functions can import, and the number of this one.
    fn export(&self) -> Result<(Pinned, u16), SetupError>;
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
    /// The optional kinds of registration that the device offers.
    pub fn features(&self) -> MemoryFeatures {
        self.registrar.features()
    }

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

    /// A [`window`](Domain::window) that gives peers only some rights, or is relaxed or paged on
    /// demand.
    pub fn window_with(&self, len: usize, access: Access) -> Result<Window, SetupError> {
        let access = (access - Access::DEVICE_MEMORY) | Access::LOCAL_WRITE;
        Ok(Window::new(Region::new(self, len, access)?))
    }

    /// Takes up a key that another function of the same adapter has
    /// [exported](Registration::export) and packed, with this library or with UCX.
    pub fn import(&self, packed: &[u8]) -> Result<Import, SetupError> {
        let [name @ .., _, _, _, _, _, _, _, _] = exactly::<14>("exported key", packed)?;
        let (key, _alias) = self.registrar.import(ExportedKey::from_packed(name))?;
        Ok(Import {
            key,
            domain: self.id,
            _alias,
        })
    }

    /// Registers memory that the caller manages.
    ///
    /// # Safety
    /// The range must stay mapped until the registration is dropped; with [`Access::ON_DEMAND`],
    /// all this applies instead to whatever is mapped there. If `access` lets peers write,
    /// they may do so at any time until then, so no reference to those bytes may exist, other than
    /// to atomics. Unless `access` has [`Access::DEVICE_MEMORY`], it must be host memory.
    pub unsafe fn register(
        &self,
        addr: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Registration, SetupError> {
        // SAFETY: the caller promises the same.
        unsafe { self.register_any(addr, len, access, None) }
    }

    /// Registers `len` bytes at `offset` of a dma-buf, such as a GPU's driver exports, as
    /// [`Access::DEVICE_MEMORY`]. Spans and peers name them by `addr`, usually the device pointer,
    /// which must have the same offset in its page as `offset`. `fd` may be closed afterwards.
    ///
    /// # Safety
    /// If `access` lets peers write, no reference to a mapping of those bytes may exist until the
    /// registration is dropped, other than to atomics.
    pub unsafe fn register_dmabuf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        addr: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Registration, SetupError> {
        let dmabuf = Some(DmaBuf { fd, offset });
        // SAFETY: the registration keeps the buffer alive, and the caller promises the rest.
        unsafe { self.register_any(addr, len, access | Access::DEVICE_MEMORY, dmabuf) }
    }

    unsafe fn register_any(
        &self,
        addr: *mut u8,
        len: usize,
        mut access: Access,
        dmabuf: Option<DmaBuf<'_>>,
    ) -> Result<Registration, SetupError> {
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            access |= Access::LOCAL_WRITE;
        }
        let pinned = match len {
            0 => None,
            // SAFETY: the caller promises the same.
            _ => Some(unsafe { self.registrar.register(addr, len, access, dmabuf) }?),
        };
        let cpu_writes = len != 0
            && access.contains(Access::REMOTE_WRITE)
            && !access.intersects(Access::DEVICE_MEMORY | Access::ON_DEMAND);
        // SAFETY: the caller's promise, which lasts as long as the registration.
        let grant = cpu_writes.then(|| unsafe { self.writable.grant(addr, len) });
        Ok(Registration::new(addr, len, access, self.id, pinned, grant))
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(&self.id.0).finish()
    }
}

//! Registered memory that the caller manages.

use std::fmt;
use std::sync::OnceLock;

use super::domain::{DomainId, Guard, Pinned};
use super::lease::Leases;
use super::writable::Grant;
use crate::{Access, Error, Export, Lease, Remote, RemoteKey, SetupError};

/// The keys of a registered range. Dropping it deregisters the range.
pub struct Registration {
    whole: Span,
    key: RemoteKey,
    pub(super) grant: Option<Grant>,
    guard: Option<Box<dyn Guard>>,
    leases: OnceLock<Leases>,
}

impl Registration {
    pub(super) fn new(
        addr: *mut u8,
        len: usize,
        access: Access,
        domain: DomainId,
        pinned: Option<Pinned>,
        grant: Option<Grant>,
    ) -> Registration {
        let (local_key, remote_key) = pinned
            .as_ref()
            .map_or((0, 0), |p| (p.local_key, p.remote_key));
        let on_device = access.contains(Access::DEVICE_MEMORY);
        Registration {
            whole: Span {
                addr: addr.expose_provenance(),
                len,
                local_key,
                domain,
                on_device,
            },
            key: RemoteKey::new(remote_key, pinned.as_ref().and_then(|p| p.atomic_key)),
            leases: OnceLock::new(),
            grant,
            guard: pinned.map(|pinned| pinned.guard),
        }
    }

    /// `len` bytes at `offset`, for the raw operations.
    #[inline]
    pub fn span(&self, offset: usize, len: usize) -> Result<Span, Error> {
        self.whole.slice(offset, len)
    }

    /// What a peer needs to reach the first byte.
    pub fn remote(&self) -> Remote {
        Remote::new(self.whole.addr as u64, self.key)
    }

    /// A key with the same rights that can be revoked by itself, without the cost of registering
    /// again. It needs [`MemoryFeatures::LEASES`](crate::MemoryFeatures::LEASES).
    pub fn lease(&self) -> Result<Lease, SetupError> {
        Ok(self.lend(self.guard()?.lease()?))
    }

    /// A key with which the adapter's other functions can get, and put if peers may. It needs
    /// [`Access::REMOTE_READ`] and [`MemoryFeatures::EXPORTS`](crate::MemoryFeatures::EXPORTS).
    pub fn export(&self) -> Result<Export, SetupError> {
        let (keys, function) = self.guard()?.export()?;
        let lease = self.lend(keys);
        Ok(Export { lease, function })
    }

    fn guard(&self) -> Result<&dyn Guard, SetupError> {
        let name = "the length of leased or exported memory";
        let empty = || SetupError::invalid_setting(name, 0, "1 or more");
        self.guard.as_deref().ok_or_else(empty)
    }

    fn lend(&self, keys: Pinned) -> Lease {
        let leases = self.leases.get_or_init(Leases::default);
        leases.add(self.whole.addr as u64, keys)
    }

    #[inline]
    pub(super) fn whole(&self) -> Span {
        self.whole
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.leases.get().inspect(|leases| leases.revoke_all());
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registration").field(&self.whole).finish()
    }
}

/// A range of registered memory. It keeps nothing alive, so the operations that take it are `unsafe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(super) addr: usize,
    pub(super) len: usize,
    pub(super) local_key: u32,
    pub(super) domain: DomainId,
    pub(super) on_device: bool,
}

impl Span {
    /// `len` bytes at `offset` of this span.
    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Result<Span, Error> {
        Error::check_range(offset, len, self.len)?;
        Ok(Span {
            addr: self.addr + offset,
            len,
            ..self
        })
    }

    /// Its first byte.
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.addr)
    }

    /// Its length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The key by which the adapter reaches it.
    #[inline(always)]
    pub fn local_key(&self) -> u32 {
        self.local_key
    }

    /// Whether it was registered with [`Access::DEVICE_MEMORY`].
    #[inline(always)]
    pub fn is_device_memory(&self) -> bool {
        self.on_device
    }
}

impl DomainId {
    /// Refuses a span of another domain, whose key would mean other memory here.
    #[inline(always)]
    pub fn check(self, span: &Span) -> Result<(), Error> {
        if span.domain == self {
            Ok(())
        } else {
            Err(Error::ForeignMemory)
        }
    }
}

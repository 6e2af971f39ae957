//! Registered memory that the caller manages.

use std::fmt;

use super::domain::{DomainId, Pinned};
use crate::{Access, Error, Remote, RemoteKey};

/// The keys of a registered range. Dropping it deregisters the range.
pub struct Registration {
    whole: Span,
    key: RemoteKey,
    _guard: Option<Box<dyn Send + Sync>>,
}

impl Registration {
    pub(super) fn new(
        addr: *mut u8,
        len: usize,
        access: Access,
        domain: DomainId,
        pinned: Option<Pinned>,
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
            key: RemoteKey::from_direct(remote_key),
            _guard: pinned.map(|pinned| pinned.guard),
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

    #[inline]
    pub(super) fn whole(&self) -> Span {
        self.whole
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

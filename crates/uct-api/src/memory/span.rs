//! Ranges of registered memory, as work requests name them.

use crate::Error;

/// A range of registered memory. It keeps nothing alive, so the operations that take it are `unsafe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    addr: usize,
    len: usize,
    local_key: u32,
    domain: DomainId,
    on_device: bool,
}

impl Span {
    pub(super) fn new(
        addr: *mut u8,
        len: usize,
        local_key: u32,
        domain: DomainId,
        on_device: bool,
    ) -> Span {
        let addr = addr.expose_provenance();
        Span {
            addr,
            len,
            local_key,
            domain,
            on_device,
        }
    }

    /// The same start and key with another length, which the caller has checked.
    #[inline(always)]
    pub(super) fn with_len(self, len: usize) -> Span {
        Span { len, ..self }
    }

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

    /// Whether it was registered with [`Access::DEVICE_MEMORY`](crate::Access::DEVICE_MEMORY).
    #[inline(always)]
    pub fn is_device_memory(&self) -> bool {
        self.on_device
    }
}

/// Tells domains apart: a key of one means other memory in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DomainId(pub(super) u32);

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

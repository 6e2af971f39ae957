//! Memory that the functions of one adapter share, such as a DPU's and its host's.

use std::fmt;
use std::sync::Arc;

use super::lease::Lease;
use super::registrar::ExportedKey;
use super::remote::exactly;
use super::span::DomainId;
use crate::{Error, SetupError};

/// A key that the adapter's other functions may [import](crate::Domain::import). Dropping it, or
/// its registration, revokes it.
#[derive(Debug)]
#[must_use = "dropping an export revokes it"]
pub struct Export {
    lease: Lease,
    function: u16,
}

impl Export {
    pub(super) fn new(lease: Lease, function: u16) -> Export {
        Export { lease, function }
    }

    /// Reads what [`Export::pack`] wrote.
    pub(super) fn unpack(packed: &[u8]) -> Result<ExportedKey, SetupError> {
        let [a, b, c, d, low, high, ..] = exactly::<14>("exported key", packed)?;
        Ok(ExportedKey {
            key: u32::from_le_bytes([a, b, c, d]),
            function: u16::from_le_bytes([low, high]),
        })
    }

    /// As [`Lease::try_revoke`].
    pub fn try_revoke(&self) -> Result<(), SetupError> {
        self.lease.try_revoke()
    }

    /// The address by which an importer names the first byte.
    pub fn addr(&self) -> u64 {
        self.lease.remote().addr()
    }

    /// UCX's packed form: the key and the function, little-endian, then eight bytes that only its
    /// reusable keys need.
    pub fn pack(&self) -> [u8; 14] {
        let mut packed = [0; 14];
        packed[..4].copy_from_slice(&self.lease.remote().key().direct().to_le_bytes());
        packed[4..6].copy_from_slice(&self.function.to_le_bytes());
        packed
    }
}

/// Another function's memory, for [`Ep::dma_put`](crate::Ep::dma_put) and
/// [`Ep::dma_get`](crate::Ep::dma_get). Clones share it, and so do operations in flight.
#[derive(Clone)]
pub struct Import {
    key: u32,
    domain: DomainId,
    _alias: Arc<dyn Send + Sync>,
}

impl Import {
    pub(super) fn new(key: u32, domain: DomainId, _alias: Arc<dyn Send + Sync>) -> Import {
        Import {
            key,
            domain,
            _alias,
        }
    }
}

impl DomainId {
    /// The local key of an import, which must be this domain's.
    pub fn key_of(self, import: &Import) -> Result<u32, Error> {
        (import.domain == self)
            .then_some(import.key)
            .ok_or(Error::ForeignMemory)
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Import").field(&self.key).finish()
    }
}

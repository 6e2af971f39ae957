//! Memory that the functions of one adapter share, such as a DPU's and its host's.

use std::fmt;
use std::sync::Arc;

use super::domain::DomainId;
use crate::{Error, Lease};

/// A key that the adapter's other functions may [import](crate::Domain::import). Dropping it, or
/// its registration, revokes it.
#[derive(Debug)]
#[must_use = "dropping an export revokes it"]
pub struct Export {
    pub(super) lease: Lease,
    pub(super) function: u16,
}

/// What names an exported key.
#[derive(Clone, Copy, Debug)]
pub struct ExportedKey {
    /// The key in its own function.
    pub key: u32,
    /// That function's number.
    pub function: u16,
}

impl ExportedKey {
    pub(super) fn from_packed([key @ .., low, high]: [u8; 6]) -> ExportedKey {
        ExportedKey {
            key: u32::from_le_bytes(key),
            function: u16::from_le_bytes([low, high]),
        }
    }
}

impl Export {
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
    pub(super) key: u32,
    pub(super) domain: DomainId,
    pub(super) _alias: Arc<dyn Send + Sync>,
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

//! Remote keys that can be taken back while their memory stays registered.
//!
//! A lease's keys are indirect: they refer to the registration's own. So they must be destroyed
//! first, although a [`Lease`] may outlive its registration, on another thread. Both therefore
//! reach the keys through one table, and whichever comes first destroys them under its lock. Keys
//! that the adapter refuses to destroy stay in the table, for the registration to try again.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use uct_support::log;

use super::registrar::{Guard, Pinned};
use super::remote::{Remote, RemoteKey};
use crate::SetupError;

/// The live leases of one registration.
#[derive(Clone, Default)]
pub(super) struct Leases(Arc<Mutex<LeaseTable>>);

#[derive(Default)]
struct LeaseTable {
    /// By serial number, since the adapter reuses the value of a revoked key.
    guards: BTreeMap<u64, Box<dyn Guard>>,
    next: u64,
}

impl Leases {
    pub(super) fn add(&self, addr: u64, keys: Pinned) -> Lease {
        let key = RemoteKey::new(keys.remote_key, keys.atomic_key);
        let mut table = self.lock();
        let serial = table.next;
        table.next += 1;
        table.guards.insert(serial, keys.guard);
        Lease {
            remote: Remote::new(addr, key),
            serial,
            leases: self.clone(),
        }
    }

    fn revoke(&self, serial: u64) -> Result<(), SetupError> {
        let mut table = self.lock();
        if let Some(guard) = table.guards.get_mut(&serial) {
            guard.release()?;
        }
        let released = table.guards.remove(&serial);
        // Dropping a guard may log, and a subscriber may call back into this table.
        drop(table);
        drop(released);
        Ok(())
    }

    /// One that fails does not keep the others alive.
    pub(super) fn revoke_all(self) -> Result<(), SetupError> {
        let serials: Vec<u64> = self.lock().guards.keys().copied().collect();
        let outcomes = serials.into_iter().map(|serial| self.revoke(serial));
        outcomes.fold(Ok(()), Result::and)
    }

    fn lock(&self) -> MutexGuard<'_, LeaseTable> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A remote key of its own for a [`Registration`](crate::Registration), to give to a peer that may
/// fail in mid-transfer. Dropping either revokes it. `ud_mlx5`'s puts name no key, so it does not
/// stop those.
#[must_use = "dropping a lease revokes it"]
pub struct Lease {
    remote: Remote,
    serial: u64,
    leases: Leases,
}

impl Lease {
    /// What a peer needs to reach the first byte.
    pub fn remote(&self) -> Remote {
        self.remote
    }

    /// Invalidates the key. That is complete when this succeeds: no operation that names it, even
    /// one on its way, touches the memory afterwards, and its sender's endpoint fails.
    ///
    /// If the adapter refuses, the key still works, and the call can be repeated.
    pub fn try_revoke(&self) -> Result<(), SetupError> {
        self.leases.revoke(self.serial)
    }

    /// [`try_revoke`](Self::try_revoke), with a refusal only logged. The registration then tries
    /// again when it ends.
    pub fn revoke(self) {}
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Err(error) = self.try_revoke() {
            log::error!(%error, "cannot revoke a lease: its key works until its registration ends");
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.remote).finish()
    }
}

//! Remote keys that can be taken back while their memory stays registered.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::domain::{Guard, Pinned};
use crate::{Remote, RemoteKey};

/// The live leases of one registration, by their direct keys.
#[derive(Clone, Default)]
pub(super) struct Leases(Arc<Mutex<HashMap<u32, Box<dyn Guard>>>>);

impl Leases {
    pub(super) fn add(&self, addr: u64, keys: Pinned) -> Lease {
        let key = RemoteKey::new(keys.remote_key, keys.atomic_key);
        self.lock().insert(keys.remote_key, keys.guard);
        Lease {
            remote: Remote::new(addr, key),
            leases: self.clone(),
        }
    }

    pub(super) fn revoke_all(&self) {
        self.lock().clear();
    }

    /// Keys are destroyed under the lock, so that the registration cannot go in the meantime.
    fn lock(&self) -> MutexGuard<'_, HashMap<u32, Box<dyn Guard>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A remote key of its own for a [`Registration`](crate::Registration), to give to a peer that may
/// fail in mid-transfer. Dropping either revokes it. `ud_mlx5`'s puts name no key, so it does not
/// stop those.
#[must_use = "dropping a lease revokes it"]
pub struct Lease {
    remote: Remote,
    leases: Leases,
}

impl Lease {
    /// What a peer needs to reach the first byte.
    pub fn remote(&self) -> Remote {
        self.remote
    }

    /// Invalidates the key. That is complete when this returns: no operation that names it, even
    /// one on its way, touches the memory afterwards, and its sender's endpoint fails.
    pub fn revoke(self) {}
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut leases = self.leases.lock();
        drop(leases.remove(&self.remote.key().direct()));
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.remote).finish()
    }
}

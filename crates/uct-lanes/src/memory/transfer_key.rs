//! The keys by which one peer reads one message, and which die with its send.
//!
//! A buffer's own registration gives peers no right. Each rendezvous binds keys of its own, over the
//! message's bytes alone, so a peer that remembers them cannot read what the buffer holds later.

use uct::{Access, SetupError};

use super::raw::{Domains, Keys, Raw};
use crate::wire::packet::RemoteMemory;

/// A registration on each rail, or none.
#[derive(Default)]
pub(super) struct TransferKey(Keys);

impl TransferKey {
    /// Binds keys on the `(rail, device)` pairs, and returns them if rail 0 got one.
    ///
    /// # Safety
    /// The memory must stay until the key is revoked, and for ever if that fails.
    pub(super) unsafe fn bind(
        &mut self,
        range: &Raw,
        domains: &Domains,
        rails: impl Iterator<Item = (u8, u8)>,
    ) -> Option<RemoteMemory> {
        let mut remote = RemoteMemory::new(range.addr as u64);
        for (rail, device) in rails {
            if self.0.get(rail.into()).is_some() {
                continue;
            }
            // SAFETY: the caller keeps the memory for longer, and no peer may write it.
            match unsafe { range.register(domains.of_device(device), Access::REMOTE_READ) } {
                Ok(made) => {
                    remote.set_key(rail, made.remote().key());
                    self.0.insert(rail.into(), made);
                }
                Err(error) => uct_support::log::debug!(%error, rail, "a message gets no key"),
            }
        }
        remote.on_rail(0).map(|_| remote)
    }

    /// No read lands after this has succeeded.
    #[inline]
    pub(super) fn revoke(&mut self) -> Result<(), SetupError> {
        if self.0.is_empty() {
            Ok(())
        } else {
            self.0.release()
        }
    }

    pub(super) fn release_for_good(&mut self) -> bool {
        self.0.release_for_good()
    }
}

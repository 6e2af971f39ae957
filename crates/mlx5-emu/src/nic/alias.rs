//! Keys that are exported to the adapter's other functions, and their aliases.
//!
//! An alias names its key by the index and [`ANY_FUNCTION`]. If another process has that key, only
//! the DMA engine can use the alias, and it goes through the QP's peer, which must be that process.

#![forbid(unsafe_code)]

use super::Nic;
use super::keys::{Backing, Key, Keys};
use crate::error::require;
use crate::{Access, Error, Result};

/// In place of an exported key's tag, it passes the check of the protection domain.
pub(super) const ANY_FUNCTION: u8 = 0xff;

impl Keys {
    /// What an alias in `pd` stands for, if another process has that.
    pub fn foreign(&self, pd: u32, key: u32) -> Option<u32> {
        match self.get(key >> 8).filter(|key| key.pd == pd)?.backing {
            Backing::Alias { key, is_foreign } => is_foreign.then_some(key),
            _ => None,
        }
    }
}

impl Nic {
    fn begin_export_call(&mut self) -> Result<()> {
        self.begin_call()?;
        match self.config().exported_keys {
            true => Ok(()),
            false => Err(Error::Unsupported("exported keys")),
        }
    }

    /// Lets whoever knows `password` make an alias of the key at `index`.
    pub(crate) fn export_key(&mut self, index: u32, password: [u8; 32]) -> Result<()> {
        self.begin_export_call()?;
        let key = self.engine.keys.find(index)?;
        require(matches!(key.backing, Backing::Indirect { .. }), || {
            "only an indirect key can be exported".into()
        })?;
        key.password = Some(Box::new(password));
        Ok(())
    }

    /// Returns a key of `pd` for an exported one. Another process's is checked only when it is used.
    pub(crate) fn create_alias(&mut self, pd: u32, index: u32, password: [u8; 32]) -> Result<u32> {
        self.begin_export_call()?;
        let is_foreign = !self.config().key_indices.contains(&index);
        if !is_foreign {
            let expected = &self.engine.keys.find(index)?.password;
            require(expected.as_deref() == Some(&password), || {
                format!("key {index:#x} is not exported with this access key")
            })?;
        }
        let key = index << 8 | u32::from(ANY_FUNCTION);
        let backing = Backing::Alias { key, is_foreign };
        self.add_key(Some(0), Key::new(pd, 0, u64::MAX, Access::all(), backing))
    }
}

//! Memory keys: the only way from an address in a WQE or a packet to memory.
//!
//! Every access walks from its key to the memory again and keeps no pointer, so nothing is touched
//! after its key is destroyed. A key is direct, indirect (KSM: equal pieces of other keys), or an
//! alias of a key that was exported to the adapter's other functions. If another process owns the
//! exported key, only the DMA engine can use the alias, through a QP connected to that process.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::table::Table;
use crate::dma::Region;
use crate::error::require;
use crate::{Access, KeyFault, Resource, Result};

/// How deep indirect keys may nest; it also ends a cycle.
const MAX_INDIRECTION: u8 = 4;

/// The tag with which any protection domain may use an exported key.
const ANY_FUNCTION: u8 = 0xff;

pub(super) enum Backing {
    Direct(Region),
    Indirect {
        log_entity_size: u8,
        entries: Vec<(u32, u64)>,
    },
    Alias {
        key: u32,
        is_foreign: bool,
    },
}

pub(super) struct Mkey {
    tag: u8,
    pub pd: u32,
    iova: u64,
    len: u64,
    pub access: Access,
    pub backing: Backing,
    pub pinned: u64,
    /// The access key that an alias must present, once this key is exported.
    password: Option<Box<[u8; 32]>>,
}

impl Mkey {
    pub fn new(pd: u32, iova: u64, len: u64, access: Access, backing: Backing) -> Mkey {
        Mkey {
            tag: 0,
            pd,
            iova,
            len,
            access,
            backing,
            pinned: 0,
            password: None,
        }
    }

    /// Checks an access whose tag or protection domain differs from the key's. An alias accepts any
    /// tag, because UCX gives it whichever tag it used last.
    #[cold]
    fn check_other_name(&self, pd: u32, tag: u8) -> Result<(), KeyFault> {
        if tag == ANY_FUNCTION && self.password.is_some() {
            Ok(())
        } else if tag != self.tag && !matches!(self.backing, Backing::Alias { .. }) {
            Err(KeyFault::Unknown)
        } else if pd != self.pd {
            Err(KeyFault::WrongPd)
        } else {
            Ok(())
        }
    }
}

/// Some bytes, as a WQE or a packet names them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub key: u32,
    pub addr: u64,
    pub len: u64,
}

/// An adapter's keys. The upper 24 bits of a key's number are its index, and the low 8 its tag.
pub(super) struct Keys {
    table: Table<Mkey>,
    /// The tag of the latest key that did not choose its own.
    last_tag: u8,
}

impl Keys {
    pub fn new(indices: Range<u32>) -> Self {
        let table = Table::new(Resource::Key, indices);
        Self { table, last_tag: 0 }
    }

    pub fn len(&self) -> u32 {
        self.table.len()
    }

    /// The index that [`Keys::insert`] will use, if fewer than `limit` keys exist.
    pub fn vacancy(&self, limit: u32) -> Result<u32> {
        self.table.vacancy(limit)
    }

    /// Returns the key's tag, which by default differs from those of recent keys.
    pub fn insert(&mut self, tag: Option<u8>, key: Mkey) -> u8 {
        self.last_tag = self.last_tag.wrapping_add(1);
        let tag = tag.unwrap_or(self.last_tag);
        self.table.insert(Mkey { tag, ..key });
        tag
    }

    pub fn remove(&mut self, number: u32) -> Result<Mkey> {
        self.table.remove(number >> 8)
    }

    /// The key with the index in `number`, whatever its tag.
    #[inline]
    pub fn get(&self, number: u32) -> Option<&Mkey> {
        self.table.get(number >> 8)
    }

    /// Lets whoever knows `password` make an alias of the key at `index`.
    pub fn export(&mut self, index: u32, password: [u8; 32]) -> Result<()> {
        let key = self.table.find(index)?;
        require(matches!(key.backing, Backing::Indirect { .. }), || {
            "only an indirect key can be exported".into()
        })?;
        key.password = Some(Box::new(password));
        Ok(())
    }

    /// An alias in `pd` of an exported key. Another process's key is checked only when it is used.
    pub fn alias(
        &mut self,
        pd: u32,
        index: u32,
        password: [u8; 32],
        is_foreign: bool,
    ) -> Result<Mkey> {
        if !is_foreign {
            let expected = &self.table.find(index)?.password;
            require(expected.as_deref() == Some(&password), || {
                format!("key {index:#x} is not exported with this access key")
            })?;
        }
        let key = index << 8 | u32::from(ANY_FUNCTION);
        let backing = Backing::Alias { key, is_foreign };
        Ok(Mkey::new(pd, 0, u64::MAX, Access::all(), backing))
    }

    /// The key that an alias in `pd` stands for, if another process owns that key.
    pub fn foreign(&self, pd: u32, key: u32) -> Option<u32> {
        match self.get(key).filter(|key| key.pd == pd)?.backing {
            Backing::Alias { key, is_foreign } => is_foreign.then_some(key),
            _ => None,
        }
    }

    /// Calls `visit` with each contiguous piece of `span`, and its offset in the span.
    #[inline]
    pub fn resolve(
        &self,
        pd: u32,
        span: Span,
        need: Access,
        mut visit: impl FnMut(usize, Region),
    ) -> Result<(), KeyFault> {
        let mut offset = 0;
        self.walk(pd, span, need, MAX_INDIRECTION, &mut |region| {
            visit(offset, region);
            offset += region.len();
        })
    }

    pub fn read(
        &self,
        pd: u32,
        key: u32,
        addr: u64,
        need: Access,
        into: &mut [u8],
    ) -> Result<(), KeyFault> {
        let span = Span {
            key,
            addr,
            len: into.len() as u64,
        };
        self.resolve(pd, span, need, |at, region| {
            region.fetch(&mut into[at..][..region.len()])
        })
    }

    pub fn write(
        &self,
        pd: u32,
        key: u32,
        addr: u64,
        need: Access,
        bytes: &[u8],
    ) -> Result<(), KeyFault> {
        let span = Span {
            key,
            addr,
            len: bytes.len() as u64,
        };
        self.resolve(pd, span, need, |at, region| {
            region.publish(0, &bytes[at..][..region.len()])
        })
    }

    /// Whether a key is indirect, and the flags of the direct key under its first piece.
    #[inline]
    pub fn traits(&self, mut number: u32) -> (bool, Access) {
        for depth in 0..MAX_INDIRECTION {
            match self.get(number).map(|key| (&key.backing, key.access)) {
                Some((Backing::Direct(_), access)) => return (depth > 0, access),
                Some((Backing::Indirect { entries, .. }, _)) if !entries.is_empty() => {
                    number = entries[0].0;
                }
                _ => break,
            }
        }
        (false, Access::empty())
    }

    fn walk(
        &self,
        pd: u32,
        span: Span,
        need: Access,
        depth: u8,
        visit: &mut impl FnMut(Region),
    ) -> Result<(), KeyFault> {
        // An empty access names no memory, so its key is not looked at.
        if span.len == 0 {
            return Ok(());
        }
        let key = self.get(span.key).filter(|_| depth > 0);
        let key = key.ok_or(KeyFault::Unknown)?;
        if key.tag != span.key as u8 || key.pd != pd {
            key.check_other_name(pd, span.key as u8)?;
        }
        if !key.access.contains(need) {
            return Err(KeyFault::Denied(need - key.access));
        }
        let out_of_range = KeyFault::OutOfRange {
            iova: key.iova,
            len: key.len,
        };
        let mut offset = span.addr.checked_sub(key.iova).ok_or(out_of_range)?;
        let end = offset
            .checked_add(span.len)
            .filter(|&end| end <= key.len)
            .ok_or(out_of_range)?;
        let writes = !(need - Access::REMOTE_READ).is_empty();
        match &key.backing {
            Backing::Direct(region) => {
                let region = region.slice(offset as usize, span.len as usize);
                if key.access.contains(Access::ON_DEMAND) && !region.fault_in(writes) {
                    return Err(KeyFault::Unmapped);
                }
                visit(region)
            }
            // No domain has the number 0, so only an exported key passes.
            &Backing::Alias { key, .. } => {
                self.walk(0, Span { key, ..span }, need, depth - 1, visit)?
            }
            Backing::Indirect {
                log_entity_size,
                entries,
            } => {
                // The outer key decides what peers may do, but the memory must be writable.
                let need = if writes {
                    Access::LOCAL_WRITE
                } else {
                    Access::empty()
                };
                let (entity, its_pd) = (1 << log_entity_size, key.pd);
                while offset < end {
                    let &(key, base) = entries
                        .get((offset / entity) as usize)
                        .ok_or(out_of_range)?;
                    let len = (end - offset).min(entity - offset % entity);
                    let piece = Span {
                        key,
                        addr: base.wrapping_add(offset % entity),
                        len,
                    };
                    self.walk(its_pd, piece, need, depth - 1, visit)?;
                    offset += len;
                }
            }
        }
        Ok(())
    }
}

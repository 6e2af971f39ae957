//! Memory keys: the only way from an address in a WQE or a packet to memory.
//!
//! Every access walks from its key to the memory again and keeps no pointer, so nothing is touched
//! after its key is destroyed. A key is direct, indirect (KSM: equal pieces of other keys), a list
//! of any pieces that UMR WQEs set (KLM, as a memory window is), or an alias of a key that was
//! exported to the adapter's other functions. If another process owns the exported key, only the DMA
//! engine can use the alias, through a QP connected to that process.
//!
//! A key names those below it by number, and does not keep them alive. Neither does Linux, which
//! never hears of a bind: a region can be deregistered under its window, which then reaches nothing.

#![forbid(unsafe_code)]

use std::ops::Range;

use mlx5_abi::MASK_24;

use super::table::Table;
use crate::dma::Region;
use crate::error::require;
use crate::{Access, KeyFault, Resource, Result, UmrKeyAttr};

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
    List(Box<KlmList>),
}

/// A piece of another key. With each round of its list, its address moves on by `stride`.
#[derive(Clone, Copy)]
pub(super) struct Klm {
    pub key: u32,
    pub addr: u64,
    pub len: u32,
    pub stride: u16,
}

/// The state of a key that UMR WQEs change.
pub(super) struct KlmList {
    attr: UmrKeyAttr,
    is_free: bool,
    /// The only QP that peers can use it through, or all ones.
    qpn: u32,
    entries: Vec<Klm>,
    rounds: u32,
}

impl KlmList {
    fn admits(&self, qpn: u32) -> bool {
        self.qpn == qpn || self.qpn == MASK_24
    }

    fn round_len(&self) -> u64 {
        self.entries.iter().map(|entry| u64::from(entry.len)).sum()
    }

    /// The bytes from `offset` to the end of their piece.
    fn piece_at(&self, offset: u64) -> Option<Span> {
        let round_len = self.round_len();
        let round = offset.checked_div(round_len);
        let round = round.filter(|&round| round < self.rounds.into())?;
        let mut offset = offset % round_len;
        for entry in &self.entries {
            if offset < entry.len.into() {
                let moved = round * u64::from(entry.stride) + offset;
                return Some(Span {
                    key: entry.key,
                    addr: entry.addr.wrapping_add(moved),
                    len: u64::from(entry.len) - offset,
                });
            }
            offset -= u64::from(entry.len);
        }
        None
    }
}

/// What a UMR WQE checks, and the fields that it sets.
pub(super) struct KeyChange {
    pub must_be_free: bool,
    /// The key must not be tied to another QP, and if it is bound, must be named by its tag.
    pub must_be_ours: bool,
    pub is_free: Option<bool>,
    pub tag: Option<u8>,
    pub qpn: Option<u32>,
    pub iova: Option<u64>,
    pub len: Option<u64>,
    pub granted: Access,
    pub denied: Access,
    /// The size of the new translation, or zero to keep the old one.
    pub segments: u32,
    pub rounds: u32,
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

    /// A free key for UMR WQEs.
    pub fn for_umr(attr: &UmrKeyAttr) -> Mkey {
        let list = KlmList {
            attr: *attr,
            is_free: true,
            qpn: MASK_24,
            entries: Vec::with_capacity(attr.capacity.min(4) as usize),
            rounds: 0,
        };
        let backing = Backing::List(Box::new(list));
        Mkey::new(attr.pd, 0, 0, Access::empty(), backing)
    }

    #[inline]
    fn list(&self) -> Option<&KlmList> {
        match &self.backing {
            Backing::List(list) => Some(list),
            _ => None,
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

    /// Applies a UMR WQE of the QP `qpn`. The error says why the adapter refuses it.
    pub fn change(
        &mut self,
        pd: u32,
        qpn: u32,
        number: u32,
        change: &KeyChange,
        entries: impl Iterator<Item = Klm>,
    ) -> Result<(), &'static str> {
        let key = self.table.get_mut(number >> 8);
        let key = key.ok_or("no such key exists")?;
        let Backing::List(list) = &mut key.backing else {
            return Err("it is neither a memory window nor a key for UMRs");
        };
        let is_stale = !list.is_free && key.tag != number as u8;
        let checks = [
            (key.pd != pd, "it is of another protection domain"),
            (change.must_be_free && !list.is_free, "it is bound already"),
            (
                change.must_be_ours && !list.admits(qpn),
                "it is bound to another QP",
            ),
            (
                change.must_be_ours && is_stale,
                "it is bound with another low byte",
            ),
            (
                change.segments > list.attr.capacity,
                "it has no room for so many entries",
            ),
        ];
        if let Some((_, problem)) = checks.into_iter().find(|&(fails, _)| fails) {
            return Err(problem);
        }
        list.is_free = change.is_free.unwrap_or(list.is_free);
        list.qpn = change.qpn.unwrap_or(list.qpn);
        if change.segments != 0 {
            list.entries.clear();
            list.entries.extend(entries);
            list.rounds = change.rounds;
        }
        key.tag = change.tag.unwrap_or(key.tag);
        key.iova = change.iova.unwrap_or(key.iova);
        key.len = change.len.unwrap_or(key.len);
        key.access = (key.access - change.denied) | change.granted;
        Ok(())
    }

    /// Why some access that a bound key allows would fail in the keys below it.
    pub fn flaw(&self, number: u32) -> Option<&'static str> {
        let key = self.get(number)?;
        let list = key.list().filter(|list| !list.is_free)?;
        if key.len > list.round_len().saturating_mul(list.rounds.into()) {
            return Some("it is longer than its entries");
        }
        let writes = !(key.access - Access::REMOTE_READ).is_empty();
        list.entries.iter().find_map(|entry| {
            let is_named = |below: &&Mkey| below.check_other_name(key.pd, entry.key as u8).is_ok();
            let Some(below) = self.get(entry.key).filter(is_named) else {
                return Some("an entry names no key of its protection domain");
            };
            let moved = u64::from(list.rounds.saturating_sub(1)) * u64::from(entry.stride);
            let start = entry.addr.checked_sub(below.iova);
            let end = start.and_then(|start| start.checked_add(moved + u64::from(entry.len)));
            if end.is_none_or(|end| end > below.len) {
                return Some("an entry reaches outside its key");
            }
            (writes && !below.access.contains(Access::LOCAL_WRITE))
                .then_some("it allows writes, and the key of an entry does not")
        })
    }

    /// Whether peers can use a key through the QP or DCT `qpn`. A window of type 2 serves one QP.
    #[inline]
    pub fn admits(&self, number: u32, qpn: u32) -> bool {
        let list = self.get(number).and_then(Mkey::list);
        list.is_none_or(|list| list.admits(qpn))
    }

    /// Whether a send to the QP `qpn` may invalidate a key.
    pub fn peer_may_invalidate(&self, pd: u32, qpn: u32, number: u32) -> bool {
        let key = self.get(number);
        let key = key.filter(|key| key.pd == pd && key.tag == number as u8);
        key.and_then(Mkey::list)
            .is_some_and(|list| list.attr.remote_invalidate && list.admits(qpn))
    }

    /// Frees a key for UMRs.
    pub fn invalidate(&mut self, number: u32) {
        let backing = self.table.get_mut(number >> 8).map(|key| &mut key.backing);
        if let Some(Backing::List(list)) = backing {
            list.is_free = true;
        }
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
                Some((Backing::List(list), _)) if !list.entries.is_empty() => {
                    number = list.entries[0].key;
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
        if key.list().is_some_and(|list| list.is_free) {
            return Err(KeyFault::Free);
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
        // The outer key decides what peers may do, but the memory must be writable.
        let need_below = if writes {
            Access::LOCAL_WRITE
        } else {
            Access::empty()
        };
        match &key.backing {
            Backing::Direct(region) => {
                let region = region.slice(offset as usize, span.len as usize);
                if key.access.contains(Access::ON_DEMAND) && !region.fault_in(writes) {
                    return Err(KeyFault::Unmapped);
                }
                visit(region)
            }
            Backing::List(list) => {
                while offset < end {
                    let mut piece = list.piece_at(offset).ok_or(out_of_range)?;
                    piece.len = piece.len.min(end - offset);
                    self.walk(key.pd, piece, need_below, depth - 1, visit)?;
                    offset += piece.len;
                }
            }
            // No domain has the number 0, so only an exported key passes.
            &Backing::Alias { key, .. } => {
                self.walk(0, Span { key, ..span }, need, depth - 1, visit)?
            }
            Backing::Indirect {
                log_entity_size,
                entries,
            } => {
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
                    self.walk(its_pd, piece, need_below, depth - 1, visit)?;
                    offset += len;
                }
            }
        }
        Ok(())
    }
}

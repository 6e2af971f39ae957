//! User memory, which commands name by an id and an offset in place of an address.

use std::collections::BTreeMap;

use mlx5_abi::cmd::Status;

use super::refusal::{Result, refuse};
use crate::Ring;

/// A QP's or a CQ's doorbell record; a pool's is shorter.
const RECORD_SIZE: usize = 8;

#[derive(Debug)]
struct Umem {
    addr: usize,
    len: usize,
    writable: bool,
    users: usize,
}

#[derive(Debug, Default)]
pub struct Umems {
    by_id: BTreeMap<u32, Umem>,
    last_id: u32,
}

impl Umems {
    pub fn insert(&mut self, addr: usize, len: usize, writable: bool) -> u32 {
        // Zero stays invalid, so that a field left unset is refused.
        while self.last_id == 0 || self.by_id.contains_key(&self.last_id) {
            self.last_id = self.last_id.wrapping_add(1);
        }
        self.by_id.insert(
            self.last_id,
            Umem {
                addr,
                len,
                writable,
                users: 0,
            },
        );
        self.last_id
    }

    pub fn remove(&mut self, id: u32) -> Result {
        if self.get(id)?.users > 0 {
            let reason = format!("umem {id} holds a ring or a doorbell record; destroy that first");
            return refuse(Status::RESOURCE_BUSY, reason);
        }
        self.by_id.remove(&id);
        Ok(())
    }

    /// Starts placing one object.
    pub fn claims(&mut self) -> Claims<'_> {
        Claims {
            umems: self,
            ids: Vec::new(),
        }
    }

    /// Undoes [`Claims::keep`].
    pub fn release(&mut self, ids: &[u32]) {
        for &id in ids {
            self.by_id.entry(id).and_modify(|umem| umem.users -= 1);
        }
    }

    fn get(&self, id: u32) -> Result<&Umem> {
        let missing = || refuse(Status::BAD_RESOURCE, format!("there is no umem {id}"));
        self.by_id.get(&id).map_or_else(missing, Ok)
    }
}

/// Hands out addresses that lie inside umems, for an object that may yet be refused.
pub struct Claims<'a> {
    umems: &'a mut Umems,
    ids: Vec<u32>,
}

impl Claims<'_> {
    pub fn ring(&mut self, id: u32, offset: u64, entries: u32, stride: u32) -> Result<Ring> {
        let mut ring = Ring {
            addr: 0,
            entries,
            stride,
        };
        ring.addr = self.range(id, offset, ring.bytes())?;
        Ok(ring)
    }

    pub fn record(&mut self, id: u32, offset: u64) -> Result<usize> {
        self.range(id, offset, RECORD_SIZE)
    }

    pub fn is_writable(&self, id: u32) -> Result<bool> {
        Ok(self.umems.get(id)?.writable)
    }

    /// Keeps the umems registered until the returned ids are released.
    pub fn keep(self) -> Vec<u32> {
        for &id in &self.ids {
            self.umems
                .by_id
                .entry(id)
                .and_modify(|umem| umem.users += 1);
        }
        self.ids
    }

    fn range(&mut self, id: u32, offset: u64, len: usize) -> Result<usize> {
        let umem = self.umems.get(id)?;
        if offset
            .checked_add(len as u64)
            .is_none_or(|end| end > umem.len as u64)
        {
            let reason = format!(
                "{len} bytes at {offset:#x} overrun the {} of umem {id}",
                umem.len
            );
            return refuse(Status::BAD_PARAM, reason);
        }
        self.ids.push(id);
        Ok(umem.addr + offset as usize)
    }
}

//! Creating and destroying protection domains, UAR pages, keys, CQs and SRQs.

use mlx5_abi::doorbell::UAR_PAGE_SIZE;

use super::cq::Cq;
use super::keys::{Backing, Key};
use super::recv::RecvQueue;
use super::uar::Uar;
use super::{Health, Nic, Teardown};
use crate::dma::Region;
use crate::error::require;
use crate::trace::Record;
use crate::{
    Access, CqAttr, Error, IndirectKeyAttr, KeyAttr, Resource, Result, Ring, SrqAttr, UarKind,
};

const PAGE_SIZE: u64 = 4096;

/// What pinning these bytes counts against the memlock limit: whole pages.
fn pinned_size(addr: usize, len: usize) -> u64 {
    let pages = (addr as u64 % PAGE_SIZE)
        .saturating_add(len as u64)
        .div_ceil(PAGE_SIZE);
    if len == 0 {
        0
    } else {
        pages.saturating_mul(PAGE_SIZE)
    }
}

/// The adapter's memory comes in pieces of 64 bytes.
fn device_memory_size(len: u64) -> u64 {
    len.div_ceil(64).saturating_mul(64)
}

pub(super) fn ring_size(ring: Ring) -> u64 {
    pinned_size(ring.addr, ring.bytes())
}

pub(super) fn check_ring(
    name: &str,
    ring: Ring,
    max_entries: u32,
    strides: [u32; 2],
) -> Result<()> {
    let Ring {
        addr,
        entries,
        stride,
    } = ring;
    require(entries.is_power_of_two() && entries <= max_entries, || {
        format!("a {name} has a power of two of entries up to {max_entries}, not {entries}")
    })?;
    require(
        stride.is_power_of_two() && (strides[0]..=strides[1]).contains(&stride),
        || format!("a {name} cannot have entries of {stride} bytes"),
    )?;
    check_address(name, addr, stride.min(64) as usize)
}

pub(super) fn check_address(name: &str, addr: usize, alignment: usize) -> Result<()> {
    require(addr != 0 && addr.is_multiple_of(alignment), || {
        format!("a {name} cannot be at {addr:#x}: it must be aligned to {alignment} bytes")
    })
}

impl Nic {
    /// The start of every call that creates or modifies.
    pub(super) fn begin_call(&mut self) -> Result<()> {
        if self.health == Health::Fatal {
            return Err(Error::Fatal);
        }
        let fails = self.calls_until_failure == Some(0) || self.refuses_calls;
        self.calls_until_failure = self
            .calls_until_failure
            .and_then(|calls| calls.checked_sub(1));
        if fails { Err(Error::Injected) } else { Ok(()) }
    }

    /// The last step of a call that can fail.
    pub(super) fn pin(&mut self, requested: u64) -> Result<()> {
        let (pinned, limit) = (self.pinned, self.config().limits.memlock);
        let total = pinned
            .checked_add(requested)
            .filter(|&total| total <= limit);
        self.pinned = total.ok_or(Error::Memlock {
            requested,
            pinned,
            limit,
        })?;
        Ok(())
    }

    pub(super) fn page(&mut self, uar: Option<u32>) -> Result<&mut Uar> {
        uar.map_or(Ok(&mut self.pageless), |uar| self.uars.find(uar))
    }

    pub(super) fn withdraw_events(&mut self, resource: Resource, number: u32) {
        self.engine
            .report
            .events
            .retain(|event| event.subject() != Some((resource, number)));
    }

    /// Allocates a protection domain.
    pub fn alloc_pd(&mut self) -> Result<u32> {
        self.begin_call()?;
        let pd = self.pds.vacancy(self.config().limits.pds)?;
        self.pds.insert(());
        Ok(pd)
    }

    /// Frees a protection domain that nothing uses.
    pub fn free_pd(&mut self, pd: u32) -> Result<()> {
        self.pds.remove(pd)
    }

    /// Makes the 4,096 bytes at `addr` a UAR page, and returns its number.
    ///
    /// # Safety
    ///
    /// They must stay readable and writable until [`Nic::free_uar`] succeeds or the adapter is
    /// dropped.
    pub unsafe fn alloc_uar(&mut self, addr: usize, kind: UarKind) -> Result<u32> {
        self.begin_call()?;
        check_address("UAR page", addr, 8)?;
        let number = self.uars.vacancy(self.config().limits.uars)?;
        // SAFETY: the caller's promise; the region goes with the table's row.
        let page = unsafe { Region::new(addr, UAR_PAGE_SIZE) };
        self.uars.insert(Uar::new(number, Some(page), kind));
        Ok(number)
    }

    /// Frees a UAR page that no queue uses.
    pub fn free_uar(&mut self, uar: u32) -> Result<()> {
        self.uars.remove(uar).map(drop)
    }

    /// Creates a key, which serves as both local and remote key.
    ///
    /// # Safety
    ///
    /// Until [`Nic::destroy_key`], whatever part of the memory a WQE or a peer names must be
    /// readable, and with [`Access::LOCAL_WRITE`] also writable, during any call to the adapter.
    /// With [`Access::ON_DEMAND`] it may instead be unmapped.
    pub unsafe fn create_key(&mut self, attr: &KeyAttr) -> Result<u32> {
        self.begin_call()?;
        let KeyAttr {
            pd,
            addr,
            len,
            iova,
            access,
            tag,
        } = *attr;
        let peers_write = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        require(!peers_write || access.contains(Access::LOCAL_WRITE), || {
            "a key for remote writes or atomics must allow local writes too".into()
        })?;
        require(addr.checked_add(len).is_some(), || {
            format!("{len} bytes at {addr:#x} wrap the address space")
        })?;
        if access.contains(Access::ON_DEMAND) && !self.config().on_demand_paging {
            return Err(Error::Unsupported("on-demand paging"));
        }
        let pinned = if access.intersects(Access::ON_DEMAND | Access::DEVICE_MEMORY) {
            0
        } else {
            pinned_size(addr, len)
        };
        // SAFETY: the caller's promise. Every write needs a right that implies `LOCAL_WRITE`, and
        // regions resolved from a key are not kept.
        let backing = Backing::Direct(unsafe { Region::new(addr, len) });
        let key = Key::new(pd, iova, len as u64, access, backing);
        self.add_key(tag, Key { pinned, ..key })
    }

    /// Takes `len` bytes of the adapter's memory, which the caller provides and gives keys with
    /// [`Access::DEVICE_MEMORY`].
    pub fn reserve_device_memory(&mut self, len: u64) -> Result<()> {
        self.begin_call()?;
        let (used, limit) = (
            self.engine.device_memory,
            self.config().limits.device_memory,
        );
        let requested = device_memory_size(len);
        let total = used.checked_add(requested).filter(|&total| total <= limit);
        self.engine.device_memory = total.ok_or(Error::NoDeviceMemory {
            requested,
            used,
            limit,
        })?;
        Ok(())
    }

    /// Gives back what [`Nic::reserve_device_memory`] took.
    pub fn release_device_memory(&mut self, len: u64) {
        let used = &mut self.engine.device_memory;
        *used = used.saturating_sub(device_memory_size(len));
    }

    /// Creates a key out of other keys.
    pub fn create_indirect_key(&mut self, attr: &IndirectKeyAttr) -> Result<u32> {
        self.begin_call()?;
        let IndirectKeyAttr {
            pd,
            iova,
            len,
            access,
            log_entity_size,
            ref entries,
            tag,
        } = *attr;
        require(
            log_entity_size < 64 && u128::from(len) <= (entries.len() as u128) << log_entity_size,
            || {
                format!(
                    "{} pieces of 2^{log_entity_size} bytes do not make {len} bytes",
                    entries.len()
                )
            },
        )?;
        let backing = Backing::Indirect {
            log_entity_size,
            entries: entries.clone(),
        };
        let key = self.add_key(tag, Key::new(pd, iova, len, access, backing))?;
        self.engine.report.trace(|| Record::IndirectKeyCreated {
            key,
            attr: attr.clone(),
        });
        Ok(key)
    }

    pub(super) fn add_key(&mut self, tag: Option<u8>, key: Key) -> Result<u32> {
        self.pds.find(key.pd)?;
        let index = self.engine.keys.vacancy(self.config().limits.keys)?;
        self.pin(key.pinned)?;
        self.pds.hold(key.pd);
        self.keys_created = self.keys_created.wrapping_add(1);
        let tag = tag.unwrap_or(self.keys_created);
        self.engine.keys.insert(Key { tag, ..key });
        Ok(index << 8 | u32::from(tag))
    }

    /// Destroys the key with the same upper 24 bits. Its memory is not touched again.
    pub fn destroy_key(&mut self, key: u32) -> Result<()> {
        self.begin_teardown(Teardown::DestroyKey)?;
        self.engine.settle_writes();
        let key = self.engine.keys.remove(key >> 8)?;
        self.pinned -= key.pinned;
        self.pds.release(key.pd);
        Ok(())
    }

    /// Creates a CQ, and returns its number. Software initialises the entries.
    ///
    /// # Safety
    ///
    /// The ring and the record must stay readable and writable until [`Nic::destroy_cq`] succeeds
    /// or the adapter is dropped.
    pub unsafe fn create_cq(&mut self, attr: &CqAttr) -> Result<u32> {
        self.begin_call()?;
        check_ring("CQ", attr.ring, self.config().limits.cq_entries, [64, 128])?;
        check_address("doorbell record", attr.record, 4)?;
        if attr.compress && !self.config().cqe_compression {
            return Err(Error::Unsupported("CQE compression"));
        }
        self.page(attr.uar)?;
        let cqn = self.engine.cqs.vacancy(self.config().limits.cqs)?;
        self.pin(ring_size(attr.ring))?;
        self.page(attr.uar)?.cqs.push(cqn);
        attr.uar.inspect(|&uar| self.uars.hold(uar));
        // SAFETY: the caller's promise; the regions go with the table's row.
        let (ring, record) = unsafe {
            (
                Region::new(attr.ring.addr, attr.ring.bytes()),
                Region::new(attr.record, 8),
            )
        };
        self.engine.cqs.insert(Cq::new(cqn, *attr, ring, record));
        Ok(cqn)
    }

    /// What a CQ was created with.
    pub fn query_cq(&self, cqn: u32) -> Result<CqAttr> {
        let cqs = &self.engine.cqs;
        cqs.get(cqn)
            .map(|cq| cq.attr)
            .ok_or_else(|| cqs.missing(cqn))
    }

    /// Destroys a CQ that no QP or DCT uses.
    pub fn destroy_cq(&mut self, cqn: u32) -> Result<()> {
        self.begin_teardown(Teardown::DestroyCq)?;
        self.take_doorbells();
        let attr = self.engine.cqs.remove(cqn)?.attr;
        self.page(attr.uar)?.cqs.retain(|&other| other != cqn);
        attr.uar.inspect(|&uar| self.uars.release(uar));
        self.pinned -= ring_size(attr.ring);
        self.withdraw_events(Resource::Cq, cqn);
        Ok(())
    }

    /// Creates an SRQ, and returns its number.
    ///
    /// # Safety
    ///
    /// The ring and the record must stay readable and writable until [`Nic::destroy_srq`]
    /// succeeds or the adapter is dropped.
    pub unsafe fn create_srq(&mut self, attr: &SrqAttr) -> Result<u32> {
        self.begin_call()?;
        let limits = self.config().limits;
        check_ring(
            "SRQ",
            attr.ring,
            limits.queue_entries.min(1 << 15),
            [32, limits.wqe_size],
        )?;
        check_address("doorbell record", attr.record, 4)?;
        self.pds.find(attr.pd)?;
        let srqn = self.engine.srqs.vacancy(limits.srqs)?;
        self.pin(ring_size(attr.ring))?;
        self.pds.hold(attr.pd);
        // SAFETY: the caller's promise. The regions go with the table's row, which outlives every
        // QP that holds one of its WQEs.
        let (ring, record) = unsafe {
            (
                Region::new(attr.ring.addr, attr.ring.bytes()),
                Region::new(attr.record, 4),
            )
        };
        self.engine.srqs.insert(RecvQueue::new(
            srqn,
            attr.pd,
            Some(attr.kind),
            attr.ring,
            ring,
            record,
        ));
        Ok(srqn)
    }

    /// Asks for one event when fewer than `limit` WQEs are left in an SRQ; zero disarms.
    pub fn arm_srq(&mut self, srqn: u32, limit: u32) -> Result<()> {
        self.begin_call()?;
        let srq = self.engine.srqs.find(srqn)?;
        let entries = srq.shape.entries;
        require(limit < entries, || {
            format!("a limit of {limit} is not below the SRQ's {entries} entries")
        })?;
        srq.limit = limit;
        Ok(())
    }

    /// The limit that an SRQ is armed with.
    pub fn srq_limit(&self, srqn: u32) -> Result<u32> {
        let srqs = &self.engine.srqs;
        srqs.get(srqn)
            .map(|srq| srq.limit)
            .ok_or_else(|| srqs.missing(srqn))
    }

    /// Destroys an SRQ that no QP or DCT uses.
    pub fn destroy_srq(&mut self, srqn: u32) -> Result<()> {
        self.begin_teardown(Teardown::DestroySrq)?;
        self.remove_srq(srqn)
    }

    pub(super) fn remove_srq(&mut self, srqn: u32) -> Result<()> {
        let srq = self.engine.srqs.remove(srqn)?;
        self.pds.release(srq.pd);
        if let Some(list) = &srq.tags {
            self.engine.cqs.release(list.attr.cq);
        }
        self.pinned -= ring_size(srq.shape);
        self.withdraw_events(Resource::Srq, srqn);
        Ok(())
    }
}

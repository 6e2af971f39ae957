//! Memory that peers may put to, get from and apply atomics to.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use uct::{Access, Registration, Remote, RemoteKey, SetupError, Window};

use super::raw::{DeviceMemory, Domains, Keys, Raw};
use crate::config::MAX_DEVICES;
use crate::error::Error;
use crate::wire::amo::Amo;
use crate::wire::frame;

/// A region as the CPU reaches it, for lanes without RMA. It is empty once the region is dropped.
#[derive(Clone)]
pub(crate) struct Exposed(Arc<Mutex<Option<Raw>>>);

/// Splits `len` bytes at `start` into those before its aligned words, and those words.
fn head_and_words(start: *mut u8, len: usize) -> (usize, usize) {
    let head = (start.addr().wrapping_neg() % 8).min(len);
    (head, (len - head) / 8 * 8)
}

impl Exposed {
    /// Calls `access` with the start of a range inside the region, which cannot go meanwhile.
    fn with<T>(
        &self,
        offset: usize,
        len: usize,
        access: impl FnOnce(*mut u8, Option<&dyn DeviceMemory>) -> Option<T>,
    ) -> Option<T> {
        let guard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let raw = guard.as_ref()?;
        access(raw.at(offset, len)?, raw.device.as_deref())
    }

    pub(crate) fn covers(&self, offset: usize, len: usize) -> bool {
        self.with(offset, len, |_, _| Some(())).is_some()
    }

    pub(crate) fn read(&self, offset: usize, to: &mut [u8]) -> Option<()> {
        self.with(offset, to.len(), |from, device| {
            if let Some(device) = device {
                // SAFETY: the range is inside the region.
                unsafe { device.copy_out(from, to) };
                return Some(());
            }
            let (head, words) = head_and_words(from, to.len());
            for at in (0..head).chain(head + words..to.len()) {
                // SAFETY: the byte is inside the region, which is reached only through atomics.
                to[at] = unsafe { AtomicU8::from_ptr(from.add(at)) }.load(Acquire);
            }
            for at in (head..head + words).step_by(8) {
                // SAFETY: so is the word, and it is aligned.
                let word = unsafe { AtomicU64::from_ptr(from.add(at).cast()) }.load(Acquire);
                to[at..at + 8].copy_from_slice(&word.to_ne_bytes());
            }
            Some(())
        })
    }

    pub(crate) fn write(&self, offset: usize, data: &[u8]) -> Option<()> {
        self.with(offset, data.len(), |to, device| {
            if let Some(device) = device {
                // SAFETY: the range is inside the region.
                unsafe { device.copy_in(to, data) };
                return Some(());
            }
            let (head, words) = head_and_words(to, data.len());
            for (n, word) in data[head..].as_chunks().0.iter().enumerate() {
                // SAFETY: the word is aligned and inside the region, which is reached only through
                // atomics.
                let target = unsafe { AtomicU64::from_ptr(to.add(head + 8 * n).cast()) };
                target.store(u64::from_ne_bytes(*word), Release);
            }
            for at in (0..head).chain(head + words..data.len()) {
                // SAFETY: so is the byte.
                unsafe { AtomicU8::from_ptr(to.add(at)) }.store(data[at], Release);
            }
            Some(())
        })
    }

    /// Applies `op` to an aligned word of host memory, and returns its old value.
    pub(crate) fn apply(&self, offset: usize, op: Amo) -> Option<u64> {
        self.with(offset, op.size(), |at, device| {
            if device.is_some() || !at.addr().is_multiple_of(op.size()) {
                None
            } else if op.size() == 8 {
                // SAFETY: the word is aligned, and inside the region.
                let word = unsafe { AtomicU64::from_ptr(at.cast()) };
                word.fetch_update(AcqRel, Acquire, |old| Some(op.apply(old)))
                    .ok()
            } else {
                // SAFETY: as above.
                let word = unsafe { AtomicU32::from_ptr(at.cast()) };
                let apply = |old: u32| Some(op.apply(old.into()) as u32);
                word.fetch_update(AcqRel, Acquire, apply)
                    .ok()
                    .map(u64::from)
            }
        })
    }
}

/// A region's registrations by device, and its pages if the library made them.
struct Memory {
    keys: Keys,
    window: Option<Window>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        if !self.keys.release_for_good() {
            std::mem::forget(self.window.take());
        }
    }
}

/// Memory that peers may read and write at any time, and so is reached only by copy. Dropping it
/// revokes its key, and an endpoint that uses the key afterwards fails.
pub struct Region {
    _memory: Memory,
    exposed: Exposed,
    key: RegionKey,
}

impl Region {
    /// What a peer needs to reach it.
    pub fn key(&self) -> &RegionKey {
        &self.key
    }

    /// Copies out the bytes at `offset`. Each aligned word of host memory is read whole.
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<(), Error> {
        Error::check_range(offset, to.len(), self.key.len())?;
        self.exposed.read(offset, to);
        Ok(())
    }

    /// Copies `data` to `offset`.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<(), Error> {
        Error::check_range(offset, data.len(), self.key.len())?;
        self.exposed.write(offset, data);
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        *self
            .exposed
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = None;
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("size", &self.key.len())
            .finish()
    }
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Key {
    worker: u64,
    region: u64,
    addr: u64,
    size: usize,
    /// By device. One that was lost has none.
    keys: Vec<Option<[u8; 8]>>,
}

/// The right to reach a peer's [`Region`], by any of its devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegionKey(Arc<Key>);

impl RegionKey {
    /// The region's size in bytes.
    pub fn len(&self) -> usize {
        self.0.size
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The key as bytes.
    pub fn pack(&self) -> Vec<u8> {
        frame::encode(&*self.0)
    }

    /// Reads what [`RegionKey::pack`] wrote.
    pub fn unpack(bytes: &[u8]) -> Result<RegionKey, Error> {
        let malformed = |problem| SetupError::malformed("region key", problem);
        let key: Key = frame::decode(bytes).map_err(malformed)?;
        if !(1..=MAX_DEVICES).contains(&key.keys.len()) {
            return Err(malformed(format!("it is for {} devices", key.keys.len())).into());
        }
        Ok(RegionKey(Arc::new(key)))
    }

    pub(crate) fn worker(&self) -> u64 {
        self.0.worker
    }

    pub(crate) fn region(&self) -> u64 {
        self.0.region
    }

    pub(crate) fn addr(&self, offset: usize) -> u64 {
        self.0.addr.wrapping_add(offset as u64)
    }

    /// The byte at `offset` as the peer's `device` reaches it, if that does.
    pub(crate) fn remote(&self, device: u8, offset: usize) -> Option<Remote> {
        let key = self.0.keys.get(usize::from(device))?.as_ref()?;
        Some(Remote::new(self.addr(offset), RemoteKey::unpack(key).ok()?))
    }
}

/// A worker's regions, by their random ids.
pub(crate) struct Regions {
    worker: u64,
    random: fastrand::Rng,
    all: BTreeMap<u64, Exposed>,
    /// The size of `all` at which the regions that have been dropped are removed from it.
    sweep_at: usize,
}

impl Regions {
    pub(crate) fn new(worker: u64, random: fastrand::Rng) -> Regions {
        Regions {
            worker,
            random,
            all: BTreeMap::new(),
            sweep_at: 0,
        }
    }

    pub(crate) fn get(&self, id: u64) -> Option<&Exposed> {
        self.all.get(&id)
    }

    pub(crate) fn allocate(&mut self, domains: &Domains, size: usize) -> Result<Region, Error> {
        let (device, window) = domains.window(size, Access::REMOTE)?;
        let raw = Raw::new(window.registration().span(0, size)?.as_ptr(), size, None);
        // SAFETY: the region keeps the window, and never lends it.
        unsafe { self.expose(domains, raw, Some((device, window))) }
    }

    /// # Safety
    /// As for [`Worker::region_from_raw`](crate::Worker::region_from_raw).
    pub(crate) unsafe fn adopt(
        &mut self,
        domains: &Domains,
        start: *mut u8,
        size: usize,
        copy: Option<Arc<dyn DeviceMemory>>,
    ) -> Result<Region, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.expose(domains, Raw::new(start, size, copy), None) }
    }

    unsafe fn expose(
        &mut self,
        domains: &Domains,
        raw: Raw,
        window: Option<(usize, Window)>,
    ) -> Result<Region, Error> {
        let (home, window) = window.unzip();
        let mut memory = Memory {
            keys: Keys::default(),
            window,
        };
        // SAFETY: the callers see to it, and the registrations go with the region.
        unsafe { domains.register(&mut memory.keys, &raw, Access::REMOTE, home) }?;
        let key_of = |device| {
            let own = memory.window.as_ref().filter(|_| home == Some(device));
            let remote = own
                .map(Window::remote)
                .or(memory.keys.get(device).map(Registration::remote));
            remote.map(|remote| remote.key().pack())
        };
        let key = Key {
            worker: self.worker,
            region: self.random.u64(..),
            addr: raw.addr as u64,
            size: raw.len,
            keys: (0..domains.len()).map(key_of).collect(),
        };
        let exposed = Exposed(Arc::new(Mutex::new(Some(raw))));
        if self.all.len() >= self.sweep_at {
            self.all.retain(|_, exposed| exposed.covers(0, 0));
            self.sweep_at = 2 * self.all.len() + 16;
        }
        self.all.insert(key.region, exposed.clone());
        Ok(Region {
            _memory: memory,
            exposed,
            key: RegionKey(Arc::new(key)),
        })
    }
}

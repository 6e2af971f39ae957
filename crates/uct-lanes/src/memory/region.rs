//! Memory that peers may put to, get from and apply atomics to.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use uct::{Access, Registration, SetupError, Window};

use super::raw::{DeviceMemory, Raw};
use crate::config::MAX_DEVICES;
use crate::plan::Lane;
use crate::wire::{Amo, Source, frame};
use crate::{Error, Worker};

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

/// A worker's regions, by their random ids.
#[derive(Default)]
pub(crate) struct Regions {
    all: BTreeMap<u64, Exposed>,
    sweep_at: usize,
}

impl Regions {
    pub(crate) fn get(&self, id: u64) -> Option<&Exposed> {
        self.all.get(&id)
    }

    fn add(&mut self, id: u64, exposed: Exposed) {
        if self.all.len() >= self.sweep_at {
            self.all.retain(|_, exposed| exposed.covers(0, 0));
            self.sweep_at = 2 * self.all.len() + 16;
        }
        self.all.insert(id, exposed);
    }
}

/// Memory that peers may read and write at any time, and so is reached only by copy. Dropping it
/// revokes its key, and an endpoint that uses the key afterwards fails.
pub struct Region {
    // Dropped before the window's pages.
    _registrations: Vec<Registration>,
    _window: Option<Window>,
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
    /// By device.
    keys: Vec<[u8; 8]>,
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
        frame::seal(&*self.0)
    }

    /// Reads what [`RegionKey::pack`] wrote.
    pub fn unpack(bytes: &[u8]) -> Result<RegionKey, Error> {
        let malformed = |problem| SetupError::malformed("region key", problem);
        let key: Key = frame::open(bytes).map_err(malformed)?;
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

    /// The byte at `offset` as `lanes` reach it, if the key is for all their devices.
    pub(crate) fn source(&self, offset: usize, lanes: &[Lane]) -> Option<Source> {
        let mut source = Source {
            addr: self.addr(offset),
            keys: [0; _],
        };
        for (key, lane) in source.keys.iter_mut().zip(lanes) {
            *key = u64::from_le_bytes(*self.0.keys.get(usize::from(lane.remote_device))?);
        }
        Some(source)
    }
}

impl Worker {
    /// `size` zero bytes, page-aligned, that peers may put to, get from and apply atomics to.
    pub fn region(&mut self, size: usize) -> Result<Region, Error> {
        let window = self.core.domains.all[0].window(size)?;
        let start = window.registration().span(0, size)?.as_ptr();
        // SAFETY: the region keeps the window, and never lends it.
        unsafe { self.expose(Raw::new(start, size, None), Some(window)) }
    }

    /// A region in memory that the caller manages: a device's if `copy` is given, else the host's.
    ///
    /// # Safety
    /// The range must stay mapped until the region is dropped. Peers may write it at any time until
    /// then, so no reference to it may exist, other than to atomics.
    pub unsafe fn region_from_raw(
        &mut self,
        start: *mut u8,
        size: usize,
        copy: Option<Arc<dyn DeviceMemory>>,
    ) -> Result<Region, Error> {
        // SAFETY: the caller's promise.
        unsafe { self.expose(Raw::new(start, size, copy), None) }
    }

    unsafe fn expose(&mut self, raw: Raw, window: Option<Window>) -> Result<Region, Error> {
        let (core, first) = (&mut self.core, usize::from(window.is_some()));
        // SAFETY: the callers see to it, and the registrations go with the region.
        let registrations = unsafe { core.domains.register(first, &raw, Access::REMOTE) }?;
        let all = window
            .iter()
            .map(Window::registration)
            .chain(&registrations);
        let key = Key {
            worker: core.card.uid,
            region: core.random.u64(..),
            addr: raw.addr as u64,
            size: raw.len,
            keys: all.map(|each| each.remote().key().pack()).collect(),
        };
        let exposed = Exposed(Arc::new(Mutex::new(Some(raw))));
        core.regions.add(key.region, exposed.clone());
        Ok(Region {
            _registrations: registrations,
            _window: window,
            exposed,
            key: RegionKey(Arc::new(key)),
        })
    }
}

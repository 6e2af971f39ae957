//! The memory of a DEVX queue.

use std::ptr::NonNull;

use memmap2::{Advice, MmapMut, MmapRaw};

use crate::driver::{Driver, ForkState, Object, Refusal, Result};

/// A doorbell record has a cache line to itself.
const RECORD_SIZE: usize = 128;

/// Zeroed pages that hold a ring and its doorbell record, registered as user memory, and after
/// them perhaps some that the adapter never sees.
pub struct Umem {
    // Dropped before the pages.
    _object: Object,
    pub id: u32,
    pub record_offset: usize,
    pages: MmapRaw,
}

impl Umem {
    pub fn new(driver: &dyn Driver, ring_size: usize, unpinned_size: usize) -> Result<Umem> {
        let record_offset = ring_size.next_multiple_of(RECORD_SIZE);
        let pinned = record_offset + RECORD_SIZE;
        let pages = MmapMut::map_anon(pinned + unpinned_size);
        let pages = MmapRaw::from(pages.map_err(|error| Refusal::new("mmap", error))?);
        if driver.info().fork != ForkState::Safe {
            let kept = pages.advise(Advice::DontFork);
            kept.map_err(|error| Refusal::new("madvise", error))?;
        }
        // SAFETY: the pages outlive the object, and no reference to them is ever made.
        let (_object, id) = unsafe { driver.register_umem(pages.as_mut_ptr(), pinned) }?;
        Ok(Umem {
            _object,
            id,
            record_offset,
            pages,
        })
    }

    fn at<T>(&self, offset: usize) -> NonNull<T> {
        NonNull::new(self.pages.as_mut_ptr().wrapping_add(offset).cast())
            .unwrap_or(NonNull::dangling())
    }

    pub fn ring(&self) -> NonNull<u8> {
        self.at(0)
    }

    pub fn record(&self, word: usize) -> NonNull<u32> {
        self.at(self.record_offset + 4 * word)
    }

    pub fn unpinned(&self) -> NonNull<u8> {
        self.at(self.record_offset + RECORD_SIZE)
    }

    /// The queue must be stopped.
    pub fn clear_record(&self) {
        // SAFETY: the record's two words lie in the pages.
        unsafe { self.record(0).cast::<u64>().write_volatile(0) }
    }
}

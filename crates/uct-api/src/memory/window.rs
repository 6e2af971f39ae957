//! Memory that peers may read and write at any time.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::region::Region;
use super::registration::Registration;
use super::remote::Remote;
use crate::Error;

const WORD: usize = size_of::<u64>();

/// Memory that peers may read and write at any time, and so is reached only through atomics.
/// Dropping it revokes its key, then frees it; if the adapter keeps the key, the memory is leaked.
pub struct Window(Region);

impl Window {
    pub(super) fn new(region: Region) -> Window {
        Window(region)
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.0.registration().whole().len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What a peer needs to reach the first byte.
    pub fn remote(&self) -> Remote {
        self.0.registration().remote()
    }

    /// Its registration, to use the window in raw operations.
    pub fn registration(&self) -> &Registration {
        self.0.registration()
    }

    /// Its bytes as words. A last, partial word is padded with bytes that no peer can reach.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, initialised and a whole number of pages, it lives as
        // long as `self`, and atomics allow the adapter's writes.
        unsafe {
            std::slice::from_raw_parts(self.0.start().as_ptr().cast(), self.len().div_ceil(WORD))
        }
    }

    /// Copies out the bytes at `offset`. Each word is read whole, but not all at one moment.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.each_word(offset, into.len(), |word, in_word, in_slice| {
            into[in_slice].copy_from_slice(&word.load(Ordering::Acquire).to_ne_bytes()[in_word]);
        })
    }

    /// Copies `data` to `offset`, leaving the bytes around it alone.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<(), Error> {
        self.each_word(offset, data.len(), |word, in_word, in_slice| {
            let part = &data[in_slice];
            if let Ok(whole) = part.try_into() {
                return word.store(u64::from_ne_bytes(whole), Ordering::Release);
            }
            let _ = word.fetch_update(Ordering::Release, Ordering::Relaxed, |old| {
                let mut bytes = old.to_ne_bytes();
                bytes[in_word.clone()].copy_from_slice(part);
                Some(u64::from_ne_bytes(bytes))
            });
        })
    }

    fn each_word(
        &self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(&AtomicU64, Range<usize>, Range<usize>),
    ) -> Result<(), Error> {
        Error::check_range(offset, len, self.len())?;
        let words = self.words();
        let mut done = 0;
        while done < len {
            let (index, start) = ((offset + done) / WORD, (offset + done) % WORD);
            let count = (WORD - start).min(len - done);
            visit(&words[index], start..start + count, done..done + count);
            done += count;
        }
        Ok(())
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.len()).finish()
    }
}

//! Memory for rings and doorbell records.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::{MmapMut, MmapOptions, MmapRaw};

use crate::dma::Region;
use crate::error::require;
use crate::{Error, Result, Ring};

const PAGE_SIZE: usize = 4096;
/// As in libmlx5, each record has a cache line.
const RECORD_SIZE: usize = 64;

/// Zeroed pages, to which no reference is ever made.
#[derive(Clone)]
pub(super) struct Pages(Arc<MmapRaw>);

impl Pages {
    pub fn new(len: usize) -> Result<Self> {
        let pages = MmapMut::map_anon(len.max(1)).map_err(|error| Error::os("mmap", &error))?;
        Ok(Self(Arc::new(pages.into())))
    }

    pub fn addr(&self) -> usize {
        self.0.as_mut_ptr().expose_provenance()
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the region is the mapping, and does not outlive this call.
        unsafe { Region::new(self.addr(), self.0.len()) }.write(offset, bytes);
    }
}

/// Maps a part of a dma-buf for the adapter alone, so nothing need be mapped at the key's address
/// `iova`. Any file that can be mapped, such as a memfd, stands for a dma-buf.
pub fn map_dmabuf(fd: BorrowedFd<'_>, offset: u64, len: usize, iova: u64) -> Result<MmapRaw> {
    let os = |call| move |error| Error::os(call, &error);
    let file = File::from(fd.try_clone_to_owned().map_err(os("dup"))?);
    let size = file.metadata().map_err(os("fstat"))?.len();
    let end = offset.checked_add(len as u64);
    require(len > 0 && end.is_some_and(|end| end <= size), || {
        format!("{len} bytes at {offset} are not inside a dma-buf of {size}")
    })?;
    require((offset ^ iova).is_multiple_of(PAGE_SIZE as u64), || {
        format!("the offset {offset:#x} and the address {iova:#x} differ within a page")
    })?;
    let mapping = MmapOptions::new().offset(offset).len(len).map_raw(&file);
    mapping.map_err(os("mmap"))
}

/// The pointer to memory whose address was taken with [`Pages::addr`].
pub(super) fn pointer<T>(addr: usize) -> NonNull<T> {
    NonNull::new(std::ptr::with_exposed_provenance_mut(addr)).unwrap_or(NonNull::dangling())
}

/// A ring, and the pages under it.
#[derive(Clone)]
pub(super) struct OwnedRing {
    pub shape: Ring,
    pub pages: Pages,
}

impl OwnedRing {
    pub fn new(entries: u32, stride: u32) -> Result<Self> {
        let shape = Ring {
            addr: 0,
            entries,
            stride,
        };
        let pages = Pages::new(shape.bytes())?;
        Ok(Self {
            shape: Ring {
                addr: pages.addr(),
                ..shape
            },
            pages,
        })
    }
}

/// A context's pages of doorbell records.
#[derive(Default)]
pub(super) struct DoorbellRecords(Mutex<Pool>);

#[derive(Default)]
struct Pool {
    pages: Vec<Pages>,
    free: Vec<usize>,
}

/// Two zeroed words.
pub(super) struct DoorbellRecord {
    pub addr: usize,
    records: Arc<DoorbellRecords>,
}

impl DoorbellRecords {
    pub fn take(self: &Arc<Self>) -> Result<Arc<DoorbellRecord>> {
        let mut pool = self.lock();
        let addr = match pool.free.pop() {
            Some(addr) => addr,
            None => {
                let page = Pages::new(PAGE_SIZE)?;
                let first = page.addr();
                pool.pages.push(page);
                pool.free
                    .extend((first..first + PAGE_SIZE).step_by(RECORD_SIZE).skip(1));
                first
            }
        };
        let record = DoorbellRecord {
            addr,
            records: Arc::clone(self),
        };
        record.clear();
        Ok(Arc::new(record))
    }

    fn lock(&self) -> MutexGuard<'_, Pool> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl DoorbellRecord {
    pub fn clear(&self) {
        // SAFETY: the record lies in a page of `records`, which keeps them all.
        let words = unsafe { Region::new(self.addr, 8) };
        (0..2).for_each(|word| words.set_record(word, 0));
    }

    pub fn word(&self, word: usize) -> NonNull<u32> {
        pointer(self.addr + 4 * word)
    }
}

impl Drop for DoorbellRecord {
    fn drop(&mut self) {
        self.records.lock().free.push(self.addr);
    }
}

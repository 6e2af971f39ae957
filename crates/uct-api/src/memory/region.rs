//! Pages that the library maps and registers itself.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw};

use super::registration::Registration;

/// Zeroed, page-aligned, registered memory. It hands out only pointers.
pub(super) struct Region {
    registration: Registration,
    start: NonNull<u8>,
    /// The keys hold the pages too, and never let go of them if they cannot be destroyed.
    _pages: Arc<Pages>,
}

// SAFETY: `start` points into the pages, and this type never touches their content.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// `registration` starts at the start of `pages`.
    pub(super) fn new(registration: Registration, pages: Arc<Pages>) -> Region {
        Region {
            registration,
            start: pages.start(),
            _pages: pages,
        }
    }

    /// The distance between buffers of `len` bytes that share no cache line.
    pub(super) fn stride(len: usize) -> usize {
        len.max(1)
            .checked_next_multiple_of(64)
            .unwrap_or(usize::MAX)
    }

    #[inline(always)]
    pub(super) fn registration(&self) -> &Registration {
        &self.registration
    }

    #[inline]
    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }
}

/// An anonymous mapping.
pub(super) struct Pages {
    /// `None` only while it is dropped.
    map: Option<MmapRaw>,
    /// The only process that has the mapping, if it is kept from children.
    owner: Option<u32>,
}

impl Pages {
    pub(super) fn map(len: usize, keep_from_children: bool) -> io::Result<Pages> {
        let map = MmapRaw::from(MmapMut::map_anon(len)?);
        if keep_from_children {
            map.advise(Advice::DontFork)?;
        }
        Ok(Pages {
            map: Some(map),
            owner: keep_from_children.then(std::process::id),
        })
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        let start = self.map.as_ref().map(MmapRaw::as_mut_ptr);
        start.and_then(NonNull::new).unwrap_or(NonNull::dangling())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // A child has a hole here, or by now a mapping of its own.
        if self.owner.is_some_and(|owner| owner != std::process::id()) {
            std::mem::forget(self.map.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_keeps_what_it_has_mapped_in_place_of_the_pages() {
        let pages = Pages::map(4096, true).unwrap();
        let start = pages.start().as_ptr();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        let mut status = -1;
        // SAFETY: the child makes only system calls, and maps only over a hole.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let own = libc::mmap(start.cast(), 4096, libc::PROT_READ, flags, -1, 0);
                drop(pages);
                let is_kept = own == start.cast() && libc::msync(own, 4096, libc::MS_ASYNC) == 0;
                libc::_exit(i32::from(!is_kept));
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
    }
}

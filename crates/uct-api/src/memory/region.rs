//! Pages that the library maps and registers itself.

use std::io;
use std::ptr::NonNull;

use crate::{Access, Domain, Registration, SetupError};

/// Zeroed, page-aligned, registered memory. It hands out only pointers.
pub(super) struct Region {
    // Dropped first: the device loses its key before the pages go.
    pub(super) registration: Registration,
    pages: Pages,
}

impl Region {
    pub(super) fn new(domain: &Domain, len: usize, access: Access) -> Result<Region, SetupError> {
        let pages = Pages::map(len.max(1), domain.registrar.fork_moves_pages())
            .map_err(|source| SetupError::OutOfMemory { bytes: len, source })?;
        // SAFETY: the pages outlive the registration, and the owners of a region that peers can
        // write lend it only as atomics.
        let registration = unsafe { domain.register(pages.start.as_ptr(), len, access) }?;
        if let Some(grant) = &registration.grant {
            // SAFETY: a window lends its last word whole.
            unsafe { grant.pad() };
        }
        Ok(Region {
            registration,
            pages,
        })
    }

    /// The distance between buffers of `len` bytes that share no cache line.
    pub(super) fn stride(len: usize) -> usize {
        len.max(1)
            .checked_next_multiple_of(64)
            .unwrap_or(usize::MAX)
    }

    #[inline]
    pub(super) fn start(&self) -> NonNull<u8> {
        self.pages.start
    }
}

struct Pages {
    start: NonNull<u8>,
    len: usize,
    /// The only process that has the mapping, if it is kept from children.
    owner: Option<u32>,
}

// SAFETY: a mapping belongs to no thread, and this type never touches its content.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    fn map(len: usize, keep_from_children: bool) -> io::Result<Pages> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: an anonymous mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, protection, flags, -1, 0) };
        let pages = match NonNull::new(start.cast()) {
            Some(mapped) if start != libc::MAP_FAILED => Pages {
                start: mapped,
                len,
                owner: keep_from_children.then(std::process::id),
            },
            _ => return Err(io::Error::last_os_error()),
        };
        // SAFETY: the range is exactly the mapping just made.
        if keep_from_children && unsafe { libc::madvise(start, len, libc::MADV_DONTFORK) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(pages)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // A child has a hole here, or by now a mapping of its own.
        if self.owner.is_some_and(|owner| owner != std::process::id()) {
            return;
        }
        // SAFETY: `map` made this mapping, and everything that points into it holds its region.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_keeps_what_it_has_mapped_in_place_of_the_pages() {
        let pages = Pages::map(4096, true).unwrap();
        let start = pages.start.as_ptr();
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

//! Equal buffers under one registration, for a transport's own use.

use std::ptr::NonNull;

use super::access::Access;
use super::domain::Domain;
use super::region::Region;
use crate::SetupError;

/// Zeroed buffers of one size, aligned to 64 bytes and registered for local access. It hands out
/// only pointers; the transport tracks who owns each buffer.
pub struct Arena {
    region: Region,
    stride: usize,
}

impl Arena {
    /// `count` buffers of at least `size` bytes.
    pub fn new(domain: &Domain, count: u32, size: usize) -> Result<Arena, SetupError> {
        let stride = Region::stride(size);
        let region = domain.region(stride.saturating_mul(count as usize), Access::LOCAL_WRITE)?;
        Ok(Arena { region, stride })
    }

    /// The start of buffer `index`, which is valid if `index` is below the count.
    #[inline(always)]
    pub fn buffer(&self, index: u32) -> *mut u8 {
        let start = self.region.start().as_ptr();
        start.wrapping_add(index as usize * self.stride)
    }

    /// The key by which the adapter reaches every buffer.
    #[inline(always)]
    pub fn local_key(&self) -> u32 {
        self.region.registration().whole().local_key()
    }

    #[inline]
    pub(crate) fn index_of(&self, inside: NonNull<u8>) -> u32 {
        ((inside.addr().get() - self.region.start().addr().get()) / self.stride) as u32
    }
}

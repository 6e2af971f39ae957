//! Memory that moves into an operation, and comes back in its completion.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, slice};

use uct::{Access, Registration, SetupError};

use super::raw::{DeviceMemory, Domains, Raw};
use crate::Error;

/// Bytes that an operation owns until it completes. A buffer is registered when that first pays,
/// and stays so: reuse it. No peer can write it, but one that fetched a message from it could read
/// it again for as long as it is registered.
///
/// It dereferences to its bytes, or to none if they are on a device.
pub struct Buffer(Box<Inner>);

struct Inner {
    // Dropped first: the adapters lose their keys before the memory goes.
    registrations: Vec<Registration>,
    /// The domains that registration was last tried with, or 0.
    tried: u64,
    len: usize,
    raw: Raw,
    /// What `raw` points into, unless the user answers for that. It is not touched meanwhile.
    owned: Option<Vec<u8>>,
}

impl Buffer {
    fn new(raw: Raw, owned: Option<Vec<u8>>) -> Buffer {
        let (registrations, len) = (Vec::new(), raw.len);
        Buffer(Box::new(Inner {
            registrations,
            tried: 0,
            len,
            raw,
            owned,
        }))
    }

    /// `len` zero bytes.
    pub fn zeroed(len: usize) -> Buffer {
        vec![0; len].into()
    }

    /// Host memory that the caller manages.
    ///
    /// # Safety
    /// The range must be initialised and writable, and this buffer's alone until that is dropped.
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Buffer {
        Buffer::new(Raw::new(start, len, None), None)
    }

    /// Memory of a device, such as a GPU. The adapters reach it in place where they can, and `copy`
    /// moves the rest.
    ///
    /// # Safety
    /// The range must stay allocated until the buffer is dropped, and unused while an operation
    /// has the buffer.
    pub unsafe fn on_device(start: *mut u8, len: usize, copy: Arc<dyn DeviceMemory>) -> Buffer {
        Buffer::new(Raw::new(start, len, Some(copy)), None)
    }

    /// The bytes that a send, a put or a get transfers.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether [`len`](Buffer::len) is 0.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The length that it was made with, which is the most that a receive takes.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.raw.len
    }

    /// Sets its length, up to its capacity. No byte changes.
    pub fn set_len(&mut self, len: usize) -> Result<(), Error> {
        Error::check_range(0, len, self.capacity())?;
        self.0.len = len;
        Ok(())
    }

    /// Its bytes, without a copy if it was made from a vector.
    pub fn into_vec(mut self) -> Vec<u8> {
        self.unpin();
        let Some(mut owned) = self.0.owned.take() else {
            let mut bytes = vec![0; self.len()];
            self.read(0, &mut bytes);
            return bytes;
        };
        owned.truncate(self.len());
        owned
    }

    #[inline(always)]
    pub(crate) fn is_on_device(&self) -> bool {
        self.0.raw.device.is_some()
    }

    /// Takes the length of as much of a message as fits, and says if that is not all.
    #[inline(always)]
    pub(crate) fn fit(&mut self, len: usize) -> Result<(), Error> {
        let capacity = self.capacity();
        self.0.len = len.min(capacity);
        match len <= capacity {
            true => Ok(()),
            false => Err(Error::Truncated { len, capacity }),
        }
    }

    /// Becomes a copy of `data`, unless it is too short or on a device.
    #[inline(always)]
    pub(crate) fn assign(&mut self, data: &[u8]) -> bool {
        if data.len() > self.capacity() || self.is_on_device() {
            return false;
        }
        self.0.len = data.len();
        let to = &mut **self;
        match (data.first_chunk(), data.last_chunk()) {
            // Two words that may overlap, in place of a call.
            (Some(first), Some(last)) if data.len() <= 16 => {
                let [first, last] = [first, last].map(|word| u64::from_ne_bytes(*word));
                let start = to.as_mut_ptr();
                // SAFETY: `to` is as long as `data`, which has at least a word.
                unsafe {
                    start.cast::<u64>().write_unaligned(first);
                    start
                        .add(data.len() - 8)
                        .cast::<u64>()
                        .write_unaligned(last);
                }
            }
            _ => to.copy_from_slice(data),
        }
        true
    }

    /// Copies in as much of `data` as fits at `offset`.
    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, data: &[u8]) {
        let data = &data[..data.len().min(self.capacity().saturating_sub(offset))];
        match (self.0.raw.at(offset, data.len()), &self.0.raw.device) {
            // SAFETY: the range is inside the buffer, which is ours alone.
            (Some(to), None) => unsafe { to.copy_from_nonoverlapping(data.as_ptr(), data.len()) },
            // SAFETY: the range is inside the buffer.
            (Some(to), Some(device)) if !data.is_empty() => unsafe { device.copy_in(to, data) },
            _ => {}
        }
    }

    /// Fills `to` from `offset`, unless that is out of range.
    pub(crate) fn read(&self, offset: usize, to: &mut [u8]) {
        match (self.0.raw.at(offset, to.len()), &self.0.raw.device) {
            // SAFETY: the range is inside the buffer, which nothing writes while it is borrowed.
            (Some(from), None) => unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) },
            // SAFETY: the range is inside the buffer.
            (Some(from), Some(device)) if !to.is_empty() => unsafe { device.copy_out(from, to) },
            _ => {}
        }
    }

    pub(crate) fn is_pinned(&self, domains: &Domains) -> bool {
        self.0.tried == domains.id && !self.0.registrations.is_empty()
    }

    pub(crate) fn pin(&mut self, domains: &Domains) -> Result<(), SetupError> {
        self.unpin();
        self.0.tried = domains.id;
        let access = Access::LOCAL_WRITE | Access::REMOTE_READ;
        // SAFETY: the registrations go before the memory, and let no peer write.
        self.0.registrations = unsafe { domains.register(0, &self.0.raw, access) }?;
        Ok(())
    }

    /// Whether it is registered, after trying once. Without that its bytes are copied.
    pub(crate) fn try_pin(&mut self, domains: &Domains) -> bool {
        let device = self.0.raw.device.as_ref();
        if self.0.tried != domains.id
            && device.is_none_or(|device| device.is_reachable())
            && let Err(error) = self.pin(domains)
        {
            uct_support::log::debug!(%error, "a buffer cannot be registered, and will be copied");
        }
        self.is_pinned(domains)
    }

    /// Revokes its keys.
    pub(crate) fn unpin(&mut self) {
        self.0.registrations.clear();
        self.0.tried = 0;
    }

    /// It must be pinned.
    pub(crate) fn registration(&self, device: u8) -> &Registration {
        &self.0.registrations[usize::from(device)]
    }

    #[inline(always)]
    fn host_bytes(&self) -> (*mut u8, usize) {
        let start = std::ptr::with_exposed_provenance_mut(self.0.raw.addr);
        (start, if self.is_on_device() { 0 } else { self.0.len })
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Buffer {
        Buffer::new(Raw::new(bytes.as_mut_ptr(), bytes.len(), None), Some(bytes))
    }
}

impl Default for Buffer {
    fn default() -> Buffer {
        Vec::new().into()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let (start, len) = self.host_bytes();
        // SAFETY: the bytes are initialised and this buffer's, and an adapter writes them only
        // during a get, whose request makes no reference to them.
        unsafe { slice::from_raw_parts(start, len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let (start, len) = self.host_bytes();
        // SAFETY: as for `deref`, and `&mut self` is unique.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .finish()
    }
}

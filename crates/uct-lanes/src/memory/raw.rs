//! A range of host or device memory, and its registration with each of a worker's devices.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use uct::{Access, Device, Domain, Registration, SetupError};

/// How to move bytes to and from memory that the CPU cannot touch, such as a GPU's. The copies are
/// made on the thread that polls the worker, and must be complete when they return.
pub trait DeviceMemory: Send + Sync {
    /// Copies `from` to the device.
    ///
    /// # Safety
    /// `to` and the length of `from` lie in a range that was given with this value.
    unsafe fn copy_in(&self, to: *mut u8, from: &[u8]);

    /// Fills `to` from the device.
    ///
    /// # Safety
    /// `from` and the length of `to` lie in a range that was given with this value.
    unsafe fn copy_out(&self, from: *const u8, to: &mut [u8]);

    /// Whether to try registering a buffer with the adapters. If not, or if they refuse, all of it
    /// is staged through the copies.
    fn is_reachable(&self) -> bool {
        true
    }
}

/// It keeps nothing alive: whoever makes one answers for the memory.
#[derive(Clone)]
pub(super) struct Raw {
    pub(super) addr: usize,
    pub(super) len: usize,
    pub(super) device: Option<Arc<dyn DeviceMemory>>,
}

impl Raw {
    pub(super) fn new(start: *mut u8, len: usize, device: Option<Arc<dyn DeviceMemory>>) -> Raw {
        // Even an empty slice needs a pointer that is not null.
        let addr = start.expose_provenance().max(1);
        Raw { addr, len, device }
    }

    /// The start of `len` bytes at `offset`, if they are inside.
    #[inline(always)]
    pub(super) fn at(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset.checked_add(len)? <= self.len)
            .then(|| std::ptr::with_exposed_provenance_mut(self.addr + offset))
    }
}

/// The memory domains of a worker, by device.
pub(crate) struct Domains {
    /// Unique in the process.
    pub(super) id: u64,
    pub(super) all: Vec<Domain>,
}

impl Domains {
    pub(crate) fn new(devices: &[Device]) -> Domains {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Domains {
            id: NEXT.fetch_add(1, Ordering::Relaxed),
            all: devices
                .iter()
                .map(|device| device.domain().clone())
                .collect(),
        }
    }

    /// Registers `raw` with each domain from the `first` on.
    ///
    /// # Safety
    /// As for [`Domain::register`].
    pub(super) unsafe fn register(
        &self,
        first: usize,
        raw: &Raw,
        mut access: Access,
    ) -> Result<Vec<Registration>, SetupError> {
        access.set(Access::DEVICE_MEMORY, raw.device.is_some());
        let start = std::ptr::with_exposed_provenance_mut(raw.addr);
        // SAFETY: the caller's promise.
        let register = |domain: &Domain| unsafe { domain.register(start, raw.len, access) };
        self.all[first..].iter().map(register).collect()
    }
}

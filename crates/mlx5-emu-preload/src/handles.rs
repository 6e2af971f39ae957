//! The numbers by which an application names its kernel objects.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::errno::{Errno, Result};

/// All kinds share one series of handles, because a DEVX call takes a handle of any kind.
static NEXT: AtomicU32 = AtomicU32::new(1);

/// Objects of one kind. A handle is not reused, so a stale one is `EINVAL`.
pub struct Handles<T> {
    objects: BTreeMap<u32, T>,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Handles {
            objects: BTreeMap::new(),
        }
    }
}

impl<T> Handles<T> {
    pub fn insert(&mut self, object: T) -> u32 {
        loop {
            let handle = NEXT.fetch_add(1, Ordering::Relaxed);
            if let Entry::Vacant(entry) = self.objects.entry(handle) {
                entry.insert(object);
                return handle;
            }
        }
    }

    pub fn get(&self, handle: u32) -> Result<&T> {
        self.objects.get(&handle).ok_or(Errno::INVALID)
    }

    pub fn get_mut(&mut self, handle: u32) -> Result<&mut T> {
        self.objects.get_mut(&handle).ok_or(Errno::INVALID)
    }

    pub fn remove(&mut self, handle: u32) -> Result<T> {
        self.objects.remove(&handle).ok_or(Errno::INVALID)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.objects.values()
    }

    /// Removes every object, newest first.
    pub fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(&mut self.objects).into_values().rev()
    }
}

//! The numbers by which an application names its kernel objects.

use std::collections::BTreeMap;

use crate::errno::{Errno, Result};

/// Objects of one kind. A handle is not reused, so a stale one is `EINVAL`.
pub struct Handles<T> {
    objects: BTreeMap<u32, T>,
    last: u32,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Handles {
            objects: BTreeMap::new(),
            last: 0,
        }
    }
}

impl<T> Handles<T> {
    pub fn insert(&mut self, object: T) -> u32 {
        loop {
            self.last = self.last.wrapping_add(1);
            if !self.objects.contains_key(&self.last) {
                self.objects.insert(self.last, object);
                return self.last;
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

//! Objects that a forked child must not destroy.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

/// A value that only the process that made it drops. A child shares its parent's open files, so
/// destroying an object there would destroy the parent's.
pub struct ProcessOwned<T> {
    value: ManuallyDrop<T>,
    owner: u32,
}

impl<T> ProcessOwned<T> {
    pub fn new(value: T) -> Self {
        Self {
            value: ManuallyDrop::new(value),
            owner: std::process::id(),
        }
    }

    pub fn is_inherited(&self) -> bool {
        self.owner != std::process::id()
    }
}

impl<T> Deref for ProcessOwned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ProcessOwned<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for ProcessOwned<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: nothing uses the value after this.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

//! Keeps this library out of its own hooks.
//!
//! The standard library closes files through libc, and so through our `close`. If that took a device's
//! lock while the thread already held it, the thread would hang.

use std::cell::Cell;

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// While this lives, the hooks pass the thread's calls straight on to libc.
pub struct ReentryGuard(bool);

impl ReentryGuard {
    pub fn is_held() -> bool {
        INSIDE.get()
    }

    pub fn enter() -> ReentryGuard {
        ReentryGuard(INSIDE.replace(true))
    }
}

impl Drop for ReentryGuard {
    fn drop(&mut self) {
        INSIDE.set(self.0);
    }
}

//! `tracing` events that cannot unwind.
//!
//! A subscriber is foreign code, and may panic: `println!` does on a closed pipe. The library logs
//! halfway through changes to rings and tables, and inside destructors, where unwinding would break
//! an invariant or abort. So these macros stop the panic, and only that event is lost. No other
//! crate of the library depends on `tracing`, so none can log in another way.

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use tracing;

pub use crate::{debug, error, trace, warning as warn};

/// Runs `log`, and stops any panic in it. The panic hook has reported it by then.
pub fn contain(log: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(log)) {
        // The payload's destructor is foreign code too.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}

/// As `tracing::trace!`.
#[macro_export]
macro_rules! trace {
    ($($event:tt)*) => { $crate::log::contain(|| $crate::log::tracing::trace!($($event)*)) };
}

/// As `tracing::debug!`.
#[macro_export]
macro_rules! debug {
    ($($event:tt)*) => { $crate::log::contain(|| $crate::log::tracing::debug!($($event)*)) };
}

/// As `tracing::warn!`. The name `warn` alone would clash with the attribute when exported.
#[macro_export]
macro_rules! warning {
    ($($event:tt)*) => { $crate::log::contain(|| $crate::log::tracing::warn!($($event)*)) };
}

/// As `tracing::error!`.
#[macro_export]
macro_rules! error {
    ($($event:tt)*) => { $crate::log::contain(|| $crate::log::tracing::error!($($event)*)) };
}

#[cfg(test)]
mod tests {
    use super::contain;

    #[test]
    fn a_panic_stops_here_even_while_another_unwinds() {
        struct PanicsOnDrop;
        impl Drop for PanicsOnDrop {
            fn drop(&mut self) {
                panic!("the payload's destructor");
            }
        }
        let mut logged = 0;
        let outer = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let _guard = crate::Finally(&mut logged, |logged: &mut i32| {
                contain(|| std::panic::panic_any(PanicsOnDrop));
                *logged += 1;
            });
            panic!("the handler");
        }));
        assert_eq!(outer.unwrap_err().downcast_ref(), Some(&"the handler"));
        assert_eq!(logged, 1);
    }
}

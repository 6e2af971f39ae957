//! The control path: devices, ports, queues and their events, over whichever driver.

mod adapter;
mod alias;
mod discovery;
#[cfg(feature = "emu")]
mod emulated;
mod events;
mod fabric;
mod fork;
mod indirect;
mod keys;
mod open;
mod port;
mod qp;
mod queues;
mod wake;

pub use discovery::{devices, protect_from_fork};
pub use events::Events;
pub use indirect::PeerKeys;
pub use open::{Device, DeviceInfo};
pub use port::{Path, Port};
pub use qp::{Dct, DctSpec, Psns, Qp, QpKind, QpSpec, RetryConfig};
pub use queues::{Cq, DeviceMemory, Queues, Srq, TagSpec};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No code that can panic runs under these locks, so what they guard is always whole.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! The part of libmlx5 and the kernel, for an adapter of a [`Fabric`](crate::Fabric).
//!
//! A [`Context`] allocates rings, doorbell records and UAR pages, creates queues on them, and
//! tells where they are, as `mlx5dv_init_obj` does. Posting and polling are the caller's part.
//! Every object keeps what it depends on alive, so they may be dropped in any order.
//!
//! Dropping an object destroys it. If that fails, it stays on the adapter with the memory that this
//! layer allocated for it, as in libmlx5. A caller that wants to know calls `destroy` first. It must
//! [`leak`](Key::leak) a [`Key`] or a [`Umem`] that cannot be destroyed, along with its memory.

mod context;
mod device_memory;
mod devx;
mod handle;
mod memory;
mod qp;
mod queues;

pub use context::{Context, Key, ThreadDomain};
pub use device_memory::DeviceMemory;
pub use devx::{FirmwareObject, UarPage, Umem};
pub use memory::map_dmabuf;
pub use qp::{Dct, DctOptions, Qp, QpOptions, SendQueue};
pub use queues::{Cq, CqOptions, Queue, Srq, SrqOptions};

pub use crate::fabric::EventQueue;

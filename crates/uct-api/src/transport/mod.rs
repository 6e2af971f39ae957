//! Parts for writing a transport. Applications need none of them, and they may change in any release.

mod arbiter;
mod batch;
mod forward;
mod parts;
mod table;
mod turns;

pub use crate::ep::{NO_DMA, NO_PSN, NO_TAGS};
pub use crate::failure::shutdown_result;
pub use crate::forward_sender;
pub use crate::id::{ep_generation, ep_id};
pub use crate::memory::arena::Arena;
pub use crate::memory::buf::{Held, Lend};
pub use crate::memory::domain::write_for_peer;
pub use crate::memory::domain::{DmaBuf, DomainId, Guard, Pinned, Registrar, new_domain};
pub use crate::memory::export::ExportedKey;
pub use crate::message::{Origin, RecvPool};
pub use arbiter::{Arbiter, Blocked, Waiters};
pub use batch::{Batching, batch};
pub use parts::Parts;
pub use table::EpTable;
pub use turns::{EVENTS, Turns};
pub use uct_support::{Finally, likely, passes};

/// Keeps applications from implementing the traits of an interface, so that those can grow.
pub trait Sealed {}

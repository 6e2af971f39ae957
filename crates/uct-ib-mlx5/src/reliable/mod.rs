//! What RC and DC share: every operation, the bookkeeping of a send queue, and the progress loop.
//!
//! A transport adds policy in safe code. As a [`Route`] it says whether an endpoint may post and on
//! which queue; as a [`Transport`] it reacts to completions and control messages.

mod admission;
mod alarm;
mod atomics;
mod bcopy;
mod config;
mod delivery;
mod dma;
mod engine;
mod fence;
mod limits;
mod long_short;
mod operations;
mod ops;
mod pool;
mod psn;
mod put_list;
mod qpn_map;
mod receiver;
mod remote_flush;
mod resources;
mod route;
mod send_queue;
mod short;
mod tags;
mod zcopy;

pub use crate::{reliable_iface, tag_methods};
pub use alarm::Alarm;
pub use config::{FlowConfig, QueueConfig};
pub use engine::{Engine, Transport, Upkeep, end_batch, flush_all};
pub use fence::Fence;
pub use operations::Operations;
pub use qpn_map::QpnMap;
pub use receiver::Packet;
pub use resources::Resources;
pub use route::{Destination, Kind, Need, Post, Route};
pub use send_queue::{Permit, SendQueue};

/// The bytes in front of an active message: the "no tag" opcode, then its id and flow-control bits.
pub const AM_HEADER: usize = 2;
/// In the second header byte: the sender would like a grant with the next message.
pub const SOFT_REQUEST: u8 = 0x20;
/// In the second header byte: the sender needs a grant now.
pub const HARD_REQUEST: u8 = 0x40;
/// In the second header byte: the sender's peer may send a whole window again.
pub const GRANT: u8 = 0x80;
/// All three bits: a grant that is no active message.
pub const PURE_GRANT: u8 = SOFT_REQUEST | HARD_REQUEST | GRANT;

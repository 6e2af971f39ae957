//! The traits and types that every `uct` transport shares. This crate knows no hardware.
//!
//! An [`Iface`] owns endpoints, which are named by [`EpId`] and borrowed as an [`Ep`] to post
//! operations. [`Iface::progress`] delivers whatever has happened to a [`Handler`].

mod address;
mod atomic;
mod capabilities;
mod ep;
mod error;
mod failure;
mod handler;
mod id;
mod iface;
mod memory;
mod message;
mod setup_error;
mod snapshot;
mod tag;
pub mod transport;

pub use address::Address;
pub use atomic::Atomic;
pub use capabilities::{Capabilities, Features, Performance};
pub use ep::{Ep, Refused, View};
pub use error::{Error, Limit};
pub use failure::{Cause, Failure, ShutdownError};
pub use handler::{Completion, Handler, Output, Turn};
pub use id::{AmId, EpId};
pub use iface::{Armed, Iface, Sender, Wake};
pub use memory::{
    Access, Buf, Domain, Export, Import, Lease, MemoryFeatures, Registration, Remote, RemoteKey,
    SharedBuf, Source, Span, Window,
};
pub use message::{Message, RecvBuf};
pub use setup_error::SetupError;
pub use snapshot::{Counters, EpSnapshot, EpState, Gauge, PoolSnapshot, Snapshot};
pub use tag::{
    Content, End, MatchResult, Matched, Part, Receive, ReceiveId, RendezvousId, SenderId,
    Unexpected, Unfinished,
};

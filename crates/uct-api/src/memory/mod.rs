//! Registered memory, in two tiers: types that own it, and raw registrations.

pub(crate) mod arena;
pub(crate) mod buf;
pub(crate) mod domain;
pub(crate) mod export;
mod lease;
mod region;
mod registration;
mod remote;
mod window;
pub(crate) mod writable;

pub use buf::{Buf, SharedBuf, Source};
pub use domain::{Access, Domain, MemoryFeatures};
pub use export::{Export, Import};
pub use lease::Lease;
pub use registration::{Registration, Span};
pub use remote::{Remote, RemoteKey};
pub use window::Window;

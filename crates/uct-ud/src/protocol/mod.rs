//! The reliability protocol. It takes events and the time, and returns decisions.

#![forbid(unsafe_code)]

mod held;
mod psn;
mod receive;
mod retry;
mod send;
pub(crate) mod wire;

pub(crate) use held::{Held, HeldList, Payload};
pub(crate) use psn::Psn;
pub(crate) use receive::{Arrival, ReceiveWindow};
pub(crate) use retry::{Expiry, Nanos, Retry, Timing};
pub(crate) use send::{MAX_WINDOW, SendWindow};

//! The reliability protocol. It takes events and the time, returns decisions, and does no I/O.

#![forbid(unsafe_code)]

pub(crate) mod connection;
pub(crate) mod key;
pub(crate) mod psn;
pub(crate) mod receive;
pub(crate) mod reorder;
pub(crate) mod retry;
pub(crate) mod send;
pub(crate) mod timers;
pub(crate) mod wire;

//! Connecting: choosing lanes, and agreeing on them over UD or over a socket.

pub(crate) mod handshake;
pub(crate) mod join;
pub(crate) mod select;
pub(crate) mod tcp;
pub(crate) mod ud;

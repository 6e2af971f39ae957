//! Workers on a stepped fabric, whose clock is virtual.

mod connecting;
mod ending;
mod futures;
mod messages;
mod net;
mod offload;
mod one_sided;
mod sockets;

//! Workers on a stepped fabric, whose clock is virtual.

mod connecting;
mod dropped;
mod ending;
mod exposure;
mod fairness;
mod futures;
mod messages;
mod net;
mod offload;
mod one_sided;
mod rails;
mod restarts;
mod scaling;
mod sockets;
mod streams;

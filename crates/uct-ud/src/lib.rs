//! `ud_mlx5`: reliable, ordered messages over datagrams, with one QP for all peers.
//!
//! Its memory hardly grows with the number of peers, and a message is at most one packet. The host
//! acknowledges and resends, so both sides must call `progress`, or turn on
//! [`background_progress`](UdConfig::background_progress). On the wire it is UCX 1.22's.

mod background;
mod config;
mod connect;
mod delivery;
mod endpoint;
mod engine;
mod events;
mod iface;
mod inbound;
mod operations;
mod packets;
mod protocol;
mod receiver;
mod reliability;
mod routes;
mod send_queue;
mod sender;
mod shared;
mod timers;
mod upkeep;

pub use config::{UdConfig, UdStats};
pub use iface::UdIface;

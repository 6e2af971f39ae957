//! Tag matching: a list of tagged buffers in front of a shared receive queue.
//!
//! ```text
//! send -> arrival -+- no entry matches -> a receive WQE, or one stride of it (strides)
//!                  +- eager            -> the entry's buffer (matched)
//!                  +- rendezvous       -> the adapter reads the data and answers (rendezvous)
//! ```
//!
//! It follows `Documentation/tag_matching.md` and `handle_tag_matching` in rdma-core, and
//! `uct_rc_mlx5_iface_common_poll_rx` in UCX.

#![forbid(unsafe_code)]

mod arrival;
mod list;
mod list_op;
mod matched;
mod rendezvous;
mod strides;

pub(super) use arrival::{Lookup, fill, look_up};
pub(super) use list::TagList;
pub(super) use list_op::run;
pub(super) use matched::Match;
pub(super) use rendezvous::{InternalWqe, Rendezvous};
pub(super) use strides::take_packet;

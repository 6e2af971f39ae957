//! What every crate of `uct` needs, and none of its users: the counterpart of UCX's UCS.

#![forbid(unsafe_code)]

mod epoll;
mod finally;
mod hint;
pub mod log;

pub use epoll::epoll_set;
pub use finally::Finally;
pub use hint::{likely, passes};

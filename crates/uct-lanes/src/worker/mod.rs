//! A worker, and the paths through it.
//!
//! [`dispatch`] takes what the interfaces deliver. It changes the [`context`], and only schedules
//! endpoints. [`send`] gives those their turns, where every lane is at hand. [`teardown`] ends them.

pub(crate) mod api;
pub(crate) mod context;
pub(crate) mod dispatch;
pub(crate) mod query;
pub(crate) mod requests;
pub(crate) mod send;
pub(crate) mod teardown;
pub(crate) mod ticker;

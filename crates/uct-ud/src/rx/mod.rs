//! Receiving: the interface's one queue, and each endpoint's stream of messages.

pub(crate) mod queue;
pub(crate) mod stream;

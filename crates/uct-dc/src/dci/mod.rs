//! The DC initiators of an interface.
//!
//! An endpoint is *assigned* a DCI for as long as it has work in flight there, and changes DCI only
//! with nothing in flight, so its order and its fences hold. An exclusive DCI has one endpoint at a
//! time, and a shared one many.
//!
//! | File | Its job |
//! |---|---|
//! | `initiator` | one DCI: its state, and whose each WQE is |
//! | `pool`, `idle` | which DCI an endpoint gets under each policy |
//! | `wait_queue` | the order of endpoints that have to wait for one |
//! | `set` | all of these for an interface: creating, lending and replacing DCIs |
//! | `select` | the slow path of a send, which finds a DCI or joins a wait queue |
//! | `recovery` | failed endpoints and failed DCIs |

pub(crate) mod idle;
pub(crate) mod initiator;
mod pool;
pub(crate) mod recovery;
pub(crate) mod select;
pub(crate) mod set;
pub(crate) mod wait_queue;

//! UCX's flow control on DC.
//!
//! A DCT does not know its senders, so requests and grants are packets of their own:
//!
//! ```text
//!  endpoint ── request: cookie, number, our DCT ──> peer, on the endpoint's DCI
//!  endpoint <──────── grant: cookie, number ─────── peer, on its DCI for grants
//! ```
//!
//! `window` has an endpoint's credits, `grants` what an interface owes, `state` the rest of an
//! interface's part, and `exchange` sends and takes the packets of `wire`.

pub(crate) mod exchange;
pub(crate) mod grants;
pub(crate) mod state;
pub(crate) mod window;
mod wire;

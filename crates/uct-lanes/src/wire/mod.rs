//! What workers send each other. Nothing here knows an endpoint's state.

mod amo;
pub(crate) mod frame;
mod letter;
mod packet;

pub(crate) use amo::Amo;
pub(crate) use letter::{Card, Greeting, Letter, Port, Proposal, Reply, Request};
pub(crate) use packet::{Class, Head, LETTER, MAX_HEAD, Offer, Packet, Source, WHOLE_HEAD};

/// The least window that an endpoint grants.
pub(crate) const MIN_WINDOW: usize = 8 << 10;
/// The greatest.
pub(crate) const MAX_WINDOW: usize = 4 << 20;

/// What a message with `len` bytes takes of a window: those, and the record that it waits in.
#[inline(always)]
pub(crate) const fn charge(len: usize) -> usize {
    len.saturating_add(160)
}

/// [`charge`] for bytes in memory, which are too few to overflow it.
#[inline(always)]
pub(crate) const fn charge_of(data: &[u8]) -> usize {
    data.len() + charge(0)
}

//! Rendezvous whose data waits to be read.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use uct_api::transport::Parts;
use uct_api::{Cause, Completion, EpId, Error, Gauge, Handler, Output, RendezvousId};

use super::Ended;
use crate::reliable::resources::Notice;
use crate::reliable::{Resources, Transport};

#[derive(Clone, Copy, Default)]
struct Offer {
    /// Counts the slot's uses, so that the answer to a canceled rendezvous ends no other.
    generation: u16,
    is_waiting: bool,
    ep: Option<EpId>,
    token: u64,
}

/// An id is a slot's generation and index. It travels as the request's context.
pub(super) struct Offers {
    slots: Box<[Offer]>,
    free: VecDeque<u16>,
}

impl Offers {
    pub(super) fn new(count: usize) -> Offers {
        let count = count.min(u16::MAX.into());
        Offers {
            slots: vec![Offer::default(); count].into(),
            free: (0..count as u16).collect(),
        }
    }

    pub(super) fn gauge(&self) -> Gauge {
        Gauge::new(
            "rendezvous",
            self.slots.len() - self.free.len(),
            self.slots.len(),
        )
    }

    /// The id that [`Offers::add`] will give, if there is room.
    pub(super) fn next_id(&self) -> Option<RendezvousId> {
        let &index = self.free.front()?;
        let generation = self.slots[usize::from(index)].generation;
        Some(RendezvousId::from_parts(
            u32::from(generation) << 16 | u32::from(index),
        ))
    }

    pub(super) fn add(&mut self, ep: EpId, token: u64) {
        if let Some(index) = self.free.pop_front() {
            let slot = &mut self.slots[usize::from(index)];
            (slot.is_waiting, slot.ep, slot.token) = (true, Some(ep), token);
        }
    }

    /// If `id` still waits, returns its index for [`complete`].
    pub(super) fn stop(&mut self, id: RendezvousId) -> Option<u16> {
        let id = id.into_parts();
        let slot = self.slots.get_mut(usize::from(id as u16))?;
        let is_current = slot.generation == (id >> 16) as u16;
        (is_current && std::mem::take(&mut slot.is_waiting)).then_some(id as u16)
    }
}

impl Resources {
    /// Ends the rendezvous of an endpoint that has stopped.
    #[cold]
    pub(in crate::reliable) fn lose_offers(&mut self, ep: EpId, cause: Cause) {
        let Some(Offers { slots, free }) = self.tags.as_mut().map(|tags| &mut tags.offers) else {
            return;
        };
        if free.len() == slots.len() {
            return;
        }
        for (index, slot) in (0..).zip(slots) {
            if slot.ep == Some(ep) && std::mem::take(&mut slot.is_waiting) {
                let ended = Ended::Offer(index, Error::Failed(cause));
                self.notices.push_back(Notice::Tag(ended));
                self.attention = true;
            }
        }
    }
}

/// Frees the slot of a rendezvous that no longer waits, and tells the handler.
pub(super) fn complete<T: Transport>(
    tx: &mut T,
    handler: &mut impl Handler,
    index: u16,
    result: Result<(), Error>,
) {
    let resources = tx.resources();
    let Some(tags) = &mut resources.tags else {
        return;
    };
    let slot = &mut tags.offers.slots[usize::from(index)];
    slot.generation = slot.generation.wrapping_add(1);
    let done = Completion::new(slot.ep, slot.token, result, Output::None);
    tags.offers.free.push_back(index);
    resources.arbiter.release();
    resources.attention |= resources.arbiter.runnable() != 0;
    handler.on_complete(tx, done);
}

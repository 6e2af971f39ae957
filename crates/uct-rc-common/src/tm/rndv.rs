//! Rendezvous whose data waits for a peer's adapter to read it.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use uct_api::transport::tag as tag_parts;
use uct_api::{EpId, Gauge, RendezvousId};

#[derive(Clone, Copy, Default)]
struct Slot {
    /// Counts the slot's uses, so that the FIN of a canceled rendezvous ends no other.
    generation: u16,
    is_waiting: bool,
    ep: Option<EpId>,
    token: u64,
}

/// A slot is free, or waits for its FIN, or has stopped waiting and is yet to be reported. An id is
/// a slot's generation and index, and travels as the request's context.
pub(crate) struct RendezvousTable {
    slots: Box<[Slot]>,
    free: VecDeque<u16>,
    waiting: usize,
}

impl RendezvousTable {
    /// A first `generation` that is drawn keeps a FIN for a predecessor from ending anything here.
    pub(super) fn new(count: usize, generation: u16) -> RendezvousTable {
        let count = count.min(u16::MAX.into());
        let slot = Slot {
            generation,
            ..Slot::default()
        };
        RendezvousTable {
            slots: vec![slot; count].into(),
            free: (0..count as u16).collect(),
            waiting: 0,
        }
    }

    pub(super) fn gauge(&self) -> Gauge {
        Gauge::new(
            "rendezvous",
            self.slots.len() - self.free.len(),
            self.slots.len(),
        )
    }

    /// Whether any waits for its FIN.
    pub(crate) fn has_waiting(&self) -> bool {
        self.waiting != 0
    }

    /// The id that [`start`](Self::start) will give, if there is room.
    pub(crate) fn next_id(&self) -> Option<RendezvousId> {
        let &index = self.free.front()?;
        let generation = self.slots[usize::from(index)].generation;
        Some(tag_parts::rendezvous_id(
            u32::from(generation) << 16 | u32::from(index),
        ))
    }

    pub(crate) fn start(&mut self, ep: EpId, token: u64) {
        if let Some(index) = self.free.pop_front() {
            let slot = &mut self.slots[usize::from(index)];
            (slot.is_waiting, slot.ep, slot.token) = (true, Some(ep), token);
            self.waiting += 1;
        }
    }

    /// If `id` still waits, stops that and returns its index.
    pub(crate) fn stop(&mut self, id: RendezvousId) -> Option<u16> {
        let id = tag_parts::rendezvous_bits(id);
        let slot = self.slots.get_mut(usize::from(id as u16))?;
        let stops = slot.generation == (id >> 16) as u16 && std::mem::take(&mut slot.is_waiting);
        self.waiting -= usize::from(stops);
        stops.then_some(id as u16)
    }

    /// The same for all those of an endpoint.
    pub(super) fn stop_all_of(&mut self, ep: EpId, mut stopped: impl FnMut(u16)) {
        for (index, slot) in (0..).zip(&mut self.slots) {
            if self.waiting == 0 {
                return;
            }
            if slot.ep == Some(ep) && std::mem::take(&mut slot.is_waiting) {
                self.waiting -= 1;
                stopped(index);
            }
        }
    }

    /// Frees the slot of one that has stopped, and returns its endpoint and token.
    pub(crate) fn free(&mut self, index: u16) -> (Option<EpId>, u64) {
        let slot = &mut self.slots[usize::from(index)];
        slot.generation = slot.generation.wrapping_add(1);
        self.free.push_back(index);
        (slot.ep, slot.token)
    }
}

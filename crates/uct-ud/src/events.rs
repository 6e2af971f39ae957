//! What the handler has yet to hear of.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use uct_api::{Cause, EpId, Failure};

use crate::packets::Pending;
use crate::send_queue::Position;

pub(crate) enum Event {
    /// An operation is over, for this reason if it failed.
    Done(Pending, Option<Cause>),
    /// A bounce buffer is no longer needed.
    Buffer(u32),
    Failed(EpId, Box<Failure>),
    TurnLost(EpId, u64, Cause),
}

/// Events in order, each waiting until the adapter has passed a place in the send queue.
#[derive(Default)]
pub(crate) struct Events {
    queue: VecDeque<(Position, Event)>,
    /// An acknowledgement proves that a packet's first WQE has run. WQEs before this place may not
    /// have, though their packets are over: they are resends, or their endpoints were stopped.
    pub(crate) fence: Position,
}

impl Events {
    #[inline]
    pub(crate) fn push(&mut self, event: Event) {
        self.queue.push_back((self.fence, event));
    }

    /// Reports a waiter ahead of those that its endpoint lost during its turn.
    pub(crate) fn push_first_waiter(&mut self, ep: EpId, token: u64, cause: Cause) {
        let is_behind =
            |(_, event): &(_, Event)| matches!(event, Event::TurnLost(its, ..) if *its == ep);
        let place = self.queue.iter().position(is_behind).unwrap_or(self.len());
        let fence = self
            .queue
            .get(place)
            .map_or(self.fence, |&(fence, _)| fence);
        self.queue
            .insert(place, (fence, Event::TurnLost(ep, token, cause)));
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    /// What the first event waits for.
    #[inline]
    pub(crate) fn first_fence(&self) -> Option<Position> {
        self.queue.front().map(|&(fence, _)| fence)
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Event> {
        self.queue.pop_front().map(|(_, event)| event)
    }
}

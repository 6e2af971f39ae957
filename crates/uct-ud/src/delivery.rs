//! Telling the handler about completions, failures and turns.
//!
//! Each event is taken off its queue before its callback, so a panic consumes only that one.

#![forbid(unsafe_code)]

use uct_api::transport::{Blocked, Finally};
use uct_api::{Cause, Completion, EpId, Error, Handler, Turn};

use crate::events::Event;
use crate::packets::Pending;
use crate::sender::UdSender;
use crate::shared::Shared;

/// Events of one kind for one `progress` call. Callbacks can make more, so there must be a bound.
const EVENTS: usize = 64;

impl Shared {
    #[inline]
    pub(crate) fn has_event(&self) -> bool {
        let fence = self.events.first_fence();
        fence.is_some_and(|fence| self.queue.has_passed(fence))
    }
}

impl UdSender {
    pub(crate) fn deliver_events(&mut self, handler: &mut impl Handler) -> usize {
        let mut count = 0;
        while count < EVENTS
            && self.shared.has_event()
            && let Some(event) = self.shared.events.pop()
        {
            count += 1;
            self.shared.arbiter.release();
            match event {
                Event::Done(Pending { ep, token, held }, failure) => {
                    let result = failure.map_or(Ok(()), |cause| Err(Error::Failed(cause)));
                    let done = Completion::new(ep, token, result, held.into_output());
                    handler.on_complete(self, done);
                }
                Event::Buffer(index) => self.shared.packets.free_buffer(index),
                Event::Failed(ep, failure) if self.endpoints.get(ep).is_ok() => {
                    handler.on_error(self, ep, *failure);
                }
                Event::Failed(..) => {}
                Event::TurnLost(ep, token, cause) => {
                    handler.on_turn_lost(self, ep, token, Error::Failed(cause));
                }
            }
        }
        count
    }

    /// Returns how many waiters finished. Their endpoints go round again, up to the bound.
    pub(crate) fn give_turns(&mut self, handler: &mut impl Handler) -> usize {
        let mut finished = 0;
        let mut tries = self.shared.arbiter.runnable().min(EVENTS);
        while tries > 0
            && let Some(index) = self.shared.arbiter.next_endpoint()
        {
            tries -= 1;
            let Some((id, token)) = self.begin_turn(index) else {
                continue;
            };
            let unwinding = Finally(&mut *self, |tx: &mut UdSender| tx.end_turn(id, None));
            let again = handler.on_turn(unwinding.0, id, token) == Turn::Again;
            std::mem::forget(unwinding);
            self.end_turn(id, again.then_some(token));
            finished += usize::from(!again);
            tries += usize::from(!again && finished < EVENTS);
        }
        finished
    }

    fn begin_turn(&mut self, index: u32) -> Option<(EpId, u64)> {
        let waiters = &mut self.endpoints.at(index)?.waiters;
        let token = self.shared.arbiter.begin_turn(waiters)?;
        let id = self.endpoints.id_at(index)?;
        (self.shared.turn, self.shared.blocked) = (Some(index), Blocked::Unknown);
        Some((id, token))
    }

    /// Puts the endpoint back in line, with the waiter that wants to go `again`.
    fn end_turn(&mut self, id: EpId, again: Option<u64>) {
        let shared = &mut self.shared;
        shared.turn = None;
        // The callback may have closed or failed the endpoint.
        let ep = self.endpoints.get_mut(id).map_err(|_| Cause::Closed);
        match (ep.and_then(|ep| ep.failure.map_or(Ok(ep), Err)), again) {
            (Ok(ep), Some(token)) => {
                let blocked = shared.blocked;
                shared
                    .arbiter
                    .retry(id.index(), &mut ep.waiters, token, blocked);
            }
            (Ok(ep), None) => shared.arbiter.schedule(id.index(), &mut ep.waiters),
            (Err(cause), Some(token)) => shared.events.push_first_waiter(id, token, cause),
            (Err(_), None) => {}
        }
    }
}

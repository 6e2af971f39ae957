//! Telling the handler about completions, failures and turns.
//!
//! Each event is taken off its queue before its callback, so a panic consumes only that one.

#![forbid(unsafe_code)]

use uct_api::transport::{Arbiter, EVENTS, Turns, Waiters};
use uct_api::{Cause, Completion, EpId, Error, Handler};

use crate::events::Event;
use crate::packets::Pending;
use crate::sender::UdSender;
use crate::shared::Shared;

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
}

impl Turns<UdSender> for UdSender {
    fn arbiter(tx: &mut UdSender) -> &mut Arbiter {
        &mut tx.shared.arbiter
    }

    fn waiters(tx: &mut UdSender, index: u32) -> Option<(EpId, &mut Waiters, &mut Arbiter)> {
        let id = tx.endpoints.id_at(index)?;
        Some((
            id,
            &mut tx.endpoints.at(index)?.waiters,
            &mut tx.shared.arbiter,
        ))
    }

    fn ending(tx: &UdSender, ep: EpId) -> Option<Cause> {
        (tx.endpoints.get(ep)).map_or(Some(Cause::Closed), |ep| ep.failure)
    }

    fn lose_first(tx: &mut UdSender, ep: EpId, token: u64, cause: Cause) {
        tx.shared.events.push_first_waiter(ep, token, cause);
    }
}

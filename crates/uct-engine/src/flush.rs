//! The bookkeeping of `flush_all`.
//!
//! Flushes are numbered as they are requested, and pass these stages in order:
//!
//! ```text
//!  requested ──> ready ──────> started ─────────> ended ───────────> delivered
//!        the waiters     a round marks      all marks are      the handler has had the
//!        before it       each busy queue    passed             completions and failures
//!        are gone                                              that came before it
//! ```
//!
//! One round runs at a time, for all the flushes that were ready when it started. So a queue needs
//! one mark, however many flushes there are.
//!
//! A flush succeeds unless it covers a loss that nothing else reported: an operation without a
//! token, on an endpoint that was closed before its failure could reach `on_error`.

use std::collections::VecDeque;

use uct_api::{Cause, EpId, Failure};

/// Past this many losses, only the first for each flush is kept.
const MAX_LISTED: usize = 4096;

/// A loss that only a flush can report.
struct Loss {
    /// The first flush that covers it.
    first: u64,
    /// Once that has failed: the first flush that was requested in the knowledge of it.
    end: Option<u64>,
    ep: EpId,
    failure: Failure,
}

/// How many flushes have reached each stage, and what holds up the others.
#[derive(Default)]
pub(crate) struct Flushes {
    requested: u64,
    started: u64,
    ended: u64,
    delivered: u64,
    /// For each flush that is not ready, the waiters that came between the one before and it.
    waiters_ahead: VecDeque<u32>,
    /// The waiters that came after the last flush.
    waiters_since: u32,
    /// The marks of the running round that are not passed yet.
    marks: usize,
    losses: Vec<Loss>,
}

impl Flushes {
    /// How many the handler has yet to hear of.
    pub(crate) fn outstanding(&self) -> usize {
        (self.requested - self.delivered) as usize
    }

    fn ready(&self) -> u64 {
        self.requested - self.waiters_ahead.len() as u64
    }

    pub(crate) fn request(&mut self) {
        self.requested += 1;
        self.waiters_ahead
            .push_back(std::mem::take(&mut self.waiters_since));
        self.pass_on_ready();
    }

    fn pass_on_ready(&mut self) {
        while self
            .waiters_ahead
            .pop_front_if(|count| *count == 0)
            .is_some()
        {}
    }

    /// The low bits of the next flush's number, which is the first to wait for a new waiter.
    pub(crate) fn next_number(&self) -> u32 {
        self.requested as u32
    }

    pub(crate) fn add_waiter(&mut self) {
        self.waiters_since += 1;
    }

    /// A waiter that was queued at this [`next_number`](Self::next_number) is gone.
    pub(crate) fn remove_waiter(&mut self, flush: u32) {
        let place = flush.wrapping_sub(self.ready() as u32) as usize;
        *(self.waiters_ahead.get_mut(place)).unwrap_or(&mut self.waiters_since) -= 1;
        self.pass_on_ready();
    }

    pub(crate) fn add_mark(&mut self) {
        self.marks += 1;
    }

    pub(crate) fn pass_mark(&mut self) {
        self.marks -= 1;
    }

    /// Whether a round can end, or one can start.
    #[inline]
    pub(crate) fn can_advance(&self) -> bool {
        self.ended != self.requested && self.marks == 0 && self.ended != self.ready()
    }

    /// Ends the running round, which has no mark left. Returns how many flushes it had.
    pub(crate) fn end_round(&mut self) -> u64 {
        self.started - std::mem::replace(&mut self.ended, self.started)
    }

    /// Starts a round if any flush is ready. The caller then marks the busy queues.
    pub(crate) fn start_round(&mut self) -> bool {
        self.started = self.ready();
        self.started != self.ended
    }

    /// The first flush that covers what is in flight on a queue with a mark, or on one without.
    pub(crate) fn first_to_cover(&self, is_marked: bool) -> u64 {
        if is_marked { self.ended } else { self.started }
    }

    /// Keeps a loss for the flushes from number `first` on.
    pub(crate) fn note_loss(&mut self, first: u64, ep: EpId, failure: Failure) {
        // One is enough to fail them. The others are only for a shutdown to list.
        if self.losses.len() < MAX_LISTED || !self.losses.iter().any(|loss| loss.first == first) {
            self.losses.push(Loss {
                first,
                end: None,
                ep,
                failure,
            });
        }
    }

    /// The outcome of the next flush that the handler hears of.
    pub(crate) fn deliver(&mut self) -> Option<Cause> {
        let number = self.delivered;
        self.delivered += 1;
        let mut cause = None;
        self.losses.retain_mut(|loss| {
            if loss.first > number {
                return true;
            }
            cause.get_or_insert(loss.failure.cause);
            *loss.end.get_or_insert(self.requested) > self.delivered
        });
        cause
    }

    /// The losses that no flush has reported. They stay, for the flushes that cover them.
    pub(crate) fn unreported(&self) -> impl Iterator<Item = (EpId, Failure)> {
        let unreported = self.losses.iter().filter(|loss| loss.end.is_none());
        unreported.map(|loss| (loss.ep, loss.failure.clone()))
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use super::*;

    fn lose(flushes: &mut Flushes, is_marked: bool) {
        let ep = uct_api::transport::ep_id(0, NonZeroU32::MIN);
        let failure = Failure::new(Cause::PeerUnreachable, String::new(), String::new());
        flushes.note_loss(flushes.first_to_cover(is_marked), ep, failure);
    }

    /// Runs rounds that need no mark, and returns whether each flush that ends has failed.
    fn finish(flushes: &mut Flushes) -> Vec<bool> {
        let mut ended = 0;
        while flushes.can_advance() {
            ended += flushes.end_round();
            flushes.start_round();
        }
        (0..ended).map(|_| flushes.deliver().is_some()).collect()
    }

    fn queue_waiter(flushes: &mut Flushes) -> u32 {
        flushes.add_waiter();
        flushes.next_number()
    }

    #[test]
    fn a_flush_waits_for_the_waiters_before_it_and_for_no_others() {
        let mut flushes = Flushes::default();
        let [first, second, last] = [true, true, false].map(|is_flushed| {
            let waiter = queue_waiter(&mut flushes);
            if is_flushed {
                flushes.request();
            }
            waiter
        });
        flushes.remove_waiter(second);
        assert_eq!(finish(&mut flushes), []);
        flushes.remove_waiter(first);
        assert_eq!(finish(&mut flushes), [false, false]);
        flushes.request();
        assert_eq!((finish(&mut flushes), flushes.outstanding()), (vec![], 1));
        flushes.remove_waiter(last);
        assert_eq!(
            (finish(&mut flushes), flushes.outstanding()),
            (vec![false], 0)
        );
    }

    #[test]
    fn a_loss_fails_the_flushes_that_were_requested_before_it_was_reported() {
        let mut flushes = Flushes::default();
        lose(&mut flushes, false);
        flushes.request();
        flushes.request();
        assert_eq!(finish(&mut flushes), [true, true]);
        flushes.request();
        assert_eq!(finish(&mut flushes), [false]);
    }

    #[test]
    fn a_running_round_covers_only_the_queues_that_it_marked() {
        for is_marked in [false, true] {
            let mut flushes = Flushes::default();
            flushes.request();
            assert!(flushes.start_round());
            flushes.add_mark();
            lose(&mut flushes, is_marked);
            assert_eq!(finish(&mut flushes), []);
            flushes.pass_mark();
            assert_eq!(finish(&mut flushes), [is_marked]);
            assert_eq!(flushes.unreported().count(), usize::from(!is_marked));
        }
    }
}

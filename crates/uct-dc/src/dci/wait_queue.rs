//! Endpoints that wait for a DCI, or for room on one, first come, first served.
//!
//! When there is something to have, the first of them is scheduled: it gets a turn in the pending
//! queue, and until that ends no other endpoint may take anything.

use std::collections::VecDeque;

/// What a wait queue is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitFor {
    /// Any DCI of this pool.
    Pool(u8),
    /// Room on this DCI.
    Dci(u16),
}

/// An `Option<WaitFor>` in the two bytes that an endpoint can spare: 0, then the pools, then the DCIs.
#[derive(Clone, Copy, Default)]
pub(crate) struct PackedWaitFor(u16);

const FIRST_DCI: u16 = 1 + (1 << u8::BITS);
/// The most DCIs that can be told apart there.
pub(crate) const MAX_DCIS: usize = (u16::MAX - FIRST_DCI) as usize;

impl PackedWaitFor {
    pub(crate) fn new(queue: Option<WaitFor>) -> PackedWaitFor {
        PackedWaitFor(match queue {
            None => 0,
            Some(WaitFor::Pool(pool)) => 1 + u16::from(pool),
            Some(WaitFor::Dci(dci)) => FIRST_DCI + dci,
        })
    }

    pub(crate) fn get(self) -> Option<WaitFor> {
        match self.0 {
            0 => None,
            FIRST_DCI.. => Some(WaitFor::Dci(self.0 - FIRST_DCI)),
            pool => Some(WaitFor::Pool((pool - 1) as u8)),
        }
    }
}

#[derive(Debug)]
pub(crate) struct WaitQueue<K> {
    waiting: VecDeque<K>,
    /// Whether the first is scheduled.
    is_first_scheduled: bool,
    /// How many in `waiting` may be gone.
    gone: usize,
}

impl<K> Default for WaitQueue<K> {
    fn default() -> Self {
        WaitQueue {
            waiting: VecDeque::new(),
            is_first_scheduled: false,
            gone: 0,
        }
    }
}

impl<K: Copy + Eq> WaitQueue<K> {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.waiting.len()
    }

    /// Whether `key` would overtake nobody.
    pub(crate) fn is_next(&self, key: K) -> bool {
        self.is_empty() || self.scheduled() == Some(key)
    }

    pub(crate) fn scheduled(&self) -> Option<K> {
        self.waiting
            .front()
            .copied()
            .filter(|_| self.is_first_scheduled)
    }

    pub(crate) fn push(&mut self, key: K) {
        self.waiting.push_back(key);
    }

    pub(crate) fn schedule_first(&mut self) -> Option<K> {
        self.is_first_scheduled = !self.is_empty();
        self.scheduled()
    }

    /// The scheduled one leaves the queue.
    pub(crate) fn pop_scheduled(&mut self) {
        self.is_first_scheduled = false;
        self.waiting.pop_front();
        self.gone = self.gone.min(self.len());
    }

    /// Lets those leave, in order, for whom `leaves` says so. The scheduled one stays.
    pub(crate) fn release(&mut self, mut leaves: impl FnMut(K) -> bool) {
        let scheduled = self.scheduled();
        self.waiting
            .retain(|&key| Some(key) == scheduled || !leaves(key));
        self.gone = self.gone.min(self.len());
    }

    /// Notes that one of them is gone. Such entries are skipped when scheduled, but must not pile up.
    pub(crate) fn note_gone(&mut self, exists: impl Fn(&K) -> bool) {
        self.gone += 1;
        if 2 * self.gone > self.len() {
            self.is_first_scheduled = self.scheduled().is_some_and(|scheduled| exists(&scheduled));
            self.waiting.retain(exists);
            self.gone = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn only_the_scheduled_one_gets_past_the_queue() {
        let mut queue = WaitQueue::default();
        assert!(queue.is_next(7));
        queue.push(1);
        queue.push(2);
        assert!(!queue.is_next(1) && !queue.is_next(7));
        assert_eq!(
            (queue.schedule_first(), queue.schedule_first(), queue.len()),
            (Some(1), Some(1), 2)
        );
        assert!(queue.is_next(1) && !queue.is_next(2));
        queue.pop_scheduled();
        assert_eq!(
            (queue.schedule_first(), queue.scheduled()),
            (Some(2), Some(2))
        );
        assert!(!queue.is_empty() && !queue.is_next(1));
        queue.pop_scheduled();
        assert!(queue.is_empty() && queue.is_next(1));
    }

    #[test]
    fn a_turn_does_not_pass_to_the_next_when_the_scheduled_one_goes() {
        let mut queue = WaitQueue::default();
        (1..=3).for_each(|key| queue.push(key));
        queue.schedule_first();
        (0..2).for_each(|_| queue.note_gone(|&key| key == 3));
        assert_eq!((queue.scheduled(), queue.len()), (None, 1));
    }

    #[test]
    fn the_scheduled_one_stays_when_others_are_released() {
        let mut queue = WaitQueue::default();
        (1..=4).for_each(|key| queue.push(key));
        queue.schedule_first();
        queue.release(|key| key != 3);
        assert_eq!(queue.waiting, [1, 3]);
    }

    #[test]
    fn every_queue_survives_packing() {
        let (pools, dcis) = ([0, u8::MAX], [0, MAX_DCIS as u16 - 1]);
        for queue in pools
            .map(WaitFor::Pool)
            .into_iter()
            .chain(dcis.map(WaitFor::Dci))
        {
            assert_eq!(PackedWaitFor::new(Some(queue)).get(), Some(queue));
        }
        assert_eq!(PackedWaitFor::default().get(), None);
    }

    proptest! {
        #[test]
        fn it_keeps_order_and_stays_short(steps in prop::collection::vec((0..5u8, any::<prop::sample::Index>()), 0..300)) {
            let (mut queue, mut model) = (WaitQueue::default(), Vec::new());
            for (key, (step, which)) in steps.into_iter().enumerate() {
                if step < 2 {
                    queue.push(key);
                    model.push(key);
                } else if step < 4 && !model.is_empty() {
                    model.remove(which.index(model.len()));
                    queue.note_gone(|key| model.contains(key));
                    prop_assert!(queue.len() <= 2 * model.len());
                } else {
                    let served = std::iter::from_fn(|| queue.schedule_first().inspect(|_| queue.pop_scheduled()))
                        .find(|key| model.contains(key));
                    prop_assert_eq!(served, (!model.is_empty()).then(|| model.remove(0)));
                }
            }
        }
    }
}

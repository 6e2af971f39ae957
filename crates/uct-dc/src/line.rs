//! Endpoints that wait for a DCI, or for room on one, first come, first served.
//!
//! When there is something to have, the first in line is called: it gets a turn in the pending
//! queue, and until that ends nobody else may take anything.

use std::collections::VecDeque;

/// What a line waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LineId {
    Pool(u8),
    Dci(u16),
}

#[derive(Debug)]
pub(crate) struct Line<K> {
    waiting: VecDeque<K>,
    /// Whether the first is called.
    calling: bool,
    /// How many in `waiting` may be gone.
    gone: usize,
}

impl<K> Default for Line<K> {
    fn default() -> Self {
        Line {
            waiting: VecDeque::new(),
            calling: false,
            gone: 0,
        }
    }
}

impl<K: Copy + Eq> Line<K> {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.waiting.len()
    }

    /// Whether `key` would overtake nobody.
    pub(crate) fn admits(&self, key: K) -> bool {
        self.is_empty() || self.called() == Some(key)
    }

    pub(crate) fn called(&self) -> Option<K> {
        self.waiting.front().copied().filter(|_| self.calling)
    }

    pub(crate) fn join(&mut self, key: K) {
        self.waiting.push_back(key);
    }

    pub(crate) fn call(&mut self) -> Option<K> {
        self.calling = !self.is_empty();
        self.called()
    }

    /// The called one leaves the line.
    pub(crate) fn end_call(&mut self) {
        self.calling = false;
        self.waiting.pop_front();
        self.gone = self.gone.min(self.len());
    }

    /// Lets those leave, in order, for whom `leaves` says so. The called one stays.
    pub(crate) fn release(&mut self, mut leaves: impl FnMut(K) -> bool) {
        let called = self.called();
        self.waiting
            .retain(|&key| Some(key) == called || !leaves(key));
        self.gone = self.gone.min(self.len());
    }

    /// Notes that one in line is gone. Such entries are skipped when called, but must not pile up.
    pub(crate) fn note_gone(&mut self, exists: impl Fn(&K) -> bool) {
        self.gone += 1;
        if 2 * self.gone > self.len() {
            self.calling = self.called().is_some_and(|called| exists(&called));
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
    fn only_the_called_one_gets_past_a_line() {
        let mut line = Line::default();
        assert!(line.admits(7));
        line.join(1);
        line.join(2);
        assert!(!line.admits(1) && !line.admits(7));
        assert_eq!(
            (line.call(), line.call(), line.len()),
            (Some(1), Some(1), 2)
        );
        assert!(line.admits(1) && !line.admits(2));
        line.end_call();
        assert_eq!((line.call(), line.called()), (Some(2), Some(2)));
        assert!(!line.is_empty() && !line.admits(1));
        line.end_call();
        assert!(line.is_empty() && line.admits(1));
    }

    #[test]
    fn a_call_does_not_pass_to_the_next_when_the_called_one_goes() {
        let mut line = Line::default();
        (1..=3).for_each(|key| line.join(key));
        line.call();
        (0..2).for_each(|_| line.note_gone(|&key| key == 3));
        assert_eq!((line.called(), line.len()), (None, 1));
    }

    #[test]
    fn the_called_one_stays_when_others_are_released() {
        let mut line = Line::default();
        (1..=4).for_each(|key| line.join(key));
        line.call();
        line.release(|key| key != 3);
        assert_eq!(line.waiting, [1, 3]);
    }

    proptest! {
        #[test]
        fn it_keeps_order_and_stays_short(steps in prop::collection::vec((0..5u8, any::<prop::sample::Index>()), 0..300)) {
            let (mut line, mut model) = (Line::default(), Vec::new());
            for (key, (step, which)) in steps.into_iter().enumerate() {
                if step < 2 {
                    line.join(key);
                    model.push(key);
                } else if step < 4 && !model.is_empty() {
                    model.remove(which.index(model.len()));
                    line.note_gone(|key| model.contains(key));
                    prop_assert!(line.len() <= 2 * model.len());
                } else {
                    let served = std::iter::from_fn(|| line.call().inspect(|_| line.end_call()))
                        .find(|key| model.contains(key));
                    prop_assert_eq!(served, (!model.is_empty()).then(|| model.remove(0)));
                }
            }
        }
    }
}

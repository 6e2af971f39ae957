//! A queue whose ends cost half of what a `VecDeque`'s do, for the path of a short message.

pub(crate) struct Ring<T> {
    /// Their number is 0 or a power of two.
    slots: Vec<Option<T>>,
    /// Counts of the values that have left and that have come, which wrap.
    head: usize,
    tail: usize,
}

impl<T> Default for Ring<T> {
    fn default() -> Ring<T> {
        Ring {
            slots: Vec::new(),
            head: 0,
            tail: 0,
        }
    }
}

impl<T> Ring<T> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.tail.wrapping_sub(self.head)
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    #[inline(always)]
    fn index(&self, count: usize) -> usize {
        count & self.slots.len().wrapping_sub(1)
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, value: T) {
        let at = self.index(self.tail);
        match self.slots.get_mut(at) {
            Some(slot @ None) => *slot = Some(value),
            _ => *self.grow() = Some(value),
        }
        self.tail = self.tail.wrapping_add(1);
    }

    /// Doubles a full ring, and returns the slot after the last.
    #[cold]
    fn grow(&mut self) -> &mut Option<T> {
        let (len, first) = (self.slots.len(), self.index(self.head));
        self.slots.rotate_left(first);
        self.slots.resize_with((2 * len).max(4), || None);
        (self.head, self.tail) = (0, len);
        &mut self.slots[len]
    }

    #[inline(always)]
    pub(crate) fn pop_if(&mut self, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        let at = self.index(self.head);
        let value = self.slots.get_mut(at)?.take_if(|first| wanted(first))?;
        self.head = self.head.wrapping_add(1);
        Some(value)
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<T> {
        self.pop_if(|_| true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_agrees_with_a_deque_across_the_wrap() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut ring, mut model) = (Ring::default(), std::collections::VecDeque::new());
            (ring.slots, ring.head, ring.tail) = (vec![None; 4], usize::MAX - 2, usize::MAX - 2);
            for n in 0..500 {
                if random.u8(..5) < 3 {
                    ring.push(n);
                    model.push_back(n);
                } else {
                    assert_eq!(ring.pop(), model.pop_front(), "seed {seed}");
                }
                assert_eq!(ring.len(), model.len(), "seed {seed}");
            }
        }
    }
}

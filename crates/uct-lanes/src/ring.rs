//! A queue whose ends cost half of what a `VecDeque`'s do, for the path of a short message.

pub(crate) struct Ring<T> {
    /// None, or a power of two.
    slots: Vec<Option<T>>,
    /// Counts of what has left and what has come, which wrap.
    head: usize,
    tail: usize,
}

impl<T> Ring<T> {
    pub(crate) const fn new() -> Ring<T> {
        Ring {
            slots: Vec::new(),
            head: 0,
            tail: 0,
        }
    }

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

    pub(crate) fn get(&self, at: usize) -> Option<&T> {
        let slot = self.slots.get(self.index(self.head.wrapping_add(at)));
        slot.filter(|_| at < self.len())?.as_ref()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..).map_while(|at| self.get(at))
    }

    /// Exchanges the value at `at` with the one after it.
    fn exchange(&mut self, at: usize) {
        let [a, b] = [at, at + 1].map(|at| self.index(self.head.wrapping_add(at)));
        self.slots.swap(a, b);
    }

    pub(crate) fn remove(&mut self, at: usize) -> Option<T> {
        self.get(at)?;
        (0..at).rev().for_each(|at| self.exchange(at));
        self.pop_if(|_| true)
    }

    pub(crate) fn insert(&mut self, at: usize, value: T) {
        self.push(value);
        (at..self.len() - 1).rev().for_each(|at| self.exchange(at));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_agrees_with_a_vector_across_the_wrap() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut ring, mut model) = (Ring::new(), Vec::new());
            ring.push(0);
            ring.slots[0] = None;
            (ring.head, ring.tail) = (usize::MAX - 2, usize::MAX - 2);
            for n in 0..500 {
                let at = random.usize(..=model.len());
                match random.u8(..4) {
                    0 => {
                        ring.push(n);
                        model.push(n);
                    }
                    1 => {
                        ring.insert(at, n);
                        model.insert(at, n);
                    }
                    choice => {
                        let at = if choice == 2 { 0 } else { at };
                        let expected = (at < model.len()).then(|| model.remove(at));
                        assert_eq!(ring.remove(at), expected, "seed {seed}");
                    }
                }
                assert!(
                    ring.iter().eq(&model) && ring.len() == model.len(),
                    "seed {seed}"
                );
            }
        }
    }
}

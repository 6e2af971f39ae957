//! A fixed number of values, each free or in one first-in, first-out list.

#![forbid(unsafe_code)]

use std::mem::ManuallyDrop;

/// Past the end of every pool, so that a bounds check also finds the end of a list.
const NONE: u32 = u32::MAX;

#[derive(Debug)]
pub(super) struct List {
    first: u32,
    last: u32,
}

impl Default for List {
    #[inline(always)]
    fn default() -> List {
        List {
            first: NONE,
            last: NONE,
        }
    }
}

impl List {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.first == NONE
    }
}

struct Node<T> {
    next: u32,
    value: T,
}

pub(super) struct Pool<T> {
    nodes: Box<[Node<T>]>,
    /// A stack, so that what is in the cache is used again.
    free: u32,
    available: usize,
}

impl<T: Default> Pool<T> {
    pub(super) fn new(count: usize) -> Pool<T> {
        let node = |next| Node {
            next,
            value: T::default(),
        };
        Pool {
            nodes: (1..=count as u32).map(node).collect(),
            free: 0,
            available: count,
        }
    }

    #[inline(always)]
    pub(super) fn capacity(&self) -> usize {
        self.nodes.len()
    }

    #[inline(always)]
    pub(super) fn available(&self) -> usize {
        self.available
    }

    /// The index that the next value will get.
    #[inline(always)]
    pub(super) fn next_index(&self) -> u32 {
        self.free
    }

    /// Stores `value` at the end of `list`. There must be room.
    #[inline(always)]
    pub(super) fn add(&mut self, list: &mut List, value: T) {
        // With nothing to drop if an index panics, the value can stay in registers.
        let value = ManuallyDrop::new(value);
        let index = self.free;
        let node = &mut self.nodes[index as usize];
        let value = ManuallyDrop::into_inner(value);
        // A free value owns nothing, so forgetting it only spares the test for that.
        std::mem::forget(std::mem::replace(&mut node.value, value));
        self.free = std::mem::replace(&mut node.next, NONE);
        self.available -= 1;
        self.link(list, index, index);
    }

    /// Takes the next value's place out of the pool, until [`Pool::give_back`].
    #[inline(always)]
    pub(super) fn take_out(&mut self) -> u32 {
        let index = self.free;
        self.add(&mut List::default(), T::default());
        index
    }

    #[inline(always)]
    pub(super) fn give_back(&mut self, index: u32) {
        self.free_chain(index, index, 1);
    }

    #[inline(always)]
    pub(super) fn first(&mut self, list: &List) -> Option<&mut T> {
        Some(&mut self.nodes.get_mut(list.first as usize)?.value)
    }

    /// Moves the first value of `from`, which must have one, to the end of `to`.
    pub(super) fn move_first(&mut self, from: &mut List, to: &mut List) {
        let mut first = true;
        self.move_while(from, to, |_| std::mem::take(&mut first));
    }

    /// Moves the values at the start of `from` that `goes` picks to the end of `to`.
    #[inline(always)]
    pub(super) fn move_while(
        &mut self,
        from: &mut List,
        to: &mut List,
        goes: impl FnMut(&mut T) -> bool,
    ) {
        if let Some((first, last, _)) = self.cut(from, goes) {
            self.nodes[last as usize].next = NONE;
            self.link(to, first, last);
        }
    }

    /// Frees the values at the start of `list` that `goes` picks. They must own nothing.
    #[inline(always)]
    pub(super) fn free_while(&mut self, list: &mut List, goes: impl FnMut(&mut T) -> bool) {
        if let Some((first, last, count)) = self.cut(list, goes) {
            self.free_chain(first, last, count);
        }
    }

    /// Frees the first value of `list`, and lends it for the caller to take what it owns.
    #[inline(always)]
    pub(super) fn free_first(&mut self, list: &mut List) -> Option<(u32, &mut T)> {
        let index = list.first;
        let node = self.nodes.get_mut(index as usize)?;
        list.first = std::mem::replace(&mut node.next, self.free);
        self.free = index;
        self.available += 1;
        Some((index, &mut node.value))
    }

    /// Takes a chain off the start of `list`: its first and last index, and its length.
    #[inline(always)]
    fn cut(
        &mut self,
        list: &mut List,
        mut goes: impl FnMut(&mut T) -> bool,
    ) -> Option<(u32, u32, usize)> {
        if list.is_empty() {
            return None;
        }
        let (first, mut last, mut count) = (list.first, NONE, 0);
        let mut next = first;
        while let Some(node) = self.nodes.get_mut(next as usize)
            && goes(&mut node.value)
        {
            (last, next, count) = (next, node.next, count + 1);
        }
        list.first = next;
        (last != NONE).then_some((first, last, count))
    }

    #[inline(always)]
    fn free_chain(&mut self, first: u32, last: u32, count: usize) {
        self.nodes[last as usize].next = std::mem::replace(&mut self.free, first);
        self.available += count;
    }

    #[inline(always)]
    fn link(&mut self, list: &mut List, first: u32, last: u32) {
        if list.is_empty() {
            list.first = first;
        } else {
            self.nodes[list.last as usize].next = first;
        }
        list.last = last;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_place_that_is_taken_out_is_unused_until_it_is_given_back() {
        let (mut pool, mut list) = (Pool::<u32>::new(3), List::default());
        let taken = [pool.take_out(), pool.take_out()];
        assert_eq!((taken, pool.next_index()), ([0, 1], 2));
        pool.add(&mut list, 7);
        assert_eq!((pool.available(), pool.capacity()), (0, 3));
        pool.give_back(1);
        assert_eq!((pool.available(), pool.next_index()), (1, 1));
        assert_eq!(pool.free_first(&mut list), Some((2, &mut 7)));
    }

    proptest! {
        #[test]
        fn two_lists_behave_as_queues(steps in prop::collection::vec((0..6u8, 0..4u32), 0..200)) {
            let mut pool = Pool::<u32>::new(8);
            let (mut a, mut b) = (List::default(), List::default());
            let (mut model_a, mut model_b) = (VecDeque::new(), VecDeque::new());
            for (step, value) in steps {
                let leading = model_a.iter().take_while(|&&other| other < value).count();
                match step {
                    0 | 1 if pool.available() > 0 => {
                        pool.add(&mut a, value);
                        model_a.push_back(value);
                    }
                    2 => {
                        pool.move_while(&mut a, &mut b, |other| *other < value);
                        model_b.extend(model_a.drain(..leading));
                    }
                    3 => {
                        pool.free_while(&mut a, |other| *other < value);
                        model_a.drain(..leading);
                    }
                    4 if !a.is_empty() => {
                        pool.move_first(&mut a, &mut b);
                        model_b.extend(model_a.pop_front());
                    }
                    _ => {
                        let first = pool.free_first(&mut b).map(|(_, value)| *value);
                        prop_assert_eq!(first, model_b.pop_front());
                    }
                }
                prop_assert_eq!(pool.first(&a).copied(), model_a.front().copied());
                prop_assert_eq!(pool.available(), 8 - model_a.len() - model_b.len());
            }
        }
    }
}

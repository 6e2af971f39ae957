//! Matching tagged messages with receives, each in the order of their coming.

use std::collections::VecDeque;

use slab::Slab;

use crate::ring::Ring;

const BUCKETS: usize = 256;
const NONE: usize = usize::MAX;

/// One multiplication spreads tags that differ in any bits.
#[inline(always)]
fn bucket(tag: u64) -> usize {
    (tag.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize
}

#[inline(always)]
fn matches(tag: u64, wanted: u64, mask: u64) -> bool {
    (tag ^ wanted) & mask == 0
}

/// The tags that a receive takes.
#[derive(Clone, Copy)]
pub(crate) struct Pattern {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
}

impl Pattern {
    #[inline(always)]
    pub(crate) fn takes(self, tag: u64) -> bool {
        matches(tag, self.tag, self.mask)
    }
}

/// A receive, with its place in the order of posting.
pub(crate) struct Ranked<R> {
    pub(crate) pattern: Pattern,
    pub(crate) turn: u64,
    pub(crate) receive: R,
}

/// Receives that wait for a message.
pub(crate) struct Posted<R> {
    exact: Box<[Ring<Ranked<R>>; BUCKETS]>,
    wild: Ring<Ranked<R>>,
    posted: u64,
    taken: u64,
}

impl<R> Posted<R> {
    pub(crate) fn new() -> Posted<R> {
        let exact = Box::new([const { Ring::new() }; BUCKETS]);
        Posted {
            exact,
            wild: Ring::new(),
            posted: 0,
            taken: 0,
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        (self.posted - self.taken) as usize
    }

    #[inline(always)]
    fn queue(&mut self, pattern: Pattern) -> &mut Ring<Ranked<R>> {
        match pattern.mask {
            u64::MAX => &mut self.exact[bucket(pattern.tag)],
            _ => &mut self.wild,
        }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, pattern: Pattern, receive: R) {
        let turn = self.posted;
        self.posted += 1;
        self.queue(pattern).push(Ranked {
            pattern,
            turn,
            receive,
        });
    }

    /// Gives its turn to a receive that waits elsewhere.
    pub(crate) fn rank(&mut self, pattern: Pattern, receive: R) -> Ranked<R> {
        let turn = self.posted;
        (self.posted, self.taken) = (turn + 1, self.taken + 1);
        Ranked {
            pattern,
            turn,
            receive,
        }
    }

    /// Has such a receive wait here, in its turn.
    pub(crate) fn restore(&mut self, entry: Ranked<R>) {
        self.taken -= 1;
        let queue = self.queue(entry.pattern);
        let older = queue
            .iter()
            .take_while(|each| each.turn < entry.turn)
            .count();
        queue.insert(older, entry);
    }

    /// False only if no receive here could take a message that `pattern` takes.
    pub(crate) fn may_overlap(&self, pattern: Pattern) -> bool {
        match pattern.mask {
            u64::MAX => !self.wild.is_empty() || !self.exact[bucket(pattern.tag)].is_empty(),
            _ => self.len() != 0,
        }
    }

    /// The oldest receive that takes `tag`.
    #[inline(always)]
    pub(crate) fn take(&mut self, tag: u64) -> Option<R> {
        let exact = &mut self.exact[bucket(tag)];
        if self.wild.is_empty()
            && let Some(entry) = exact.pop_if(|first| first.pattern.tag == tag)
        {
            self.taken += 1;
            return Some(entry.receive);
        }
        self.search(tag)
    }

    #[inline(never)]
    fn search(&mut self, tag: u64) -> Option<R> {
        let exact = &mut self.exact[bucket(tag)];
        let at = exact.iter().position(|entry| entry.pattern.tag == tag);
        let turn = at
            .and_then(|at| exact.get(at))
            .map_or(u64::MAX, |entry| entry.turn);
        let wild = self
            .wild
            .iter()
            .take_while(|entry| entry.turn < turn)
            .position(|entry| entry.pattern.takes(tag));
        let entry = match wild {
            Some(wild) => self.wild.remove(wild)?,
            None => exact.remove(at?)?,
        };
        self.taken += 1;
        Some(entry.receive)
    }

    pub(crate) fn remove(&mut self, is_it: impl Fn(&R) -> bool) -> Option<R> {
        let mut queues = std::iter::once(&mut self.wild).chain(&mut *self.exact);
        let entry = queues.find_map(|queue| {
            let at = queue.iter().position(|entry| is_it(&entry.receive))?;
            queue.remove(at)
        })?;
        self.taken += 1;
        Some(entry.receive)
    }
}

struct Node<M> {
    tag: u64,
    older: usize,
    newer: usize,
    message: M,
}

/// Messages that wait for a receive. Each is in its bucket, and on a list of all.
pub(crate) struct Unexpected<M> {
    nodes: Slab<Node<M>>,
    buckets: Box<[VecDeque<usize>; BUCKETS]>,
    oldest: usize,
    newest: usize,
}

impl<M> Unexpected<M> {
    pub(crate) fn new() -> Unexpected<M> {
        let buckets = Box::new([const { VecDeque::new() }; BUCKETS]);
        Unexpected {
            nodes: Slab::new(),
            buckets,
            oldest: NONE,
            newest: NONE,
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn push(&mut self, tag: u64, message: M) {
        let older = self.newest;
        let key = self.nodes.insert(Node {
            tag,
            older,
            newer: NONE,
            message,
        });
        match self.nodes.get_mut(older) {
            Some(node) => node.newer = key,
            None => self.oldest = key,
        }
        self.newest = key;
        self.buckets[bucket(tag)].push_back(key);
    }

    fn in_order(&self) -> impl Iterator<Item = usize> {
        let known = |key| (key != NONE).then_some(key);
        std::iter::successors(known(self.oldest), move |&key| known(self.nodes[key].newer))
    }

    fn find(&self, tag: u64, mask: u64) -> Option<usize> {
        let is_it = |key: &usize| matches(self.nodes[*key].tag, tag, mask);
        match mask {
            u64::MAX => self.buckets[bucket(tag)].iter().copied().find(is_it),
            _ => self.in_order().find(is_it),
        }
    }

    /// The oldest message that a receive would take, with its tag.
    pub(crate) fn peek(&self, tag: u64, mask: u64) -> Option<(u64, &M)> {
        let node = &self.nodes[self.find(tag, mask)?];
        Some((node.tag, &node.message))
    }

    pub(crate) fn take(&mut self, tag: u64, mask: u64) -> Option<(u64, M)> {
        self.find(tag, mask).map(|key| self.unlink(key))
    }

    pub(crate) fn take_all(&mut self, is_it: impl Fn(&M) -> bool) -> Vec<M> {
        let keys: Vec<_> = self
            .in_order()
            .filter(|&key| is_it(&self.nodes[key].message))
            .collect();
        keys.into_iter().map(|key| self.unlink(key).1).collect()
    }

    pub(crate) fn any(&self, is_it: impl Fn(&M) -> bool) -> bool {
        self.nodes.iter().any(|(_, node)| is_it(&node.message))
    }

    fn unlink(&mut self, key: usize) -> (u64, M) {
        let Node {
            tag,
            older,
            newer,
            message,
        } = self.nodes.remove(key);
        match self.nodes.get_mut(older) {
            Some(node) => node.newer = newer,
            None => self.oldest = newer,
        }
        match self.nodes.get_mut(newer) {
            Some(node) => node.older = older,
            None => self.newest = older,
        }
        let keys = &mut self.buckets[bucket(tag)];
        if let Some(at) = keys.iter().position(|&each| each == key) {
            keys.remove(at);
        }
        (tag, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matching_agrees_with_two_plain_lists() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut posted, mut unexpected) = (Posted::new(), Unexpected::new());
            let (mut receives, mut messages) = (Vec::new(), Vec::new());
            for n in 0..2000 {
                let tag = random.u64(..if seed % 2 == 0 { 8 } else { 600 });
                if random.bool() {
                    let at = receives
                        .iter()
                        .position(|&(t, mask, _)| matches(tag, t, mask));
                    assert_eq!(
                        posted.take(tag),
                        at.map(|at| receives.remove(at).2),
                        "seed {seed}"
                    );
                    if at.is_none() {
                        unexpected.push(tag, n);
                        messages.push((tag, n));
                    }
                } else {
                    let mask = [u64::MAX, u64::MAX, u64::MAX, !3, 0][random.usize(..5)];
                    let at = messages.iter().position(|&(t, _)| matches(t, tag, mask));
                    let expected = at.map(|at| messages.remove(at));
                    assert_eq!(unexpected.take(tag, mask), expected, "seed {seed}");
                    if at.is_none() {
                        posted.push(Pattern { tag, mask }, n);
                        receives.push((tag, mask, n));
                    }
                }
                assert_eq!(
                    (posted.len(), unexpected.len()),
                    (receives.len(), messages.len())
                );
            }
        }
    }
}

//! Receives that wait for a message.
//!
//! Most messages are for the oldest receive. So new receives wait in a plain queue, and a message
//! that matches its first one takes that, whatever the mask. Receives that a message passes over, or
//! that a cancel has to search, move to an index, once each. There they are listed by their mask and
//! masked tag, and a message looks in one list for each mask. All in the index are older than all in
//! the queue.

use slab::Slab;

use crate::event::Receive;
use crate::lists::Lists;
use crate::ring::Ring;

/// The tags that a receive takes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Pattern {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
}

impl Pattern {
    #[inline(always)]
    pub(crate) fn takes(self, tag: u64) -> bool {
        (tag ^ self.tag) & self.mask == 0
    }

    /// The same for all patterns that take the same tags.
    fn normal(self) -> Pattern {
        Pattern {
            tag: self.tag & self.mask,
            ..self
        }
    }
}

/// A receive, with its place in the order of posting.
pub(crate) struct Posted {
    pub(crate) pattern: Pattern,
    pub(crate) serial: u64,
    pub(crate) receive: Receive,
}

pub(crate) struct Expected {
    queue: Ring<(Pattern, Receive)>,
    /// How many the queue takes without further checks: `limit`, less those in the index.
    room: usize,
    limit: usize,
    index: Slab<Posted>,
    by_pattern: Lists<Pattern>,
    by_token: Lists<u64>,
    /// The masks in the index, and how many receives have each.
    masks: Vec<(u64, usize)>,
    serial: u64,
}

impl Expected {
    pub(crate) fn new(limit: usize) -> Expected {
        Expected {
            queue: Ring::default(),
            room: limit,
            limit,
            index: Slab::new(),
            by_pattern: Lists::default(),
            by_token: Lists::default(),
            masks: Vec::new(),
            serial: 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.queue.len() + self.index.len()
    }

    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.queue.len() < self.room
    }

    /// Has every receive go to the index from now on, so that no message takes one by
    /// [`take_first`](Expected::take_first), and makes [`has_room`](Expected::has_room) false.
    pub(crate) fn leave_fast_path(&mut self) {
        self.limit = 0;
        self.index_all();
        self.room = 0;
    }

    /// Only after [`has_room`](Expected::has_room).
    #[inline(always)]
    pub(crate) fn push_fast(&mut self, pattern: Pattern, receive: Receive) {
        self.queue.push((pattern, receive));
    }

    pub(crate) fn push(&mut self, pattern: Pattern, receive: Receive) {
        self.push_fast(pattern, receive);
        if self.limit == 0 {
            self.index_all();
        }
    }

    /// Gives its place in the order to a receive that waits elsewhere. The queue must be empty.
    pub(crate) fn number(&mut self, pattern: Pattern, receive: Receive) -> Posted {
        self.serial += 1;
        Posted {
            pattern: pattern.normal(),
            serial: self.serial,
            receive,
        }
    }

    /// Has such a receive wait here, in its place.
    pub(crate) fn insert(&mut self, posted: Posted) {
        let (
            Posted {
                pattern, serial, ..
            },
            token,
        ) = (&posted, posted.receive.token);
        let (pattern, serial) = (*pattern, *serial);
        let key = self.index.insert(posted);
        self.by_pattern
            .insert(pattern, key, |other| self.index[other].serial < serial);
        self.by_token.push_back(token, key);
        match self
            .masks
            .iter_mut()
            .find(|(mask, _)| *mask == pattern.mask)
        {
            Some((_, count)) => *count += 1,
            None => self.masks.push((pattern.mask, 1)),
        }
        self.room = self.limit.saturating_sub(self.index.len());
    }

    fn index_all(&mut self) {
        while let Some((pattern, receive)) = self.queue.pop() {
            let posted = self.number(pattern, receive);
            self.insert(posted);
        }
    }

    fn remove(&mut self, key: usize) -> Receive {
        let Posted {
            pattern, receive, ..
        } = self.index.remove(key);
        self.by_pattern.remove(pattern, key);
        self.by_token.remove(receive.token, key);
        self.masks.retain_mut(|(mask, count)| {
            *count -= usize::from(*mask == pattern.mask);
            *count != 0
        });
        self.room = self.limit.saturating_sub(self.index.len());
        receive
    }

    fn find_indexed(&self, tag: u64) -> Option<usize> {
        let first = |&(mask, _): &(u64, _)| self.by_pattern.first(Pattern { tag, mask }.normal());
        self.masks
            .iter()
            .filter_map(first)
            .min_by_key(|&key| self.index[key].serial)
    }

    /// The oldest receive of all, if it is in the queue and takes `tag`.
    #[inline(always)]
    pub(crate) fn take_first(&mut self, tag: u64) -> Option<Receive> {
        if !self.masks.is_empty() {
            return None;
        }
        self.queue
            .pop_if(|(pattern, _)| pattern.takes(tag))
            .map(|(_, receive)| receive)
    }

    /// The oldest receive that takes `tag`.
    pub(crate) fn take(&mut self, tag: u64) -> Option<Receive> {
        if let Some(key) = self.find_indexed(tag) {
            return Some(self.remove(key));
        }
        loop {
            let (pattern, receive) = self.queue.pop()?;
            if pattern.takes(tag) {
                return Some(receive);
            }
            let posted = self.number(pattern, receive);
            self.insert(posted);
        }
    }

    /// The token of the receive that [`take`](Expected::take) would give.
    pub(crate) fn peek(&mut self, tag: u64) -> Option<u64> {
        self.index_all();
        self.find_indexed(tag)
            .map(|key| self.index[key].receive.token)
    }

    /// False only if no receive here could take a message that `pattern` takes.
    pub(crate) fn may_overlap(&mut self, pattern: Pattern) -> bool {
        match pattern.mask {
            u64::MAX => self.peek(pattern.tag).is_some(),
            _ => self.len() != 0,
        }
    }

    pub(crate) fn cancel(&mut self, token: u64) -> Option<Receive> {
        self.index_all();
        self.by_token.first(token).map(|key| self.remove(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_and_the_index_agree_with_one_plain_list() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut expected, mut model) = (Expected::new(1000), Vec::<(Pattern, u64)>::new());
            for token in 0..1000 {
                let tag = random.u64(..[2, 8, 600][seed as usize % 3]);
                let (found, at) = match random.u8(..9) {
                    0..4 => {
                        let pattern = Pattern {
                            tag,
                            mask: [u64::MAX, u64::MAX, !3, 5, 0][random.usize(..5)],
                        };
                        expected.push(
                            pattern,
                            Receive {
                                token,
                                buffer: Default::default(),
                            },
                        );
                        model.push((pattern, token));
                        continue;
                    }
                    4 => {
                        let token = random.u64(token.saturating_sub(20)..=token);
                        (
                            expected.cancel(token),
                            model.iter().position(|it| it.1 == token),
                        )
                    }
                    _ => {
                        let found = expected.take_first(tag).or_else(|| expected.take(tag));
                        (found, model.iter().position(|it| it.0.takes(tag)))
                    }
                };
                assert_eq!(
                    found.map(|it| it.token),
                    at.map(|at| model.remove(at).1),
                    "seed {seed}"
                );
                assert_eq!(expected.len(), model.len(), "seed {seed}");
            }
        }
    }
}

//! The pending queue: first in, first out within an endpoint, and round robin among endpoints.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use crate::{Error, Gauge};

const NONE: u32 = u32::MAX >> 1;
const SCHEDULED: u32 = !NONE;

/// One endpoint's part of the pending queue, in four bytes: the last node of a circular list, and
/// whether the endpoint is in line for a turn.
#[derive(Debug)]
pub struct Waiters(u32);

impl Default for Waiters {
    fn default() -> Waiters {
        Waiters(NONE)
    }
}

impl Waiters {
    /// Whether the endpoint has no waiter.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.last() == NONE
    }

    #[inline]
    fn last(&self) -> u32 {
        self.0 & NONE
    }

    fn set_last(&mut self, node: u32) {
        self.0 = self.0 & SCHEDULED | node;
    }
}

/// Why a waiter could not finish in its turn, which decides when it gets the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// Nothing that the transport knows of: try again in the next round.
    Unknown,
    /// The endpoint's own resources, whose return will call [`Arbiter::schedule`].
    Own,
    /// Resources that endpoints share, whose return will call [`Arbiter::release`].
    Shared,
}

#[derive(Clone, Copy)]
struct Node {
    token: u64,
    next: u32,
}

/// Decides whose turn it is. Endpoints are known by their index.
pub struct Arbiter {
    nodes: Vec<Node>,
    free: u32,
    len: usize,
    limit: usize,
    ready: VecDeque<u32>,
    starved: VecDeque<u32>,
    /// Shared resources came back since a starved endpoint last tried.
    released: bool,
    /// The last turn went to the first starved endpoint.
    serving_starved: bool,
    /// The endpoint that is in its turn, and why it was last refused.
    pub(super) turn: Option<u32>,
    pub(super) blocked: Blocked,
}

impl Arbiter {
    /// An empty queue for at most `limit` waiters.
    pub fn new(limit: usize) -> Arbiter {
        Arbiter {
            nodes: Vec::new(),
            free: NONE,
            len: 0,
            limit: limit.min(NONE as usize - 1),
            ready: VecDeque::new(),
            starved: VecDeque::new(),
            released: false,
            serving_starved: false,
            turn: None,
            blocked: Blocked::Unknown,
        }
    }

    /// Whether the handler is in a turn of `ep`.
    #[inline]
    pub fn is_turn_of(&self, ep: u32) -> bool {
        self.turn == Some(ep)
    }

    /// Remembers why an operation of `ep` was refused, in case that happened in a turn.
    #[inline]
    pub fn note_refusal(&mut self, ep: Option<u32>, blocked: Blocked) {
        // Only an endpoint's own resources are sure to wake it.
        let is_foreign = blocked == Blocked::Own && self.turn != ep;
        self.blocked = if is_foreign {
            Blocked::Unknown
        } else {
            blocked
        };
    }

    /// Adds a waiter behind the others of endpoint `ep`.
    pub fn push(&mut self, ep: u32, waiters: &mut Waiters, token: u64) -> Result<(), Error> {
        if self.len >= self.limit {
            return Err(Error::TooManyWaiters { max: self.limit });
        }
        let first = waiters.is_empty();
        let node = self.link_first(waiters, token);
        waiters.set_last(node);
        if first {
            self.schedule(ep, waiters);
        }
        Ok(())
    }

    /// Removes an endpoint's first waiter.
    pub fn pop(&mut self, waiters: &mut Waiters) -> Option<u64> {
        let last = waiters.last();
        let first = self.nodes.get(last as usize)?.next;
        let Node { token, next } = self.nodes[first as usize];
        if first == last {
            waiters.set_last(NONE);
        } else {
            self.nodes[last as usize].next = next;
        }
        self.nodes[first as usize].next = std::mem::replace(&mut self.free, first);
        self.len -= 1;
        Some(token)
    }

    /// Puts an endpoint in line, if it has waiters and is not in line yet.
    #[inline]
    pub fn schedule(&mut self, ep: u32, waiters: &mut Waiters) {
        if !waiters.is_empty() && waiters.0 & SCHEDULED == 0 {
            waiters.0 |= SCHEDULED;
            self.ready.push_back(ep);
        }
    }

    /// Notes that shared resources came back.
    #[inline]
    pub fn release(&mut self) {
        self.released = true;
    }

    /// Whether any endpoint waits for shared resources.
    #[inline]
    pub fn has_starved(&self) -> bool {
        !self.starved.is_empty()
    }

    /// How many endpoints could have a turn now.
    #[inline]
    pub fn runnable(&self) -> usize {
        self.ready.len() + if self.released { self.starved.len() } else { 0 }
    }

    /// The endpoint whose turn it is, the starved first. Follow with [`Arbiter::begin_turn`] unless
    /// the endpoint is gone.
    pub(super) fn next_endpoint(&mut self) -> Option<u32> {
        self.serving_starved = self.released && !self.starved.is_empty();
        if self.serving_starved {
            self.starved.pop_front()
        } else {
            self.ready.pop_front()
        }
    }

    /// Takes the endpoint out of line and removes its first waiter. End the turn with
    /// [`Arbiter::schedule`] if that waiter is done, and otherwise with [`Arbiter::retry`].
    pub(super) fn begin_turn(&mut self, waiters: &mut Waiters) -> Option<u64> {
        waiters.0 &= !SCHEDULED;
        self.pop(waiters)
    }

    /// Puts back the waiter whose turn it was, ahead of the endpoint's others.
    pub(super) fn retry(&mut self, ep: u32, waiters: &mut Waiters, token: u64, blocked: Blocked) {
        let node = self.link_first(waiters, token);
        if waiters.is_empty() {
            waiters.set_last(node);
        }
        match blocked {
            Blocked::Unknown => self.schedule(ep, waiters),
            Blocked::Shared if waiters.0 & SCHEDULED == 0 => {
                waiters.0 |= SCHEDULED;
                self.released = false;
                if self.serving_starved {
                    self.starved.push_front(ep);
                } else {
                    self.starved.push_back(ep);
                }
            }
            Blocked::Shared | Blocked::Own => {}
        }
    }

    /// How many waiters one endpoint has.
    pub fn count(&self, waiters: &Waiters) -> usize {
        let last = waiters.last();
        let follow =
            |&node: &u32| Some(self.nodes[node as usize].next).filter(|&next| next != last);
        std::iter::successors((last != NONE).then_some(last), follow).count()
    }

    /// How many waiters there are.
    pub fn gauge(&self) -> Gauge {
        Gauge::new("waiters", self.len, self.limit)
    }

    /// Links a new node after the last one, which makes it the first.
    fn link_first(&mut self, waiters: &Waiters, token: u64) -> u32 {
        if self.free == NONE {
            self.free = self.nodes.len() as u32;
            self.nodes.push(Node { token, next: NONE });
        }
        let node = self.free;
        self.free = self.nodes[node as usize].next;
        let next = match self.nodes.get_mut(waiters.last() as usize) {
            Some(last) => std::mem::replace(&mut last.next, node),
            None => node,
        };
        self.nodes[node as usize] = Node { token, next };
        self.len += 1;
        node
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn queued(tokens: &[&[u64]]) -> (Arbiter, Vec<Waiters>) {
        let mut arbiter = Arbiter::new(8);
        let mut lists: Vec<Waiters> = tokens.iter().map(|_| Waiters::default()).collect();
        for (ep, tokens) in tokens.iter().enumerate() {
            tokens
                .iter()
                .for_each(|&t| arbiter.push(ep as u32, &mut lists[ep], t).unwrap());
        }
        (arbiter, lists)
    }

    /// Gives one turn, which ends as `blocked` says.
    fn turn(arbiter: &mut Arbiter, lists: &mut [Waiters], blocked: Option<Blocked>) -> Option<u64> {
        let ep = arbiter.next_endpoint()?;
        let list = &mut lists[ep as usize];
        let token = arbiter.begin_turn(list)?;
        match blocked {
            Some(blocked) => arbiter.retry(ep, list, token, blocked),
            None => arbiter.schedule(ep, list),
        }
        Some(token)
    }

    #[test]
    fn endpoints_take_turns() {
        let (mut arbiter, mut lists) = queued(&[&[1, 2, 3], &[10], &[20, 21]]);
        let order: Vec<_> = std::iter::from_fn(|| turn(&mut arbiter, &mut lists, None)).collect();
        assert_eq!(order, [1, 10, 20, 2, 21, 3]);
    }

    #[test]
    fn the_starved_keep_their_place_until_resources_return() {
        let (mut arbiter, mut lists) = queued(&[&[1], &[10]]);
        assert_eq!(
            turn(&mut arbiter, &mut lists, Some(Blocked::Shared)),
            Some(1)
        );
        assert_eq!(
            turn(&mut arbiter, &mut lists, Some(Blocked::Shared)),
            Some(10)
        );
        assert_eq!(arbiter.runnable(), 0);
        arbiter.release();
        assert_eq!(
            turn(&mut arbiter, &mut lists, Some(Blocked::Shared)),
            Some(1)
        );
        assert_eq!(turn(&mut arbiter, &mut lists, None), None);
        arbiter.release();
        assert_eq!(turn(&mut arbiter, &mut lists, None), Some(1));
        assert_eq!(turn(&mut arbiter, &mut lists, None), Some(10));
    }

    #[test]
    fn the_starved_are_runnable_only_after_a_release() {
        let (mut arbiter, mut lists) = queued(&[&[1], &[10], &[20], &[30]]);
        assert_eq!((arbiter.has_starved(), arbiter.runnable()), (false, 4));
        turn(&mut arbiter, &mut lists, Some(Blocked::Shared));
        assert_eq!((arbiter.has_starved(), arbiter.runnable()), (true, 3));
        arbiter.release();
        assert_eq!(arbiter.runnable(), 4);
    }

    #[test]
    fn an_endpoint_that_got_in_line_during_its_turn_is_not_also_starved() {
        let (mut arbiter, mut lists) = queued(&[&[1]]);
        let ep = arbiter.next_endpoint().unwrap();
        let token = arbiter.begin_turn(&mut lists[0]).unwrap();
        arbiter.push(ep, &mut lists[0], 2).unwrap();
        arbiter.retry(ep, &mut lists[0], token, Blocked::Shared);
        assert_eq!((arbiter.has_starved(), arbiter.runnable()), (false, 1));
        assert_eq!(turn(&mut arbiter, &mut lists, None), Some(1));
    }

    #[test]
    fn a_waiter_does_not_sleep_on_the_resources_of_another_endpoint() {
        let mut arbiter = Arbiter::new(1);
        arbiter.turn = Some(1);
        assert!(arbiter.is_turn_of(1) && !arbiter.is_turn_of(2));
        for (ep, refusal, noted) in [
            (1, Blocked::Own, Blocked::Own),
            (2, Blocked::Own, Blocked::Unknown),
            (2, Blocked::Shared, Blocked::Shared),
        ] {
            arbiter.note_refusal(Some(ep), refusal);
            assert_eq!(arbiter.blocked, noted);
        }
    }

    proptest! {
        #[test]
        fn each_endpoint_keeps_its_order(steps in prop::collection::vec((0..3usize, 0..6u8), 0..200)) {
            let (mut arbiter, mut lists) = queued(&[&[], &[], &[]]);
            let mut model = [const { VecDeque::new() }; 3];
            for (token, (ep, step)) in (0u64..).zip(steps) {
                let token = token * 3 + ep as u64;
                if step < 2 {
                    let full = model.iter().map(VecDeque::len).sum::<usize>() == 8;
                    prop_assert_eq!(arbiter.push(ep as u32, &mut lists[ep], token).is_err(), full);
                    model[ep].extend((!full).then_some(token));
                } else {
                    let blocked = [None, None, Some(Blocked::Unknown), Some(Blocked::Shared)][step as usize - 2];
                    arbiter.release();
                    let served = turn(&mut arbiter, &mut lists, blocked);
                    prop_assert_eq!(served.is_none(), model.iter().all(VecDeque::is_empty));
                    if let Some(token) = served {
                        let queue = &mut model[token as usize % 3];
                        prop_assert_eq!(queue.front(), Some(&token));
                        queue.pop_front_if(|_| blocked.is_none());
                    }
                }
                prop_assert_eq!(arbiter.count(&lists[ep]), model[ep].len());
            }
        }
    }
}

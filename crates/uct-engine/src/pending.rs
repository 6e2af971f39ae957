//! The pending queue, which is UCX's arbiter.
//!
//! Each endpoint has a list of waiters, served first in, first out. Endpoints that have any take
//! turns, one waiter at a time. Why a waiter was refused in its turn decides where its endpoint
//! goes next:
//!
//! ```text
//!  Blocked::Unknown    to the back of `ready`
//!  Blocked::Endpoint   nowhere, until the transport schedules it again
//!  Blocked::Iface      to `starved`, which is served first once shared resources are released
//! ```

use std::collections::VecDeque;

use uct_api::{Error, Gauge};

use crate::list::{List, Pool};

const SCHEDULED: u32 = 1;

/// An endpoint's part of the pending queue, in four bytes: whether it is scheduled for a turn, and
/// above that bit one more than the index of its list, or zero while it has no waiters.
#[derive(Debug, Default)]
pub struct Waiters(u32);

impl Waiters {
    /// Whether the endpoint has no waiter.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0 <= SCHEDULED
    }

    #[inline]
    fn list(&self) -> u32 {
        (self.0 >> 1).wrapping_sub(1)
    }

    fn set_list(&mut self, index: Option<u32>) {
        self.0 = self.0 & SCHEDULED | index.map_or(0, |index| (index + 1) << 1);
    }
}

/// Why an operation was refused, which decides when a waiter gets its next turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocked {
    /// Nothing whose end the transport will announce: try again in the next round.
    Unknown,
    /// The endpoint's own resources, whose return calls [`wake`](crate::BaseIface::wake).
    Endpoint,
    /// Resources that endpoints share, whose return calls [`release`](crate::BaseIface::release).
    Iface,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Waiter {
    pub(crate) token: u64,
    /// The number of the first interface flush that has to wait for it.
    pub(crate) flush: u32,
}

/// No endpoint has this index.
const NOBODY: u32 = u32::MAX;

/// Decides whose turn it is. Endpoints are known by their index.
pub(crate) struct PendingQueue {
    waiters: Pool<Waiter>,
    lists: Pool<List>,
    limit: usize,
    ready: VecDeque<u32>,
    starved: VecDeque<u32>,
    /// Shared resources came back since a starved endpoint last tried.
    released: bool,
    /// The last turn went to the first starved endpoint.
    serving_starved: bool,
    /// The endpoint that is in its turn, and why it was last refused.
    turn: u32,
    blocked: Blocked,
}

impl PendingQueue {
    pub(crate) fn new(limit: usize) -> PendingQueue {
        let limit = limit.min(1 << 30);
        PendingQueue {
            // The waiter in its turn may come back to a queue that has filled up meanwhile.
            waiters: Pool::growing(limit + 1),
            lists: Pool::growing(limit + 1),
            limit,
            ready: VecDeque::new(),
            starved: VecDeque::new(),
            released: false,
            serving_starved: false,
            turn: NOBODY,
            blocked: Blocked::Unknown,
        }
    }

    #[inline]
    pub(crate) fn is_turn_of(&self, ep: u32) -> bool {
        self.turn == ep
    }

    /// Remembers why an operation of `ep` was refused, in case that happened in a turn.
    #[inline]
    pub(crate) fn note_refusal(&mut self, ep: Option<u32>, blocked: Blocked) {
        // Only an endpoint's own resources are sure to wake it.
        let is_foreign = blocked == Blocked::Endpoint && ep != Some(self.turn);
        self.blocked = if is_foreign {
            Blocked::Unknown
        } else {
            blocked
        };
    }

    /// Adds a waiter behind the others of endpoint `ep`.
    pub(crate) fn push(
        &mut self,
        ep: u32,
        waiters: &mut Waiters,
        waiter: Waiter,
    ) -> Result<(), Error> {
        if self.waiters.used() >= self.limit {
            return Err(Error::TooManyWaiters { max: self.limit });
        }
        let is_first = waiters.is_empty();
        let list = self.make_room(waiters);
        self.waiters.push_back(&mut self.lists[list], waiter);
        if is_first {
            self.schedule(ep, waiters);
        }
        Ok(())
    }

    /// Returns the endpoint's list, which has room for one more.
    fn make_room(&mut self, waiters: &mut Waiters) -> u32 {
        self.waiters.reserve();
        if waiters.is_empty() {
            self.lists.reserve();
            waiters.set_list(Some(self.lists.take_out()));
        }
        waiters.list()
    }

    /// Removes an endpoint's first waiter.
    pub(crate) fn pop(&mut self, waiters: &mut Waiters) -> Option<Waiter> {
        if waiters.is_empty() {
            return None;
        }
        let list = &mut self.lists[waiters.list()];
        let waiter = *self.waiters.free_first(list)?.1;
        if list.is_empty() {
            self.lists.give_back(waiters.list());
            waiters.set_list(None);
        }
        Some(waiter)
    }

    /// Schedules an endpoint for a turn, if it has waiters and is not scheduled yet.
    #[inline]
    pub(crate) fn schedule(&mut self, ep: u32, waiters: &mut Waiters) {
        if !waiters.is_empty() && waiters.0 & SCHEDULED == 0 {
            waiters.0 |= SCHEDULED;
            self.ready.push_back(ep);
        }
    }

    /// Notes that shared resources came back.
    #[inline]
    pub(crate) fn release(&mut self) {
        self.released = true;
    }

    /// Whether any endpoint waits for shared resources.
    #[inline]
    pub(crate) fn has_starved(&self) -> bool {
        !self.starved.is_empty()
    }

    /// How many endpoints could have a turn now.
    #[inline]
    pub(crate) fn runnable(&self) -> usize {
        self.ready.len() + if self.released { self.starved.len() } else { 0 }
    }

    /// The endpoint whose turn it is, the starved first. Follow with
    /// [`begin_turn`](Self::begin_turn) unless the endpoint is gone.
    pub(crate) fn next_endpoint(&mut self) -> Option<u32> {
        self.serving_starved = self.released && !self.starved.is_empty();
        if self.serving_starved {
            self.starved.pop_front()
        } else {
            self.ready.pop_front()
        }
    }

    /// Removes the endpoint's first waiter, and starts its turn.
    pub(crate) fn begin_turn(&mut self, ep: u32, waiters: &mut Waiters) -> Option<Waiter> {
        waiters.0 &= !SCHEDULED;
        let waiter = self.pop(waiters)?;
        (self.turn, self.blocked) = (ep, Blocked::Unknown);
        Some(waiter)
    }

    /// Returns the reason for the turn's last refusal. Follow with [`schedule`](Self::schedule) if
    /// its waiter is done, and otherwise with [`retry`](Self::retry).
    pub(crate) fn end_turn(&mut self) -> Blocked {
        self.turn = NOBODY;
        self.blocked
    }

    /// Puts back the waiter whose turn it was, ahead of the endpoint's others.
    pub(crate) fn retry(
        &mut self,
        ep: u32,
        waiters: &mut Waiters,
        waiter: Waiter,
        blocked: Blocked,
    ) {
        let list = self.make_room(waiters);
        self.waiters.push_front(&mut self.lists[list], waiter);
        match blocked {
            Blocked::Unknown => self.schedule(ep, waiters),
            Blocked::Iface if waiters.0 & SCHEDULED == 0 => {
                waiters.0 |= SCHEDULED;
                self.released = false;
                if self.serving_starved {
                    self.starved.push_front(ep);
                } else {
                    self.starved.push_back(ep);
                }
            }
            Blocked::Iface | Blocked::Endpoint => {}
        }
    }

    /// How many waiters one endpoint has.
    pub(crate) fn count(&self, waiters: &Waiters) -> usize {
        match waiters.is_empty() {
            true => 0,
            false => self.waiters.iter(&self.lists[waiters.list()]).count(),
        }
    }

    pub(crate) fn gauge(&self) -> Gauge {
        Gauge::new("waiters", self.waiters.used(), self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn waiter(token: u64) -> Waiter {
        Waiter { token, flush: 0 }
    }

    fn queued(tokens: &[&[u64]]) -> (PendingQueue, Vec<Waiters>) {
        let mut queue = PendingQueue::new(8);
        let mut lists: Vec<Waiters> = tokens.iter().map(|_| Waiters::default()).collect();
        for (ep, tokens) in tokens.iter().enumerate() {
            tokens
                .iter()
                .for_each(|&t| queue.push(ep as u32, &mut lists[ep], waiter(t)).unwrap());
        }
        (queue, lists)
    }

    /// Gives one turn, which ends as `blocked` says.
    fn turn(
        queue: &mut PendingQueue,
        lists: &mut [Waiters],
        blocked: Option<Blocked>,
    ) -> Option<u64> {
        let ep = queue.next_endpoint()?;
        let list = &mut lists[ep as usize];
        let waiter = queue.begin_turn(ep, list)?;
        queue.end_turn();
        match blocked {
            Some(blocked) => queue.retry(ep, list, waiter, blocked),
            None => queue.schedule(ep, list),
        }
        Some(waiter.token)
    }

    #[test]
    fn endpoints_take_turns() {
        let (mut queue, mut lists) = queued(&[&[1, 2, 3], &[10], &[20, 21]]);
        let order: Vec<_> = std::iter::from_fn(|| turn(&mut queue, &mut lists, None)).collect();
        assert_eq!(order, [1, 10, 20, 2, 21, 3]);
    }

    #[test]
    fn the_starved_keep_their_place_until_resources_return() {
        let (mut queue, mut lists) = queued(&[&[1], &[10]]);
        assert_eq!(turn(&mut queue, &mut lists, Some(Blocked::Iface)), Some(1));
        assert_eq!(turn(&mut queue, &mut lists, Some(Blocked::Iface)), Some(10));
        assert_eq!(queue.runnable(), 0);
        queue.release();
        assert_eq!(turn(&mut queue, &mut lists, Some(Blocked::Iface)), Some(1));
        assert_eq!(turn(&mut queue, &mut lists, None), None);
        queue.release();
        assert_eq!(turn(&mut queue, &mut lists, None), Some(1));
        assert_eq!(turn(&mut queue, &mut lists, None), Some(10));
    }

    #[test]
    fn the_starved_are_runnable_only_after_a_release() {
        let (mut queue, mut lists) = queued(&[&[1], &[10], &[20], &[30]]);
        assert_eq!((queue.has_starved(), queue.runnable()), (false, 4));
        turn(&mut queue, &mut lists, Some(Blocked::Iface));
        assert_eq!((queue.has_starved(), queue.runnable()), (true, 3));
        queue.release();
        assert_eq!(queue.runnable(), 4);
    }

    #[test]
    fn an_endpoint_that_was_scheduled_during_its_turn_is_not_also_starved() {
        let (mut queue, mut lists) = queued(&[&[1]]);
        let ep = queue.next_endpoint().unwrap();
        let first = queue.begin_turn(ep, &mut lists[0]).unwrap();
        queue.push(ep, &mut lists[0], waiter(2)).unwrap();
        queue.retry(ep, &mut lists[0], first, Blocked::Iface);
        assert_eq!((queue.has_starved(), queue.runnable()), (false, 1));
        assert_eq!(turn(&mut queue, &mut lists, None), Some(1));
    }

    #[test]
    fn a_waiter_does_not_sleep_on_the_resources_of_another_endpoint() {
        let mut queue = PendingQueue::new(1);
        queue.turn = 1;
        assert!(queue.is_turn_of(1) && !queue.is_turn_of(2));
        for (ep, refusal, noted) in [
            (1, Blocked::Endpoint, Blocked::Endpoint),
            (2, Blocked::Endpoint, Blocked::Unknown),
            (2, Blocked::Iface, Blocked::Iface),
        ] {
            queue.note_refusal(Some(ep), refusal);
            assert_eq!(queue.blocked, noted);
        }
    }

    proptest! {
        #[test]
        fn each_endpoint_keeps_its_order(steps in prop::collection::vec((0..3usize, 0..6u8), 0..200)) {
            let (mut queue, mut lists) = queued(&[&[], &[], &[]]);
            let mut model = [const { VecDeque::new() }; 3];
            for (token, (ep, step)) in (0u64..).zip(steps) {
                let token = token * 3 + ep as u64;
                if step < 2 {
                    let full = model.iter().map(VecDeque::len).sum::<usize>() == 8;
                    prop_assert_eq!(queue.push(ep as u32, &mut lists[ep], waiter(token)).is_err(), full);
                    model[ep].extend((!full).then_some(token));
                } else {
                    let blocked = [None, None, Some(Blocked::Unknown), Some(Blocked::Iface)][step as usize - 2];
                    queue.release();
                    let served = turn(&mut queue, &mut lists, blocked);
                    prop_assert_eq!(served.is_none(), model.iter().all(VecDeque::is_empty));
                    if let Some(token) = served {
                        let tokens = &mut model[token as usize % 3];
                        prop_assert_eq!(tokens.front(), Some(&token));
                        tokens.pop_front_if(|_| blocked.is_none());
                    }
                }
                prop_assert_eq!(queue.count(&lists[ep]), model[ep].len());
            }
        }
    }
}

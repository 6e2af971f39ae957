//! Copies of packets that came early, and of messages that wait for the handler.

use std::collections::VecDeque;

use uct_api::{AmId, Gauge};

use super::{Nanos, Psn};

const NONE: u32 = u32::MAX;
/// A peer that still wants its gap filled tries more often than this.
const SHELF_LIFE: Nanos = 2_000_000_000;

/// What a held packet will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Payload {
    Am(AmId),
    /// Writes at this address.
    Put(u64),
    /// Only uses up its PSN.
    Nothing,
}

/// One endpoint's early packets: the last node of a circular list in PSN order.
#[derive(Debug)]
pub(crate) struct HeldList(u32);

impl Default for HeldList {
    fn default() -> HeldList {
        HeldList(NONE)
    }
}

impl HeldList {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0 == NONE
    }
}

/// A node that is on no list. Give it to [`Held::free`] or [`Held::queue`].
#[must_use]
pub(crate) struct Ticket(u32);

struct Node {
    psn: Psn,
    payload: Payload,
    /// The endpoint whose list it is on.
    owner: u32,
    next: u32,
    data: Vec<u8>,
}

/// A bounded store that all endpoints share. Nodes keep their memory, so that it stops allocating.
pub(crate) struct Held {
    nodes: Vec<Node>,
    free: Vec<u32>,
    limit: usize,
    /// Accepted messages, in the order to deliver them.
    backlog: VecDeque<u32>,
    /// Where the search for an endpoint to evict goes on.
    hand: usize,
    /// When the last early packet was first seen to be the last.
    quiet_since: Option<Nanos>,
}

impl Held {
    pub(crate) fn new(limit: usize) -> Held {
        Held {
            nodes: Vec::new(),
            free: Vec::new(),
            limit,
            backlog: VecDeque::new(),
            hand: 0,
            quiet_since: None,
        }
    }

    pub(crate) fn gauge(&self) -> Gauge {
        Gauge::new("held_packets", self.len(), self.limit)
    }

    fn len(&self) -> usize {
        self.nodes.len() - self.free.len()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.len() >= self.limit
    }

    /// Whether messages for the handler take up all of it.
    pub(crate) fn is_backed_up(&self) -> bool {
        self.backlog.len() >= self.limit
    }

    #[inline(always)]
    pub(crate) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// If there are early packets: when none will have come for so long that their peers have gone.
    pub(crate) fn expiry(&mut self, now: Nanos) -> Option<Nanos> {
        (self.len() > self.backlog.len()).then(|| *self.quiet_since.get_or_insert(now) + SHELF_LIFE)
    }

    /// The next endpoint in turn that has early packets, if one is found at once.
    pub(crate) fn victim(&mut self) -> Option<u32> {
        self.hand = (self.hand + 1) % self.nodes.len().max(1);
        let owner = self.nodes.get(self.hand)?.owner;
        (owner != NONE).then_some(owner)
    }

    /// Copies a packet, if there is room.
    pub(crate) fn copy(&mut self, psn: Psn, payload: Payload, data: &[u8]) -> Option<Ticket> {
        if self.is_full() {
            return None;
        }
        let index = self.free.pop().unwrap_or_else(|| {
            self.nodes.push(Node {
                psn,
                payload,
                owner: NONE,
                next: NONE,
                data: Vec::new(),
            });
            self.nodes.len() as u32 - 1
        });
        let node = &mut self.nodes[index as usize];
        (node.psn, node.payload) = (psn, payload);
        data.clone_into(&mut node.data);
        Some(Ticket(index))
    }

    /// Adds an early packet to the list of endpoint `owner`. Returns false if it was there already.
    pub(crate) fn insert(&mut self, owner: u32, list: &mut HeldList, ticket: Ticket) -> bool {
        self.quiet_since = None;
        let new = ticket.0;
        let node = |index: u32| &self.nodes[index as usize];
        let psn = node(new).psn;
        let mut before = if list.is_empty() { new } else { list.0 };
        if list.is_empty() || psn.is_after(node(before).psn) {
            list.0 = new;
        } else {
            while psn.is_after(node(node(before).next).psn) {
                before = node(before).next;
            }
            if node(node(before).next).psn == psn {
                self.free(ticket);
                return false;
            }
        }
        self.nodes[new as usize].next = self.nodes[before as usize].next;
        self.nodes[before as usize].next = new;
        self.nodes[new as usize].owner = owner;
        true
    }

    /// The PSN of a list's first packet.
    pub(crate) fn first(&self, list: &HeldList) -> Option<Psn> {
        let first = self.nodes.get(list.0 as usize)?.next;
        Some(self.nodes[first as usize].psn)
    }

    /// Removes a list's first packet.
    pub(crate) fn pop(&mut self, list: &mut HeldList) -> Option<Ticket> {
        let first = self.nodes.get(list.0 as usize)?.next;
        self.nodes[first as usize].owner = NONE;
        self.nodes[list.0 as usize].next = self.nodes[first as usize].next;
        if first == list.0 {
            list.0 = NONE;
        }
        Some(Ticket(first))
    }

    /// Drops a list's packets. None was acknowledged, so the peer still has them.
    pub(crate) fn clear(&mut self, list: &mut HeldList) {
        while let Some(ticket) = self.pop(list) {
            self.free(ticket);
        }
    }

    pub(crate) fn get(&self, ticket: &Ticket) -> (Payload, &[u8]) {
        let node = &self.nodes[ticket.0 as usize];
        (node.payload, &node.data)
    }

    pub(crate) fn free(&mut self, ticket: Ticket) {
        self.free.push(ticket.0);
    }

    /// Puts a message in line for the handler.
    pub(crate) fn queue(&mut self, ticket: Ticket) {
        self.backlog.push_back(ticket.0);
    }

    /// Takes the first message in line, by exchanging its bytes for `data`.
    pub(crate) fn dequeue(&mut self, data: &mut Vec<u8>) -> Option<AmId> {
        let index = self.backlog.pop_front()?;
        self.free.push(index);
        let node = &mut self.nodes[index as usize];
        std::mem::swap(&mut node.data, data);
        match node.payload {
            Payload::Am(id) => Some(id),
            Payload::Put(_) | Payload::Nothing => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn lists_stay_in_order_within_the_bound(
            base: u16,
            steps in prop::collection::vec((0..2usize, 0..12u16, 0..4u8), 0..200),
        ) {
            let mut held = Held::new(8);
            let mut lists = [HeldList::default(), HeldList::default()];
            let mut model = [BTreeSet::new(), BTreeSet::new()];
            for (owner, offset, step) in steps {
                let list = &mut lists[owner];
                if step == 0 {
                    let first = held.pop(list).map(|ticket| {
                        let byte = held.get(&ticket).1[0];
                        held.free(ticket);
                        byte
                    });
                    prop_assert_eq!(first, model[owner].pop_first());
                } else {
                    let ticket = held.copy(Psn(base).plus(offset), Payload::Nothing, &[offset as u8]);
                    prop_assert_eq!(ticket.is_none(), model[0].len() + model[1].len() == 8);
                    if let Some(ticket) = ticket {
                        let new = held.insert(owner as u32, list, ticket);
                        prop_assert_eq!(new, model[owner].insert(offset as u8));
                    }
                }
                let first = model[owner].first().map(|&offset| Psn(base).plus(offset.into()));
                prop_assert_eq!((held.first(list), list.is_empty()), (first, first.is_none()));
                prop_assert_eq!(held.gauge().used, model[0].len() + model[1].len());
                let victims = BTreeSet::from_iter((0..8).filter_map(|_| held.victim()));
                let owners = (0..2).filter(|&owner| !model[owner as usize].is_empty());
                prop_assert_eq!(victims, BTreeSet::from_iter(owners));
            }
        }
    }

    #[test]
    fn early_packets_expire_a_shelf_life_after_the_last_one() {
        let (mut held, mut list) = (Held::new(4), HeldList::default());
        let message = held.copy(Psn(0), Payload::Nothing, &[]).unwrap();
        held.queue(message);
        assert_eq!(held.expiry(1), None);
        for now in [5, 7] {
            let early = held.copy(Psn(now as u16), Payload::Nothing, &[]).unwrap();
            held.insert(0, &mut list, early);
            let expiries = [held.expiry(now), held.expiry(now + 1)];
            assert_eq!(expiries, [Some(now + SHELF_LIFE); 2]);
        }
        held.clear(&mut list);
        assert_eq!((held.expiry(9), list.is_empty()), (None, true));
    }

    #[test]
    fn the_backlog_keeps_its_order_and_shares_the_bound() {
        let (mut held, mut data) = (Held::new(2), Vec::new());
        let ids = [3, 4].map(AmId::from_low_bits);
        for id in ids {
            assert!(!held.is_backed_up());
            let ticket = held.copy(Psn(0), Payload::Am(id), &[id.get()]).unwrap();
            held.queue(ticket);
        }
        assert!(held.is_backed_up() && held.is_full() && held.victim().is_none());
        for id in ids {
            assert!(held.has_backlog());
            assert_eq!((held.dequeue(&mut data), data[0]), (Some(id), id.get()));
        }
        assert!(!held.has_backlog() && !held.is_full());
    }
}

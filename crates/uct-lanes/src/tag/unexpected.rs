//! Messages that wait for a receive.
//!
//! They are on one list, in the order of their arrival. When a receive does not match the first, the
//! messages get an index for its mask, which lists them by their masked tag. That index is then kept
//! up until no message is left.

use std::cell::RefCell;

use slab::Slab;

use super::expected::Pattern;
use crate::id::EndpointId;
use crate::lists::Lists;
use crate::message::{Arrival, Body};

/// Masks with an index. Past that, the one that was used longest ago gives way.
const MAX_INDEXES: usize = 16;

#[derive(Default)]
pub(crate) struct Unexpected {
    messages: Slab<Arrival>,
    in_order: Lists<()>,
    /// Those that came as an RTS.
    long_by_endpoint: Lists<EndpointId>,
    /// A probe, which does not otherwise change the queue, may add one.
    indexes: RefCell<Indexes>,
}

#[derive(Default)]
struct Indexes {
    /// By their masks, with the one that was used last at the end.
    in_use: Vec<(u64, Lists<u64>)>,
    /// Empty ones, kept for their memory.
    spare: Vec<Lists<u64>>,
}

fn is_long(arrival: &Arrival) -> bool {
    matches!(arrival.body, Body::Rts(_) | Body::Declined { .. })
}

impl Unexpected {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.messages.len()
    }

    /// Adds a message in the place of its serial: last, unless a dropped receive gives it back.
    pub(crate) fn insert(&mut self, arrival: Arrival) {
        let Arrival {
            endpoint,
            tag,
            serial,
            ..
        } = arrival;
        let (is_long, key) = (is_long(&arrival), self.messages.insert(arrival));
        let is_older = |other: usize| self.messages[other].serial < serial;
        self.in_order.insert((), key, is_older);
        if is_long {
            self.long_by_endpoint.insert(endpoint, key, is_older);
        }
        for (mask, index) in &mut self.indexes.get_mut().in_use {
            index.insert(tag & *mask, key, is_older);
        }
    }

    fn remove(&mut self, key: usize) -> Arrival {
        let (arrival, indexes) = (self.messages.remove(key), self.indexes.get_mut());
        self.in_order.remove((), key);
        if is_long(&arrival) {
            self.long_by_endpoint.remove(arrival.endpoint, key);
        }
        for (mask, index) in &mut indexes.in_use {
            index.remove(arrival.tag & *mask, key);
        }
        if self.messages.is_empty() {
            indexes
                .spare
                .extend(indexes.in_use.drain(..).map(|(_, index)| index));
        }
        arrival
    }

    fn find(&self, pattern: Pattern) -> Option<usize> {
        let first = self.in_order.first(())?;
        if pattern.takes(self.messages[first].tag) {
            return Some(first);
        }
        let Indexes { in_use, spare } = &mut *self.indexes.borrow_mut();
        if let Some(at) = in_use.iter().rposition(|&(mask, _)| mask == pattern.mask) {
            in_use[at..].rotate_left(1);
        } else {
            let mut index = spare.pop().unwrap_or_default();
            for key in self.in_order.iter(()) {
                index.push_back(self.messages[key].tag & pattern.mask, key);
            }
            if in_use.len() == MAX_INDEXES {
                in_use.remove(0);
            }
            in_use.push((pattern.mask, index));
        }
        in_use.last()?.1.first(pattern.tag & pattern.mask)
    }

    /// The oldest message that a receive would take.
    pub(crate) fn peek(&self, pattern: Pattern) -> Option<&Arrival> {
        self.find(pattern).map(|key| &self.messages[key])
    }

    pub(crate) fn take(&mut self, pattern: Pattern) -> Option<Arrival> {
        self.find(pattern).map(|key| self.remove(key))
    }

    /// If the oldest match `is_held_up`, takes the oldest from an endpoint with no such match before it.
    pub(crate) fn take_past(
        &mut self,
        pattern: Pattern,
        is_held_up: impl Fn(&Arrival) -> bool,
    ) -> Option<Arrival> {
        self.peek(pattern).filter(|it| is_held_up(it))?;
        let mut held_up = foldhash::HashSet::default();
        let key = self.in_order.iter(()).find(|&key| {
            let message = &self.messages[key];
            if !pattern.takes(message.tag) {
                return false;
            }
            if is_held_up(message) {
                held_up.insert(message.endpoint);
            }
            !held_up.contains(&message.endpoint)
        })?;
        Some(self.remove(key))
    }

    /// Marks the endpoint's long messages as declined, and returns their senders' requests.
    pub(crate) fn decline_all(&mut self, id: EndpointId) -> Vec<u64> {
        let mut requests = Vec::new();
        for key in self.long_by_endpoint.iter(id) {
            let body = &mut self.messages[key].body;
            if let Body::Rts(rts) = *body {
                requests.push(rts.request);
                *body = Body::Declined { len: rts.len };
            }
        }
        requests
    }

    /// Takes the endpoint's last long message, if it came after the one with `serial`.
    pub(crate) fn take_long_after(&mut self, id: EndpointId, serial: u64) -> Option<Arrival> {
        let last = self
            .long_by_endpoint
            .last(id)
            .filter(|&key| self.messages[key].serial > serial);
        last.map(|key| self.remove(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_indexes_agree_with_one_plain_list_when_messages_come_back() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut unexpected, mut model) =
                (Unexpected::default(), std::collections::BTreeMap::new());
            let mut taken = Vec::<Arrival>::new();
            for serial in 0..1000 {
                let tag = random.u64(..[8, 600][seed as usize % 2]);
                if random.bool() {
                    let (endpoint, body) =
                        (EndpointId::from_bits(1).unwrap(), Body::Declined { len: 0 });
                    let new = Arrival {
                        endpoint,
                        tag,
                        body,
                        charge: 0,
                        serial,
                    };
                    let arrival = taken.pop_if(|_| random.u8(..4) == 0).unwrap_or(new);
                    model.insert(arrival.serial, arrival.tag);
                    unexpected.insert(arrival);
                    continue;
                }
                let pattern = Pattern {
                    tag,
                    mask: [u64::MAX, !3, 0, random.u64(..32)][random.usize(..4)],
                };
                let expected = model.iter().find(|it| pattern.takes(*it.1)).map(|it| *it.0);
                let found = unexpected.take(pattern);
                assert_eq!(found.as_ref().map(|it| it.serial), expected, "seed {seed}");
                expected.inspect(|serial| _ = model.remove(serial));
                taken.extend(found);
            }
        }
    }
}

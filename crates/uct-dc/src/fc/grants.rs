//! The grants that an interface owes, from the request until the peer has acknowledged them.
//!
//! They all go through one DCI, where a grant for a dead or stalled peer holds up the rest. Such a
//! grant is postponed, and tried again when no other waits.

use std::collections::VecDeque;

use uct_ib_mlx5::Gid;

use super::wire::SenderData;

/// Past this many, requests are dropped, and their senders ask again later.
pub(crate) const MAX_GRANTS: usize = 1 << 17;

/// How often a grant is postponed before it is dropped. Its requester then asks again.
const MAX_POSTPONEMENTS: u8 = 8;

/// A port, as its packets name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Requester {
    pub(crate) lid: u16,
    pub(crate) gid: Option<Gid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) requester: Requester,
    pub(crate) dct: u32,
    pub(crate) sender: SenderData,
}

#[derive(Debug, Default)]
pub(crate) struct Grants {
    queue: VecDeque<Grant>,
    /// This many at the front are in flight.
    sent: usize,
    /// Each with how often it has been. One moves to `queue` whenever that is empty.
    postponed: VecDeque<(Grant, u8)>,
    /// That count for the first in `queue`.
    postponements: u8,
}

impl Grants {
    pub(crate) fn len(&self) -> usize {
        self.queue.len() + self.postponed.len()
    }

    pub(crate) fn has_first_tries_waiting(&self) -> bool {
        self.queue.len() > 1
    }

    /// Returns false if there is no room for it.
    pub(crate) fn owe(&mut self, grant: Grant) -> bool {
        let fits = self.len() < MAX_GRANTS;
        self.queue.extend(fits.then_some(grant));
        fits
    }

    pub(crate) fn next_unsent(&self) -> Option<Grant> {
        self.queue.get(self.sent).copied()
    }

    pub(crate) fn note_sent(&mut self) {
        self.sent += 1;
    }

    pub(crate) fn drop_next_unsent(&mut self) {
        self.queue.remove(self.sent);
        if self.sent == 0 {
            self.on_new_first();
        }
    }

    pub(crate) fn note_acknowledged(&mut self) {
        if self.sent != 0 {
            self.sent -= 1;
            self.queue.pop_front();
            self.on_new_first();
        }
    }

    /// The first in flight has failed, and the rest are flushed. Its peer's grants are postponed if
    /// it `may_live` and has only had a short try. Otherwise they are dropped, or each would fail in
    /// turn. The others go again: a requester takes a repeated grant only once.
    pub(crate) fn note_failed(&mut self, may_live: bool) {
        let (1.., Some(&failed)) = (std::mem::take(&mut self.sent), self.queue.front()) else {
            return;
        };
        let is_its = |grant: &Grant| (grant.requester, grant.dct) == (failed.requester, failed.dct);
        if may_live && self.has_first_tries_waiting() && self.postponements < MAX_POSTPONEMENTS {
            let its = self.queue.iter().copied().filter(is_its);
            (self.postponed).extend(its.map(|grant| (grant, self.postponements + 1)));
        } else {
            self.postponed.retain(|(grant, _)| !is_its(grant));
        }
        self.queue.retain(|grant| !is_its(grant));
        self.on_new_first();
    }

    fn on_new_first(&mut self) {
        let next = self.postponed.pop_front_if(|_| self.queue.is_empty());
        self.postponements = next.map_or(0, |(_, count)| count);
        self.queue.extend(next.map(|(grant, _)| grant));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn grant(peer: u8, cookie: u64) -> Grant {
        let (lid, dct) = (u16::from(peer / 2), u32::from(peer % 2));
        let sender = SenderData {
            cookie: cookie.into(),
            sequence: 1.into(),
        };
        let requester = Requester { lid, gid: None };
        Grant {
            requester,
            dct,
            sender,
        }
    }

    #[test]
    fn a_flood_of_requests_is_bounded() {
        let mut grants = Grants::default();
        let taken = (0..2 * MAX_GRANTS).filter(|_| grants.owe(grant(0, 0)));
        assert_eq!(taken.count(), MAX_GRANTS);
        assert_eq!(grants.len(), MAX_GRANTS);
    }

    #[test]
    fn a_stalled_grant_goes_last_and_is_dropped_in_the_end() {
        let mut grants = Grants::default();
        assert!(grants.owe(grant(0, 0)));
        for cookie in 0..=MAX_POSTPONEMENTS.into() {
            assert_eq!(grants.next_unsent(), Some(grant(0, 0)));
            grants.note_sent();
            assert!(grants.owe(grant(1, cookie)));
            grants.note_failed(true);
            assert_eq!(grants.next_unsent(), Some(grant(1, cookie)));
            grants.note_sent();
            grants.note_acknowledged();
        }
        assert_eq!(grants.len(), 0);
    }

    proptest! {
        #[test]
        fn it_matches_two_lists(steps in prop::collection::vec((0..8u8, 0..4u8), 0..200)) {
            let mut grants = Grants::default();
            let (mut unsent, mut sent) = (VecDeque::new(), VecDeque::new());
            for (cookie, (step, peer)) in (0..).zip(steps) {
                match step {
                    0..3 => {
                        prop_assert!(grants.owe(grant(peer, cookie)));
                        unsent.push_back((peer, cookie));
                    }
                    3 | 4 if !unsent.is_empty() => {
                        grants.note_sent();
                        sent.extend(unsent.pop_front());
                    }
                    5 => {
                        grants.drop_next_unsent();
                        unsent.pop_front();
                    }
                    6 => {
                        grants.note_failed(false);
                        let dead = sent.front().map(|&(peer, _)| peer);
                        unsent = sent.drain(..).chain(unsent).filter(|&(peer, _)| Some(peer) != dead).collect();
                    }
                    _ => {
                        grants.note_acknowledged();
                        sent.pop_front();
                    }
                }
                prop_assert_eq!(grants.next_unsent(), unsent.front().map(|&(peer, cookie)| grant(peer, cookie)));
                prop_assert_eq!(grants.len(), sent.len() + unsent.len());
            }
        }
    }
}

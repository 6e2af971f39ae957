//! What an endpoint works with besides itself: its interface, and the lists that say which
//! endpoints need a visit, so that `progress` never has to look at all of them.

use std::collections::{HashSet, VecDeque};

use uct_rc_common::CommonIface;

/// The two parts of an interface that can be borrowed beside one of its endpoints.
pub(crate) struct Context {
    pub(crate) iface: CommonIface,
    pub(crate) lists: WorkLists,
}

/// Why an endpoint needs a visit.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// It has a grant or a NOP to post, or is closed and may have drained.
    Deferred,
    /// The same, once the send CQ has room. There can be thousands of these, so `progress` tries no
    /// more of them than there is room for.
    AwaitsCqCredit,
    /// It may be on the fast path, which a fence on the interface must take it off.
    FastPath,
    /// It has a timer: it awaits a grant, is draining, or its QP could not be stopped.
    Timer,
}

/// The lists that an endpoint is in, a bit for each kind of [`Work`].
#[derive(Default)]
pub(crate) struct Listed(u8);

impl Listed {
    #[inline(always)]
    pub(crate) fn is_in(&self, work: Work) -> bool {
        self.0 & 1 << work as u8 != 0
    }

    /// Notes that the endpoint's index has been popped. Returns false if that entry was left by an
    /// earlier endpoint with the same index.
    pub(crate) fn leave(&mut self, work: Work) -> bool {
        let was_listed = self.is_in(work);
        self.0 &= !(1 << work as u8);
        was_listed
    }
}

/// A queue of endpoint indexes for each kind of [`Work`]. An endpoint is in each at most once.
#[derive(Default)]
pub(crate) struct WorkLists([VecDeque<u32>; 4]);

impl WorkLists {
    #[inline(always)]
    pub(crate) fn push(&mut self, work: Work, index: u32, listed: &mut Listed) {
        if !listed.is_in(work) {
            listed.0 |= 1 << work as u8;
            self.0[work as usize].push_back(index);
        }
    }

    /// Follow with [`Listed::leave`].
    pub(crate) fn pop(&mut self, work: Work) -> Option<u32> {
        self.0[work as usize].pop_front()
    }

    #[inline]
    pub(crate) fn len(&self, work: Work) -> usize {
        self.0[work as usize].len()
    }

    /// Entries of freed endpoints are harmless, but must not pile up where nothing pops them.
    pub(crate) fn prune(&mut self, endpoints: usize, mut listed: impl FnMut(Work, u32) -> bool) {
        for work in [Work::AwaitsCqCredit, Work::FastPath] {
            let list = &mut self.0[work as usize];
            if list.len() > 2 * endpoints + 64 {
                let mut seen = HashSet::new();
                list.retain(|&index| listed(work, index) && seen.insert(index));
            }
        }
    }
}

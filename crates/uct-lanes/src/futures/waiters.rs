//! Tasks that wait for an event, or for a stream's bytes, each in the order of their coming.

use std::task::Waker;

use slab::Slab;

use crate::id::EndpointId;
use crate::lists::Lists;

/// Keeps the latest waker in `slot`. An earlier one of another task is woken, not dropped, since
/// dropping it could drop that task under the lock.
pub(super) fn remember(slot: &mut Option<Waker>, waker: &Waker, to_wake: &mut Vec<Waker>) {
    if !slot.as_ref().is_some_and(|known| known.will_wake(waker)) {
        to_wake.extend(slot.replace(waker.clone()));
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    Event,
    Stream(EndpointId),
}

/// A waiter is in its subject's list while it has a waker.
#[derive(Default)]
pub(super) struct Waiters {
    all: Slab<(Subject, Option<Waker>)>,
    lists: Lists<Subject>,
}

impl Waiters {
    /// Has a task wait. `key` is `None` the first time.
    pub(super) fn wait(
        &mut self,
        key: &mut Option<usize>,
        subject: Subject,
        waker: &Waker,
        to_wake: &mut Vec<Waker>,
    ) {
        let key = *key.get_or_insert_with(|| self.all.insert((subject, None)));
        if self.all[key].1.is_none() {
            self.lists.push_back(subject, key);
        }
        remember(&mut self.all[key].1, waker, to_wake);
    }

    /// Returns whether it had been woken.
    pub(super) fn remove(&mut self, key: usize) -> bool {
        let (subject, waker) = self.all.remove(key);
        waker.inspect(|_| self.lists.remove(subject, key)).is_none()
    }

    pub(super) fn wake(&mut self, subject: Subject, most: usize, to_wake: &mut Vec<Waker>) {
        for _ in 0..most {
            let Some(key) = self.lists.first(subject) else {
                return;
            };
            self.lists.remove(subject, key);
            to_wake.extend(self.all[key].1.take());
        }
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = Waker> {
        self.all.iter().filter_map(|(_, (_, waker))| waker.clone())
    }
}

//! The futures of operations on an endpoint.
//!
//! An operation gets its place when its future is first polled. If the worker has no room for it, or
//! an earlier one on its endpoint still waits, it waits here with its buffer. The driver then begins
//! it in its turn, whether or not its future is polled again.

use std::collections::BTreeSet;
use std::task::Waker;

use slab::Slab;

use super::waiters::remember;
use crate::ep::close::Close;
use crate::error::Error;
use crate::event::Completion;
use crate::id::EndpointId;
use crate::lists::Lists;
use crate::memory::buffer::Buffer;
use crate::proto::request::Operation;
use crate::worker::api::Worker;

pub(super) enum Action {
    /// It ends with its completion.
    Complete(Operation),
    /// It has no completion, and ends once the worker has taken it.
    Post(Operation),
    Close(Close),
}

enum Stage {
    Waiting(Action, Option<Buffer>),
    Running {
        is_close: bool,
    },
    /// It only waits for its endpoint to end.
    Watching,
    Done(Completion),
}

struct Entry {
    endpoint: EndpointId,
    stage: Stage,
    waker: Option<Waker>,
    /// Whether its future is gone.
    is_abandoned: bool,
    is_flush: bool,
}

/// An operation's key is its token.
#[derive(Default)]
pub(super) struct Operations {
    all: Slab<Entry>,
    waiting: Lists<EndpointId>,
    /// The endpoints that have, or lately had, one that waits.
    stalled: BTreeSet<EndpointId>,
    watching: Lists<EndpointId>,
    /// Whether a close has begun since [`take_closed`](Operations::take_closed).
    has_closed: bool,
    /// The errors of flushes whose futures were dropped, which a later flush has to report.
    unseen: Vec<(EndpointId, Error)>,
}

impl Operations {
    pub(super) fn has_waiting(&self, endpoint: EndpointId) -> bool {
        self.waiting.first(endpoint).is_some()
    }

    fn insert(&mut self, endpoint: EndpointId, stage: Stage) -> usize {
        self.all.insert(Entry {
            is_flush: matches!(stage, Stage::Waiting(Action::Complete(Operation::Flush), _)),
            endpoint,
            stage,
            waker: None,
            is_abandoned: false,
        })
    }

    pub(super) fn begin(
        &mut self,
        worker: &mut Worker,
        endpoint: EndpointId,
        action: Action,
        buffer: Option<Buffer>,
    ) -> usize {
        let may_try = matches!(action, Action::Close(Close::Force)) || !self.has_waiting(endpoint);
        let key = self.insert(endpoint, Stage::Waiting(action, buffer));
        if !(may_try && self.try_to_start(worker, key)) {
            self.waiting.push_back(endpoint, key);
            self.stalled.insert(endpoint);
        }
        key
    }

    /// Returns false if there is no room.
    fn try_to_start(&mut self, worker: &mut Worker, key: usize) -> bool {
        let Entry {
            endpoint, stage, ..
        } = &mut self.all[key];
        let (Stage::Waiting(action, buffer), token) = (&mut *stage, key as u64) else {
            return true;
        };
        let result = match action {
            Action::Complete(operation) => {
                worker.submit(*endpoint, operation.clone(), buffer, Some(token))
            }
            Action::Post(operation) => worker.submit(*endpoint, operation.clone(), buffer, None),
            Action::Close(how) => worker.close(*endpoint, *how, token),
        };
        self.has_closed |= matches!(action, Action::Close(_));
        *stage = match (result, action) {
            (Err(Error::NoResource(_)), _) => return false,
            (Ok(()), Action::Complete(_)) => Stage::Running { is_close: false },
            (Ok(()), Action::Close(_)) => Stage::Running { is_close: true },
            (result, _) => Stage::Done(Completion::new(
                token,
                result,
                buffer.take(),
                Some(*endpoint),
            )),
        };
        true
    }

    /// Begins those that there is room for now, and returns whether there were any.
    pub(super) fn start_waiting(&mut self, worker: &mut Worker, to_wake: &mut Vec<Waker>) -> bool {
        let (mut stalled, mut started) = (std::mem::take(&mut self.stalled), false);
        stalled.retain(|&endpoint| {
            while let Some(key) = self
                .waiting
                .first(endpoint)
                .filter(|&key| self.try_to_start(worker, key))
            {
                self.waiting.remove(endpoint, key);
                started = true;
                if let Stage::Done(_) = self.all[key].stage {
                    self.announce(key, to_wake);
                }
            }
            self.has_waiting(endpoint)
        });
        self.stalled = stalled;
        started
    }

    pub(super) fn take_closed(&mut self) -> bool {
        std::mem::take(&mut self.has_closed)
    }

    fn announce(&mut self, key: usize, to_wake: &mut Vec<Waker>) {
        to_wake.extend(self.all[key].waker.take());
        if self.all[key].is_abandoned {
            self.discard(key);
        }
    }

    /// Ends a key whose future is gone. Returns its buffer if it never began.
    fn discard(&mut self, key: usize) -> Option<Buffer> {
        let entry = self.all.remove(key);
        match entry.stage {
            Stage::Waiting(_, buffer) => return buffer,
            Stage::Done(Completion {
                result: Err(error), ..
            }) if entry.is_flush => self.unseen.push((entry.endpoint, error)),
            _ => {}
        }
        None
    }

    pub(super) fn take_unseen(&mut self) -> Option<(EndpointId, Error)> {
        self.unseen.pop()
    }

    /// The endpoint of a key that is a flush's.
    pub(super) fn flushes(&self, key: usize) -> Option<EndpointId> {
        self.all[key].is_flush.then(|| self.all[key].endpoint)
    }

    pub(super) fn on_done(&mut self, done: Completion, to_wake: &mut Vec<Waker>) {
        let key = done.token as usize;
        if let Entry {
            endpoint,
            stage: Stage::Running { is_close: true },
            ..
        } = self.all[key]
        {
            self.on_end(endpoint, &done.result, to_wake);
        }
        self.all[key].stage = Stage::Done(done);
        self.announce(key, to_wake);
    }

    pub(super) fn watch(&mut self, endpoint: EndpointId) -> usize {
        let key = self.insert(endpoint, Stage::Watching);
        self.watching.push_back(endpoint, key);
        key
    }

    pub(super) fn on_end(
        &mut self,
        endpoint: EndpointId,
        result: &Result<(), Error>,
        to_wake: &mut Vec<Waker>,
    ) {
        while let Some(key) = self.watching.first(endpoint) {
            self.watching.remove(endpoint, key);
            self.all[key].stage =
                Stage::Done(Completion::new(0, result.clone(), None, Some(endpoint)));
            self.announce(key, to_wake);
        }
    }

    /// Its completion, which ends its key.
    pub(super) fn poll(
        &mut self,
        key: usize,
        waker: &Waker,
        to_wake: &mut Vec<Waker>,
    ) -> Option<Completion> {
        let entry = &mut self.all[key];
        if !matches!(entry.stage, Stage::Done(_)) {
            remember(&mut entry.waker, waker, to_wake);
            return None;
        }
        match self.all.remove(key).stage {
            Stage::Done(done) => Some(done),
            _ => None,
        }
    }

    /// Its future is gone. If it has not begun, it never will, unless it `must_run`; and then its
    /// buffer is returned.
    pub(super) fn abandon(&mut self, key: usize, must_run: bool) -> Option<Buffer> {
        let entry = &mut self.all[key];
        match entry.stage {
            Stage::Waiting(..) if !must_run => self.waiting.remove(entry.endpoint, key),
            Stage::Watching => self.watching.remove(entry.endpoint, key),
            Stage::Done(_) => {}
            Stage::Waiting(..) | Stage::Running { .. } => {
                (entry.is_abandoned, entry.waker) = (true, None);
                return None;
            }
        }
        self.discard(key)
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = Waker> {
        self.all.iter().filter_map(|(_, entry)| entry.waker.clone())
    }
}

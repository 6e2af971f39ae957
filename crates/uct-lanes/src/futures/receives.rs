//! The futures of receives, which may be dropped at any moment without losing a message.
//!
//! A receive that matches a message only *claims* it. The message stays whole until the poll that
//! returns it. If the future is dropped before that, the message goes where it would have gone had
//! the receive never been posted: later claims shift up, and what is left waits in its old place.
//!
//! A long message cannot wait to be fetched until that poll. It is fetched at once, into the buffer of
//! the receive that first claims it, which *lends* that buffer to the fetch. The fetch belongs to the
//! message, and goes on whoever claims that; a later claimant copies from it. A fetch into too short
//! a buffer sends no ATS until it is returned, so that a later claimant can still get all the bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::task::Waker;

use slab::Slab;

use super::waiters::remember;
use crate::error::Error;
use crate::event::{Completion, Receive};
use crate::id::EndpointId;
use crate::memory::buffer::Buffer;
use crate::message::{Arrival, Body, Payload};
use crate::tag::expected::Pattern;
use crate::tag::unexpected::Unexpected;
use crate::wire::packet::{Packet, Rts};
use crate::worker::api::Worker;
use crate::worker::context::Context;

/// Marks the token of a fetch.
pub(super) const FETCH: u64 = 1 << 63;

const ANY: Pattern = Pattern { tag: 0, mask: 0 };

/// Where a receive's buffer is.
enum Place {
    /// With the worker's posted receives.
    Posted,
    Here(Buffer),
    Lent(usize),
}

struct Entry {
    /// None for the receive of an active message.
    pattern: Option<Pattern>,
    serial: u64,
    buffer: Place,
    claim: Option<Arrival>,
    waker: Option<Waker>,
}

struct Fetch {
    from: EndpointId,
    rts: Rts,
    /// Whether the buffer is too short, and the sender still waits for a verdict.
    is_partial: bool,
    lender: Option<usize>,
    claimant: Option<usize>,
    /// With the buffer, once the fetch has ended.
    outcome: Option<Completion>,
    /// An active message whose receive was dropped, and which is to be an event again.
    unreceived: Option<Arrival>,
}

/// A receive's key is its token.
#[derive(Default)]
pub(super) struct Receives {
    all: Slab<Entry>,
    serial: u64,
    /// The tagged receives that have a claim, by their serials.
    claims: BTreeMap<u64, usize>,
    /// The same receives, as their masks, masked tags and serials.
    claims_by_pattern: BTreeSet<(u64, u64, u64)>,
    fetches: Slab<Fetch>,
    /// The claims of dropped receives, until [`reassign`](Receives::reassign), and the least serial
    /// of those receives whose message another claim could take.
    dropped: Unexpected,
    first_dropped: Option<u64>,
    /// Active messages that are to be events again.
    unreceived: Vec<Arrival>,
    to_wake: Vec<Waker>,
}

impl Receives {
    fn insert(&mut self, pattern: Option<Pattern>, buffer: Place) -> usize {
        self.serial += 1;
        self.all.insert(Entry {
            pattern,
            serial: self.serial,
            buffer,
            claim: None,
            waker: None,
        })
    }

    pub(super) fn post(&mut self, worker: &mut Worker, pattern: Pattern, buffer: Buffer) -> usize {
        // A sender that has stopped in the middle of a fetch must not hold up other senders.
        let is_fetching = |message: &Arrival| match message.body {
            Body::Fetch { fetch, .. } => self.fetches[fetch].outcome.is_none(),
            _ => false,
        };
        let context = worker.context();
        if let Some(message) = context.tags.unexpected.take_past(pattern, is_fetching) {
            let key = self.insert(Some(pattern), Place::Here(buffer));
            self.claim(context, key, message);
            return key;
        }
        let key = self.insert(Some(pattern), Place::Posted);
        // Under an async worker no receive is refused.
        let _ = worker.recv_tag(pattern.tag, pattern.mask, buffer, key as u64);
        key
    }

    pub(super) fn receive(
        &mut self,
        context: &mut Context,
        message: Arrival,
        buffer: Buffer,
    ) -> usize {
        let key = self.insert(None, Place::Here(buffer));
        self.claim(context, key, message);
        key
    }

    /// Takes the matches that the worker has made, and returns whether there were any.
    pub(super) fn take_matches(&mut self, context: &mut Context) -> bool {
        let mut any = false;
        while let Some((receive, message)) = context
            .tags
            .claims
            .as_mut()
            .and_then(|claims| claims.pop_front())
        {
            self.all[receive.token as usize].buffer = Place::Here(receive.buffer);
            self.claim(context, receive.token as usize, message);
            any = true;
        }
        any
    }

    /// Gives a receive a message, and returns the one that it had.
    fn claim(&mut self, context: &mut Context, key: usize, message: Arrival) -> Option<Arrival> {
        let old = self.unclaim(key);
        if let Body::Fetch { fetch, .. } = message.body {
            self.fetches[fetch].claimant = Some(key);
        }
        let entry = &mut self.all[key];
        entry.claim = Some(message);
        if let Some(Pattern { tag, mask }) = entry.pattern {
            self.claims.insert(entry.serial, key);
            self.claims_by_pattern
                .insert((mask, tag & mask, entry.serial));
        }
        self.advance_and_wake(context, key);
        old
    }

    fn unclaim(&mut self, key: usize) -> Option<Arrival> {
        let message = self.all[key].claim.take()?;
        if let Entry {
            pattern: Some(Pattern { tag, mask }),
            serial,
            ..
        } = self.all[key]
        {
            self.claims.remove(&serial);
            self.claims_by_pattern.remove(&(mask, tag & mask, serial));
        }
        if let Body::Fetch { fetch, .. } = message.body {
            self.fetches[fetch].claimant = None;
        }
        Some(message)
    }

    /// Whether a receive that is later than `serial`, and has a claim, matches `tag`.
    fn is_contested(&self, tag: u64, serial: u64) -> bool {
        let claims = &self.claims_by_pattern;
        let next_mask = |&(mask, ..): &(u64, u64, u64)| {
            claims.range((mask.checked_add(1)?, 0, 0)..).next().copied()
        };
        std::iter::successors(claims.first().copied(), next_mask).any(|(mask, ..)| {
            let later = (mask, tag & mask, serial)..=(mask, tag & mask, u64::MAX);
            claims.range(later).next().is_some()
        })
    }

    fn advance_and_wake(&mut self, context: &mut Context, key: usize) {
        if self.advance(context, key) {
            self.to_wake.extend(self.all[key].waker.take());
        }
    }

    /// Does what is needed before a receive can return its claim, and returns whether it can now.
    fn advance(&mut self, context: &mut Context, key: usize) -> bool {
        let entry = &self.all[key];
        let claimed_fetch = match &entry.claim {
            None => return false,
            Some(Arrival {
                body: Body::Fetch { fetch, .. },
                ..
            }) => Some(*fetch),
            Some(_) => None,
        };
        if let Place::Lent(fetch) = entry.buffer
            && Some(fetch) != claimed_fetch
        {
            if self.fetches[fetch].outcome.is_none() {
                return false;
            }
            self.return_buffer(fetch, true);
        }
        if let Some(fetch) = claimed_fetch {
            let Fetch {
                rts,
                is_partial,
                lender,
                ref outcome,
                ..
            } = self.fetches[fetch];
            if outcome.is_none() || !is_partial || lender == Some(key) {
                return outcome.is_some();
            }
            self.remove_fetch(fetch);
            self.all[key]
                .claim
                .iter_mut()
                .for_each(|message| message.body = Body::Rts(rts));
        }
        let Entry {
            claim: Some(message),
            buffer,
            ..
        } = &mut self.all[key]
        else {
            return false;
        };
        let Body::Rts(rts) = message.body else {
            return true;
        };
        let fetch = self.fetches.vacant_key();
        if let Place::Here(buffer) = mem::replace(buffer, Place::Lent(fetch)) {
            let (from, is_partial, receiver) =
                (message.endpoint, buffer.capacity() < rts.len, Some(key));
            self.fetches.insert(Fetch {
                from,
                rts,
                is_partial,
                lender: receiver,
                claimant: receiver,
                outcome: None,
                unreceived: None,
            });
            message.body = Body::Fetch {
                fetch,
                len: rts.len,
            };
            context.fetch(
                Receive {
                    token: FETCH | fetch as u64,
                    buffer,
                },
                from,
                message.tag,
                rts,
                !is_partial,
            );
        }
        false
    }

    /// Gives an ended fetch's buffer back to its lender. The fetch may keep a copy of the bytes.
    fn return_buffer(&mut self, fetch: usize, keeps_bytes: bool) {
        let Fetch {
            lender,
            is_partial,
            outcome,
            ..
        } = &mut self.fetches[fetch];
        if let (Some(lender), Some(Completion { buffer: slot, .. })) = (lender.take(), outcome)
            && let Some(buffer) = slot.take()
        {
            *slot = (keeps_bytes && !*is_partial).then(|| buffer.copy_out().into());
            self.all[lender].buffer = Place::Here(buffer);
        }
    }

    fn remove_fetch(&mut self, fetch: usize) {
        self.return_buffer(fetch, false);
        self.fetches.remove(fetch);
    }

    pub(super) fn on_fetched(&mut self, context: &mut Context, done: Completion) {
        let fetch = (done.token & !FETCH) as usize;
        self.fetches[fetch].outcome = Some(done);
        let Fetch {
            lender, claimant, ..
        } = self.fetches[fetch];
        self.on_unclaimed(context, fetch);
        for key in lender.into_iter().chain(claimant) {
            self.advance_and_wake(context, key);
        }
    }

    /// Sees to an ended fetch that no receive claims.
    fn on_unclaimed(&mut self, context: &mut Context, key: usize) {
        let fetch = &mut self.fetches[key];
        let (Some(done), None) = (&mut fetch.outcome, fetch.claimant) else {
            return;
        };
        if let Some(mut message) = fetch.unreceived.take() {
            message.body = match done.buffer.take().filter(|_| done.result.is_ok()) {
                Some(buffer) => Body::Eager(Payload::Copied(buffer.into_vec())),
                None => Body::Rts(fetch.rts),
            };
            self.fetches.remove(key);
            self.unreceived.push(message);
        } else if fetch.is_partial
            && context
                .endpoints
                .find(fetch.from)
                .is_some_and(|ep| ep.closing.is_by_user())
        {
            // The close would wait for ever for the sender, which waits for a verdict.
            context.endpoints.send_control(
                fetch.from,
                Packet::Decline {
                    request: fetch.rts.request,
                },
            );
            (fetch.is_partial, done.result) = (false, Err(Error::Lost));
        }
    }

    /// The user has closed an endpoint.
    pub(super) fn on_close(&mut self, context: &mut Context) {
        let partial = Vec::from_iter(
            self.fetches
                .iter()
                .filter(|(_, it)| it.is_partial)
                .map(|(key, _)| key),
        );
        partial
            .into_iter()
            .for_each(|key| self.on_unclaimed(context, key));
    }

    /// Its completion, which takes the message for good and ends the key.
    pub(super) fn poll(
        &mut self,
        context: &mut Context,
        key: usize,
        waker: &Waker,
    ) -> Option<Completion> {
        if !self.advance(context, key) {
            remember(&mut self.all[key].waker, waker, &mut self.to_wake);
            return None;
        }
        let Arrival {
            endpoint,
            tag,
            body,
            charge,
            ..
        } = self.unclaim(key)?;
        context.release(endpoint, charge);
        let (mut receive, len) = match self.all.remove(key).buffer {
            Place::Here(buffer) => (Receive { token: 0, buffer }, body.len()),
            Place::Lent(fetch) => {
                let Fetch {
                    rts,
                    is_partial,
                    outcome,
                    ..
                } = self.fetches.remove(fetch);
                if is_partial {
                    context.endpoints.send_control(
                        endpoint,
                        Packet::Ats {
                            request: rts.request,
                        },
                    );
                }
                return outcome.map(|done| Completion { token: 0, ..done });
            }
            Place::Posted => return None,
        };
        let copied = match body {
            Body::Eager(payload) => {
                receive.buffer.write(0, payload.bytes());
                context.recycle(payload);
                Ok(())
            }
            Body::Fetch { fetch, .. } => {
                let copied =
                    self.fetches[fetch]
                        .outcome
                        .as_ref()
                        .map_or(Err(Error::Lost), |done| {
                            done.buffer
                                .iter()
                                .for_each(|from| receive.buffer.copy_from(from));
                            done.result.clone()
                        });
                self.remove_fetch(fetch);
                copied
            }
            Body::Rts(_) | Body::Declined { .. } => Err(Error::Lost),
        };
        Some(match copied {
            Ok(()) => receive.finish(endpoint, tag, len),
            Err(error) => receive.fail(error, Some((endpoint, tag))),
        })
    }

    /// Its future is gone. Returns its buffer, unless a fetch has that.
    pub(super) fn abandon(&mut self, context: &mut Context, key: usize) -> Option<Buffer> {
        self.take_matches(context);
        let message = self.unclaim(key);
        let Entry {
            pattern,
            serial,
            buffer,
            ..
        } = self.all.remove(key);
        let buffer = match buffer {
            Place::Posted => context
                .tags
                .expected
                .cancel(key as u64)
                .map(|receive| receive.buffer),
            Place::Here(buffer) => Some(buffer),
            Place::Lent(fetch) => {
                self.fetches[fetch].lender = None;
                None
            }
        };
        match (message, pattern) {
            (None, _) => {}
            (Some(message), Some(_)) => {
                if self.is_contested(message.tag, serial) {
                    self.first_dropped =
                        Some(self.first_dropped.map_or(serial, |first| first.min(serial)));
                }
                self.dropped.insert(message);
            }
            (
                Some(
                    message @ Arrival {
                        body: Body::Fetch { fetch, .. },
                        ..
                    },
                ),
                None,
            ) => {
                self.fetches[fetch].unreceived = Some(message);
                self.on_unclaimed(context, fetch);
            }
            (Some(message), None) => self.unreceived.push(message),
        }
        buffer
    }

    /// Finds the messages of dropped receives their places. It must come before any further match.
    /// Doing it once for a run of drops keeps their cost linear.
    pub(super) fn reassign(&mut self, context: &mut Context) {
        if self.dropped.len() == 0 {
            return;
        }
        let first = self.first_dropped.take().unwrap_or(u64::MAX);
        for (serial, key) in Vec::from_iter(
            self.claims
                .range(first..)
                .map(|(&serial, &key)| (serial, key)),
        ) {
            while let Entry {
                pattern: Some(pattern),
                claim: Some(own),
                ..
            } = &self.all[key]
                && let Some(older) = self
                    .dropped
                    .peek(*pattern)
                    .filter(|it| it.serial < own.serial)
            {
                // A receive that is older than this one, and still without a message, comes first.
                let waiting = context
                    .tags
                    .expected
                    .peek(older.tag)
                    .map(|token| token as usize);
                let taker = waiting
                    .filter(|&it| self.all[it].serial < serial)
                    .unwrap_or(key);
                if let Some(receive) = context.tags.expected.cancel(taker as u64) {
                    self.all[taker].buffer = Place::Here(receive.buffer);
                }
                let message = self.all[taker]
                    .pattern
                    .and_then(|pattern| self.dropped.take(pattern));
                if let Some(displaced) =
                    message.and_then(|message| self.claim(context, taker, message))
                {
                    self.dropped.insert(displaced);
                }
            }
        }
        while let Some(message) = self.dropped.take(ANY) {
            let fetch = if let Body::Fetch { fetch, .. } = message.body {
                Some(fetch)
            } else {
                None
            };
            context.match_tagged(message);
            if !self.take_matches(context) {
                fetch
                    .into_iter()
                    .for_each(|fetch| self.on_unclaimed(context, fetch));
            }
        }
    }

    pub(super) fn take_unreceived(&mut self) -> Option<Arrival> {
        self.unreceived.pop()
    }

    pub(super) fn take_wakers(&mut self) -> impl Iterator<Item = Waker> {
        self.to_wake.drain(..)
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = Waker> {
        self.all.iter().filter_map(|(_, entry)| entry.waker.clone())
    }
}

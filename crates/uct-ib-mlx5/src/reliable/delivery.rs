//! Telling the handler about completions, failures and turns.
//!
//! Each event is taken off its queue before its callback, so a panic consumes only that one.

use std::mem::ManuallyDrop;

use uct_api::transport::{Arbiter, Blocked, EVENTS, Finally, Turns, Waiters, likely};
use uct_api::{Cause, Completion, EpId, EpState, Error, Handler, Output};

use super::Transport;
use super::atomics::big_endian_value;
use super::ops::{Ending, Op};
use super::resources::Notice;

#[inline(never)]
pub(super) fn completions<T: Transport>(tx: &mut T, handler: &mut impl Handler) -> usize {
    // Those that are left, after a panic or by the bound, are for the next call.
    let tx = Finally(tx, |tx: &mut T| {
        let resources = tx.resources();
        resources.attention |= !resources.done.is_empty();
    });
    let mut count = 0;
    while count < EVENTS {
        let resources = tx.0.resources();
        let Some((record, op)) = resources.ops.free_first(&mut resources.done) else {
            break;
        };
        let op = Op {
            held: std::mem::take(&mut op.held),
            ..*op
        };
        count += 1;
        resources.reading -= op.read_len as usize;
        // Only what is given back needs dropping, so the other endings need not look.
        let held = ManuallyDrop::new(op.held);
        let mut result = op.failure.map_or(Ok(()), |cause| Err(Error::Failed(cause)));
        let output = match op.ending {
            // The commonest, ahead of the jump table.
            ending if likely(matches!(ending, Ending::Notify | Ending::Probe)) => {
                ManuallyDrop::into_inner(held).into_output()
            }
            Ending::Notify | Ending::Probe => Output::None,
            Ending::Copy => {
                if let Some(copies) = &mut resources.copies {
                    copies.imports[record as usize] = None;
                }
                ManuallyDrop::into_inner(held).into_output()
            }
            Ending::Fetch if result.is_ok() => {
                // SAFETY: the slot is in the arena, and its atomic is over.
                Output::Value(unsafe { resources.reply_slot(record as usize).read_volatile() })
            }
            Ending::FetchBig64 | Ending::FetchBig32 if result.is_ok() => {
                // SAFETY: as above.
                let slot = unsafe { resources.reply_slot(record as usize).read_volatile() };
                Output::Value(big_endian_value(slot, op.ending))
            }
            Ending::Fetch | Ending::FetchBig64 | Ending::FetchBig32 => Output::None,
            Ending::FreeSlot => {
                if let Some(slots) = &mut resources.slots {
                    slots.release(op.bounce);
                }
                continue;
            }
            Ending::Canceled => {
                result = Ok(());
                Output::None
            }
            Ending::LendBounce => {
                let start = resources.bounce.buffer(op.bounce);
                // SAFETY: the get is over, and its buffer is not free until the callback has ended.
                let bytes = unsafe { std::slice::from_raw_parts(start, op.read_len as usize) };
                let tx = Finally(&mut *tx.0, |tx: &mut T| {
                    tx.resources().bounce_ends.give_back(op.bounce)
                });
                let output = if result.is_ok() {
                    Output::Bytes(bytes)
                } else {
                    Output::None
                };
                handler.on_complete(tx.0, Completion::new(op.ep, op.token, result, output));
                continue;
            }
        };
        handler.on_complete(tx.0, Completion::new(op.ep, op.token, result, output));
    }
    count
}

/// [`completions`], whose callbacks must not take what has come back from those who wait for it.
#[cold]
pub(super) fn completions_among_starved<T: Transport>(
    tx: &mut T,
    handler: &mut impl Handler,
) -> usize {
    let served = Pending::give_turns(tx, handler);
    if tx.resources().done.is_empty() {
        return served;
    }
    // The bytes of gets come back only with their callbacks.
    let limit = tx.resources().max_reading;
    if limit != usize::MAX && tx.resources().arbiter.has_starved() {
        tx.resources().max_reading = 0;
    }
    let tx = Finally(tx, |tx: &mut T| {
        tx.resources().max_reading = limit;
        tx.resources().arbiter.release();
    });
    served + completions(tx.0, handler)
}

pub(super) fn notices<T: Transport>(tx: &mut T, handler: &mut impl Handler) -> usize {
    let mut count = 0;
    while count < EVENTS
        && let Some(notice) = tx.resources().notices.pop_front()
    {
        count += 1;
        match notice {
            Notice::Failed(ep, failure) if tx.state(ep).is_some() => {
                handler.on_error(tx, ep, *failure)
            }
            Notice::Failed(..) => {}
            Notice::Tag(ended) => ended.deliver(tx, handler),
            Notice::TurnLost(ep, token, cause) => {
                handler.on_turn_lost(tx, ep, token, Error::Failed(cause))
            }
        }
    }
    count
}

/// The pending queue of RC and DC.
pub(super) struct Pending;

impl<T: Transport> Turns<T> for Pending {
    fn arbiter(tx: &mut T) -> &mut Arbiter {
        &mut tx.resources().arbiter
    }

    fn waiters(tx: &mut T, index: u32) -> Option<(EpId, &mut Waiters, &mut Arbiter)> {
        let (ep, waiters, resources) = tx.waiters(index)?;
        Some((ep, waiters, &mut resources.arbiter))
    }

    fn ending(tx: &T, ep: EpId) -> Option<Cause> {
        match tx.state(ep) {
            Some(EpState::Failed(cause)) => Some(cause),
            Some(_) => None,
            None => Some(Cause::Closed),
        }
    }

    fn lose_first(tx: &mut T, ep: EpId, token: u64, cause: Cause) {
        let notices = &mut tx.resources().notices;
        let is_behind = |notice: &Notice| matches!(notice, Notice::TurnLost(its, ..) if *its == ep);
        let place = notices.iter().position(is_behind).unwrap_or(notices.len());
        notices.insert(place, Notice::TurnLost(ep, token, cause));
    }

    fn on_turn_end(tx: &mut T, ep: EpId, blocked: Option<Blocked>) {
        tx.on_turn_end(ep, blocked);
    }
}

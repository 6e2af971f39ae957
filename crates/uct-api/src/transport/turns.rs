//! Giving the handler the turns that an [`Arbiter`] decides on.

#![forbid(unsafe_code)]

use super::{Arbiter, Blocked, Finally, Waiters};
use crate::{Cause, EpId, Handler, Sender, Turn};

/// Events of one kind for one `progress` call. Callbacks can make more, so there must be a bound.
pub const EVENTS: usize = 64;

/// How to reach the pending queue of a sender `T`.
pub trait Turns<T: Sender> {
    /// The queue.
    fn arbiter(tx: &mut T) -> &mut Arbiter;

    /// The open endpoint at `index`, with its waiters.
    fn waiters(tx: &mut T, index: u32) -> Option<(EpId, &mut Waiters, &mut Arbiter)>;

    /// Why an endpoint has ended, if it has failed or is closed.
    fn ending(tx: &T, ep: EpId) -> Option<Cause>;

    /// Reports a waiter as lost, ahead of those that its endpoint lost during its turn.
    fn lose_first(tx: &mut T, ep: EpId, token: u64, cause: Cause);

    /// A turn of a working endpoint is over, with the reason if its waiter goes again.
    fn on_turn_end(_tx: &mut T, _ep: EpId, _blocked: Option<Blocked>) {}

    /// Returns how many waiters finished. Their endpoints go round again, up to the bound.
    fn give_turns(tx: &mut T, handler: &mut impl Handler) -> usize {
        let mut finished = 0;
        let mut tries = Self::arbiter(tx).runnable().min(EVENTS);
        while tries > 0
            && let Some(index) = Self::arbiter(tx).next_endpoint()
        {
            tries -= 1;
            let Some((ep, waiters, arbiter)) = Self::waiters(tx, index) else {
                continue;
            };
            let Some(token) = arbiter.begin_turn(waiters) else {
                continue;
            };
            (arbiter.turn, arbiter.blocked) = (Some(index), Blocked::Unknown);
            let unwinding = Finally(&mut *tx, |tx: &mut T| end_turn::<T, Self>(tx, ep, None));
            let again = handler.on_turn(unwinding.0, ep, token) == Turn::Again;
            std::mem::forget(unwinding);
            end_turn::<T, Self>(tx, ep, again.then_some(token));
            finished += usize::from(!again);
            tries += usize::from(!again && finished < EVENTS);
        }
        finished
    }
}

/// Puts the endpoint back in line, with the waiter that wants to go `again`.
fn end_turn<T: Sender, Q: Turns<T> + ?Sized>(tx: &mut T, ep: EpId, again: Option<u64>) {
    Q::arbiter(tx).turn = None;
    // The callback may have closed or failed the endpoint.
    if let Some(cause) = Q::ending(tx, ep) {
        if let Some(token) = again {
            Q::lose_first(tx, ep, token, cause);
        }
    } else if let Some((_, waiters, arbiter)) = Q::waiters(tx, ep.index()) {
        let blocked = arbiter.blocked;
        match again {
            Some(token) => arbiter.retry(ep.index(), waiters, token, blocked),
            None => arbiter.schedule(ep.index(), waiters),
        }
        Q::on_turn_end(tx, ep, again.map(|_| blocked));
    }
}

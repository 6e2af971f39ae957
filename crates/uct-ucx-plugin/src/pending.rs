//! UCT's pending requests.
//!
//! They stay with a failed endpoint until the caller purges them, whereas the library reports its
//! waiters as lost. So each endpoint lists its own, and holds one place in the library's queue.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::ptr::{NonNull, null_mut};

use uct::{Ep, EpId, Error, Sender, Turn};

use crate::abi::Request;
use crate::endpoint::Endpoint;
use crate::sender::Tx;
use crate::status::{Status, attempt, guard};

/// Requests linked through their private bytes. Each is valid until it is taken off.
#[derive(Default)]
pub struct Queue(Cell<Option<(NonNull<Request>, NonNull<Request>)>>);

impl Queue {
    /// # Safety
    /// The request is valid, and ours until it is taken off.
    unsafe fn push_back(&self, request: NonNull<Request>) {
        // SAFETY: the caller's promise, now and when the last one was added.
        unsafe {
            (*request.as_ptr()).next = null_mut();
            let first = self.0.get().map_or(request, |(first, last)| {
                (*last.as_ptr()).next = request.as_ptr();
                first
            });
            self.0.set(Some((first, request)));
        }
    }

    /// # Safety
    /// As for [`Queue::push_back`].
    unsafe fn push_front(&self, request: NonNull<Request>) {
        let (next, last) = self.0.get().unzip();
        // SAFETY: the caller's promise.
        unsafe { (*request.as_ptr()).next = next.map_or(null_mut(), NonNull::as_ptr) };
        self.0.set(Some((request, last.unwrap_or(request))));
    }

    fn pop(&self) -> Option<NonNull<Request>> {
        let (first, last) = self.0.get()?;
        // SAFETY: it is still listed.
        let next = NonNull::new(unsafe { (*first.as_ptr()).next });
        self.0.set(next.map(|next| (next, last)));
        Some(first)
    }
}

pub fn count_waiter(ep: &Endpoint, change: i32) {
    for traffic in [&ep.traffic, &ep.iface().traffic] {
        let waiters = &traffic.waiters;
        waiters.update(|count| count.saturating_add_signed(change));
    }
}

/// An endpoint that is not connected asks again when it is, and a failed one gets no more turns.
pub fn ask_for_turn(ep: &Endpoint, wait_turn: impl FnOnce(EpId) -> Result<(), Error>) {
    if ep.queue.0.get().is_some() && ep.traffic.waiters.get() == 0 && wait_turn(ep.id).is_ok() {
        count_waiter(ep, 1);
    }
}

pub fn stop_waiting(ep: &Endpoint, tx: &mut Tx) {
    tx.purge_waiters(ep.id, &mut |_| count_waiter(ep, -1));
}

/// Runs the endpoint's first request.
pub fn take_turn(ep: &Endpoint, tx: &mut impl Sender) -> Turn {
    count_waiter(ep, -1);
    let Some(request) = ep.queue.pop() else {
        return Turn::Done;
    };
    // SAFETY: the request is valid until its function returns `OK`.
    let run = || unsafe { ((*request.as_ptr()).function)(request.as_ptr()) };
    let status = ep.iface().lend(tx, run);
    if ep.iface().endpoints.get(ep.id).is_none() {
        return Turn::Done;
    }
    if status != Status::OK {
        // SAFETY: as above.
        unsafe { ep.queue.push_front(request) };
    }
    if status == Status::OK || status == Status::IN_PROGRESS {
        ask_for_turn(ep, |id| tx.ep(id)?.wait_turn(0));
        return Turn::Done;
    }
    count_waiter(ep, 1);
    Turn::Again
}

/// It never answers that there are resources after all: the request runs in the next progress call.
pub unsafe extern "C" fn add(ep: &Endpoint, request: NonNull<Request>, _flags: c_uint) -> Status {
    attempt(|| {
        ep.iface().enter(|tx| {
            // SAFETY: the caller hands the request over.
            unsafe { ep.queue.push_back(request) };
            ask_for_turn(ep, |id| tx.wait_turn(id));
            ep.iface().wakeup.stir();
        });
        Ok(())
    })
}

pub unsafe extern "C" fn purge(
    ep: &Endpoint,
    each: Option<unsafe extern "C" fn(NonNull<Request>, *mut c_void)>,
    argument: *mut c_void,
) {
    guard((), || {
        let requests = ep.iface().visit(|tx| {
            stop_waiting(ep, tx);
            Queue(ep.queue.0.take().into())
        });
        while let (Some(request), Some(each)) = (requests.pop(), each) {
            // SAFETY: the function and its argument are the caller's.
            unsafe { each(request, argument) };
        }
    });
}

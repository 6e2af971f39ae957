//! Flushes. UCT's answer at once whether all is done, and may be polled; the library's complete.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_uint;

use crate::endpoint::Endpoint;
use crate::interface::Interface;
use crate::operations::{Ending, Notice, Operation};
use crate::status::{Status, attempt};

/// What an endpoint or an interface has outstanding.
#[derive(Default)]
pub struct Traffic {
    /// Whether it has sent since its last flush began.
    sent: Cell<bool>,
    /// Whether that flush was not a remote one.
    only_acknowledged: Cell<bool>,
    canceled: Cell<bool>,
    flushes: Cell<u32>,
    /// Its places in the library's pending queue.
    pub waiters: Cell<u32>,
}

impl Traffic {
    fn is_idle(&self) -> bool {
        !self.sent.get() && !self.is_flushing() && self.waiters.get() == 0
    }

    fn is_flushing(&self) -> bool {
        self.flushes.get() != 0
    }

    fn begin_flush(&self) {
        self.sent.set(false);
        self.flushes.update(|count| count + 1);
    }

    pub fn end_flush(&self) {
        self.flushes.update(|count| count - 1);
    }
}

impl Endpoint {
    #[inline(always)]
    pub fn note_send_on(&self, iface: &Interface) {
        self.traffic.sent.set(true);
        iface.traffic.sent.set(true);
    }
}

pub extern "C" fn endpoint(ep: &Endpoint, flags: c_uint, notice: Notice) -> Status {
    const CANCEL: c_uint = 1;
    const REMOTE: c_uint = 1 << 1;
    let (iface, traffic) = (ep.iface(), &ep.traffic);
    let (cancels, is_remote) = (flags & CANCEL != 0, flags & REMOTE != 0);
    attempt(|| {
        iface.enter(|tx| {
            let goes_further = is_remote && traffic.only_acknowledged.get();
            if traffic.is_idle() && !goes_further {
                return Ok(());
            }
            let is_news = notice.is_some() || goes_further || cancels && !traffic.canceled.get();
            if is_news || !traffic.is_flushing() {
                let ending = Ending::Flush;
                let operation = Operation { ep, notice, ending };
                let post = |token| match cancels {
                    true => tx.cancel(ep.id, token),
                    false if is_remote => tx.flush_remote(ep.id, token),
                    false => tx.flush(ep.id, token),
                };
                iface.operations.borrow_mut().start(operation, post)?;
                iface.wakeup.stir();
                traffic.only_acknowledged.set(!is_remote);
                traffic.begin_flush();
                traffic.canceled.update(|before| before || cancels);
            }
            Err(Status::IN_PROGRESS)
        })
    })
}

/// Like UCX's own, it can only be polled.
pub extern "C" fn interface(iface: &Interface, _flags: c_uint, notice: Notice) -> Status {
    let traffic = &iface.traffic;
    attempt(|| {
        iface.enter(|tx| {
            if notice.is_some() {
                return Err(Status::UNSUPPORTED);
            }
            if traffic.is_idle() {
                return Ok(());
            }
            if traffic.sent.get() && !traffic.is_flushing() {
                let (ep, ending) = (std::ptr::null(), Ending::Flush);
                let mut operations = iface.operations.borrow_mut();
                let post = |token| tx.flush_interface(token);
                match operations.start(Operation { ep, notice, ending }, post) {
                    Ok(()) => traffic.begin_flush(),
                    Err(Status::NO_RESOURCE) => {}
                    Err(failure) => return Err(failure),
                }
                iface.wakeup.stir();
            }
            Err(Status::IN_PROGRESS)
        })
    })
}

//! The handler that turns the library's events into UCT's callbacks.

use std::rc::Rc;

use uct::{Completion, EpId, Error, Failure, Handler, Message, Output, Sender, Turn};

use crate::host::{Level, host, log};
use crate::interface::Interface;
use crate::operations::{self, Ending};
use crate::pending;
use crate::status::Status;

pub struct Callbacks<'a>(pub &'a Interface);

impl Handler for Callbacks<'_> {
    /// The callback is not offered the buffer, so it copies what it wants to keep.
    #[inline(always)]
    fn on_am(&mut self, tx: &mut impl Sender, message: Message<'_>) {
        let (handler, data) = (self.0.am_handler(message.id()), message.data());
        // SAFETY: the function and its argument were registered together.
        let call = || unsafe { (handler.function)(handler.argument, data.as_ptr(), data.len(), 0) };
        self.0.lend(tx, call);
    }

    fn on_complete(&mut self, tx: &mut impl Sender, done: Completion<'_>) {
        let Some(operation) = self.0.operations.borrow_mut().finish(done.token) else {
            return;
        };
        // SAFETY: the caller's pointers are valid until its operation ends, which is now. Destroying
        // an endpoint takes them, and itself, out of its operations.
        unsafe {
            match (operation.ending, done.output) {
                (Ending::Flush, _) => {
                    let ep = operation.ep.as_ref();
                    ep.map_or(&self.0.traffic, |ep| &ep.traffic).end_flush();
                }
                (Ending::Store32(to), Output::Value(value)) => to.write_unaligned(value as u32),
                (Ending::Store64(to), Output::Value(value)) => to.write_unaligned(value),
                (Ending::Unpack(unpack, argument), Output::Bytes(data)) => {
                    let call = || unpack(argument, data.as_ptr(), data.len());
                    self.0.lend(tx, call);
                }
                _ => {}
            }
            if let Some(completion) = operation.notice {
                let status = Status::of(done.result);
                self.0.lend(tx, || operations::complete(completion, status));
            }
        }
    }

    fn on_turn(&mut self, tx: &mut impl Sender, ep: EpId, _token: u64) -> Turn {
        let ep = self.0.endpoints.get(ep);
        ep.map_or(Turn::Done, |ep| pending::take_turn(&ep, tx))
    }

    fn on_turn_lost(&mut self, _tx: &mut impl Sender, ep: EpId, _token: u64, _error: Error) {
        if let Some(ep) = self.0.endpoints.get(ep) {
            pending::count_waiter(&ep, -1);
        }
    }

    /// UCT's users count on a failure that nobody handles to end the process, and would hang.
    fn on_error(&mut self, tx: &mut impl Sender, id: EpId, failure: Failure) {
        let Some(ep) = self.0.endpoints.get(id) else {
            return tx.close(id);
        };
        let (base, handle) = (self.0.base(), Rc::as_ptr(&ep).cast());
        // SAFETY: the interface and the endpoint are open.
        let call =
            || unsafe { (host().uct_iface_handle_ep_err)(base, handle, failure.cause.into()) };
        match self.0.lend(tx, call) {
            Status::OK => log(Level::Diagnostic, &failure),
            _ => log(Level::Fatal, &failure),
        }
    }
}

//! The handler that turns the library's events into UCT's callbacks.

use std::rc::Rc;

use uct::{Completion, EpId, Error, Failure, Handler, Message, Output, Sender, Turn};

use crate::handles::Interface;
use crate::operations::{self, OnComplete};
use crate::pending;
use crate::status::Status;
use crate::ucx::{Level, log, ucx};

pub struct Callbacks<'a>(pub &'a Interface);

impl Callbacks<'_> {
    fn end_flush(&self, ep: Option<EpId>, result: Result<(), Error>) {
        match ep.and_then(|id| self.0.endpoints.get(id)) {
            Some(ep) => ep.flush_state.end_flush(),
            None => self.0.flush_state.end_flush(),
        }
        // The flush of an interface fails for what a destroyed endpoint lost. In UCT, destroying an
        // endpoint gives up its operations, so that is no error of `uct_iface_flush`.
        if let (None, Err(error)) = (ep, result) {
            log(Level::Diagnostic, &error);
        }
    }
}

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
        // an endpoint takes them out of its operations.
        unsafe {
            match (operation.on_complete, done.output) {
                (OnComplete::Flush, _) => self.end_flush(operation.ep, done.result),
                (OnComplete::Store32(to), Output::Value(value)) => to.write_unaligned(value as u32),
                (OnComplete::Store64(to), Output::Value(value)) => to.write_unaligned(value),
                (OnComplete::Unpack(unpack, argument), Output::Bytes(data)) => {
                    let call = || unpack(argument, data.as_ptr(), data.len());
                    self.0.lend(tx, call);
                }
                _ => {}
            }
            if let Some(completion) = operation.completion {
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
            ep.count_waiters(-1);
        }
    }

    /// As in UCX, a failure that no error handler takes ends the process. The caller would hang otherwise.
    fn on_error(&mut self, tx: &mut impl Sender, id: EpId, failure: Failure) {
        let Some(ep) = self.0.endpoints.get(id) else {
            return tx.close(id);
        };
        let (base, handle) = (self.0.base(), Rc::as_ptr(&ep).cast());
        // SAFETY: the interface and the endpoint are open.
        let call =
            || unsafe { (ucx().uct_iface_handle_ep_err)(base, handle, failure.cause.into()) };
        match self.0.lend(tx, call) {
            Status::OK => log(Level::Diagnostic, &failure),
            _ => log(Level::Fatal, &failure),
        }
    }
}

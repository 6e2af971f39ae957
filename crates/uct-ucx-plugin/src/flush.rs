//! `uct_ep_flush` and `uct_iface_flush`.
//!
//! A UCT flush answers at once whether all is done, and callers poll it until it is. The library's
//! flush is posted once, and completes later. So the first call posts a flush and answers
//! `UCS_INPROGRESS`, later calls post another only if they ask for more, and the answer is `UCS_OK`
//! once no flush is in flight and nothing was sent since the last began.

#![forbid(unsafe_code)]

use std::ffi::c_uint;

use crate::abi::CompletionPtr;
use crate::errors::attempt;
use crate::flush_state::FlushFlags;
use crate::handles::{Endpoint, Interface};
use crate::operations::{OnComplete, Operation};
use crate::status::Status;

pub extern "C" fn endpoint(ep: &Endpoint, flags: c_uint, completion: CompletionPtr) -> Status {
    const CANCEL: c_uint = 1;
    const REMOTE: c_uint = 1 << 1;
    let (iface, flush_state, id) = (ep.iface(), &ep.flush_state, ep.id());
    let flags = FlushFlags {
        cancel: flags & CANCEL != 0,
        remote: flags & REMOTE != 0,
    };
    attempt(|| {
        iface.with_tx(|tx| {
            if flush_state.is_flushed(flags) {
                return Ok(());
            }
            if completion.is_some() || !flush_state.is_flushing_with(flags) {
                let operation = Operation {
                    ep: Some(id),
                    completion,
                    on_complete: OnComplete::Flush,
                };
                let post = |token| match flags.cancel {
                    true => tx.cancel(id, token),
                    false if flags.remote => tx.flush_remote(id, token),
                    false => tx.flush(id, token),
                };
                iface.operations.borrow_mut().start(operation, post)?;
                iface.wakeup.signal();
                flush_state.begin_flush(flags);
            }
            Err(Status::IN_PROGRESS)
        })
    })
}

/// Like UCX's own, it can only be polled, waits for pending requests, and leaves errors to the
/// endpoints' error handler.
pub extern "C" fn interface(
    iface: &Interface,
    _flags: c_uint,
    completion: CompletionPtr,
) -> Status {
    let (flush_state, flags) = (&iface.flush_state, FlushFlags::default());
    attempt(|| {
        iface.with_tx(|tx| {
            if completion.is_some() {
                return Err(Status::UNSUPPORTED);
            }
            if flush_state.is_flushed(flags) {
                return Ok(());
            }
            if flush_state.has_sent() && !flush_state.is_flushing() {
                let operation = Operation {
                    ep: None,
                    completion,
                    on_complete: OnComplete::Flush,
                };
                let post = |token| tx.flush_interface(token);
                match iface.operations.borrow_mut().start(operation, post) {
                    Ok(()) => flush_state.begin_flush(flags),
                    Err(Status::NO_RESOURCE) => {}
                    Err(failure) => return Err(failure),
                }
                iface.wakeup.signal();
            }
            Err(Status::IN_PROGRESS)
        })
    })
}

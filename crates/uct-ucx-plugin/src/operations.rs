//! Operations in flight, and what to do for their callers when they end.

use std::ffi::c_void;
use std::ptr::NonNull;

use slab::Slab;
use uct::EpId;

use crate::abi::{Completion, CompletionPtr, Unpack};
use crate::status::Status;

/// The token of an operation whose end nobody waits for.
pub const NO_TOKEN: u64 = u64::MAX;

/// What to do with the output of an operation, before its completion is called.
#[derive(Clone, Copy)]
pub enum OnComplete {
    Nothing,
    Flush,
    Store32(*mut u32),
    Store64(*mut u64),
    Unpack(Unpack, *mut c_void),
}

pub struct Operation {
    /// `None` for a flush of the interface, and once the endpoint is destroyed.
    pub ep: Option<EpId>,
    pub completion: CompletionPtr,
    pub on_complete: OnComplete,
}

/// An operation's token is its key here. The library bounds their number.
#[derive(Default)]
pub struct Operations(Slab<Operation>);

impl Operations {
    /// Keeps `operation` if `post` accepts its token.
    #[inline(always)]
    pub fn start(
        &mut self,
        operation: Operation,
        post: impl FnOnce(u64) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let entry = self.0.vacant_entry();
        post(entry.key() as u64)?;
        entry.insert(operation);
        Ok(())
    }

    #[inline]
    pub fn finish(&mut self, token: u64) -> Option<Operation> {
        self.0.try_remove(token as usize)
    }

    /// Detaches an endpoint's operations from their callers, so that nothing happens when they end.
    /// Returns their completions, and whether any was not a flush and so may use the caller's memory.
    pub fn abandon(&mut self, ep: EpId) -> (Vec<NonNull<Completion>>, bool) {
        let (mut completions, mut holds_memory) = (Vec::new(), false);
        let count = self.0.len();
        for (_, operation) in self.0.iter_mut().take(count) {
            if operation.ep == Some(ep) {
                completions.extend(operation.completion.take());
                holds_memory |= !matches!(operation.on_complete, OnComplete::Flush);
                (operation.ep, operation.on_complete) = (None, OnComplete::Nothing);
            }
        }
        (completions, holds_memory)
    }
}

/// Counts one operation off a completion, which keeps the first error.
///
/// # Safety
/// The completion is valid, and its function may call UCT.
#[inline]
pub unsafe fn complete(completion: NonNull<Completion>, status: Status) {
    let completion = completion.as_ptr();
    // SAFETY: the caller's promise.
    unsafe {
        if status != Status::OK && (*completion).status == Status::OK {
            (*completion).status = status;
        }
        (*completion).count -= 1;
        if (*completion).count == 0 {
            ((*completion).function)(completion);
        }
    }
}

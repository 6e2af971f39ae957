//! Storage for the worker's own copies, which is used again so that a steady state allocates nothing.

use super::buffer::{Buffer, try_vec};
use crate::error::Error;

/// Storage up to this size is kept, up to this count of each kind.
const MAX_SIZE: usize = 16 << 10;
const MAX_COUNT: usize = 256;
/// What a waiting message may take beyond its length, which its charge covers.
const SLACK: usize = 32;

#[derive(Default)]
pub(crate) struct Spares {
    outgoing: Vec<Buffer>,
    incoming: Vec<Vec<u8>>,
}

impl Spares {
    /// A copy of `parts`, which have `len` bytes, for an operation that has to queue.
    pub(crate) fn copy(&mut self, parts: &[&[u8]], len: usize) -> Result<Buffer, Error> {
        let spare = self.outgoing.pop_if(|_| len <= MAX_SIZE);
        let Some(mut spare) = spare.filter(|it| (len..=4 * len + 64).contains(&it.capacity()))
        else {
            let mut bytes = try_vec(len)?;
            parts.iter().for_each(|part| bytes.extend_from_slice(part));
            return Ok(bytes.into());
        };
        spare.set_len(len)?;
        gather(parts, &mut spare);
        Ok(spare)
    }

    pub(crate) fn keep_copy(&mut self, mut copy: Buffer) {
        if copy.capacity() <= MAX_SIZE && self.outgoing.len() < MAX_COUNT {
            copy.forget_copies();
            self.outgoing.push(copy);
        }
    }

    /// Empty storage for a message of `len` bytes that has to wait.
    pub(crate) fn storage(&mut self, len: usize) -> Vec<u8> {
        let spare = self.incoming.pop();
        let suitable = spare.filter(|it| (len..=len + SLACK).contains(&it.capacity()));
        suitable.unwrap_or_else(|| Vec::with_capacity(len))
    }

    pub(crate) fn keep_storage(&mut self, mut bytes: Vec<u8>) {
        if bytes.capacity() <= MAX_SIZE && self.incoming.len() < MAX_COUNT {
            bytes.clear();
            self.incoming.push(bytes);
        }
    }
}

/// Copies `parts` one after another to the start of `to`, which has room for them.
pub(crate) fn gather(parts: &[&[u8]], mut to: &mut [u8]) {
    for part in parts {
        let (start, rest) = to.split_at_mut(part.len());
        start.copy_from_slice(part);
        to = rest;
    }
}

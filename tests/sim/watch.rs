//! Buffers that the library has given back, and that the adapter must never touch again.
//!
//! Each is filled with poison, and checked when it is next needed. A late write changes the poison,
//! and a late read sends it, which the receiver finds corrupt.

use std::collections::VecDeque;

use uct::Buf;

use crate::target::SLOT;

static POISON: [u8; SLOT] = [0xdb; SLOT];

/// Poisoned buffers of [`SLOT`] bytes. The first is the next to be used.
#[derive(Default)]
pub struct Watch(VecDeque<Buf>);

pub fn assert_unwritten(buf: &Buf) {
    assert!(
        **buf == POISON,
        "the adapter wrote to a buffer that was not its own"
    );
}

impl Watch {
    /// Watches `buf` until all the others have been taken.
    pub fn put(&mut self, mut buf: Buf) {
        buf.set_len(SLOT).unwrap();
        buf.copy_from_slice(&POISON);
        self.0.push_back(buf);
    }

    pub fn take(&mut self) -> Option<Buf> {
        self.0.pop_front().inspect(assert_unwritten)
    }

    /// Watches the buffer of a completion, and leaves a copy in its place. That of a failed
    /// operation is the one in danger, so it stays longer.
    pub fn exchange(&mut self, buf: &mut Buf, has_failed: bool) {
        let mut copy = self.take().unwrap();
        copy.set_len(buf.len()).unwrap();
        copy.copy_from_slice(buf);
        self.put(std::mem::replace(buf, copy));
        self.0.rotate_right(usize::from(!has_failed));
    }

    pub fn check(&self) {
        self.0.iter().for_each(assert_unwritten);
    }
}

//! Buffers that move into zero-copy operations.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::region::Region;
use crate::{Error, Span};

/// Owned, registered bytes that no peer can reach. A zero-copy operation takes the buffer, and its
/// completion gives it back.
pub struct Buf(Box<Piece>);

struct Piece {
    span: Span,
    capacity: usize,
    _region: Arc<Region>,
}

impl Buf {
    /// The caller gives each range of a region to one buffer only.
    pub(super) fn new(region: Arc<Region>, offset: usize, len: usize) -> Buf {
        let whole = region.registration.whole();
        let span = Span {
            addr: whole.addr + offset,
            len,
            ..whole
        };
        Buf(Box::new(Piece {
            span,
            capacity: len,
            _region: region,
        }))
    }

    /// The length that it was allocated with.
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// Sets how many bytes, from the start, the buffer shows and an operation transfers.
    /// The bytes beyond keep their values.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), Error> {
        Error::check_range(0, len, self.0.capacity)?;
        self.0.span.len = len;
        Ok(())
    }

    /// Makes it read-only, so that many operations can send it at once.
    pub fn share(self) -> SharedBuf {
        SharedBuf(Arc::new(self))
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped, initialised and this buffer's alone, and the adapter writes
        // it only while an operation owns the buffer.
        unsafe { std::slice::from_raw_parts(self.0.span.as_ptr(), self.0.span.len) }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `&mut self` is unique.
        unsafe { std::slice::from_raw_parts_mut(self.0.span.as_ptr(), self.0.span.len) }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buf").field("len", &self.len()).finish()
    }
}

/// A read-only [`Buf`] whose clones can be sent to many peers at once. An operation drops its
/// clone when it completes.
#[derive(Clone, Debug)]
pub struct SharedBuf(Arc<Buf>);

impl SharedBuf {
    /// The buffer, writable again, if this is the last clone.
    pub fn try_unshare(self) -> Result<Buf, SharedBuf> {
        Arc::try_unwrap(self.0).map_err(SharedBuf)
    }
}

impl Deref for SharedBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// What a zero-copy send can take: a [`Buf`] or a [`SharedBuf`].
pub trait Source: Lend + sealed::Sealed {}

impl Source for Buf {}
impl Source for SharedBuf {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::Buf {}
    impl Sealed for super::SharedBuf {}
}

/// How a transport takes a [`Source`].
pub trait Lend {
    /// The bytes, which stay registered and in place while the source, or what it becomes, lives.
    #[doc(hidden)]
    fn span(&self) -> Span;
    /// The source as an operation stores it.
    #[doc(hidden)]
    fn hold(self) -> Held;
}

/// The memory that an operation keeps alive.
#[derive(Debug, Default)]
pub enum Held {
    /// None: the data was copied, or the caller answers for it.
    #[default]
    Nothing,
    /// A buffer to give back.
    Buf(Buf),
    /// A clone to drop.
    Shared(SharedBuf),
}

impl Held {
    /// What the operation's completion gives back.
    #[inline(always)]
    pub fn into_output(self) -> crate::Output<'static> {
        match self {
            Held::Buf(buf) => crate::Output::Buf(buf),
            Held::Nothing | Held::Shared(_) => crate::Output::None,
        }
    }
}

impl Lend for Buf {
    #[inline(always)]
    fn span(&self) -> Span {
        self.0.span
    }

    #[inline(always)]
    fn hold(self) -> Held {
        Held::Buf(self)
    }
}

impl Lend for SharedBuf {
    #[inline(always)]
    fn span(&self) -> Span {
        self.0.span()
    }

    #[inline(always)]
    fn hold(self) -> Held {
        Held::Shared(self)
    }
}

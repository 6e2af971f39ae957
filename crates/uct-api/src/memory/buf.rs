//! Buffers that move into zero-copy operations.

use std::fmt;
use std::ops::{Bound, Deref, DerefMut, RangeBounds};
use std::sync::Arc;

use super::region::Region;
use super::span::Span;
use crate::Error;

/// Owned, registered bytes that no peer can reach. A zero-copy operation takes the buffer, and its
/// completion gives it back.
///
/// To transfer a part of it with no copy, [split](Buf::split_off) that part off, and
/// [join](Buf::unsplit) the two when it has come back:
///
/// ```
/// # fn parts(domain: &uct_api::Domain) -> Result<(), Box<dyn std::error::Error>> {
/// let mut header = domain.alloc(4096)?;
/// let payload = header.split_off(64)?;
/// // Give `payload` to `get_zcopy`, and take it from the completion.
/// header.unsplit(payload).expect("they were split from each other");
/// assert_eq!(header.len(), 4096);
/// # Ok(()) }
/// ```
pub struct Buf(Box<BufInner>);

/// The `capacity` bytes from the start of `span` lie in `region`, and belong to no other buffer.
struct BufInner {
    span: Span,
    capacity: usize,
    region: Arc<Region>,
}

impl Buf {
    /// The caller gives each range of a region to one buffer only.
    pub(super) fn new(region: Arc<Region>, offset: usize, len: usize) -> Result<Buf, Error> {
        Ok(Buf(Box::new(BufInner {
            span: region.registration().span(offset, len)?,
            capacity: len,
            region,
        })))
    }

    /// The bytes that it owns: the length that it was allocated with, unless it has been split.
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// Sets how many bytes, from the start, the buffer shows and an operation transfers.
    /// The bytes beyond keep their values.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), Error> {
        Error::check_range(0, len, self.0.capacity)?;
        self.0.span = self.0.span.with_len(len);
        Ok(())
    }

    /// Keeps the bytes before `at`, which may be up to the capacity, and returns the rest as a
    /// buffer of its own. Each shows its part of what was shown before.
    ///
    /// Nothing is copied or registered, but the new handle is allocated. The memory is freed with
    /// the last part.
    pub fn split_off(&mut self, at: usize) -> Result<Buf, Error> {
        let BufInner {
            span,
            capacity,
            region,
        } = &mut *self.0;
        let rest = span
            .with_len(*capacity)
            .slice(at, capacity.saturating_sub(at))?;
        let tail = BufInner {
            span: rest.with_len(span.len().saturating_sub(at)),
            capacity: rest.len(),
            region: Arc::clone(region),
        };
        (*span, *capacity) = (span.with_len(span.len().min(at)), at);
        Ok(Buf(Box::new(tail)))
    }

    /// As [`split_off`](Self::split_off), but it returns the bytes before `at` and keeps the rest.
    pub fn split_to(&mut self, at: usize) -> Result<Buf, Error> {
        let tail = self.split_off(at)?;
        Ok(std::mem::replace(self, tail))
    }

    /// Takes back `tail`, if that starts where this buffer's capacity ends, in the same allocation.
    /// The buffer then shows everything up to the last byte that either showed. Any other buffer is
    /// returned unchanged.
    pub fn unsplit(&mut self, tail: Buf) -> Result<(), Buf> {
        let BufInner {
            span,
            capacity,
            region,
        } = &mut *self.0;
        let end = span.as_ptr().wrapping_add(*capacity);
        if !Arc::ptr_eq(region, &tail.0.region) || end != tail.0.span.as_ptr() {
            return Err(tail);
        }
        if !tail.is_empty() {
            *span = span.with_len(*capacity + tail.len());
        }
        *capacity += tail.capacity();
        Ok(())
    }

    /// Makes it read-only, so that many operations can send it, or parts of it, at once.
    pub fn share(self) -> SharedBuf {
        SharedBuf::new(self.0.span, Backing::Whole(self))
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped, initialised and this buffer's alone, and the adapter writes
        // it only while an operation owns the buffer.
        unsafe { std::slice::from_raw_parts(self.0.span.as_ptr(), self.0.span.len()) }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `&mut self` is unique.
        unsafe { std::slice::from_raw_parts_mut(self.0.span.as_ptr(), self.0.span.len()) }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buf").field("len", &self.len()).finish()
    }
}

/// A read-only [`Buf`] whose clones can be sent to many peers at once. An operation drops its
/// clone when it completes.
#[derive(Clone)]
pub struct SharedBuf(Arc<SharedBufInner>);

/// `span` lies within what `backing` shows.
struct SharedBufInner {
    span: Span,
    backing: Backing,
}

enum Backing {
    Whole(Buf),
    /// Always the [`Whole`](Backing::Whole), so that slices of slices form no chain.
    SliceOf(SharedBuf),
}

impl SharedBuf {
    fn new(span: Span, backing: Backing) -> SharedBuf {
        SharedBuf(Arc::new(SharedBufInner { span, backing }))
    }

    /// A part of its bytes, which can be sent like any other `SharedBuf`, and keeps the whole alive.
    /// Nothing is copied or registered, but the new handle is allocated; cloning it is free of that.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<SharedBuf, Error> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len().max(start),
        };
        // A range that runs backwards is one that ends before its start, and so out of bounds.
        Error::check_range(start, 0, end)?;
        let span = self.0.span.slice(start, end - start)?;
        let whole = match &self.0.backing {
            Backing::Whole(_) => self,
            Backing::SliceOf(whole) => whole,
        };
        Ok(SharedBuf::new(span, Backing::SliceOf(whole.clone())))
    }

    /// The whole buffer, writable again, if no other clone or slice of it is left.
    pub fn try_unshare(self) -> Result<Buf, SharedBuf> {
        let SharedBufInner { span, backing } = Arc::try_unwrap(self.0).map_err(SharedBuf)?;
        match backing {
            Backing::Whole(buf) => Ok(buf),
            Backing::SliceOf(whole) => whole
                .try_unshare()
                .map_err(|whole| SharedBuf::new(span, Backing::SliceOf(whole))),
        }
    }
}

impl Deref for SharedBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in a buffer that this keeps alive, and that nothing can write
        // while it is shared.
        unsafe { std::slice::from_raw_parts(self.0.span.as_ptr(), self.0.span.len()) }
    }
}

impl fmt::Debug for SharedBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuf")
            .field("len", &self.len())
            .finish()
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
        self.0.span
    }

    #[inline(always)]
    fn hold(self) -> Held {
        Held::Shared(self)
    }
}

//! Why an operation was refused or did not succeed.

use std::fmt;

use crate::{Cause, EpId};

/// Why an operation was refused, or why it completed without success.
///
/// A refused operation has sent nothing and will not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Routine back-pressure.
    #[error("no send resources at the moment; call progress() and retry, or use wait_turn()")]
    NoResource,
    /// A length or a count is past a limit in [`Capabilities`](crate::Capabilities).
    #[error("{limit} is {len}, and the limit is {max}; {}", limit.remedy())]
    TooLong {
        /// Which limit.
        limit: Limit,
        /// What was asked for.
        len: usize,
        /// The most that is allowed.
        max: usize,
    },
    /// A get into device memory so short that its reply could arrive in the completion.
    #[error(
        "a get of {len} bytes into device memory is below the minimum of {min}, because the CPU \
         would have to copy the reply; use get_bcopy, or set inline_reply to 0"
    )]
    TooShort {
        /// What was asked for.
        len: usize,
        /// The least that is allowed.
        min: usize,
    },
    /// The target of an atomic operation is not aligned to its size.
    #[error("atomic target {addr:#x} is not a multiple of {size}; align the remote address")]
    Misaligned {
        /// The remote address.
        addr: u64,
        /// The size of the operand.
        size: usize,
    },
    /// A range does not lie inside the buffer, window or registration.
    #[error("{len} bytes at offset {offset} do not fit in {size} bytes; use a range inside them")]
    OutOfBounds {
        /// Where the range starts.
        offset: usize,
        /// The length of the range.
        len: usize,
        /// The size of the memory.
        size: usize,
    },
    /// The memory belongs to another domain than the interface.
    #[error("the memory is registered with another device; get it from this interface's domain()")]
    ForeignMemory,
    /// The transport or the device does not offer the named operation.
    #[error("this interface does not offer {0}; check capabilities(), or use another transport")]
    Unsupported(&'static str),
    /// The id names no open endpoint of this interface.
    #[error("endpoint {0} is closed or belongs to another interface; create a new one")]
    UnknownEndpoint(EpId),
    /// The endpoint has not been connected.
    #[error("the endpoint is not connected; call connect_ep() with the peer's addresses first")]
    NotConnected,
    /// The pending queue is full.
    #[error("{max} operations already wait for a turn; call progress(), or raise max_waiters")]
    TooManyWaiters {
        /// The bound of the queue.
        max: usize,
    },
    /// A tagged receive or a rendezvous was canceled in time.
    #[error("the operation was canceled")]
    Canceled,
    /// A message took a tagged receive, but its data did not arrive.
    #[error(
        "a message took the receive, but was longer than the buffer or its sender failed; post \
         a buffer for the longest message that can match"
    )]
    Incomplete,
    /// The endpoint can carry nothing more. An operation that completes with this error may or
    /// may not have taken effect at the peer.
    #[error("{0}")]
    Failed(Cause),
}

impl Error {
    /// Checks a length or a count against its limit, as the transports do. Past `max` the error is
    /// [`Error::TooLong`].
    #[inline(always)]
    pub fn check_limit(limit: Limit, len: usize, max: usize) -> Result<(), Error> {
        if len <= max {
            Ok(())
        } else {
            Err(Error::TooLong { limit, len, max })
        }
    }

    pub(crate) fn check_range(offset: usize, len: usize, size: usize) -> Result<(), Error> {
        match offset.checked_add(len) {
            Some(end) if end <= size => Ok(()),
            _ => Err(Error::OutOfBounds { offset, len, size }),
        }
    }
}

/// The limit that an [`Error::TooLong`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// Bytes in a short active message.
    AmShort,
    /// Bytes packed by `am_bcopy`.
    AmBcopy,
    /// Header and payload bytes of `am_zcopy`.
    AmZcopy,
    /// Header bytes of `am_zcopy`.
    AmHeader,
    /// Bytes in `put_short`.
    PutShort,
    /// Bytes packed by `put_bcopy`.
    PutBcopy,
    /// Bytes in `put_zcopy`.
    PutZcopy,
    /// Bytes in `get_bcopy`.
    GetBcopy,
    /// Bytes in `get_zcopy`.
    GetZcopy,
    /// Bytes in `dma_put` or `dma_get`.
    Dma,
    /// Spans in one operation.
    Spans,
    /// Bytes in `tag_eager_short`.
    TagShort,
    /// Bytes in `tag_eager_bcopy` or `tag_eager_zcopy`.
    TagEager,
    /// Header bytes of a rendezvous, or of a request for one.
    RendezvousHeader,
    /// Bytes in a rendezvous or a tagged receive.
    Rendezvous,
}

impl Limit {
    fn remedy(self) -> &'static str {
        match self {
            Limit::AmShort => "use am_bcopy or am_zcopy",
            Limit::AmBcopy | Limit::AmZcopy => "split the message, or use put or get",
            Limit::AmHeader => "move the rest into the payload",
            Limit::PutShort => "use put_bcopy or put_zcopy",
            Limit::PutBcopy => "use put_zcopy",
            Limit::GetBcopy => "use get_zcopy",
            Limit::TagShort => "use tag_eager_bcopy or tag_eager_zcopy",
            Limit::TagEager => "use tag_rendezvous",
            Limit::RendezvousHeader => "shorten the header",
            Limit::Rendezvous => "split the message",
            Limit::PutZcopy | Limit::GetZcopy | Limit::Dma | Limit::Spans => "split the operation",
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Limit::AmShort => "the length of am_short",
            Limit::AmBcopy => "the length of am_bcopy",
            Limit::AmZcopy => "the length of am_zcopy",
            Limit::AmHeader => "the header length of am_zcopy",
            Limit::PutShort => "the length of put_short",
            Limit::PutBcopy => "the length of put_bcopy",
            Limit::PutZcopy => "the length of put_zcopy",
            Limit::GetBcopy => "the length of get_bcopy",
            Limit::GetZcopy => "the length of get_zcopy",
            Limit::Dma => "the length of a DMA copy",
            Limit::Spans => "the number of spans",
            Limit::TagShort => "the length of tag_eager_short",
            Limit::TagEager => "the length of an eager tagged message",
            Limit::RendezvousHeader => "the header length of a rendezvous",
            Limit::Rendezvous => "the length of a rendezvous or a tagged receive",
        })
    }
}

//! Tag matching in the adapter: what its callbacks are given.

use crate::{Buf, Error, Remote};

/// Names a posted receive, for [`Sender::cancel_tag_recv`](crate::Sender::cancel_tag_recv).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReceiveId(pub(crate) u64);

/// Names a rendezvous, for [`Sender::cancel_rendezvous`](crate::Sender::cancel_rendezvous).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RendezvousId(pub(crate) u32);

/// A posted receive that has ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Receive {
    /// The token that it was posted with.
    pub token: u64,
    /// Its buffer, with the length that it had, unless it was posted as a raw span.
    pub buf: Option<Buf>,
}

/// The message that a receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Matched {
    /// The sender's tag.
    pub tag: u64,
    /// The sender's immediate, or 0.
    pub immediate: u64,
    /// The bytes at the start of the buffer that it filled.
    pub len: usize,
    /// Whether they are the header of a
    /// [`tag_rendezvous_request`](crate::Ep::tag_rendezvous_request), and not data.
    pub is_request: bool,
}

/// How a posted receive ended: [`Error::Canceled`] and [`Error::Incomplete`] are the usual errors.
pub type MatchResult = Result<Matched, Error>;

/// A tagged message that the adapter matched with no receive.
#[derive(Debug)]
#[non_exhaustive]
pub struct Unexpected<'a> {
    /// The sender's tag.
    pub tag: u64,
    /// What it sent.
    pub content: Content<'a>,
    /// The receive that the message belongs to, if one was posted too late for the adapter to see.
    /// It ends here, with its buffer unwritten: deliver the message to it.
    pub late: Option<Receive>,
}

/// What an [`Unexpected`] message carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content<'a> {
    /// One of the `tag_eager` calls.
    Eager {
        /// The message.
        data: &'a [u8],
        /// The sender's immediate, or 0.
        immediate: u64,
    },
    /// With multi-packet receive, the first packet of an eager message that has more. They come to
    /// [`on_unexpected_part`](crate::Handler::on_unexpected_part), unless the sender fails.
    Start {
        /// The start of the message.
        data: &'a [u8],
        /// What to keep until its end.
        message: Unfinished,
    },
    /// A [`tag_rendezvous`](crate::Ep::tag_rendezvous). Get the data yourself, and then tell the
    /// sender to cancel it.
    Rendezvous {
        /// The sender's header.
        header: &'a [u8],
        /// Where the data is.
        from: Remote,
        /// Its length.
        len: usize,
    },
    /// A [`tag_rendezvous_request`](crate::Ep::tag_rendezvous_request).
    Request {
        /// The sender's header.
        header: &'a [u8],
    },
}

/// A sender, which has one [`Unfinished`] message at a time: if it starts another, the first was
/// given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SenderId(pub(crate) u64);

/// An unexpected message whose other packets are still to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfinished {
    /// What its [`Part`]s will name.
    pub source: SenderId,
    pub(crate) high_half: u32,
}

impl Unfinished {
    /// The sender's immediate, or 0. Half of it travels in the last packet.
    pub fn immediate(&self, End(low_half): End) -> u64 {
        low_half.map_or(0, |low| u64::from(self.high_half) << 32 | u64::from(low))
    }
}

/// A later packet of an [`Unfinished`] message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part<'a> {
    /// Whose message it continues.
    pub source: SenderId,
    /// The next bytes.
    pub data: &'a [u8],
    /// Set in the last.
    pub end: Option<End>,
}

/// The end of a message, for [`Unfinished::immediate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End(pub(crate) Option<u32>);

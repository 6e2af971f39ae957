//! The callbacks of [`Iface::progress`](crate::Iface::progress).

use crate::{Buf, EpId, Error, Failure, MatchResult, Message, Receive, Sender, Unexpected};

/// Receives what happens on an interface. Every callback may send through `tx`.
///
/// `()` is a handler that ignores everything.
pub trait Handler {
    /// An active message has arrived. By default it is dropped.
    fn on_am(&mut self, _tx: &mut impl Sender, _message: Message<'_>) {}

    /// An operation that took a token has ended. By default its buffer is freed.
    fn on_complete(&mut self, _tx: &mut impl Sender, _done: Completion<'_>) {}

    /// It is the turn of a token given to [`Ep::wait_turn`](crate::Ep::wait_turn). By default it
    /// ends there, with a warning in the log.
    fn on_turn(&mut self, _tx: &mut impl Sender, ep: EpId, token: u64) -> Turn {
        uct_support::log::warn!(%ep, token, "a waiter's turn came, and the handler has no on_turn");
        Turn::Done
    }

    /// A waiter will get no turn, because its endpoint has failed or was closed. By default this
    /// is reported as a completion with that error.
    fn on_turn_lost(&mut self, tx: &mut impl Sender, ep: EpId, token: u64, error: Error) {
        self.on_complete(
            tx,
            Completion::new(Some(ep), token, Err(error), Output::None),
        );
    }

    /// A message has taken the receive with this token, which can no longer be canceled. These
    /// calls and [`on_unexpected`](Handler::on_unexpected) come in each sender's order.
    fn on_tag_consumed(&mut self, _tx: &mut impl Sender, _token: u64) {}

    /// A receive posted with [`Sender::tag_recv`] has ended. By default its buffer is freed.
    fn on_tag_recv(&mut self, _tx: &mut impl Sender, _receive: Receive, _result: MatchResult) {}

    /// A tagged message has matched nothing in the adapter. By default it is dropped.
    fn on_unexpected(&mut self, _tx: &mut impl Sender, _message: Unexpected<'_>) {}

    /// The next packet of a message that began as [`Content::Start`](crate::Content::Start).
    fn on_unexpected_part(&mut self, _tx: &mut impl Sender, _part: crate::Part<'_>) {}

    /// An open endpoint has failed. This is called once for it; close it when convenient.
    fn on_error(&mut self, _tx: &mut impl Sender, ep: EpId, failure: Failure) {
        uct_support::log::warn!(%ep, %failure, "endpoint failed");
    }
}

impl Handler for () {}

/// The answer of [`Handler::on_turn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// The waiter leaves the queue.
    Done,
    /// It stays first in its endpoint's queue, usually after [`Error::NoResource`].
    Again,
}

/// The end of an operation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion<'a> {
    /// The endpoint, which may be closed by now. `None` for [`Sender::flush_all`].
    pub ep: Option<EpId>,
    /// The token that the operation was given.
    pub token: u64,
    /// Whether it succeeded.
    pub result: Result<(), Error>,
    /// What it gives back.
    pub output: Output<'a>,
}

impl<'a> Completion<'a> {
    /// A completion from its parts.
    #[doc(hidden)]
    #[inline(always)]
    pub fn new(
        ep: Option<EpId>,
        token: u64,
        result: Result<(), Error>,
        output: Output<'a>,
    ) -> Completion<'a> {
        Completion {
            ep,
            token,
            result,
            output,
        }
    }
}

/// What a completed operation gives back.
#[derive(Debug)]
#[non_exhaustive]
pub enum Output<'a> {
    /// Nothing.
    None,
    /// The buffer of a zero-copy operation, whether or not it succeeded.
    Buf(Buf),
    /// The bytes of a successful `get_bcopy`.
    Bytes(&'a [u8]),
    /// The word that a successful `fetch_atomic` found, zero-extended.
    Value(u64),
}

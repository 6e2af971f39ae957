//! A [`Handler`] made of closures.
//!
//! A callback's `tx` is generic, and a closure cannot be. So a closure that answers gets a
//! [`Reply`], which reaches `tx` through one indirect call.

use std::fmt;

use uct_support::log::warn;

use crate::{
    AmId, Completion, EpId, Error, Failure, Handler, Iface, LostMessage, MatchResult, Message,
    PendingMessages, Receive, Sender, Turn,
};

/// A [`Handler`] made of closures, each of which is optional.
///
/// A failure that no closure takes is not ignored: [`progress`](FnHandler::progress) returns it as
/// an error. For tagged messages, waiters of your own or other operations from a callback,
/// implement [`Handler`] instead.
///
/// ```
/// # #[cfg(feature = "emu")] {
/// use uct::{AmId, Ep, FnHandler, PendingMessages, Sender};
///
/// const ID: AmId = AmId::new(0).unwrap();
/// let (mut a, mut b) = (uct::open("emu", "rc_mlx5")?, uct::open("emu", "rc_mlx5")?);
/// let (to_b, to_a) = uct::pair(&mut a, &mut b)?;
///
/// let pending = PendingMessages::new(100);
/// let mut echo = FnHandler::new()
///     .on_request(&pending, |reply, message| reply.send(to_a, ID, message.data()));
///
/// a.ep(to_b)?.am_short(ID, b"hello")?;
/// let mut answer = Vec::new();
/// while answer.is_empty() {
///     echo.progress(&mut b)?;
///     FnHandler::new().on_am(|message| answer.extend_from_slice(message.data())).progress(&mut a)?;
/// }
/// assert_eq!(answer, b"hello");
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct FnHandler<
    'a,
    A = fn(&mut Reply<'_>, Message<'_>) -> Result<(), Error>,
    C = fn(Completion<'_>),
    E = fn(HandlerError),
> {
    on_am: A,
    on_complete: Option<C>,
    on_error: Option<E>,
    pending: Option<&'a PendingMessages>,
    /// What [`FnHandler::check`] will return.
    unhandled: Option<HandlerError>,
}

/// A failure that a [`FnHandler`] has met.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HandlerError {
    /// An endpoint has failed.
    #[error("endpoint {ep} failed: {failure}")]
    Endpoint {
        /// The endpoint. Close it when convenient.
        ep: EpId,
        /// The report.
        failure: Failure,
    },
    /// An operation ended with an error, and there is no closure for completions.
    #[error("the operation with token {token} failed: {error}")]
    Operation {
        /// The operation's token.
        token: u64,
        /// Its error.
        error: Error,
    },
    /// The closure of [`FnHandler::on_request`] returned an error.
    #[error("a request was not answered: {0}")]
    Request(Error),
    /// A waiter had its turn, and this handler had nothing to send for it.
    #[error(
        "token {token:#x} on endpoint {ep} missed its turn; give its PendingMessages to \
         FnHandler::pending(), or implement Handler::on_turn"
    )]
    Turn {
        /// The endpoint.
        ep: EpId,
        /// The waiter's token.
        token: u64,
    },
    /// A message that waited for its turn was never sent.
    #[error(transparent)]
    Lost(LostMessage),
}

/// Lets the closure of [`FnHandler::on_request`] send.
pub struct Reply<'a> {
    send: &'a mut SendFn<'a>,
}

type SendFn<'a> = dyn FnMut(EpId, AmId, &[u8]) -> Result<(), Error> + 'a;

impl Reply<'_> {
    /// [`PendingMessages::send`], on the interface that the request came to.
    pub fn send(&mut self, ep: EpId, id: AmId, payload: &[u8]) -> Result<(), Error> {
        (self.send)(ep, id, payload)
    }
}

impl fmt::Debug for Reply<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}

impl FnHandler<'_> {
    /// A handler that drops messages, and frees the buffers of completions.
    pub fn new() -> Self {
        FnHandler {
            on_am: |_, _| Ok(()),
            on_complete: None,
            on_error: None,
            pending: None,
            unhandled: None,
        }
    }
}

impl Default for FnHandler<'_> {
    fn default() -> Self {
        FnHandler::new()
    }
}

impl<'a, A, C, E> FnHandler<'a, A, C, E>
where
    A: FnMut(&mut Reply<'_>, Message<'_>) -> Result<(), Error>,
    C: FnMut(Completion<'_>),
    E: FnMut(HandlerError),
{
    /// Gives each active message to `on_am`.
    pub fn on_am(
        self,
        mut on_am: impl FnMut(Message<'_>),
    ) -> FnHandler<'a, impl FnMut(&mut Reply<'_>, Message<'_>) -> Result<(), Error>, C, E> {
        self.replace_on_am(move |_, message| {
            on_am(message);
            Ok(())
        })
    }

    /// In place of [`on_am`](FnHandler::on_am), for a closure that answers. A callback cannot wait
    /// for send resources, so an answer that is refused waits in `pending`.
    pub fn on_request<F>(self, pending: &'a PendingMessages, on_am: F) -> FnHandler<'a, F, C, E>
    where
        F: FnMut(&mut Reply<'_>, Message<'_>) -> Result<(), Error>,
    {
        self.pending(pending).replace_on_am(on_am)
    }

    /// Gives each completion to `on_complete`, whether or not its operation succeeded.
    pub fn on_complete<F: FnMut(Completion<'_>)>(self, on_complete: F) -> FnHandler<'a, A, F, E> {
        FnHandler {
            on_am: self.on_am,
            on_complete: Some(on_complete),
            on_error: self.on_error,
            pending: self.pending,
            unhandled: self.unhandled,
        }
    }

    /// Gives every failure to `on_error`, for a program that outlives its peers.
    pub fn on_error<F: FnMut(HandlerError)>(self, on_error: F) -> FnHandler<'a, A, C, F> {
        FnHandler {
            on_am: self.on_am,
            on_complete: self.on_complete,
            on_error: Some(on_error),
            pending: self.pending,
            unhandled: self.unhandled,
        }
    }

    /// Sends the messages of `pending` in their turns.
    pub fn pending(mut self, pending: &'a PendingMessages) -> Self {
        self.pending = Some(pending);
        self
    }

    /// [`Iface::progress`] with this handler, and then [`check`](FnHandler::check).
    pub fn progress(&mut self, iface: &mut impl Iface) -> Result<usize, HandlerError> {
        let events = iface.progress(self);
        self.check().map(|()| events)
    }

    /// Takes the failure that no closure has had since the last call. Of several it gives the first
    /// of an endpoint, or else the first of all. Each is also logged as a warning.
    pub fn check(&mut self) -> Result<(), HandlerError> {
        self.unhandled.take().map_or(Ok(()), Err)
    }

    fn replace_on_am<F>(self, on_am: F) -> FnHandler<'a, F, C, E>
    where
        F: FnMut(&mut Reply<'_>, Message<'_>) -> Result<(), Error>,
    {
        FnHandler {
            on_am,
            on_complete: self.on_complete,
            on_error: self.on_error,
            pending: self.pending,
            unhandled: self.unhandled,
        }
    }

    #[cold]
    fn report(&mut self, error: HandlerError) {
        if let Some(on_error) = &mut self.on_error {
            return on_error(error);
        }
        warn!(%error, "a failure has no closure");
        // An endpoint's failure explains the errors of its operations.
        let is_endpoint = |error: &HandlerError| matches!(error, HandlerError::Endpoint { .. });
        let says_more = |kept| is_endpoint(&error) && !is_endpoint(kept);
        if self.unhandled.as_ref().is_none_or(says_more) {
            self.unhandled = Some(error);
        }
    }
}

impl<A, C, E> Handler for FnHandler<'_, A, C, E>
where
    A: FnMut(&mut Reply<'_>, Message<'_>) -> Result<(), Error>,
    C: FnMut(Completion<'_>),
    E: FnMut(HandlerError),
{
    #[inline]
    fn on_am(&mut self, tx: &mut impl Sender, message: Message<'_>) {
        // Only the closure of `on_request` sees the `Reply`, and that call sets `pending`.
        let pending = self.pending.ok_or(Error::NoResource);
        let send = &mut |ep, id, payload: &[u8]| pending?.send(tx, ep, id, payload);
        if let Err(error) = (self.on_am)(&mut Reply { send }, message) {
            self.report(HandlerError::Request(error));
        }
    }

    #[inline]
    fn on_complete(&mut self, _: &mut impl Sender, done: Completion<'_>) {
        let token = done.token;
        match (&mut self.on_complete, done.result) {
            (Some(on_complete), _) => on_complete(done),
            (None, Err(error)) => self.report(HandlerError::Operation { token, error }),
            (None, Ok(())) => {}
        }
    }

    fn on_turn(&mut self, tx: &mut impl Sender, ep: EpId, token: u64) -> Turn {
        let turn = self.pending.and_then(|all| all.take_turn(tx, ep, token));
        match turn {
            Some(Ok(turn)) => return turn,
            Some(Err(lost)) => self.report(HandlerError::Lost(lost)),
            None => self.report(HandlerError::Turn { ep, token }),
        }
        Turn::Done
    }

    fn on_turn_lost(&mut self, _: &mut impl Sender, ep: EpId, token: u64, error: Error) {
        let lost = self.pending.and_then(|all| all.lose(ep, token, error));
        self.report(lost.map_or(HandlerError::Operation { token, error }, HandlerError::Lost));
    }

    fn on_tag_recv(&mut self, _: &mut impl Sender, receive: Receive, result: MatchResult) {
        if let Err(error) = result {
            let token = receive.token;
            self.report(HandlerError::Operation { token, error });
        }
    }

    fn on_error(&mut self, _: &mut impl Sender, ep: EpId, failure: Failure) {
        self.report(HandlerError::Endpoint { ep, failure });
    }
}

impl<A, C, E> fmt::Debug for FnHandler<'_, A, C, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FnHandler")
            .field("pending", &self.pending)
            .field("unhandled", &self.unhandled)
            .finish_non_exhaustive()
    }
}

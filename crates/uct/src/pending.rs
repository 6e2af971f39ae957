//! Keeping refused active messages until their turn.
//!
//! The transport's pending queue holds only tokens. Each message that is kept here has one waiter
//! there, whose token names the message's slot. So the transport decides the order, also against
//! the program's own waiters, and a flush of the interface covers the messages.
//!
//! ```text
//! send ── accepted ─────────────────────────────────────────▶ posted
//!   └── NoResource ─▶ copied, wait_turn ─▶ on_turn ─────────▶ posted
//!                                       └▶ on_turn_lost ────▶ LostMessage
//! ```

use std::cell::RefCell;
use std::fmt;

use slab::Slab;
use uct_support::log::warn;

use crate::{
    AmId, Completion, Ep, EpId, Error, Failure, Handler, Limit, MatchResult, Message, Part,
    Receive, Sender, Turn, Unexpected,
};

/// A bounded queue of copied active messages, for a sender that cannot wait, such as a callback.
///
/// [`send`](PendingMessages::send) posts a message at once if it can, and otherwise keeps a copy
/// until the endpoint's turn. An endpoint's messages leave in the order of the calls. Each kept
/// message is either posted or reported as a [`LostMessage`].
///
/// The turns come through the handler. So while messages are kept, give every `progress` and
/// `shutdown` call of the interface a handler from [`handler`](PendingMessages::handler), or a
/// [`FnHandler`](crate::FnHandler) that knows this queue.
///
/// ```
/// # #[cfg(feature = "emu")] {
/// use uct::{AmId, FnHandler, Iface, PendingMessages};
///
/// let (mut a, mut b) = (uct::open("emu", "rc_mlx5")?, uct::open("emu", "rc_mlx5")?);
/// let (ep, _) = uct::pair(&mut a, &mut b)?;
///
/// // That is more than the send queue holds.
/// let pending = PendingMessages::new(1000);
/// for number in 0..1000_u32 {
///     pending.send(&mut a, ep, AmId::new(0).unwrap(), &number.to_le_bytes())?;
/// }
///
/// let (mut my_handler, mut received) = ((), 0);
/// while received < 1000 {
///     a.progress(&mut pending.handler(&mut my_handler, |lost| panic!("{lost}")));
///     FnHandler::new().on_am(|_| received += 1).progress(&mut b)?;
/// }
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct PendingMessages {
    capacity: usize,
    // A handler and the code that it wraps both use the queue. No callback runs during a borrow.
    slots: RefCell<Slots>,
}

#[derive(Default)]
struct Slots {
    messages: Slab<PendingMessage>,
    /// How many messages each endpoint has here, by [`EpId::index`].
    counts: Vec<u32>,
    /// The buffers of messages that have left, so that a steady stream allocates nothing.
    spare_buffers: Vec<Vec<u8>>,
}

struct PendingMessage {
    ep: EpId,
    id: AmId,
    payload: Vec<u8>,
}

/// A message that [`PendingMessages`] accepted, and that was never sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a pending message of {} bytes on endpoint {ep} was not sent: {error}", .payload.len())]
#[non_exhaustive]
pub struct LostMessage {
    /// The endpoint, which may be closed by now.
    pub ep: EpId,
    /// The message's kind.
    pub id: AmId,
    /// Its bytes.
    pub payload: Vec<u8>,
    /// Why it was not sent.
    pub error: Error,
}

impl PendingMessages {
    /// The tokens that its waiters have. The program's own waiters may have any other.
    pub const TOKENS: std::ops::Range<u64> = 0xfffe_0000_0000_0000..0xfffe_0001_0000_0000;

    /// A queue that keeps at most `capacity` messages. It allocates as it first fills.
    pub fn new(capacity: usize) -> PendingMessages {
        PendingMessages {
            capacity: capacity.min(u32::MAX as usize),
            slots: RefCell::default(),
        }
    }

    /// Sends `payload` by `am_short` or `am_bcopy`, now or in the endpoint's turn.
    ///
    /// After an error nothing was sent or kept. [`Error::NoResource`] means that this queue is full.
    pub fn send(
        &self,
        tx: &mut impl Sender,
        ep: EpId,
        id: AmId,
        payload: &[u8],
    ) -> Result<(), Error> {
        let limits = tx.capabilities();
        if payload.len() > limits.max_am_short {
            Error::check_limit(Limit::AmBcopy, payload.len(), limits.max_am_bcopy)?;
        }
        // In the turn of one of the program's own waiters the transport would accept the message,
        // and it would overtake those that are kept.
        if !self.slots.borrow().has_any_for(ep) {
            match post(tx, ep, id, payload) {
                Err(Error::NoResource) => {}
                outcome => return outcome,
            }
        }
        if self.len() >= self.capacity {
            return Err(Error::NoResource);
        }
        let slot = self.slots.borrow().messages.vacant_key();
        tx.ep(ep)?.wait_turn(Self::TOKENS.start + slot as u64)?;
        self.slots.borrow_mut().insert(ep, id, payload);
        Ok(())
    }

    /// `inner`, with the turns of this queue taken care of. `inner` gets every other event, and
    /// `on_lost` each message whose endpoint failed or was closed before its turn.
    pub fn handler<'a>(
        &'a self,
        inner: &'a mut impl Handler,
        on_lost: impl FnMut(LostMessage) + 'a,
    ) -> impl Handler + 'a {
        PendingHandler {
            pending: self,
            inner,
            on_lost,
        }
    }

    /// Takes back the message of a token that [`Ep::purge_waiters`] gave, with
    /// [`Error::Canceled`]. It returns `None` for a token of the program's own.
    pub fn purge(&self, ep: EpId, token: u64) -> Option<LostMessage> {
        self.lose(ep, token, Error::Canceled)
    }

    /// How many messages wait for their turn.
    pub fn len(&self) -> usize {
        self.slots.borrow().messages.len()
    }

    /// Whether no message waits.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Posts the message of `token`, if that is one of ours. An error ends the turn too.
    pub(crate) fn take_turn(
        &self,
        tx: &mut impl Sender,
        ep: EpId,
        token: u64,
    ) -> Option<Result<Turn, LostMessage>> {
        let mut slots = self.slots.borrow_mut();
        let slot = slots.find(ep, token)?;
        let message = &slots.messages[slot];
        Some(match post(tx, ep, message.id, &message.payload) {
            Ok(()) => {
                let buffer = slots.remove(slot).payload;
                slots.spare_buffers.push(buffer);
                Ok(Turn::Done)
            }
            Err(Error::NoResource) => Ok(Turn::Again),
            Err(error) => Err(slots.remove(slot).lost(error)),
        })
    }

    /// Removes the message of `token`, if that is one of ours.
    pub(crate) fn lose(&self, ep: EpId, token: u64, error: Error) -> Option<LostMessage> {
        let mut slots = self.slots.borrow_mut();
        let slot = slots.find(ep, token)?;
        Some(slots.remove(slot).lost(error))
    }
}

impl fmt::Debug for PendingMessages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingMessages")
            .field("len", &self.len())
            .field("capacity", &self.capacity)
            .finish()
    }
}

impl Drop for PendingMessages {
    fn drop(&mut self) {
        if !self.is_empty() {
            warn!(count = self.len(), "pending messages were dropped unsent");
        }
    }
}

impl Slots {
    fn has_any_for(&self, ep: EpId) -> bool {
        let count = self.counts.get(ep.index() as usize);
        count.is_some_and(|&count| count > 0)
    }

    fn insert(&mut self, ep: EpId, id: AmId, bytes: &[u8]) {
        let index = ep.index() as usize;
        if self.counts.len() <= index {
            self.counts.resize(index + 1, 0);
        }
        self.counts[index] += 1;
        let mut payload = self.spare_buffers.pop().unwrap_or_default();
        bytes.clone_into(&mut payload);
        self.messages.insert(PendingMessage { ep, id, payload });
    }

    fn find(&self, ep: EpId, token: u64) -> Option<usize> {
        let slot = token.checked_sub(PendingMessages::TOKENS.start)? as usize;
        (self.messages.get(slot)?.ep == ep).then_some(slot)
    }

    fn remove(&mut self, slot: usize) -> PendingMessage {
        let message = self.messages.remove(slot);
        self.counts[message.ep.index() as usize] -= 1;
        message
    }
}

impl PendingMessage {
    fn lost(self, error: Error) -> LostMessage {
        LostMessage {
            ep: self.ep,
            id: self.id,
            payload: self.payload,
            error,
        }
    }
}

fn post(tx: &mut impl Sender, ep: EpId, id: AmId, payload: &[u8]) -> Result<(), Error> {
    if payload.len() <= tx.capabilities().max_am_short {
        return tx.ep(ep)?.am_short(id, payload);
    }
    // For a length past the end of the buffer, the transport answers `TooLong`.
    let pack = |buffer: &mut [u8]| {
        if let Some(room) = buffer.get_mut(..payload.len()) {
            room.copy_from_slice(payload);
        }
        payload.len()
    };
    tx.ep(ep)?.am_bcopy(id, pack).map(drop)
}

struct PendingHandler<'a, H, L> {
    pending: &'a PendingMessages,
    inner: &'a mut H,
    on_lost: L,
}

#[deny(clippy::missing_trait_methods)]
impl<H: Handler, L: FnMut(LostMessage)> Handler for PendingHandler<'_, H, L> {
    fn on_turn(&mut self, tx: &mut impl Sender, ep: EpId, token: u64) -> Turn {
        match self.pending.take_turn(tx, ep, token) {
            Some(Ok(turn)) => turn,
            Some(Err(lost)) => {
                (self.on_lost)(lost);
                Turn::Done
            }
            None => self.inner.on_turn(tx, ep, token),
        }
    }

    fn on_turn_lost(&mut self, tx: &mut impl Sender, ep: EpId, token: u64, error: Error) {
        match self.pending.lose(ep, token, error) {
            Some(lost) => (self.on_lost)(lost),
            None => self.inner.on_turn_lost(tx, ep, token, error),
        }
    }

    #[inline]
    fn on_am(&mut self, tx: &mut impl Sender, message: Message<'_>) {
        self.inner.on_am(tx, message);
    }

    #[inline]
    fn on_complete(&mut self, tx: &mut impl Sender, done: Completion<'_>) {
        self.inner.on_complete(tx, done);
    }

    fn on_tag_consumed(&mut self, tx: &mut impl Sender, token: u64) {
        self.inner.on_tag_consumed(tx, token);
    }

    fn on_tag_recv(&mut self, tx: &mut impl Sender, receive: Receive, result: MatchResult) {
        self.inner.on_tag_recv(tx, receive, result);
    }

    fn on_unexpected(&mut self, tx: &mut impl Sender, message: Unexpected<'_>) {
        self.inner.on_unexpected(tx, message);
    }

    fn on_unexpected_part(&mut self, tx: &mut impl Sender, part: Part<'_>) {
        self.inner.on_unexpected_part(tx, part);
    }

    fn on_error(&mut self, tx: &mut impl Sender, ep: EpId, failure: Failure) {
        self.inner.on_error(tx, ep, failure);
    }
}

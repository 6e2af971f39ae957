//! A handler that writes everything down, and does what a test has scripted.

use std::collections::VecDeque;

use uct::{AmId, Completion, Ep, EpId, Error, Failure, Handler, Message, RecvBuf, Sender, Turn};

use crate::{Done, Ledger, Op, number_of};

/// A message that arrived.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Received {
    /// Its id.
    pub id: AmId,
    /// Its bytes.
    pub data: Vec<u8>,
}

/// A method of [`Handler`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Callback {
    Am,
    Complete,
    Turn,
    TurnLost,
    Error,
}

/// What a callback does after it has noted its event.
#[derive(Clone, Copy, Debug)]
pub enum Act {
    /// Posts the operation, or queues it.
    Send(EpId, Op),
    /// Closes the endpoint.
    Close(EpId),
    /// Invalidates the endpoint.
    Invalidate(EpId),
    /// Panics, without a message.
    Panic,
}

/// What has happened on one interface.
#[derive(Default)]
pub struct Log {
    /// The operations that have not ended.
    pub ledger: Ledger,
    /// Messages, in their order of arrival.
    pub messages: Vec<Received>,
    /// Completions and lost waiters, in order.
    pub done: Vec<Done>,
    /// The waiters that were posted in their turn, in order.
    pub turns: Vec<(EpId, Op)>,
    /// Failures, in order.
    pub failures: Vec<(EpId, Failure)>,
    /// Whether to keep each message that can be kept.
    pub keeping: bool,
    /// Those that were.
    pub kept: Vec<RecvBuf>,
    script: VecDeque<(Callback, Act)>,
}

impl Log {
    /// Has one `callback` carry out `act`, after those scripted earlier have run.
    pub fn on(&mut self, callback: Callback, act: Act) {
        self.script.push_back((callback, act));
    }

    /// Whether every scripted act has been carried out.
    pub fn has_acted(&self) -> bool {
        self.script.is_empty()
    }

    /// The numbers of the messages, whose bytes this checks.
    #[track_caller]
    pub fn numbers(&self) -> Vec<u64> {
        let number = |message: &Received| number_of(&message.data);
        self.messages.iter().map(number).collect()
    }

    fn act(&mut self, tx: &mut impl Sender, callback: Callback) {
        match self.script.pop_front_if(|(when, _)| *when == callback) {
            Some((_, Act::Send(ep, op))) => drop(self.ledger.send(tx, ep, op).unwrap()),
            Some((_, Act::Close(ep))) => tx.close(ep),
            Some((_, Act::Invalidate(ep))) => tx.ep(ep).unwrap().invalidate(),
            Some((_, Act::Panic)) => std::panic::resume_unwind(Box::new(callback)),
            None => {}
        }
    }
}

impl Handler for Log {
    fn on_am(&mut self, tx: &mut impl Sender, message: Message<'_>) {
        let (id, data) = (message.id(), message.data().to_vec());
        self.messages.push(Received { id, data });
        if self.keeping {
            let promised = message.can_keep();
            let kept = message.keep();
            assert_eq!(kept.is_ok(), promised, "keep() disagrees with can_keep()");
            self.kept.extend(kept.ok());
        }
        self.act(tx, Callback::Am);
    }

    fn on_complete(&mut self, tx: &mut impl Sender, done: Completion<'_>) {
        self.done.push(self.ledger.complete(done));
        self.act(tx, Callback::Complete);
    }

    fn on_turn(&mut self, tx: &mut impl Sender, ep: EpId, token: u64) -> Turn {
        let (turn, posted) = self.ledger.take_turn(tx, ep, token);
        if let Some(op) = posted {
            self.turns.push((ep, op));
            self.act(tx, Callback::Turn);
        }
        turn
    }

    fn on_turn_lost(&mut self, tx: &mut impl Sender, ep: EpId, token: u64, error: Error) {
        self.done.push(Done {
            ep: Some(ep),
            token,
            op: self.ledger.remove_waiter(ep, token),
            result: Err(error),
            bytes: Vec::new(),
            value: None,
        });
        self.act(tx, Callback::TurnLost);
    }

    fn on_error(&mut self, tx: &mut impl Sender, ep: EpId, failure: Failure) {
        let again = self.failures.iter().any(|(earlier, _)| *earlier == ep);
        assert!(!again, "endpoint {ep} failed a second time: {failure}");
        self.failures.push((ep, failure));
        self.act(tx, Callback::Error);
    }
}

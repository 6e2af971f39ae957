//! One endpoint, and what must be true of all that was sent on it.
//!
//! A [`Mark`] counts what the endpoint had accepted at some moment. When a completion or a flush
//! says that an operation has arrived, so have all before it, and its mark is *confirmed*: the
//! target's memory must show it now, and the receiver's handler must get its messages in the end.

use std::collections::VecDeque;
use std::time::Duration;

use uct::{Cause, EpId};
use uct_tests::{Done, Form, Op};

use crate::causes::Harm;
use crate::target::{SLOT, SLOTS, Target};

/// One life of a node, from its start to its exit.
pub type Life = usize;

/// How much a stream had accepted at some moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    /// The token of the latest operation.
    token: u64,
    /// Messages, puts, gets and atomics.
    transfers: u64,
    messages: usize,
    adds: u64,
    writes: [u64; SLOTS],
}

/// An accepted operation that has yet to complete.
struct Expected {
    mark: Mark,
    /// What a get or an atomic will find.
    finds: Vec<u8>,
}

pub struct Stream {
    pub from: Life,
    pub to: Life,
    pub ep: EpId,
    /// The stream of the endpoint that it is paired with.
    pub twin: Option<usize>,
    pub target: Target,
    /// The operations in the pending queue, with their tokens.
    pub waiters: VecDeque<(u64, Op)>,
    pub closed_at: Option<Duration>,
    pub harm: Harm,
    /// Whether `on_error` has told of its failure.
    pub reported: bool,
    /// The first failure that a call or a completion gave.
    pub failed: Option<Cause>,
    message_lens: Vec<usize>,
    delivered: usize,
    accepted: Mark,
    /// Up to the latest operation that took no token, and has an effect.
    tokenless: Mark,
    /// The number of the latest transfer without a token, unless it was confirmed before a failure.
    in_doubt: Option<u64>,
    confirmed: Mark,
    /// What was accepted when the receiver exited. Nothing later can be acknowledged.
    at_exit: Option<Mark>,
    running: VecDeque<Expected>,
    checks: Vec<u64>,
}

impl Stream {
    pub fn new(from: Life, to: Life, ep: EpId, target: Target, harm: Harm) -> Stream {
        Stream {
            from,
            to,
            ep,
            twin: None,
            target,
            waiters: VecDeque::new(),
            closed_at: None,
            harm,
            reported: false,
            failed: None,
            message_lens: Vec::new(),
            delivered: 0,
            accepted: Mark::default(),
            tokenless: Mark::default(),
            in_doubt: None,
            confirmed: Mark::default(),
            at_exit: None,
            running: VecDeque::new(),
            checks: Vec::new(),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed_at.is_some()
    }

    pub fn is_canceled(&self) -> bool {
        self.harm.contains(Harm::CANCELED)
    }

    /// Whether it has failed, or is sure to.
    pub fn is_stopped(&self) -> bool {
        self.harm.intersects(Harm::FATAL) || self.failed.is_some()
    }

    /// Whether nothing is known that could stop it.
    pub fn is_sound(&self) -> bool {
        !self.is_closed() && !self.is_stopped()
    }

    /// Whether the application knows that what it sent may be lost.
    pub fn is_loss_known(&self) -> bool {
        self.reported || self.is_canceled()
    }

    pub fn messages(&self) -> u64 {
        self.message_lens.len() as u64
    }

    pub fn transfers(&self) -> u64 {
        self.accepted.transfers
    }

    pub fn is_delivered(&self) -> bool {
        self.delivered == self.message_lens.len()
    }

    pub fn lacks_confirmed_messages(&self) -> bool {
        self.delivered < self.confirmed.messages
    }

    /// Whether an operation that took a token has yet to complete.
    pub fn is_running(&self) -> bool {
        !self.running.is_empty() || self.is_checking()
    }

    pub fn is_checking(&self) -> bool {
        !self.checks.is_empty()
    }

    /// Whether one that was accepted by `mark` has, checks apart.
    pub fn is_running_before(&self, mark: Mark) -> bool {
        let oldest = self.running.front();
        oldest.is_some_and(|it| it.mark.token <= mark.token)
    }

    /// Whether the library may have had to count an operation without a token as lost.
    pub fn is_in_doubt(&self) -> bool {
        self.in_doubt.is_some()
    }

    /// All that it has accepted, and the part that ends with the latest operation without a token.
    pub fn marks(&self) -> (Mark, Mark) {
        (self.accepted, self.tokenless)
    }

    pub fn accept(&mut self, op: &Op, token: u64) {
        let ep = self.ep;
        let is_working = self.failed.is_none() && !self.is_canceled();
        assert!(
            is_working || op.form == Form::Cancel,
            "{ep} has stopped, and accepted {op:?}"
        );
        let is_message = Form::AMS.contains(&op.form);
        self.accepted.token = self.accepted.token.max(token);
        self.accepted.transfers += u64::from(is_message || op.target.is_some());
        let mut finds = Vec::new();
        if is_message {
            self.message_lens.push(op.len);
            self.accepted.messages += 1;
        } else if let Some(offset) = self.target.offset(op) {
            let writes;
            (finds, writes) = self.target.apply(op, offset);
            let slot = self.accepted.writes.get_mut(offset / SLOT);
            *slot.unwrap_or(&mut self.accepted.adds) += u64::from(writes);
        } else if op.target.is_some() {
            self.harm |= Harm::WRONG_KEY;
        } else if op.form == Form::Cancel {
            self.harm |= Harm::CANCELED;
        }
        let mark = self.accepted;
        if op.form == Form::Check {
            self.checks.push(token);
        } else if op.form.completes() {
            self.running.push_back(Expected { mark, finds });
        } else {
            self.in_doubt = Some(mark.transfers);
            if op.len != 0 {
                self.tokenless = mark;
            }
        }
    }

    pub fn receive(&mut self, life: Life, sequence: usize, len: usize) {
        let Stream { ep, to, .. } = *self;
        assert_eq!(life, to, "{ep}: a message went to another life");
        assert_eq!(self.message_lens.get(sequence), Some(&len));
        assert_eq!(sequence, self.delivered, "{ep}: a message is out of order");
        self.delivered += 1;
    }

    pub fn complete(&mut self, done: &Done) {
        let (ep, token, op) = (self.ep, done.token, &done.op);
        if op.form == Form::Check {
            self.checks.retain(|&check| check != token);
            let is_too_late = self.at_exit.is_some_and(|it| it.token < token);
            return assert!(
                done.result.is_err() || !is_too_late,
                "{ep}: a check succeeded, though its peer had exited"
            );
        }
        let Expected { mark, finds } = self.running.pop_front().unwrap();
        assert_eq!(mark.token, token, "{ep}: {token} completed early");
        if op.form == Form::Cancel {
            return assert_eq!(done.result, Ok(()));
        }
        if done.result.is_err() {
            return;
        }
        assert!(
            op.target.is_none() || self.target.offset(op).is_some(),
            "{ep}: a wrong key worked"
        );
        self.confirm(mark);
        let old = done.value.map(u64::to_ne_bytes);
        let found = old.as_ref().map_or(&done.bytes[..], |old| old);
        let reads = old.is_some() || Form::GETS.contains(&op.form);
        assert!(
            !reads || found == finds,
            "{ep}: {op:?} found other bytes than the model's"
        );
    }

    /// The library says that all up to `mark` has arrived.
    pub fn confirm(&mut self, mark: Mark) {
        if !self.is_stopped() {
            self.in_doubt.take_if(|it| *it <= mark.transfers);
        }
        let Stream { ep, confirmed, .. } = self;
        assert!(
            self.at_exit.is_none_or(|it| mark.transfers <= it.transfers),
            "{ep}: what was sent after its peer had exited is said to have arrived"
        );
        confirmed.transfers = confirmed.transfers.max(mark.transfers);
        confirmed.messages = confirmed.messages.max(mark.messages);
        confirmed.adds = confirmed.adds.max(mark.adds);
        self.check_adds();
        for slot in 0..SLOTS {
            if mark.writes[slot] > self.confirmed.writes[slot] {
                self.confirmed.writes[slot] = mark.writes[slot];
                self.check_slot(slot);
            }
        }
    }

    fn check_adds(&self) {
        let allowed = self.confirmed.adds..=self.accepted.adds;
        if let Some(adds) = self.target.adds().filter(|it| !allowed.contains(it)) {
            panic!("{}: {adds} adds ran, not {allowed:?}", self.ep);
        }
    }

    fn check_slot(&self, slot: usize) {
        let is_settled = self.confirmed.writes[slot] == self.accepted.writes[slot];
        assert!(
            !is_settled || !self.target.differs(slot),
            "{}: slot {slot} differs from the model",
            self.ep
        );
    }

    /// The receiver exits. No stranger may have written to the target meanwhile.
    pub fn lose_receiver(&mut self) {
        self.check_adds();
        (0..SLOTS).for_each(|slot| self.check_slot(slot));
        self.target.release();
        self.at_exit = Some(self.accepted);
    }
}

//! The application on a node: what it does by itself, and from inside its callbacks.

use uct::{
    Capabilities, Completion, Ep, EpId, Error, Failure, Handler, Message, RecvBuf, Sender, Turn,
};
use uct_tests::{Form, Ledger, Needs, Op, number_of};

use crate::model::{COUNTER, Life, Model, SLOT, SLOTS, say};
use crate::tally::Event;

/// The payload of a panic that a handler raises on purpose.
pub struct Tantrum;

/// What a node owns besides its interface.
#[derive(Default)]
pub struct Application {
    pub life: Life,
    pub ledger: Ledger,
    /// The streams that it has not closed.
    pub open: Vec<usize>,
    pub kept: Vec<(u64, RecvBuf)>,
    pub forms: Vec<Form>,
    last_waiter: u64,
}

impl Application {
    pub fn new(life: Life, forms: Vec<Form>) -> Application {
        Application {
            life,
            forms,
            ..Application::default()
        }
    }
}

pub struct Actor<'a> {
    pub app: &'a mut Application,
    pub model: &'a mut Model,
}

impl Actor<'_> {
    /// Does one thing at random.
    pub fn act(&mut self, tx: &mut impl Sender, in_handler: bool) {
        let Some(&index) = self.model.random.choice(&self.app.open) else {
            return;
        };
        let stream = &self.model.streams[index];
        let id = stream.ep;
        let is_dead = stream.failed.is_some() || stream.canceled;
        if is_dead && self.model.one_in(4) {
            return self.close(tx, index, in_handler);
        }
        if self.model.one_in(self.model.ending_interval) {
            return self.end(tx, index, in_handler);
        }
        match self.model.random.u8(..100) {
            0 => self.flush_all(tx),
            1 => {
                tx.fence_all();
                for &index in &self.app.open {
                    self.model.streams[index].read_unfenced.fill(false);
                }
            }
            2 if self.model.one_in(4) => {
                let waiters = &mut self.model.streams[index].waiters;
                let each = |token| assert_eq!(waiters.pop_front().map(|it| it.0), Some(token));
                // The waiters of a stopped endpoint have left the queue, and are yet to be reported.
                tx.ep(id).unwrap().purge_waiters(each);
                self.model.tally.note(Event::Purge);
            }
            3 => self
                .app
                .kept
                .drain(..)
                .for_each(|(number, buf)| assert_eq!(number_of(&buf), number)),
            4..8 => self.send(tx, index, Form::Flush.into()),
            8 if self.model.offers(Needs::CHECK) => self.send(tx, index, Form::Check.into()),
            _ => {
                let op = self.draw(index, tx.capabilities());
                self.model
                    .tally
                    .add(Event::SendInHandler, in_handler.into());
                self.send(tx, index, op);
            }
        }
    }

    fn end(&mut self, tx: &mut impl Sender, index: usize, in_handler: bool) {
        let stream = &mut self.model.streams[index];
        match self.model.random.u8(..5) {
            0 => drop(self.post(tx, index, Form::Cancel.into())),
            1 => {
                say!(self.model, "{}: invalidated", stream.ep);
                stream.doomed = true;
                tx.ep(stream.ep).unwrap().invalidate();
                self.model.tally.note(Event::Invalidate);
            }
            2 if self.model.tally.offer.contains(Needs::GET) => {
                let beyond = stream.remote.offset(1 << 20);
                let _ = self.post(tx, index, Form::GetBcopy.of(8).at(beyond));
            }
            _ => self.close(tx, index, in_handler),
        }
    }

    pub fn close(&mut self, tx: &mut impl Sender, index: usize, in_handler: bool) {
        let stream = &mut self.model.streams[index];
        say!(self.model, "{}: closed", stream.ep);
        tx.close(stream.ep);
        stream.closed = true;
        self.app.open.retain(|&open| open != index);
        self.model.tally.note(Event::Close);
        self.model
            .tally
            .add(Event::CloseInHandler, in_handler.into());
    }

    pub fn flush_all(&mut self, tx: &mut impl Sender) {
        match self.app.ledger.flush_all(tx) {
            Ok(token) => self.model.accept_flush_all(self.app.life, token),
            Err(error) => assert_eq!(error, Error::NoResource),
        }
    }

    fn draw(&mut self, index: usize, offered: &Capabilities) -> Op {
        let random = &mut self.model.random;
        let form = *random.choice(&self.app.forms).unwrap();
        let stream = &self.model.streams[index];
        let slot = random.usize(..SLOTS) * SLOT;
        let Some((_, max)) = form.limit(offered) else {
            return match form != Form::CompareSwap && random.bool() {
                true => form.of(8).numbered(1).at(stream.remote.offset(COUNTER)),
                false => {
                    let op = form
                        .of(8)
                        .numbered(random.u64(..))
                        .at(stream.remote.offset(slot));
                    op.comparing(stream.word(slot) ^ random.u64(..2))
                }
            };
        };
        let most = max.min(SLOT).min([70, 70, 300, SLOT][random.usize(..4)]);
        if Form::AMS.contains(&form) {
            return form.of(random.usize(8..=most));
        }
        let len = random.usize(..=most);
        let target = stream
            .remote
            .offset(slot + random.usize(..=(SLOT - len).min(100)));
        form.of(len).numbered(random.u64(..)).at(target)
    }

    /// Posts `op`. Without resources, it often queues it.
    pub fn send(&mut self, tx: &mut impl Sender, index: usize, op: Op) {
        if self.post(tx, index, op) == Err(Error::NoResource) && !self.model.one_in(3) {
            self.queue(tx, index, op);
        }
    }

    /// Returns whether the waiter was accepted.
    pub fn queue(&mut self, tx: &mut impl Sender, index: usize, op: Op) -> bool {
        let stream = &mut self.model.streams[index];
        if stream.waiters.len() >= 30 {
            return false;
        }
        self.app.last_waiter += 1;
        let result = tx.ep(stream.ep).unwrap().wait_turn(self.app.last_waiter);
        match result {
            Ok(()) => {
                say!(self.model, "{}: {:?} waits", stream.ep, op.form);
                stream.waiters.push_back((self.app.last_waiter, op));
                self.model.tally.note(Event::Wait);
            }
            Err(Error::TooManyWaiters { .. }) => {}
            Err(error) => self.model.fail(index, error),
        }
        result.is_ok()
    }

    pub fn post(&mut self, tx: &mut impl Sender, index: usize, mut op: Op) -> Result<(), Error> {
        let stream = &mut self.model.streams[index];
        if !self.app.ledger.has_memory_for(op.form) {
            op.form = match op.form {
                form if Form::AMS.contains(&form) => Form::AmBcopy,
                form if Form::PUTS.contains(&form) => Form::PutBcopy,
                _ => Form::GetBcopy,
            };
            op.len = op.len.min(op.form.limit(tx.capabilities()).unwrap().1);
        }
        if Form::AMS.contains(&op.form) {
            op.number = (index as u64) << 32 | stream.messages();
        }
        // Without a fence, a get that is retried could see a later write.
        let written = stream
            .offset(&op)
            .filter(|_| !Form::GETS.contains(&op.form));
        if written.is_some_and(|offset| stream.read_unfenced.get(offset / SLOT) == Some(&true))
            || self.model.random.u8(..50) == 0
        {
            tx.ep(stream.ep).unwrap().fence();
            stream.read_unfenced.fill(false);
            self.model.tally.note(Event::Fence);
        }
        let result = self.app.ledger.post(tx, stream.ep, op);
        match result {
            Ok(token) => self.model.accept(index, &op, token),
            Err(Error::NoResource) => self.model.tally.note(Event::Refusal),
            Err(error) => self.model.fail(index, error),
        }
        result.map(drop)
    }

    /// What any callback may do once its event is dealt with.
    fn react(&mut self, tx: &mut impl Sender) {
        if !self.model.lively {
            return;
        }
        if self.model.one_in(6) {
            self.act(tx, true);
        }
        if self.model.one_in(500) {
            self.model.tally.note(Event::PanicInHandler);
            std::panic::resume_unwind(Box::new(Tantrum));
        }
    }

    fn take_waiter(&mut self, ep: EpId, token: u64) -> (usize, Op) {
        let index = self.model.by_ep[&ep];
        let (first, op) = self.model.streams[index].waiters.pop_front().unwrap();
        assert_eq!(token, first, "{ep}: waiters out of order");
        (index, op)
    }
}

impl Handler for Actor<'_> {
    fn on_am(&mut self, tx: &mut impl Sender, message: Message<'_>) {
        self.model.receive(self.app.life, message.data());
        assert_eq!(message.id(), Op::am(message.data()[0].into()).id());
        if self.model.lively && self.model.one_in(10) {
            let number = number_of(message.data());
            if let Ok(buf) = message.keep() {
                self.app.kept.push((number, buf));
                self.model.tally.note(Event::Keep);
            }
        }
        self.react(tx);
    }

    fn on_complete(&mut self, tx: &mut impl Sender, done: Completion<'_>) {
        let done = self.app.ledger.complete(done);
        self.model.complete(self.app.life, &done);
        self.react(tx);
    }

    fn on_turn(&mut self, tx: &mut impl Sender, ep: EpId, token: u64) -> Turn {
        let (index, op) = self.take_waiter(ep, token);
        if self.post(tx, index, op).is_err() {
            self.model.streams[index].waiters.push_front((token, op));
            return Turn::Again;
        }
        self.react(tx);
        Turn::Done
    }

    fn on_turn_lost(&mut self, tx: &mut impl Sender, ep: EpId, token: u64, error: Error) {
        say!(self.model, "{ep}: a waiter is lost: {error:?}");
        let (index, _) = self.take_waiter(ep, token);
        self.model.tally.note(Event::TurnLost);
        self.model.fail(index, error);
        self.react(tx);
    }

    fn on_error(&mut self, tx: &mut impl Sender, ep: EpId, failure: Failure) {
        say!(self.model, "{ep}: failed: {failure}");
        let index = self.model.by_ep[&ep];
        self.model.tally.note(Event::Failure);
        self.model.fail(index, Error::Failed(failure.cause));
        let stream = &mut self.model.streams[index];
        assert!(!stream.closed, "{ep} is closed, and was reported");
        assert_eq!(
            stream.reported.replace(failure.cause),
            None,
            "{ep} was reported twice"
        );
        if self.model.one_in(2) {
            self.close(tx, index, true);
        }
        self.react(tx);
    }
}

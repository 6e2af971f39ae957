//! All streams and lives, and the checks of each event that the library reports.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use mlx5_emu::Fabric;
use uct::{Cause, EpId, Error};
use uct_tests::{Done, Form, Needs, Op, number_of};

use crate::causes::{Harm, explains, may_fail};
use crate::flushes::Flushes;
use crate::scenario::Scenario;
use crate::stream::{Life, Stream};
use crate::tally::{Event, Tally};

#[derive(Default)]
pub struct LifeState {
    /// The adapter that it runs on.
    pub node: usize,
    pub over: bool,
    pub is_shutting_down: bool,
    /// What the faults of the moment do to every stream from or to it.
    pub harm: Harm,
    /// Why its whole interface has to fail.
    pub broken: Option<Cause>,
    pub flushes: Flushes,
}

impl LifeState {
    /// Whether its handler is sure to get the messages that its adapter has acknowledged.
    pub fn delivers(&self) -> bool {
        !self.over && !matches!(self.broken, Some(Cause::DeviceLost | Cause::QueueError))
    }
}

pub struct Model {
    pub random: Rng,
    pub tally: Tally,
    pub streams: Vec<Stream>,
    pub lives: Vec<LifeState>,
    pub by_ep: BTreeMap<EpId, usize>,
    pub fabric: Fabric,
    /// Whether handlers start operations of their own.
    pub lively: bool,
    /// Whether a full receiver can fail its sender.
    pub rnr_retries_end: bool,
    pub close_timeout: Duration,
    pub verbose: bool,
}

/// Prints an event of a replay.
macro_rules! say {
    ($model:expr, $($text:tt)*) => {
        if $model.verbose {
            println!($($text)*);
        }
    };
}
pub(crate) use say;

impl Model {
    pub fn new(scenario: &Scenario, fabric: Fabric, verbose: bool) -> Model {
        let settings = &scenario.settings;
        Model {
            random: Rng::with_seed(!scenario.seed),
            tally: Tally::default(),
            streams: Vec::new(),
            lives: Vec::new(),
            by_ep: BTreeMap::new(),
            fabric,
            lively: false,
            rnr_retries_end: scenario.variant.is.contains(Needs::RELIABLE)
                && settings.retry.rnr_retries != 7,
            close_timeout: settings.queues.close_timeout,
            verbose,
        }
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    pub fn offers(&self, needs: Needs) -> bool {
        self.tally.offer.contains(needs)
    }

    /// Does `harm` to the streams from and to `life`, and to new ones until the next call.
    pub fn set_harm(&mut self, life: Life, harm: Harm) {
        self.lives[life].harm = harm;
        for stream in &mut self.streams {
            if stream.from == life || stream.to == life {
                stream.harm |= harm;
            }
        }
    }

    /// Does `harm` to the streams that `life` has now.
    pub fn harm_own_streams(&mut self, life: Life, harm: Harm) {
        let own = self.streams.iter_mut().filter(|it| it.from == life);
        own.for_each(|stream| stream.harm |= harm);
    }

    pub fn break_interface(&mut self, life: Life, cause: Cause) {
        self.lives[life].broken = Some(cause);
        self.harm_own_streams(life, Harm::BROKEN);
    }

    pub fn end_life(&mut self, life: Life) {
        self.lives[life].over = true;
        let incoming = self.streams.iter_mut().filter(|it| it.to == life);
        incoming.for_each(Stream::lose_receiver);
    }

    pub fn accept(&mut self, index: usize, op: &Op, token: u64) {
        self.tally.accept(op.form);
        let stream = &mut self.streams[index];
        let Op { form, len, .. } = op;
        say!(self, "{}: accepted {token}, {form:?} of {len}", stream.ep);
        stream.accept(op, token);
        let is_outside = op.target.is_some() && stream.target.offset(op).is_none();
        self.tally.add(Event::WrongKey, is_outside.into());
        let to = &self.lives[stream.to];
        let is_successor = |it: &LifeState| it.node == to.node && !it.over;
        let is_stale = to.over && self.lives.iter().any(is_successor);
        self.tally.add(Event::SendToOldPeer, is_stale.into());
    }

    pub fn accept_flush_all(&mut self, life: Life, token: u64, last_waiter: u64) {
        say!(self, "life {life}: accepted {token}, FlushAll");
        self.tally.accept(Form::FlushAll);
        let flushes = &mut self.lives[life].flushes;
        flushes.accept(token, flushes.cover(life, &self.streams, last_waiter));
    }

    /// Takes a message, tagged or not. Its number names its stream and its place there.
    pub fn receive(&mut self, life: Life, data: &[u8]) {
        let number = number_of(data);
        let (index, sequence) = ((number >> 32) as usize, number as u32 as usize);
        let stream = &mut self.streams[index];
        say!(self, "{}: message {sequence} arrived", stream.ep);
        stream.receive(life, sequence, data.len());
    }

    pub fn complete(&mut self, life: Life, done: &Done) {
        let (token, form, result) = (done.token, done.op.form, done.result);
        let Some(ep) = done.ep else {
            say!(self, "life {life}: completed {token}, {form:?}: {result:?}");
            return self.complete_flush_all(life, token, result);
        };
        say!(self, "{ep}: completed {token}, {form:?}: {result:?}");
        let index = self.by_ep[&ep];
        self.streams[index].complete(done);
        match result {
            Ok(()) => {}
            // An innocent probe can be flushed with another peer's.
            Err(Error::Failed(Cause::Interrupted)) if form == Form::Check => {}
            Err(error) => {
                self.tally.note(Event::FailedOperation);
                self.fail(index, error);
            }
        }
    }

    fn complete_flush_all(&mut self, life: Life, token: u64, result: Result<(), Error>) {
        let flush = self.lives[life].flushes.end(token, &self.streams);
        let cause = match result {
            Ok(()) => return flush.confirm(&mut self.streams, &[]),
            Err(Error::Failed(cause)) => cause,
            Err(error) => panic!("flush {token} of life {life}: {error}"),
        };
        self.tally.note(Event::FailedFlush);
        let is_shutting_down = self.lives[life].is_shutting_down;
        if cause == Cause::ShutDown && is_shutting_down {
            return;
        }
        let may_hide_a_loss = |stream: &Stream| {
            (stream.from == life && stream.is_closed())
                && (!stream.is_loss_known() && stream.is_in_doubt())
        };
        let indices = (0..self.streams.len()).filter(|&it| may_hide_a_loss(&self.streams[it]));
        let suspects: Vec<_> = indices.collect();
        let is_explained = |&index: &usize| explains(self, &self.streams[index], cause);
        assert!(
            suspects.iter().any(is_explained),
            "flush {token} of life {life} failed for no reason: {cause:?}"
        );
        let may_have_failed = |&index: &usize| may_fail(self, &self.streams[index]);
        let suspects: Vec<_> = suspects.into_iter().filter(may_have_failed).collect();
        self.lives[life].flushes.blame(&flush, suspects.into_iter());
    }

    /// A call, a completion or a report says that a stream has failed.
    pub fn fail(&mut self, index: usize, error: Error) {
        let stream = &self.streams[index];
        let Stream { ep, from, to, .. } = *stream;
        let Error::Failed(cause) = error else {
            panic!("{ep}: {error}");
        };
        assert!(
            stream.failed == Some(cause) || explains(self, stream, cause),
            "{ep}, from life {from} to {to}, failed for no reason: {cause:?} after {:?}",
            stream.harm
        );
        self.streams[index].failed.get_or_insert(cause);
    }

    /// Whether every stream has come to its end, as far as its two nodes live.
    pub fn unfinished(&self) -> Option<String> {
        self.streams.iter().find_map(|stream| {
            let [from, to] = [stream.from, stream.to].map(|life| &self.lives[life]);
            let is_open = !from.over && !stream.is_closed();
            let problem = if to.delivers() && stream.lacks_confirmed_messages() {
                "messages that were said to have arrived have not"
            } else if is_open && to.delivers() && stream.is_sound() && !stream.is_delivered() {
                "messages have not arrived"
            } else if !from.over && !stream.waiters.is_empty() {
                "waiters have had no turn"
            } else if !from.over && stream.is_running() {
                "operations have not completed"
            } else if is_open && stream.is_stopped() && !stream.is_loss_known() {
                "its failure has not been reported"
            } else {
                return None;
            };
            Some(format!(
                "{}, from life {} to {}: {problem}",
                stream.ep, stream.from, stream.to
            ))
        })
    }
}

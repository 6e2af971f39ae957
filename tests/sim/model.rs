//! What must be true of each stream of operations, whatever the transport and the faults.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use uct::{Cause, EpId, Error, Window};
use uct_tests::{Done, Form, Needs, Op, number_of};

use crate::tally::{Event, Tally};

/// A stream's window has slots for puts, gets and atomics, and then a word that only counts adds.
pub const SLOT: usize = 2040;
pub const SLOTS: usize = 2;
pub const COUNTER: usize = SLOT * SLOTS;

/// One life of a node, from its start to its exit.
pub type Life = usize;

/// How much a stream had accepted at some moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    messages: usize,
    adds: u64,
    writes: [u64; SLOTS],
}

/// An accepted operation that has yet to complete.
struct Expected {
    token: u64,
    mark: Mark,
    /// What a get or an atomic will find.
    finds: Vec<u8>,
}

/// One endpoint, and all that was sent on it.
pub struct Stream {
    pub from: Life,
    pub to: Life,
    pub ep: EpId,
    /// Memory of the target that no other stream touches, while the target lives.
    pub window: Option<Window>,
    pub remote: uct::Remote,
    /// The operations in the pending queue, with their tokens.
    pub waiters: VecDeque<(u64, Op)>,
    /// Slots that a get has read since the last fence.
    pub read_unfenced: [bool; SLOTS],
    pub closed: bool,
    /// It was canceled or invalidated, or given a wrong key.
    pub doomed: bool,
    pub canceled: bool,
    pub reported: Option<Cause>,
    /// The first failure that a call or a completion gave.
    pub failed: Option<Cause>,
    message_lens: Vec<usize>,
    delivered: usize,
    bytes: Vec<u8>,
    accepted: Mark,
    confirmed: Mark,
    running: VecDeque<Expected>,
    checks: Vec<u64>,
}

impl Stream {
    pub fn new(from: Life, to: Life, ep: EpId, window: Window) -> Stream {
        Stream {
            from,
            to,
            ep,
            remote: window.remote(),
            window: Some(window),
            waiters: VecDeque::new(),
            read_unfenced: [false; SLOTS],
            closed: false,
            doomed: false,
            canceled: false,
            reported: None,
            failed: None,
            message_lens: Vec::new(),
            delivered: 0,
            bytes: vec![0; COUNTER + 8],
            accepted: Mark::default(),
            confirmed: Mark::default(),
            running: VecDeque::new(),
            checks: Vec::new(),
        }
    }

    /// Whether nothing is known that could stop it.
    pub fn is_sound(&self) -> bool {
        !self.closed && !self.doomed && self.failed.is_none()
    }

    pub fn messages(&self) -> u64 {
        self.message_lens.len() as u64
    }

    pub fn is_delivered(&self) -> bool {
        self.delivered == self.message_lens.len()
    }

    /// Where `op` goes in the window.
    pub fn offset(&self, op: &Op) -> Option<usize> {
        let offset = op.target?.addr().wrapping_sub(self.remote.addr()) as usize;
        (offset <= COUNTER).then_some(offset)
    }

    pub fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(*self.bytes[offset..].first_chunk().unwrap())
    }

    /// Applies `op` to the model of the window, and returns what it finds there.
    fn apply(&mut self, op: &Op, offset: usize) -> Vec<u8> {
        let range = offset..offset + op.len;
        let finds = self.bytes[range.clone()].to_vec();
        let new = match op.form {
            Form::Add | Form::FetchAdd => self
                .word(offset)
                .wrapping_add(op.number)
                .to_ne_bytes()
                .into(),
            Form::CompareSwap if self.word(offset) == op.compare => op.number.to_ne_bytes().into(),
            Form::CompareSwap => return finds,
            form if Form::PUTS.contains(&form) => op.payload(),
            _ => {
                self.read_unfenced[offset / SLOT] = true;
                return finds;
            }
        };
        self.bytes[range].copy_from_slice(&new);
        match self.accepted.writes.get_mut(offset / SLOT) {
            Some(writes) => *writes += 1,
            None => self.accepted.adds += 1,
        }
        finds
    }

    /// All up to `mark` has been acknowledged, so it is in the target's memory now.
    fn confirm(&mut self, mark: Mark) {
        self.confirmed.messages = self.confirmed.messages.max(mark.messages);
        self.confirmed.adds = self.confirmed.adds.max(mark.adds);
        let Some(window) = &self.window else {
            return;
        };
        let adds = window.words()[COUNTER / 8].load(Relaxed);
        let allowed = self.confirmed.adds..=self.accepted.adds;
        assert!(
            allowed.contains(&adds),
            "{}: {adds} adds ran, not {allowed:?}",
            self.ep
        );
        for slot in 0..SLOTS {
            let writes = mark.writes[slot];
            if writes == self.accepted.writes[slot] && writes > self.confirmed.writes[slot] {
                self.confirmed.writes[slot] = writes;
                let found = window.words()[slot * SLOT / 8..].iter();
                let (words, _) = self.bytes[slot * SLOT..][..SLOT].as_chunks();
                let same = found
                    .zip(words)
                    .all(|(it, word)| it.load(Relaxed).to_ne_bytes() == *word);
                assert!(same, "{}: slot {slot} differs from the model", self.ep);
            }
        }
    }
}

#[derive(Default)]
pub struct LifeState {
    /// The adapter that it runs on.
    pub node: usize,
    pub over: bool,
    /// A fault has struck it that may fail endpoints, its own or those to it.
    pub hurt: bool,
    /// Its adapter has stopped, perhaps with messages that it had acknowledged.
    pub device_lost: bool,
}

pub struct Model {
    pub random: Rng,
    pub tally: Tally,
    pub streams: Vec<Stream>,
    pub lives: Vec<LifeState>,
    pub by_ep: BTreeMap<EpId, usize>,
    /// Whether handlers start operations of their own.
    pub lively: bool,
    pub ending_interval: u32,
    pub verbose: bool,
    /// For each interface flush, by life and token: the streams that it covers, and how far.
    flushes: BTreeMap<(Life, u64), Vec<(usize, Mark)>>,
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
    pub fn new(seed: u64, ending_interval: u32, verbose: bool) -> Model {
        Model {
            random: Rng::with_seed(!seed),
            tally: Tally::default(),
            streams: Vec::new(),
            lives: Vec::new(),
            by_ep: BTreeMap::new(),
            lively: false,
            ending_interval,
            verbose,
            flushes: BTreeMap::new(),
        }
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    pub fn offers(&self, needs: Needs) -> bool {
        self.tally.offer.contains(needs)
    }

    pub fn accept(&mut self, index: usize, op: &Op, token: u64) {
        self.tally.accept(op.form);
        let stream = &mut self.streams[index];
        say!(
            self,
            "{}: accepted {token}, {:?} of {}",
            stream.ep,
            op.form,
            op.len
        );
        assert!(op.form == Form::Cancel || stream.failed.is_none() && !stream.canceled);
        let mut finds = Vec::new();
        if Form::AMS.contains(&op.form) {
            stream.message_lens.push(op.len);
            stream.accepted.messages += 1;
        } else if let Some(offset) = stream.offset(op) {
            finds = stream.apply(op, offset);
        } else if op.target.is_some() {
            stream.doomed = true;
            self.tally.note(Event::WrongKey);
        }
        stream.canceled |= op.form == Form::Cancel;
        stream.doomed |= stream.canceled;
        if op.form == Form::Check {
            stream.checks.push(token);
        } else if op.form.completes() {
            let mark = stream.accepted;
            stream.running.push_back(Expected { token, mark, finds });
        }
    }

    pub fn accept_flush_all(&mut self, life: Life, token: u64) {
        self.tally.accept(Form::FlushAll);
        let own = self
            .streams
            .iter()
            .enumerate()
            .filter(|(_, it)| it.from == life);
        let marks = own.map(|(index, stream)| (index, stream.accepted));
        self.flushes.insert((life, token), marks.collect());
    }

    pub fn receive(&mut self, life: Life, data: &[u8]) {
        let number = number_of(data);
        let (index, sequence) = ((number >> 32) as usize, number as u32 as usize);
        let stream = &mut self.streams[index];
        say!(self, "{}: message {sequence} arrived", stream.ep);
        assert_eq!(stream.message_lens.get(sequence), Some(&data.len()));
        if stream.to == life {
            assert_eq!(sequence, stream.delivered, "{}: out of order", stream.ep);
            stream.delivered += 1;
        } else {
            // A successor may have its predecessor's address, and get what was sent to that.
            let (addressee, receiver) = (&self.lives[stream.to], &self.lives[life]);
            assert!(
                addressee.over && addressee.node == receiver.node,
                "{}: misdelivered",
                stream.ep
            );
        }
    }

    pub fn complete(&mut self, life: Life, done: &Done) {
        let Done {
            token, op, result, ..
        } = done;
        say!(
            self,
            "{:?}: completed {token}, {:?}: {result:?}",
            done.ep.map(|ep| ep.to_string()),
            op.form
        );
        let Some(ep) = done.ep else {
            assert_eq!(*result, Ok(()));
            return self.complete_flush_all(life, *token);
        };
        let index = self.by_ep[&ep];
        let stream = &mut self.streams[index];
        let expected = match op.form {
            Form::Check => {
                stream.checks.retain(|check| check != token);
                None
            }
            _ => stream.running.pop_front(),
        };
        assert!(
            expected.as_ref().is_none_or(|it| it.token == *token),
            "{ep}: {token} completed early"
        );
        match (result, expected) {
            // An innocent probe can be flushed with another peer's.
            (Err(Error::Failed(Cause::Interrupted)), None) => {}
            (Err(error), _) => {
                assert_ne!(op.form, Form::Cancel);
                self.tally.note(Event::FailedOperation);
                self.fail(index, *error);
            }
            (Ok(()), Some(Expected { mark, finds, .. })) if op.form != Form::Cancel => {
                assert!(
                    op.target.is_none() || stream.offset(op).is_some(),
                    "{ep}: a wrong key worked"
                );
                let found = done
                    .value
                    .map_or(done.bytes.clone(), |old| old.to_ne_bytes().into());
                let reads = done.value.is_some() || Form::GETS.contains(&op.form);
                assert!(
                    !reads || found == finds,
                    "{ep}: {op:?} found other bytes than the model's"
                );
                stream.confirm(mark);
            }
            (Ok(()), _) => {}
        }
    }

    fn complete_flush_all(&mut self, life: Life, token: u64) {
        for (index, mark) in self.flushes.remove(&(life, token)).unwrap() {
            let is_safe = !self.may_fail(index);
            let stream = &mut self.streams[index];
            let earlier = stream
                .running
                .front()
                .filter(|it| it.token < token && stream.is_sound());
            assert!(
                earlier.is_none(),
                "{}: flush {token} of its interface ended early",
                stream.ep
            );
            if is_safe {
                stream.confirm(mark);
            }
        }
    }

    /// Whether anything has happened that allows a stream to fail.
    pub fn may_fail(&self, index: usize) -> bool {
        let Stream {
            from, to, doomed, ..
        } = self.streams[index];
        let is_hurt = |life: Life| self.lives[life].hurt;
        let has_ended = |it: &Stream| it.closed || it.doomed || it.failed.is_some();
        let involves_it = |other: &Stream| match self.offers(Needs::DC) {
            true if self.offers(Needs::ISOLATED) => false,
            true => other.from == from && (other.doomed || is_hurt(other.to)),
            // The far end may be closed, or have failed first.
            false => (other.from, other.to) == (to, from) && has_ended(other),
        };
        doomed || is_hurt(from) || is_hurt(to) || self.streams.iter().any(involves_it)
    }

    /// A call, a completion or a report says that a stream has failed.
    pub fn fail(&mut self, index: usize, error: Error) {
        let ep = self.streams[index].ep;
        let Error::Failed(cause) = error else {
            panic!("{ep}: {error}");
        };
        if cause == Cause::Closed {
            return assert!(self.streams[index].closed, "{ep}: {error}");
        }
        let is_known = self.streams[index].failed.is_some();
        assert!(
            is_known || self.may_fail(index),
            "{ep} failed for no reason: {error}"
        );
        let stream = &mut self.streams[index];
        assert!(cause != Cause::Canceled || stream.canceled, "{ep}: {error}");
        stream.failed.get_or_insert(cause);
    }

    /// Whether every stream has come to its end, as far as its two nodes live.
    pub fn unfinished(&self) -> Option<String> {
        self.streams.iter().find_map(|stream| {
            let [from, to] = [stream.from, stream.to].map(|life| &self.lives[life]);
            let lives = [!from.over, !to.over && !to.device_lost];
            let is_open = lives[0] && !stream.closed;
            let problem = if lives[1] && stream.delivered < stream.confirmed.messages {
                "acknowledged messages have not arrived"
            } else if is_open && lives[1] && stream.is_sound() && !stream.is_delivered() {
                "messages have not arrived"
            } else if lives[0] && !stream.waiters.is_empty() {
                "waiters have had no turn"
            } else if lives[0] && stream.running.len() + stream.checks.len() != 0 {
                "operations have not completed"
            } else if is_open && !stream.is_sound() && !stream.canceled && stream.reported.is_none()
            {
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

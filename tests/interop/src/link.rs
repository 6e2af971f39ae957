//! Two sides, and a model of what each must see of the other's operations.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::side::{AtomicOp, Event, Operation, Request, Side, Tagged, WINDOW};

const TIMEOUT: Duration = Duration::from_secs(60);

/// A side, with what it has yet to see.
pub struct End {
    pub side: Box<dyn Side>,
    messages: VecDeque<Event>,
    /// The bytes that each token's completion must bring.
    completions: BTreeMap<u64, Vec<u8>>,
    window: Vec<u8>,
}

pub struct Link {
    pub ends: [End; 2],
    /// Gives the bytes of every operation.
    pub rng: Rng,
    step_nics: Box<dyn Fn() -> bool>,
    last_token: u64,
}

impl Link {
    pub fn new(sides: [Box<dyn Side>; 2], seed: u64, step_nics: Box<dyn Fn() -> bool>) -> Link {
        Link {
            ends: sides.map(|side| End {
                side,
                messages: VecDeque::new(),
                completions: BTreeMap::new(),
                window: vec![0; WINDOW],
            }),
            rng: Rng::with_seed(seed),
            step_nics,
            last_token: 0,
        }
    }

    pub fn connect_endpoints(&mut self) -> Result<()> {
        let eps = [
            self.ends[0].side.create_ep()?,
            self.ends[1].side.create_ep()?,
        ];
        self.connect(0, Some(&eps[1]))?;
        self.connect(1, Some(&eps[0]))
    }

    /// Connects each side's endpoint to itself, and has it import the other's window.
    pub fn connect_by_exports(&mut self) -> Result<()> {
        for from in 0..2 {
            let (addr, key) = self.ends[1 - from].side.export()?;
            let side = &mut self.ends[from].side;
            let ep = side.create_ep()?;
            side.connect(&side.address(), Some(&ep), side.window())?;
            side.import(addr, key)?;
        }
        Ok(())
    }

    /// Connects side `from` to the other's endpoint, or without that to its interface.
    pub fn connect(&mut self, from: usize, ep: Option<&[u8]>) -> Result<()> {
        let to = &self.ends[1 - from].side;
        let (address, window) = (to.address(), to.window());
        self.ends[from].side.connect(&address, ep, window)
    }

    /// The word that an atomic from side `from` would find.
    pub fn word(&self, from: usize, request: &Request) -> u64 {
        let mut word = [0; 8];
        let window = &self.ends[1 - from].window;
        word[..request.len].copy_from_slice(&window[request.offset..][..request.len]);
        u64::from_le_bytes(word)
    }

    /// Posts `request` with random bytes, making progress only if it must. Operations that touch
    /// the same bytes must be ordered by a fence or a flush, unless both are atomics.
    pub fn post(&mut self, from: usize, mut request: Request) -> Result<()> {
        use Operation::*;
        let operation = request.operation;
        let is_message = matches!(operation, AmShort | AmShortIov | AmBcopy | AmZcopy);
        let is_put = matches!(operation, PutShort | PutBcopy | PutZcopy);
        let mut data = vec![0; if is_message || is_put { request.len } else { 0 }];
        self.rng.fill(&mut data);
        let completes = matches!(
            operation,
            AmZcopy | PutZcopy | GetBcopy | GetZcopy | FetchAtomic | Flush | FlushRemote | Check
        );
        self.last_token += 1;
        request.token = if completes { self.last_token } else { 0 };

        let name = self.ends[from].side.name();
        self.run_until(|link| link.ends[from].side.post(&request, &data))
            .with_context(|| format!("{name} posting {request:?}"))?;

        let bytes = request.offset..request.offset + request.len;
        if completes {
            let fetched = match operation {
                GetBcopy | GetZcopy | FetchAtomic => &self.ends[1 - from].window[bytes.clone()],
                _ => &[],
            };
            let fetched = fetched.to_vec();
            self.ends[from].completions.insert(request.token, fetched);
        }
        if is_message {
            let id = request.am_id;
            let messages = &mut self.ends[1 - from].messages;
            messages.push_back(Event::Message { id, data });
        } else if is_put {
            self.ends[1 - from].window[bytes].copy_from_slice(&data);
        } else if matches!(operation, Atomic | FetchAtomic) {
            let new = apply(&request, self.word(from, &request)).to_le_bytes();
            self.ends[1 - from].window[bytes].copy_from_slice(&new[..request.len]);
        }
        Ok(())
    }

    /// Sends a tagged message with random bytes, to a receive if it is to be `expected`.
    pub fn post_tagged(&mut self, from: usize, mut request: Request, expected: bool) -> Result<()> {
        use Operation::*;
        if expected {
            let mut receive = Request::new(TagRecv, request.len);
            (receive.operand, receive.compare) = (request.operand & !0xff, !0xff);
            self.run_until(|link| link.ends[1 - from].side.post(&receive, &[]))?;
            self.settle()?;
        }
        let mut data = vec![0; request.len];
        self.rng.fill(&mut data);
        if request.operation == TagZcopy || request.operation == TagRendezvous && expected {
            self.last_token += 1;
            request.token = self.last_token;
            self.ends[from]
                .completions
                .insert(request.token, Vec::new());
        }
        self.run_until(|link| link.ends[from].side.post(&request, &data))?;
        let (tag, (header, body)) = (request.operand, data.split_at(request.header_len));
        self.ends[1 - from]
            .messages
            .push_back(match (request.operation, expected) {
                (TagRequest, true) => Tagged::MatchedRequest.event(tag, 0, body),
                (TagRequest, false) => Tagged::Request.event(tag, 0, body),
                (TagRendezvous, false) => Tagged::Rendezvous.event(tag, body.len() as u64, header),
                (_, true) => Tagged::Matched.event(tag, request.compare, body),
                (_, false) => Tagged::Eager.event(tag, request.compare, body),
            });
        self.settle()
    }

    /// Runs until all that is expected has been seen, and the NICs are idle.
    pub fn settle(&mut self) -> Result<()> {
        let is_done = |end: &End| end.messages.is_empty() && end.completions.is_empty();
        let settled = self.run_until(|link| Ok(!link.turn()? && link.ends.iter().all(is_done)));
        settled.with_context(|| {
            let owed = self.ends.each_ref().map(|end| {
                let (messages, completions) = (end.messages.len(), end.completions.len());
                let name = end.side.name();
                format!("{name} awaits {messages} messages and {completions} completions")
            });
            owed.join("; ")
        })
    }

    /// Checks every byte of both windows. All puts and atomics must have been flushed.
    pub fn check_windows(&self) -> Result<()> {
        for end in &self.ends {
            let found = end.side.read_window();
            ensure!(
                found == end.window,
                "the window of {} is wrong from byte {:?}",
                end.side.name(),
                found.iter().zip(&end.window).position(|(a, b)| a != b)
            );
        }
        Ok(())
    }

    fn run_until(&mut self, mut done: impl FnMut(&mut Link) -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !done(self)? {
            self.turn()?;
            ensure!(start.elapsed() < TIMEOUT, "no end after {TIMEOUT:?}");
        }
        Ok(())
    }

    /// Returns whether the NICs had anything to do.
    fn turn(&mut self) -> Result<bool> {
        let mut worked = (self.step_nics)();
        for end in &mut self.ends {
            let name = end.side.name();
            for event in end.side.progress().with_context(|| name)? {
                let expected = match event {
                    Event::Message { .. } => end.messages.pop_front(),
                    Event::Completion { token, .. } => (end.completions.remove(&token))
                        .map(|fetched| Event::Completion { token, fetched }),
                };
                ensure!(
                    expected.as_ref() == Some(&event),
                    "{name} saw {:.300}\ninstead of {:.300}",
                    format!("{event:x?}"),
                    format!("{expected:x?}")
                );
            }
            worked |= (self.step_nics)();
        }
        Ok(worked)
    }
}

fn apply(request: &Request, old: u64) -> u64 {
    match request.atomic {
        AtomicOp::Add => old.wrapping_add(request.operand),
        AtomicOp::And => old & request.operand,
        AtomicOp::Or => old | request.operand,
        AtomicOp::Xor => old ^ request.operand,
        AtomicOp::CompareSwap if old != request.compare => old,
        AtomicOp::Swap | AtomicOp::CompareSwap => request.operand,
    }
}
